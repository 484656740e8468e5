"""Groups of weights that share a scale.

A leaf's scales form an array with as many axes as the leaf. An axis of length ``g`` there cuts
the leaf's axis into ``g`` equal blocks: 1 shares a scale along it, and the full length gives each
index its own. So the shape of the scales says all there is to know about the groups.
"""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp


def spread(scale: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats one value per group until it broadcasts against a leaf of this shape."""
    for axis, (count, length) in enumerate(zip(scale.shape, shape, strict=True)):
        if 1 < count < length:
            scale = jnp.repeat(scale, length // count, axis)
    return scale


@dataclasses.dataclass(frozen=True)
class Groups:
    """Reduces a leaf to one value per group."""

    shape: tuple[int, ...]  # The number of groups along each axis.
    axis_name: Hashable | None = None  # Mapped axes over which every group extends.

    def sum(self, x: jax.Array) -> jax.Array:
        total = self._blocks(x).sum(self._inner_axes)
        return total if self.axis_name is None else jax.lax.psum(total, self.axis_name)

    def max(self, x: jax.Array) -> jax.Array:
        return self.agree(self._blocks(x).max(self._inner_axes))

    def agree(self, x: jax.Array) -> jax.Array:
        """Returns the largest of the values that the devices sharing a group hold."""
        return x if self.axis_name is None else jax.lax.pmax(x, self.axis_name)

    def rows(self, x: jax.Array) -> jax.Array:
        """Returns a matrix with all the weights of one group in each row."""
        outer_axes = tuple(axis - 1 for axis in self._inner_axes)
        rows = self._blocks(x).transpose(outer_axes + self._inner_axes)
        rows = rows.reshape(math.prod(self.shape), -1)
        if self.axis_name is None:
            return rows
        return jax.lax.all_gather(rows, self.axis_name, axis=1, tiled=True)

    @property
    def _inner_axes(self) -> tuple[int, ...]:
        return tuple(range(1, 2 * len(self.shape), 2))

    def _blocks(self, x: jax.Array) -> jax.Array:
        """Splits each axis in two: which group, and where in the group."""
        pairs = zip(self.shape, x.shape, strict=True)
        return x.reshape([size for count, length in pairs for size in (count, length // count)])
