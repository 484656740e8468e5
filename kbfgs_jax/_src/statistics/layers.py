"""Matches the uses that a trace found with the layouts that the state has room for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _lossax.model import BlockIndex, Shape, Trace, block_indices
from _lossax.trees import Path
from kbfgs_jax._src.statistics.slots import Option


class Layer(NamedTuple):
    """A kernel with factors, and the bias that forms one matrix with it. Leaves go by number."""

    kernel: int
    bias: int | None
    option: Option
    sizes: tuple[int, ...]  # Stack, inputs and outputs, without bias or padding.
    indices: list[BlockIndex]


def _adds(index: BlockIndex, bias: int) -> bool:
    """Whether each output at a call gets the entry of `bias` with that output's index."""
    if bias not in index.call.biases:
        return False
    added = index.call.biases[bias].reshape(*index.call.loops, *index.outputs.shape[-2:])
    return bool(np.all((added == index.outputs) | (index.outputs < 0)))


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
            if indices := block_indices(uses, option.layout, shapes[leaf]):
                layers[leaf] = Layer(leaf, None, option, option.layout.sizes(shapes[leaf]), indices)
                break
    matches = [
        (kernel, bias)
        for kernel, (_, _, option, (stack, inputs, outputs), indices) in layers.items()
        for bias in indices[0].call.biases
        if selected[bias]
        and bias not in layers
        and inputs < option.block.inputs
        and np.prod(shapes[bias]) == stack * outputs
        and all(_adds(index, bias) for index in indices)
    ]
    # In `x @ U + h @ V + b` the bias could join either kernel; it joins the nearest in the tree.
    taken = set()
    for kernel, bias in sorted(matches, key=lambda m: -_shared_depth(paths[m[0]], paths[m[1]])):
        if bias not in taken and layers[kernel].bias is None:
            layers[kernel] = layers[kernel]._replace(bias=bias)
            taken.add(bias)
    return list(layers.values())
