"""Matches the uses that a trace found with the layouts that the state has slots for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _lossax.model import BlockIndex, KernelUse, Shape, Trace, block_index
from _lossax.trees import Path
from kbfgs_jax._src.statistics.slots import Option, Slots


class Layer(NamedTuple):
    """A kernel with factors, and the bias that forms one matrix with it. Leaves go by number."""

    kernel: int
    bias: int | None
    option: Option
    sizes: tuple[int, ...]  # Stack, inputs and outputs, without bias or padding.
    indices: list[BlockIndex]  # Of the uses that fit the layout.
    captured: bool  # Whether its factors learn from those calls, or else from its gradient.


def _adds(index: BlockIndex, bias: int) -> bool:
    """Whether each output at a call gets the entry of `bias` with that output's index."""
    if bias not in index.call.biases:
        return False
    added = index.call.biases[bias].reshape(*index.call.loops, *index.outputs.shape[-2:])
    return bool(np.all((added == index.outputs) | (index.outputs < 0)))


def _shared_depth(first: Path, second: Path) -> int:
    return sum(first[:depth] == second[:depth] for depth in range(min(len(first), len(second))))


def _fitting(uses: Sequence[KernelUse], option: Option, shape: Shape) -> list[BlockIndex]:
    return [index for use in uses if (index := block_index(use, option.layout, shape))]


def find(trace: Trace, slots: Slots, by_gradient: bool) -> list[Layer]:
    """Returns the layers in the order of their kernels.

    A layer is captured if one layout fits all its uses. With `by_gradient`, every other leaf that
    has slots is a layer too, whose factors learn from its gradient. So are all the layers of a
    loss with `remat`, since capturing would keep the activations that it drops.
    """
    layers: dict[int, Layer] = {}
    for i, (leaf, options) in enumerate(zip(slots.leaves, slots.options, strict=True)):
        uses = trace.uses[i]
        fits = {option: _fitting(uses, option, leaf.shape) for option in options}
        # The layout that fits the most uses; of equals the finest, or with none the likeliest.
        merit = lambda x, fits=fits, leaf=leaf: len(fits[x]) or (x.layout in leaf.layouts) - 1
        if (option := max(options, key=merit, default=None)) is None:
            continue
        captured = 0 < len(uses) == len(fits[option]) and i not in trace.hidden
        if captured or by_gradient:
            captured &= not (by_gradient and trace.rematerializes)
            sizes = option.layout.sizes(leaf.shape)
            layers[i] = Layer(i, None, option, sizes, fits[option], captured)

    # A derivative of a layer by its input is one more use of the kernel, but adds no bias.
    enough = any if by_gradient else all
    matches = [
        (kernel, bias)
        for kernel, (_, _, option, (stack, inputs, outputs), indices, _) in layers.items()
        for bias in dict.fromkeys(bias for index in indices for bias in index.call.biases)
        if slots.selected[bias]
        and not (bias in layers and layers[bias].indices)
        and inputs < option.block.inputs
        and math.prod(slots.leaves[bias].shape) == stack * outputs
        and enough(_adds(index, bias) for index in indices)
    ]
    # In `x @ U + h @ V + b` the bias could join either kernel; it joins the nearest in the tree.
    distance = lambda match: -_shared_depth(*(slots.leaves[i].path for i in match))
    biases = set()
    for kernel, bias in sorted(matches, key=distance):
        if bias not in biases and (layer := layers[kernel]).bias is None:
            captured = layer.captured and all(_adds(index, bias) for index in layer.indices)
            layers[kernel] = layer._replace(bias=bias, captured=captured)
            biases.add(bias)
    return [layer for layer in layers.values() if layer.kernel not in biases]
