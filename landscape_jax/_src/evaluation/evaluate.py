"""Filling a projection's grid with values."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from _lossax.checks import check_number
from _lossax.io.files import PathLike, lock
from _lossax.io.fingerprints import check_same_run
from _lossax.trees import PyTree
from landscape_jax._src.evaluation.adaptive import refine
from landscape_jax._src.evaluation.data import LossFn
from landscape_jax._src.evaluation.objective import Evaluator, Options, Policy
from landscape_jax._src.projections.projection import Projection
from landscape_jax._src.surface import Surface, Trajectory

_SAVE_SECONDS = 10.0  # Saving more often would show in the time of a large grid.
_BLOCKS = 10  # A run that can resume finishes its points in at least so many passes over the data.
_SPOT_CHECKS = 8  # Stored points that must be reproduced where a file has no usable fingerprint.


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
    precision: str | None = "highest",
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
        loss_fn: `loss_fn(params, batch)` returns a scalar, or a dict of them; "loss", or else the
            first, is the default metric. It should run in inference mode. Without data it may take
            `params` alone.
        projection: The slice and its grid, from `line`, `random_plane` or the like.
        data: A tree of arrays with one leading axis of examples.
        batches: In place of `data`, batches that can be iterated many times, of any sizes.
        batch_size: How to split `data`. With this or `batches`, the result is the mean over the
            batches, weighted by size. By default it is the value on the whole data, which is split
            only if it is large and the loss is a mean over examples.
        batch_norm: Which running statistics a point uses. `"repair"` (the default between
            networks) measures them there, such that each anchor keeps its own. `"recompute"`
            measures them at the anchors too, `"interpolate"` blends them like the weights,
            `"fixed"` keeps those of the centre or first anchor (the default along directions),
            and `"batch"` uses each batch's own, as in training.
        train_data: The sample on which statistics are measured; by default the data itself.
        update_fn: A training-mode pass, `update_fn(params, batch) -> params`. It is needed only
            if the layers cannot be found in the loss itself, as inside a `scan`.
        precision: That of the loss's products, as in `jax.default_matmul_precision`. Accelerators
            are faster at `"default"`, but their rounding can swamp a narrow surface.
        chunk_size: Points that each device runs in one `vmap`. It affects only speed and memory.
        devices: Those to split the points over; by default all local ones. With sharded inputs or
            under `jax.set_mesh`, each point's work is split instead.
        trajectory: Checkpoints to draw on the surface. A PCA plane brings its own.
        tolerance: If given, compute only as many points as it takes to interpolate the rest to
            within this share of each metric's range. See `Surface.computed` and `.error`.
        resume: A local file that keeps the work done so far. The same call continues from it; a
            call with another loss, model, grid or data is refused.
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
        precision=precision,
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
    with contextlib.ExitStack() as stack:
        path = (
            None if resume is None else stack.enter_context(lock(resume, "`resume`", folder=False))
        )
        grid = stack.enter_context(contextlib.closing(_Grid(surface, evaluator, path, progress)))
        if tolerance is None:
            grid.compute(np.arange(math.prod(projection.shape)))
        else:
            refine(surface, grid.compute, tolerance)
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
        self, surface: Surface, evaluator: Evaluator, path: Path | None, progress: bool | None
    ):
        self._surface, self._evaluator, self._path = surface, evaluator, path
        self._block = evaluator.capacity
        if path is not None:
            share = max(math.ceil(surface.computed.size / _BLOCKS), evaluator.workers)
            self._block, surface.settings["run"] = min(self._block, share), evaluator.fingerprints()
            if path.exists():
                self._restore(Surface.load(path))
        self._save()  # A path that cannot be written should fail before the work, not after.
        self._bar = progress_bar(surface, progress)

    def compute(self, indices: np.ndarray) -> None:
        """Computes those of the points with these flat indices that are not yet known."""
        surface, size, bar = self._surface, self._block, self._bar
        missing = indices[~surface.computed.flat[indices]]
        for start in range(0, len(missing), size):
            where = np.unravel_index(missing[start : start + size], surface.computed.shape)
            advance = lambda done: bar.update(min(done, bar.total - bar.n))
            for name, values in self._evaluator(self._points(where), advance).items():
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

    def _points(self, where: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([axis[i] for axis, i in zip(self._surface.axes, where, strict=True)], -1)

    def _reproduces(self, earlier: Surface) -> bool:
        """Whether a surface has this grid and metrics, and some of its points come out the same."""
        outline = lambda x: (x.kind, set(x.values), [axis.tolist() for axis in x.axes])
        if outline(earlier) != outline(self._surface):
            return False
        if not (done := np.flatnonzero(earlier.computed)).size:
            return True
        spots = np.unique(done[np.linspace(0, len(done) - 1, _SPOT_CHECKS, dtype=int)])
        where = np.unravel_index(spots, earlier.computed.shape)
        values = self._evaluator(self._points(where))
        return all(np.allclose(x, earlier[k][where], 1e-5, 0, True) for k, x in values.items())

    def _restore(self, earlier: Surface) -> None:
        remedy = "Delete it, or give `resume` another path."
        if "run" in earlier.settings:
            check_same_run(
                earlier.settings["run"], self._surface.settings["run"], self._path, remedy
            )
        # The first release stored one "fingerprint", of a trace that cannot be made again.
        elif "fingerprint" not in earlier.settings or not self._reproduces(earlier):
            raise ValueError(
                f"{self._path} holds a surface of another loss, model, grid or data. {remedy}"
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
