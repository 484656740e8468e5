"""Unbiased estimates of an operator's trace and diagonal, from products with vectors ω of ±1.

Hutchinson's samples are ωᵀHω and ω ⊙ Hω. XTrace and XDiag draw r vectors at once. For each ω they
compute exactly the part of H within the span of the other r - 1 images, and sample only the rest
(Epperly, Tropp and Webber, SIAM J. Matrix Anal. Appl. 45, 2024). That pays where a few large
eigenvalues dominate, as in a trained network.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from _lossax.checks import check_count
from _lossax.replicas import varying_like
from _lossax.trees import PyTree
from landscape_jax._src.curvature import vectors
from landscape_jax._src.curvature.vectors import Product

TraceMethod: TypeAlias = Literal["hutchinson", "xtrace"]
DiagonalMethod: TypeAlias = Literal["hutchinson", "xdiag"]

# Orthogonalizing r vectors takes r² passes over one, which beyond this rivals the 2 r products.
_MAX_RANK = 50


class Estimate(NamedTuple):
    """A random estimate and its standard error, both numbers or both trees."""

    value: PyTree
    stderr: PyTree


class _Moments(NamedTuple):
    number: jax.Array
    mean: PyTree
    squares: PyTree  # The sum of squared deviations from the mean.


class _Sketch(NamedTuple):
    """The images Y = HΩ as Y = QR, and how to leave each one out."""

    basis: PyTree  # Q, as a stack.
    triangle: jax.Array  # Row i is r[i], the coordinates of the ith image.
    # Row i is the unit s[i] that is orthogonal to all other r, so that Q (I - s sᵀ) Qᵀ projects
    # on the other images.
    normals: jax.Array


def estimate_trace(
    product: Product,
    like: PyTree,
    *,
    key: jax.Array,
    samples: int = 100,
    method: TraceMethod = "hutchinson",
) -> Estimate:
    """Estimates the trace of a symmetric operator from at most `samples` products.

    It is pure. `"hutchinson"` holds two vectors, and `"xtrace"` up to `samples / 2` more, within
    1 GiB. The other arguments are those of `top_eigenpairs`.

    Examples:
        >>> scales = jnp.array([-5.0, 1.0, 3.0])
        >>> float(estimate_trace(lambda v: scales * v, scales, key=jax.random.key(0)).value)
        -1.0
    """
    rank = sketch_rank(like, samples, method, "xtrace")
    product, like, _ = vectors.packed(product, like)
    if not rank:
        return hutchinson(product, like, key, samples, _trace_sample)

    def add_round(index: jax.Array, moments: _Moments) -> _Moments:
        signs = lambda i: _signs(key, index * rank + i, like)
        sketch = _sketch(product, signs, rank, like)

        def project(i: jax.Array, tables: Any) -> Any:
            image = vectors.multiply(product, vectors.row(sketch.basis, i))
            return _project(i, tables, sketch.basis, signs(i), image)

        tables = _repeat(rank, project, jnp.zeros_like(jnp.stack([sketch.triangle] * 2)))
        return _add_xtrace(moments, sketch.triangle, sketch.normals, *tables)

    zero = varying_like(jnp.zeros((), vectors.scalar_dtype(like)), like)
    return _estimate(_repeat(samples // (2 * rank), add_round, _no_moments(zero)), _EXCHANGEABLE)


def estimate_diagonal(
    product: Product,
    like: PyTree,
    *,
    key: jax.Array,
    samples: int = 100,
    method: DiagonalMethod = "hutchinson",
) -> Estimate:
    """Estimates the diagonal of a symmetric operator, as a tree like `like`.

    It is pure. `"hutchinson"` holds four vectors, and `"xdiag"` up to `samples` more, within
    2 GiB. The other arguments are those of `estimate_trace`.
    """
    rank = sketch_rank(like, samples, method, "xdiag")
    product, like, unpack = vectors.packed(product, like)
    if not rank:
        return Estimate(*map(unpack, hutchinson(product, like, key, samples, _diagonal_sample)))

    def add_round(index: jax.Array, moments: _Moments) -> _Moments:
        signs = lambda i: _signs(key, index * rank + i, like)
        sketch = _sketch(product, signs, rank, like)
        image = lambda i: vectors.multiply(product, vectors.row(sketch.basis, i))
        store = lambda i, stack: vectors.with_row(stack, i, image(i))
        images = _repeat(rank, store, vectors.empty_stack(rank, like))
        whole = _diagonal_within(sketch.basis, images)
        add = lambda i, moments: _add_xdiag(moments, sketch, images, whole, i, signs(i))
        return _repeat(rank, add, moments)

    moments = _repeat(samples // (2 * rank), add_round, _no_moments(like))
    return Estimate(*map(unpack, _estimate(moments, _EXCHANGEABLE)))


def sketch_rank(like: PyTree, samples: int, method: str, exchangeable: str) -> int:
    """Checks the options, and returns r; 0 for Hutchinson's method."""
    vectors.check_real(like)
    if method not in ("hutchinson", exchangeable):
        raise ValueError(f"`method` must be 'hutchinson' or {exchangeable!r}; got {method!r}.")
    check_count("samples", samples, minimum=2 if method == "hutchinson" else 4)
    if method == "hutchinson":
        return 0
    rounds = -(-samples // (2 * vectors.affordable_rows(like, 2, _MAX_RANK)))
    return max(samples // (2 * rounds), 2)


def hutchinson(
    product: Product,
    like: PyTree,
    key: jax.Array,
    samples: int,
    sample: Callable[[PyTree, PyTree], PyTree],
) -> Estimate:
    """Returns the mean of `sample(ω, Hω)`."""

    def add(index: jax.Array, moments: _Moments) -> _Moments:
        signs = _signs(key, index, like)
        return _add(moments, sample(signs, vectors.multiply(product, signs)))

    return _estimate(_repeat(samples, add, _no_moments(sample(like, like))))


# The samples of one sketch are correlated, so the variance of their mean exceeds that of
# independent ones. Like the jackknife's, the excess is about as much again.
_EXCHANGEABLE = 2.0

_trace_sample = jax.jit(vectors.dot)
_diagonal_sample = jax.jit(functools.partial(jax.tree.map, jnp.multiply))


def _signs(key: jax.Array, index: Any, like: PyTree) -> PyTree:
    return vectors.random(jax.random.rademacher, key, index, like)


def _repeat(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    step = lambda carry: (carry[0] + 1, body(*carry))
    return vectors.loop(lambda carry: carry[0] < count, step, (0, state))[1]


@jax.jit
def _no_moments(like: PyTree) -> _Moments:
    return _Moments(jnp.int32(0), vectors.zeros(like), vectors.zeros(like))


@functools.partial(jax.jit, donate_argnums=0)
def _add(old: _Moments, sample: PyTree) -> _Moments:
    """Welford's update."""
    number = old.number + 1
    mean = jax.tree.map(lambda m, x: m + (x - m) / number.astype(m.dtype), old.mean, sample)
    grow = lambda total, x, before, after: total + (x - before) * (x - after)
    return _Moments(number, mean, jax.tree.map(grow, old.squares, sample, old.mean, mean))


@jax.jit
def _estimate(moments: _Moments, inflation: float = 1.0) -> Estimate:
    number = moments.number.astype(jnp.float32)
    variance = vectors.scaled(moments.squares, inflation / (number * (number - 1)))
    return Estimate(moments.mean, jax.tree.map(jnp.sqrt, variance))


def _sketch(product: Product, signs: Callable[[Any], PyTree], rank: int, like: PyTree) -> _Sketch:
    triangle = lambda: jnp.zeros((rank, rank), vectors.scalar_dtype(like))
    extend = lambda i, state: _extend(*state, i, vectors.multiply(product, signs(i)))
    basis, triangle = _repeat(rank, extend, (vectors.empty_stack(rank, like), triangle()))
    return _Sketch(basis, triangle, _normals(triangle))


@functools.partial(jax.jit, donate_argnums=0)
def _extend(basis: PyTree, triangle: jax.Array, i: jax.Array, image: PyTree) -> Any:
    """One step of Gram-Schmidt. An image with nothing new in it adds a row of zeros."""
    rest, parts = vectors.orthogonalize(image, basis, i)
    unit, length = vectors.normalized(rest)
    is_new = length > vectors.rounding(image) * abs(parts).max()
    basis = vectors.with_row(basis, i, vectors.scaled(unit, is_new))
    return basis, triangle.at[i].set(parts.at[i].set(is_new * length))


@jax.jit
def _normals(triangle: jax.Array) -> jax.Array:
    """Returns the normalized rows of R⁻¹. Where R is singular they tend to its null space."""
    left, sizes, right = jnp.linalg.svd(triangle)
    relative = sizes / jnp.where(sizes[0] > 0, sizes[0], 1)
    floored = jnp.maximum(relative, jnp.finfo(sizes.dtype).eps ** 1.5)
    rows = jnp.matmul(left / floored[None], right, precision="highest")
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


@jax.jit
def _project(i: jax.Array, tables: jax.Array, basis: PyTree, *pair: PyTree) -> jax.Array:
    return tables.at[:, i].set(jnp.stack([vectors.coordinates(basis, x) for x in pair]))


@jax.jit
def _add_xtrace(
    moments: _Moments, images: jax.Array, normals: jax.Array, signs: jax.Array, matrix: jax.Array
) -> _Moments:
    """Adds tr(PH) + ωᵀ(I - P) H (I - P)ω for each ω, all given in the coordinates of Q."""
    form = lambda x: jnp.sum(x[:, None] * matrix * x[None])

    def sample(image: jax.Array, normal: jax.Array, sign: jax.Array) -> jax.Array:
        inside = sign - normal * jnp.sum(normal * sign)  # Pω.
        rest = jnp.sum((sign - 2 * inside) * image) + form(inside)
        return jnp.trace(matrix) - form(normal) + rest

    samples = jax.vmap(sample)(images, normals, signs)
    return lax.scan(lambda total, x: (_add(total, x), None), moments, samples)[0]


@jax.jit
def _diagonal_within(basis: PyTree, images: PyTree) -> PyTree:
    """Returns diag(QQᵀH)."""
    return jax.tree.map(lambda q, z: jnp.sum(q * z, axis=0), basis, images)


@functools.partial(jax.jit, donate_argnums=0)
def _add_xdiag(
    moments: _Moments, sketch: _Sketch, images: PyTree, whole: PyTree, i: jax.Array, signs: PyTree
) -> _Moments:
    """Adds diag(PH) + ω ⊙ (I - P)Hω, in which (I - P)Hω = Qs (sᵀr)."""
    normal = sketch.normals[i]
    left_out, its_image = (vectors.combine(normal, stack) for stack in (sketch.basis, images))
    probe = vectors.scaled(signs, jnp.sum(normal * sketch.triangle[i]))
    sample = jax.tree.map(lambda d, q, z, w: d + q * (w - z), whole, left_out, its_image, probe)
    return _add(moments, sample)
