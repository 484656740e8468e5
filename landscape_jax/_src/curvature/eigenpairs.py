"""The largest eigenvalues with their vectors, by the Lanczos method with thick restarts.

Lanczos builds an orthonormal basis V and the small matrix T = VᵀHV, whose eigenpairs (θ, y) give
the Ritz pairs (θ, Vy). When the basis is full, the best Ritz vectors replace it, so memory does
not grow with the number of steps (Wu and Simon, SIAM J. Matrix Anal. Appl. 22, 2000).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.checks import check_count
from _lossax.trees import PyTree
from landscape_jax._src.curvature import vectors
from landscape_jax._src.curvature.lanczos import MIN_STEPS, Ritz, allowed_error, check_stopping
from landscape_jax._src.curvature.vectors import Product

# Beyond this many vectors, orthogonalizing costs more than rarer restarts save.
_BASIS_SIZE = 24


class _Found(NamedTuple):
    """The best k pairs of the runs so far, but for their vectors. A missing value is -inf."""

    values: Any
    residuals: Any
    runs: Any = 0
    steps: Any = 0
    converged: Any = True
    complete: Any = False  # No further run can change the answer.


class _Projection(NamedTuple):
    """H on the basis, whose last vector q is kept outside the stack of m others."""

    matrix: Any  # T's lower triangle, (m + 1, m + 1). Row `filled` is q's.
    values: Any  # θ, descending; -inf for rows not in use.
    rotation: Any  # Row i is y for the ith value.
    # An eigenvector whose value is the rival's (see `_thresholds`), had it a part of 1 in the
    # start, would have these parts in the basis and in the next q. No part can in fact exceed 1.
    growth: Any
    coupling: Any  # β, the norm of what was new in Hq. A pair's residual is |β y[filled]|.
    noise: Any  # The largest |uᵀHv - vᵀHu| seen, which limits the accuracy.
    filled: Any = 0  # The rows of the stack in use.
    steps: Any = 0
    done: Any = False
    converged: Any = False


class _Limits(NamedTuple):
    tolerance: float
    max_steps: int
    rounding: float
    size: int

    def allowed(self, values: Any, others: Any) -> Any:
        xp, values, others = vectors.small(values, others)
        size = lambda x: xp.where(xp.isfinite(x), abs(x), 0)
        return allowed_error(size(values), size(others).max(), self.tolerance, self.rounding)


def top_eigenpairs(
    product: Product,
    like: PyTree,
    *,
    key: jax.Array,
    k: int = 1,
    tolerance: float = 1e-3,
    max_steps: int = 300,
    basis_size: int | None = None,
    start: PyTree = None,
) -> Ritz:
    """Returns the `k` largest eigenvalues of a symmetric operator, by signed value, with vectors.

    It is pure, and runs under `jit`. One Lanczos run sees a repeated eigenvalue once, so further
    runs, orthogonal to what was found, go on until no copy that matters can be missing.

    Args:
        product: Multiplies a tree like `like` by the operator; see `hessian_product`.
        like: A tree of floating arrays, of which only the shapes, dtypes and shardings count.
        key: Draws the starting vectors.
        k: How many pairs.
        tolerance: Each residual ‖Hv - λv‖ must fall to this share of |λ|, or to rounding.
        max_steps: The most products in one run.
        basis_size: The vectors stored, more than `k`; two more are at work. By default it is what
            fits in 1 GiB, from 2 `k` up to 24 or 3 `k`. A small basis takes more steps.
        start: A guess at the top eigenvector.

    Examples:
        >>> scales = jnp.array([-5.0, 1.0, 3.0])
        >>> top = top_eigenpairs(lambda v: scales * v, scales, key=jax.random.key(0), k=2)
        >>> top.values.round(3).tolist()
        [3.0, 1.0]
    """
    vectors.check_real(like)
    rows = _stored_rows(like, k, basis_size)
    check_stopping(tolerance, max_steps, least=k)
    start = None if start is None else vectors.packed(product, start)[1]
    product, like, unpack = vectors.packed(product, like)
    limits = _Limits(tolerance, max_steps, vectors.rounding(like), vectors.size(like))
    zeros = functools.partial(np.zeros, dtype=vectors.scalar_dtype(like))
    square, growth = zeros((rows + 1, rows + 1)), np.eye(1, rows + 2, dtype=zeros(0).dtype)[0]
    empty = _Projection(square, zeros(rows + 1), square, growth, zeros(()), zeros(()))
    restart = functools.partial(_restart, max(k, rows // 2))

    def run(previous: tuple[_Found, PyTree]) -> tuple[_Found, PyTree]:
        found, locked = previous
        known = (found.values > -np.inf).sum()

        def step(state: Any) -> Any:
            basis, vector, old = state
            couplings = old.matrix[old.filled]
            following, alpha, beta, parts = _orthogonalize(
                vectors.multiply(product, vector),
                vector,
                basis,
                old.filled,
                couplings,
                locked,
                known,
            )
            new = _extend(old, alpha, beta, parts, found, limits)
            # A run also ends with a restart, which forms the Ritz vectors.
            full = new.done | (new.filled == rows)
            basis, new = vectors.branch(full, restart, _append, basis, vector, new)
            return basis, following, new

        noise = lambda: vectors.random(jax.random.normal, key, found.runs, like)
        begin = lambda: (*_begin(rows, noise(), start, locked, known), empty)
        basis, last = vectors.loop(lambda state: state[2].done ^ True, step, begin())[::2]
        found, order = _merge(last, found, limits)
        return found, _select(order, locked, basis)

    nothing = _Found(zeros(k) - np.inf, zeros(k))
    if k == 1:  # A copy of the only value would change nothing.
        found, stack = run((nothing, None))
    else:
        goes_on = lambda state: state[0].complete ^ True
        found, stack = vectors.loop(goes_on, run, (nothing, vectors.empty_stack(k, like)))
    return Ritz(found.values, found.residuals, found.converged, found.steps, unpack(stack))


def num_copies(like: PyTree, k: int, basis_size: int | None) -> int:
    """Returns how many vectors `top_eigenpairs` holds at its peak."""
    rows = _stored_rows(like, k, basis_size)
    return rows + 2 + (4 * k if k > 1 else 0)


def _stored_rows(like: PyTree, k: int, basis_size: int | None) -> int:
    """Checks `k` and `basis_size`, and returns how many vectors the basis stores."""
    check_count("k", k)
    if k > (size := vectors.size(like)):
        raise ValueError(f"`k` is {k}, but there are only {size} weights.")
    if basis_size is None:
        basis_size = vectors.affordable_rows(like, 2 * k, max(_BASIS_SIZE, 3 * k))
    check_count("basis_size", basis_size, minimum=k + 1)
    return basis_size


def _begin(rows: int, vector: PyTree, start: PyTree, locked: PyTree, known: Any) -> Any:
    """Returns an empty basis, and a first q that is orthogonal to the known eigenvectors."""
    if start is not None:
        # A stale guess can be an eigenvector that is no longer the top one. Noise reveals that.
        guess = vectors.normalized(jax.tree.map(lambda x, y: jnp.array(x, y.dtype), start, vector))[
            0
        ]
        vector = vectors.subtract(guess, 0.1, vectors.normalized(vector)[0])
    if locked is not None:
        vector, _ = vectors.orthogonalize(vector, locked, known)
    return vectors.empty_stack(rows, vector), vectors.normalized(vector)[0]


def _orthogonalize(
    image: PyTree,
    vector: PyTree,
    basis: PyTree,
    filled: Any,
    couplings: Any,
    locked: PyTree,
    known: Any,
) -> tuple[PyTree, jax.Array, jax.Array, jax.Array]:
    """From Hq, returns the next q, α = qᵀHq, β, and the parts along the basis."""
    rest = vectors.subtract(image, alpha := vectors.dot(vector, image), vector)
    rest, parts = vectors.orthogonalize(rest, basis, filled, (couplings != 0).argmax())
    rest = vectors.subtract(rest, vectors.dot(vector, rest), vector)
    if locked is not None:
        rest, _ = vectors.orthogonalize(rest, locked, known, small_before=known)
    following, beta = vectors.normalized(rest)
    return following, alpha, beta, parts


def _extend(
    old: _Projection, alpha: Any, beta: Any, parts: Any, found: _Found, limits: _Limits
) -> _Projection:
    """Completes q's row of T, and decides whether the run is over."""
    xp, old, alpha, beta, parts, found = vectors.small(old, alpha, beta, parts, found)
    j, k, steps, index = old.filled, len(found.values), old.steps + 1, xp.arange(len(old.matrix))
    finite = xp.isfinite(alpha + beta)
    matrix = old.matrix + xp.diag(xp.where((index == j) & finite, alpha, 0))
    values, rotation = _ritz_pairs(matrix, index <= j)
    every = xp.concatenate([values, found.values])
    spanned = j + 1 + xp.isfinite(found.values).sum() == limits.size
    exhausted = spanned | (beta <= limits.allowed(xp.zeros_like(beta), every))
    noise = xp.maximum(old.noise, abs(parts - old.matrix[j, :-1]).max())

    floor, rival = _thresholds(found.values, limits)
    growth = xp.where(xp.isfinite(rival), rival, 0) * old.growth[j]
    growth = (growth - xp.sum(matrix[j] * old.growth[:-1])) / xp.where(exhausted, 1, beta)
    # In 99.9% of starts, an eigenvector's part exceeds 1e-3 / sqrt(size).
    ruled_out = (values[0] <= floor) & (abs(growth) > 1e3 * math.sqrt(limits.size))

    beta, allowed = xp.where(exhausted, 0, beta), limits.allowed(values[:k], every)
    new = values[:k] > floor
    close = abs(beta * rotation[:k, j]) <= xp.maximum(allowed, noise)
    late = steps >= min(max(k, MIN_STEPS), limits.max_steps)
    settled = exhausted | ruled_out | (late & close[0] & xp.all(close | ~new))
    return _Projection(
        matrix=matrix,
        values=xp.where(finite, values, xp.nan),
        rotation=rotation,
        growth=xp.where(xp.arange(len(index) + 1) == j + 1, growth.clip(-1e18, 1e18), old.growth),
        coupling=beta,
        noise=noise,
        filled=j,
        steps=steps,
        done=settled | (steps >= limits.max_steps) | ~finite,
        converged=settled & finite & xp.all((noise <= allowed) | ~new),
    )


def _thresholds(values: Any, limits: _Limits) -> tuple[Any, Any]:
    """Returns what a new value must exceed, and the rival: the least found whose copy would."""
    xp, values = vectors.small(values)
    floor = values[-1] + limits.allowed(values[-1], values)
    return floor, xp.where(values > floor, values, xp.inf).min()


def _ritz_pairs(matrix: Any, used: Any) -> tuple[Any, Any]:
    """Returns the descending eigenpairs of the rows in use, given their lower triangle."""
    xp, matrix, used = vectors.small(matrix, used)
    symmetric = matrix + xp.tril(matrix, -1).T
    below = -2 * abs(symmetric).sum(axis=1).max()  # Below them all, by Gershgorin's theorem.
    padding = xp.diag(xp.where(used, 0, xp.where(below < 0, below, -1)))
    values, columns = xp.linalg.eigh(symmetric + padding)
    return xp.where(used, values[::-1], -xp.inf), xp.where(used[None], columns.T[::-1], 0)


def _append(basis: PyTree, vector: PyTree, old: _Projection) -> tuple[PyTree, _Projection]:
    xp, old = vectors.small(old)
    j, index = old.filled, xp.arange(len(old.matrix))
    matrix = xp.where(xp.outer(index == j + 1, index == j), old.coupling, old.matrix)
    return vectors.with_row(basis, j, vector), old._replace(matrix=matrix, filled=j + 1)


def _restart(
    keep: int, basis: PyTree, vector: PyTree, old: _Projection
) -> tuple[PyTree, _Projection]:
    """Replaces the basis by the best `keep` Ritz vectors, on which T is diagonal."""
    xp, old = vectors.small(old)
    j, best, index = old.filled, old.rotation[:keep], xp.arange(len(old.matrix))
    diagonal = xp.diag(xp.where((index < keep) & xp.isfinite(old.values), old.values, 0))
    couplings = xp.where(index < keep, old.coupling * old.rotation[:, j], 0)
    matrix = xp.where(index[:, None] == keep, couplings[None], diagonal)
    growth = xp.append(xp.sum(best * old.growth[None, :-1], axis=1), old.growth[j + 1])
    growth = xp.pad(growth, (0, len(index) - keep))
    weights = xp.where(index[None] < j, best, 0)[:, :-1], best[:, j]
    basis = jax.tree.map(lambda rows, q: _rotate(rows, q, *weights), basis, vector)
    return basis, old._replace(matrix=matrix, filled=xp.full_like(j, keep), growth=growth)


@functools.partial(jax.jit, donate_argnums=0)
def _rotate(rows: jax.Array, q: jax.Array, weights: jax.Array, last: jax.Array) -> jax.Array:
    """Overwrites the first rows of one leaf with `weights @ rows + outer(last, q)`."""
    new = vectors.combine(weights, rows) + jax.vmap(lambda y: y.astype(q.dtype) * q)(last)
    return rows.at[: len(new)].set(new)


def _merge(run: _Projection, old: _Found, limits: _Limits) -> tuple[_Found, Any]:
    """Keeps the best k of the old pairs and a finished run's; also returns their positions."""
    xp, run, old = vectors.small(run, old)
    k, failed = len(old.values), xp.isnan(run.values[0])
    new = run.values[:k] > _thresholds(old.values, limits)[0]
    values = xp.concatenate([old.values, xp.where(new, run.values[:k], -xp.inf)])
    residuals = xp.append(old.residuals, xp.maximum(abs(run.matrix[run.filled, :k]), run.noise))
    order = xp.argsort(-values, stable=True)[:k]
    values = xp.where(failed, xp.nan, values[order])
    final = (_thresholds(values, limits)[1] == xp.inf) | ~run.converged | (k == limits.size)
    complete = (xp.isfinite(values[-1]) & final) | ~new.any()
    steps, converged = old.steps + run.steps, old.converged & run.converged
    return _Found(values, residuals[order], old.runs + 1, steps, converged, complete), order


@jax.jit
def _select(order: jax.Array, locked: PyTree, basis: PyTree) -> PyTree:
    """Returns the rows at these positions among the k locked ones and the first k of the basis."""
    k = len(order)
    new = jax.tree.map(lambda rows: rows[:k], basis)
    if locked is None:
        return new
    picks = jax.nn.one_hot(order, 2 * k)
    return optax.tree.add(vectors.combine(picks[:, :k], locked), vectors.combine(picks[:, k:], new))
