"""Each leaf's axes, from its shape, its bias, its neighbours and its framework's convention."""

import dataclasses
from collections.abc import Sequence

from _lossax.model import names
from _lossax.model.leaf import Layout, Leaf, Role, Shape
from _lossax.model.names import Modules, Named, Style
from _lossax.trees import Path, PyTree, paths

_MATRICES = Role.KERNEL, Role.EMBEDDING


def _is_stacked(path: Path, modules: Modules, vectors: set[Path]) -> bool:
    """Whether a leaf lies in a module where even the biases and scales share its first axis."""
    for depth in reversed(range(len(path))):
        module = modules.get(path[:depth], {})
        if len({shape[:1] for shape in module.values()}) != 1:
            return False
        own = [shape for rest, shape in module.items() if path[:depth] + rest in vectors]
        if any(sum(size > 1 for size in shape) < 2 for shape in own):
            return False
        if own and any(len(shape) > 2 for shape in module.values()):
            return True
    return False


def _usual(leaf: Named, stack: int) -> list[Layout]:
    """Returns the layouts that frameworks give a kernel, after its first `stack` axes."""
    axes = tuple(range(stack, len(leaf.shape)))
    flax, torch = Layout(axes[:-1], axes[-1:]), Layout(axes[1:], axes[:1])
    heads = [Layout(axes[:1], axes[1:])] if len(axes) == 3 else []
    if leaf.style != Style.FLAX:
        return [flax, torch, *heads]
    if heads and names.TO_HEADS.fullmatch(leaf.module):
        return heads
    known = names.CONVOLUTION.fullmatch(leaf.module) or names.FROM_HEADS.fullmatch(leaf.module)
    return [flax] if known else [flax, *heads]


def _by_bias(leaf: Named, bias: Shape) -> list[Layout]:
    """Returns the layouts whose stack and output axes together have the bias's shape."""
    shape, sizes = leaf.shape, [size for size in bias if size > 1]
    axes, found = tuple(range(len(shape))), []
    for stack in range(min(len(bias), len(shape) - 1)):
        own = axes[stack:]
        # Outputs come last in Flax and first in PyTorch, or next to there in a transposed kernel.
        transposed = own[1:2] if leaf.style == Style.TORCH else own[-2:-1]
        for outputs in [*(own[-count:] for count in range(1, len(own))), own[:1], transposed]:
            if [shape[a] for a in (*axes[:stack], *outputs) if shape[a] > 1] == sizes:
                found.append(Layout(tuple(a for a in own if a not in outputs), outputs))
    return list(dict.fromkeys(found))


def _stack_depths(leaf: Named, stacked: bool) -> list[int]:
    """Returns how many leading axes may stack the layers of a kernel without a bias."""
    rank, module = len(leaf.shape), leaf.module
    if rank == 2 or leaf.role == Role.EMBEDDING or stacked:
        return [int(stacked and rank > 2)]
    heads = names.TO_HEADS.fullmatch(module) or names.FROM_HEADS.fullmatch(module)
    if heads and leaf.style == Style.FLAX:
        return [0, 1] if rank == 3 and module.endswith("_proj") else [rank - 3]
    if rank == 3 and names.DENSE.fullmatch(module):
        return [1]
    # Four axes are nearly always a 2-D convolution's; three or five may be one fewer, stacked.
    return [0] if rank == 4 or (rank == 3 and names.CONVOLUTION.fullmatch(module)) else [0, 1]


def _outputs_first(layout: Layout) -> bool:
    return layout.output_axes[0] < layout.input_axes[0]


def _is_usual(layout: Layout) -> bool:
    """Whether the outputs come first or last, as they do except in a transposed convolution."""
    return _outputs_first(layout) or layout.output_axes[-1] > layout.input_axes[-1]


def _directions(leaf: Named, settled: Sequence[tuple[Named, Layout]]) -> set[bool]:
    """Returns whether the outputs may come first, going by the kernels that a bias has settled."""
    if leaf.style == Style.FLAX or leaf.role == Role.EMBEDDING:
        return {False}
    alike = [(x, layout) for x, layout in settled if x.style == leaf.style and _is_usual(layout)]
    if kin := {_outputs_first(layout) for other, layout in alike if other.module == leaf.module}:
        return kin
    shown = {_outputs_first(layout) for _, layout in alike}
    if leaf.style == Style.TORCH:
        return shown | {True}
    return shown or ({False} if leaf.style == Style.PLAIN else {False, True})


def _likely(leaf: Named, layouts: list[Layout], directions: set[bool]) -> list[Layout]:
    """Keeps the layouts that follow the leaf's convention, if any does."""
    tests = [lambda x: _outputs_first(x) in directions, _is_usual]
    if leaf.style == Style.FLAX and names.TO_HEADS.fullmatch(leaf.module):
        tests.append(lambda x: len(x.output_axes) == 2 or leaf.module.endswith("_proj"))
    if names.CONVOLUTION.fullmatch(leaf.module):
        tests.append(lambda x: len(x.output_axes) == 1)
    if leaf.role == Role.EMBEDDING:
        tests.append(lambda x: x.output_axes == (len(leaf.shape) - 1,))
    for test in tests:
        layouts = list(filter(test, layouts)) or layouts
    return layouts


def _with_depthwise(layouts: list[Layout], shape: Shape) -> tuple[Layout, ...]:
    """A convolution with one input channel may be depthwise. The finest layout comes first."""
    depthwise = [
        dataclasses.replace(layout, groups=shape[layout.output_axes[0]])
        for layout in layouts
        if len(layout.output_axes) == 1 < len(layout.input_axes)
        and 1 in (shape[layout.input_axes[0]], shape[layout.input_axes[-1]])
    ]
    return tuple(sorted(dict.fromkeys(depthwise + layouts), key=lambda x: -x.sizes(shape)[0]))


def guess(params: PyTree) -> list[Leaf]:
    """Reads every leaf without a loss."""
    named, modules = names.read_names(params)
    shapes = {leaf.pieces: leaf.shape for leaf in named}
    vectors = {leaf.pieces for leaf in named if leaf.role in (Role.BIAS, Role.SCALE)}
    kernels = [leaf for leaf in named if leaf.role in _MATRICES]
    by_bias = {leaf.pieces: _by_bias(leaf, shapes[leaf.bias]) for leaf in kernels if leaf.bias}
    settled = [
        (leaf, found[0]) for leaf in kernels if len(found := by_bias.get(leaf.pieces, [])) == 1
    ]

    def read(path: Path, leaf: Named) -> Leaf:
        stacked = len(leaf.shape) > 1 and _is_stacked(leaf.pieces, modules, vectors)
        if leaf.role not in _MATRICES:
            stacked |= leaf.role == Role.SCALE and sum(size > 1 for size in leaf.shape) > 1
            return Leaf(path, leaf.shape, leaf.role, (0,) * stacked)
        if stacked and len(leaf.shape) == 2 and leaf.style == Style.PLAIN and not leaf.bias:
            return Leaf(path, leaf.shape, Role.OTHER, (0,))  # A vector for each layer.
        possible = by_bias.get(leaf.pieces) or [
            layout for depth in _stack_depths(leaf, stacked) for layout in _usual(leaf, depth)
        ]
        layouts = tuple(_likely(leaf, possible, _directions(leaf, settled)))
        # Under Flax's names a bias is a sibling. Elsewhere it could be anywhere in the tree.
        biased = bool(leaf.bias) or (leaf.role == Role.KERNEL and leaf.style != Style.FLAX)
        stack = layouts[0].stack_axes(len(leaf.shape))
        possible_layouts = _with_depthwise(possible, leaf.shape)
        return Leaf(path, leaf.shape, leaf.role, stack, layouts, possible_layouts, biased)

    leaves = list(map(read, paths(params), named))
    # A bias is stacked as its kernel is: its other axes may be attention heads.
    stacks = {
        x.bias: leaf.stack_axes for x, leaf in zip(named, leaves, strict=True) if leaf.layouts
    }
    return [
        leaf._replace(stack_axes=stacks.get(x.pieces, leaf.stack_axes))
        for x, leaf in zip(named, leaves, strict=True)
    ]
