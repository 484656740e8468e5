"""Products with a packed kernel. The method depends on the device, the inputs and the batch."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lab_jax._activations import sign
from lab_jax._packed import WORD_BITS, PackedArray, decode, is_packed, to_words

# The largest batches for which working on the bits beats unpacking them, measured on a CPU.
_TABLE_BATCH = 2
_POPCOUNT_BATCH = 8
_BLOCK_WEIGHTS = 2**21  # A CPU unpacks this many weights at a time, which stay in its cache.


def _add_rows(x: jax.Array) -> jax.Array:
    """Sums the middle of three axes without writing ``x`` to memory.

    XLA on a CPU hands a plain sum to a library that needs its operand stored, but fuses one that it
    does not recognize, and vectorizes it if it is short.
    """
    fold = math.gcd(x.shape[1], 16)
    x = x.reshape(len(x), -1, fold, x.shape[-1])
    disguised = lambda a, b: a - (-b)
    zero = jnp.zeros((), x.dtype)
    return jax.lax.reduce(jax.lax.reduce(x, zero, disguised, (2,)), zero, disguised, (1,))


def _by_popcount(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Each pair of differing signs takes 2 from the largest possible sum."""
    signs = to_words((x >= 0)[:, :, None])
    differing = jax.lax.population_count(signs ^ kernel.words).astype(jnp.int32)
    return x.shape[1] - 2 * _add_rows(differing)


def _by_table(x: jax.Array, kernel: PackedArray) -> jax.Array:
    """Looks up each byte of the kernel among the 256 signed sums of its eight inputs."""
    patterns = np.unpackbits(np.arange(256, dtype=np.uint8)[None], 0, bitorder="little") * 2.0 - 1
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % WORD_BITS))).reshape(len(x), -1, 4, 8)
    tables = jnp.matmul(x, patterns.astype(x.dtype)[None, None], precision="highest")
    shifts = np.arange(0, WORD_BITS, 8, dtype=np.uint32)[None, None, :, None]
    index = ((kernel.words[:, :, None] >> shifts) & 255).astype(jnp.int32)
    sums = jnp.take_along_axis(tables, index, 3, mode="promise_in_bounds")
    return _add_rows(sums.reshape(len(x), -1, kernel.shape[1]))


def _by_unpacking(x: jax.Array, kernel: PackedArray, *, scaled: bool) -> jax.Array:
    """Multiplies by the codes, or if ``scaled`` by the weights themselves."""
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

    result = jnp.zeros_like(x, jax.eval_shape(product, 0).dtype, (len(x), columns))
    return jax.lax.fori_loop(0, -(-columns // width), fill, result)


@functools.partial(jax.jit, static_argnames="binary_inputs")
def _matmul(x: jax.Array, kernel: PackedArray, binary_inputs: bool) -> jax.Array:
    dtype = jnp.result_type(x, kernel.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    shape, x = (*x.shape[:-1], kernel.shape[1]), x.reshape(-1, x.shape[-1]).astype(dtype)
    # Unless a column shares one scale, the scales cannot wait until after the sum.
    scaled = len(kernel.scale) > 1 or kernel.negative_scale is not None
    on_bits = kernel.bits == 1 and not scaled
    in_integers = binary_inputs and not scaled and kernel.alphabet[-1] <= 127
    inputs = sign(x) if binary_inputs else x

    def on_cpu(x: jax.Array) -> jax.Array:
        if on_bits and 0 < len(x) <= _TABLE_BATCH:
            return _by_table(x.astype(wide), kernel)
        return _by_blocks(
            x.astype(jnp.int8 if in_integers else wide), kernel, scaled=scaled
        ).astype(wide)

    def elsewhere(x: jax.Array) -> jax.Array:
        # Signs and these codes are exact in bfloat16, and the sum is kept in float32.
        x = x.astype(jnp.bfloat16) if in_integers else x
        return _by_unpacking(x, kernel, scaled=scaled).astype(wide)

    if on_bits and binary_inputs and 0 < len(x) <= _POPCOUNT_BATCH:
        result = _by_popcount(x, kernel).astype(wide)
    else:
        result = jax.lax.platform_dependent(inputs, cpu=on_cpu, default=elsewhere)
    if in_integers:  # Integers cannot carry a NaN through.
        result = jnp.where(jnp.isnan(x).any(1, keepdims=True), jnp.nan, result)
    if not scaled:
        result = result * jnp.repeat(kernel.scale, shape[-1] // kernel.scale.shape[1], 1)
    return result.astype(dtype).reshape(shape)


def matmul(x: ArrayLike, packed_kernel: PackedArray, *, binary_inputs: bool = False) -> jax.Array:
    """Returns ``x @ kernel`` without keeping the unpacked kernel.

    Small batches work on the bits themselves, by XOR and popcount for binary inputs and by lookup
    tables for float ones. Larger batches unpack the kernel, on a CPU a block at a time. The result
    equals the float product up to the order of summation.

    Args:
        x: Inputs of shape ``(..., rows)``.
        packed_kernel: A matrix of shape ``(rows, columns)`` from :func:`pack` or :func:`load`, of any
            rule.
        binary_inputs: Multiply ``sign(x)`` instead, which is faster. For inference only: use
            ``matmul(sign(x), packed_kernel)`` where a gradient must pass.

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
