"""What the reader says of a leaf: its role, and how a kernel's axes form matrices."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.trees import Path, leaf_name

Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")


class Role(enum.Enum):
    """What a leaf does in its model."""

    KERNEL = "kernel"  # It multiplies a layer's input, in a product or a convolution.
    EMBEDDING = "embedding"  # A table of rows, even if it is tied to the output layer.
    BIAS = "bias"
    SCALE = "scale"  # It multiplies activations feature by feature, as after a normalization.
    STATISTIC = "statistic"  # State that the model updates itself, such as a running mean.
    OTHER = "other"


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

    def stack_axes(self, rank: int) -> tuple[int, ...]:
        """Returns the axes that stack layers, in a leaf with `rank` axes."""
        own = {axis % rank for axis in self.input_axes + self.output_axes}
        return tuple(axis for axis in range(rank) if axis not in own)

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


class Leaf(NamedTuple):
    """What is known of one leaf."""

    path: Path
    shape: Shape
    role: Role
    stack_axes: tuple[int, ...] = ()  # Along these lie independent layers, by the likeliest layout.
    layouts: tuple[Layout, ...] = ()  # Of a kernel or embedding: those that the evidence leaves.
    possible: tuple[Layout, ...] = ()  # With those that only convention rules out; finest first.
    biased: bool = False  # Whether the tree may hold a bias for it.

    @property
    def name(self) -> str:
        return leaf_name(self.path)

    def settle(self, question: Callable[[Layout], T], remedy: str) -> T:
        """Returns the answer on which all of a kernel's layouts agree, or asks the user.

        Args:
            question: What the caller needs to know, such as the output axes.
            remedy: The end of the message, which names the caller's keyword.
        """
        first, *others = map(question, self.layouts)
        if any(other != first for other in others):
            readings = " or ".join(
                f"inputs {x.input_axes} and outputs {x.output_axes}" for x in self.layouts
            )
            raise ValueError(
                f"The name and shape of {self.name} {self.shape} do not tell its axes, which may "
                f"be {readings}. {remedy}"
            )
        return first
