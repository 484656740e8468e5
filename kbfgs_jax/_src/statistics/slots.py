"""The slots that the state reserves for each kernel's factors.

`init` sees no loss function, yet it must give the state its shape. So each leaf gets slots for
every layout that its shape, name and bias allow, which is nearly always one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from _lossax import model
from _lossax.model import Layout, Leaf, Role, Shape
from _lossax.trees import (
    Mask,
    Path,
    PyTree,
    floating,
    named_leaves,
    paths,
    resolve_mask,
    tree_for,
    wide_dtype,
)

Layouts: TypeAlias = PyTree | Callable[[PyTree], PyTree]

_LARGE = 1_000_000  # Parameters. Below this, spare factors cost a few megabytes.


class BlockShape(NamedTuple):
    """The padded shape of a layer's matrix. Layers that share one are processed as a stack."""

    inputs: int  # With the bias, which is the row after the kernel's.
    outputs: int
    lookup: bool  # An embedding by its name, so that its input factor can be diagonal.

    def __str__(self) -> str:
        return f"{self.inputs}x{self.outputs}" + "_lookup" * self.lookup


class Option(NamedTuple):
    """A layout that a leaf may turn out to have, and the slots kept for it."""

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


class Slots:
    """What the state reserves for some parameters. Lists have an entry for each floating leaf.

    Attributes:
        leaves: What names and shapes say of each leaf.
        selected: Whether `mask` lets it have factors.
        options: The layouts that it has slots for, the finest first.
        counts: The size of the stack for each block shape.
        dtype: That of all factors.
    """

    def __init__(
        self,
        params: PyTree,
        mask: Mask | None = None,
        layouts: Layouts | None = None,
        compact: bool = False,
    ):
        """With `compact`, a large model has no slots for layouts that convention rules out."""
        for name, leaf in named_leaves(params):
            if jnp.iscomplexobj(leaf):
                raise TypeError(f"K-BFGS needs real parameters; store {name} as two real leaves.")
        flags = resolve_mask(True if mask is None else mask, params)
        self.selected = jax.tree.leaves(floating(flags, params))
        params = floating(params, params)
        self.leaves, given = model.read(params), _given(layouts, params)
        self.dtype = jnp.result_type(jnp.float32, *map(wide_dtype, jax.tree.leaves(params)))
        self.counts: dict[BlockShape, int] = {}
        compact &= sum(math.prod(leaf.shape) for leaf in self.leaves) > _LARGE

        def candidates(leaf: Leaf) -> Sequence[Layout]:
            if leaf.path in given:
                return [_check(given[leaf.path], leaf.path, leaf.shape)]
            likely = {_block(leaf, layout) for layout in leaf.layouts}
            free = lambda layout: layout.groups > 1 or _block(leaf, layout) in likely
            return [layout for layout in leaf.possible if not compact or free(layout)]

        self.options = [
            self._reserve(leaf, candidates(leaf)) if wanted else []
            for leaf, wanted in zip(self.leaves, self.selected, strict=True)
        ]

    def _reserve(self, leaf: Leaf, layouts: Sequence[Layout]) -> list[Option]:
        options = []
        for layout in layouts:
            block, stack = _block(leaf, layout)
            first = self.counts.get(block, 0)
            options.append(Option(layout, block, range(first, first + stack)))
        for _, block, slots in options:  # Options of one shape share their slots.
            self.counts[block] = max(self.counts.get(block, 0), slots.stop)
        return options
