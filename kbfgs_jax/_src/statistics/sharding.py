"""Leaving K-BFGS's own arithmetic to the compiler, on a mesh with explicit axes."""

from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from _lossax.trees import PyTree


def _specs(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tree)


def untyped(
    fn: Callable[..., PyTree], mesh: AbstractMesh, like: PyTree = None
) -> Callable[..., PyTree]:
    """Lets the compiler shard the work of `fn`. Results are sharded as `like`, or not at all."""

    def wrapped(*args: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh):
            specs = PartitionSpec() if like is None else _specs(like)
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    return wrapped if mesh.explicit_axes else fn


def typed(fn: Callable[..., PyTree], mesh: AbstractMesh, like: PyTree) -> Callable[..., PyTree]:
    """Inside `untyped`, gives `fn` back the explicit axes and the shardings of `like`."""
    if not mesh.explicit_axes:
        return fn
    return jax.sharding.explicit_axes(fn, axes=mesh.explicit_axes, in_sharding=_specs(like))
