"""Two quasi-Newton approximations H of the inverse Hessian, with the same methods.

`times(g)` is Hg. `update(s, y, sBs, fresh)` takes in a step s and its change of gradient y, with
sᵀy > 0; `sBs` is sᵀH⁻¹s, and `fresh` drops all that H had learnt.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from _lossax import model
from _lossax.replicas import Replicas
from kbfgs_jax._src.full_batch import kernels
from kbfgs_jax._src.full_batch.vectors import matmul, ravel, split

_WIDEST_FACTOR = 2048  # Beyond it, inverting a factor costs more than the steps that use it.
_FACTOR_DAMPING = 1e-2  # Of a factor's trace. On Burgers' equation, 1e-4 loses all the gain.


class Dense(NamedTuple):
    """A full matrix, with the self-scaled Broyden update (Urbán et al., arXiv 2405.04230).

    H ← (H − ppᵀ + φ vvᵀ) / τ + qqᵀ, with p = Hy / √(yᵀHy), q = s / √(sᵀy) and v = √h q − p.
    BFGS has φ = τ = 1. Here both follow from h = yᵀHy / sᵀy and b = sᵀH⁻¹s / sᵀy.
    """

    matrix: jax.Array  # (parameters, parameters).

    def times(self, g: jax.Array, leaves: Sequence[Any]) -> jax.Array:
        return matmul(self.matrix, g)

    def update(self, s: jax.Array, y: jax.Array, sBs: jax.Array, fresh: jax.Array) -> Self:
        sy = matmul(s, y)
        scale = sy / matmul(y, y)
        u = jnp.where(fresh, scale * y, matmul(self.matrix, y))
        h, b = matmul(y, u) / sy, jnp.where(fresh, matmul(s, s) / scale, sBs) / sy
        phi, tau = _self_scaling(h, b, len(s))
        p, q = u / jnp.sqrt(h * sy), s / jnp.sqrt(sy)
        v = jnp.sqrt(h) * q - p
        old = jnp.where(fresh, scale * jnp.eye(len(s), dtype=s.dtype), self.matrix)
        new = (old - jnp.outer(p, p) + phi * jnp.outer(v, v)) * (1 / tau) + jnp.outer(q, q)
        return type(self)(new)


def _self_scaling(h: jax.Array, b: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns φ and τ, by Al-Baali's rules, which keep H positive definite."""
    # By Cauchy-Schwarz a ≥ 0. At zero, v vanishes and any θ will do.
    a = jnp.maximum(b * h - 1, jnp.finfo(h.dtype).eps)
    # h (1 − √(a / (1 + a))), without the cancellation.
    least = jnp.minimum(1, h / (1 + a + jnp.sqrt(a) * jnp.sqrt(1 + a)))
    theta = jnp.maximum((least - 1) / a, jnp.minimum(1 / least, (1 - b) / b))
    sigma = jnp.maximum(1 + a * theta, least)
    root, cap = sigma ** (-1 / max(size - 1, 1)), jnp.minimum(1, 1 / b)
    tau = jnp.where(theta > 0, cap * jnp.minimum(root, 1 / theta), jnp.minimum(cap * root, sigma))
    return (1 - theta) / sigma, tau


class Limited(NamedTuple):
    """Limited-memory BFGS that starts from Kronecker factors, H₀ = γ diag(A⁻¹ ⊗ B⁻¹, ...).

    For a kernel whose gradient is Σ u vᵀ, A is Σ |v|² uuᵀ and B is Σ |u|² vvᵀ, each scaled to a
    trace of one and damped. So a kernel's stiffest direction is scaled about as a leaf without
    factors is, and its softer ones are lengthened.
    """

    steps: jax.Array  # (memory, parameters): s / √(sᵀy), in a ring. Unused rows are zero.
    changes: jax.Array  # (memory, parameters): y / √(sᵀy).
    newest: jax.Array  # The row that was written last, in int32.
    factors: tuple[tuple[jax.Array, jax.Array] | None, ...]  # A⁻¹ and B⁻¹ for each leaf.

    @classmethod
    def empty(cls, leaves: Sequence[Any], memory: int, dtype: jnp.dtype) -> Self:
        shape = memory, sum(leaf.size for leaf in leaves)
        factors = tuple(
            (jnp.eye(leaf.shape[0], dtype=dtype), jnp.eye(leaf.shape[1], dtype=dtype))
            if leaf.ndim == 2 and max(leaf.shape) <= _WIDEST_FACTOR
            else None
            for leaf in leaves
        )
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0), factors)

    def times(self, g: jax.Array, leaves: Sequence[Any]) -> jax.Array:
        """The two-loop recursion, with γ = sᵀy / yᵀH₀y for the newest pair."""

        def precondition(vector: jax.Array) -> jax.Array:
            blocks = zip(split(vector, leaves), self.factors, strict=True)
            return ravel([matmul(matmul(f[0], m), f[1]) if f else m for m, f in blocks], g.dtype)

        def back(q: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            alpha = matmul(self.steps[row], q)
            return q - alpha * self.changes[row], alpha

        def forth(r: jax.Array, pair: Any) -> tuple[jax.Array, None]:
            row, alpha = pair
            return r + (alpha - matmul(self.changes[row], r)) * self.steps[row], None

        rows = (self.newest - jnp.arange(len(self.steps), dtype=jnp.int32)) % len(self.steps)
        q, alphas = lax.scan(back, g, rows)
        y = self.changes[self.newest]
        r = precondition(q) / matmul(y, precondition(y))
        return lax.scan(forth, r, (rows, alphas), reverse=True)[0]

    def update(self, s: jax.Array, y: jax.Array, sBs: jax.Array, fresh: jax.Array) -> Self:
        newest, root = (self.newest + 1) % len(self.steps), jnp.sqrt(matmul(s, y))
        push = lambda rows, row: jnp.where(fresh, 0, rows).at[newest].set(row / root)
        return type(self)(push(self.steps, s), push(self.changes, y), newest, self.factors)

    def refresh(
        self, loss: Callable[..., jax.Array], leaves: Sequence[jax.Array], replicas: Replicas
    ) -> Self:
        """Measures the factors anew, in one forward and backward pass."""
        trace = model.Trace(loss, leaves)
        places = [k for k in kernels.dense_kernels(trace, leaves) if self.factors[k]]
        factors = list(self.factors)
        for place, rows in kernels.outer_factors(trace, leaves, places)[0].items():
            u, v = (x.astype(self.steps.dtype) for x in rows)
            factors[place] = _inverse_factor(u, v, replicas), _inverse_factor(v, u, replicas)
        return self._replace(factors=tuple(factors))


def _inverse_factor(rows: jax.Array, other: jax.Array, replicas: Replicas) -> jax.Array:
    weighted = rows * jnp.linalg.norm(other, axis=1, keepdims=True)
    moment = replicas.average(matmul(weighted.T, weighted))
    eye = jnp.eye(len(moment), dtype=moment.dtype)
    factor = lax.linalg.cholesky(moment / jnp.trace(moment) + _FACTOR_DAMPING * eye)
    inverse = jax.scipy.linalg.cho_solve((factor, True), eye)
    return jnp.where(jnp.isfinite(inverse).all(), inverse, eye)  # No gradient reached the layer.
