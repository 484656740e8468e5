"""Spreading the factors over devices, instead of keeping a copy on each."""

import math
from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from _lossax.trees import PyTree
from kbfgs_jax._src.state import is_state, states_in


def factor_shardings(
    state: optax.OptState, mesh: Mesh, axis_name: str | tuple[str, ...] | None = None
) -> PyTree:
    """Returns shardings that split the factors in a state, and `None` for its other leaves.

    Give the result to `jax.device_put`, or to `jax.jit` as `out_shardings`. On explicit
    axes a step keeps the state's sharding; on automatic ones, give it as the step's
    `out_shardings` too. A stack of layers is split between its layers if their number divides
    evenly, and otherwise within each factor. An array that divides in neither way is replicated.

    Args:
        state: The state of a K-BFGS transformation or of a chain with one, or its shapes.
        mesh: The devices.
        axis_name: The axes of the mesh to split over; by default, all.

    Examples:
        >>> import jax.numpy as jnp
        >>> from kbfgs_jax import kbfgs
        >>> mesh, tx = jax.make_mesh((jax.device_count(),), ("data",)), kbfgs()
        >>> params = {"kernel": jnp.zeros((64, 32))}
        >>> shardings = factor_shardings(jax.eval_shape(tx.init, params), mesh)
        >>> state = jax.jit(tx.init, out_shardings=shardings)(params)
    """
    axes = (axis_name,) if isinstance(axis_name, str) else axis_name or mesh.axis_names
    if unknown := set(axes) - set(mesh.axis_names):
        raise ValueError(f"`axis_name` has {unknown}; choose among the mesh's {mesh.axis_names}.")
    devices = math.prod(mesh.shape[axis] for axis in axes)
    states_in(state)

    def split(leaf: jax.Array) -> NamedSharding:
        # Whole layers need no communication. Failing that, the longest axis gives equal shares.
        within = sorted(range(1, leaf.ndim), key=lambda axis: -leaf.shape[axis])
        even = [a for a in (0, *within) if leaf.ndim > 2 and leaf.shape[a] % devices == 0]
        return NamedSharding(
            mesh, PartitionSpec(*[None] * even[0], axes) if even else PartitionSpec()
        )

    def choose(node: Any) -> Any:
        others = jax.tree.map(lambda _: None, node)
        if is_state(node):
            return others._replace(curvature=jax.tree.map(split, node.curvature))
        return others

    return jax.tree.map(choose, state, is_leaf=is_state)
