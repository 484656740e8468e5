"""Codes as bits in 32-bit words.

What is stored is a code's position in its alphabet. Each run of 32 rows of a column takes `bits`
words. A position is cut into digits of 8, 4, 2 and 1 bits, so that none straddles two words: 3 bits
are a digit of 2 and a digit of 1. A digit of width b fills b words, with the first row lowest.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from lab_jax._src.quantizers.grids import Alphabet

WORD_BITS = 32


def bits_for(alphabet: Alphabet) -> int:
    """Returns how many bits tell these codes apart."""
    return (len(alphabet) - 1).bit_length()


def digits(bits: int) -> Iterator[tuple[int, int]]:
    """Yields each digit's lowest bit, which is also its first word, and its width."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return zip(itertools.accumulate(widths, initial=0), widths, strict=False)


def _shifts(shape: tuple[int, ...], width: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 2) * width


@functools.partial(jax.jit, static_argnums=1)
def to_words(positions: jax.Array, bits: int) -> jax.Array:
    """Packs `(..., rows, columns)` as `(..., ceil(rows / 32), bits, columns)`, padding with 0."""
    *leading, rows, columns = positions.shape
    padded = jnp.pad(positions, [(0, 0)] * len(leading) + [(0, -rows % WORD_BITS), (0, 0)])

    def words(start: int, width: int) -> jax.Array:
        x = padded.reshape(*leading, -1, width, WORD_BITS // width, columns).astype(jnp.uint32)
        x = ((x >> start) & (2**width - 1)) << _shifts(x.shape, width)
        return lax.reduce(x, np.uint32(0), lax.bitwise_or, (x.ndim - 2,))

    return jnp.concatenate([*itertools.starmap(words, digits(bits))], -2)


def from_words(words: jax.Array) -> jax.Array:
    """Returns the int32 positions, of shape `(..., runs, 32, columns)`."""
    *leading, bits, columns = words.shape

    def digit(start: int, width: int) -> jax.Array:
        shifts = _shifts((*leading, width, WORD_BITS // width, columns), width)
        x = (words[..., start : start + width, None, :] >> shifts) & (2**width - 1)
        return (x << start).reshape(*leading, WORD_BITS, columns)

    return functools.reduce(jnp.add, itertools.starmap(digit, digits(bits))).astype(jnp.int32)


def spacing(alphabet: Alphabet) -> int | None:
    """Returns the step between neighbouring codes, if it is always the same."""
    steps = {high - low for low, high in itertools.pairwise(alphabet)}
    return steps.pop() if len(steps) == 1 else None


def to_codes(positions: jax.Array, alphabet: Alphabet, dtype: DTypeLike) -> jax.Array:
    """Looks positions up in an alphabet, by arithmetic that vectorizes where a gather does not."""
    if step := spacing(alphabet):
        return (positions * step + alphabet[0]).astype(dtype)
    choices = [jnp.asarray(code, dtype) for code in (*alphabet, *[0] * (len(alphabet) % 2))]
    for bit in range(bits_for(alphabet)):
        odd = positions & (1 << bit) > 0
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [jnp.where(odd, high, low) for low, high in pairs]
    return choices[0]


def to_positions(codes: jax.Array, alphabet: Alphabet) -> jax.Array:
    """Undoes `to_codes`, giving uint8."""
    if step := spacing(alphabet):
        return ((codes - alphabet[0]) / step).astype(jnp.uint8)
    return functools.reduce(jnp.add, ((codes > code).astype(jnp.uint8) for code in alphabet[:-1]))
