"""Moving arrays between the host and devices, which may belong to several processes."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from _lossax.trees import is_key

T = TypeVar("T")


def _spans_processes(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def gather(tree: T) -> T:
    """Gives each process a whole copy of every leaf that spans processes. All must call it."""

    def whole(leaf: Any) -> Any:
        if not _spans_processes(leaf):
            return leaf
        everywhere = NamedSharding(leaf.sharding.mesh, PartitionSpec())
        return jax.device_put(leaf, everywhere).addressable_data(0)

    return jax.tree.map(whole, tree)


def to_numpy(leaf: Any) -> np.ndarray:
    """Returns a whole leaf on the host, perhaps as a view; typed random keys become their words."""
    return np.asarray(gather(jax.random.key_data(leaf) if is_key(leaf) else leaf))


def fetch(tree: T) -> T:
    """Copies a tree to the host of every process. Random keys stay on their devices."""
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.array(leaf), gather(tree))


def place(tree: T, sharding: NamedSharding) -> T:
    """Puts a tree on the devices of a sharding. Every process must pass the same values."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    # Across processes, `device_put` would first exchange all the copies to compare them.
    def spread(leaf: Any) -> Any:
        if _spans_processes(leaf):
            return jax.device_put(leaf, sharding)
        if is_key(leaf):
            with jax.set_mesh(None):
                words = jax.random.key_data(leaf)
            return jax.random.wrap_key_data(spread(words), impl=jax.random.key_impl(leaf))
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

    return jax.tree.map(spread, tree)
