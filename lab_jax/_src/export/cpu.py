"""Products with a packed matrix on a CPU. No other device enters this module.

Three methods work on the bits, each faster by a fifth or more for some batch. The fourth unpacks
in blocks, which bounds the memory. `planes` are a binary matrix's words, of shape
`(1, runs, columns)`.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from _lossax.trees import wide_dtype
from lab_jax._src.activations import sign
from lab_jax._src.export.matrix import Matrix, in_runs
from lab_jax._src.export.words import WORD_BITS, to_words

_TABLE_BATCH, _FUSED_BATCH = 8, 6  # Beyond these, unpacking is faster than working on the bits.
_POPCOUNT_CHUNK = 16  # Inputs that share one pass over the kernel.
_BLOCK_WEIGHTS = 2**21  # So many weights are unpacked at a time, and stay in the cache.


def _fused_sum(x: jax.Array, axis: int) -> jax.Array:
    """Sums without storing `x`: XLA on a CPU fuses a joint reduction, but not a plain one."""
    zero = jnp.zeros((), x.dtype)
    add = lambda a, b: (a[0] + b[0], a[1] + b[1])
    # Both results are the sum. Using both keeps the reduction a joint one.
    return jnp.maximum(*jax.lax.reduce((x, x), (zero, zero), add, (axis,)))


def _sum_words(terms: Callable[[slice], jax.Array], count: int, run: int) -> jax.Array:
    """Sums `terms(words)`, of shape `(batch, words, columns)`, over `count` words.

    It adds runs of words first, which are short enough to be unrolled and vectorized.
    """

    def total(start: int, stop: int) -> jax.Array:
        x = terms(slice(start, stop))
        return _fused_sum(x.reshape(len(x), -1, min(run, stop - start), x.shape[2]), 2).sum(1)

    edges = sorted({0, count - count % run, count})
    return functools.reduce(jnp.add, itertools.starmap(total, itertools.pairwise(edges)))


def _by_popcount(x: jax.Array, planes: jax.Array) -> jax.Array:
    """Each pair of differing signs takes 2 from the largest possible sum."""
    signs = to_words((x >= 0)[:, :, None], 1)[:, :, 0]
    count = lambda words: jax.lax.population_count(words).astype(jnp.int32)
    if len(x) <= _POPCOUNT_CHUNK:
        terms = lambda words: count(signs[:, words] ^ planes[:, words])
        return x.shape[1] - 2 * _sum_words(terms, signs.shape[1], run=32)
    # Longer batches repay a transposed copy of the kernel, along which a whole sum vectorizes.
    columns = planes.mT
    padded = jnp.pad(signs.mT, ((0, -len(x) % _POPCOUNT_CHUNK), (0, 0), (0, 0)))
    chunks = padded.reshape(-1, _POPCOUNT_CHUNK, *padded.shape[1:])
    differing = jax.lax.map(lambda chunk: _fused_sum(count(chunk ^ columns), 2), chunks)
    return x.shape[1] - 2 * differing.reshape(len(padded), -1)[: len(x)]


def _byte_signs(dtype: DTypeLike) -> np.ndarray:
    """Returns the eight signs that each of the 256 bytes stands for, one byte a column."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[None], 0, bitorder="little")
    return (bits * 2.0 - 1).astype(dtype)


def _byte(words: jax.Array, index: int) -> jax.Array:
    return ((words >> 8 * index) & 255).astype(jnp.int32)


def _by_tables(x: jax.Array, planes: jax.Array) -> jax.Array:
    """Looks up each byte of the kernel among the 256 signed sums of its eight inputs."""
    eights = in_runs(x).reshape(-1, 8)
    tables = (eights @ _byte_signs(x.dtype)).reshape(len(x), -1, 4, 256)

    def look_up(words: slice, n: int) -> jax.Array:
        index = _byte(planes[:, words], n)
        return jnp.take_along_axis(tables[:, words, n], index, 2, mode="promise_in_bounds")

    terms = lambda words: functools.reduce(jnp.add, (look_up(words, n) for n in range(4)))
    return _sum_words(terms, tables.shape[1], run=4)


def _by_fused_loop(x: jax.Array, matrix: Matrix) -> jax.Array:
    """Adds the partial sums by a product with ones, since `sum` would undo the fusion."""
    terms = matrix.partial_sums(x)
    ones = jnp.ones(terms.shape[1], terms.dtype)
    return (ones @ terms[0])[None] if len(x) == 1 else jnp.einsum("t,btc->bc", ones, terms)


def _by_blocks(x: jax.Array, matrix: Matrix) -> jax.Array:
    """Unpacks a few columns at a time.

    There are always two blocks or more. Outside a loop, XLA would unpack all of a model's kernels
    before its first product.
    """
    columns = matrix.columns
    count = max(2, math.ceil(len(matrix.words) * WORD_BITS * columns / _BLOCK_WEIGHTS))
    width = min(32 * math.ceil(columns / count / 32), columns)  # Whole vectors.

    def block(start: ArrayLike) -> jax.Array:
        cut = lambda array: jax.lax.dynamic_slice_in_dim(array, start, width, -1)
        return matrix.map_columns(cut).multiply_unpacked(x)

    def fill(index: jax.Array, result: jax.Array) -> jax.Array:
        # Dynamic slices are moved to fit, so the last block overlaps the one before it.
        return jax.lax.dynamic_update_slice_in_dim(result, block(index * width), index * width, 1)

    first = block(0)  # Only its type is used, so it is never computed.
    result = jnp.zeros_like(first, shape=(len(first), columns))
    return jax.lax.fori_loop(0, math.ceil(columns / width), fill, result)


def multiply(x: jax.Array, matrix: Matrix, binary_inputs: bool) -> jax.Array:
    """Returns the product of a batch of inputs, or of their signs, in float32 or wider."""
    x, scale = x.astype(wide_dtype(x)), matrix.scales.scale[0].astype(wide_dtype(x))
    binary = matrix.scales_columns and matrix.alphabet == (-1, 1)
    planes = matrix.words.reshape(1, -1, matrix.columns)
    if binary and binary_inputs:
        nan = jnp.where(jnp.isnan(x), x, 0).sum(1, keepdims=True)  # Integers cannot carry one.
        return (_by_popcount(x, planes).astype(x.dtype) + nan) * scale
    x = sign(x) if binary_inputs else x
    if binary and len(x) <= _TABLE_BATCH:
        return _by_tables(x, planes) * scale
    if matrix.is_affine and len(x) <= _FUSED_BATCH:
        return _by_fused_loop(x, matrix)
    return _by_blocks(x, matrix)
