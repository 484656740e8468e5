"""Splitting batches and chains over devices, with the parameters on each."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from _lossax.sharding import place

T = TypeVar("T")

_AXIS = "rbm_batch"


@contextlib.contextmanager
def data_parallel(mesh: Mesh | None, *arrays: Any) -> Iterator[None]:
    """Runs a block on the devices of `mesh`, or else of the arrays, or else of the set mesh.

    Whatever its axes are, the block sees a single automatic one.
    """
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arrays)]
    found = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    chosen: Any = mesh or next(iter(found), jax.sharding.get_mesh())
    if chosen.empty:
        yield
        return
    with jax.set_mesh(Mesh(chosen.devices.ravel(), (_AXIS,), (AxisType.Auto,))):
        yield


def replicate(tree: T) -> T:
    """Gives each device of the block a whole copy of every leaf."""
    return jax.tree.map(lambda leaf: distribute(leaf, None), tree)


def distribute(x: Any, axis: int | None) -> Any:
    """Sends each device of the block its part along `axis`, or all if parts would be unequal.

    A host array must be the same in every process.
    """
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return x
    spec = [] if axis is None or x.shape[axis] % mesh.size else [*(None,) * axis, _AXIS]
    return place(x, NamedSharding(mesh, PartitionSpec(*spec)))


def split_rows(x: jax.Array) -> jax.Array:
    """In compiled code, asks for the leading axis to be split over the block's devices."""
    if _AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(_AXIS))


def place_like(new: np.ndarray, old: jax.Array) -> jax.Array:
    """Gives a host array the devices of the one that it replaces."""
    with jax.set_mesh(None):
        return jax.device_put(new, old.sharding if old.committed else None)
