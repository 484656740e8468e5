"""Computing few points of a grid, and interpolating the rest to a measured accuracy."""

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from landscape_jax._src.surface import Surface

# The lowest and highest grid index of a cell along each axis.
Cell: TypeAlias = tuple[tuple[int, int], ...]

_FIRST_CELLS = 4  # Along each axis.
_CHECKS = 24  # Fresh random points on which the error is measured.
_GLOBAL_FIT = 1500  # Beyond this many points, a spline through all of them costs too much.


def refine(surface: "Surface", compute: Callable[[np.ndarray], None], tolerance: float) -> None:
    """Fills in `surface`, calling `compute` with the flat indices of the points it needs.

    Each cell's centre is first predicted and then computed, and a cell that was predicted badly is
    split. When none is left, random points test the interpolation. If one fails, its cell is split
    and the search goes on; otherwise their largest error is the one reported.
    """
    shape = surface.computed.shape
    grid = np.indices(shape).reshape(len(shape), -1).T
    # Points known from an earlier run are not used until asked for, so resuming changes nothing.
    known = np.zeros(len(grid), bool)
    rng = np.random.default_rng(0)

    def flat(points: Iterable[tuple[int, ...]]) -> np.ndarray:
        return np.ravel_multi_index(np.array(list(points), int).reshape(-1, len(shape)).T, shape)

    def learn(indices: np.ndarray) -> None:
        compute(np.unique(indices))
        known[indices] = True

    def predict(indices: np.ndarray) -> dict[str, np.ndarray]:
        scaled = grid / (np.array(shape) - 1)
        return {
            name: _interpolate(scaled[known], values.ravel()[known], scaled[indices])
            for name, values in surface.values.items()
        }

    def test(indices: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns which points were predicted badly, and each metric's absolute errors."""
        guesses = predict(indices)
        learn(indices)
        failed, errors = np.zeros(len(indices), bool), {}
        for name, values in surface.values.items():
            finite = values.ravel()[known & np.isfinite(values.ravel())]
            errors[name] = np.abs(guesses[name] - values.ravel()[indices])
            # The second term keeps rounding noise on a flat surface from counting as an error.
            allowed = tolerance * np.ptp(finite) + 1e-6 * np.abs(finite).max() if finite.size else 0
            failed |= ~(errors[name] <= allowed)
        return failed, errors

    def overflows(cell: Cell) -> bool:
        corners = flat(itertools.product(*cell))
        return not all(np.isfinite(x.ravel()[corners]).all() for x in surface.values.values())

    cuts = [np.unique(np.linspace(0, n - 1, _FIRST_CELLS + 1).round().astype(int)) for n in shape]
    active: list[Cell] = list(itertools.product(*(itertools.pairwise(c.tolist()) for c in cuts)))
    settled: list[Cell] = []
    errors = {name: np.zeros(1) for name in surface.values}
    while not known.all():
        if active:
            learn(flat(corner for cell in active for corner in itertools.product(*cell)))
            active = [cell for cell in active if any(high - low > 1 for low, high in cell)]
            failed, _ = test(flat(tuple(sum(ends) // 2 for ends in cell) for cell in active))
            split = [bad or overflows(cell) for cell, bad in zip(active, failed, strict=True)]
        else:
            sample = rng.permutation(np.flatnonzero(~known))[:_CHECKS]
            failed, errors = test(sample)
            if not failed.any():
                break
            active, settled = settled, []
            split = [any(_holds(cell, point) for point in grid[sample[failed]]) for cell in active]
        settled += [cell for cell, bad in zip(active, split, strict=True) if not bad]
        active = [part for cell in itertools.compress(active, split) for part in _halves(cell)]

    missing = np.flatnonzero(~surface.computed)
    for name, guesses in predict(missing).items():
        surface.values[name].flat[missing] = guesses
    surface.error = {name: float(e.max()) if missing.size else 0.0 for name, e in errors.items()}
    surface.settings["tolerance"] = float(tolerance)


def _interpolate(points: np.ndarray, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    from scipy.interpolate import RBFInterpolator

    finite = np.isfinite(values)
    if not len(targets) or not finite.any():
        return np.full(len(targets), np.nan)
    neighbors = None if finite.sum() <= _GLOBAL_FIT else 32
    try:
        spline = RBFInterpolator(points[finite], values[finite], neighbors, kernel="cubic")
        guesses = spline(targets)
    except (np.linalg.LinAlgError, ValueError):
        # Too few finite points, or all on one line. A failed guess makes the search compute more.
        return np.full(len(targets), np.nan)
    # A spline overshoots at the bottom of a bowl, but a positive loss should stay positive.
    lowest = values[finite].min()
    return np.maximum(guesses, lowest / 2) if lowest >= 0 else guesses


def _halves(cell: Cell) -> Iterable[Cell]:
    cuts = (sorted({low, (low + high) // 2, high}) for low, high in cell)
    return itertools.product(*map(itertools.pairwise, cuts))


def _holds(cell: Cell, point: np.ndarray) -> bool:
    return all(low <= i <= high for (low, high), i in zip(cell, point, strict=True))
