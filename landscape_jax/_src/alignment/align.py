"""Permuting one network's units to match another's."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, named_leaves
from landscape_jax._src.alignment.symmetries import AxisSpec
from landscape_jax._src.leaves import placed_like, put, weight_indices
from landscape_jax._src.projections.projection import check_trees

_MAX_SWEEPS = 100


class _Layout(NamedTuple):
    shapes: dict[int, list[int]]  # By leaf index, with each flattened axis split into its factors.
    groups: dict[str, list[tuple[int, int]]]  # The leaf index and the axis of each member.


def align(
    a: PyTree, b: PyTree, spec: Mapping[str, Sequence[AxisSpec]], *, key: jax.Array | None = None
) -> PyTree:
    """Returns `b` with its units permuted to lie close to `a`; its function is unchanged.

    Weight matching solves a linear assignment for each group of axes in turn, until a sweep over
    the groups gains nothing. That gives a local maximum of ⟨a, b⟩. Running statistics are permuted
    along, but not matched. It runs on the host, in time cubic in the widest layer.

    Args:
        a: The network to match.
        b: The network to permute.
        spec: Which axes move together, from `permutation_spec` or in its format.
        key: Sets the order in which the groups are visited; by default a fixed one.

    Examples:
        >>> a = {"first": np.array([[1.0, 2.0]]), "second": np.array([[3.0], [4.0]])}
        >>> b = {"first": np.array([[2.0, 1.0]]), "second": np.array([[4.0], [3.0]])}
        >>> align(a, b, {"first": (None, "hidden"), "second": ("hidden", None)})["first"].tolist()
        [[1.0, 2.0]]

    References:
        Ainsworth, Hayase and Srinivasa, *Git Re-Basin*, arXiv:2209.04836.
    """
    from scipy.optimize import linear_sum_assignment

    check_trees({"a": a, "b": b})
    shapes, groups = _layout(spec, b)
    target, moved = (
        {i: to_numpy(leaves[i]).reshape(shape) for i, shape in shapes.items()}
        for leaves in map(jax.tree.leaves, (a, b))
    )
    weights = set(weight_indices(b))

    def improve(members: list[tuple[int, int]]) -> bool:
        matched = [(i, axis) for i, axis in members if i in weights]
        if not matched:
            return False
        similarity = sum(_units(target[i], axis) @ _units(moved[i], axis).T for i, axis in matched)
        units, order = linear_sum_assignment(similarity, maximize=True)
        if (units == order).all():
            return False
        trial = dict(moved)
        for i, axis in members:
            trial[i] = trial[i].take(order, axis)
        # A leaf with two axes in one group makes the problem quadratic, so the step may not help.
        overlap = lambda tree: sum(np.sum(target[i] * tree[i], dtype=float) for i in dict(matched))
        if overlap(trial) <= overlap(moved):
            return False
        moved.update(trial)
        return True

    rng = np.random.default_rng(0 if key is None else np.asarray(jax.random.key_data(key)))
    for _ in range(_MAX_SWEEPS):
        gains = [improve(groups[name]) for name in rng.permutation(list(groups))]
        if not any(gains):
            break
    leaves = jax.tree.leaves(b)
    results = [placed_like(x.reshape(leaves[i].shape), leaves[i]) for i, x in moved.items()]
    return put(b, list(moved), results)


def _units(leaf: np.ndarray, axis: int) -> np.ndarray:
    """Returns one row for each index along an axis."""
    rows = np.moveaxis(leaf, axis, 0).reshape(leaf.shape[axis], -1)
    return rows.astype(np.promote_types(leaf.dtype, np.float32), copy=False)


def _layout(spec: Mapping[str, Sequence[AxisSpec]], params: PyTree) -> _Layout:
    if not isinstance(spec, Mapping):
        raise TypeError("`spec` must be a dict, as from `permutation_spec(apply_fn, params, x)`.")
    leaves = named_leaves(params)
    if unknown := sorted(spec.keys() - dict(leaves).keys()):
        raise ValueError(f"`spec` names {unknown[0]}, which is not a leaf of the networks.")
    shapes: dict[int, list[int]] = {}
    groups: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
    for i, (name, leaf) in enumerate(leaves):
        if len(entries := spec.get(name, ())) != np.ndim(leaf) or isinstance(entries, str):
            raise ValueError(
                f"`spec` needs a tuple with a group or None for each of the {np.ndim(leaf)} axes "
                f"of {name}; got {spec.get(name)!r}."
            )
        factors: list[tuple[str | None, int]] = []
        for entry, size in zip(entries, np.shape(leaf), strict=True):
            parts = [(entry, size)] if entry is None or isinstance(entry, str) else entry
            if math.prod(length for _, length in parts) != size:
                raise ValueError(f"The factors {entry} do not make up an axis of {size} in {name}.")
            factors += parts
        for axis, (group, size) in enumerate(factors):
            if group is None:
                continue
            shapes[i] = [length for _, length in factors]
            groups[group].append((i, axis))
            first, its_axis = groups[group][0]
            if shapes[first][its_axis] != size:
                raise ValueError(
                    f"The group {group!r} joins an axis of {shapes[first][its_axis]} in "
                    f"{leaves[first][0]} with one of {size} in {name}. Give them separate groups."
                )
    return _Layout(shapes, groups)
