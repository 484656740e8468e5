"""The compiled part of `fit`: one update, and a run of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from _lossax.trees import wide_dtype
from rbm_jax._src.model.base import Layer, Params, params_of, statistics
from rbm_jax._src.model.layers import RBM
from rbm_jax._src.model.stack import Stack, inputs_of
from rbm_jax._src.sampling.gibbs import impute
from rbm_jax._src.sampling.samplers import Sampler, init_chains, step_chains
from rbm_jax._src.training import coordinates
from rbm_jax._src.training.coordinates import Coordinates, Offsets
from rbm_jax._src.training.devices import split_rows
from rbm_jax._src.training.loss import Sparsity, summed_loss

Layers = tuple[Layer, ...]
AllParams = tuple[Params, ...]

_ADAM = optax.adam(1.0)
_OFFSET_RATE = 0.01  # How fast the centering offsets follow the data,
_DRIFT_RATE = 0.2  # and the codes of a layer that is still learning.
_LOGGED_EXAMPLES = 12


class TrainState(NamedTuple):
    """All that a run needs to carry on. Each tuple has an entry for each layer in training."""

    params: AllParams  # In float32 or wider, so that small steps are not rounded away.
    opt_state: optax.OptState
    chains: tuple[Any, ...]
    offsets: tuple[Offsets, ...]
    step: jax.Array  # Updates so far, int32. It stops at the first that is not finite.
    moves: AllParams | None  # Under a user's optimizer: `track_frozen` of all but the kernel.


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What is static about a run. Equal trainers share their compiled programs.

    Its methods take `below`, the frozen layers under those in training.
    """

    graphs: tuple[nnx.GraphDef, ...]
    coupling: float
    samplers: tuple[Sampler, ...]
    optimizer: optax.GradientTransformationExtraArgs | None  # None is Adam at the given `rates`.
    centering: bool
    sparsity: Sparsity | None = None
    missing: bool = False  # Whether batches have NaN for unknown entries.
    natural_units: bool = True  # The optimizer's moments in a version-1 checkpoint are not in them.

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def init(
        self,
        params: AllParams,
        below: Layers,
        sample: jax.Array,
        batch_size: int,
        key: jax.Array,
    ) -> TrainState:
        """The first state. New layers take their visible biases from `sample`."""
        params = jax.tree.map(lambda p: jnp.array(p, wide_dtype(p)), params)
        layers = self.layers(params)
        inputs = self._inputs(layers, below, sample, key)[len(below) :]
        if not below:  # Statistics leave unknown entries out.
            inputs[0] = layers[0].as_visible(sample)
        params = tuple(map(_started, layers, inputs))
        layers = self.layers(params)
        inputs = self._inputs(layers, below, sample[:batch_size], key)[len(below) :]
        unknown = lambda own: {
            k: jnp.zeros_like(p, jnp.int8) for k, p in own.items() if k != "kernel"
        }
        offsets = tuple(map(coordinates.batch_means, layers, inputs))
        point = tuple(map(Coordinates.point, self._coordinates(layers, offsets)))
        return TrainState(
            params=params,
            opt_state=(self.optimizer or _ADAM).init(point),
            chains=init_chains(self.samplers, layers, inputs, key),
            offsets=offsets,
            step=jnp.zeros((), jnp.int32),
            moves=tuple(map(unknown, params)) if self.optimizer else None,
        )

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def run(
        self,
        state: TrainState,
        below: Layers,
        batches: jax.Array,
        rates: jax.Array,
        count: int | None,
        key: jax.Array,
    ) -> tuple[TrainState, jax.Array]:
        """Trains on the first `count` batches, or on all, and returns their summed loss too.

        `rates` scales the update of each step and layer.
        """

        def body(i: jax.Array, carry: tuple[TrainState, jax.Array]) -> tuple[TrainState, jax.Array]:
            state, loss = self.step(carry[0], below, batches[i], rates[i], key)
            total = carry[1] + loss.astype(jnp.float32)
            return state._replace(step=state.step + jnp.isfinite(total)), total

        stop = len(batches) if count is None else count
        return jax.lax.fori_loop(0, stop, body, (state, jnp.zeros((), jnp.float32)))

    def step(
        self, state: TrainState, below: Layers, v: jax.Array, rates: jax.Array, key: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        """One update, and an estimate of the loss before it."""
        layers, key = self.layers(state.params), jax.random.fold_in(key, state.step)
        inputs = self._inputs(layers, below, v, key)[len(below) :]
        negatives, chains = step_chains(self.samplers, layers, inputs, key, state.chains)

        def loss(params: AllParams) -> jax.Array:
            layers = self.layers(params)
            coupled = inputs_of(layers, inputs[0], self.coupling)
            return summed_loss(layers, coupled, negatives, self.sparsity)

        # The gradient does not need the loss's value, whose logarithms are a fifth of the work.
        few = jax.tree.map(lambda x: x[:: max(1, len(v) // _LOGGED_EXAMPLES)], (inputs, negatives))
        state = self._descend(state._replace(chains=chains), loss, inputs, rates)
        return state, summed_loss(layers, *few)

    @functools.partial(jax.jit, static_argnums=0)
    def measure(
        self, params: AllParams, below: Layers, v: jax.Array, key: jax.Array
    ) -> dict[str, jax.Array]:
        """How well `v` is reconstructed, how much its codes vary, and whether all is finite."""
        layers = self.layers(params)
        inputs = self._inputs(layers, below, v, key)
        error = (Stack(*below, *layers).reconstruct(inputs[0]) - inputs[0]) ** 2
        codes = [layer(x) for layer, x in zip(layers, inputs[len(below) :], strict=True)]
        return {
            "reconstruction_error": error.mean(),
            "code_variance": jnp.stack([code.var(0).mean() for code in codes]),
            "finite": jnp.stack([jnp.isfinite(p).all() for p in jax.tree.leaves(params)]).all(),
        }

    def layers(self, params: AllParams) -> Layers:
        """The layers in training, with these parameters."""
        return tuple(map(nnx.merge, self.graphs, params))

    def _descend(
        self,
        state: TrainState,
        loss: Callable[[AllParams], jax.Array],
        inputs: list[jax.Array],
        rates: jax.Array,
    ) -> TrainState:
        """Hands the optimizer the loss in centered coordinates and natural units."""
        layers, offsets = self.layers(state.params), state.offsets
        # A convolution's biases are shared by all positions, and keep up by themselves.
        drifts = [i > 0 and isinstance(layer, RBM) for i, layer in enumerate(layers)]
        if self.centering:
            means = tuple(map(coordinates.batch_means, layers, inputs))
            speeds = [_DRIFT_RATE if drifting else _OFFSET_RATE for drifting in drifts]
            offsets = tuple(map(optax.incremental_update, means, offsets, speeds))

        frames = self._coordinates(layers, offsets, state.moves, least=0)
        value_fn = lambda point: loss(tuple(map(Coordinates.params_at, frames, point)))
        value, grads = jax.value_and_grad(loss)(state.params)
        grads = tuple(map(Coordinates.gradient, frames, grads))
        point = tuple(map(Coordinates.point, frames))
        updates, opt_state = (self.optimizer or _ADAM).update(
            grads, state.opt_state, point, value=value, grad=grads, value_fn=value_fn
        )
        moves = state.moves and coordinates.track_frozen(state.moves, grads, updates)
        # Only a bias that the optimizer is known to move follows the kernel.
        frames = self._coordinates(layers, offsets, moves, least=1)
        earlier = [
            old if drifting else None for old, drifting in zip(state.offsets, drifts, strict=True)
        ]
        steps = map(Coordinates.plain_step, frames, map(optax.tree.scale, rates, updates), earlier)
        params = optax.apply_updates(state.params, tuple(steps))
        return TrainState(params, opt_state, state.chains, offsets, state.step, moves)

    def _coordinates(
        self,
        layers: Layers,
        offsets: tuple[Offsets, ...],
        moves: AllParams | None = None,
        least: int = 0,
    ) -> list[Coordinates]:
        """Each layer's, in which the biases whose `moves` are at least `least` are centered."""
        found = []
        for i, layer in enumerate(layers):
            units = coordinates.natural_units(layer) if self.natural_units else {}
            if self.natural_units and self.optimizer is None:  # A user's rate means what it says.
                units["kernel"] = coordinates.kernel_unit(layer)
            free = jax.tree.map(lambda m: m >= least, moves[i]) if moves else None
            found.append(Coordinates(layer, units, offsets[i] if self.centering else None, free))
        return found

    def _inputs(
        self, layers: Layers, below: Layers, v: jax.Array, key: jax.Array
    ) -> list[jax.Array]:
        """What each layer sees, from the lowest of `below` up."""
        every = (*below, *layers)
        v = split_rows(every[0].as_visible(v).astype(wide_dtype(every[0].kernel[...])))
        if self.missing:
            v = impute(every[0], jax.random.fold_in(key, 2**31), v)
        return inputs_of(every, v)


def _started(layer: Layer, v: jax.Array) -> Params:
    params, new = params_of(layer), ~layer.visible_bias[...].any()
    return params | {
        k: jnp.where(new, found, params[k]) for k, found in statistics(layer, v).items()
    }
