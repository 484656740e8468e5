"""Where a kernel's uses lie in its matrices, and the layout that they imply."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _lossax.model.calls import KernelUse, LayerCall
from _lossax.model.leaf import Layout, Shape
from _lossax.model.products import Convolution


class BlockIndex(NamedTuple):
    """Where one call's groups, inputs and outputs lie in a layer's matrices; -1 for nowhere.

    Each array leads with the call's loops, of length one where the kernel is shared.
    """

    call: LayerCall
    matrices: np.ndarray  # (*loops, groups): index into the stack.
    inputs: np.ndarray  # (*loops, groups, call's inputs): flat index into (stack, inputs).
    outputs: np.ndarray  # (*loops, groups, call's outputs): flat index into (stack, outputs).


def _constant(values: np.ndarray) -> np.ndarray | None:
    """Returns the one value along the last axis, or `None` if there are several."""
    low, high = np.fmin.reduce(values, axis=-1), np.fmax.reduce(values, axis=-1)
    return low if np.array_equal(low, high, equal_nan=True) else None


def block_index(use: KernelUse, layout: Layout, shape: Shape) -> BlockIndex | None:
    """Locates a use in a layout, or returns `None` if its axes are not the layout's."""
    _, inputs, outputs = layout.sizes(shape)
    stack_a, input_a, output_a = layout.locate(use.inputs, shape)
    stack_g, input_g, output_g = layout.locate(use.outputs, shape)
    matrices = _constant(stack_a)
    if matrices is None or any(
        _constant(values) is None for values in (output_a, stack_g, input_g)
    ):
        return None
    if any((np.diff(np.sort(values)) == 0).any() for values in (input_a, output_g)):
        return None  # A broadcast repeats an entry within one product.
    indices = matrices, stack_a * inputs + input_a, stack_g * outputs + output_g
    return BlockIndex(use.call, *(np.nan_to_num(x, nan=-1).astype(int) for x in indices))


def block_indices(
    uses: Sequence[KernelUse], layout: Layout, shape: Shape
) -> list[BlockIndex] | None:
    """Locates all of a kernel's uses, or none."""
    indices = [found for use in uses if (found := block_index(use, layout, shape)) is not None]
    return indices if len(indices) == len(uses) else None


def moving_axes(indices: np.ndarray, shape: Shape) -> set[int]:
    """Returns the axes of a leaf along which flat indices move, within any of their rows."""
    missing = np.isnan(indices)
    at = np.unravel_index(np.where(missing, 0, indices).astype(int), shape)
    return {axis for axis, x in enumerate(at) if _constant(np.where(missing, np.nan, x)) is None}


def natural_layout(uses: Sequence[KernelUse], shape: Shape) -> Layout | None:
    """Returns the finest layout that fits all of a kernel's uses, if there is one."""
    if not uses or len(shape) < 2:
        return None
    inputs, outputs, groups = set(), set(), 1
    for use in uses:
        along_outputs = use.outputs
        if isinstance(use.call.product, Convolution):  # Its groups lie along its output axis.
            groups = use.outputs.shape[-2]
            along_outputs = use.outputs.reshape(*use.outputs.shape[:-2], -1)
        inputs |= moving_axes(use.inputs, shape)
        outputs |= moving_axes(along_outputs, shape)
    single = [axis for axis, size in enumerate(shape) if size == 1]
    if single and not outputs:
        outputs.add(single.pop())
    inputs.update(single)
    if not inputs or not outputs or inputs & outputs or shape[min(outputs)] % groups:
        return None
    layouts = (Layout(tuple(sorted(inputs)), tuple(sorted(outputs)), n) for n in (groups, 1))
    return next((layout for layout in layouts if block_indices(uses, layout, shape)), None)
