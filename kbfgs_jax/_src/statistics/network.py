"""A loss function seen as stacks of layers: what a recipe works with in one step."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _lossax import model
from _lossax.replicas import AxisName, Replicas
from _lossax.trees import Mask, PyTree, floating, named_leaves, paths, resolve_mask, wide_dtype
from kbfgs_jax._src.linalg.stacks import pad_to, unstack
from kbfgs_jax._src.statistics import passes, sharding
from kbfgs_jax._src.statistics.layers import Layer, find
from kbfgs_jax._src.statistics.moments import LayerProbe, Probe
from kbfgs_jax._src.statistics.passes import RecordedLoss, ValueFn
from kbfgs_jax._src.statistics.slots import BlockShape, Layouts, reserve


class Scope(NamedTuple):
    """The user's say in which leaves form layers, and over which devices the batch is spread."""

    mask: Mask | None = None
    layouts: Layouts | None = None
    axis_name: AxisName = None


class Measurement(NamedTuple):
    """One forward and backward pass over the batch."""

    loss: jax.Array  # Over all devices.
    probes: dict[str, Probe]  # By the name of the stack.


class Reservation:
    """The room that the state keeps for some parameters, known from their shapes and names."""

    def __init__(self, params: PyTree, scope: Scope):
        for name, leaf in named_leaves(params):
            if jnp.iscomplexobj(leaf):
                raise TypeError(f"K-BFGS needs real parameters; store {name} as two real leaves.")
        flags = resolve_mask(True if scope.mask is None else scope.mask, params)
        self.selected = jax.tree.leaves(floating(flags, params))
        params = floating(params, params)
        self.options, self.counts = reserve(params, self.selected, scope.layouts)
        dtypes = map(wide_dtype, jax.tree.leaves(params))
        self.dtype = functools.reduce(jnp.promote_types, dtypes, jnp.dtype("float32"))


class Network(Reservation):
    """The layers of a loss function. Its trees are the parameters' with floating leaves only.

    Attributes:
        blocks: The shape of each stack of layers, by its name in the state.
        factored: A tree of Python booleans: whether each leaf is part of a layer.
    """

    def __init__(self, value_fn: ValueFn, params: PyTree, scope: Scope):
        super().__init__(params, scope)
        named, structure = jax.tree.flatten(floating(params, params))
        self.paths = paths(floating(params, params))
        self.roles = [leaf.role for leaf in model.read(floating(params, params))]
        self._leaves = [jnp.asarray(leaf) for leaf in named]
        self.shapes = [leaf.shape for leaf in self._leaves]
        self._recorded = None
        if isinstance(value_fn, RecordedLoss) and value_fn.is_at(params):
            self._recorded, self.trace = value_fn, value_fn.trace
        else:
            self.trace = passes.trace_loss(lambda p: (value_fn(p), None), params)
        self.layers = find(self.trace, self.paths, self.shapes, self.options, self.selected)
        found = Replicas.find(scope.axis_name, self._leaves, self.trace.body.program)
        self._replicas = found.whole("K-BFGS")
        self._stacks: dict[str, list[Layer]] = {}
        for layer in self.layers:
            self._stacks.setdefault(str(layer.option.block), []).append(layer)
        self.blocks: dict[str, BlockShape] = {
            name: layers[0].option.block for name, layers in self._stacks.items()
        }
        members = {leaf for layer in self.layers for leaf in (layer.kernel, layer.bias)}
        self.factored = jax.tree.unflatten(structure, [i in members for i in range(len(named))])
        self._calls = list(dict.fromkeys(p.call for x in self.layers for p in x.indices))
        self._params: PyTree = self._leaves
        self._present: Measurement | None = None

    def slots(self, name: str) -> np.ndarray:
        """Returns where the layers of a stack lie among the slots reserved for its shape."""
        return np.concatenate([layer.option.slots for layer in self._stacks[name]])

    def to_blocks(self, tree: PyTree) -> dict[str, jax.Array]:
        """Gathers kernels and biases as zero-padded stacks of shape (stack, inputs, outputs)."""
        leaves = jax.tree.leaves(tree)

        def block(layer: Layer) -> jax.Array:
            matrices = layer.option.layout.to_matrices(leaves[layer.kernel]).astype(self.dtype)
            if layer.bias is not None:
                row = leaves[layer.bias].reshape(len(matrices), 1, -1).astype(self.dtype)
                matrices = jnp.concatenate([matrices, row], axis=1)
            return pad_to(matrices, *layer.option.block[:2])

        return {name: jnp.concatenate([*map(block, stack)]) for name, stack in self._stacks.items()}

    def _from_block(self, layer: Layer, block: jax.Array) -> Iterator[tuple[int, jax.Array]]:
        kernel, bias, option, (stack, inputs, outputs), _ = layer
        rows = lambda start, stop: lax.slice(block, (0, start, 0), (stack, stop, outputs))
        yield kernel, option.layout.from_matrices(rows(0, inputs), self.shapes[kernel])
        if bias is not None:
            yield bias, rows(inputs, inputs + 1).reshape(self.shapes[bias])

    def from_blocks(self, blocks: dict[str, jax.Array], others: PyTree) -> PyTree:
        """Undoes `to_blocks`. Leaves outside any layer come from `others`, as do the dtypes."""
        leaves = jax.tree.leaves(others)
        for name, layers in self._stacks.items():
            parts = unstack(blocks[name], [layer.sizes[0] for layer in layers])
            for layer, block in zip(layers, parts, strict=True):
                for leaf, value in self._from_block(layer, block):
                    leaves[leaf] = value.astype(leaves[leaf].dtype)
        return jax.tree.unflatten(jax.tree.structure(others), leaves)

    def _pass(self, leaves: list[jax.Array], recorded: RecordedLoss | None) -> tuple:
        if recorded is None:
            (value, _), captured, _ = model.capture(self.trace, leaves, self._calls)
        else:
            value, captured = recorded.value, [recorded.captured[call] for call in self._calls]
        own = lambda seen: self._replicas.own_gradient(seen.gradient, value)
        return self._replicas.average(value), [x._replace(gradient=own(x)) for x in captured]

    def _measure(self, params: PyTree, recorded: RecordedLoss | None = None) -> Measurement:
        pairs = zip(jax.tree.leaves(params), self._leaves, strict=True)
        leaves = [jnp.asarray(new, old.dtype) for new, old in pairs]
        run = functools.partial(self._pass, recorded=recorded)
        value, found = sharding.typed(run, self.trace.mesh, (self._leaves,))(leaves)
        captured = dict(zip(self._calls, found, strict=True))

        def probe(layer: Layer) -> LayerProbe:
            bias = None if layer.bias is None else leaves[layer.bias]
            seen = [captured[index.call] for index in layer.indices]
            return LayerProbe(layer, seen, bias, self.dtype, self._replicas)

        probes = {
            name: Probe(self.blocks[name], [*map(probe, layers)], self._replicas)
            for name, layers in self._stacks.items()
        }
        return Measurement(value, probes)

    def probe(self, params: PyTree) -> dict[str, Probe]:
        """Runs this step's batch forward and backward at `params`, with no weight gradients."""
        return self._measure(params).probes

    def begin(self, params: PyTree) -> None:
        """Sets the present parameters, and runs the first pass at once if it can come for free.

        XLA merges that pass with the user's own only if it lies outside any `lax.cond`.
        """
        free = self._recorded is not None or self.trace.merges
        self._params = params
        self._present = self._measure(params, self._recorded) if free else None

    def measure(self) -> Measurement:
        """Returns the loss and the probes at the present parameters."""
        return self._measure(self._params) if self._present is None else self._present

    def first_pass(self) -> dict[str, Probe]:
        """Returns the probes at the present parameters."""
        return self.measure().probes
