"""Sums over, and exact draws from, every state of the side of a layer that has fewer."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from rbm_jax._src.model.units import as_float

if TYPE_CHECKING:
    from rbm_jax._src.model.base import Layer

MAX_SUMMED_BITS = 25  # About a minute for a layer on MNIST.
MAX_DRAWN_BITS = 20  # A draw holds every state's probability, and adds them up in float32.
CHUNK_VALUES = 2**20  # Activations held at a time.


def state_bits(layer: "Layer") -> float:
    """log₂ of the number of states on the smaller side."""
    return min(_bits(layer))


def activations(layer: "Layer") -> int:
    """The entries of one example's visible and hidden values."""
    return math.prod(layer.state_shape) + math.prod(layer.hidden_shape)


@jax.jit
def exact_log_z(layer: "Layer") -> jax.Array:
    """log Z = log Σ exp(-F) over the states."""
    return logsumexp(_map_chunks(layer, logsumexp))


def exact_hidden(layer: "Layer", key: jax.Array, quantiles: jax.Array) -> jax.Array:
    """Hidden values at these quantiles of the states. Uniform quantiles give exact draws."""
    index = choose(_map_chunks(layer, lambda log_weights: log_weights).ravel(), quantiles)
    values = _states(layer, index)
    if _over_hidden(layer):
        return values
    return layer.hidden.sample(key, layer.hidden_pre_activation(values))


def choose(log_weights: jax.Array, quantiles: jax.Array) -> jax.Array:
    """Inverts the distribution function of unnormalized log probabilities, on (0, 1]."""
    cumulative = jnp.cumsum(jnp.exp(log_weights - log_weights.max()))
    return jnp.searchsorted(cumulative, quantiles * cumulative[-1]).clip(max=len(cumulative) - 1)


def _bits(layer: "Layer") -> list[float]:
    sides = (layer.visible, layer.visible_shape), (layer.hidden, layer.hidden_shape)
    return [math.prod(shape) * math.log2(unit.levels or math.inf) for unit, shape in sides]


def _over_hidden(layer: "Layer") -> bool:
    visible, hidden = _bits(layer)
    return hidden <= visible


def _states(layer: "Layer", index: jax.Array) -> jax.Array:
    """The values whose levels are the digits of `index`."""
    hidden = _over_hidden(layer)
    unit = layer.hidden if hidden else layer.visible
    shape = layer.hidden_shape if hidden else layer.visible_shape
    levels = unit.levels or 0
    places = levels ** np.arange(math.prod(shape), dtype=np.int32)[None]
    digits = (index[:, None] // places % levels).reshape(-1, *shape)
    return unit.value_of(digits, as_float(layer.kernel[...]).dtype)


def _map_chunks(layer: "Layer", reduce: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Applies `reduce` to -F of each chunk of states; the last is padded with -inf."""
    states = round(2 ** state_bits(layer))
    size = math.ceil(states / math.ceil(states * activations(layer) / CHUNK_VALUES))

    @jax.checkpoint  # Otherwise a gradient would store every chunk.
    def chunk(start: jax.Array) -> jax.Array:
        index = start + jnp.arange(size)
        values = _states(layer, index)
        if _over_hidden(layer):
            energies = layer.hidden_free_energy(values)
        else:
            energies = jnp.add(*map(layer.total, layer.energy_terms(values)))
        return reduce(jnp.where(index < states, -energies, -jnp.inf))

    return jax.lax.map(chunk, jnp.arange(0, states, size))
