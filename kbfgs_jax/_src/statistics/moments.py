"""A layer's statistics on one batch, in the notation of the 2021 paper.

A row a is the layer's input at one position of one example, with a 1 appended if there is a
bias. Every use of a kernel adds positions. With P positions an example, ā, z̄ and ḡ are means over
all rows, A is P times the mean of aaᵀ, and G is the mean of ggᵀ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _lossax.model import Activations, BlockIndex, LayerCall, products
from _lossax.replicas import Replicas
from kbfgs_jax._src.linalg.factors import EXACT
from kbfgs_jax._src.linalg.stacks import pad_to, unstack
from kbfgs_jax._src.statistics import rows as _rows
from kbfgs_jax._src.statistics.layers import Layer
from kbfgs_jax._src.statistics.slots import BlockShape


class Rows(NamedTuple):
    """A second moment kept as rows R, scaled so that it equals RᵀR. Some rows may be zero."""

    local: jax.Array  # This device's rows: (stack, rows, size).
    # How many rows were sampled on all devices, on average: (stack, 1).
    count: np.ndarray  # type: ignore[assignment]
    replicas: Replicas

    def action(self, vectors: jax.Array, precision: lax.PrecisionLike = EXACT) -> jax.Array:
        """Multiplies vectors (stack, size) or (stack, count, size) by the moment."""
        along = jnp.einsum("s...i,sri->s...r", vectors, self.local, precision=precision)
        action = jnp.einsum("s...r,sri->s...i", along, self.local, precision=precision)
        return self.replicas.average(action)

    def diagonal(self) -> jax.Array:
        """Returns the moment's diagonal: (stack, size)."""
        return self.replicas.average(jnp.square(self.local).sum(axis=1))

    def gram(self, precision: lax.PrecisionLike = EXACT) -> jax.Array:
        """Returns the moment: (stack, size, size)."""
        return self.replicas.average(jnp.matmul(self.local.mT, self.local, precision=precision))


class InputMoment(NamedTuple):
    """What the first input factors of a stack are made from."""

    moment: jax.Array  # A: (stack, inputs, inputs), or its diagonal (stack, inputs).
    positions: jax.Array  # P: (stack, 1).


class _Sample(NamedTuple):
    """One layer's part of `Rows`. The scale is applied once, to the whole stack."""

    rows: jax.Array
    scale: np.ndarray
    counts: np.ndarray


def _is_plain(indices: np.ndarray, size: int) -> bool:
    return np.array_equal(indices.ravel(), np.arange(size))


def _take(values: jax.Array, indices: np.ndarray) -> jax.Array:
    """Returns the entries at flat `indices`, and zero at -1."""
    if _is_plain(indices, values.size):
        return values.reshape(indices.shape)
    return values.ravel().at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _put(values: jax.Array, indices: np.ndarray, shape: tuple[int, int]) -> jax.Array:
    """Sums values, given for every turn of a call's loops, into flat `indices`."""
    values = values.reshape(*values.shape[: indices.ndim - 2], *indices.shape[-2:])
    shared = tuple(axis for axis, size in enumerate(indices.shape) if size < values.shape[axis])
    values = values.sum(shared, keepdims=True)
    if not _is_plain(indices, math.prod(shape)):
        zeros = jnp.zeros(math.prod(shape), values.dtype)
        values = zeros.at[indices].add(values, mode="drop", wrap_negative_indices=False)
    return values.reshape(shape)


def _over_loops(fn: Callable[..., jax.Array], call: LayerCall) -> Callable[..., jax.Array]:
    """Maps `fn` over the call's loops, with which all its arguments lead."""
    return functools.reduce(lambda fn, _: jax.vmap(fn), call.loops, fn)


def _count_rows(
    layer: Layer, field: str, size: int, weight: Callable[[BlockIndex], float]
) -> np.ndarray:
    """Sums a weight for each call over all the turns at which it meets each index."""
    total = np.zeros(size)
    for index in layer.indices:
        indices = getattr(index, field)
        turns = math.prod(index.call.loops) // math.prod(index.matrices.shape[:-1])
        total += turns * weight(index) * np.bincount(indices[indices >= 0], minlength=size)
    return total


class LayerStatistics:
    """The statistics of one layer: sums over this device's rows, divided by their number."""

    def __init__(
        self,
        layer: Layer,
        captured: Sequence[Activations],
        bias: jax.Array | None,
        dtype: jnp.dtype,
        replicas: Replicas,
    ):
        self._layer, self._bias, self._dtype, self._replicas = layer, bias, dtype, replicas
        self._calls = list(zip(layer.indices, captured, strict=True))
        self._stack, self._inputs, self.outputs = stack, _, outputs = layer.sizes
        self.inputs = self._inputs + (bias is not None)
        # A matrix or output that no call meets has no rows; its statistics are zero.
        count = lambda *args: (
            np.maximum(_count_rows(layer, *args), 1).astype(dtype).reshape(stack, -1)
        )
        self._rows = count("matrices", stack, lambda p: p.call.rows)
        self._output_rows = count("outputs", stack * outputs, lambda p: p.call.rows)
        self.positions = count("outputs", stack * outputs, lambda p: p.call.positions).max(
            axis=1, keepdims=True
        )

    def _data(self, index: BlockIndex, seen: Activations, power: int = 1) -> jax.Array:
        if isinstance(index.call.product, products.Lookup):
            return seen.data  # Indices; a one-hot row is its own square.
        return seen.data.astype(self._dtype) ** power

    def _project(self, vectors: jax.Array, power: int = 1) -> list[jax.Array]:
        """Returns aᵀv for the rows of every call."""
        results = []
        for index, seen in self._calls:
            project = _over_loops(index.call.product.project, index.call)
            taken = _take(vectors[:, : self._inputs], index.inputs)
            taken = jnp.broadcast_to(taken, (*index.call.loops, *taken.shape[-2:]))
            result = project(self._data(index, seen, power), taken)
            if self._bias is not None:
                result += _take(vectors[:, self._inputs], index.matrices)[..., None]
            results.append(result)
        return results

    def mean(self, zeros: jax.Array, power: int = 1) -> jax.Array:
        """Returns the mean of the rows, or of their squares, in the shape of `zeros`."""
        results, transpose = jax.vjp(functools.partial(self._project, power=power), zeros)
        return transpose([jnp.ones_like(result) for result in results])[0] / self._rows

    def action(self, vectors: jax.Array) -> jax.Array:
        """Returns the mean of (aᵀv) a."""
        results, transpose = jax.vjp(self._project, vectors)
        return transpose(results)[0] / self._rows

    def _sample(
        self,
        read: Callable[[BlockIndex, Activations, jax.Array | None], tuple[jax.Array, np.ndarray]],
        size: int,
        limit: int | None,
        scale: np.ndarray,
    ) -> _Sample:
        """Gathers about `limit` rows a matrix, weighted so that RᵀR estimates the full sum."""
        splits = {p.call: self._replicas.splitting(p.call.result) for p, _ in self._calls}
        count = lambda stride: _count_rows(
            self._layer, "matrices", self._stack,
            lambda p: p.call.rows * splits[p.call].size / _rows.stride(stride, p.call),
        )  # fmt: skip
        wanted = 1 if limit is None else math.ceil(count(1).max() / limit)
        parts = []
        for index, seen in self._calls:
            chosen, weights = _rows.every(wanted, index.call, splits[index.call])
            rows, columns = read(index, seen, chosen)
            rows = rows.astype(self._dtype)
            if weights is not None:
                rows *= weights[..., None, :, None].astype(self._dtype)
            parts.append(_rows.arrange(rows, index.matrices, columns, self._stack, size))
        counts = count(wanted).astype(self._dtype)[:, None]
        return _Sample(jnp.concatenate(parts, axis=1), scale, counts)

    def input_rows(self, size: int, limit: int | None) -> _Sample:
        def read(index: BlockIndex, seen: Activations, chosen: jax.Array | None) -> tuple:
            rows = _over_loops(index.call.product.rows, index.call)(seen.data, chosen)
            columns = np.where(index.inputs < 0, -1, index.inputs % self._inputs)
            if self._bias is None:
                return rows, columns
            last = [(0, 0)] * (columns.ndim - 1) + [(0, 1)]
            rows = pad_to(rows, rows.shape[-1] + 1, fill=1)
            return rows, np.pad(columns, last, constant_values=self._inputs)

        scale = np.sqrt(self.positions / self._rows)
        return self._sample(read, size, limit, scale[..., None])

    def output_rows(self, size: int, limit: int | None) -> _Sample:
        def read(index: BlockIndex, seen: Activations, chosen: jax.Array | None) -> tuple:
            call, (groups, outputs) = index.call, index.outputs.shape[-2:]

            def pick(gradient: jax.Array, chosen: jax.Array | None) -> jax.Array:
                rows = gradient.transpose(call.row_axes + call.kept_axes).reshape(
                    -1, groups, outputs
                )
                return (rows if chosen is None else rows[chosen]).swapaxes(0, 1)

            columns = np.where(index.outputs < 0, -1, index.outputs % self.outputs)
            return _over_loops(pick, call)(seen.gradient, chosen), columns

        # An example's own gradient is the batch's times the number of examples, rows / P.
        scale = np.pad(
            np.sqrt(self._output_rows) / self.positions, [(0, 0), (0, size - self.outputs)]
        )
        return self._sample(read, size, limit, scale[:, None])

    def _collect(self, total: Callable[[LayerCall, Activations], jax.Array]) -> jax.Array:
        shape = self._stack, self.outputs
        sums = (_put(total(p.call, seen), p.outputs, shape) for p, seen in self._calls)
        return functools.reduce(jnp.add, sums).astype(self._dtype)

    def output_mean(self) -> jax.Array:
        mean = self._collect(lambda _, seen: seen.result_sum) / self._output_rows
        if self._bias is None:
            return mean
        return mean + self._bias.reshape(mean.shape).astype(mean.dtype)

    def output_gradient(self) -> jax.Array:
        def total(call: LayerCall, seen: Activations) -> jax.Array:
            axes = [len(call.loops) + axis for axis in call.row_axes]
            return seen.gradient.sum(axes, dtype=self._dtype)

        return self._collect(total)


class StackStatistics:
    """The statistics of a stack of layers. Results lead with the stack; padding holds zeros.

    Each method computes afresh, so that its work lands inside the `lax.cond` that calls it.

    Attributes:
        positions: P, of shape (stack, 1).
        inputs: The true number of inputs, with the bias, of shape (stack, 1).
        outputs: The true number of outputs, of shape (stack, 1).
    """

    def __init__(self, block: BlockShape, layers: Sequence[LayerStatistics], replicas: Replicas):
        self._block, self._layers, self._replicas = block, layers, replicas
        self.positions = np.concatenate([layer.positions for layer in layers])
        self._counts = [len(layer.positions) for layer in layers]
        column = lambda sizes: np.repeat(sizes, self._counts)[:, None].astype(self.positions.dtype)
        self.inputs = column([layer.inputs for layer in layers])
        self.outputs = column([layer.outputs for layer in layers])

    def _join(self, parts: Sequence[jax.Array], size: int) -> jax.Array:
        return self._replicas.average(jnp.concatenate([pad_to(part, size) for part in parts]))

    def _mean(self, power: int) -> jax.Array:
        zeros = lambda count: self._replicas.local(
            jnp.zeros((count, self._block.inputs), self.positions.dtype)
        )
        means = [
            layer.mean(zeros(n), power) for layer, n in zip(self._layers, self._counts, strict=True)
        ]
        return self._join(means, self._block.inputs)

    def input_mean(self) -> jax.Array:
        """Returns ā: (stack, inputs)."""
        return self._mean(power=1)

    def action(self, vectors: jax.Array) -> jax.Array:
        """Returns A v without forming A, for vectors of shape (stack, inputs)."""
        parts = unstack(self._replicas.local(vectors), self._counts)
        actions = [layer.action(part) for layer, part in zip(self._layers, parts, strict=True)]
        return self.positions * self._join(actions, self._block.inputs)

    def diagonal(self) -> jax.Array:
        """Returns the diagonal of A: (stack, inputs)."""
        return self.positions * self._mean(power=2)

    def _stack_rows(self, parts: Sequence[_Sample]) -> Rows:
        most = max(part.rows.shape[1] for part in parts)
        rows = jnp.concatenate([pad_to(part.rows, most, part.rows.shape[2]) for part in parts])
        scale = np.concatenate([part.scale for part in parts])
        return Rows(rows * scale, np.concatenate([part.counts for part in parts]), self._replicas)

    def input_rows(self, limit: int | None = None) -> Rows:
        """Returns A as rows, estimated from about `limit` of them if there are more."""
        return self._stack_rows([x.input_rows(self._block.inputs, limit) for x in self._layers])

    def output_rows(self, limit: int | None = None) -> Rows:
        """Returns G as rows, estimated from about `limit` of them if there are more."""
        return self._stack_rows([x.output_rows(self._block.outputs, limit) for x in self._layers])

    def gram(self) -> jax.Array:
        """Returns A: (stack, inputs, inputs)."""
        # One layer at a time, since a convolution's patches are far larger than its input.
        samples = (layer.input_rows(self._block.inputs, None) for layer in self._layers)
        return jnp.concatenate([self._stack_rows([sample]).gram() for sample in samples])

    def output_mean(self) -> jax.Array:
        """Returns z̄, the mean pre-activation with its bias: (stack, outputs)."""
        return self._join([layer.output_mean() for layer in self._layers], self._block.outputs)

    def output_gradient(self) -> jax.Array:
        """Returns ḡ, the mean derivative of an example's own loss by z: (stack, outputs)."""
        sums = [layer.output_gradient() for layer in self._layers]
        return self._join(sums, self._block.outputs) / self.positions
