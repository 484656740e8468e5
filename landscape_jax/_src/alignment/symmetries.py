"""Reading from a network's jaxpr which axes of its parameters may be permuted together."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Trait
from _lossax.jaxpr.traced import Traced, trace
from _lossax.trees import PyTree, is_inexact, named_leaves
from landscape_jax._src.axes.labels import Axes, Axis, fix, fresh
from landscape_jax._src.axes.rules import follow
from landscape_jax._src.leaves import put, take

AxisSpec: TypeAlias = str | Sequence[tuple[Any, int]] | Mapping[str, Any] | None
Spec: TypeAlias = dict[str, tuple[AxisSpec, ...]]


class Symmetries(NamedTuple):
    """An entry for each axis of each leaf, and of each product's result in the order computed."""

    leaves: Spec
    activations: list[tuple[AxisSpec, ...]]


def permutation_spec(apply_fn: Callable[..., PyTree], params: PyTree, *inputs: Any) -> Spec:
    """Finds which axes of `params` can be permuted together without changing the outputs.

    It follows dense, convolution, embedding, normalization and attention layers, pooling,
    flattening, concatenation, residual sums and `scan`. Units that pass through anything else stay
    where they are.

    Args:
        apply_fn: `apply_fn(params, *inputs)` runs the network in inference mode.
        params: The network, with its running statistics.
        *inputs: Example inputs; only their shapes matter.

    Returns:
        For each leaf's name, an entry for each axis:

        - `None` if it stays, or the name of the group of axes that are permuted alike;
        - `{"group": name, "within": names}` for a group that has a permutation of its own at each
          index of some other axes, as the features of each attention head do;
        - `{"index": name}` for such another axis that stays, as that of stacked layers does;
        - `((entry, size), ...)` for a flattened axis, with a pair for each factor;
        - `{"concatenate": ((entry, size), ...)}`, with a pair for each segment.

    Examples:
        >>> import jax
        >>> params = {"first": np.ones((3, 5)), "second": np.ones((5, 2))}
        >>> apply_fn = lambda p, x: jax.nn.relu(x @ p["first"]) @ p["second"]
        >>> permutation_spec(apply_fn, params, np.ones((1, 3)))
        {'first': (None, 'group 0'), 'second': ('group 0', None)}
    """
    return find_symmetries(trace_network(apply_fn, params, inputs)[0], params).leaves


def trace_network(
    apply_fn: Callable[..., PyTree], params: PyTree, inputs: Sequence[Any]
) -> tuple[Traced, list[Any]]:
    """Returns the network's program and its operands, which end with the leaves that have axes."""
    indices = [i for i, (_, leaf) in enumerate(named_leaves(params)) if np.ndim(leaf)]
    arrays = take(params, indices)
    traced, consts = trace(lambda arrays: apply_fn(put(params, indices, arrays), *inputs), arrays)
    return traced, [*consts, *arrays]


def find_symmetries(traced: Traced, params: PyTree) -> Symmetries:
    """Returns the symmetries of a program from `trace_network`."""
    program, leaves = traced.program, [pair for pair in named_leaves(params) if np.ndim(pair[1])]
    inputs, start = [fresh(var) for var in program.invars], len(program.invars) - len(leaves)
    used = set(jaxpr.variables(itertools.chain(program.outvars, *(e.invars for e in program.eqns))))
    for (name, leaf), var in zip(leaves, program.invars[start:], strict=True):
        if var not in used and is_inexact(leaf):
            raise ValueError(
                f"`apply_fn` does not use {name}, so there is no telling how to permute it. Run "
                "the network in inference mode, and return all its outputs."
            )
    arrays, activations = list(inputs), []

    def visit(eqn: Equation, results: list[Axes]) -> None:
        arrays.extend(results)
        activations.extend(results if jaxpr.has(eqn, Trait.PRODUCT) else [])

    constants = [inputs[i] for i, var in enumerate(program.invars) if i < start or var not in used]
    for axes in (*constants, *follow(program, inputs, visit)):
        fix(axes)
    atoms = (atom for axes in inputs[start:] for axis in axes for atom in axis.atoms())
    if not (groups := list(dict.fromkeys(atom for atom in atoms if not atom.fixed))):
        raise ValueError(
            "No unit of this network can be permuted. Does `apply_fn` close over arrays, such as "
            "running statistics, that belong in `params`? Otherwise write the spec by hand."
        )
    entries = _name(groups, _outer_axes(groups, arrays))
    describe = lambda axes: tuple(_entry(axis, entries) for axis in axes)
    spec = {name: describe(axes) for (name, _), axes in zip(leaves, inputs[start:], strict=True)}
    return Symmetries(spec, list(map(describe, activations)))


def _outer_axes(groups: Axes, arrays: Iterable[Axes]) -> dict[Axis, Axes]:
    """Returns, for each group, the axes at each index of which it may be permuted differently.

    Such an axis lies beside the group in every array, and its entries never meet each other: it is
    not mixed, and no array has it twice.
    """
    blocks = dict.fromkeys(block for axes in arrays for block in _blocks(axes))
    holders = collections.defaultdict(list)
    for block in blocks:
        for atom in block:
            holders[atom].append(block)

    def is_outer(axis: Axis, group: Axis) -> bool:
        apart = not axis.mixed and all(block.count(axis) == 1 for block in holders[axis])
        ours, theirs = set(holders[group]), set(holders[axis])
        # Of two groups that are never seen apart, neither lies within the other.
        return apart and (ours <= theirs if axis.fixed else ours < theirs)

    return {g: [axis for axis in holders[g][0] if is_outer(axis, g)] for g in groups}


def _blocks(axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """Cuts an array where it was concatenated, and returns the atoms of each block."""

    def alternatives(axis: Axis) -> list[tuple[Axis, ...]]:
        if not axis.parts:
            return [(axis,) if axis.size > 1 else ()]
        if axis.concatenated:
            return list(dict.fromkeys(block for part in axis.parts for block in _blocks([part])))
        return _blocks(axis.parts)

    choices = itertools.product(*(alternatives(axis.root()) for axis in axes))
    return [tuple(itertools.chain(*choice)) for choice in choices]


def _name(groups: Axes, outer: dict[Axis, Axes]) -> dict[Axis, AxisSpec]:
    """Returns the entry of each atom that the spec mentions."""
    indices = list(dict.fromkeys(axis for axes in outer.values() for axis in axes if axis.fixed))
    names = {axis: f"group {k}" for k, axis in enumerate(groups)}
    names |= {axis: f"index {k}" for k, axis in enumerate(indices)}
    entries: dict[Axis, AxisSpec] = {axis: {"index": names[axis]} for axis in indices}
    for group in groups:
        within = tuple(names[axis] for axis in outer[group])
        entries[group] = {"group": names[group], "within": within} if within else names[group]
    return entries


def _entry(axis: Axis, entries: dict[Axis, AxisSpec]) -> AxisSpec:
    root = axis.root()
    if not root.parts or entries.keys().isdisjoint(root.atoms()):
        return entries.get(root)
    parts = tuple((_entry(part, entries), part.size) for part in root.pieces(root.concatenated))
    return {"concatenate": parts} if root.concatenated else parts
