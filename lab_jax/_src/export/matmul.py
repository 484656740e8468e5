"""Products with a packed kernel. The method depends on the device, the inputs and the batch."""

import dataclasses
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
from lab_jax._src.export.packed import WORD_BITS, PackedArray, is_packed, to_codes, to_words
from lab_jax._src.quantizers.grids import scale_of
from lab_jax._src.sharding import on_auto_axes

# Where one method overtakes another, measured on a CPU.
_TABLE_BATCH = 4  # Lookup tables up to here,
_WIDE_TABLE_BATCH = 8  # then tables of vectors, and then unpacking.
_POPCOUNT_CHUNK = 16  # Inputs that share one pass over the kernel.
_BLOCK_WEIGHTS = 2**21  # So many weights are unpacked at a time, and stay in the cache.
_ACCELERATOR_POPCOUNT_BATCH = 4  # Beyond this, matrix units are the better choice.


def _pad_to_words(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % WORD_BITS)))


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


def _by_popcount(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Each pair of differing signs takes 2 from the largest possible sum."""
    signs = to_words((x >= 0)[:, :, None])
    count = lambda words: jax.lax.population_count(words).astype(jnp.int32)
    if len(x) <= _POPCOUNT_CHUNK:
        terms = lambda words: count(signs[:, words] ^ kernel.words[:, words])
        return x.shape[1] - 2 * _sum_words(terms, signs.shape[1], run=32)
    # Longer batches repay a transposed copy of the kernel, along which a whole sum vectorizes.
    columns = kernel.words.mT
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


def _by_tables(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Looks up each byte of the kernel among the 256 signed sums of its eight inputs."""
    eights = _pad_to_words(x).reshape(-1, 8)
    tables = (eights @ _byte_signs(x.dtype)).reshape(len(x), -1, 4, 256)

    def look_up(words: slice, n: int) -> jax.Array:
        index = _byte(kernel.words[:, words], n)
        return jnp.take_along_axis(tables[:, words, n], index, 2, mode="promise_in_bounds")

    terms = lambda words: functools.reduce(jnp.add, (look_up(words, n) for n in range(4)))
    return _sum_words(terms, tables.shape[1], run=4)


def _by_wide_tables(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Like `_by_tables`, but one look-up fetches the sums of the whole batch as a vector."""
    padded = jnp.pad(_pad_to_words(x), ((0, _WIDE_TABLE_BATCH - len(x)), (0, 0)))
    signs = _byte_signs(x.dtype)[:, None, :, None]

    def add_word(total: jax.Array, operands: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        inputs, words = operands
        terms = (signs[bit] * inputs[:, None, bit] for bit in range(8))
        tables = functools.reduce(jnp.add, terms).reshape(4 * 256, -1)
        for n in range(4):
            total += tables.at[_byte(words, n) + 256 * n].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
        return total, None

    operands = (padded.T.reshape(-1, 4, 8, len(padded)), kernel.words[0])
    zeros = jnp.zeros_like(padded[:, :1].T * kernel.words[0, :1].T, x.dtype)
    return jax.lax.scan(add_word, zeros, operands)[0].T[: len(x)]


def _by_selection(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Adds or subtracts each input as its bit says, which a GPU does in one pass over the words."""
    x = _pad_to_words(x).reshape(len(x), -1, WORD_BITS, 1)
    terms = (
        jnp.where((kernel.words >> bit) & 1 == 1, x[:, :, bit], -x[:, :, bit])
        for bit in range(WORD_BITS)
    )
    return functools.reduce(jnp.add, terms).sum(1)


def _by_unpacking(x: jax.Array, kernel: PackedArray, *, scaled: bool) -> jax.Array:
    """Multiplies by the codes or, if `scaled`, by the weights themselves."""
    rows = x.shape[1]
    x = _pad_to_words(x)  # Cutting the padding off the codes would keep them from vectorizing.
    weights = to_codes(kernel.words, kernel.alphabet, x.shape[1], x.dtype)
    if scaled:
        by_row = lambda scale: _pad_to_words(jnp.repeat(scale, rows // len(scale), 0).T).T
        scales = jax.tree.map(by_row, (kernel.scale, kernel.negative_scale))
        weights *= scale_of(weights, *scales).astype(x.dtype)
    total = jnp.int32 if x.dtype == jnp.int8 else wide_dtype(x)
    return jnp.matmul(x, weights, preferred_element_type=total)


def _by_blocks(x: jax.Array, kernel: PackedArray, *, scaled: bool) -> jax.Array:
    """Unpacks a few columns at a time."""
    rows, columns = kernel.shape
    count = math.ceil(rows * columns / _BLOCK_WEIGHTS)
    width = min(64 * math.ceil(columns / count / 64), columns)

    def product(start: ArrayLike) -> jax.Array:
        def cut(array: jax.Array) -> jax.Array:
            array = jnp.repeat(array, columns // array.shape[-1], -1)
            return jax.lax.dynamic_slice_in_dim(array, start, width, -1)

        # Cutting each plane by itself unpacks several bits more than twice as fast.
        words = jnp.stack([cut(plane) for plane in kernel.words])
        block = dataclasses.replace(jax.tree.map(cut, kernel), words=words, shape=(rows, width))
        return _by_unpacking(x, block, scaled=scaled)

    def fill(index: jax.Array, result: jax.Array) -> jax.Array:
        # Dynamic slices are moved to fit, so the last block overlaps the one before it.
        return jax.lax.dynamic_update_slice_in_dim(result, product(index * width), index * width, 1)

    result = jnp.zeros_like(product(0), shape=(len(x), columns))  # That product is never computed.
    return jax.lax.fori_loop(0, math.ceil(columns / width), fill, result)


def _multiply(x: jax.Array, kernel: PackedArray, binary_inputs: bool) -> jax.Array:
    dtype = jnp.result_type(x, kernel.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    shape, x = (*x.shape[:-1], kernel.shape[1]), x.reshape(-1, x.shape[-1]).astype(dtype)
    # Unless a column shares one scale, the scales cannot wait until after the sum.
    scaled = len(kernel.scale) > 1 or kernel.negative_scale is not None
    on_bits = kernel.bits == 1 and not scaled
    in_integers = binary_inputs and not scaled and kernel.alphabet[-1] <= 127

    def inputs(x: jax.Array, for_integers: DTypeLike, otherwise: DTypeLike) -> jax.Array:
        # Signs and small codes are exact in a narrow type, whose products are faster.
        return (sign(x) if binary_inputs else x).astype(for_integers if in_integers else otherwise)

    def on_cpu(x: jax.Array) -> jax.Array:
        if on_bits and binary_inputs:
            return _by_popcount(x, kernel).astype(wide)
        x = inputs(x, jnp.int8, wide)
        if on_bits and len(x) <= _TABLE_BATCH:
            return _by_tables(x, kernel)
        if on_bits and len(x) <= _WIDE_TABLE_BATCH:
            return _by_wide_tables(x, kernel)
        return _by_blocks(x, kernel, scaled=scaled).astype(wide)

    def elsewhere(x: jax.Array) -> jax.Array:
        if on_bits and binary_inputs and len(x) <= _ACCELERATOR_POPCOUNT_BATCH:
            return _by_popcount(x, kernel).astype(wide)
        if on_bits and len(x) == 1:
            return _by_selection(x.astype(wide), kernel)
        return _by_unpacking(inputs(x, jnp.bfloat16, dtype), kernel, scaled=scaled).astype(wide)

    if not len(x):
        return jnp.zeros(shape, dtype)
    result = jax.lax.platform_dependent(x, cpu=on_cpu, default=elsewhere)
    if in_integers:  # Integers cannot carry a NaN through.
        result += jnp.where(jnp.isnan(x), x, 0).sum(1, keepdims=True)
    if not scaled:
        result = result * jnp.repeat(kernel.scale, shape[-1] // kernel.scale.shape[1], 1)
    return result.astype(dtype).reshape(shape)


@functools.partial(jax.jit, static_argnames="binary_inputs")
def _matmul(x: jax.Array, kernel: PackedArray, binary_inputs: bool) -> jax.Array:
    batch = jax.P(*jax.typeof(x).sharding.spec[:-1])
    return on_auto_axes(functools.partial(_multiply, binary_inputs=binary_inputs), batch, x, kernel)


def matmul(x: ArrayLike, packed_kernel: PackedArray, *, binary_inputs: bool = False) -> jax.Array:
    """Returns `x @ kernel` without keeping the unpacked kernel.

    Small batches work on the bits themselves, by XOR and popcount for binary inputs and by lookup
    tables for float ones. Larger batches unpack the kernel, on a CPU a block at a time. The result
    equals the float product up to the order of summation.

    Args:
        x: Inputs of shape `(..., rows)`.
        packed_kernel: A matrix of shape `(rows, columns)` from `pack` or `load`, of any
            rule.
        binary_inputs: Multiply `sign(x)` instead, which is faster. For inference only: use
            `matmul(sign(x), packed_kernel)` where a gradient must pass.

    Examples:
        >>> import lab_jax
        >>> kernel = lab_jax.pack(*lab_jax.init(lab_jax.lab(1e-3), jnp.array([[0.75], [-0.25]])))
        >>> matmul(jnp.array([3.0, -1.0]), kernel).tolist()
        [2.0]
        >>> matmul(jnp.array([3.0, -1.0]), kernel, binary_inputs=True).tolist()
        [1.0]
    """
    if not is_packed(packed_kernel):
        raise TypeError(
            "`packed_kernel` must be a quantized leaf of `lab_jax.pack(params, state)`; "
            f"got a {type(packed_kernel).__name__}. Multiply float leaves with `@`."
        )
    if len(packed_kernel.shape) != 2:
        raise ValueError(
            f"`packed_kernel` must be a matrix; got the shape {packed_kernel.shape}. "
            "Use `lab_jax.unpack` for other kernels."
        )
    if np.shape(x)[-1:] != packed_kernel.shape[:1]:
        raise ValueError(
            f"`x` must have a last axis of {packed_kernel.shape[0]}, the kernel's rows; "
            f"got the shape {np.shape(x)}."
        )
    return _matmul(x, packed_kernel, binary_inputs)
