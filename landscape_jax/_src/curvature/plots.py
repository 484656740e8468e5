"""Matplotlib figures of curvature."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from landscape_jax._src.plotting.plots import LABEL_SIZE, finish, new_axes

_ROW_INCHES = 0.22  # A line of tick labels.


def density(grid: np.ndarray, values: np.ndarray, ax: Axes | None, style: dict[str, Any]) -> Axes:
    """Draws a spectral density on a logarithmic scale, where outliers show beside the bulk."""
    ax = ax or new_axes()
    ax.semilogy(grid, values, **style)
    ax.set_ylim(values.max() * 1e-8, values.max() * 3)
    return _labelled(ax, "Hessian eigenvalue", "density")


def layers(names: Sequence[str], series: dict[str, Any], ax: Axes | None) -> Axes:
    """Draws a row for each layer, with a value and its error bar from each series."""
    if ax is None:
        ax = new_axes()
        size = 4 + 0.09 * max(map(len, names)), max(2.6, 1.4 + _ROW_INCHES * len(names))
        ax.figure.figure.set_size_inches(size)
    for (label, (values, errors)), marker in zip(series.items(), "oD", strict=True):
        ax.errorbar(values, range(len(names)), xerr=errors, fmt=marker, markersize=4, label=label)
    # Layers differ by decades, and a trace can be negative.
    values = np.concatenate([values for values, _ in series.values()])
    if values.min() <= 0:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(np.median(abs(values)) or 1)))
    elif values.max() > 30 * values.min():
        ax.set_xscale("log")
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(alpha=0.3)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return _labelled(ax, "curvature of the layer's block", "")


def sharpness(steps: Any, values: Any, bound: Any, ax: Axes | None, style: dict[str, Any]) -> Axes:
    """Draws the top eigenvalue during training, and the stability bound in the same colour."""
    ax = ax or new_axes()
    (line,) = ax.plot(steps, values, **style)
    if bound is not None:
        ax.plot(steps, np.broadcast_to(bound, np.shape(steps)), "--", color=line.get_color())
    return _labelled(ax, "step", "sharpness")


def _labelled(ax: Axes, x: str, y: str) -> Axes:
    ax.set_xlabel(x, fontsize=LABEL_SIZE)
    ax.set_ylabel(y, fontsize=LABEL_SIZE)
    return finish(ax, None)
