"""The arithmetic of curvature pairs (s, y). Vectors lie along the last axis."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Pair: TypeAlias = tuple[jax.Array, jax.Array]


def dot(u: jax.Array, v: jax.Array) -> jax.Array:
    """Returns the inner products, with a last axis of one so that they can scale vectors."""
    return jnp.sum(u * v, axis=-1, keepdims=True)


def divide(numerator: ArrayLike, denominator: jax.Array) -> jax.Array:
    """Divides by a positive denominator, and by one in place of any other."""
    return jnp.divide(numerator, jnp.where(denominator > 0, denominator, 1))


def normalize(s: jax.Array, y: jax.Array) -> Pair:
    """Scales a pair to a largest entry of one, which changes neither damping nor BFGS.

    Without it, the squares of a tiny pair vanish in float32 and those of a huge one overflow.
    """
    peak = jnp.max(jnp.maximum(jnp.abs(s), jnp.abs(y)), axis=-1, keepdims=True)
    return divide(s, peak), divide(y, peak)


def _blend(
    v: jax.Array, target: jax.Array, product: jax.Array, floor: ArrayLike, full: jax.Array
) -> jax.Array:
    """Moves `v` towards `target` until `product` has risen to `floor * full`."""
    theta = divide((1 - floor) * full, full - product)
    return jnp.where(product < floor * full, theta * v + (1 - theta) * target, v)


def damp_step(
    s: jax.Array, y: jax.Array, inverse: Callable[[jax.Array], jax.Array], floor: ArrayLike = 0.2
) -> jax.Array:
    """Powell's damping on H: returns an `s` with sᵀy ≥ `floor` · yᵀHy.

    It bounds how far one update can shrink H. `inverse` multiplies a vector by H.
    """
    u = inverse(y)
    return _blend(s, u, dot(s, y), floor, dot(y, u))


def damp_change(s: jax.Array, y: jax.Array, floor: ArrayLike) -> jax.Array:
    """Powell's damping on the identity: returns a `y` with sᵀy ≥ `floor` · sᵀs.

    This second stage of the 2020 method has a pole unless `floor` is at most one. The 2021
    method takes `y + floor * s` instead, which is sound for any `floor`.
    """
    return _blend(y, s, dot(s, y), floor, dot(s, s))


def rank_two(s: jax.Array, y: jax.Array, u: jax.Array) -> Pair:
    """Returns p and q such that H + ppᵀ − qqᵀ is the BFGS update of H, given u = Hy.

    It equals H + (ρ²yᵀu + ρ) ssᵀ − ρ (suᵀ + usᵀ) with ρ = 1 / sᵀy, but stays exactly symmetric
    under rounding and never forms ρ².
    """
    curvature = dot(s, y)
    root = jnp.sqrt(curvature + dot(y, u))
    q = divide(u, root)
    return divide(root, curvature) * s - q, q
