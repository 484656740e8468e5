"""A loss function seen as stacks of layers: what a recipe works with in one step."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.trees import Mask, PyTree, is_floating, path_parts, resolve_mask, wide_dtype
from kbfgs_jax import _layers, _layouts, _sharding
from kbfgs_jax._layers import Layer
from kbfgs_jax._layouts import BlockShape, Layouts
from kbfgs_jax._sharding import AxisName, Replicas
from kbfgs_jax._statistics import LayerProbe, Probe, Reading
from kbfgs_jax._tracing import Trace

ValueFn: TypeAlias = Callable[[PyTree], jax.Array]


class Scope(NamedTuple):
    """The user's say in which leaves form layers, and over which devices the batch is spread."""

    mask: Mask | None = None
    layouts: Layouts | None = None
    axis_name: AxisName = None


class Measurement(NamedTuple):
    """One forward and backward pass over the batch."""

    loss: jax.Array  # Over all devices.
    probes: dict[str, Probe]  # By the name of the stack.


def floating(tree: PyTree, like: PyTree) -> PyTree:
    """Replaces by ``None`` each leaf that is not floating in ``like``."""
    return jax.tree.map(lambda p, x: x if is_floating(p) else None, like, tree)


def fill(tree: PyTree, like: PyTree, filler: Callable[[jax.Array], jax.Array]) -> PyTree:
    """Undoes ``floating``, with ``filler`` of the leaf in ``like`` for each one it removed."""
    leaves = iter(jax.tree.leaves(tree))
    return jax.tree.map(lambda p: next(leaves) if is_floating(p) else filler(p), like)


class Reservation:
    """The room that the state keeps for some parameters, known from their shapes and names."""

    def __init__(self, params: PyTree, scope: Scope):
        flags = resolve_mask(True if scope.mask is None else scope.mask, params)
        self.selected = jax.tree.leaves(floating(flags, params))
        params = floating(params, params)
        self.options, self.counts = _layouts.reserve(params, self.selected, scope.layouts)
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
        named, self._structure = jax.tree.flatten_with_path(floating(params, params))
        self.paths = [path_parts(path) for path, _ in named]
        self._leaves = [jnp.asarray(leaf) for _, leaf in named]
        self.shapes = [leaf.shape for leaf in self._leaves]
        self.trace = _trace(value_fn, params, self._leaves)
        self.layers = _layers.find(self.trace, self.paths, self.shapes, self.options, self.selected)
        self._replicas = Replicas.find(scope.axis_name, self._leaves)
        self._stacks: dict[str, list[Layer]] = {}
        for layer in self.layers:
            self._stacks.setdefault(str(layer.option.block), []).append(layer)
        self.blocks: dict[str, BlockShape] = {
            name: layers[0].option.block for name, layers in self._stacks.items()
        }
        members = {leaf for layer in self.layers for leaf in (layer.kernel, layer.bias)}
        self.factored = self._structure.unflatten(i in members for i in range(len(named)))
        self._sites = list(dict.fromkeys(p.site for x in self.layers for p in x.placements))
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
            spare = np.subtract(layer.option.block[:2], matrices.shape[1:])
            return jnp.pad(matrices, [(0, 0), (0, spare[0]), (0, spare[1])])

        return {name: jnp.concatenate([*map(block, stack)]) for name, stack in self._stacks.items()}

    def from_blocks(self, blocks: dict[str, jax.Array], others: PyTree) -> PyTree:
        """Undoes ``to_blocks``. Leaves outside any layer come from ``others``, as do the dtypes."""
        leaves = jax.tree.leaves(others)
        for name, layers in self._stacks.items():
            start = 0
            for kernel, bias, option, (stack, inputs, outputs), _ in layers:
                block = blocks[name][start : start + stack, :, :outputs]
                matrices = option.layout.from_matrices(block[:, :inputs], self.shapes[kernel])
                leaves[kernel] = matrices.astype(leaves[kernel].dtype)
                if bias is not None:
                    row = block[:, inputs].reshape(self.shapes[bias])
                    leaves[bias] = row.astype(leaves[bias].dtype)
                start += stack
        return jax.tree.unflatten(jax.tree.structure(others), leaves)

    def _pass(self, leaves: list[jax.Array]) -> tuple[jax.Array, list[Reading]]:
        def loss(nudges: list[jax.Array]) -> tuple[jax.Array, list]:
            value, taps = self.trace.run(leaves, dict(zip(self._sites, nudges, strict=True)))
            return self._replicas.average(value), list(taps.values())

        zeros = [_sharding.zeros_over(site.loops, site.result) for site in self._sites]
        (value, taps), gradients = jax.value_and_grad(loss, has_aux=True)(zeros)
        own = map(self._replicas.own_gradient, gradients)
        return value, [Reading(*tap, gradient) for tap, gradient in zip(taps, own, strict=True)]

    def _measure(self, params: PyTree) -> Measurement:
        pairs = zip(jax.tree.leaves(params), self._leaves, strict=True)
        leaves = [jnp.asarray(new, old.dtype) for new, old in pairs]
        value, found = _sharding.typed(self._pass, self.trace.mesh, (self._leaves,))(leaves)
        readings = dict(zip(self._sites, found, strict=True))

        def probe(layer: Layer) -> LayerProbe:
            bias = None if layer.bias is None else leaves[layer.bias]
            seen = [readings[placement.site] for placement in layer.placements]
            return LayerProbe(layer, seen, bias, self.dtype, self._replicas)

        probes = {
            name: Probe(self.blocks[name], [*map(probe, layers)], self._replicas)
            for name, layers in self._stacks.items()
        }
        return Measurement(value, probes)

    def probe(self, params: PyTree) -> dict[str, Probe]:
        """Runs this step's batch forward and backward at ``params``, with no weight gradients."""
        return self._measure(params).probes

    def begin(self, params: PyTree, share: bool) -> None:
        """Sets the present parameters, and with ``share`` runs the first pass at once.

        XLA merges that pass with the user's own, but only if it lies outside any ``lax.cond``.
        """
        self._params, self._present = params, self._measure(params) if share else None

    def measure(self) -> Measurement:
        """Returns the loss and the probes at the present parameters."""
        return self._measure(self._params) if self._present is None else self._present

    def first_pass(self) -> dict[str, Probe]:
        """Returns the probes at the present parameters."""
        return self.measure().probes


def _trace(value_fn: ValueFn, params: PyTree, leaves: list[jax.Array]) -> Trace:
    try:
        return Trace(lambda leaves: value_fn(fill(leaves, params, lambda p: p)), leaves)
    except Exception as error:
        is_hidden = lambda node: isinstance(node, optax.MaskedNode)
        if any(map(is_hidden, jax.tree.leaves(params, is_leaf=is_hidden))):
            raise ValueError(
                "`value_fn` failed on parameters that `optax.masked` or `optax.partition` has "
                "partly hidden. Pass a `value_fn` that fills in each `optax.MaskedNode` from the "
                "whole tree, or use K-BFGS's own `mask` argument."
            ) from error
        raise
