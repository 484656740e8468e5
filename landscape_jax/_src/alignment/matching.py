"""Maximizing the inner product of two sets of arrays over permutations of the second's axes."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_SWEEPS = 100  # As in Git Re-Basin. Each sweep gains, so the search nearly always ends sooner.


class Block(NamedTuple):
    """A view of an array in which each axis is one group's, or an index, or nothing's."""

    source: str  # The array's name, for messages.
    values: np.ndarray
    entries: tuple[Any, ...]

    @property
    def names(self) -> list[str | None]:
        """The name of each axis's group or index."""
        return [
            x.get("group", x.get("index")) if isinstance(x, Mapping) else x for x in self.entries
        ]


def blocks(
    source: str, values: np.ndarray, entries: Sequence[Any], start: int = 0
) -> Iterator[Block]:
    """Cuts an array along concatenated axes and unflattens the others, without copying it."""
    for axis, entry in list(enumerate(entries))[start:]:
        concatenated = isinstance(entry, Mapping) and "concatenate" in entry
        if not concatenated and (entry is None or isinstance(entry, str | Mapping)):
            continue
        parts, sizes = zip(*(entry["concatenate"] if concatenated else entry), strict=True)
        if (sum if concatenated else math.prod)(sizes) != (size := values.shape[axis]):
            raise ValueError(f"The parts {entry} do not make up an axis of {size} in {source}.")
        before, after = entries[:axis], entries[axis + 1 :]
        if concatenated:
            segments = np.split(values, np.cumsum(sizes[:-1], dtype=int), axis)
            for segment, part in zip(segments, parts, strict=True):
                yield from blocks(source, segment, [*before, part, *after], axis)
        else:
            view = values.reshape(values.shape[:axis] + sizes + values.shape[axis + 1 :])
            yield from blocks(source, view, [*before, *parts, *after], axis)
        return
    if any(entries):
        yield Block(source, values, tuple(entries))


def match(
    pairs: Sequence[tuple[Block, Block]], carried: Sequence[Block], rng: np.random.Generator
) -> None:
    """Permutes each pair's second block toward its first, in place, and `carried` along with them.

    It is coordinate ascent: each step solves a linear assignment for one group, and is undone
    unless Σ ⟨first, second⟩ grows. A step may also compare *sorted* entries along axes whose order
    is yet to be found. The first pass does so for all groups, which undoes a pure permutation
    exactly. Later, attention heads and the like are compared so, and then the units within them.
    """
    from scipy.optimize import linear_sum_assignment

    moved = [*(second for _, second in pairs), *carried]
    members, within = _groups(moved)
    matched = {g: [(i, k) for i, k in axes if i < len(pairs)] for g, axes in members.items()}
    groups = sorted(filter(matched.get, members), key=lambda group: len(within[group]))
    overlap = lambda i: np.sum((_wide(pairs[i][0].values).conj() * moved[i].values).real, None, "d")
    overlaps = dict(enumerate(map(overlap, range(len(pairs)))))

    def assign(group: str, unordered: Collection[str]) -> np.ndarray:
        similarity: Any = 0
        for i, axis in matched[group]:
            ours, theirs = (_units(block, axis, within[group], unordered) for block in pairs[i])
            similarity = similarity + (ours.conj() @ theirs.mT).real
        matrices = similarity.reshape(-1, *similarity.shape[-2:])
        orders = [linear_sum_assignment(matrix, maximize=True)[1] for matrix in matrices]
        return np.reshape(orders, similarity.shape[:-1])

    def permute(group: str, order: np.ndarray) -> None:
        for i, axis in members[group]:
            view = _leading(moved[i], axis, within[group])
            view[...] = view[*np.indices(order.shape, sparse=True)[:-1], order]

    def attempt(sequence: list[str], unordered: set[str]) -> bool:
        """Matches groups in turn. Until its turn, each of `unordered` is compared as sorted."""
        done = []
        for k, group in enumerate(sequence):
            order = assign(group, unordered.intersection(sequence[k:]))
            if (order != np.arange(order.shape[-1])).any():
                permute(group, order)
                done.append((group, order))
        changed = {i: overlap(i) for i in {i for group, _ in done for i, _ in matched[group]}}
        if sum(changed.values()) > sum(map(overlaps.__getitem__, changed)):
            overlaps.update(changed)
            return True
        for group, order in reversed(done):
            permute(group, np.argsort(order))
        return False

    attempt(groups, set(groups))
    families = [[g for g in groups if g == group or group in within[g]] for group in groups]
    for _ in range(_MAX_SWEEPS):
        shuffled = (families[k] for k in rng.permutation(len(families)))
        gains = [attempt(family, set(family[1:])) for family in shuffled]
        if not any(gains):
            break


def _groups(
    moved: Sequence[Block],
) -> tuple[dict[str, list[tuple[int, int]]], dict[str, tuple[str, ...]]]:
    """Returns each group's blocks and axes, and the axes within which it lies."""
    members: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
    within: dict[str, tuple[str, ...]] = {}
    firsts: dict[str, tuple[int, str]] = {}
    for i, block in enumerate(moved):
        for axis, (name, entry) in enumerate(zip(block.names, block.entries, strict=True)):
            if name is None:
                continue
            size, source = firsts.setdefault(name, (block.values.shape[axis], block.source))
            if size != block.values.shape[axis]:
                raise ValueError(
                    f"The group {name!r} joins an axis of {size} in {source} with one of "
                    f"{block.values.shape[axis]} in {block.source}. Give them separate groups."
                )
            if isinstance(entry, Mapping) and "index" in entry:
                continue
            outer = tuple(entry.get("within", ())) if isinstance(entry, Mapping) else ()
            if within.setdefault(name, outer) != outer or not set(outer) <= set(block.names):
                raise ValueError(
                    f"The group {name!r} lies within {within[name]}, but not in {block.source}. "
                    "Give it the same `within` everywhere, and name those axes in each leaf."
                )
            members[name].append((i, axis))
    return members, within


def _leading(block: Block, axis: int, outer: Sequence[str], last: Sequence[int] = ()) -> np.ndarray:
    """Returns a view whose axes are the outer ones, then `axis`, the others, and `last`."""
    first = [*map(block.names.index, outer), axis]
    return np.moveaxis(block.values, [*first, *last], [*range(len(first)), *range(-len(last), 0)])


def _units(block: Block, axis: int, outer: Sequence[str], unordered: Collection[str]) -> np.ndarray:
    """Returns a row for each unit along `axis`, sorted along the axes of the `unordered` groups."""
    last = [k for k, name in enumerate(block.names) if name in unordered and k != axis]
    rows = _wide(_leading(block, axis, outer, last))
    if last:
        rows = np.sort(rows.reshape(*rows.shape[: -len(last)], -1))
    return rows.reshape(*rows.shape[: len(outer) + 1], -1)


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
