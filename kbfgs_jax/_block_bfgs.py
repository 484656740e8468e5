"""BFGS with a block of pairs at a time. Pairs are rows: (stack, pairs, size)."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from kbfgs_jax._bfgs import divide
from kbfgs_jax._factors import EXACT, Dense, Limited, all_finite, choose

Updatable = TypeVar("Updatable", Dense, Limited)

_JITTER = 3e-3  # Pairs that are nearly dependent would otherwise magnify rounding.

product = functools.partial(jnp.matmul, precision=EXACT)


def orthonormalizer(gram: jax.Array, jitter: float) -> jax.Array:
    """Returns the lower triangular T of Gram-Schmidt, for which T ``gram`` Tᵀ = I.

    The diagonal is first raised by the share ``jitter``. So a row that depends on earlier ones
    fades out, instead of failing the factorization.
    """
    eye = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    squares = jnp.diagonal(gram, axis1=1, axis2=2)
    scale = divide(squares > 0, jnp.sqrt(jnp.abs(squares)))
    lower = lax.linalg.cholesky(gram * scale[:, None] * scale[..., None] + jitter * eye)
    return lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True) * scale[:, None]


def update(factor: Updatable, s: jax.Array, y: jax.Array) -> tuple[Updatable, jax.Array]:
    """Returns the factor that maps every y to its s, and whether each update was accepted.

    S Yᵀ must be symmetric, as it is when y is a Hessian's action on s. The pairs are first mixed
    so that S Yᵀ = I. The update is then (I − SᵀY) H (I − YᵀS) + SᵀS, which is positive
    semi-definite whatever the pairs, and equals BFGS on those pairs one after another.
    """
    mix = orthonormalizer(product(s, y.mT), _JITTER)
    s, y = product(mix, s), product(mix, y)
    accept = all_finite(s, y) & (s != 0).any(axis=(1, 2))
    s, y = choose(accept, (s, y), (jnp.zeros_like(s), jnp.zeros_like(y)))
    if isinstance(factor, Dense):
        u = factor.times(y)
        z = (product(product(y, u.mT), s) + s) / 2 - u
        change = product(jnp.concatenate([s, z], axis=1).mT, jnp.concatenate([z, s], axis=1))
        return Dense(factor.matrix + change), accept
    push = lambda rows, new: jnp.concatenate([rows[:, new.shape[1] :], new], axis=1)
    pushed = Limited(
        factor.scale,
        push(factor.steps - product(product(factor.steps, y.mT), s), s),
        push(factor.changes, y),
        push(factor.curvatures, jnp.ones(s.shape[:2], s.dtype)),
    )
    return choose(accept, pushed, factor), accept
