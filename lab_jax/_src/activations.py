"""Quantized activations."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from _lossax.trees import wide_dtype


@jax.custom_jvp
def sign(x: ArrayLike) -> jax.Array:
    """Returns +1 where `x >= 0` and -1 elsewhere, with a straight-through gradient.

    Both zeros give +1, so there is never a third value; only NaN stays NaN. The derivative is 1
    where `|x| <= 1` and 0 elsewhere. With `lab`, `bwn` or `binary_connect`
    weights, this activation gives the methods called LAB2, XNOR and BNN.

    Examples:
        >>> x = jnp.array([-2.0, -1.0, -0.0, 1.0, 2.0])
        >>> sign(x).tolist()
        [-1.0, -1.0, 1.0, 1.0, 1.0]
        >>> jax.grad(lambda x: sign(x).sum())(x).tolist()
        [0.0, 1.0, 1.0, 1.0, 0.0]
    """
    return _sign(jnp.asarray(x))


@jax.jit
def _sign(x: jax.Array) -> jax.Array:
    # Only NaN fails both comparisons; passing it on keeps a diverged run from looking healthy.
    return jnp.where(x >= 0, 1, jnp.where(x < 0, -1, x))


@sign.defjvp
def _straight_through(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    return sign(x), jnp.where(jnp.abs(x) <= 1, tangent, 0)


@jax.custom_jvp
def int8(x: ArrayLike) -> jax.Array:
    """Rounds activations to 255 levels, with a straight-through gradient of 1.

    Each vector along the last axis has its own scale, max|x| / 127, as in BitNet b1.58. The result
    keeps the dtype of `x`.

    Examples:
        >>> int8(jnp.array([127.0, -3.4, 0.2])).tolist()
        [127.0, -3.0, 0.0]
    """
    x = jnp.asarray(x)
    wide = x.astype(wide_dtype(x))
    scale = jnp.abs(wide).max(-1, keepdims=True) / 127
    return (jnp.round(wide / jnp.where(scale == 0, 1, scale)) * scale).astype(x.dtype)


int8.defjvp(lambda primals, tangents: (int8(*primals), tangents[0]))
