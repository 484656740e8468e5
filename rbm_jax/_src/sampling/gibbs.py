"""Block Gibbs sampling, free or with some visible units clamped."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from _lossax.checks import as_array, check_count
from rbm_jax._src.model.units import along_last

if TYPE_CHECKING:
    from rbm_jax._src.model.base import Layer

_IMPUTATION_SWEEPS = 5  # The known entries hold a clamped chain near its target from the start.


def sweep(layer: "Layer", key: jax.Array, v: jax.Array) -> jax.Array:
    """Draws h given v, and then v given h."""
    up, down = jax.random.split(key)
    h = layer.hidden.sample(up, layer.hidden_pre_activation(v))
    return layer.visible_unit.sample(down, layer.visible_pre_activation(h))


@functools.partial(jax.jit, static_argnums=3)
def run_chains(layer: "Layer", key: jax.Array, v: jax.Array, sweeps: int) -> jax.Array:
    """The visible values after `sweeps` sweeps. No gradient passes through them."""
    layer, v = jax.lax.stop_gradient((layer, v))
    if sweeps == 1:  # Outside a loop, XLA shares this product with the loss's own.
        return sweep(layer, key, v)
    keys = jax.random.split(key, sweeps)
    return jax.lax.scan(lambda v, key: (sweep(layer, key, v), None), v, keys)[0]


def random_start(layer: "Layer", key: jax.Array, count: int) -> jax.Array:
    """Visible means given uniformly random hidden values."""
    h = jax.random.uniform(key, (count, *layer.hidden_shape), jnp.float32)
    return layer.visible.mean(layer.visible_pre_activation(h))


def inpaint(
    model: Any, bottom: "Layer", key: jax.Array, v: Any, known: Any, sweeps: int
) -> jax.Array:
    """Clamped sampling in a layer, or in a stack whose first layer is `bottom`."""
    check_count("sweeps", sweeps)
    v, known = as_array(v, "`v`"), as_array(known, "`known`")
    try:
        known = jnp.broadcast_to(jnp.asarray(known, bool), v.shape)
    except ValueError:
        raise ValueError(
            f"`known` must broadcast to the shape of `v`, {v.shape}; got {known.shape}."
        ) from None
    given = bottom.as_visible(jnp.where(known, jnp.asarray(v), 0))
    known = known.reshape(bottom.batched_shape(v.shape, "v"))
    return bottom.shaped_like(v, _inpaint(model, bottom, key, given, known, sweeps))


def impute(layer: "Layer", key: jax.Array, v: jax.Array) -> jax.Array:
    """Draws the NaN entries of a batch given its others, starting from each unit's mean there."""
    known, (path, last) = ~jnp.isnan(v), jax.random.split(key)
    # The bias counts as one example, for a unit that the whole batch lacks.
    total = jnp.nansum(v, 0, keepdims=True) + _bias_means(layer, v)
    start = total / (known.sum(0, keepdims=True) + 1)
    mean = _clamped_means(layer, layer, path, v, known, start, _IMPUTATION_SWEEPS)
    return jax.lax.stop_gradient(jnp.where(known, v, _draw(layer, last, mean)))


@functools.partial(jax.jit, static_argnums=5)
def _inpaint(
    model: Any, bottom: "Layer", key: jax.Array, given: jax.Array, known: jax.Array, sweeps: int
) -> jax.Array:
    if known.shape != given.shape:  # A symbol is several entries.
        known = jnp.repeat(known, bottom.visible.width, -1)
    known |= jnp.zeros_like(given, bool)  # The mask takes on the sharding of the examples.
    found = _clamped_means(model, bottom, key, given, known, _bias_means(bottom, given), sweeps)
    if bottom.visible.width > 1:
        found = _draw(bottom, jax.random.fold_in(key, sweeps), found)
    return jnp.where(known, given, found)


def _clamped_means(
    model: Any,
    bottom: "Layer",
    key: jax.Array,
    given: jax.Array,
    known: jax.Array,
    start: jax.Array,
    sweeps: int,
) -> jax.Array:
    def step(t: jax.Array, mean: jax.Array) -> jax.Array:
        down, up = jax.random.split(jax.random.fold_in(key, t))
        v = jnp.where(known, given, _draw(bottom, down, mean))
        return model.decode(model(v, key=up)).reshape(given.shape)

    return jax.lax.fori_loop(0, sweeps, step, start)


def _bias_means(layer: "Layer", like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like) + along_last(layer.visible.mean(layer.visible_bias[...]), like)


def _draw(layer: "Layer", key: jax.Array, mean: jax.Array) -> jax.Array:
    unit = layer.visible_unit
    return unit.sample(key, unit.pre_activation_for(mean, margin=0))
