"""The compiled part of `fit`: one update, and a run of them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from _lossax.trees import wide_dtype
from rbm_jax._src.model.base import Layer, statistics
from rbm_jax._src.model.layers import RBM
from rbm_jax._src.model.stack import Stack, inputs_of
from rbm_jax._src.model.units import as_float
from rbm_jax._src.sampling.samplers import Sampler, init_chains, step_chains
from rbm_jax._src.training.devices import split_rows
from rbm_jax._src.training.loss import summed_loss

Params = dict[str, jax.Array]

_OFFSET_RATE = 0.01  # How fast the centering offsets follow the data,
_DRIFT_RATE = 0.2  # and the codes of a layer that is still learning.
_LOGGED_EXAMPLES = 12


class Offsets(NamedTuple):
    """Running means of a layer's inputs and hidden means, shaped like one example of each."""

    visible: jax.Array
    hidden: jax.Array


class TrainState(NamedTuple):
    """All that a run needs to carry on. Each tuple has an entry for each layer in training."""

    params: tuple[Params, ...]  # In float32 or wider, so that small steps are not rounded away.
    opt_state: optax.OptState
    chains: tuple[Any, ...]
    offsets: tuple[Offsets, ...]
    step: jax.Array  # Updates so far, int32. It stops at the first that is not finite.


def params_of(layer: Layer) -> Params:
    """A layer's parameters as a plain dictionary."""
    return nnx.to_pure_dict(nnx.state(layer))


def centered_gradient(layer: Layer, offsets: Offsets, grads: Params) -> Params:
    """The gradient in coordinates where the energy sees `v` and `h` minus their means."""
    _, transpose = jax.vjp(functools.partial(_bias_shifts, layer, offsets), grads["kernel"])
    (shift,) = transpose({name: grads[name] for name in ("visible_bias", "hidden_bias")})
    return grads | {"kernel": grads["kernel"] - shift}


def uncentered_step(layer: Layer, offsets: Offsets, step: Params) -> Params:
    """Takes a step in centered coordinates back to the plain parameters."""
    shifts = _bias_shifts(layer, offsets, step["kernel"])
    return step | {name: step[name] - shift for name, shift in shifts.items()}


def moved_along(layer: Layer, old: Offsets, new: Offsets, params: Params) -> Params:
    """Moves a layer with the mean of its inputs, so that it models deviations from it as before.

    The codes of a layer in training drift faster than the biases above them can learn. The hidden
    units there would take up the difference, saturate, and give one code for every example.
    """
    base = lambda x: layer.visible.pre_activation_for(layer.per_channel_mean(x.visible))
    drive = layer.per_channel_mean(layer.up(new.visible - old.visible))
    return params | {
        "visible_bias": params["visible_bias"] + base(new) - base(old),
        "hidden_bias": params["hidden_bias"] - drive,
    }


def _bias_shifts(layer: Layer, offsets: Offsets, kernel: jax.Array) -> Params:
    # Positions share a convolution's bias, so it takes their mean shift. Any linear change of
    # coordinates leaves the optimum where it is.
    return {
        "visible_bias": layer.per_channel_mean(layer.down(offsets.hidden, kernel)),
        "hidden_bias": layer.per_channel_mean(layer.up(offsets.visible, kernel)),
    }


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What is static about a run. Equal trainers share their compiled programs.

    Its methods take `below`, the frozen layers under those in training.
    """

    graphs: tuple[nnx.GraphDef, ...]
    coupling: float
    samplers: tuple[Sampler, ...]
    optimizer: optax.GradientTransformation
    centering: bool

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def init(
        self,
        params: tuple[Params, ...],
        below: tuple[Layer, ...],
        sample: jax.Array,
        batch_size: int,
        key: jax.Array,
    ) -> TrainState:
        """The first state. New layers take their visible biases from `sample`."""
        params = jax.tree.map(lambda p: jnp.array(p, wide_dtype(p)), params)
        layers = self.layers(params)
        params = tuple(map(_started, layers, self._inputs(layers, below, sample)))
        layers = self.layers(params)
        inputs = self._inputs(layers, below, sample[:batch_size])
        return TrainState(
            params=params,
            opt_state=self.optimizer.init(params),
            chains=init_chains(self.samplers, layers, inputs, key),
            offsets=tuple(map(_batch_means, layers, inputs)),
            step=jnp.zeros((), jnp.int32),
        )

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def run(
        self,
        state: TrainState,
        below: tuple[Layer, ...],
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
        self,
        state: TrainState,
        below: tuple[Layer, ...],
        v: jax.Array,
        rates: jax.Array,
        key: jax.Array,
    ) -> tuple[TrainState, jax.Array]:
        """One update, and an estimate of the loss before it."""
        layers = self.layers(state.params)
        inputs = self._inputs(layers, below, v)
        key = jax.random.fold_in(key, state.step)
        negatives, chains = step_chains(self.samplers, layers, inputs, key, state.chains)

        def value_fn(params: tuple[Params, ...]) -> jax.Array:
            layers = self.layers(params)
            return summed_loss(layers, inputs_of(layers, inputs[0], self.coupling), negatives)

        grads = jax.grad(value_fn)(state.params)
        # The gradient does not need the loss's value, whose logarithms are a fifth of the work.
        loss = summed_loss(layers, inputs, negatives, stride=max(1, len(v) // _LOGGED_EXAMPLES))
        offsets = state.offsets
        # A convolution's biases are shared by all positions, and keep up by themselves.
        drifting = [i > 0 and isinstance(layer, RBM) for i, layer in enumerate(layers)]
        if self.centering:
            means = tuple(map(_batch_means, layers, inputs))
            speeds = [_DRIFT_RATE if moves else _OFFSET_RATE for moves in drifting]
            offsets = tuple(map(optax.incremental_update, means, offsets, speeds))
            grads = tuple(map(centered_gradient, layers, offsets, grads))
        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            grads, state.opt_state, state.params, value_fn=value_fn
        )
        updates = tuple(map(optax.tree.scale, rates, updates))
        if self.centering:
            updates = tuple(map(uncentered_step, layers, offsets, updates))
        params = optax.apply_updates(state.params, updates)
        if self.centering:
            params = tuple(
                moved_along(layers[i], state.offsets[i], offsets[i], own) if drifting[i] else own
                for i, own in enumerate(params)
            )
        return TrainState(params, opt_state, chains, offsets, state.step), loss

    @functools.partial(jax.jit, static_argnums=0)
    def measure(
        self, params: tuple[Params, ...], below: tuple[Layer, ...], v: jax.Array
    ) -> dict[str, jax.Array]:
        """How well `v` is reconstructed, how much its codes vary, and whether all is finite."""
        layers = self.layers(params)
        inputs = self._inputs(layers, below, v)
        error = (Stack(*below, *layers).reconstruct(v) - as_float(v)) ** 2
        variances = [layer(x).var(0).mean() for layer, x in zip(layers, inputs, strict=True)]
        return {
            "reconstruction_error": error.mean(),
            "code_variance": jnp.stack(variances),
            "finite": jnp.stack([jnp.isfinite(p).all() for p in jax.tree.leaves(params)]).all(),
        }

    def layers(self, params: tuple[Params, ...]) -> tuple[Layer, ...]:
        """The layers in training, with these parameters."""
        return tuple(map(nnx.merge, self.graphs, params))

    def _inputs(
        self, layers: tuple[Layer, ...], below: tuple[Layer, ...], v: jax.Array
    ) -> list[jax.Array]:
        every = (*below, *layers)
        v = every[0].as_visible(v).astype(wide_dtype(every[0].kernel[...]))
        return inputs_of(every, split_rows(v))[len(below) :]


def _batch_means(layer: Layer, v: jax.Array) -> Offsets:
    return Offsets(as_float(v).mean(0), layer(v).mean(0))


def _started(layer: Layer, v: jax.Array) -> Params:
    params, new = params_of(layer), ~layer.visible_bias[...].any()
    return params | {
        k: jnp.where(new, found, params[k]) for k, found in statistics(layer, v).items()
    }
