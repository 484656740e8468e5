"""Estimates of log Z by annealed importance sampling, forwards and in reverse."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from _lossax.checks import check_count
from rbm_jax._layer import Layer, tempered
from rbm_jax._likelihood import check_layer, on_levels
from rbm_jax._loss import as_batch
from rbm_jax._samplers import log_ratio

_BLOCK = 100  # Temperatures summed in float32 on the device; blocks are summed in float64.


class Estimate(NamedTuple):
    """An estimate of log Z."""

    log_z: float
    stderr: float  # Sampling error only. It cannot see a mode that no chain found.
    effective_samples: float  # From 1 up to the number of chains. If low, add temperatures.


def ais(
    rbm: Layer,
    key: jax.Array,
    *,
    chains: int = 100,
    temperatures: int = 10_000,
    data: ArrayLike | None = None,
) -> Estimate:
    """Estimates log Z by annealing."""
    check_layer(rbm)
    check_count("chains", chains, 2)
    check_count("temperatures", temperatures)
    pilot, start, path = jax.random.split(key, 3)
    base = _base_biases(rbm, pilot, data)
    v = rbm.visible_unit.sample(start, jnp.broadcast_to(base, (chains, *rbm.visible_shape)))
    weights = _anneal(rbm, path, v, base, np.linspace(0, 1, temperatures + 1))
    mean, effective = _log_mean_exp(weights)
    # The delta method: the deviation of the mean weight, relative to that mean.
    stderr = math.sqrt(max(chains / effective - 1, 0) / (chains - 1))
    return Estimate(_base_log_z(rbm, base) + float(mean), stderr, float(effective))


def reverse_ais(
    rbm: Layer,
    key: jax.Array,
    v: ArrayLike,
    *,
    chains: int = 10,
    temperatures: int = 10_000,
    data: ArrayLike | None = None,
) -> Estimate:
    """Estimates log Z by annealing from examples."""
    v = as_batch(rbm, on_levels(rbm, v), "v")
    check_count("chains", chains)
    check_count("temperatures", temperatures)
    pilot, path = jax.random.split(key)
    base = _base_biases(rbm, pilot, data)
    betas = np.linspace(1, 0, temperatures + 1)
    weights = _anneal(rbm, path, jnp.repeat(v, chains, 0), base, np.r_[1.0, betas])
    means, effective = _log_mean_exp(weights.reshape(len(v), chains))
    stderr = float(means.std(ddof=1)) / math.sqrt(len(v))
    return Estimate(_base_log_z(rbm, base) - float(means.mean()), stderr, float(effective.mean()))


def _base_biases(rbm: Layer, key: jax.Array, data: ArrayLike | None) -> jax.Array:
    v = rbm.sample(key, 100, means=True) if data is None else rbm.as_visible(data, "data")
    return rbm.visible.pre_activation_for(rbm.per_channel_mean(v))


def _base_log_z(rbm: Layer, base: jax.Array) -> float:
    unit = rbm.visible_unit
    visible = np.asarray(unit.gain * unit.log_normalizer(base), np.float64).sum()
    hidden = rbm.hidden.gain * float(rbm.hidden.log_normalizer(jnp.zeros((), base.dtype)))
    return float(math.prod(rbm.visible_shape[:-1]) * visible + math.prod(rbm.hidden_shape) * hidden)


def _log_mean_exp(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the mean weight along the last axis, and the effective sample size."""
    top = weights.max(-1, keepdims=True)
    scaled = np.exp(weights - top)
    return top[..., 0] + np.log(scaled.mean(-1)), scaled.sum(-1) ** 2 / (scaled**2).sum(-1)


def _anneal(
    rbm: Layer, key: jax.Array, v: jax.Array, base: jax.Array, betas: np.ndarray
) -> np.ndarray:
    """Returns each chain's log weight, in float64, after following ``betas``."""
    weights, pending = np.zeros(len(v)), 0.0
    for start in range(0, len(betas) - 1, _BLOCK):
        block = betas.take(np.arange(start, start + _BLOCK + 1), mode="clip").astype(v.dtype)
        count = min(_BLOCK, len(betas) - 1 - start)
        v, latest = _block(rbm, key, v, base, block, start, count)
        weights += np.asarray(pending)  # One block behind, so that the device never waits.
        pending = latest
    return weights + np.asarray(pending)


@jax.jit
def _block(
    rbm: Layer,
    key: jax.Array,
    v: jax.Array,
    base: jax.Array,
    betas: jax.Array,
    start: int,
    count: int,
) -> tuple[jax.Array, jax.Array]:
    def step(t: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        v, weights = carry
        up, down = jax.random.split(jax.random.fold_in(key, start + t))
        x, beta = rbm.hidden_pre_activation(v), betas[t + 1]
        weights += log_ratio(rbm, v, x, base, betas[t], beta)
        y = rbm.visible_pre_activation(rbm.hidden.sample(up, beta * x))
        return rbm.visible_unit.sample(down, tempered(y, base, beta)), weights

    return jax.lax.fori_loop(0, count, step, (v, jnp.zeros_like(rbm.total(v))))
