"""The Hessian's eigenvalues, trace, diagonal and spectral density, over a data set.

Each function takes a `loss_fn` and `data` as `evaluate` does, and gives a pure solver the product
with the Hessian of the mean over all examples. Each product is one pass over the data.
"""

import dataclasses
import itertools
import math
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jax
import numpy as np

from _lossax.checks import check_number
from _lossax.trees import PyTree
from landscape_jax._src.curvature import eigenpairs, estimators, lanczos
from landscape_jax._src.curvature.estimators import DiagonalMethod, Estimate, TraceMethod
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
        from landscape_jax._src.curvature import plots

        return plots.density(*self.smooth(width), ax, style)


def hessian_eigenvalues(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    k: int = 1,
    tolerance: float = 1e-3,
    max_steps: int = 300,
    basis_size: int | None = None,
    **options: Unpack[HessianOptions],
) -> Eigenpairs:
    """Returns the `k` largest eigenvalues of the Hessian, by signed value, with their vectors.

    The run ends when each residual is within `tolerance` of its eigenvalue's size; the values are
    usually far closer than that. It warns if it did not converge. Memory does not grow with the
    steps: see `top_eigenpairs` for `basis_size`.

    Examples:
        >>> loss_fn = lambda p: (np.array([-5, 1, 3]) * p**2).sum() / 2
        >>> top = hessian_eigenvalues(loss_fn, np.zeros(3), key=jax.random.key(0), k=2)
        >>> top.values.round(4).tolist()
        [3.0, 1.0]
    """
    hessian = Hessian(loss_fn, params, data, options)
    like = hessian.weights.values
    hessian.check_memory(eigenpairs.num_copies(like, k, basis_size), "lower `k` or `basis_size`")
    top = eigenpairs.top_eigenpairs(
        hessian, like, key=key, k=k, tolerance=tolerance, max_steps=max_steps, basis_size=basis_size
    )
    values, residuals = finite(top[:2])
    warn_unless_converged(top.converged, values, residuals)
    directions = [hessian.weights.direction([x[i] for x in top.vectors]) for i in range(k)]
    return Eigenpairs(values, directions, residuals)


def hessian_extremes(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    tolerance: float = 1e-2,
    max_steps: int = 1000,
    **options: Unpack[HessianOptions],
) -> Extremes:
    """Returns both ends of the spectrum, each within `tolerance` of its own size, or warns.

    Near a minimum the smallest is tiny beside the largest, and takes hundreds of steps.
    """
    ends = _ends(Hessian(loss_fn, params, data, options), key, tolerance, max_steps)
    warn_unless_converged(ends.converged, *finite(ends[:2]))
    return _extremes(*ends.values.tolist())


def hessian_trace(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    samples: int = 100,
    method: TraceMethod = "hutchinson",
    **options: Unpack[HessianOptions],
) -> Trace:
    """Estimates the trace from `samples` passes; see `estimate_trace` for the methods."""
    hessian = Hessian(loss_fn, params, data, options)
    like = hessian.weights.values
    rank = estimators.sketch_rank(like, samples, method, "xtrace")
    hessian.check_memory(rank + 3 if rank else 2, "use `method='hutchinson'`" if rank else "")
    trace = estimators.estimate_trace(hessian, like, key=key, samples=samples, method=method)
    return Trace(*map(float, finite(trace)))


def hessian_diagonal(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    samples: int = 100,
    method: DiagonalMethod = "hutchinson",
    **options: Unpack[HessianOptions],
) -> Estimate:
    """Estimates the diagonal and its standard errors, both shaped like the parameters.

    It takes `samples` passes; see `estimate_diagonal` for the methods. A complex leaf holds the
    entries for its real and imaginary parts as those parts.
    """
    hessian = Hessian(loss_fn, params, data, options)
    like = hessian.weights.values
    rank = estimators.sketch_rank(like, samples, method, "xdiag")
    hessian.check_memory(2 * rank + 6 if rank else 5, "use `method='hutchinson'`" if rank else "")
    diagonal = estimators.estimate_diagonal(hessian, like, key=key, samples=samples, method=method)
    finite([x.sum() for x in diagonal.value])
    return Estimate(*map(hessian.weights.direction, diagonal))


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
    """Estimates the whole spectrum from `samples` Lanczos runs of `steps` passes each."""
    hessian = Hessian(loss_fn, params, data, options)
    hessian.check_memory(lanczos.NUM_COPIES)
    like = hessian.weights.values
    masses = lanczos.estimate_density(hessian, like, key=key, steps=steps, samples=samples)
    nodes, weights = (x[np.asarray(masses[1]) > 0] for x in finite(masses))
    order = np.argsort(nodes)
    return Density(nodes[order], weights[order] / weights.sum())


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
    max_steps: int = 1000,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Surface:
    """Returns `hessian_extremes` over a grid, as "ratio", "smallest" and "largest".

    Each point takes a Lanczos run in the full parameter space, so keep the grid small. A point
    whose Hessian overflows is NaN, and a warning counts those that did not converge. The other
    options are those of `evaluate`.
    """
    evaluator = Evaluator(loss_fn, projection, data, options)
    if evaluator.policy == "batch":
        raise ValueError("For `batch_norm='batch'`, pass a `loss_fn` that runs in training mode.")
    surface = blank_surface(projection, ["ratio", "smallest", "largest"], evaluator)
    surface.settings["lanczos"] = key_settings(key)
    shared = options.keys() & HessianOptions.__optional_keys__
    reading: Any = {name: value for name, value in options.items() if name in shared}
    points = zip(np.ndindex(projection.shape), itertools.product(*projection.axes), strict=True)
    runs = []
    with progress_bar(surface, progress) as bar:
        for index, point in points:
            hessian = Hessian(loss_fn, evaluator.network_at(np.array(point)), data, reading)
            ends = _ends(hessian, key, tolerance, max_steps)
            for name, value in _extremes(*ends.values.tolist())._asdict().items():
                surface.values[name][index] = value
            surface.computed[index] = True
            runs.append((ends.converged | np.isnan(ends.values).any(), *ends[:2]))
            bar.update()
    warn_unless_converged(*map(np.array, zip(*runs, strict=True)))
    return surface


def finite(arrays: Any) -> list[np.ndarray]:
    """Returns results on the host in float64, or refuses them if a product overflowed."""
    arrays = [np.asarray(x, np.float64) for x in arrays]
    if not all(np.isfinite(x).all() for x in arrays):
        raise ValueError("The Hessian is not finite here. Check the loss and its gradient.")
    return arrays


def warn_unless_converged(converged: Any, values: np.ndarray, residuals: np.ndarray) -> None:
    """Warns of the runs, along the first axis if there are several, that fell short."""
    if (short := ~np.asarray(converged)).any():
        values, residuals = values[short].ravel(), residuals[short].ravel()
        worst = np.argmax(residuals / (abs(values) + residuals + np.finfo(float).tiny))
        runs = f" in {short.sum()} of {short.size} runs" if short.size > 1 else ""
        warnings.warn(
            f"Lanczos did not converge{runs}: the eigenvalue {values[worst]:.3g} has a residual of "
            f"{residuals[worst]:.3g}, and the spectrum may reach further. Raise `max_steps`; or "
            "`tolerance`, if the loss computes in half precision or has a custom gradient.",
            RuntimeWarning,
            stacklevel=3,
        )


def _ends(hessian: Hessian, key: jax.Array, tolerance: float, max_steps: int) -> lanczos.Ritz:
    hessian.check_memory(lanczos.NUM_COPIES)
    like = hessian.weights.values
    ends = lanczos.extreme_eigenvalues(
        hessian, like, key=key, tolerance=tolerance, max_steps=max_steps
    )
    return jax.device_get(ends)


def _extremes(smallest: float, largest: float) -> Extremes:
    ratio = abs(smallest / largest) if largest else math.inf if smallest else 0.0
    return Extremes(smallest, largest, ratio)
