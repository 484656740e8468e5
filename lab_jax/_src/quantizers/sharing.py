"""From a rule's options and a leaf's axes to the groups that share a scale."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self, TypedDict

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from _lossax import model
from _lossax.checks import check_count
from _lossax.model import Shape
from lab_jax._src.quantizers.groups import Groups

_ASK = (
    "Pass the loss as `value_fn`, or give its rule `channel_axis`: the axes along which each index "
    "has its own scale, or `()` for none."
)


class Grouping(TypedDict, total=False):
    """The keyword arguments by which every quantizer is told which weights share a scale.

    Layers that are stacked in one leaf never share one.

    Attributes:
        per_channel: One scale for each output unit, or for each row of an embedding.
        block_size: One scale for each so many inputs of each output unit; the last block may be
            short. In a convolution, blocks run along the input channels. `None` is no blocks.
        channel_axis: The axis or axes of the output units, in place of those that are read from
            the model. It implies `per_channel`.
        groups: `{axis: count}` cuts an axis into equal parts: `{-1: 4}` for fused LSTM gates.
        scale_dtype: How scales are stored: bfloat16 by default for blocks, and otherwise as the
            latent weights. GGUF needs float16.
        axis_name: Inside `shard_map` or `pmap`, the mapped axes across which each group is split.
    """

    per_channel: bool
    block_size: int | None
    channel_axis: int | Sequence[int]
    groups: Mapping[int, int]
    scale_dtype: DTypeLike
    axis_name: Hashable


class Axes(NamedTuple):
    """A leaf's axes in the order (stacked layers, inputs, outputs), which makes it matrices."""

    stack: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def plain(cls, rank: int, stack: tuple[int, ...] = ()) -> Self:
        """Returns those of a Flax kernel, whose last axis has the outputs. A vector has none."""
        own = tuple(axis for axis in range(rank) if axis not in stack)
        return cls(stack, own[:-1], own[-1:]) if len(own) > 1 else cls(stack, own, ())

    @classmethod
    def of(cls, leaf: model.Leaf, layout: model.Layout | None = None) -> Self:
        """Returns a leaf's axes under a layout, by default its likeliest."""
        if not leaf.layouts:
            return cls.plain(len(leaf.shape), leaf.stack_axes)
        layout = layout or leaf.layouts[0]
        stack = layout.stack_axes(len(leaf.shape))
        # A table's rows are the output units of the head that may be tied to it.
        if leaf.role == model.Role.EMBEDDING:
            return cls(stack, layout.output_axes, layout.input_axes)
        return cls(stack, layout.input_axes, layout.output_axes)

    @property
    def order(self) -> tuple[int, ...]:
        return self.stack + self.inputs + self.outputs


@dataclasses.dataclass(frozen=True)
class Sharing:
    """The checked, hashable form of `Grouping`."""

    per_channel: bool
    block_size: int | None
    channel_axes: tuple[int, ...] | None
    cuts: tuple[tuple[int, int], ...]  # (axis, number of equal parts)
    scale_dtype: np.dtype | None
    axis_name: Hashable | None
    asked: bool = True  # False for blocks that are a default, which may run along either axis.

    @classmethod
    def of(
        cls,
        per_channel: bool = False,
        block_size: int | None = None,
        channel_axis: int | Sequence[int] | None = None,
        groups: Mapping[int, int] | None = None,
        scale_dtype: DTypeLike | None = None,
        axis_name: Hashable | None = None,
    ) -> Self:
        if not isinstance(groups, Mapping | None):
            raise TypeError(f"`groups` must map axes to counts, as in {{-1: 4}}; got {groups!r}.")
        for count in (groups or {}).values():
            check_count("groups", count)
        if block_size is not None:
            check_count("block_size", block_size)
        stored = None if scale_dtype is None else jnp.dtype(scale_dtype)
        if stored is not None and stored.name not in ("bfloat16", "float16", "float32"):
            raise ValueError(f"`scale_dtype` must be bfloat16, float16 or float32; got {stored}.")
        channels = None if channel_axis is None else tuple(map(int, np.atleast_1d(channel_axis)))
        axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        cuts = tuple((groups or {}).items())
        return cls(per_channel, block_size, channels, cuts, stored, axis_name)

    def stored_dtype(self, wide: DTypeLike) -> np.dtype:
        """Returns the scales' dtype. bfloat16 has float32's range, so no unit is too small."""
        if self.scale_dtype is not None:
            return self.scale_dtype
        return jnp.dtype(jnp.bfloat16 if self.block_size else wide)

    def groups(self, shape: Shape, axes: Axes) -> Groups:
        """Returns the groups of a leaf with these axes."""
        named = [*(self.channel_axes or ()), *(axis for axis, _ in self.cuts)]
        valid = {axis % len(shape) for axis in named if -len(shape) <= axis < len(shape)}
        if len(valid) < len(named):
            raise ValueError(
                f"`channel_axis` and `groups` must name distinct axes of the shape {shape}; "
                f"got {named}."
            )
        channels = self.channel_axes
        if channels is None:
            channels = axes.outputs if self.per_channel or self.block_size else ()
        block = list(shape)
        for axis in (*axes.stack, *channels):
            block[axis] = 1
        for axis, count in self.cuts:
            if shape[axis] % count:
                raise ValueError(
                    f"`groups` cannot cut axis {axis} of the shape {shape} into {count} equal "
                    "blocks. Give this leaf a quantizer of its own."
                )
            block[axis] = 1 if axis % len(shape) in axes.stack else shape[axis] // count
        if needed := self.block_size:
            # Along the longest input axis, and on into the next where that one is too short.
            inputs = [axis for axis in range(len(shape)) if block[axis] == shape[axis]]
            for axis in sorted(inputs, key=lambda axis: (shape[axis], axis), reverse=True):
                block[axis] = min(needed, shape[axis])
                needed = -(-needed // shape[axis])
        return Groups(shape, tuple(block))

    def read(self, leaf: model.Leaf) -> Groups:
        """Returns the groups of a model's leaf, or asks where its name leaves them open."""
        if len(leaf.layouts) < 2:
            return self.groups(leaf.shape, Axes.of(leaf))
        if self.channel_axes is not None:
            stacks = [Axes.of(leaf, layout).stack for layout in leaf.layouts]
            return self.groups(leaf.shape, Axes(min(stacks, key=len), (), ()))
        groups = lambda layout: self.groups(leaf.shape, Axes.of(leaf, layout))
        stack = lambda layout: Axes.of(leaf, layout).stack
        leaf.settle(groups if self.asked else stack, _ASK)
        return groups(None)
