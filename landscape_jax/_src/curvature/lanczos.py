"""The ends and the density of a spectrum, by the Lanczos recurrence on three vectors.

    β[j] q[j+1] = H q[j] - α[j] q[j] - β[j-1] q[j-1],    α[j] = q[j]ᵀ H q[j].

Only the tridiagonal matrix T of α and β is kept. In floating point the q lose their orthogonality,
and T gains copies of eigenvalues that have converged. That moves neither end of its spectrum, and
the copies share their weight in the density.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.checks import check_count, check_number
from _lossax.replicas import varying_like
from _lossax.trees import PyTree
from landscape_jax._src.curvature import vectors
from landscape_jax._src.curvature.vectors import Product

# An outlier holds 1/n of a random vector, so the first steps can look converged without it.
MIN_STEPS = 8
NUM_COPIES = 3  # The vectors that the recurrence holds.


class Ritz(NamedTuple):
    """Approximate eigenvalues, from `top_eigenpairs` or `extreme_eigenvalues`.

    Attributes:
        values: The estimates; NaN if a product was not finite.
        residuals: ‖Hv - λv‖ for each, or the products' own error if that is larger. An eigenvalue
            lies within this distance, and usually far closer.
        converged: Whether all of them reached the tolerance.
        steps: The number of products.
        vectors: The unit eigenvectors along a leading axis of each leaf, if they were computed.
    """

    values: np.ndarray | jax.Array
    residuals: np.ndarray | jax.Array
    converged: Any
    steps: Any
    vectors: PyTree = None


class _Tridiagonal(NamedTuple):
    """T so far, padded with zeros."""

    alpha: Any
    beta: Any  # Zero at the last step if no new direction was left.
    noise: Any  # The largest |uᵀHv - vᵀHu| seen, which limits the accuracy.
    steps: Any = 0
    goes_on: Any = True


def check_stopping(tolerance: float, max_steps: int, least: int) -> None:
    """Checks the options that end a run."""
    check_number("tolerance", tolerance, lambda share: 0 < share < 1, "between 0 and 1")
    check_count("max_steps", max_steps, minimum=least)


def allowed_error(values: Any, scale: Any, tolerance: float, rounding: float) -> Any:
    """Returns `tolerance` of each value's own size, or the rounding at the spectrum's `scale`."""
    return (tolerance * abs(values)).clip(min=rounding * scale)


def extreme_eigenvalues(
    product: Product,
    like: PyTree,
    *,
    key: jax.Array,
    tolerance: float = 1e-2,
    max_steps: int = 1000,
) -> Ritz:
    """Returns the smallest and the largest eigenvalue of a symmetric operator.

    It is pure, and holds three vectors. Each end must reach `tolerance` relative to its own size,
    so a small one has the right sign. The arguments are those of `top_eigenpairs`.

    Examples:
        >>> scales = jnp.array([-5.0, 1.0, 3.0])
        >>> ends = extreme_eigenvalues(lambda v: scales * v, scales, key=jax.random.key(0))
        >>> ends.values.round(3).tolist()
        [-5.0, 3.0]
    """
    vectors.check_real(like)
    check_stopping(tolerance, max_steps, least=2)

    product, like, _ = vectors.packed(product, like)
    measure = functools.partial(_measure_ends, tolerance, vectors.rounding(like))

    def step(state: Any) -> Any:
        *pair, matrix = _step(product, state[:3])
        # Decomposing T costs steps³, so it waits for up to an eighth more steps.
        waited = 8 * (matrix.steps - state[3].steps) > matrix.steps - 2 * MIN_STEPS
        due = ~matrix.goes_on | ((matrix.steps >= MIN_STEPS) & waited)
        return *pair, *vectors.branch(due, measure, lambda *same: same, matrix, state[3])

    zeros = np.zeros(2, vectors.scalar_dtype(like))
    start = lambda: _begin(max_steps, vectors.random(jax.random.normal, key, 0, like))
    nothing = Ritz(zeros, zeros + np.inf, False, 0)
    return vectors.loop(lambda state: state[2].goes_on, step, (*start(), nothing))[3]


def estimate_density(
    product: Product, like: PyTree, *, key: jax.Array, steps: int = 60, samples: int = 4
) -> tuple[jax.Array, jax.Array]:
    """Returns the spectrum of a symmetric operator as nodes and weights, which sum to 1.

    This is stochastic Lanczos quadrature: each of `samples` runs of `steps` products starts from a
    vector of ±1. Its nodes are T's eigenvalues, and its weights the squared first entries of their
    eigenvectors. Both results have the shape `(samples, steps)`; a run that ends early is padded
    with zero weights. It is pure, and holds three vectors.
    """
    vectors.check_real(like)
    check_count("steps", steps)
    check_count("samples", samples)
    product, like, _ = vectors.packed(product, like)
    most = min(steps, vectors.size(like))

    def run(state: Any) -> Any:
        index, masses = state
        start = lambda: _begin(most, vectors.random(jax.random.rademacher, key, index, like))
        step = functools.partial(_step, product)
        xp, matrix = vectors.small(vectors.loop(lambda x: x[2].goes_on, step, start())[2])
        nodes, columns = _eigh(matrix)
        new = xp.pad(
            xp.stack([nodes, columns[0] ** 2 / samples]), ((0, 0), (0, steps - len(nodes)))
        )
        return index + 1, xp.where(
            (xp.arange(samples) == index)[None, :, None], new[:, None], masses
        )

    masses = varying_like(jnp.zeros((2, samples, steps), vectors.scalar_dtype(like)), like)
    nodes, weights = vectors.loop(lambda state: state[0] < samples, run, (0, masses))[1]
    return nodes, weights


def _begin(max_steps: int, start: PyTree) -> tuple[PyTree, PyTree, _Tridiagonal]:
    zeros = np.zeros(max_steps, vectors.scalar_dtype(start))
    return vectors.zeros(start), vectors.normalized(start)[0], _Tridiagonal(zeros, zeros, zeros[0])


def _step(product: Product, state: Any) -> tuple[PyTree, PyTree, _Tridiagonal]:
    previous, vector, old = state
    image, coupling = vectors.multiply(product, vector), old.beta[old.steps - 1]
    following, *numbers = _advance(image, previous, vector, coupling)
    xp, old, alpha, beta, noise = vectors.small(old, *numbers)
    now = xp.arange(len(old.alpha)) == old.steps
    alphas = xp.where(now, alpha, old.alpha)
    exhausted = beta <= vectors.rounding(vector) * xp.maximum(abs(alphas), old.beta).max()
    goes_on = ~exhausted & ~now[-1] & xp.isfinite(alpha + beta)
    betas, noise = xp.where(now & ~exhausted, beta, old.beta), xp.maximum(old.noise, abs(noise))
    return vector, following, _Tridiagonal(alphas, betas, noise, old.steps + 1, goes_on)


def _advance(image: PyTree, previous: PyTree, vector: PyTree, coupling: Any) -> tuple[PyTree, ...]:
    """From Hq, returns the next q, α, β, and a part along the previous q that should be zero."""
    rest = vectors.subtract(image, coupling, previous)
    rest = vectors.subtract(rest, alpha := vectors.dot(vector, rest), vector)
    # Removing what rounding left along both keeps it from adding up and passing for noise.
    rest = vectors.subtract(rest, noise := vectors.dot(previous, rest), previous)
    following, beta = vectors.normalized(vectors.subtract(rest, vectors.dot(vector, rest), vector))
    return following, alpha, beta, noise


def _eigh(matrix: _Tridiagonal) -> tuple[Any, Any]:
    """Decomposes T. Under `jit` it is padded with copies of α[0], which lies between its ends."""
    xp, (alpha, beta, _, steps, _) = vectors.small(matrix)
    size = steps if xp is np else len(alpha)
    used, finite = xp.arange(size) < steps, xp.isfinite(alpha + beta).all()
    above = xp.diag(xp.where(used[1:], beta[: size - 1], 0), 1)
    dense = xp.diag(xp.where(used, alpha[:size], alpha[0])) + above + above.T
    values, columns = xp.linalg.eigh(xp.where(finite, dense, 0))
    return xp.where(finite, values, xp.nan), columns


def _measure_ends(
    tolerance: float, rounding: float, matrix: _Tridiagonal, old: Ritz
) -> tuple[_Tridiagonal, Ritz]:
    """Returns the estimates, and ends the run if they have settled."""
    xp, matrix, old = vectors.small(matrix, old)
    values, columns = _eigh(matrix)
    ends, last = np.array([0, -1]), matrix.steps - 1
    values, residuals = values[ends], abs(matrix.beta[last] * columns[last, ends])
    # While a copy forms, the last entries say little. The old bound holds for a value near it.
    residuals = xp.minimum(residuals, old.residuals + abs(values - old.values))
    allowed = allowed_error(values, abs(values).max(), tolerance, rounding)
    goes_on = matrix.goes_on & xp.any(residuals > xp.maximum(allowed, matrix.noise))
    residuals = xp.maximum(residuals, matrix.noise)
    estimates = Ritz(values, residuals, xp.all(residuals <= allowed), matrix.steps)
    return matrix._replace(goes_on=goes_on), estimates
