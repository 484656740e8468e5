"""Products with a packed matrix on any device, and the choice among methods."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from lab_jax._src.activations import sign
from lab_jax._src.export import cpu
from lab_jax._src.export.matrix import Matrix
from lab_jax._src.export.packed import PackedArray, decode, is_packed
from lab_jax._src.sharding import on_auto_axes


def _elsewhere(x: jax.Array, matrix: Matrix, precision: lax.PrecisionLike) -> jax.Array:
    """One input takes a single pass over the words; more are worth the matrix units."""
    if len(x) == 1 and matrix.is_affine:
        return matrix.partial_sums(x).sum(1)
    return matrix.multiply_unpacked(x, precision)


def _multiply(
    x: jax.Array, kernel: PackedArray, binary_inputs: bool, precision: lax.PrecisionLike
) -> jax.Array:
    matrix, dtype = Matrix.of(kernel), jnp.result_type(x, kernel.dtype)
    shape, x = (*x.shape[:-1], matrix.columns), x.reshape(-1, x.shape[-1]).astype(dtype)
    if not len(x):
        return jnp.zeros(shape, dtype)
    result = lax.platform_dependent(
        x,
        cpu=lambda x: cpu.multiply(x, matrix, binary_inputs),
        default=lambda x: _elsewhere(sign(x) if binary_inputs else x, matrix, precision),
    )
    return result.reshape(shape)


@functools.partial(jax.jit, static_argnames=("binary_inputs", "precision", "dtype"))
def multiply(
    x: jax.Array,
    kernel: PackedArray,
    *,
    dtype: np.dtype,
    binary_inputs: bool = False,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """Maps `(..., inputs)` to `(..., outputs)` by an unstacked kernel, summing in float32."""
    batch = jax.P(*jax.typeof(x).sharding.spec[:-1])
    product = functools.partial(_multiply, binary_inputs=binary_inputs, precision=precision)
    return on_auto_axes(product, batch, x, kernel).astype(dtype)


def matmul(x: ArrayLike, packed_kernel: PackedArray, *, binary_inputs: bool = False) -> jax.Array:
    """Returns `x @ kernel` without keeping the unpacked kernel.

    Small batches work on the bits themselves. Larger ones unpack the kernel, on a CPU a block at a
    time. The result equals the float product up to the order of summation.

    Args:
        x: Inputs of shape `(..., rows)`.
        packed_kernel: A matrix of shape `(rows, columns)` from `pack`, `quantize` or `load`, of
            any rule. For one stored as (outputs, inputs), pass `kernel.T`.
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
            "Use `lab_jax.with_packed` for other kernels."
        )
    if np.shape(x)[-1:] != packed_kernel.shape[:1]:
        raise ValueError(
            f"`x` must have a last axis of {packed_kernel.shape[0]}, the kernel's rows; "
            f"got the shape {np.shape(x)}."
        )
    if packed_kernel.axes != ((), (0,), (1,)):  # It was packed along its other axis.
        return (sign(x) if binary_inputs else jnp.asarray(x)) @ decode(packed_kernel)
    dtype = jnp.result_type(x, packed_kernel.dtype)
    return multiply(x, packed_kernel, dtype=dtype, binary_inputs=binary_inputs)
