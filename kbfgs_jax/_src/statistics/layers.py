"""Matches the uses that a trace found with the layouts that the state has room for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _lossax.model.calls import Site, Use
from _lossax.model.products import Convolution
from _lossax.model.tracing import Trace
from kbfgs_jax._src.statistics.slots import Layout, Option, Path, Shape


class Placement(NamedTuple):
    """Where one site's groups, inputs and outputs lie in a layer's matrices; -1 for nowhere.

    Each array leads with the site's loops, of length one where the kernel is shared.
    """

    site: Site
    matrices: np.ndarray  # (*loops, groups): index into the stack.
    inputs: np.ndarray  # (*loops, groups, site's inputs): flat index into (stack, inputs).
    outputs: np.ndarray  # (*loops, groups, site's outputs): flat index into (stack, outputs).


class Layer(NamedTuple):
    """A kernel with factors, and the bias that forms one matrix with it. Leaves go by number."""

    kernel: int
    bias: int | None
    option: Option
    sizes: tuple[int, ...]  # Stack, inputs and outputs, without bias or padding.
    placements: list[Placement]


def _level(values: np.ndarray) -> np.ndarray | None:
    """Returns the one value along the last axis, or `None` if there are several."""
    low, high = np.fmin.reduce(values, axis=-1), np.fmax.reduce(values, axis=-1)
    return low if np.array_equal(low, high, equal_nan=True) else None


def place(use: Use, layout: Layout, shape: Shape) -> Placement | None:
    """Places a use, if moving along its inputs changes only the input, and so for outputs."""
    _, inputs, outputs = layout.sizes(shape)
    stack_a, input_a, output_a = layout.locate(use.inputs, shape)
    stack_g, input_g, output_g = layout.locate(use.outputs, shape)
    matrices = _level(stack_a)
    if matrices is None or any(_level(values) is None for values in (output_a, stack_g, input_g)):
        return None
    if any((np.diff(np.sort(values)) == 0).any() for values in (input_a, output_g)):
        return None  # A broadcast repeats an entry within one product.
    indices = matrices, stack_a * inputs + input_a, stack_g * outputs + output_g
    return Placement(use.site, *(np.nan_to_num(x, nan=-1).astype(int) for x in indices))


def fit(uses: Sequence[Use], layout: Layout, shape: Shape) -> list[Placement] | None:
    """Places all of a kernel's uses, or none."""
    placements = [found for use in uses if (found := place(use, layout, shape)) is not None]
    return placements if len(placements) == len(uses) else None


def _moving_axes(indices: np.ndarray, shape: Shape) -> set[int]:
    """Returns the axes of a leaf along which flat indices move, within any of their rows."""
    missing = np.isnan(indices)
    at = np.unravel_index(np.where(missing, 0, indices).astype(int), shape)
    return {axis for axis, x in enumerate(at) if _level(np.where(missing, np.nan, x)) is None}


def natural_layout(uses: Sequence[Use], shape: Shape) -> Layout | None:
    """Returns the finest layout that fits all of a kernel's uses, if there is one."""
    if not uses or len(shape) < 2:
        return None
    inputs, outputs, groups = set(), set(), 1
    for use in uses:
        along_outputs = use.outputs
        if isinstance(use.site.product, Convolution):  # Its groups lie along its output axis.
            groups = use.outputs.shape[-2]
            along_outputs = use.outputs.reshape(*use.outputs.shape[:-2], -1)
        inputs |= _moving_axes(use.inputs, shape)
        outputs |= _moving_axes(along_outputs, shape)
    single = [axis for axis, size in enumerate(shape) if size == 1]
    if single and not outputs:
        outputs.add(single.pop())
    inputs.update(single)
    if not inputs or not outputs or inputs & outputs or shape[min(outputs)] % groups:
        return None
    layouts = (Layout(tuple(sorted(inputs)), tuple(sorted(outputs)), n) for n in (groups, 1))
    return next((layout for layout in layouts if fit(uses, layout, shape)), None)


def _adds(placement: Placement, bias: int) -> bool:
    """Whether each output at a site gets the entry of `bias` with that output's index."""
    if bias not in placement.site.biases:
        return False
    added = placement.site.biases[bias].reshape(
        *placement.site.loops, *placement.outputs.shape[-2:]
    )
    return bool(np.all((added == placement.outputs) | (placement.outputs < 0)))


def _shared_depth(first: Path, second: Path) -> int:
    return sum(first[:depth] == second[:depth] for depth in range(min(len(first), len(second))))


def find(
    trace: Trace,
    paths: Sequence[Path],
    shapes: Sequence[Shape],
    options: Sequence[Sequence[Option]],
    selected: Sequence[bool],
) -> list[Layer]:
    """Returns the layers in the order of their kernels."""
    layers: dict[int, Layer] = {}
    for leaf, uses in enumerate(trace.uses):
        for option in options[leaf] if uses and leaf not in trace.hidden else []:
            if placements := fit(uses, option.layout, shapes[leaf]):
                layers[leaf] = Layer(
                    leaf, None, option, option.layout.sizes(shapes[leaf]), placements
                )
                break
    matches = [
        (kernel, bias)
        for kernel, (_, _, option, (stack, inputs, outputs), placements) in layers.items()
        for bias in placements[0].site.biases
        if selected[bias]
        and bias not in layers
        and inputs < option.block.inputs
        and np.prod(shapes[bias]) == stack * outputs
        and all(_adds(placement, bias) for placement in placements)
    ]
    # In `x @ U + h @ V + b` the bias could join either kernel; it joins the nearest in the tree.
    taken = set()
    for kernel, bias in sorted(matches, key=lambda m: -_shared_depth(paths[m[0]], paths[m[1]])):
        if bias not in taken and layers[kernel].bias is None:
            layers[kernel] = layers[kernel]._replace(bias=bias)
            taken.add(bias)
    return list(layers.values())
