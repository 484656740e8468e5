"""The slots that the state reserves for each kernel's factors.

`init` sees no loss function, yet it must give the state its shape. So each leaf gets slots for
every layout that its shape, name and bias allow, which is nearly always one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax

from _lossax import model
from _lossax.model import Layout, Leaf, Role, Shape
from _lossax.trees import Path, PyTree, paths, tree_for

Layouts: TypeAlias = PyTree | Callable[[PyTree], PyTree]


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


def _padded(size: int) -> int:
    """Rounds up by a few percent, so that a factor divides among devices and into tiles."""
    multiple = max(4, 1 << max(size.bit_length() - 6, 0)) if size > 16 else 1
    return -(-size // multiple) * multiple


def _block(leaf: Leaf, layout: Layout) -> tuple[BlockShape, int]:
    """Returns the shape and the number of the blocks that a leaf needs in some layout."""
    stack, inputs, outputs = layout.sizes(leaf.shape)
    lookup = leaf.role == Role.EMBEDDING and len(layout.input_axes) == 1
    lookup &= layout.input_axes < layout.output_axes
    return BlockShape(_padded(inputs + leaf.biased), _padded(outputs), lookup), stack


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


def _given(layouts: Layouts, params: PyTree) -> dict[Path, object]:
    layouts = tree_for(layouts, params)
    given = dict(zip(paths(layouts), jax.tree.leaves(layouts), strict=True))
    if unknown := given.keys() - set(paths(params)):
        raise ValueError(
            f"`layouts` has an entry at {'/'.join(min(unknown)) or 'its root'}, where there is no "
            "parameter. Pass a tree shaped like the parameters, such as `find_layouts` returns."
        )
    return given


def reserve(
    params: PyTree, selected: Sequence[bool], layouts: Layouts
) -> tuple[list[list[Option]], dict[BlockShape, int]]:
    """Returns each leaf's options, and the size of the stack for each block shape."""
    given = _given(layouts, params)
    options: list[list[Option]] = []
    counts: dict[BlockShape, int] = {}
    for leaf, wanted in zip(model.read(params), selected, strict=True):
        path = leaf.path
        candidates = [_check(given[path], path, leaf.shape)] if path in given else leaf.possible
        first_free = lambda block: counts.get(block, 0)
        rooms = {layout: _block(leaf, layout) for layout in candidates if wanted}
        options.append(
            [
                Option(layout, block, range(first_free(block), first_free(block) + stack))
                for layout, (block, stack) in rooms.items()
            ]
        )
        for option in options[-1]:  # Options of one leaf with one shape share their room.
            counts[option.block] = max(counts.get(option.block, 0), option.slots.stop)
    return options, counts
