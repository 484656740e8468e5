"""The kinds of picture that several experiments draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import LogFormatter

from .training import Result

_AXIS_NAMES = {"seconds": "seconds of training", "batch_loss": "loss on the training batches"}


class _PlainLogLabels(LogFormatter):
    """Labels the ticks that matplotlib would, but as 0.6 rather than 6 × 10⁻¹."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def curves(
    ax: Any,
    results: Mapping[str, Sequence[Result]],
    y: str,
    x: str = "epoch",
    *,
    ylabel: str | None = None,
    log: bool = False,
    legend: bool = True,
) -> None:
    """Draws each arm's mean over its seeds, from epoch 1 on, in a band from lowest to highest."""
    for index, (name, seeds) in enumerate(results.items()):
        style = {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}
        finished = [result for result in seeds if not result.diverged]
        if not finished:
            ax.plot([], [], label=f"{name} (diverged)", **style)
            continue
        across = np.mean([result.column(x)[1:] for result in finished], axis=0)
        values = np.array([result.column(y)[1:] for result in finished])
        ax.plot(across, values.mean(0), label=name, **style)
        ax.fill_between(across, values.min(0), values.max(0), alpha=0.15, lw=0, **style)
    ax.set(xlabel=_AXIS_NAMES.get(x, x), ylabel=ylabel or _AXIS_NAMES.get(y, y.replace("_", " ")))
    if x != "seconds":
        ax.locator_params("x", integer=True)
    if log:
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter(_PlainLogLabels())
        ax.yaxis.set_minor_formatter(_PlainLogLabels(minor_thresholds=(2, 0.5)))
    if legend:
        ax.legend()


def legend_below(axes: np.ndarray, columns: int) -> None:
    """Gives panels that colour their curves alike one legend, clear of the curves."""
    entries: dict[str, Any] = {}
    for ax in axes.flat:
        entries |= {line.get_label(): line for line in ax.get_legend_handles_labels()[0]}
        if ax.get_legend():
            ax.get_legend().remove()
    figure = axes.flat[0].figure
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
