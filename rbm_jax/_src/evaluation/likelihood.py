"""Exact likelihoods, and the pseudo-likelihood."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from rbm_jax._src.model.base import Layer, Precision, measuring
from rbm_jax._src.model.units import ROUNDING, along_last, copies
from rbm_jax._src.sampling.enumeration import (
    CHUNK_VALUES,
    MAX_SUMMED_BITS,
    activations,
    exact_log_z,
    state_bits,
)


def log_partition(rbm: Layer, *, precision: Precision = "highest") -> jax.Array:
    """Returns log Z exactly, by summing over every state of the side that has fewer.

    It can be jitted and differentiated, and works in chunks of bounded size. `precision` is as
    for `log_likelihood`.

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
    if (bits := state_bits(rbm)) > MAX_SUMMED_BITS:
        raise ValueError(
            f"`rbm` has 2**{bits:.4g} states on its smaller side, and at most "
            f"2**{MAX_SUMMED_BITS} can be enumerated. Estimate log Z with "
            "`ais(rbm, key).log_z`, and pass that to `log_likelihood` as `log_z`."
        )
    with measuring(rbm, precision) as rbm:
        return exact_log_z(rbm)


def log_likelihood(
    rbm: Layer, v: ArrayLike, log_z: ArrayLike | None = None, *, precision: Precision = "highest"
) -> jax.Array:
    """Returns log p(v) for each example, in nats: a log-density for Gaussian visible units.

    Compare values only between models with the same visible units.

    Args:
        rbm: One layer; a stack has no likelihood.
        v: Examples. For multinary units they must lie on the levels 0, 1/n, ..., 1.
        log_z: log Z, such as `ais(rbm, key).log_z`; by default `log_partition`.
        precision: That of the products, as for `jax.default_matmul_precision`. With "default",
            accelerators round them, and a layer keeps its 16-bit `dtype`: faster, but a multinary
            layer's likelihood can move by whole nats.
    """
    v = on_levels(rbm, v)
    log_z = log_partition(rbm, precision=precision) if log_z is None else log_z
    return -_free_energies(rbm, v, precision) - log_z


def pseudo_log_likelihood(
    rbm: Layer, v: ArrayLike, key: jax.Array | None = None, *, precision: Precision = "highest"
) -> jax.Array:
    """Returns Σᵢ log p(vᵢ | the other units) for each example.

    It needs no log Z, but is blind to how the model weighs distant modes.

    Args:
        rbm: One layer with discrete visible units.
        v: Examples on the units' levels.
        key: If given, each example is scored at one random unit, times the number of units:
            an unbiased estimate that is that many times cheaper.
        precision: As for `log_likelihood`.
    """
    v = on_levels(rbm, v)
    if rbm.visible.levels is None:
        raise ValueError("`rbm` must have discrete visible units; use `log_likelihood` instead.")
    with measuring(rbm, precision) as rbm:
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
        n = copies(rbm.visible)
        snapped, distance = _snap(v, n)
        if not isinstance(distance, jax.core.Tracer) and distance > ROUNDING:
            raise ValueError(
                f"`v` must lie on the levels of {rbm.visible}, the multiples of 1/{n}: other "
                f"values have no probability. Round them with `np.round({n} * v) / {n}`."
            )
    return snapped


@jax.jit
def _snap(v: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    error = jax.lax.stop_gradient(jnp.round(n * v) / n - v)
    return v + error, jnp.abs(error).max(initial=0)


@functools.partial(jax.jit, static_argnums=2)
def _free_energies(rbm: Layer, v: jax.Array, precision: Precision) -> jax.Array:
    free_energy = functools.partial(rbm.free_energy, precision=precision)
    flat = v.reshape(-1, *rbm.state_shape)
    size = max(1, CHUNK_VALUES // activations(rbm))
    if len(flat) <= size or any(jax.typeof(v).sharding.spec):
        return free_energy(v)
    values = jax.lax.map(free_energy, flat, batch_size=size)
    return values.reshape(v.shape[: -len(rbm.state_shape)])


@jax.jit
def _pseudo_log_likelihood(rbm: Layer, v: jax.Array, key: jax.Array | None) -> jax.Array:
    unit, sites, levels = rbm.visible, math.prod(rbm.visible_shape), rbm.visible.levels or 0
    flat = v.reshape(-1, *rbm.state_shape)
    size = max(1, CHUNK_VALUES // (activations(rbm) * levels))

    def score(v: jax.Array, x: jax.Array, site: jax.Array) -> jax.Array:
        # A mask for each entry of the site, to pick its value, bias and weights from any layer.
        masks = jax.nn.one_hot(site * unit.width + jnp.arange(unit.width), v.size, dtype=v.dtype)
        pick = lambda values: jnp.sum(masks * values.reshape(1, -1), 1)[None]
        present = pick(v)
        # The other levels; the present one has a log-odds of zero against itself.
        others = unit.value_of(
            (unit.level_of(present) + jnp.arange(1, levels)[:, None]) % levels, v.dtype
        )
        steps = (others - present) @ rbm.up(masks.reshape(-1, *v.shape)).reshape(unit.width, -1)
        hidden = rbm.hidden.log_normalizer_change(x.reshape(1, -1), steps).sum(1)
        bias = unit.gain * pick(jnp.zeros_like(v) + along_last(rbm.visible_bias[...], v))
        base = unit.log_base_measure(others) - unit.log_base_measure(present)
        log_odds = jnp.sum(bias * (others - present) + base, 1) + rbm.hidden.gain * hidden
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
    return scores.reshape(v.shape[: -len(rbm.state_shape)])
