"""A fixed data set, read in batches as often as needed."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from _lossax.checks import check_count
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, is_key, named_leaves

LossFn: TypeAlias = Callable[..., Any]


class Dataset:
    """Yields `(batch, number of examples)`, the same on each pass.

    Args:
        data: Arrays with one leading axis, or `None`.
        batches: An iterable of such arrays instead. With neither, the only batch is `None`.
        batch_size: How to split `data`; `None` for one batch.
    """

    def __init__(self, data: PyTree, batches: Iterable[PyTree] | None, batch_size: int | None):
        if data is not None and batches is not None:
            raise ValueError("Pass `data` or `batches`, not both.")
        if batch_size is not None:
            check_count("batch_size", batch_size)
            if data is None:
                raise ValueError("`batch_size` splits `data`; leave it out, or pass `data`.")
        if isinstance(batches, Iterator):
            raise ValueError(
                "`batches` is read many times, but an iterator can be read only once. Pass "
                "`list(batches)`, or an object whose `__iter__` starts afresh."
            )
        self._data, self._batches = _as_arrays(data), batches
        self._count = 1 if data is None else _count_examples(self._data, "data")
        self._summary: np.ndarray | None = None
        self.batch_size = batch_size
        # Counting reads a loader to its end, so one that cannot start afresh fails its next pass.
        self._loaded = 0 if batches is None else sum(1 for _ in self)

    @property
    def num_batches(self) -> int:
        """The number of batches in a pass."""
        return self._loaded or math.ceil(self._count / (self.batch_size or self._count))

    @property
    def unsplit_count(self) -> int | None:
        """The number of examples, if the caller is free to set `batch_size`."""
        return self._count if self._data is not None and self.batch_size is None else None

    def head(self, count: int) -> PyTree:
        """Returns the first examples of `data`."""
        return jax.tree.map(lambda x: _rows(x, 0, count), self._data)

    def first(self) -> PyTree:
        """Returns the first batch."""
        return next(iter(self))[0]

    def __iter__(self) -> Iterator[tuple[PyTree, int]]:
        if self._batches is not None:
            yield from self._read(self._batches)
        elif self.num_batches == 1:
            yield self._data, self._count
        else:
            assert self.batch_size is not None
            for start in range(0, self._count, self.batch_size):
                size = min(self.batch_size, self._count - start)
                yield jax.tree.map(lambda x, a=start, n=size: _rows(x, a, n), self._data), size

    def _read(self, batches: Iterable[PyTree]) -> Iterator[tuple[PyTree, int]]:
        # A loader may shuffle, but if it augments or drops examples then points are not comparable.
        summary = np.zeros(2)
        for batch in map(_as_arrays, batches):
            size = _count_examples(batch, "a batch")
            summary += size, 0 if isinstance(batches, Sequence) else _checksum(batch)
            yield batch, size
        if self._summary is not None and not np.allclose(summary, self._summary, 1e-10, 0, True):
            raise ValueError(
                "`batches` gave other examples on a later pass. It must start afresh each time, "
                "without augmenting or dropping examples. Or pass `list(batches)`."
            )
        if not summary[0]:
            raise ValueError("`batches` is empty; pass at least one batch.")
        self._summary = summary


def with_batch(loss_fn: LossFn) -> Callable[[PyTree, PyTree], Any]:
    """Returns `loss_fn` as a function of two arguments, even if it needs no data."""

    def call(params: PyTree, batch: PyTree) -> Any:
        if batch is None:
            try:
                inspect.signature(loss_fn).bind(params)
            except TypeError:
                return loss_fn(params, None)
            return loss_fn(params)
        return loss_fn(params, batch)

    return call


def signature(batch: PyTree) -> Any:
    """Returns a key that batches share if they can share a trace."""
    leaves, treedef = jax.tree.flatten(batch)
    return treedef, tuple(map(jax.typeof, leaves))


def _as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), tree)


def _count_examples(tree: PyTree, what: str) -> int:
    shapes = {name: leaf.shape for name, leaf in named_leaves(tree)}
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"The arrays in {what} must share a leading axis of at least one example; got shapes "
            f"{dict(list(shapes.items())[:8])}. Let the loss close over anything else."
        )
    return sizes.pop()


def _rows(array: Any, start: int, size: int) -> Any:
    if isinstance(array, np.ndarray):
        return array[start : start + size]
    if array.is_fully_replicated:
        return jax.lax.dynamic_slice_in_dim(array, start, size)
    # Rows cannot be cut from a sharded axis, so they take a trip through the host.
    rows = to_numpy(array)[start : start + size]
    return rows if size % len(array.devices()) else jax.device_put(rows, array.sharding)


def _checksum(batch: PyTree) -> float:
    arrays = [x for x in jax.tree.leaves(batch) if not is_key(x)]
    return sum(float(np.square(to_numpy(x), dtype=np.float64).sum()) for x in arrays)
