"""Computing few points of a grid, and interpolating the rest to an estimated accuracy."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from landscape_jax._src.surface import Surface

_FIRST = 5  # Points along each axis at the start: the ends, the centre, and one between.
_RANDOM = 12  # Points added to those, so that no period of the surface hides between them.
_FOLDS = 8  # With fewer, the points left are sparse, and errors are overstated. Each costs a fit.
_NEIGHBOURS = 7  # Known points whose errors speak for an unknown one. Five may all miss a kink.
_MARGIN = 2.3  # At 2, errors beside the kinks of trial surfaces came up to the estimate.
_GAP = 1.5  # A new point informs its surroundings to this multiple of its distance from the others.
_RIPPLE = 0.02  # Of the tolerance. Extremes that stand out less are the spline's own, on a plateau.
_GLOBAL_FIT = 1500  # Beyond this many points, a spline through all of them costs too much.


def refine(surface: Surface, compute: Callable[[np.ndarray], None], tolerance: float) -> None:
    """Fills in `surface`, calling `compute` with the flat indices of the points it needs.

    Cross-validation gives each known point an error, for each unit of distance to the points that
    predicted it. An unknown point's error is estimated as the largest such rate around it, times
    its own distance. That is the growth beside a kink, and faster than on a smooth surface. Points
    are computed wherever the estimate exceeds the tolerance, until it nowhere does; and at the
    spline's extremes, where the tip of a cone or a narrow well would hide.
    """
    from scipy.spatial import KDTree

    shape = surface.computed.shape
    grid = np.indices(shape).reshape(len(shape), -1).T / (np.array(shape) - 1)
    lattice = itertools.product(*(np.linspace(0, n - 1, _FIRST).round().astype(int) for n in shape))
    rng = np.random.default_rng(0)
    wanted = [
        *np.ravel_multi_index(np.array(list(lattice)).T, shape),
        *rng.choice(len(grid), _RANDOM),
    ]
    # Points known from an earlier run are not used until asked for, so resuming changes nothing.
    known = np.zeros(len(grid), bool)
    while wanted:
        compute(np.unique(wanted))
        known[wanted] = True
        points, unknown = grid[known], np.flatnonzero(~known)
        values = np.stack([x.ravel()[known] for x in surface.values.values()], axis=1)
        distances, nearest = KDTree(points).query(
            grid[unknown], range(1, min(_NEIGHBOURS, len(points)) + 1)
        )
        rates = _error_rates(points, values, rng) if unknown.size else np.zeros_like(values)
        errors = _MARGIN * rates[nearest].max(axis=1) * distances[:, :1]
        excess = (errors / _allowed(values, tolerance)).max(axis=1)
        wanted = _spread(grid, unknown, distances[:, 0], excess)
        if not wanted:
            guesses = _interpolate(points, values, grid[unknown])
            wanted = list(unknown[_new_extremes(guesses, values, _RIPPLE * tolerance)])

    lowest = np.fmin.reduce(values)  # A positive loss should stay positive, ripples or not.
    guesses = np.maximum(guesses, np.where(lowest >= 0, lowest / 2, -np.inf))
    missing = ~surface.computed.flat[unknown]
    for array, column in zip(surface.values.values(), guesses.T, strict=True):
        array.flat[unknown[missing]] = column[missing]
    # The last estimate is lower by chance, since the search stopped on it; so state the threshold.
    bounds = _allowed(values, tolerance) * missing.any()
    surface.error = dict(zip(surface.values, bounds.tolist(), strict=True))
    surface.settings["tolerance"] = float(tolerance)


def _error_rates(points: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns each value's error when held out, over its distance to the others; inf if unknown."""
    from scipy.spatial import KDTree

    rates, folds = np.empty_like(values), rng.permutation(len(points)) % _FOLDS
    for held in (folds == fold for fold in np.unique(folds)):
        errors = np.abs(_interpolate(points[~held], values[~held], points[held]) - values[held])
        rates[held] = errors / KDTree(points[~held]).query(points[held], [1])[0]
    return np.where(np.isfinite(rates), rates, np.inf)


def _allowed(values: np.ndarray, tolerance: float) -> np.ndarray:
    finite = np.ma.masked_invalid(values)
    # The second term keeps rounding noise on a flat surface from counting as an error.
    allowed = tolerance * finite.ptp(axis=0) + 1e-6 * abs(finite).max(axis=0)
    return allowed.filled(0) + np.finfo(np.float32).tiny


def _spread(
    grid: np.ndarray, unknown: np.ndarray, distances: np.ndarray, excess: np.ndarray
) -> list[Any]:
    """Picks points whose `excess` is over 1, the loneliest first, and none in another's gap."""
    from scipy.spatial import KDTree

    order = np.argsort(-distances, kind="stable")
    order = order[excess[order] > 1]
    points, chosen = grid[unknown[order]], []
    tree, covered = KDTree(points), np.zeros(len(order), bool)
    for k, i in enumerate(order):
        if not covered[k]:
            chosen.append(unknown[i])
            covered[tree.query_ball_point(points[k], _GAP * distances[i])] = True
    return chosen


def _new_extremes(guesses: np.ndarray, values: np.ndarray, share: float) -> list[int]:
    """Returns where each metric's guesses are lowest or highest, if beyond all known values."""
    sides = zip(np.hstack([guesses, -guesses]).T, np.hstack([values, -values]).T, strict=True)
    margin = lambda known: _allowed(known[:, None], share)
    return [new.argmax() for new, old in sides if (new > old.max() + margin(old)).any()]


def _interpolate(points: np.ndarray, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns a cubic spline's values, with a column for each metric; NaN if it has none."""
    from scipy.interpolate import RBFInterpolator

    finite = np.isfinite(values).all(axis=1)
    neighbors = None if finite.sum() <= _GLOBAL_FIT else 32
    try:
        return RBFInterpolator(points[finite], values[finite], neighbors, kernel="cubic")(targets)
    except (np.linalg.LinAlgError, ValueError):
        # Too few finite points, or all on one line. A failed guess makes the search compute more.
        return np.full((len(targets), values.shape[1]), np.nan)
