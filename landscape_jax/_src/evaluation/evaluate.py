"""Filling a projection's grid with values."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from _lossax.checks import check_number
from _lossax.io.files import PathLike
from _lossax.trees import PyTree
from landscape_jax._src.evaluation.adaptive import refine
from landscape_jax._src.evaluation.batch_norm import Policy
from landscape_jax._src.evaluation.data import LossFn
from landscape_jax._src.evaluation.objective import Evaluator, Options
from landscape_jax._src.projections.projection import Projection
from landscape_jax._src.surface import Surface, Trajectory

_SAVE_SECONDS = 10.0


def evaluate(
    loss_fn: LossFn,
    projection: Projection,
    data: PyTree = None,
    *,
    batches: Iterable[PyTree] | None = None,
    batch_size: int | None = None,
    batch_norm: Policy | None = None,
    train_data: PyTree = None,
    update_fn: Callable[[PyTree, PyTree], PyTree] | None = None,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    trajectory: Iterable[PyTree] | None = None,
    tolerance: float | None = None,
    resume: PathLike | None = None,
    progress: bool | None = None,
) -> Surface:
    """Evaluates a loss, or several metrics, at every point of a projection's grid.

    Memory does not grow with the grid or the data. `loss_fn` is traced on each call, so a change
    in what it closes over always counts, but an unchanged computation is never compiled again.

    Args:
        loss_fn: `loss_fn(params, batch)` returns a mean over the batch, or a dict of such means.
            It should run in inference mode. Without data it may take `params` alone.
        projection: The slice and its grid, from `line`, `random_plane` or the like.
        data: A tree of arrays with one leading axis of examples.
        batches: In place of `data`, batches that can be iterated many times, of any sizes.
        batch_size: How to split `data`. By default it is split only for memory or cache.
        batch_norm: Which running statistics a point uses. `"recompute"` measures them there (the
            default between networks), `"interpolate"` blends them like the weights, `"fixed"`
            keeps those of the centre or first anchor (the default along directions), and
            `"batch"` uses each batch's own, as in training.
        train_data: The sample that `"recompute"` measures on; by default the data itself. Give
            training examples here when `data` is held out.
        update_fn: A training-mode pass, `update_fn(params, batch) -> params`. It is needed only
            if the layers cannot be found in the loss itself, as inside a `scan`.
        chunk_size: Points that each device runs in one `vmap`. It affects only speed and memory.
        devices: Those to split the points over; by default all local ones. With sharded inputs or
            under `jax.set_mesh`, each point's work is split instead.
        trajectory: Checkpoints to draw on the surface. A PCA plane brings its own.
        tolerance: If given, compute only as many points as it takes to interpolate the rest to
            within this share of each metric's range. See `Surface.computed` and `.error`.
        resume: A file that keeps the work done so far. The same call continues from it; a call
            with another loss, model, grid or data is refused.
        progress: Whether to show a bar. By default, a run of some seconds does on a terminal.

    Examples:
        >>> from landscape_jax import line
        >>> loss_fn = lambda w, x: ((w * x - 1) ** 2).mean()
        >>> evaluate(loss_fn, line(0.0, 2.0, num=3), np.ones(4))["loss"].tolist()
        [1.0, 0.0, 1.0]
    """
    if tolerance is not None:
        check_number("tolerance", tolerance, lambda share: 0 < share < 1, "between 0 and 1")
    options = Options(
        batches=batches,
        batch_size=batch_size,
        batch_norm=batch_norm,
        train_data=train_data,
        update_fn=update_fn,
        chunk_size=chunk_size,
        devices=devices,
    )
    evaluator = Evaluator(loss_fn, projection, data, options)
    # Weights are linear along each axis, so a variance is lowest at a corner.
    corners = np.meshgrid(*(axis[[0, -1]] for axis in projection.axes))
    evaluator.check_variances(np.stack(corners, axis=-1).reshape(-1, len(corners)))
    checkpoints = projection.checkpoints if trajectory is None else tuple(trajectory)
    shadows = [projection.project(params) for params in checkpoints]

    surface = blank_surface(projection, evaluator.names, evaluator)
    if resume is not None:
        surface.settings["fingerprint"] = evaluator.fingerprint()
    grid = _Grid(surface, evaluator, resume, progress)
    try:
        if tolerance is None:
            grid.compute(np.arange(math.prod(projection.shape)))
        else:
            refine(surface, grid.compute, tolerance)
    finally:
        grid.close()
    if checkpoints:
        surface.trajectory = _trajectory(evaluator, checkpoints, shadows)
    return surface


def blank_surface(projection: Projection, names: list[str], evaluator: Evaluator) -> Surface:
    """Returns a surface on which no point has been computed."""
    return Surface(
        values={name: np.full(projection.shape, np.nan) for name in names},
        axes=projection.axes,
        labels=projection.labels,
        kind=projection.kind,
        computed=np.zeros(projection.shape, bool),
        anchors=projection.anchors,
        settings=projection.settings | evaluator.settings,
    )


def progress_bar(surface: Surface, progress: bool | None) -> tqdm:
    """Returns a bar that counts the surface's points."""
    return tqdm(
        total=surface.computed.size,
        initial=int(surface.computed.sum()),
        disable=None if progress is None else not progress,
        delay=0 if progress else 2,
        bar_format="{l_bar}{bar}| {n:.0f}/{total} points [{elapsed}<{remaining}]",
    )


class _Grid:
    """Fills in a surface, shows progress, and keeps what is done in a file."""

    def __init__(
        self, surface: Surface, evaluator: Evaluator, path: PathLike | None, progress: bool | None
    ):
        self._surface, self._evaluator, self._path = surface, evaluator, path
        if path is not None and Path(path).exists():
            self._restore(Surface.load(path))
        self._save()  # A path that cannot be written should fail before the work, not after.
        self._bar = progress_bar(surface, progress)

    def compute(self, indices: np.ndarray) -> None:
        """Computes those of the points with these flat indices that are not yet known."""
        surface, size, bar = self._surface, self._evaluator.capacity, self._bar
        missing = indices[~surface.computed.flat[indices]]
        for start in range(0, len(missing), size):
            where = np.unravel_index(missing[start : start + size], surface.computed.shape)
            points = np.stack([axis[i] for axis, i in zip(surface.axes, where, strict=True)], -1)
            advance = lambda done: bar.update(min(done, bar.total - bar.n))
            for name, values in self._evaluator(points, advance).items():
                surface.values[name][where] = values
            surface.computed[where] = True
            if time.monotonic() - self._saved > _SAVE_SECONDS:
                self._save()

    def close(self) -> None:
        self._bar.close()
        self._save()

    def _save(self) -> None:
        if self._path is not None and jax.process_index() == 0:
            self._surface.save(self._path)
        self._saved = time.monotonic()

    def _restore(self, earlier: Surface) -> None:
        if earlier.settings.get("fingerprint") != self._surface.settings["fingerprint"]:
            raise ValueError(
                f"{self._path} holds a surface of another loss, model, grid or data. Delete it, or "
                "give `resume` another path."
            )
        self._surface.computed[...] = earlier.computed
        for name, values in self._surface.values.items():
            values[earlier.computed] = earlier[name][earlier.computed]


def _trajectory(
    evaluator: Evaluator, checkpoints: Sequence[PyTree], shadows: list[tuple[np.ndarray, float]]
) -> Trajectory:
    coordinates, residuals = map(np.array, zip(*shadows, strict=True))
    rows = [evaluator.at(params) for params in checkpoints]
    values = {name: np.array([row[name] for row in rows]) for name in evaluator.names}
    return Trajectory(coordinates, residuals, values)
