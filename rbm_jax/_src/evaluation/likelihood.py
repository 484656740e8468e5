"""Exact likelihoods, and the pseudo-likelihood."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.units import along_last, as_float

MAX_STATES = 2**25
_CHUNK_VALUES = 2**20  # Activations held at a time.


def log_partition(rbm: Layer) -> jax.Array:
    """Returns log Z exactly, by summing over every state of the side that has fewer.

    It can be jitted and differentiated, and works in chunks of bounded size.

    Raises:
        ValueError: If both sides have over 2**25 states (25 binary units, or 3 with 256 levels).
            Use `ais` for those.

    Examples:
        >>> from flax import nnx
        >>> from rbm_jax import RBM
        >>> rbm = RBM(3, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> round(float(jnp.exp(log_partition(rbm))))
        32
    """
    check_layer(rbm)
    visible, hidden = (
        math.prod(shape) * math.log2(unit.levels or math.inf)
        for unit, shape in ((rbm.visible, rbm.visible_shape), (rbm.hidden, rbm.hidden_shape))
    )
    if min(visible, hidden) > math.log2(MAX_STATES):
        raise ValueError(
            f"`rbm` has 2**{min(visible, hidden):.4g} states on its smaller side, and at most "
            f"2**{math.log2(MAX_STATES):.0f} can be enumerated. Estimate log Z with "
            "`ais(rbm, key).log_z`, and pass that to `log_likelihood` as `log_z`."
        )
    return _enumerate(rbm, hidden <= visible)


def log_likelihood(rbm: Layer, v: ArrayLike, log_z: ArrayLike | None = None) -> jax.Array:
    """Returns log p(v) for each example, in nats: a log-density for Gaussian visible units.

    Compare values only between models with the same visible units.

    Args:
        rbm: One layer; a stack has no likelihood.
        v: Examples. For discrete units they must lie on the levels 0, 1/n, ..., 1.
        log_z: log Z, such as `ais(rbm, key).log_z`; by default `log_partition`.
    """
    v = on_levels(rbm, v)
    log_z = log_partition(rbm) if log_z is None else log_z
    return -_per_example(Layer.free_energy, rbm, v) - log_z


def pseudo_log_likelihood(rbm: Layer, v: ArrayLike, key: jax.Array | None = None) -> jax.Array:
    """Returns Σᵢ log p(vᵢ | the other units) for each example.

    It needs no log Z, but is blind to how the model weighs distant modes.

    Args:
        rbm: One layer with discrete visible units.
        v: Examples on the units' levels.
        key: If given, each example is scored at one random unit, times the number of units:
            an unbiased estimate that is that many times cheaper.
    """
    v = on_levels(rbm, v)
    if rbm.visible.levels is None:
        raise ValueError("`rbm` must have discrete visible units; use `log_likelihood` instead.")
    return _pseudo_log_likelihood(rbm, v, key)


def check_layer(rbm: Any) -> None:
    """Refuses a stack, whose summed loss is not a likelihood."""
    if not isinstance(rbm, Layer):
        raise TypeError(
            f"`rbm` must be one RBM or ConvRBM; got a {type(rbm).__name__}. A stack has no "
            "likelihood, though each of its `layers` has one."
        )


def on_levels(rbm: Layer, v: Any) -> jax.Array:
    """Checks that examples are states of the visible units, and removes their rounding errors."""
    check_layer(rbm)
    with jax.ensure_compile_time_eval():
        v = rbm.as_visible(v)
        if rbm.visible.levels is None:
            return v
        n = rbm.visible.levels - 1
        snapped, distance = _snap(v, n)
        # The margin admits levels that were stored in float16.
        if not isinstance(distance, jax.core.Tracer) and distance > 2.0**-11:
            raise ValueError(
                f"`v` must lie on the levels of {rbm.visible}, the multiples of 1/{n}: other "
                f"values have no probability. Round them with `np.round({n} * v) / {n}`."
            )
    return snapped


@jax.jit
def _snap(v: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    error = jax.lax.stop_gradient(jnp.round(n * v) / n - v)
    return v + error, jnp.abs(error).max(initial=0)


def _units(rbm: Layer) -> int:
    return math.prod(rbm.visible_shape) + math.prod(rbm.hidden_shape)


@functools.partial(jax.jit, static_argnums=0)
def _per_example(fn: Any, rbm: Layer, v: jax.Array) -> jax.Array:
    flat = v.reshape(-1, *rbm.visible_shape)
    size = max(1, _CHUNK_VALUES // _units(rbm))
    if len(flat) <= size or any(jax.typeof(v).sharding.spec):
        return fn(rbm, v)
    values = jax.lax.map(functools.partial(fn, rbm), flat, batch_size=size)
    return values.reshape(v.shape[: -len(rbm.visible_shape)])


def _hidden_free_energy(rbm: Layer, h: jax.Array) -> jax.Array:
    unit, y = rbm.visible_unit, rbm.visible_pre_activation(h)
    own = rbm.hidden.gain * along_last(rbm.hidden_bias[...], h) * h + rbm.hidden.log_base_measure(h)
    return -rbm.total(own) - rbm.total(along_last(unit.gain, y) * unit.log_normalizer(y))


@functools.partial(jax.jit, static_argnums=1)
def _enumerate(rbm: Layer, hidden: bool) -> jax.Array:
    unit, shape = (rbm.hidden, rbm.hidden_shape) if hidden else (rbm.visible, rbm.visible_shape)
    free_energy = _hidden_free_energy if hidden else Layer.free_energy
    levels = unit.levels or 0
    states = levels ** math.prod(shape)
    size = min(states, max(1, _CHUNK_VALUES // _units(rbm)))
    places = levels ** np.arange(math.prod(shape), dtype=np.int32)[None]
    dtype = as_float(rbm.kernel[...]).dtype

    @jax.checkpoint  # Otherwise a gradient would store every chunk.
    def chunk(start: jax.Array) -> jax.Array:
        index = start + jnp.arange(size)
        values = (index[:, None] // places % levels).astype(dtype) / (levels - 1)
        energies = free_energy(rbm, values.reshape(size, *shape))
        return logsumexp(-energies, where=index < states)

    return logsumexp(jax.lax.map(chunk, jnp.arange(0, states, size)))


@jax.jit
def _pseudo_log_likelihood(rbm: Layer, v: jax.Array, key: jax.Array | None) -> jax.Array:
    sites, levels = math.prod(rbm.visible_shape), rbm.visible.levels or 0
    flat = v.reshape(-1, *rbm.visible_shape)
    size = max(1, _CHUNK_VALUES // (_units(rbm) * levels))

    def score(v: jax.Array, x: jax.Array, site: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(site, sites, dtype=v.dtype).reshape(v.shape)
        present = jnp.sum(chosen * v)
        # The other levels; the present one has a log-odds of zero against itself.
        others = (jnp.round(present * (levels - 1)) + jnp.arange(1, levels)) % levels / (levels - 1)
        moves = others - present
        steps = moves[:, None] * rbm.up(chosen).reshape(1, -1)
        hidden = rbm.hidden.log_normalizer_change(x.reshape(1, -1), steps).sum(1)
        bias = jnp.sum(chosen * along_last(rbm.visible_bias[...], v))
        base = rbm.visible.log_base_measure(others) - rbm.visible.log_base_measure(present)
        log_odds = rbm.visible.gain * bias * moves + base + rbm.hidden.gain * hidden
        return -jax.nn.softplus(logsumexp(log_odds))

    def every_site(v: jax.Array) -> jax.Array:
        x = rbm.hidden_pre_activation(v)
        return jax.lax.map(functools.partial(score, v, x), jnp.arange(sites)).sum()

    def one_site(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return sites * score(pair[0], rbm.hidden_pre_activation(pair[0]), pair[1])

    if key is None:
        scores = jax.lax.map(every_site, flat, batch_size=size)
    else:
        chosen = jax.random.randint(key, (len(flat),), 0, sites)
        scores = jax.lax.map(one_site, (flat, chosen), batch_size=size)
    return scores.reshape(v.shape[: -len(rbm.visible_shape)])
