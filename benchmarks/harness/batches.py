"""The order of training examples, and their way to the devices."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from _lossax.sharding import place

from ..models.tasks import Batch

RESIDENT_BYTES = 2**30  # A larger split is streamed,
BLOCK_BYTES = 2**27  # in blocks of about this size.


def shuffled_rows(seed: int, count: int, batch_size: int, start: int, steps: int) -> np.ndarray:
    """Returns the examples of ``steps`` batches from step ``start`` on, one batch a row.

    Each pass over the data has its own order and drops its partial batch. The result depends on
    the arguments alone, so a resumed run sees the batches that the unbroken one does.
    """
    per_pass = count // batch_size
    passes = range(start // per_pass, (start + steps - 1) // per_pass + 1)
    orders = [np.random.default_rng([seed, index]).permutation(count) for index in passes]
    rows = np.concatenate([order[: per_pass * batch_size] for order in orders])
    return rows.reshape(-1, batch_size)[start % per_pass :][:steps].astype(np.int32)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies a tree, which every process holds alike, to each device of the mesh."""
    return place(tree, NamedSharding(mesh, PartitionSpec()))


def local(tree: Any) -> Any:
    """Returns this process's copy of a replicated tree, on one device."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def take(data: Batch, rows: jax.Array, mesh: Mesh) -> Batch:
    """Gathers one batch inside a compiled step, split over the mesh's devices."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    rows = jax.lax.with_sharding_constraint(rows, sharding)
    return jax.lax.with_sharding_constraint(tuple(array[rows] for array in data), sharding)


class Feed:
    """Serves a split from device memory if it is small, and otherwise in blocks from the host."""

    def __init__(self, split: Batch, mesh: Mesh) -> None:
        self.count = len(split[0])
        self._split, self._mesh = split, mesh
        self._bytes = sum(array.nbytes for array in split)
        self._resident = None
        if self._bytes <= RESIDENT_BYTES:
            self._resident = replicate(tuple(map(np.asarray, split)), mesh)

    def blocks(
        self, rows: np.ndarray, most_steps: int | None = None
    ) -> Iterator[tuple[Batch, jax.Array]]:
        """Yields pairs of device arrays and rows into them, which together cover ``rows``."""
        steps = most_steps or len(rows)
        if self._resident is None:
            steps = min(steps, max(1, BLOCK_BYTES * self.count // (self._bytes * rows.shape[1])))
        for start in range(0, len(rows), steps):
            block = rows[start : start + steps]
            if self._resident is not None:
                yield self._resident, replicate(block, self._mesh)
            else:
                data = tuple(np.asarray(array[block.ravel()]) for array in self._split)
                own_rows = np.arange(block.size, dtype=np.int32).reshape(block.shape)
                yield replicate((data, own_rows), self._mesh)
