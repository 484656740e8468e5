"""Groups that lie on several devices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from _lossax.replicas import AxisName, splitting_axes
from lab_jax._src.quantizers.groups import Groups

T = TypeVar("T")


def across_devices(
    groups: Groups, leaf: jax.Array, name: str, of_rule: AxisName, of_optimizer: AxisName = None
) -> Groups:
    """Returns a leaf's groups, extended over the mapped axes that `axis_name` says split them."""
    axes = splitting_axes(of_optimizer if of_rule is None else of_rule, leaf, name)
    if of_rule is None and axes and math.prod(groups.shape) > 1:
        raise ValueError(
            f"{name} has several scales, and is split over the mapped axes {axes}. Give its rule "
            "`axis_name`: those axes if they split each group, or `()` if each device has whole "
            "groups."
        )
    return dataclasses.replace(groups, axis_names=axes)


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
