"""How close generated examples are to real ones, and how varied, judged by any features."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from _lossax.checks import as_array, check_count

_CHUNK_VALUES = 2**22  # Distances, or float64 features, held at a time.
_MAX_PIXEL = 4  # Floats on the scale of [0, 1] stay below this, even with a Gaussian unit's noise.


class Diversity(NamedTuple):
    """Shares between 0 and 1. Each point has a ball that reaches its k-th nearest neighbour."""

    precision: float  # Generated points inside some real ball: are they realistic?
    recall: float  # Real points inside some generated ball.
    coverage: float  # Real balls that hold a generated point: is any kind of example missing?


def frechet_distance(a: ArrayLike, b: ArrayLike) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of features.

        |ma - mb|² + tr(Sa + Sb - 2 √(Sa Sb))

    It runs on the host in float64. Fewer examples raise it, so compare equal counts. It is the
    FID only on the features of the 2015 TensorFlow Inception network.

    Args:
        a: Features, one example a row; further axes are flattened. 8-bit arrays are taken for
            pixels and divided by 255, so that they score as their floats in [0, 1] do; but one
            that holds only 0 and 1 is binary.
        b: The other set.

    Examples:
        >>> a = np.random.default_rng(0).normal(size=(50, 4))
        >>> round(frechet_distance(a, a + 1), 6)
        4.0
    """
    first, second = _features(a=a, b=b, minimum=2)
    fewest, width = min(len(first), len(second)), first.shape[1]
    if fewest <= width:
        warnings.warn(
            f"{fewest} examples cannot fix the covariance of {width} features, so the distance is "
            "biased upwards. Use more examples, and compare only equal counts.",
            stacklevel=2,
        )
    (mean_a, root_a), (mean_b, root_b) = _gaussian(first), _gaussian(second)
    # With S = R'R, the singular values of Ra Rb' are the roots of the eigenvalues of Sa Sb.
    shared = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    total = np.sum((mean_a - mean_b) ** 2) + np.sum(root_a**2) + np.sum(root_b**2) - 2 * shared
    return max(float(total), 0.0)


def diversity(real: ArrayLike, generated: ArrayLike, neighbours: int = 5) -> Diversity:
    """Precision, recall and coverage; the last two are low if a few examples are repeated.

    Time grows with the square of the counts, and memory only with the counts.

    Args:
        real: Features of real examples, as for `frechet_distance`.
        generated: Features of generated ones.
        neighbours: Each ball reaches this nearest other point of its own set.

    References:
        Naeem et al., *Reliable fidelity and diversity metrics for generative models*, 2020.
    """
    check_count("neighbours", neighbours)
    first, second = _features(real=real, generated=generated, minimum=neighbours + 1)
    # Distances come from inner products in float32, which cancel badly far from the origin, and
    # underflow or overflow in extreme units.
    center = first.mean(0, dtype=np.float64, keepdims=True)
    unit = max(abs(end(0) - center).max() for x in (first, second) for end in (x.min, x.max)) or 1
    first, second = (_standardized(x, center, unit) for x in (first, second))
    return Diversity(*(float(np.mean(hits)) for hits in _diversity(first, second, neighbours)))


def holds_pixels(x: np.ndarray) -> bool:
    """Whether an array is 8-bit with white at 255, and not binary with white at 1."""
    return bool(x.dtype == np.uint8 and x.max() > 1)


def _features(*, minimum: int, **sets: ArrayLike) -> list[np.ndarray]:
    rows, pixels = [], []
    for name, given in sets.items():
        x = np.asarray(as_array(given, f"`{name}`"))
        if np.iscomplexobj(x):
            raise TypeError(f"`{name}` is complex. Pass real and imaginary parts as two features.")
        if x.ndim < 2 or len(x) < minimum or not x.size:
            raise ValueError(
                f"`{name}` must hold at least {minimum} examples, one a row; got shape {x.shape}."
            )
        if not np.isfinite(x).all():
            raise ValueError(f"`{name}` holds NaN or infinity. Remove those examples.")
        pixels.append(holds_pixels(x))
        rows.append((x / np.float32(255) if pixels[-1] else x).reshape(len(x), -1))
    if any(pixels) and (largest := max(x.max() for x in rows)) > _MAX_PIXEL:
        raise ValueError(
            f"One set is uint8, and so is divided by 255, but the other reaches {largest:g}. Give "
            "both the same type."
        )
    if rows[0].shape[1] != rows[1].shape[1]:
        widths = " and ".join(f"`{name}` {x.shape[1]}" for name, x in zip(sets, rows, strict=True))
        raise ValueError(f"The sets must have the same number of features, but have: {widths}.")
    return rows


def _standardized(x: np.ndarray, center: np.ndarray, unit: float) -> np.ndarray:
    x = np.subtract(x, center, out=np.empty(x.shape, np.float32))
    return np.divide(x, unit, out=x, casting="same_kind")


def _gaussian(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a matrix R with no more rows than needed whose R'R is the covariance."""
    mean = x.mean(0, dtype=np.float64)
    if len(x) <= x.shape[1]:
        return mean, (x - mean) / np.sqrt(len(x) - 1)
    scatter, size = 0, max(1, _CHUNK_VALUES // x.shape[1])
    for start in range(0, len(x), size):
        centered = x[start : start + size] - mean
        scatter += centered.T @ centered
    values, vectors = np.linalg.eigh(scatter / (len(x) - 1))
    return mean, np.sqrt(values.clip(0))[:, None] * vectors.T


@functools.partial(jax.jit, static_argnums=2)
def _diversity(real: jax.Array, generated: jax.Array, neighbours: int) -> tuple[jax.Array, ...]:
    size = max(1, _CHUNK_VALUES // max(len(real), len(generated)))

    def distances(point: jax.Array, others: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Squared distances, and a bound on their rounding errors."""
        lengths = jnp.sum(point**2) + jnp.sum(others**2, 1)
        return lengths - 2 * jnp.matmul(others, point, precision="highest"), 1e-6 * lengths

    def radii(points: jax.Array) -> jax.Array:
        # The nearest point is the point itself.
        radius = lambda point: -jax.lax.top_k(-distances(point, points)[0], neighbours + 1)[0].min()
        return jax.lax.map(radius, points, batch_size=size)

    real_radii, generated_radii = radii(real), radii(generated)

    def inside(points: jax.Array, own: jax.Array, others: jax.Array, theirs: jax.Array) -> tuple:
        def test(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            distance, rounding = distances(pair[0], others)
            # A ball holds its own center, even where repeated points leave it no radius.
            within = lambda radius: jnp.any((distance + rounding < radius) | (distance <= rounding))
            return within(theirs), within(pair[1])

        return jax.lax.map(test, (points, own), batch_size=size)

    precise, _ = inside(generated, generated_radii, real, real_radii)
    return precise, *inside(real, real_radii, generated, generated_radii)
