"""The Lanczos method, for a symmetric operator known only by its products with vectors.

The loop runs on the host. A product may then stream over a data set, the run stops as soon as it
has converged or spanned an invariant subspace, and only the vectors that it needed take memory.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Operator: TypeAlias = Callable[[jax.Array], jax.Array]

# An outlier holds 1/n of a random vector, so the first steps can look converged without it.
_MIN_STEPS = 8


class NotFiniteError(ValueError):
    """A product with the operator overflowed."""


class Ritz(NamedTuple):
    """What m steps know of the spectrum."""

    values: np.ndarray  # (m,), descending.
    coefficients: np.ndarray  # (m, m): column i holds the ith vector in terms of `basis`.
    residuals: np.ndarray  # (m,): |Hv - λv|, which bounds each value's error.
    basis: list[jax.Array]
    couplings: list[float]  # The norm b of what was new at each step.

    def vector(self, i: int) -> jax.Array:
        """Returns the ith approximate eigenvector."""
        vector = jnp.zeros_like(self.basis[0])
        for weight, q in zip(self.coefficients[:, i].tolist(), self.basis, strict=True):
            vector = _add_multiple(vector, weight, q)
        return vector

    def has_converged(self, indices: Sequence[int], allowed: float) -> bool:
        """Whether these values are within `allowed` of eigenvalues."""
        late = len(self.values) >= max(_MIN_STEPS, len(indices))
        return late and bool((self.residuals[list(indices)] <= allowed).all())

    def rules_out(self, value: float) -> bool:
        """Whether an eigenvalue as large as this would have shown itself by now.

        The step after this one has unit norm, and multiplies the start's part along an eigenvector
        by prod (λ - values) / prod couplings. That part exceeds 1e-3 / sqrt(n) in 99.9% of starts.
        """
        if value <= self.values[0]:
            return False
        growth = np.log(value - self.values).sum() - np.log(self.couplings).sum()
        return growth > math.log(1e3 * math.sqrt(self.basis[0].size))


def lanczos(
    product: Operator, start: jax.Array, steps: int, locked: Sequence[jax.Array] = ()
) -> Iterator[Ritz]:
    """Yields the estimates after each step, in the space orthogonal to `locked`.

    It ends after `steps`, or earlier with zero residuals if no new direction is left.
    """
    basis: list[jax.Array] = []
    diagonal: list[float] = []
    couplings: list[float] = []
    vector, _ = _orthonormalized(start, locked)
    while len(basis) < steps:
        basis.append(vector)
        image = product(vector)
        diagonal.append(quadratic_form(vector, image))
        vector, coupling = _orthonormalized(image, [*basis[::-1], *locked])
        _check_finite(coupling)
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(couplings, -1))
        negligible = coupling <= 16 * float(jnp.finfo(start.dtype).eps) * np.abs(values).max()
        exhausted = negligible or len(basis) + len(locked) == start.size
        couplings.append(coupling)
        residuals = (0 if exhausted else coupling) * np.abs(vectors[-1, ::-1])
        yield Ritz(values[::-1], vectors[:, ::-1], residuals, list(basis), list(couplings))
        if exhausted:
            return


def extremes(
    product: Operator, start: jax.Array, tolerance: float, steps: int
) -> tuple[float, float]:
    """Returns the smallest and the largest eigenvalue."""
    for ritz in lanczos(product, start, steps):
        if ritz.has_converged([0, -1], tolerance * np.abs(ritz.values).max()):
            break
    _warn_if_short(ritz.residuals[[0, -1]], tolerance * np.abs(ritz.values).max())
    return float(ritz.values[-1]), float(ritz.values[0])


def top_eigenpairs(
    product: Operator, draw: Callable[[int], jax.Array], k: int, tolerance: float, steps: int
) -> list[tuple[float, float, jax.Array]]:
    """Returns the value, residual and vector of the k largest eigenvalues, repeats included.

    One run sees a repeated eigenvalue once. So further runs, from `draw(attempt)` and orthogonal
    to all that was found, go on until no copy that would change the answer can be missing.
    """
    found: list[tuple[float, float, jax.Array]] = []
    allowed, floor, rival = 0.0, -math.inf, -math.inf
    for attempt in itertools.count():
        for ritz in lanczos(product, draw(attempt), steps, [vector for *_, vector in found]):
            allowed = max(allowed, tolerance * np.abs(ritz.values).max())
            new = np.flatnonzero(ritz.values[:k] > floor).tolist()
            if not ritz.residuals.any() or (not new and ritz.rules_out(rival)):
                break
            if ritz.has_converged(range(k) if attempt == 0 else new or [0], allowed):
                break
        found += [(ritz.values[i], ritz.residuals[i], ritz.vector(i)) for i in new]
        found.sort(key=lambda pair: -pair[0])
        if len(found) >= k:
            floor = found[k - 1][0] + allowed
            # A copy of the kth value would change nothing; a copy of any larger one would.
            rival = min((value for value, *_ in found if value > floor), default=math.inf)
        if not new or rival == math.inf or len(found) == ritz.basis[0].size:
            break
    _warn_if_short(np.array([residual for _, residual, _ in found[:k]]), allowed)
    return found[:k]


def quadratic_form(vector: jax.Array, image: jax.Array) -> float:
    """Returns vᵀHv, given v and Hv."""
    return _check_finite(float(_dot(vector, image)))


def _check_finite(value: float) -> float:
    if not math.isfinite(value):
        raise NotFiniteError("The Hessian is not finite here. Check the loss and its gradient.")
    return value


def _warn_if_short(residuals: np.ndarray, allowed: float) -> None:
    if (residuals > allowed).any():
        warnings.warn(
            f"The eigenvalues are known only to within {residuals.max():.3g}. Raise `max_steps`.",
            RuntimeWarning,
            stacklevel=4,
        )


def _orthonormalized(vector: jax.Array, others: Sequence[jax.Array]) -> tuple[jax.Array, float]:
    """Returns the direction and the norm of what is left after removing `others`."""
    # One pass leaves rounding errors of the size of what it removed; a second removes those.
    for other in (*others, *others):
        vector = _without(vector, other)
    vector, norm = _normalized(vector)
    return vector, float(norm)


@jax.jit
def _dot(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.sum(first * second)


@functools.partial(jax.jit, donate_argnums=0)
def _without(vector: jax.Array, unit: jax.Array) -> jax.Array:
    return vector - _dot(vector, unit) * unit


@functools.partial(jax.jit, donate_argnums=0)
def _add_multiple(total: jax.Array, weight: float, vector: jax.Array) -> jax.Array:
    return total + weight * vector


@jax.jit
def _normalized(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    norm = jnp.sqrt(_dot(vector, vector))
    return vector / jnp.where(norm > 0, norm, 1), norm
