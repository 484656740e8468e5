"""Cutting an array, or an iterable of batches, into chunks of one shape for the compiled loop."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np

from _lossax.checks import as_array, check_count, is_sparse
from _lossax.sharding import fetch
from rbm_jax._src.model.base import Layer
from rbm_jax._src.training.devices import replicate
from rbm_jax._src.training.loss import as_shares

_CHUNK_VALUES = 2**22  # Bounds the copy of the data that is in flight: 16 MB in float32.
_CHUNK_BATCHES = 50  # Enough to hide the cost of a call.
_SAMPLE_VALUES = 2**22  # For the first biases: over 5,000 MNIST digits.

Prepare = Callable[[Any], Any] | None
Chunk = tuple[Any, int]  # Stacked batches, and how many of them are not padding.


def is_array(data: Any) -> bool:
    """Whether `data` is a container of examples, rather than an iterable of batches."""
    return hasattr(data, "__array__") or is_sparse(data)


def _chunk_length(batch_values: int) -> int:
    return max(1, min(_CHUNK_BATCHES, _CHUNK_VALUES // batch_values))


def _array(examples: Any, name: str = "`data`", keep_sparse: bool = False) -> Any:
    """Leaves host data where they are, so that a memory map is never copied whole."""
    examples = as_array(examples, name, keep_sparse=keep_sparse)
    return replicate(examples) if isinstance(examples, jax.Array) else examples


def _check_shape(layer: Layer, shape: tuple[int, ...]) -> None:
    if len(layer.batched_shape(shape, "data")) != len(layer.visible_shape) + 1 or not shape[0]:
        raise ValueError(
            f"`data` must be an array of one or more examples of shape {layer.visible_shape}, or "
            f"an iterable of such arrays; got an array of shape {shape}."
        )


def _checked(layer: Layer, examples: Any) -> Any:
    if isinstance(examples, dict) or (
        isinstance(examples, tuple | list) and len({np.shape(part) for part in examples}) > 1
    ):
        raise TypeError(
            f"A batch of `data` is a {type(examples).__name__} of several arrays, as if with "
            "labels. Pick out the examples, as with `prepare=lambda batch: batch[0]`."
        )
    examples = _array(examples)
    _check_shape(layer, examples.shape)
    layer.check(examples, "data")
    return examples


class ArrayBatches:
    """An array, shuffled anew in each epoch. The last batch is filled from the epoch's start.

    With `weights`, an epoch holds each example in proportion to its weight, rounded up or down at
    random. Entries that are not `known` become NaN.
    """

    def __init__(
        self,
        layer: Layer,
        data: Any,
        batch_size: int,
        seed: list[int],
        prepare: Prepare = None,
        weights: Any = None,
        known: Any = None,
    ):
        check_count("batch_size", batch_size)
        self.layer, self.seed, self.prepare = layer, seed, prepare
        self.data = _array(data, keep_sparse=True)
        self.count = self.data.shape[0] if self.data.shape else 0
        if not (prepare and self.count):
            _check_shape(layer, self.data.shape)
        self.shares = (
            None
            if weights is None
            else as_shares(fetch(as_array(weights, "`weights`")), self.count)
        )
        self.known = None if known is None else self._mask(known)
        self.checked = prepare is None and known is None and not is_sparse(self.data)
        if self.checked:
            layer.check(self.data, "data")
        self.batch_size = min(batch_size, self.count)
        self.steps: int | None = math.ceil(self.count / self.batch_size)

    def sample(self) -> Any:
        """Examples from all over the data, at least a batch of them."""
        count = max(self.batch_size, _SAMPLE_VALUES // math.prod(self.layer.state_shape))
        return self._take(self._order(self.seed)[:count])

    def one_pass(self) -> Iterator[Any]:
        """The model's inputs in their stored order, some at a time."""
        size = max(1, _CHUNK_VALUES // math.prod(self.layer.visible_shape))
        for start in range(0, self.count, size):
            yield fetch(self._take(np.arange(start, min(start + size, self.count))))

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        order = self._order([*self.seed, epoch + 1])
        length = _chunk_length(self.batch_size * math.prod(self.layer.visible_shape))
        offsets = np.arange(length * self.batch_size).reshape(length, -1)
        for start in range(0, len(order), offsets.size):
            count = min(length, math.ceil((len(order) - start) / self.batch_size))
            yield self._take(order.take(start + offsets, mode="wrap")), count

    def _order(self, seed: list[int]) -> np.ndarray:
        rng = np.random.default_rng(seed)
        order = rng.permutation(self.count)
        if self.shares is None:
            return order
        cumulative = np.cumsum(self.shares[order])
        points = (np.arange(self.count) + 1 - rng.random()) / self.count * cumulative[-1]
        return rng.permutation(order[np.searchsorted(cumulative, points)])

    def _mask(self, known: Any) -> Any:
        known = as_array(known, "`known`", keep_sparse=True)
        try:
            if is_sparse(known) and known.shape == self.data.shape:
                return known
            return np.broadcast_to(fetch(as_array(known, "`known`")), self.data.shape)
        except ValueError:
            raise ValueError(
                f"`known` must broadcast to the shape of `data`, {self.data.shape}; got "
                f"{known.shape}."
            ) from None

    def _take(self, rows: np.ndarray) -> Any:
        if self.checked:
            return self.data[rows]
        examples = _array(self.data[rows.ravel()])
        examples = _array(self.prepare(examples)) if self.prepare else examples
        if self.known is None:
            examples = _checked(self.layer, examples)
        else:
            known = as_array(self.known[rows.ravel()], "`known`").reshape(examples.shape) != 0
            examples = _checked(self.layer, np.where(known, fetch(examples), 0))
            examples = np.where(known, examples, np.float32(np.nan))
        return examples.reshape(*rows.shape, *examples.shape[1:])


class IterableBatches:
    """Batches as the user gives them, in their order and of their sizes."""

    def __init__(self, layer: Layer, data: Any, passes: int, prepare: Prepare, survey: bool):
        """With `survey`, `sample` comes from a whole pass, since data may be sorted by class."""
        if not isinstance(data, Iterable):
            raise TypeError(f"`data` must be an array or an iterable of batches; got {data!r}.")
        batches = iter(data)
        self.once = batches is data
        if self.once and passes > 1:
            raise ValueError(
                f"`data` is an iterator, which can be read only once, but training needs {passes} "
                "passes. Pass a list, or an object whose `__iter__` starts afresh."
            )
        self.convert = lambda batch: _checked(layer, prepare(batch) if prepare else batch)
        self.kept, stride = list[Any](), 1
        for index, batch in enumerate(batches):
            if index % stride:
                continue
            self.kept.append(self.convert(batch).copy())
            if len(self.kept) * self.kept[0].size * layer.visible.width >= _SAMPLE_VALUES:
                if self.once or not survey:
                    break
                if len(self.kept) > 8:  # Even the largest batches come from several places.
                    self.kept, stride = self.kept[::2], 2 * stride
        if not self.kept:
            raise ValueError("`data` holds no batches.")
        self.data, self.batch_size = data, len(self.kept[0])
        self.steps = len(data) if isinstance(data, Sized) else None

    def sample(self) -> Any:
        """The examples of some batches, the first among them."""
        return np.concatenate(fetch(self.kept))

    def one_pass(self) -> Iterator[Any]:
        """The model's inputs; of an iterator, only those that were read ahead."""
        return map(fetch, self.kept if self.once else map(self.convert, self.data))

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        # An iterator will not give the batches that were read ahead again.
        checked = itertools.chain(self.kept if self.once else [], map(self.convert, self.data))
        for shape, alike in itertools.groupby(checked, key=np.shape):
            length = _chunk_length(math.prod(shape))
            # Copy at once: a loader may reuse its buffer for the next batch.
            while group := [batch.copy() for batch in itertools.islice(alike, length)]:
                padded = group + group[-1:] * (length - len(group))
                yield group[0].__array_namespace__().stack(padded), len(group)


Batches = ArrayBatches | IterableBatches
