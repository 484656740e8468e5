"""How a leaf's axes form matrices, and what can be told of that from shapes and names alone.

`init` sees no loss function, yet it must give the state its shape. So each leaf gets room for
every layout that its shape, name and bias allow, which is nearly always one.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.trees import PyTree, path_parts, tree_for

Path: TypeAlias = tuple[str, ...]
Shape: TypeAlias = tuple[int, ...]
Modules: TypeAlias = dict[Path, dict[Path, Shape]]  # The leaves below each node of the tree.
Layouts: TypeAlias = PyTree | Callable[[PyTree], PyTree]

_NOT_KERNELS = re.compile(r"bias|scale|b_?\d*")
_EMBEDDINGS = re.compile(r"(?<![a-z])(emb|wte|wpe)", re.IGNORECASE)
_KERNEL_PREFIX = re.compile(r"^(kernel|weights?|w)(?=$|_|\d)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which axes of a kernel meet the layer's input, and which make its output.

    Every other axis stacks independent layers, each with factors of its own.

    Attributes:
        input_axes: The axes that the layer sums over, a convolution's window included.
        output_axes: The axes that become the layer's features.
        groups: The number of groups in a convolution. They split the first output axis.

    Examples:
        >>> Layout(input_axes=(1,), output_axes=(2,)).sizes((12, 64, 256))  # Scanned layers.
        (12, 64, 256)
        >>> Layout((0, 1, 2), (3,), groups=4).sizes((3, 3, 8, 32))
        (4, 72, 8)
    """

    input_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    groups: int = 1

    def _split(self, shape: Shape) -> tuple[Shape, list[list[int]]]:
        """Returns the shape with an axis for the groups, and its stack, input and output axes."""
        inputs, outputs = ([a % len(shape) for a in x] for x in (self.input_axes, self.output_axes))
        at = outputs[0]
        split = (*shape[:at], self.groups, shape[at] // self.groups, *shape[at + 1 :])
        inputs, outputs = ([axis + (axis >= at) for axis in axes] for axes in (inputs, outputs))
        stack = [axis for axis in range(len(split)) if axis not in inputs + outputs]
        return split, [stack, inputs, outputs]

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        """Returns the number of matrices in a leaf, and of their inputs and outputs."""
        split, roles = self._split(shape)
        return tuple(math.prod(split[axis] for axis in axes) for axes in roles)

    def to_matrices(self, leaf: jax.Array) -> jax.Array:
        """Rearranges a leaf as (stack, inputs, outputs)."""
        split, (stack, inputs, outputs) = self._split(leaf.shape)
        return (
            leaf.reshape(split).transpose(stack + inputs + outputs).reshape(self.sizes(leaf.shape))
        )

    def from_matrices(self, matrices: jax.Array, shape: Shape) -> jax.Array:
        """Undoes `to_matrices`."""
        split, (stack, inputs, outputs) = self._split(shape)
        order = stack + inputs + outputs
        moved = matrices.reshape([split[axis] for axis in order])
        return jnp.transpose(moved, tuple(np.argsort(order))).reshape(shape)

    def locate(self, indices: np.ndarray, shape: Shape) -> list[np.ndarray]:
        """Returns the matrix, input and output of each flat index; NaN stays NaN."""
        split, roles = self._split(shape)
        missing = np.isnan(indices)
        at = np.unravel_index(np.where(missing, 0, indices).astype(int), split)
        flat = (
            np.ravel_multi_index([at[a] for a in axes], [split[a] for a in axes]) if axes else 0
            for axes in roles
        )
        return [np.where(missing, np.nan, position) for position in flat]


class BlockShape(NamedTuple):
    """The padded shape of a layer's matrix. Layers that share one are processed as a stack."""

    inputs: int  # With room for the bias, which is the row after the kernel's.
    outputs: int
    lookup: bool  # An embedding by its name, so that its input factor can be diagonal.

    def __str__(self) -> str:
        return f"{self.inputs}x{self.outputs}" + "_lookup" * self.lookup


class Option(NamedTuple):
    """A layout that a leaf may turn out to have, and the room kept for it."""

    layout: Layout
    block: BlockShape
    slots: range  # Its place in the stack of that block shape.


def looks_like_kernel(path: Path, shape: Shape) -> bool:
    """Whether a leaf's shape and name suggest that it multiplies a layer's input."""
    other = path and (_NOT_KERNELS.fullmatch(path[-1]) or _EMBEDDINGS.search("/".join(path[-2:])))
    return len(shape) > 1 and not other


def _padded(size: int) -> int:
    """Rounds up by a few percent, so that a factor divides among devices and into tiles."""
    multiple = max(4, 1 << max(size.bit_length() - 6, 0)) if size > 16 else 1
    return -(-size // multiple) * multiple


def _modules(shapes: dict[Path, Shape]) -> Modules:
    modules: Modules = {}
    for path, shape in shapes.items():
        for depth in range(len(path)):
            modules.setdefault(path[:depth], {})[path[depth:]] = shape
    return modules


def _sibling_bias(path: Path, shape: Shape, modules: Modules) -> Shape | None:
    """Finds the bias beside a kernel: `bias` for `kernel`, `b1` for `w1`, or in a pair."""
    name, siblings = path[-1] if path else "", modules.get(path[:-1], {})
    for prefix in ("bias", "biases", "b"):
        if (bias := _KERNEL_PREFIX.sub(prefix, name)) != name and (bias,) in siblings:
            return siblings[bias,]
    if name == "0" and len(siblings) == 2 and len(siblings.get(("1",), shape)) < len(shape):
        return siblings["1",]
    return None


def _stacked_by_neighbours(path: Path, shape: Shape, modules: Modules) -> bool:
    """Whether a leaf lies in a module where even the biases and scales share its first axis."""
    for depth in reversed(range(len(path))):
        module = modules[path[:depth]]
        if any(len(other) < 2 or other[0] != shape[0] for other in module.values()):
            return False
        if any(_NOT_KERNELS.fullmatch(other[-1]) for other in module):
            return True
    return False


def _conventions(path: Path, shape: Shape, stack: int) -> list[Layout]:
    """Returns the usual layouts of a bias-free kernel, after its first `stack` axes."""
    axes = tuple(range(stack, len(shape)))
    name, module = path[-1] if path else "", "/".join(path[-2:-1]).lower()
    flax, torch = Layout(axes[:-1], axes[-1:]), Layout(axes[1:], axes[:1])
    heads = Layout(axes[:1], axes[1:])
    if name not in ("kernel", "embedding"):
        return [flax, torch, *([heads] if len(axes) == 3 else [])]
    if len(axes) == 3 and re.fullmatch(r"(query|key|value|q|k|v|qkv)(_proj)?", module):
        return [heads]
    if len(axes) == 3 and not re.search("conv|out", module):
        return [flax, heads]
    return [flax]


def _bias_layouts(shape: Shape, bias: Shape) -> list[Layout]:
    """Returns the layouts whose stack and output axes together have the bias's shape."""
    axes, sizes = tuple(range(len(shape))), [size for size in bias if size > 1]
    found = []
    for stack in range(min(len(bias), len(shape) - 1)):
        own = axes[stack:]
        # Outputs come last in Flax, first in Equinox, and last but one in a transposed kernel.
        spans = [own[-count:] for count in range(1, len(own))] + [own[:1], own[-2:-1]]
        for outputs in spans:
            if [shape[a] for a in (*axes[:stack], *outputs) if shape[a] > 1] == sizes:
                found.append(Layout(tuple(a for a in own if a not in outputs), outputs))
    return found


def _guess(path: Path, shape: Shape, bias: Shape | None, modules: Modules) -> list[Layout]:
    """Returns the layouts that a leaf may have, the finest first."""
    if len(shape) < 2 or 0 in shape or (path and _NOT_KERNELS.fullmatch(path[-1])):
        return []
    layouts = [] if bias is None else _bias_layouts(shape, bias)
    if not layouts:
        stacked = len(shape) > 2 and _stacked_by_neighbours(path, shape, modules)
        layouts = _conventions(path, shape, stack=int(stacked))
        known = re.search("conv|query|key|value|out$", "/".join(path[-2:-1]).lower())
        if len(shape) == 3 and not stacked and not known:
            layouts += _conventions(path, shape, stack=1)
    # A convolution with one input channel may be depthwise.
    depthwise = [
        dataclasses.replace(layout, groups=shape[layout.output_axes[0]])
        for layout in layouts
        if len(layout.output_axes) == 1 < len(layout.input_axes)
        and 1 in (shape[layout.input_axes[0]], shape[layout.input_axes[-1]])
    ]
    return sorted(dict.fromkeys(depthwise + layouts), key=lambda layout: -layout.sizes(shape)[0])


def _room(path: Path, shape: Shape, bias: Shape | None, layout: Layout) -> tuple[BlockShape, int]:
    """Returns the shape and the number of the blocks that a leaf needs in some layout."""
    stack, inputs, outputs = layout.sizes(shape)
    name = path[-1] if path else ""
    table = bias is None and name != "kernel" and layout.input_axes == (0,)
    lookup = name == "embedding" or (table and bool(_EMBEDDINGS.search("/".join(path[-2:]))))
    # Under Flax's names a bias is a sibling. Elsewhere it could be anywhere in the tree.
    biased = bias is not None or not (lookup or name == "kernel")
    return BlockShape(_padded(inputs + biased), _padded(outputs), lookup), stack


def _check(layout: object, path: Path, shape: Shape) -> Layout:
    if isinstance(layout, Layout) and layout.input_axes and layout.output_axes:
        axes = [*layout.input_axes, *layout.output_axes]
        if (
            all(-len(shape) <= axis < len(shape) for axis in axes)
            and len({axis % len(shape) for axis in axes}) == len(axes)
            and layout.groups > 0
            and shape[layout.output_axes[0]] % layout.groups == 0
        ):
            return layout
    raise ValueError(
        f"`layouts` gives {layout!r} for the leaf {'/'.join(path)} of shape {shape}. Pass None or "
        "a `Layout` with distinct input and output axes, whose groups divide the first output axis."
    )


def _given(layouts: Layouts, params: PyTree, paths: Sequence[Path]) -> dict[Path, object]:
    layouts = tree_for(layouts, params)
    given = {path_parts(path): layout for path, layout in jax.tree.leaves_with_path(layouts)}
    if unknown := given.keys() - set(paths):
        raise ValueError(
            f"`layouts` has an entry at {'/'.join(min(unknown)) or 'its root'}, where there is no "
            "parameter. Pass a tree shaped like the parameters, such as `find_layouts` returns."
        )
    return given


def reserve(
    params: PyTree, selected: Sequence[bool], layouts: Layouts
) -> tuple[list[list[Option]], dict[BlockShape, int]]:
    """Returns each leaf's options, and the size of the stack for each block shape."""
    shapes = {path_parts(path): np.shape(x) for path, x in jax.tree.leaves_with_path(params)}
    given, modules = _given(layouts, params, list(shapes)), _modules(shapes)
    options: list[list[Option]] = []
    counts: dict[BlockShape, int] = {}
    for (path, shape), wanted in zip(shapes.items(), selected, strict=True):
        bias = _sibling_bias(path, shape, modules)
        candidates = (
            [_check(given[path], path, shape)]
            if path in given
            else _guess(path, shape, bias, modules)
        )
        first_free = lambda block: counts.get(block, 0)
        rooms = {layout: _room(path, shape, bias, layout) for layout in candidates if wanted}
        options.append(
            [
                Option(layout, block, range(first_free(block), first_free(block) + stack))
                for layout, (block, stack) in rooms.items()
            ]
        )
        for option in options[-1]:  # Options of one leaf with one shape share their room.
            counts[option.block] = max(counts.get(option.block, 0), option.slots.stop)
    return options, counts
