"""What a picture of a surface shows, whichever library draws it."""

from typing import NamedTuple

import numpy as np


class Checkpoints(NamedTuple):
    """A trajectory, with one metric's true value at each checkpoint."""

    coordinates: np.ndarray
    residuals: np.ndarray
    values: np.ndarray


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
    trajectory: Checkpoints | None

    @property
    def height_label(self) -> str:
        """The name of the vertical axis in three dimensions."""
        return f"log₁₀ {self.metric}" if self.log else self.metric

    def height(self, values: np.ndarray) -> np.ndarray:
        """Returns where values lie on that axis."""
        values = _masked(values, self.log)
        return np.log10(values) if self.log else values


def drawable(metric: str, values: np.ndarray, log: bool | None) -> tuple[np.ndarray, bool]:
    """Returns the values with NaN for those that cannot be drawn, and whether to take their log."""
    finite = values[np.isfinite(values)]
    if log is None:
        log = bool(finite.size and finite.min() > 0 and finite.max() > 100 * finite.min())
    if np.isnan(values := _masked(values, log)).all():
        raise ValueError(
            f"{metric!r} has no {'positive' if log else 'finite'} value to draw. Check the loss at "
            "an anchor, or narrow the `span`."
        )
    return values, log


def _masked(values: np.ndarray, log: bool) -> np.ndarray:
    return np.where(np.isfinite(values) & ((values > 0) | (not log)), values, np.nan)


def triangle(alpha: np.ndarray, beta: np.ndarray) -> list[np.ndarray]:
    """Puts the three anchors at the corners of an equilateral triangle."""
    return [alpha * (1 + beta) / 2, alpha * (1 - beta) * np.sqrt(3) / 2]
