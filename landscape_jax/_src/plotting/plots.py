"""Matplotlib figures, sized for one column of a paper."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colors, patheffects, ticker
from matplotlib.axes import Axes

from landscape_jax._src.plotting.scene import Scene

# At one column's width (3.3 inches) the labels print at 9 points.
_SIZE, LABEL_SIZE, _TICK = (4.4, 3.4), 12, 11
_LEVELS = 20
_PATH = "#d62728"


def flat(scene: Scene, ax: Axes | None, style: dict[str, Any]) -> Axes:
    """Draws a curve or filled contours."""
    ax = ax or new_axes()
    if len(scene.mesh) == 1:
        _curve(scene, ax, style)
    else:
        _contours(scene, ax, style)
    return finish(ax, scene.title)


def relief(scene: Scene, ax: Any, style: dict[str, Any]) -> Axes:
    """Draws a surface in perspective."""
    if len(scene.mesh) != 2:
        raise ValueError("A 3-D picture needs a surface with two axes; use `plot` for a curve.")
    ax = ax or new_axes(projection="3d", computed_zorder=False)
    if ax.name != "3d":
        raise ValueError("`ax` must be three-dimensional: create it with `projection='3d'`.")
    defaults = {
        "cmap": "viridis",
        "linewidth": 0,
        "antialiased": False,
        "rcount": 101,
        "ccount": 101,
    }
    ax.plot_surface(*scene.mesh, scene.height(scene.values), **defaults | style)
    if (path := scene.trajectory) is not None:
        ax.plot(*path.coordinates.T, scene.height(path.values), ".-", color=_PATH)
    x, y = scene.labels or ("", "")
    ax.set_xlabel(x, fontsize=LABEL_SIZE)
    ax.set_ylabel(y, fontsize=LABEL_SIZE)
    ax.set_zlabel(scene.height_label, fontsize=LABEL_SIZE)
    if scene.labels is None:
        ax.set(xticks=[], yticks=[])
    else:
        ax.locator_params(nbins=4)
    ax.set_box_aspect(None, zoom=0.85)  # Otherwise the vertical label falls off the figure.
    return finish(ax, scene.title)


def _curve(scene: Scene, ax: Axes, style: dict[str, Any]) -> None:
    ax.plot(scene.mesh[0], scene.values, **style)
    if (path := scene.trajectory) is not None:
        ax.plot(path.coordinates[:, 0], path.values, ".--", color=_PATH)
    if scene.log:
        ax.set_yscale("log")
    for (x,), name in zip(scene.anchors, scene.names, strict=True):
        if name:
            _name(ax, name, (x, np.interp(x, scene.mesh[0], scene.values)))
    ax.set_xlabel(scene.labels[0] if scene.labels else "", fontsize=LABEL_SIZE)
    ax.set_ylabel(scene.metric, fontsize=LABEL_SIZE)


def _contours(scene: Scene, ax: Axes, style: dict[str, Any]) -> None:
    low, high = np.nanmin(scene.values), np.nanmax(scene.values)
    high = max(high, low + 1e-6 * (abs(low) or 1))
    defaults: dict[str, Any] = {
        "levels": (np.geomspace if scene.log else np.linspace)(low, high, _LEVELS + 1),
        "norm": colors.LogNorm() if scene.log else None,
    }
    filled = ax.contourf(*scene.mesh, np.ma.masked_invalid(scene.values), **defaults | style)
    ax.contour(filled, colors="black", linewidths=0.3, alpha=0.4, linestyles="solid")
    decades = np.log10(high / low) if scene.log else 0
    ticks = (
        ticker.LogLocator(subs=(1,) if decades > 3 else (1, 2, 5))
        if decades > 1
        else ticker.MaxNLocator(6)
    )
    bar = ax.figure.colorbar(filled, ax=ax, ticks=ticks, format="%g")
    bar.set_label(scene.metric, fontsize=LABEL_SIZE)
    bar.ax.tick_params(labelsize=_TICK)
    bar.minorticks_off()

    ax.set_autoscale_on(False)
    if scene.samples is not None:
        ax.plot(*scene.samples.T, ".", color="white", markersize=1.5)
    if (path := scene.trajectory) is not None:
        ax.plot(*path.coordinates.T, ".-", color=_PATH, linewidth=1.2)
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    for (x, y), name in zip(scene.anchors, scene.names, strict=True):
        if left <= x <= right and bottom <= y <= top:
            ax.plot(x, y, "o", color="white", markeredgecolor="black", clip_on=False, zorder=3)
            _name(ax, name, (x, y))
    if scene.labels is None:
        ax.set_aspect("equal")
        ax.set_axis_off()
    else:
        ax.set_xlabel(scene.labels[0], fontsize=LABEL_SIZE)
        ax.set_ylabel(scene.labels[1], fontsize=LABEL_SIZE)


def _name(ax: Axes, name: str, point: tuple[float, float]) -> None:
    """Writes beside a point, toward the middle of the axes so that the text stays inside them."""
    right, top = point[0] > np.mean(ax.get_xlim()), point[1] > np.mean(ax.get_ylim())
    ax.annotate(
        name,
        point,
        xytext=(-6 if right else 6, -5 if top else 5),
        textcoords="offset points",
        horizontalalignment="right" if right else "left",
        verticalalignment="top" if top else "bottom",
        fontsize=LABEL_SIZE,
        path_effects=[patheffects.withStroke(linewidth=3, foreground="white")],
    )


def new_axes(**options: Any) -> Axes:
    """Returns the axes of a new figure."""
    return plt.figure(figsize=_SIZE, layout="constrained").add_subplot(**options)


def finish(ax: Axes, title: str | None) -> Axes:
    """Sets the size of the ticks and the title, and returns the axes."""
    ax.tick_params(labelsize=_TICK)
    if title is not None:
        ax.set_title(title, fontsize=LABEL_SIZE)
    return ax
