"""Reading from a network's jaxpr which axes of its parameters may be permuted together.

Every axis of every intermediate gets a label. An operation that pairs up entries, such as a sum or
a contraction, joins their labels. One for which order matters pins them, as do inputs, constants,
outputs, and any operation that is not known here. So what is left is safe to permute.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Trait, has, variables
from _lossax.jaxpr.traced import trace
from _lossax.trees import PyTree, named_leaves
from landscape_jax._src.leaves import is_real, put, take

# For one axis: its group, None if it stays, or (group, size) for each factor of a flattened axis.
AxisSpec: TypeAlias = str | tuple[tuple[str | None, int], ...] | None
Spec: TypeAlias = dict[str, tuple[AxisSpec, ...]]


class _Axis:
    """A label in a union-find forest. One with `factors` is their row-major product."""

    def __init__(self, size: int, factors: Sequence["_Axis"] = ()):
        self.size, self.factors, self.pinned = size, factors, size == 1
        self._parent = self

    def root(self) -> "_Axis":
        while self._parent is not self._parent._parent:
            self._parent = self._parent._parent
        return self._parent

    def atoms(self) -> list["_Axis"]:
        root = self.root()
        return [atom for factor in root.factors for atom in factor.atoms()] or [root]

    def pin(self) -> None:
        for atom in self.atoms():
            atom.pinned = True

    def join(self, other: "_Axis") -> None:
        ours, theirs = self.atoms(), other.atoms()
        if len(ours) > len(theirs):
            return other.join(self)
        if len(ours) == 1 and ours[0] not in theirs:
            if ours[0].pinned:
                other.pin()
            ours[0]._parent = other.root()
        elif [atom.size for atom in ours] != [atom.size for atom in theirs]:
            _pin([self, other])
        elif len(ours) > 1:
            for mine, its in zip(ours, theirs, strict=True):
                mine.join(its)


Axes: TypeAlias = list[_Axis]


def permutation_spec(apply_fn: Callable[..., PyTree], params: PyTree, *inputs: Any) -> Spec:
    """Finds which axes of `params` can be permuted together without changing the outputs.

    It follows dense, convolution, embedding, normalization and attention layers, pooling,
    flattening and residual sums. Units that pass through anything else, such as a `scan`, stay
    where they are.

    Args:
        apply_fn: `apply_fn(params, *inputs)` runs the network in inference mode.
        params: The network, with its running statistics.
        *inputs: Example inputs; only their shapes matter.

    Returns:
        For each leaf's name, a group name or `None` for each axis. A flattened axis has a
        `(group, size)` pair for each of its factors.

    Examples:
        >>> import jax
        >>> params = {"first": np.ones((3, 5)), "second": np.ones((5, 2))}
        >>> apply_fn = lambda p, x: jax.nn.relu(x @ p["first"]) @ p["second"]
        >>> permutation_spec(apply_fn, params, np.ones((1, 3)))
        {'first': (None, 'group 0'), 'second': ('group 0', None)}
    """
    leaves = named_leaves(params)
    indices = [i for i, (_, leaf) in enumerate(leaves) if np.ndim(leaf)]
    run = lambda arrays: apply_fn(put(params, indices, arrays), *inputs)
    traced, consts = trace(run, take(params, indices))
    program = traced.program
    labels = {var: _fresh(var, pinned=i < len(consts)) for i, var in enumerate(program.invars)}
    read = lambda atom: _fresh(atom, pinned=True) if jaxpr.is_literal(atom) else labels[atom]
    for eqn in program.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if (axes := _follow(eqn, operands)) is not None:
            labels[eqn.outvars[0]] = axes
        else:
            _pin(axis for operand in operands for axis in operand)
            labels |= {var: _fresh(var, pinned=True) for var in eqn.outvars}
    _pin(axis for atom in program.outvars for axis in read(atom))

    used = {*variables(program.outvars), *(v for e in program.eqns for v in variables(e.invars))}
    groups: dict[_Axis, str] = {}
    spec = {}
    for i, var in zip(indices, program.invars[len(consts) :], strict=True):
        name, leaf = leaves[i]
        if var not in used and is_real(leaf):
            raise ValueError(
                f"`apply_fn` does not use {name}, so there is no telling how to permute it. Run "
                "the network in inference mode, and return all its outputs."
            )
        spec[name] = tuple(_entry(axis, groups) if var in used else None for axis in labels[var])
    if not groups:
        raise ValueError(
            "No unit of this network can be permuted. Does `apply_fn` close over arrays, such as "
            "running statistics, that belong in `params`? Otherwise write the spec by hand."
        )
    return spec


def _entry(axis: _Axis, groups: dict[_Axis, str]) -> AxisSpec:
    name = lambda atom: None if atom.pinned else groups.setdefault(atom, f"group {len(groups)}")
    factors = tuple((name(atom), atom.size) for atom in axis.atoms())
    return factors if len(factors) > 1 and any(group for group, _ in factors) else factors[0][0]


def _follow(eqn: Equation, operands: list[Axes]) -> Axes | None:
    """Joins and pins the operands' labels and returns the result's, or `None` if unknown."""
    name, params = eqn.primitive.name, eqn.params
    if not operands or len(eqn.outvars) != 1:
        return None
    first, result = operands[0], _fresh(eqn.outvars[0])
    if has(eqn, Trait.ELEMENTWISE):
        return _aligned(result, operands, [])
    if has(eqn, Trait.REDUCTION) or name == "squeeze":
        return _except(first, params["dimensions" if name == "squeeze" else "axes"])
    if name == "transpose":
        return [first[i] for i in params["permutation"]]
    if name == "broadcast_in_dim":
        _aligned([result[i] for i in params["broadcast_dimensions"]], [first], [])
        return result
    if name == "reshape" and params["dimensions"] is None:
        return _reshaped(first, result)
    if name == "dot_general":
        return _contracted(first, operands[1], params["dimension_numbers"])
    if name == "conv_general_dilated":
        return _convolved(first, operands[1], result, params)
    if name == "gather" and not params["dimension_numbers"].operand_batching_dims:
        return _gathered(first, operands[1], result, params["dimension_numbers"])
    ordered = _ordered_axes(eqn, first, result)
    return None if ordered is None else _aligned(result, operands, ordered)


def _ordered_axes(eqn: Equation, operand: Axes, result: Axes) -> list[int] | None:
    """Returns the axes along which a pool, pad, slice or the like depends on the order."""
    name, params = eqn.primitive.name, eqn.params
    if has(eqn, Trait.POOL):
        keys = "window_dimensions", "window_strides", "base_dilation", "padding"
        windows = zip(*(params[key] for key in keys), strict=True)
        return [i for i, window in enumerate(windows) if window != (1, 1, 1, (0, 0))]
    if name == "pad":
        return [i for i, padding in enumerate(params["padding_config"]) if any(padding)]
    if name == "slice":
        return [i for i, axis in enumerate(operand) if axis.size != result[i].size]
    return [params["dimension"]] if name == "concatenate" else None


def _aligned(result: Axes, operands: list[Axes], ordered: Sequence[int]) -> Axes:
    for operand in operands:
        for i, axis in enumerate(operand):
            if i in ordered:
                _pin([axis, result[i]])
            elif axis.size == result[i].size:  # Otherwise it is broadcast.
                result[i].join(axis)
    return result


def _contracted(left: Axes, right: Axes, numbers: Any) -> Axes:
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    left_paired, right_paired = (*left_summed, *left_batch), (*right_summed, *right_batch)
    for i, j in zip(left_paired, right_paired, strict=True):
        left[i].join(right[j])
    return [left[i] for i in left_batch] + _except(left, left_paired) + _except(right, right_paired)


def _convolved(image: Axes, kernel: Axes, result: Axes, params: dict[str, Any]) -> Axes | None:
    (batch, channels, *positions), (outputs, inputs, *taps), out = params["dimension_numbers"]
    groups = params["feature_group_count"]
    depthwise = groups == image[channels].size == kernel[outputs].size
    if params["batch_group_count"] > 1 or (groups > 1 and not depthwise):
        return None
    image[channels].join(kernel[outputs if groups > 1 else inputs])
    _pin(
        [*(image[i] for i in positions), *(kernel[i] for i in taps), *(result[i] for i in out[2:])]
    )
    result[out[0]], result[out[1]] = image[batch], kernel[outputs]
    return result


def _gathered(table: Axes, indices: Axes, result: Axes, numbers: Any) -> Axes:
    """An embedding keeps the order of the axes that it copies whole."""
    _pin([*indices, *_except(result, numbers.offset_dims)])
    _pin(table[i] for i in (*numbers.start_index_map, *numbers.collapsed_slice_dims))
    sliced = _except(table, numbers.collapsed_slice_dims)
    for axis, i in zip(sliced, numbers.offset_dims, strict=True):
        _aligned([result[i]], [[axis]], [] if axis.size == result[i].size else [0])
    return result


def _reshaped(operand: Axes, result: Axes) -> Axes | None:
    """Pairs up the runs of axes that hold the same entries, and joins their products."""
    old, new = ([axis for axis in axes if axis.size != 1] for axes in (operand, result))
    if any(axis.size == 0 for axis in old):
        return None
    size = lambda axes: math.prod(axis.size for axis in axes)
    while old:
        ours, theirs = [old.pop(0)], [new.pop(0)]
        while size(ours) != size(theirs):
            run, rest = (ours, old) if size(ours) < size(theirs) else (theirs, new)
            run.append(rest.pop(0))
        _Axis(size(ours), ours).join(_Axis(size(theirs), theirs))
    return result


def _fresh(atom: Any, pinned: bool = False) -> Axes:
    axes = [_Axis(size) for size in getattr(atom.aval, "shape", ())]
    _pin(axes if pinned else [])
    return axes


def _pin(axes: Iterable[_Axis]) -> None:
    for axis in axes:
        axis.pin()


def _except(axes: Axes, indices: Sequence[int]) -> Axes:
    return [axis for i, axis in enumerate(axes) if i not in indices]
