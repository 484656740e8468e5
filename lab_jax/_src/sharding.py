"""Leaving the sharding of a computation to the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

T = TypeVar("T")


def on_auto_axes(function: Callable[..., T], spec: PartitionSpec, *args: Any) -> T:
    """Calls a function that reshapes or sorts sharded axes, which explicit mesh axes forbid.

    Where the arguments lie on such axes, each result is sharded by `spec`.
    """
    for leaf in jax.tree.leaves(args):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            sharding = NamedSharding(mesh, spec)
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(function, out_sharding=sharding)(*args)
    return function(*args)
