"""A loss function seen as stacks of layers: what a method works with in one step."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _lossax import model
from _lossax.replicas import AxisName, Replicas
from _lossax.trees import PyTree, floating
from kbfgs_jax._src.linalg.factors import Dense
from kbfgs_jax._src.linalg.stacks import pad_to, unstack
from kbfgs_jax._src.statistics import passes, sharding
from kbfgs_jax._src.statistics.layers import Layer, find
from kbfgs_jax._src.statistics.moments import InputMoment, LayerStatistics, StackStatistics
from kbfgs_jax._src.statistics.passes import DescribedLoss, RecordedLoss, ValueFn
from kbfgs_jax._src.statistics.slots import Slots

T = TypeVar("T")


class Network:
    """The layers of a loss function. Its trees are the parameters' with floating leaves only.

    Layers form a stack if they have one block shape and learn from the same source.

    Attributes:
        slots: What the state reserves.
        leaves: The floating leaves that the loss was traced on.
        trace: The traced loss.
        layers: The kernels with factors.
        others: The numbers of the leaves that are in no layer.
        blocks: The block shape of each stack, by its name.
    """

    def __init__(
        self,
        value_fn: ValueFn,
        params: PyTree,
        slots: Slots,
        axis_name: AxisName = None,
        gradients: PyTree = None,
        by_gradient: bool = False,
    ):
        self.slots = slots
        self.leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(floating(params, params))]
        self._recorded = None
        if isinstance(value_fn, RecordedLoss) and value_fn.is_at(params):
            self._recorded, self.trace = value_fn, value_fn.trace
        else:
            self.trace = passes.trace_loss(lambda p: (value_fn(p), None), params)
        found = Replicas.find(axis_name, self.leaves, self.trace.body.program, gradients)
        self._replicas = found.whole("K-BFGS")
        self.layers = find(self.trace, slots, by_gradient)
        members = {leaf for layer in self.layers for leaf in (layer.kernel, layer.bias)}
        self.others = [i for i in range(len(self.leaves)) if i not in members]
        self._stacks: dict[str, list[Layer]] = {}
        for layer in self.layers:
            name = str(layer.option.block) + "_by_gradient" * (not layer.captured)
            self._stacks.setdefault(name, []).append(layer)
        self.blocks = {name: layers[0].option.block for name, layers in self._stacks.items()}
        captured = (layer for layer in self.layers if layer.captured)
        self._calls = list(dict.fromkeys(x.call for layer in captured for x in layer.indices))
        self._params: PyTree = self.leaves
        self._present: dict[str, StackStatistics] | None = None
        if isinstance(value_fn, DescribedLoss):
            value_fn.networks.append(self)

    def _places(self, name: str) -> np.ndarray:
        return np.concatenate([layer.option.slots for layer in self._stacks[name]])

    def take(self, stored: dict[str, T]) -> dict[str, T]:
        """Returns each stack's part of a field of the state, which goes by block shape."""

        def part(name: str) -> T:
            places = self._places(name)
            pick = lambda x: x if len(x) == len(places) else x[places]
            return jax.tree.map(pick, stored[str(self.blocks[name])])

        return {name: part(name) for name in self.blocks}

    def put(self, stored: dict[str, T], parts: dict[str, T]) -> dict[str, T]:
        """Undoes `take`. The slots that no layer uses stay as they are."""
        for name, part in parts.items():
            places, block = self._places(name), str(self.blocks[name])
            place = lambda x, y, at=places: (
                y if len(x) == len(at) else x.at[at].set(y.astype(x.dtype))
            )
            stored = stored | {block: jax.tree.map(place, stored[block], part)}
        return stored

    def to_blocks(self, tree: PyTree) -> dict[str, jax.Array]:
        """Gathers kernels and biases as zero-padded stacks of shape (stack, inputs, outputs)."""
        leaves = jax.tree.leaves(tree)

        def block(layer: Layer) -> jax.Array:
            matrices = layer.option.layout.to_matrices(leaves[layer.kernel]).astype(
                self.slots.dtype
            )
            if layer.bias is not None:
                row = leaves[layer.bias].reshape(len(matrices), 1, -1).astype(self.slots.dtype)
                matrices = jnp.concatenate([matrices, row], axis=1)
            return pad_to(matrices, *layer.option.block[:2])

        return {name: jnp.concatenate([*map(block, stack)]) for name, stack in self._stacks.items()}

    def _from_block(self, layer: Layer, block: jax.Array) -> Iterator[tuple[int, jax.Array]]:
        kernel, bias, option, (stack, inputs, outputs), *_ = layer
        rows = lambda start, stop: lax.slice(block, (0, start, 0), (stack, stop, outputs))
        yield kernel, option.layout.from_matrices(rows(0, inputs), self.leaves[kernel].shape)
        if bias is not None:
            yield bias, rows(inputs, inputs + 1).reshape(self.leaves[bias].shape)

    def from_blocks(self, blocks: dict[str, jax.Array], others: PyTree) -> PyTree:
        """Undoes `to_blocks`. Leaves outside any layer come from `others`, as do the dtypes."""
        leaves = jax.tree.leaves(others)
        for name, layers in self._stacks.items():
            parts = unstack(blocks[name], [layer.sizes[0] for layer in layers])
            for layer, block in zip(layers, parts, strict=True):
                for leaf, value in self._from_block(layer, block):
                    leaves[leaf] = value.astype(leaves[leaf].dtype)
        return jax.tree.unflatten(jax.tree.structure(others), leaves)

    def _capture(self, leaves: list[jax.Array], recorded: RecordedLoss | None) -> list:
        if recorded is None:
            (value, _), captured, _ = model.capture(self.trace, leaves, self._calls)
        else:
            value, captured = recorded.value, [recorded.captured[call] for call in self._calls]
        own = lambda seen: self._replicas.own_gradient(seen.gradient, value)
        return [seen._replace(gradient=own(seen)) for seen in captured]

    def statistics_at(
        self, params: PyTree, recorded: RecordedLoss | None = None
    ) -> dict[str, StackStatistics]:
        """Runs this step's batch forward and backward at `params`, for the captured stacks."""
        if not self._calls:
            return {}
        pairs = zip(jax.tree.leaves(params), self.leaves, strict=True)
        leaves = [jnp.asarray(new, old.dtype) for new, old in pairs]
        run = functools.partial(self._capture, recorded=recorded)
        found = sharding.typed(run, self.trace.mesh, (self.leaves,))(leaves)
        captured = dict(zip(self._calls, found, strict=True))

        def of_layer(layer: Layer) -> LayerStatistics:
            bias = None if layer.bias is None else leaves[layer.bias]
            seen = [captured[index.call] for index in layer.indices]
            return LayerStatistics(layer, seen, bias, self.slots.dtype, self._replicas)

        return {
            name: StackStatistics(self.blocks[name], [*map(of_layer, layers)], self._replicas)
            for name, layers in self._stacks.items()
            if layers[0].captured
        }

    def begin(self, params: PyTree) -> None:
        """Sets the present parameters, and captures at once if that can come for free.

        XLA merges the pass with the user's own only if it lies outside any `lax.cond`.
        """
        free = self._recorded is not None or self.trace.merges
        self._params = params
        self._present = self.statistics_at(params, self._recorded) if free else None

    def statistics(self) -> dict[str, StackStatistics]:
        """Returns the statistics at the present parameters."""
        return self.statistics_at(self._params) if self._present is None else self._present

    def input_moments(self, curvature: dict[str, Any]) -> dict[str, InputMoment]:
        """Returns A for each stack whose stored input factor is dense, and else its diagonal."""

        def measure(name: str, statistics: StackStatistics) -> InputMoment:
            dense = isinstance(curvature[str(self.blocks[name])].inputs, Dense)
            moment = statistics.gram() if dense else statistics.diagonal()
            return InputMoment(moment, jnp.asarray(statistics.positions))

        return {name: measure(name, found) for name, found in self.statistics().items()}
