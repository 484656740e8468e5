"""Cutting an array, or an iterable of batches, into chunks of one shape for the compiled loop."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np

from _lossax.checks import check_count
from _lossax.sharding import fetch
from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.units import check_values
from rbm_jax._src.training.devices import replicate

_CHUNK_VALUES = 2**22  # Bounds the copy of the data that is in flight: 16 MB in float32.
_CHUNK_BATCHES = 50  # Enough to hide the cost of a call.
_SAMPLE_VALUES = 2**22  # For the first biases: over 5,000 MNIST digits.

Prepare = Callable[[Any], Any] | None
Chunk = tuple[Any, int]  # Stacked batches, and how many of them are not padding.


def _chunk_length(batch_values: int) -> int:
    return max(1, min(_CHUNK_BATCHES, _CHUNK_VALUES // batch_values))


def _array(examples: Any) -> Any:
    """Leaves host data where they are, so that a memory map is never copied whole."""
    return replicate(examples) if isinstance(examples, jax.Array) else np.asarray(examples)


def _checked(layer: Layer, examples: Any) -> Any:
    examples = _array(examples)
    shape = layer.batched_shape(examples.shape, "data")
    if len(shape) != len(layer.visible_shape) + 1 or not shape[0]:
        raise ValueError(
            f"`data` must be an array of one or more examples of shape {layer.visible_shape}, or "
            f"an iterable of such arrays; got an array of shape {examples.shape}."
        )
    check_values("data", examples, layer.visible)
    return examples


def _checksum(data: Any) -> str:
    checksum, size = 0, max(1, _CHUNK_VALUES // math.prod(data.shape[1:]))
    for start in range(0, len(data), size):
        checksum = zlib.crc32(fetch(data[start : start + size]).tobytes(), checksum)
    return f"{checksum:08x}"


class ArrayBatches:
    """An array, shuffled anew in each epoch. The last batch is filled from the epoch's start."""

    def __init__(
        self, layer: Layer, data: Any, batch_size: int, seed: list[int], prepare: Prepare = None
    ):
        check_count("batch_size", batch_size)
        self.layer, self.seed, self.prepare = layer, seed, prepare
        self.data = _array(data) if prepare and len(data) else _checked(layer, data)
        self.batch_size = min(batch_size, len(self.data))
        self.steps: int | None = math.ceil(len(self.data) / self.batch_size)

    def sample(self) -> Any:
        """Examples from all over the data, at least a batch of them."""
        count = max(self.batch_size, _SAMPLE_VALUES // math.prod(self.layer.visible_shape))
        return self._take(np.random.default_rng(self.seed).permutation(len(self.data))[:count])

    def fingerprint(self) -> str:
        """Tells this data from other data."""
        return f"{len(self.data)} examples with checksum {_checksum(self.data)}"

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        order = np.random.default_rng([*self.seed, epoch + 1]).permutation(len(self.data))
        length = _chunk_length(self.batch_size * math.prod(self.layer.visible_shape))
        offsets = np.arange(length * self.batch_size).reshape(length, -1)
        for start in range(0, len(order), offsets.size):
            count = min(length, math.ceil((len(order) - start) / self.batch_size))
            yield self._take(order.take(start + offsets, mode="wrap")), count

    def _take(self, rows: np.ndarray) -> Any:
        if self.prepare is None:
            return self.data[rows]
        examples = _checked(self.layer, self.prepare(self.data[rows.ravel()]))
        return examples.reshape(*rows.shape, *examples.shape[1:])


class IterableBatches:
    """Batches as the user gives them, in their order and of their sizes."""

    def __init__(self, layer: Layer, data: Any, passes: int, prepare: Prepare):
        if not isinstance(data, Iterable):
            raise TypeError(f"`data` must be an array or an iterable of batches; got {data!r}.")
        batches = iter(data)
        if batches is data and passes > 1:
            raise ValueError(
                f"`data` is an iterator, which can be read only once, but training needs {passes} "
                "passes. Pass a list, or an object whose `__iter__` starts afresh."
            )
        self.convert = lambda batch: _checked(layer, prepare(batch) if prepare else batch)
        head, values = [], 0
        for batch in batches:
            head.append(self.convert(batch).copy())
            if (values := values + head[-1].size) >= _SAMPLE_VALUES:
                break
        if not head:
            raise ValueError("`data` holds no batches.")
        self.data, self.head, self.batch_size = data, head, len(head[0])
        self.consumed = head if batches is data else []  # An iterator will not give these again.
        self.steps = len(data) if isinstance(data, Sized) else None

    def sample(self) -> Any:
        """The examples of the first few batches."""
        return np.concatenate(fetch(self.head))

    def fingerprint(self) -> str:
        """The batches themselves may differ from one pass to the next."""
        return f"an iterable of {self.steps or 'unknown'} batches"

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        checked = itertools.chain(self.consumed, map(self.convert, self.data))
        for shape, alike in itertools.groupby(checked, key=np.shape):
            length = _chunk_length(math.prod(shape))
            # Copy at once: a loader may reuse its buffer for the next batch.
            while group := [batch.copy() for batch in itertools.islice(alike, length)]:
                padded = group + group[-1:] * (length - len(group))
                yield group[0].__array_namespace__().stack(padded), len(group)


Batches = ArrayBatches | IterableBatches
