"""The mapped axes over which devices share one model and split its batch."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None


def _varying(aval: Any) -> frozenset[Hashable]:
    return aval.manual_axis_type.varying


class Replicas(NamedTuple):
    """The mapped axes along which devices hold the same parameters and other examples."""

    axes: tuple[Hashable, ...]

    @classmethod
    def find(cls, axis_name: AxisName, leaves: Sequence[jax.Array], loss_type: Any) -> Self:
        """Takes the named axes or, for `None`, those of a `shard_map` that share the leaves."""
        if axis_name is not None:
            return cls(tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,))
        varying = [_varying(jax.typeof(leaf)) for leaf in leaves]
        split = frozenset[Hashable]().union(*varying)
        # Devices that train different models share neither a leaf nor the loss.
        if parts := split - _varying(loss_type).intersection(*varying):
            raise ValueError(
                f"One model's `params` are split over the `shard_map` axes {set(parts)}, but "
                "K-BFGS needs whole layers. Call `update` outside `shard_map`, where sharded "
                "parameters work. If each device has a model of its own, pass `axis_name=()`."
            )
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return cls(tuple(axis for axis in manual if axis not in split))

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def index(self) -> jax.Array | int:  # type: ignore[override]
        return lax.axis_index(self.axes) if self.axes else 0

    def local(self, x: jax.Array) -> jax.Array:
        """Marks an array as each device's own, so that gradients by it are not summed."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        axes = tuple(a for a in self.axes if a in manual and a not in _varying(jax.typeof(x)))
        return lax.pcast(x, axes, to="varying") if axes else x

    def average(self, x: jax.Array) -> jax.Array:
        return lax.pmean(self.local(x), self.axes) if self.axes else x

    def _tracked(self) -> frozenset[Hashable]:
        """The axes for which types say what varies; none without `check_vma`."""
        return _varying(jax.typeof(self.local(jnp.zeros(())))) if self.axes else frozenset()

    def splitting(self, aval: Any) -> Self:
        """Returns the axes that share out a value's rows, as opposed to repeating them."""
        repeating = self._tracked() - _varying(aval)
        return type(self)(tuple(axis for axis in self.axes if axis not in repeating))

    def own_gradient(self, gradient: jax.Array, loss: jax.Array) -> jax.Array:
        """Scales a gradient to that of the mean loss over the rows that it holds."""
        count = lambda x: type(self)(tuple(_varying(jax.typeof(x)) & set(self.axes))).size
        # A loss averaged over devices shrinks each one's share. A repeated value sums theirs.
        scale = count(gradient) / count(loss)
        return gradient if scale == 1 else scale * gradient


def zeros_over(loops: tuple[int, ...], aval: Any) -> jax.Array:
    """Returns zeros for each turn of some loops, which can be added to a value of type `aval`."""
    typed = aval.sharding.mesh.explicit_axes
    spec = PartitionSpec(*(None for _ in loops), *aval.sharding.spec) if typed else None
    zeros = jnp.zeros((*loops, *aval.shape), aval.dtype, out_sharding=spec)
    return Replicas(tuple(_varying(aval))).local(zeros)
