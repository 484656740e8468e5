"""A fixed data set, read in batches as often as needed."""

import copy
import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from _lossax.checks import as_array, as_arrays, check_count, is_sparse
from _lossax.io.fingerprints import examples_fingerprint, fingerprint
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, named_leaves

LossFn: TypeAlias = Callable[..., Any]


class Dataset:
    """Yields `(batch, number of examples)`, the same on each pass.

    Args:
        data: Arrays with one leading axis, or `None`.
        batches: An iterable of such arrays instead. With neither, the only batch is `None`.
        batch_size: How to split `data`; `None` for one batch.

    Attributes:
        examples: Their number in `data`, or `None` without it.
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
        # Sparse data becomes dense one batch at a time.
        self._data, self._batches = as_arrays(data, "`data`", keep_sparse=True), batches
        self.examples = None if data is None else _count_examples(self._data, "`data`")
        self.batch_size = batch_size
        self._summary: tuple[int, int] | None = None
        self._first, self._loaded = None, 0
        # Counting reads a loader to its end, so one that cannot start afresh fails its next pass.
        for batch, _ in () if batches is None else self:
            self._first, self._loaded = self._first if self._loaded else batch, self._loaded + 1

    @property
    def num_batches(self) -> int:
        """The number of batches in a pass."""
        return self._loaded or math.ceil((self.examples or 1) / (self.batch_size or math.inf)) or 1

    @property
    def unsplit_count(self) -> int | None:
        """The number of examples, if the caller is free to set `batch_size`."""
        return self.examples if self.batch_size is None else None

    def copy(self) -> "Dataset":
        """Returns the same examples, with a batch size of their own."""
        return copy.copy(self)

    def head(self, count: int) -> PyTree:
        """Returns the first examples of `data`, for tracing. Sparse ones come as zeros."""
        zeros = lambda x: np.broadcast_to(x.dtype.type(0), (min(count, x.shape[0]), *x.shape[1:]))
        return jax.tree.map(lambda x: zeros(x) if is_sparse(x) else _rows(x, 0, count), self._data)

    def first(self) -> PyTree:
        """Returns the first batch, for tracing."""
        return self._first if self.examples is None else self.head(self.batch_size or self.examples)

    def shuffled(self, rng: np.random.Generator) -> Iterator[PyTree]:
        """Yields random batches of `data` without end."""
        host = jax.tree.map(lambda x: x if is_sparse(x) else to_numpy(x), self._data)
        count = self.examples or 1
        while True:
            rows = rng.choice(count, min(self.batch_size or count, count), replace=False)
            yield jax.tree.map(lambda x, rows=rows: as_array(x[rows], "`data`"), host)

    def fingerprint(self) -> str:
        """Returns a hash of the examples. A loader may shuffle, so its order does not count."""
        if self._batches is None:
            return fingerprint(self._data)
        hashed = fingerprint if isinstance(self._batches, Sequence) else examples_fingerprint
        return hashed(batch for batch, _ in self)

    def __iter__(self) -> Iterator[tuple[PyTree, int]]:
        if self._batches is not None:
            yield from self._read(self._batches)
            return
        count = self.examples or 1
        for start in range(0, count, step := self.batch_size or count):
            rows = jax.tree.map(lambda x, start=start: _rows(x, start, step), self._data)
            yield rows, min(step, count - start)

    def _read(self, batches: Iterable[PyTree]) -> Iterator[tuple[PyTree, int]]:
        # A loader may shuffle, but if it augments or drops examples then points are not comparable.
        examples = checksum = 0
        for batch in (as_arrays(batch, "a batch") for batch in batches):
            examples += (size := _count_examples(batch, "a batch"))
            checksum += 0 if isinstance(batches, Sequence) else _checksum(batch)
            yield batch, size
        if self._summary not in (None, (examples, checksum)):
            raise ValueError(
                "`batches` gave other examples on a later pass. It must start afresh each time, "
                "without augmenting or dropping examples. Or pass `list(batches)`."
            )
        if not examples:
            raise ValueError("`batches` is empty; pass at least one batch.")
        self._summary = examples, checksum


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
    if not isinstance(array, jax.Array):
        return as_array(array[start : start + size], "`data`")
    if (size := min(size, len(array) - start)) == len(array):
        return array
    if array.is_fully_replicated:
        return jax.lax.dynamic_slice_in_dim(array, start, size)
    # Rows cannot be cut from a sharded axis, so they take a trip through the host.
    rows = to_numpy(array)[start : start + size]
    return rows if size % len(array.devices()) else jax.device_put(rows, array.sharding)


def _checksum(batch: PyTree) -> int:
    """Returns a sum over the examples, which neither their order nor padding with zeros changes."""
    examples = zip(*map(to_numpy, jax.tree.leaves(batch)), strict=True)
    return sum(zlib.crc32(b"".join(x.tobytes().rstrip(b"\0") for x in row)) for row in examples)
