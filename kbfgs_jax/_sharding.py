"""What K-BFGS needs on several devices: explicit axes, ``shard_map``, and sharded factors."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import lax

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None


class Replicas(NamedTuple):
    """The mapped axes along which devices hold the same parameters and other examples."""

    axes: tuple[Hashable, ...]

    @classmethod
    def find(cls, axis_name: AxisName) -> "Replicas":
        """Takes the named axes or, for ``None``, those of the enclosing ``shard_map``."""
        if axis_name is None:
            return cls(tuple(jax.sharding.get_abstract_mesh().manual_axes))
        return cls(tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,))

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def index(self) -> jax.Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def local(self, x: jax.Array) -> jax.Array:
        """Marks a replicated array as each device's own, so that gradients by it are not summed."""
        return lax.pcast(x, self.axes, to="varying") if self.axes else x

    def average(self, x: jax.Array) -> jax.Array:
        return lax.pmean(x, self.axes) if self.axes else x
