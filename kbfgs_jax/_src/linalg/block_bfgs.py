"""BFGS with a block of pairs at a time. Pairs are rows: (stack, pairs, size)."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kbfgs_jax._src.linalg.bfgs import Pair
from kbfgs_jax._src.linalg.factors import EXACT, Dense, Limited, choose

Updatable: TypeAlias = Dense | Limited

_JITTER = 3e-3  # Pairs that are nearly dependent would otherwise magnify rounding.

product = functools.partial(jnp.matmul, precision=EXACT)


@functools.partial(jax.jit, static_argnums=1)
def orthonormalizer(gram: jax.Array, jitter: float) -> jax.Array:
    """Returns the lower triangular T of Gram-Schmidt, for which T `gram` Tᵀ = I.

    The diagonal is first raised by the share `jitter`. So a row that depends on earlier ones
    fades out, instead of failing the factorization.
    """
    eye = np.eye(gram.shape[-1], dtype=gram.dtype)[None]
    squares = (gram * eye).sum(axis=1, keepdims=True)
    scale = jnp.where(squares > 0, lax.rsqrt(squares), 0)
    scaled = gram * scale * scale.mT + jitter * eye
    return lax.platform_dependent(scaled, scale * eye, cpu=_eliminate, default=_solve_cholesky)


def _solve_cholesky(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """Returns L⁻¹ `right`, where L Lᵀ = `matrix`."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)


def _eliminate(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """Does the same by Gaussian elimination, without LAPACK.

    On a CPU, a batched LAPACK call hands its batch to XLA's thread pool and blocks one of that
    pool's threads while it waits. As many such calls at once as there are threads never end.
    """
    size = matrix.shape[-1]
    index = np.arange(size)[None, :, None]

    def pivot(i: jax.Array, rows: jax.Array) -> jax.Array:
        row = lax.dynamic_slice_in_dim(rows, i, 1, axis=1)
        row *= lax.rsqrt(lax.dynamic_slice_in_dim(row, i, 1, axis=2))
        return jnp.where(index == i, row, rows - jnp.where(index > i, row[..., :size].mT * row, 0))

    return lax.fori_loop(0, size, pivot, jnp.concatenate([matrix, right], axis=2))[..., size:]


def _apply(factor: Updatable, s: jax.Array, y: jax.Array, accept: jax.Array) -> Updatable:
    """Returns (I − SᵀY) H (I − YᵀS) + Sᵀ (2I − SYᵀ) S, where S and Y are zero unless accepted.

    The last term is SᵀS but for pairs that have partly faded. This form keeps those from changing
    a factor that already maps y to s. A limited-memory factor keeps only the diagonal of 2I − SYᵀ.
    """
    if isinstance(factor, Dense):
        miss = factor.times(y) - s
        z = product(product(y, miss.mT), s) / 2 - miss
        change = product(jnp.concatenate([s, z], axis=1).mT, jnp.concatenate([z, s], axis=1))
        return Dense(factor.matrix + change)
    push = lambda rows, new: jnp.concatenate([rows[:, new.shape[1] :], new], axis=1)
    pushed = Limited(
        factor.scale,
        push(factor.steps - product(product(factor.steps, y.mT), s), s),
        push(factor.changes, y),
        push(factor.curvatures, 2 - (s * y).sum(axis=2)),
    )
    return choose(accept, pushed, factor)


@jax.jit
def update(
    factors: Sequence[Updatable], pairs: Sequence[Pair]
) -> tuple[list[Updatable], jax.Array]:
    """Returns factors that map every y to its s, and flags (factors, stack) for those updated.

    S Yᵀ must be symmetric, as it is when y is a Hessian's action on s. The pairs are first mixed
    so that S Yᵀ = I, in one factorization for all the factors. The update then equals BFGS on
    those pairs one after another, and is positive semi-definite whatever they are.
    """
    # Any entry of a pair that is not finite reaches its Gram matrix, and so the mixture.
    grams = jnp.concatenate([product(s, y.mT) for s, y in pairs])
    mixes = orthonormalizer(grams, _JITTER).reshape(len(pairs), -1, *grams.shape[1:])
    sizes = jnp.abs(mixes).sum(axis=(2, 3))
    accepted = (sizes > 0) & (sizes < jnp.inf)
    updated = []
    for factor, pair, mix, accept in zip(factors, pairs, mixes, accepted, strict=True):
        s, y = (jnp.where(accept[:, None, None], product(mix, x), 0) for x in pair)
        updated.append(_apply(factor, s, y, accept))
    return updated, accepted
