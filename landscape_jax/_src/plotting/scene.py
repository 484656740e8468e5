"""What a picture of a surface shows, whichever library draws it."""

from typing import NamedTuple

import numpy as np

from landscape_jax._src.surface import Surface, Trajectory


class Scene(NamedTuple):
    """One metric of a surface, in the coordinates of the picture."""

    metric: str
    title: str | None
    labels: tuple[str, ...] | None  # A triangle has no axes.
    mesh: list[np.ndarray]  # Each coordinate at each grid point.
    values: np.ndarray  # NaN where there is nothing to draw.
    log: bool
    samples: np.ndarray | None  # On an adaptive grid, the points that were computed.
    anchors: np.ndarray
    names: list[str]
    trajectory: Trajectory | None

    @property
    def height_label(self) -> str:
        """The name of the vertical axis in three dimensions."""
        return f"log₁₀ {self.metric}" if self.log else self.metric

    def height(self, values: np.ndarray) -> np.ndarray:
        """Returns where values lie on that axis."""
        values = _drawable(values, self.log)
        return np.log10(values) if self.log else values


def scene(
    surface: Surface,
    metric: str | None,
    log: bool | None,
    names: list[str] | None,
    title: str | None,
) -> Scene:
    """Resolves the defaults of `Surface.plot`."""
    metric = next(iter(surface.values)) if metric is None else metric
    finite = surface[metric][np.isfinite(surface[metric])]
    if log is None:
        log = bool(finite.size and finite.min() > 0 and finite.max() > 100 * finite.min())
    values = _drawable(surface[metric], log)
    if np.isnan(values).all():
        raise ValueError(
            f"{metric!r} has no {'positive' if log else 'finite'} value to draw. Check the loss at "
            "an anchor, or narrow the `span`."
        )
    count = len(surface.anchors)
    if names is None:
        names = list("abcd"[:count]) if count > 1 and len(surface.axes) > 1 else [""] * count
    if len(names) != count:
        raise ValueError(f"`names` must hold one label for each of {count} anchors; got {names}.")

    mesh, anchors = list(np.meshgrid(*surface.axes, indexing="ij")), surface.anchors
    labels: tuple[str, ...] | None = surface.labels
    if surface.kind == "barycentric":
        mesh, anchors, labels = _triangle(*mesh), np.stack(_triangle(*anchors.T), axis=1), None
    samples = None if surface.error is None else np.stack(mesh, axis=-1)[surface.computed]
    return Scene(
        metric, title, labels, mesh, values, log, samples, anchors, names, surface.trajectory
    )


def _drawable(values: np.ndarray, log: bool) -> np.ndarray:
    return np.where(np.isfinite(values) & ((values > 0) | (not log)), values, np.nan)


def _triangle(alpha: np.ndarray, beta: np.ndarray) -> list[np.ndarray]:
    """Puts the three anchors at the corners of an equilateral triangle."""
    return [alpha * (1 + beta) / 2, alpha * (1 - beta) * np.sqrt(3) / 2]
