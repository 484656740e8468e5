"""Following the labels of axes through a program.

An operation that pairs up entries, such as a sum or a contraction, joins their labels. One for
which order matters mixes them, as does any operation without a rule. What is left may be permuted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait
from landscape_jax._src.axes.labels import Axes, Axis, concatenation, fix, fresh, mix, product

# Hears of each equation's results. Inside a `scan`, their axes start with the loop's.
Visit: TypeAlias = Callable[[Equation, list[Axes]], None]


def follow(
    program: Program, inputs: list[Axes], visit: Visit = lambda *_: None, loops: Sequence[Axis] = ()
) -> list[Axes]:
    """Joins and mixes labels as the program demands, and returns those of its results."""

    def rule(eqn: Equation, operands: list[Axes]) -> list[Axes]:
        if (body := jaxpr.call_body(eqn)) is not None:
            return follow(body, operands, visit, loops)
        results = [fresh(var) for var in eqn.outvars]
        if eqn.primitive.name == "scan":
            _scan(eqn, operands, results, lambda body, xs, t: follow(body, xs, visit, [*loops, t]))
        elif not results or not _relate(eqn, operands, results):
            mix(axis for axes in (*operands, *results) for axis in axes)
        visit(eqn, [[*loops, *axes] for axes in results])
        return results

    return jaxpr.run(program, inputs, rule, lift=lambda constant: fix(fresh(constant)))


def _relate(eqn: Equation, operands: list[Axes], results: list[Axes]) -> bool:
    """Relates the results' labels to the operands', and returns whether there is a rule for it."""
    name, params, result = eqn.primitive.name, eqn.params, results[0]
    first = operands[0] if operands else []
    if name == "split":
        _concatenate(results, first, params["axis"])
    elif len(results) > 1 or any(axis.size == 0 for axis in (*first, *result)):
        return False
    elif jaxpr.has(eqn, Trait.REDUCTION):
        _pair(result, _except(first, params["axes"]))
    elif name in ("argmax", "argmin"):
        mix(first[i] for i in params["axes"])
        _pair(result, _except(first, params["axes"]))
    elif name == "transpose":
        _pair(result, [first[i] for i in params["permutation"]])
    elif name == "broadcast_in_dim":
        _pair([result[i] for i in params["broadcast_dimensions"]], first)
    elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        _reshape(first, result)
    elif name == "concatenate":
        _concatenate(operands, result, params["dimension"])
    elif name == "slice" and set(params["strides"] or [1]) == {1}:
        for whole, part, start in zip(first, result, params["start_indices"], strict=True):
            whole.join(concatenation([Axis(start), part, Axis(whole.size - start - part.size)]))
    elif name == "dot_general":
        _contract(first, operands[1], result, params["dimension_numbers"])
    elif name == "conv_general_dilated" and params["batch_group_count"] == 1:
        _convolve(first, operands[1], result, params)
    elif name == "gather":
        _gather(first, operands[1], result, params["dimension_numbers"])
    elif (ordered := _ordered_axes(eqn, first, result)) is not None:
        for operand in filter(None, operands):
            mix(axes[i] for axes in (operand, result) for i in ordered)
            _pair(_except(result, ordered), _except(operand, ordered))
    else:
        return False
    return True


def _ordered_axes(eqn: Equation, operand: Axes, result: Axes) -> Sequence[int] | None:
    """For an operation that keeps its operands' axes, returns those along which order matters."""
    name, params = eqn.primitive.name, eqn.params
    if jaxpr.has(eqn, Trait.ELEMENTWISE):
        return []
    if jaxpr.has(eqn, Trait.POOL):
        keys = "window_dimensions", "window_strides", "base_dilation", "padding"
        windows = zip(*(params[key] for key in keys), strict=True)
        return [i for i, window in enumerate(windows) if window != (1, 1, 1, (0, 0))]
    if name == "pad":
        return [i for i, padding in enumerate(params["padding_config"]) if any(padding)]
    if name in ("slice", "dynamic_slice"):
        return [i for i, axis in enumerate(operand) if axis.size != result[i].size]
    return params["dimensions"] if name == "rev" else [params["axis"]] if name == "cumsum" else None


def _pair(ours: Axes, theirs: Axes) -> None:
    for axis, other in zip(ours, theirs, strict=True):
        if axis.size == other.size:  # Otherwise one is broadcast.
            axis.join(other)


def _concatenate(parts: list[Axes], whole: Axes, axis: int) -> None:
    whole[axis].join(concatenation(part[axis] for part in parts))
    for part in parts:
        _pair(_except(whole, [axis]), _except(part, [axis]))


def _contract(left: Axes, right: Axes, result: Axes, numbers: Any) -> None:
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    left_paired, right_paired = (*left_summed, *left_batch), (*right_summed, *right_batch)
    _pair([left[i] for i in left_paired], [right[i] for i in right_paired])
    batch = [left[i] for i in left_batch]
    _pair(result, batch + _except(left, left_paired) + _except(right, right_paired))


def _convolve(image: Axes, kernel: Axes, result: Axes, params: dict[str, Any]) -> None:
    """The channels are (groups, inputs) in the image, and (groups, outputs) in the kernel."""
    (batch, channels, *positions), (outputs, inputs, *taps), out = params["dimension_numbers"]
    groups = Axis(params["feature_group_count"])
    image[channels].join(product([groups, kernel[inputs]]))
    kernel[outputs].join(product([groups, Axis(kernel[outputs].size // groups.size)]))
    mix([*(image[i] for i in positions), *(kernel[i] for i in taps), *(result[i] for i in out[2:])])
    _pair([result[i] for i in out[:2]], [image[batch], kernel[outputs]])


def _gather(table: Axes, indices: Axes, result: Axes, numbers: Any) -> None:
    """The result has the axes of the indices, and those of the table that it copies whole."""
    _pair(_except(result, numbers.offset_dims), indices[:-1])
    batch, collapsed = numbers.operand_batching_dims, numbers.collapsed_slice_dims
    _pair([table[i] for i in batch], [indices[i] for i in numbers.start_indices_batching_dims])
    mix([indices[-1], *(table[i] for i in (*numbers.start_index_map, *collapsed))])
    for axis, i in zip(_except(table, (*batch, *collapsed)), numbers.offset_dims, strict=True):
        if axis.size == result[i].size:
            axis.join(result[i])
        else:
            mix([axis, result[i]])


def _reshape(operand: Axes, result: Axes) -> None:
    """Pairs up the shortest runs of axes that hold the same entries."""
    old, new = ([axis for axis in axes if axis.size != 1] for axes in (operand, result))
    size = lambda axes: math.prod(axis.size for axis in axes)
    while old:
        ours, theirs = [old.pop(0)], [new.pop(0)]
        while size(ours) != size(theirs):
            run, rest = (ours, old) if size(ours) < size(theirs) else (theirs, new)
            run.append(rest.pop(0))
        product(ours).join(product(theirs))


def _scan(
    eqn: Equation,
    operands: list[Axes],
    results: list[Axes],
    step: Callable[[Program, list[Axes], Axis], list[Axes]],
) -> None:
    """A carry keeps its labels. The steps stay in order, but no step sees another's slices."""
    body, num_consts, num_carry = jaxpr.scan_body(eqn)
    (loop,), start = fix([Axis(eqn.params["length"])]), num_consts + num_carry
    for stacked in operands[start:]:
        stacked[0].join(loop)
    outputs = step(body, operands[:start] + [stacked[1:] for stacked in operands[start:]], loop)
    for i, (result, output) in enumerate(zip(results, outputs, strict=True)):
        _pair(result, output if i < num_carry else [loop, *output])
    for carry, result in zip(operands[num_consts:start], results, strict=False):
        _pair(carry, result)


def _except(axes: Axes, indices: Sequence[int]) -> Axes:
    return [axis for i, axis in enumerate(axes) if i not in indices]
