"""Products with a packed kernel. The method depends on the device, the inputs and the batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lab_jax._activations import sign
from lab_jax._groups import largest_divisor
from lab_jax._packed import WORD_BITS, PackedArray, decode, is_packed, to_words
from lab_jax._sharding import on_auto_axes

# Where one method overtakes another, measured on a CPU.
_TABLE_BATCH = 2  # Lookup tables up to here, then unpacking.
_POPCOUNT_CHUNK = 16  # Inputs that share one pass over the kernel.
_BLOCK_WEIGHTS = 2**21  # So many weights are unpacked at a time, and stay in the cache.
_ACCELERATOR_POPCOUNT_BATCH = 8  # Beyond this, matrix units are the better choice.


def _fused_sum(x: jax.Array, axis: int) -> jax.Array:
    """Sums without storing `x`: XLA on a CPU fuses a joint reduction, but not a plain one."""
    zero = jnp.zeros((), x.dtype)
    add = lambda a, b: (a[0] + b[0], a[1] + b[1])
    # Both results are the sum. Using both keeps the reduction a joint one.
    return jnp.maximum(*jax.lax.reduce((x, x), (zero, zero), add, (axis,)))


def _sum_words(x: jax.Array, longest: int) -> jax.Array:
    """Sums the middle of three axes, first in runs short enough to be unrolled and vectorized."""
    run = largest_divisor(x.shape[1], longest)
    return _fused_sum(x.reshape(len(x), x.shape[1] // run, run, x.shape[2]), 2).sum(1)


def _by_popcount(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Each pair of differing signs takes 2 from the largest possible sum."""
    signs = to_words((x >= 0)[:, :, None])
    count = lambda words: jax.lax.population_count(words).astype(jnp.int32)
    if len(x) <= _POPCOUNT_CHUNK:
        return x.shape[1] - 2 * _sum_words(count(signs ^ kernel.words), longest=32)
    # Longer batches repay a transposed copy of the kernel, along which a whole sum vectorizes.
    columns = kernel.words.mT
    padded = jnp.pad(signs.mT, ((0, -len(x) % _POPCOUNT_CHUNK), (0, 0), (0, 0)))
    chunks = padded.reshape(-1, _POPCOUNT_CHUNK, *padded.shape[1:])
    differing = jax.lax.map(lambda chunk: _fused_sum(count(chunk ^ columns), 2), chunks)
    return x.shape[1] - 2 * differing.reshape(len(padded), -1)[: len(x)]


def _by_table(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Looks up each byte of the kernel among the 256 signed sums of its eight inputs."""
    patterns = np.unpackbits(np.arange(256, dtype=np.uint8)[None], 0, bitorder="little") * 2.0 - 1
    eights = jnp.pad(x, ((0, 0), (0, -x.shape[1] % WORD_BITS))).reshape(-1, 8)
    tables = (eights @ patterns.astype(x.dtype)).reshape(len(x), -1, 4, 256)

    def look_up(byte: int) -> jax.Array:
        index = ((kernel.words >> 8 * byte) & 255).astype(jnp.int32)
        return jnp.take_along_axis(tables[:, :, byte], index, 2, mode="promise_in_bounds")

    return _sum_words(look_up(0) + look_up(1) + look_up(2) + look_up(3), longest=4)


def _by_unpacking(x: jax.Array, kernel: PackedArray, *, scaled: bool) -> jax.Array:
    """Multiplies by the codes, or if `scaled` by the weights themselves."""
    weights = decode(kernel).astype(x.dtype) if scaled else kernel.codes(x.dtype)
    wide = jnp.int32 if x.dtype == jnp.int8 else jnp.promote_types(x.dtype, jnp.float32)
    return jnp.matmul(x, weights, preferred_element_type=wide)


def _by_blocks(x: jax.Array, kernel: PackedArray, *, scaled: bool) -> jax.Array:
    """Unpacks a few columns at a time."""
    rows, columns = kernel.shape
    count = -(-rows * columns // _BLOCK_WEIGHTS)
    width = -(-columns // (64 * count)) * 64
    if width >= columns:
        return _by_unpacking(x, kernel, scaled=scaled)

    def product(start: ArrayLike) -> jax.Array:
        def cut(array: jax.Array) -> jax.Array:
            array = jnp.repeat(array, columns // array.shape[-1], -1)
            return jax.lax.dynamic_slice_in_dim(array, start, width, -1)

        block = dataclasses.replace(jax.tree.map(cut, kernel), shape=(rows, width))
        return _by_unpacking(x, block, scaled=scaled)

    def fill(index: jax.Array, result: jax.Array) -> jax.Array:
        # Dynamic slices are moved to fit, so the last block overlaps the one before it.
        return jax.lax.dynamic_update_slice_in_dim(result, product(index * width), index * width, 1)

    result = jnp.zeros_like(product(0), shape=(len(x), columns))  # The product itself is dead code.
    return jax.lax.fori_loop(0, -(-columns // width), fill, result)


def _multiply(x: jax.Array, kernel: PackedArray, binary_inputs: bool) -> jax.Array:
    dtype = jnp.result_type(x, kernel.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    shape, x = (*x.shape[:-1], kernel.shape[1]), x.reshape(-1, x.shape[-1]).astype(dtype)
    # Unless a column shares one scale, the scales cannot wait until after the sum.
    scaled = len(kernel.scale) > 1 or kernel.negative_scale is not None
    on_bits = kernel.bits == 1 and not scaled
    in_integers = binary_inputs and not scaled and kernel.alphabet[-1] <= 127

    def on_cpu(x: jax.Array) -> jax.Array:
        if on_bits and binary_inputs:
            return _by_popcount(x, kernel).astype(wide)
        if on_bits and len(x) <= _TABLE_BATCH:
            return _by_table(x.astype(wide), kernel)
        return _by_blocks(
            x.astype(jnp.int8 if in_integers else wide), kernel, scaled=scaled
        ).astype(wide)

    def elsewhere(x: jax.Array) -> jax.Array:
        if on_bits and binary_inputs and len(x) <= _ACCELERATOR_POPCOUNT_BATCH:
            return _by_popcount(x, kernel).astype(wide)
        # Signs and these codes are exact in bfloat16, and the sum is kept in float32.
        x = x.astype(jnp.bfloat16) if in_integers else x
        return _by_unpacking(x, kernel, scaled=scaled).astype(wide)

    if not len(x):
        return jnp.zeros(shape, dtype)
    result = jax.lax.platform_dependent(
        sign(x) if binary_inputs else x, cpu=on_cpu, default=elsewhere
    )
    if in_integers:  # Integers cannot carry a NaN through.
        result = jnp.where(jnp.isnan(x).any(1, keepdims=True), jnp.nan, result)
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
