"""The values over a grid, and their file format."""

import dataclasses
import json
import zipfile
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from _lossax.io.files import PathLike, as_path, atomic_write
from landscape_jax._src.plotting import html, scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT, VERSION = "landscape_jax.Surface", 1


class Trajectory(NamedTuple):
    """Checkpoints seen from a slice. They seldom lie on it, so their true values are kept."""

    coordinates: np.ndarray  # (checkpoints, dimensions): the nearest point of the slice.
    residuals: np.ndarray  # (checkpoints,): the distance from that point.
    values: dict[str, np.ndarray]  # (checkpoints,) for each metric, at the checkpoint itself.


class Barrier(NamedTuple):
    """The highest rise on a line between two networks."""

    # A lower bound, since only grid points are seen. Not finite if any of them is not.
    height: float
    alpha: float  # Where it is.
    form: str


@dataclasses.dataclass(eq=False)
class Surface:
    """Metrics over a grid: `surface[name][i, j]` belongs to `(axes[0][i], axes[1][j])`.

    Attributes:
        values: An array for each metric. A point that overflowed stays non-finite.
        axes: The coordinates along each dimension.
        labels: The axes' names.
        kind: The kind of projection.
        computed: True at points that were evaluated, rather than interpolated or not yet reached.
        anchors: The coordinates of the networks that define the slice, one row each.
        settings: The key, the batch-norm policy and other choices that shaped the values.
        trajectory: The checkpoints drawn on the surface, if any.
        error: On an adaptive grid, the absolute error within which each metric is estimated to lie.
    """

    values: dict[str, np.ndarray]
    axes: tuple[np.ndarray, ...]
    labels: tuple[str, ...]
    kind: str
    computed: np.ndarray
    anchors: np.ndarray
    settings: dict[str, Any]
    trajectory: Trajectory | None = None
    error: dict[str, float] | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.values:
            raise KeyError(f"There is no metric {name!r}; this surface has {list(self.values)}.")
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.computed.shape))
        return f"Surface({self.kind}, {shape} points, metrics={list(self.values)})"

    def barrier(
        self, metric: str | None = None, *, form: Literal["chord", "mean"] = "chord"
    ) -> Barrier:
        """Returns a line's highest rise for α in [0, 1].

        Args:
            metric: Which one; by default the loss, or else the first.
            form: Measure from the `"chord"` between the ends' values, or from their `"mean"`.
        """
        if form not in ("chord", "mean"):
            raise ValueError(f"`form` must be 'chord' or 'mean'; got {form!r}.")
        alpha = self.axes[0].round(12)
        if self.kind not in ("line", "bezier") or not np.isin([0, 1], alpha).all():
            raise ValueError("A barrier needs a `line` or a `bezier` whose grid holds 0 and 1.")
        inside = (alpha >= 0) & (alpha <= 1)
        alpha, values = alpha[inside], self[metric or next(iter(self.values))][inside]
        if not (finite := np.isfinite(values)).all():
            return Barrier(abs(float(values[~finite][0])), float(alpha[~finite][0]), form)
        share = alpha if form == "chord" else 0.5
        rise = values - (1 - share) * values[0] - share * values[-1]
        return Barrier(float(rise.max()), float(alpha[rise.argmax()]), form)

    def plot(
        self,
        metric: str | None = None,
        *,
        ax: "Axes | None" = None,
        log: bool | None = None,
        names: list[str] | None = None,
        title: str | None = None,
        **style: Any,
    ) -> "Axes":
        """Draws a curve, contours, or a triangle for a barycentric surface, and returns the axes.

        Args:
            metric: Which one; by default the loss, or else the first.
            ax: Where to draw; by default a new figure.
            log: Whether the scale is logarithmic; by default, if values are positive and span more
                than two decades.
            names: A label for each anchor.
            title: A title.
            **style: Passed to matplotlib's `plot` or `contourf`.
        """
        from landscape_jax._src.plotting import plots

        return plots.flat(self._scene(metric, log, names, title), ax, style)

    def plot3d(
        self,
        metric: str | None = None,
        *,
        ax: "Axes | None" = None,
        log: bool | None = None,
        title: str | None = None,
        **style: Any,
    ) -> "Axes":
        """Draws the surface in perspective, with the trajectory at its true height.

        The arguments are those of `plot`; `ax` needs `projection="3d"`.
        """
        from landscape_jax._src.plotting import plots

        return plots.relief(self._scene(metric, log, None, title), ax, style)

    def to_html(
        self,
        path: PathLike,
        metric: str | None = None,
        *,
        log: bool | None = None,
        names: list[str] | None = None,
        title: str | None = None,
    ) -> None:
        """Writes a rotatable 3-D page that works offline. It needs the `html` extra."""
        page = html.page(self._scene(metric, log, names, title))
        with atomic_write(path) as file:
            file.write(page.encode())

    def _scene(
        self, metric: str | None, log: bool | None, names: list[str] | None, title: str | None
    ) -> scene.Scene:
        metric, count = next(iter(self.values)) if metric is None else metric, len(self.anchors)
        values, log = scene.drawable(metric, self[metric], log)
        if names is None:
            names = list("abcd"[:count]) if count > 1 and len(self.axes) > 1 else [""] * count
        if len(names) != count:
            raise ValueError(f"`names` must hold a label for each of {count} anchors; got {names}.")
        mesh, anchors = list(np.meshgrid(*self.axes, indexing="ij")), self.anchors
        labels = None if self.kind == "barycentric" else self.labels
        if labels is None:
            mesh, anchors = scene.triangle(*mesh), np.stack(scene.triangle(*anchors.T), axis=1)
        samples = None if self.error is None else np.stack(mesh, axis=-1)[self.computed]
        path = self.trajectory
        checkpoints = scene.Checkpoints(*path[:2], path.values[metric]) if path else None
        return scene.Scene(
            metric, title, labels, mesh, values, log, samples, anchors, names, checkpoints
        )

    def save(self, path: PathLike) -> None:
        """Writes an `.npz` file atomically. It holds only arrays and JSON."""
        header = {"format": FORMAT, "version": VERSION, "metrics": list(self.values)}
        header |= {name: getattr(self, name) for name in ("labels", "kind", "settings", "error")}
        arrays: dict[str, Any] = {f"axis_{k}": axis for k, axis in enumerate(self.axes)}
        arrays |= {"values": list(self.values.values()), "computed": self.computed}
        if self.trajectory is not None:
            coordinates, residuals, values = self.trajectory
            arrays |= {"path_coordinates": coordinates, "path_residuals": residuals}
            arrays["path_values"] = [values[name] for name in self.values]
        with atomic_write(path) as file:
            np.savez(file, header=json.dumps(header), anchors=self.anchors, **arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Surface":
        """Reads a file written by `save`."""
        try:
            with as_path(path).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                header = json.loads(file["header"].item())
                version = header["format"], header["version"]
                if version == (FORMAT, VERSION):
                    return cls._from_arrays(header, file)
        except (KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged, or was not written by `Surface.save`.") from error
        raise ValueError(
            f"{path} has the format {version}, but this release reads {(FORMAT, VERSION)}. "
            "Upgrade lossax."
        )

    @classmethod
    def _from_arrays(cls, header: dict[str, Any], file: Any) -> "Surface":
        by_metric = lambda name: dict(zip(header["metrics"], file[name], strict=True))
        trajectory = None
        if "path_values" in file:
            values = by_metric("path_values")
            trajectory = Trajectory(file["path_coordinates"], file["path_residuals"], values)
        return cls(
            values=by_metric("values"),
            axes=tuple(file[f"axis_{k}"] for k in range(len(header["labels"]))),
            labels=tuple(header["labels"]),
            kind=header["kind"],
            computed=file["computed"],
            anchors=file["anchors"],
            settings=header["settings"],
            trajectory=trajectory,
            error=header["error"],
        )
