"""A product with a kernel, and how to recognize one in an equation."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation
from _lossax.model import products, views
from _lossax.model.views import View
from _lossax.trees import is_floating

_CONVOLUTION_OPTIONS = (
    "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers",
    "feature_group_count",
)  # fmt: skip


@dataclasses.dataclass(eq=False)
class LayerCall:
    """One product with a kernel. Its result has the axes (groups, outputs), and rows."""

    number: int  # Sites count up in the order of evaluation.
    product: products.Product
    data_operand: int
    kept_axes: tuple[int, ...]  # The result's axes for groups and outputs; the others hold rows.
    result: Any  # Its type: shape, dtype and sharding.
    loops: tuple[int, ...]  # Lengths of the enclosing scans, outermost first.
    # For each leaf added to the result, its flat index at each of (*loops, groups, outputs).
    biases: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return (*self.loops, *(self.result.shape[axis] for axis in self.kept_axes))

    @property
    def row_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.result.ndim) if axis not in self.kept_axes)

    @property
    def rows(self) -> int:
        return math.prod(self.result.shape[axis] for axis in self.row_axes)

    @property
    def positions(self) -> int:
        """The rows for each example, taking the first row axis to count the examples."""
        return math.prod(self.result.shape[axis] for axis in self.row_axes[1:])


class KernelUse(NamedTuple):
    """The flat indices of a leaf's entries in the kernel at one call; NaN for other entries."""

    call: LayerCall
    inputs: np.ndarray  # (*loops, groups, inputs), along one output. Shared loops have length 1.
    outputs: np.ndarray  # (*loops, groups, outputs), along one input.


# What a variable is a view of: leaves by their number, and the results of calls.
Origins: TypeAlias = list[tuple[int | LayerCall, View]]


def is_kernel(found: Origins) -> bool:
    """Whether an array holds just parameters, neither broadcast nor joined to data."""
    if not found or not all(isinstance(origin, int) for origin, _ in found):
        return False
    size = math.prod(map(len, found[0][1].axes))
    return sum(views.count_distinct(view) for _, view in found) >= size


class _Form(NamedTuple):
    """How a product reads its kernel: axes of the kernel, and the result's `kept_axes`."""

    product: products.Product
    group_axes: Sequence[int]
    input_axes: Sequence[int]
    output_axes: Sequence[int]
    kept_axes: Sequence[int]
    split: int = 1  # The output axes hold this many groups, one after another.


def _other_axes(atom: Any, *taken: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        axis for axis in range(jaxpr.aval(atom).ndim) if axis not in itertools.chain(*taken)
    )


def _dense_form(eqn: Equation, kernel: int) -> _Form:
    summed, grouped = eqn.params["dimension_numbers"]
    free = [_other_axes(eqn.invars[side], summed[side], grouped[side]) for side in (0, 1)]
    # The result has the group axes, then the left operand's free axes, then the right one's.
    start = len(grouped[0]) + (len(free[0]) if kernel else 0)
    kept = (*range(len(grouped[0])), *range(start, start + len(free[kernel])))
    data = 1 - kernel
    product = products.Dense(tuple(grouped[data]), free[data], tuple(summed[data]))
    return _Form(product, grouped[kernel], summed[kernel], free[kernel], kept)


def _convolution_form(eqn: Equation, kernel: int) -> _Form | None:
    if kernel != 1 or eqn.params["batch_group_count"] != 1:
        return None
    numbers = eqn.params["dimension_numbers"]
    output, channel, *spatial = numbers.rhs_spec
    window = tuple(jaxpr.aval(eqn.invars[1]).shape[axis] for axis in spatial)
    product = products.Convolution(window, {key: eqn.params[key] for key in _CONVOLUTION_OPTIONS})
    groups = eqn.params["feature_group_count"]
    return _Form(product, (), (*spatial, channel), (output,), (numbers.out_spec[1],), groups)


def _lookup_form(eqn: Equation, kernel: int) -> _Form | None:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape = jaxpr.aval(eqn.invars[0]).shape
    inputs = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
    if numbers.operand_batching_dims or not inputs or any(sizes[axis] > 1 for axis in inputs):
        return None
    table_shape = tuple(size if axis in inputs else 1 for axis, size in enumerate(shape))
    options = {"dimension_numbers": numbers, "mode": eqn.params["mode"]}
    outputs = _other_axes(eqn.invars[0], inputs)
    return _Form(products.Lookup(table_shape, options), (), inputs, outputs, numbers.offset_dims)


_FORMS: dict[str, Callable[[Equation, int], _Form | None]] = {
    "dot_general": _dense_form,
    "conv_general_dilated": _convolution_form,
    "gather": _lookup_form,
}


def find_call(
    eqn: Equation, kernels: Sequence[list[Any]], loops: tuple[int, ...], number: int
) -> tuple[LayerCall, list[tuple[int, KernelUse]]] | None:
    """Returns the call and its uses, if the equation is a product of a kernel and data."""
    operands = [operand for operand, found in enumerate(kernels) if found]
    if eqn.primitive.name == "dot_general" and len(operands) == 2:
        # A learned state, token or query is part of the data. In doubt, the kernel is on the right.
        merit = lambda side: (
            is_kernel(kernels[side]),
            jaxpr.aval(eqn.invars[side]).ndim > 1,
            side,
        )
        operands = [max(operands, key=merit)]
    if eqn.primitive.name not in _FORMS or len(operands) != 1:
        return None
    (kernel,), result = operands, jaxpr.aval(eqn.outvars[0])
    form = _FORMS[eqn.primitive.name](eqn, kernel)
    if form is None or not is_floating(result) or 0 in (*loops, *result.shape):
        return None
    call = LayerCall(number, form.product, 1 - kernel, tuple(form.kept_axes), result, loops)
    uses = [(leaf, _use(call, form, view)) for leaf, view in kernels[kernel]]
    found = [(leaf, use) for leaf, use in uses if use is not None]
    return (call, found) if len(found) == len(uses) else None


def _use(call: LayerCall, form: _Form, view: View) -> KernelUse | None:
    groups, inputs, outputs = map(view.select, (form.group_axes, form.input_axes, form.output_axes))
    shape = len(groups) * form.split, len(outputs) // form.split
    if (split := views.reshape(view._replace(axes=(groups, outputs)), shape)) is None:
        return None
    groups, outputs = split.axes
    along = lambda offsets: split.origin + views.outer_sum([*view.loops, groups, offsets])
    return KernelUse(
        call, along(inputs) + views.first(outputs), along(outputs) + views.first(inputs)
    )
