"""Where each entry of a rearranged array came from, without storing an index for every entry.

A kernel reaches its layer through transposes, reshapes, slices and concatenations. After any of
these, an entry's flat index in the kernel is still a sum of one offset for each axis.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

# No layer has an axis this long, whereas a penalty may flatten a kernel of any size.
_LONGEST_AXIS = 2**22


class View(NamedTuple):
    """Entry (i, j, ...) has the flat index `origin + axes[0][i] + axes[1][j] + ...`.

    Offsets are floats, so that NaN can mark the entries that came from another array.
    """

    origin: float
    loops: tuple[np.ndarray, ...]  # Offsets for each enclosing scan; one alone if all are equal.
    axes: tuple[np.ndarray, ...]

    def select(self, axes: Iterable[int]) -> np.ndarray:
        """Returns the offsets of some axes, merged into one in the given order."""
        return outer_sum([self.axes[axis] for axis in axes]).ravel()


def outer_sum(offsets: Sequence[np.ndarray]) -> np.ndarray:
    """Returns all the sums of one offset from each vector, with an axis for each vector."""
    return functools.reduce(np.add.outer, offsets, np.zeros(()))


def first(offsets: np.ndarray) -> float:
    """Returns the first offset that is not missing."""
    return float(offsets.flat[np.argmin(np.isnan(offsets))])


def varies(offsets: np.ndarray) -> bool:
    """Whether the offsets that are not missing differ."""
    return bool(np.any(np.abs(offsets - first(offsets)) > 0))


def count_distinct(view: View) -> int:
    """Returns how many different entries of the source a view holds."""
    return math.prod(len(np.unique(offsets[~np.isnan(offsets)])) for offsets in view.axes)


def whole(shape: Sequence[int], loops: int = 0) -> View:
    """Returns the view of an array on itself, with its first `loops` axes scanned over."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = [np.arange(size, dtype=float) * step for size, step in zip(shape, strides, strict=True)]
    return View(0.0, tuple(axes[:loops]), tuple(axes[loops:]))


def transpose(view: View, permutation: Sequence[int]) -> View:
    return view._replace(axes=tuple(view.axes[axis] for axis in permutation))


def index(view: View, slices: dict[int, slice]) -> View | None:
    """Slices some axes. Returns `None` if no entry of the source is left."""
    axes = tuple(offsets[slices.get(axis, slice(None))] for axis, offsets in enumerate(view.axes))
    return None if any(np.isnan(offsets).all() for offsets in axes) else view._replace(axes=axes)


def embed(view: View, axis: int, start: int, size: int) -> View:
    """Places the view at `start` of a longer axis, as a concatenation does."""
    offsets = np.full(size, np.nan)
    offsets[start : start + len(view.axes[axis])] = view.axes[axis]
    return view._replace(axes=(*view.axes[:axis], offsets, *view.axes[axis + 1 :]))


def broadcast(view: View, shape: Sequence[int], kept: Sequence[int]) -> View:
    """Broadcasts to `shape`, where the view's own axes become the axes `kept`."""
    own = dict(zip(kept, view.axes, strict=True))
    axes = (np.broadcast_to(own.get(axis, 0.0), size) for axis, size in enumerate(shape))
    return view._replace(axes=tuple(axes))


def reshape(view: View, shape: Sequence[int]) -> View | None:
    """Reshapes. Returns `None` if the indices are no longer a sum over the axes."""
    origin, pending, axes = view.origin, list(view.axes), []
    merged = np.zeros(1)
    for size in shape:
        while len(merged) % size:
            if len(merged) * len(pending[0]) > _LONGEST_AXIS:
                return None
            merged = outer_sum([merged, pending.pop(0)]).ravel()
        table = merged.reshape(size, -1)
        row, column = np.unravel_index(np.argmin(np.isnan(table)), table.shape)
        major, merged = table[:, column] - table[row, column], table[row]
        if not np.array_equal(outer_sum([major, merged]), table, equal_nan=True):
            return None
        axes.append(major)
    origin += sum(first(offsets) for offsets in [merged, *pending])  # All have one entry.
    return View(origin, view.loops, tuple(axes))


def enter_loop(view: View, scanned: bool) -> View:
    """Returns the view inside a scan, which runs along its first axis if `scanned`."""
    if scanned:
        return View(view.origin, (*view.loops, view.axes[0]), view.axes[1:])
    return view._replace(loops=(*view.loops, np.zeros(1)))


def pair_up(keys: View, values: View, size: int) -> np.ndarray | None:
    """For two views of one array, returns the index in `values` for each index in `keys`.

    Returns `None` if an index in `keys` meets several in `values`.
    """
    pairs: list[Sequence[np.ndarray]] = [
        np.broadcast_arrays(ours, theirs)
        for ours, theirs in zip(keys.loops + keys.axes, values.loops + values.axes, strict=True)
    ]
    if any(varies(theirs) and not varies(ours) for ours, theirs in pairs):
        return None
    pairs = [pair if varies(pair[0]) else [np.array([first(v)]) for v in pair] for pair in pairs]
    positions = keys.origin + outer_sum([ours for ours, _ in pairs])
    indices = values.origin + outer_sum([theirs for _, theirs in pairs])
    table, present = np.full(size, np.nan), ~np.isnan(positions)
    table[positions[present].astype(int)] = indices[present]
    return table
