"""The Hessian's eigenvalues, trace and spectral density.

Each function takes a `loss_fn` and `data` as `evaluate` does. The Hessian is that of the
mean over all examples, with respect to the floating leaves other than running statistics.
"""

import collections
import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jax
import numpy as np

from _lossax.checks import check_count, check_number
from _lossax.trees import PyTree
from landscape_jax._src.curvature import lanczos
from landscape_jax._src.curvature.hessian import Hessian, HessianOptions
from landscape_jax._src.evaluation.data import LossFn
from landscape_jax._src.evaluation.evaluate import blank_surface, progress_bar
from landscape_jax._src.evaluation.objective import Evaluator, Options
from landscape_jax._src.projections.projection import Num, Projection, Span, grid_axes
from landscape_jax._src.projections.slices import along, key_settings
from landscape_jax._src.surface import Surface

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Eigenpairs(NamedTuple):
    """The top of a Hessian's spectrum."""

    values: np.ndarray  # (k,), in descending signed order.
    vectors: list[PyTree]  # k unit directions, each shaped like the parameters.
    residuals: np.ndarray  # (k,): |Hv - λv|, which bounds each value's error.


class Extremes(NamedTuple):
    """The two ends of a Hessian's spectrum."""

    smallest: float
    largest: float
    ratio: float  # |smallest / largest|, a measure of non-convexity; 0 if both are 0.


class Trace(NamedTuple):
    """An estimate of a Hessian's trace."""

    value: float
    stderr: float


class Density(NamedTuple):
    """An estimate of a Hessian's spectrum, as point masses."""

    nodes: np.ndarray  # Those of every run, ascending.
    weights: np.ndarray  # They sum to 1.

    def smooth(self, width: float = 0.005) -> tuple[np.ndarray, np.ndarray]:
        """Returns a grid and the density on it, under a Gaussian of this share of the range."""
        check_number("width", width, lambda share: 1e-4 <= share <= 1, "between 1e-4 and 1")
        sigma = width * (np.ptp(self.nodes) or 1)
        ends = self.nodes[0] - 7 * sigma, self.nodes[-1] + 7 * sigma
        grid = np.linspace(*ends, round(4 / width) + 57)
        bumps = np.exp(-0.5 * ((grid[:, None] - self.nodes) / sigma) ** 2)
        return grid, bumps @ self.weights / (sigma * math.sqrt(2 * math.pi))

    def plot(self, *, ax: "Axes | None" = None, width: float = 0.005, **style: Any) -> "Axes":
        """Draws the smoothed density on a logarithmic scale, and returns the axes."""
        from landscape_jax._src.plotting import plots

        return plots.spectrum(*self.smooth(width), ax, style)


def hessian_eigenvalues(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    k: int = 1,
    tolerance: float = 1e-3,
    max_steps: int = 300,
    **options: Unpack[HessianOptions],
) -> Eigenpairs:
    """Returns the `k` largest eigenvalues of the Hessian, by signed value, with their vectors.

    Each Lanczos step costs one pass over the data and keeps one copy of the weights. The run ends
    when each residual is within `tolerance` times the largest magnitude in the spectrum; the
    values are usually far closer than that. It warns if `max_steps` came first.

    Examples:
        >>> loss_fn = lambda p: (np.array([-5, 1, 3]) * p**2).sum() / 2
        >>> top = hessian_eigenvalues(loss_fn, np.zeros(3), key=jax.random.key(0), k=2)
        >>> top.values.round(4).tolist()
        [3.0, 1.0]
    """
    check_count("k", k)
    _check_stopping(tolerance, max_steps, k)
    hessian = Hessian(loss_fn, params, data, options)
    if k > hessian.size:
        raise ValueError(f"`k` is {k}, but there are only {hessian.size} weights.")
    draw = lambda attempt: hessian.noise(key, attempt)
    pairs = lanczos.top_eigenpairs(hessian, draw, k, tolerance, max_steps)
    values, residuals, vectors = zip(*pairs, strict=True)
    return Eigenpairs(
        np.array(values), list(map(hessian.as_direction, vectors)), np.array(residuals)
    )


def hessian_extremes(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    tolerance: float = 1e-3,
    max_steps: int = 300,
    **options: Unpack[HessianOptions],
) -> Extremes:
    """Returns both ends of the spectrum from one run; see `hessian_eigenvalues`."""
    _check_stopping(tolerance, max_steps, 2)
    hessian = Hessian(loss_fn, params, data, options)
    smallest, largest = lanczos.extremes(hessian, hessian.noise(key, 0), tolerance, max_steps)
    ratio = abs(smallest / largest) if largest else math.inf if smallest else 0.0
    return Extremes(smallest, largest, ratio)


def hessian_trace(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    samples: int = 100,
    **options: Unpack[HessianOptions],
) -> Trace:
    """Estimates the trace as the mean of zᵀHz over `samples` vectors of ±1, a pass each."""
    check_count("samples", samples, minimum=2)
    hessian = Hessian(loss_fn, params, data, options)
    signs = (hessian.signs(key, i) for i in range(samples))
    draws = np.array([lanczos.quadratic_form(z, hessian(z)) for z in signs])
    return Trace(float(draws.mean()), float(draws.std(ddof=1) / math.sqrt(samples)))


def hessian_density(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    steps: int = 60,
    samples: int = 4,
    **options: Unpack[HessianOptions],
) -> Density:
    """Estimates the whole spectrum from `samples` Lanczos runs of `steps` passes each.

    A run keeps `steps` copies of the weights.
    """
    check_count("steps", steps)
    check_count("samples", samples)
    hessian = Hessian(loss_fn, params, data, options)

    def quadrature(i: int) -> np.ndarray:
        (ritz,) = collections.deque(lanczos.lanczos(hessian, hessian.signs(key, i), steps), 1)
        return np.stack([ritz.values, ritz.coefficients[0] ** 2 / samples])

    masses = np.concatenate([quadrature(i) for i in range(samples)], axis=1)
    return Density(*masses[:, np.argsort(masses[0])])


def hessian_plane(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    num: Num = 25,
    span: Span = 1.0,
    **options: Unpack[HessianOptions],
) -> Projection:
    """The plane around `params` along the Hessian's top two unit eigenvectors."""
    grid_axes(num, span, 2)  # Refuse an impossible grid before the work.
    top = hessian_eigenvalues(loss_fn, params, data, key=key, k=2, **options)
    return dataclasses.replace(
        along(params, *top.vectors, num=num, span=span),
        kind="hessian_plane",
        labels=tuple(f"eigenvector {i + 1} (λ = {x:.3g})" for i, x in enumerate(top.values)),
        settings=key_settings(key) | {"eigenvalues": top.values.tolist()},
    )


def curvature_ratio(
    loss_fn: LossFn,
    projection: Projection,
    data: PyTree = None,
    *,
    key: jax.Array,
    tolerance: float = 1e-2,
    max_steps: int = 300,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Surface:
    """Returns `hessian_extremes` over a grid, as "ratio", "smallest" and "largest".

    Each point takes a Lanczos run in the full parameter space, so keep the grid small. A point
    whose Hessian overflows is NaN. The other options are those of `evaluate`.
    """
    evaluator = Evaluator(loss_fn, projection, data, options)
    if evaluator.policy == "batch":
        raise ValueError("For `batch_norm='batch'`, pass a `loss_fn` that runs in training mode.")
    surface = blank_surface(projection, ["ratio", "smallest", "largest"], evaluator)
    surface.settings["lanczos"] = key_settings(key)
    reading: Any = {name: options.get(name) for name in ("batches", "batch_size")}
    points = zip(np.ndindex(projection.shape), itertools.product(*projection.axes), strict=True)
    with progress_bar(surface, progress) as bar:
        for index, point in points:
            params = evaluator.network_at(np.array(point))
            try:
                ends = hessian_extremes(
                    loss_fn,
                    params,
                    data,
                    key=key,
                    tolerance=tolerance,
                    max_steps=max_steps,
                    **reading,
                )
            except lanczos.NotFiniteError:
                ends = Extremes(math.nan, math.nan, math.nan)
            for name, value in ends._asdict().items():
                surface.values[name][index] = value
            surface.computed[index] = True
            bar.update()
    return surface


def _check_stopping(tolerance: float, max_steps: int, least: int) -> None:
    check_number("tolerance", tolerance, lambda share: 0 < share < 1, "between 0 and 1")
    check_count("max_steps", max_steps, minimum=least)
