"""Estimates of log Z by annealed importance sampling, forwards and in reverse."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from _lossax.checks import check_count
from _lossax.sharding import fetch
from _lossax.trees import wide_dtype
from rbm_jax._src.evaluation.likelihood import check_layer, on_levels
from rbm_jax._src.model.base import Layer, statistics, tempered
from rbm_jax._src.sampling.samplers import log_ratio
from rbm_jax._src.training.batches import ArrayBatches
from rbm_jax._src.training.devices import data_parallel, replicate, split_rows
from rbm_jax._src.training.loss import as_batch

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
    mesh: Mesh | None = None,
) -> Estimate:
    """Estimates log Z by annealing from independent units to the model.

    The estimate is low on average, which makes a likelihood look too good. Check it against
    `reverse_ais`. It costs `chains * temperatures` Gibbs sweeps, in constant memory.

    Args:
        rbm: One layer.
        key: The source of randomness.
        chains: Independent runs.
        temperatures: Evenly spaced steps of each run.
        data: Training examples, whose mean the first model is given. By default it gets the mean
            of a few of the model's own samples.
        mesh: The chains are split over its devices, as batches are in `fit`.

    References:
        Salakhutdinov and Murray, *On the quantitative analysis of deep belief networks*, 2008.
    """
    check_layer(rbm)
    check_count("chains", chains, 2)
    check_count("temperatures", temperatures)
    with data_parallel(mesh, rbm, data):
        rbm, key = replicate((rbm, key))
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
    mesh: Mesh | None = None,
) -> Estimate:
    """Estimates log Z conservatively, by annealing from examples back to independent units.

    With its `log_z`, the mean of `log_likelihood` over `v` is the RAISE estimate. On
    average that is a lower bound for the annealing process, which approaches the RBM as
    `temperatures` grows. Started from exact samples of the model, `log_z` is high on average.

    Args:
        rbm: One layer.
        key: The source of randomness.
        v: Where the chains start: 2 to about 100 held-out examples. The standard error is over
            them, and the effective sample size is their mean.
        chains: Runs from each example.
        temperatures: As in `ais`.
        data: As in `ais`.
        mesh: As in `ais`.

    References:
        Burda, Grosse and Salakhutdinov, *Accurate and conservative estimates of MRF
        log-likelihood using reverse annealing*, 2015.
    """
    check_layer(rbm)
    check_count("chains", chains)
    check_count("temperatures", temperatures)
    with data_parallel(mesh, rbm, v, data):
        rbm, key, v = replicate((rbm, key, fetch(v) if isinstance(v, jax.Array) else np.asarray(v)))
        starts = as_batch(rbm, on_levels(rbm, v), "v")
        if len(starts) < 2:
            raise ValueError("`v` must hold at least 2 examples, for a standard error.")
        pilot, path = jax.random.split(key)
        base = _base_biases(rbm, pilot, data)
        # The first step stays at the model: in reverse, a sweep comes before each change.
        betas = np.r_[1.0, np.linspace(1, 0, temperatures + 1)]
        weights = _anneal(rbm, path, jnp.repeat(starts, chains, 0), base, betas)
        means, effective = _log_mean_exp(weights.reshape(len(starts), chains))
        log_z = _base_log_z(rbm, base) - float(means.mean())
        return Estimate(
            log_z, float(means.std(ddof=1) / len(means) ** 0.5), float(effective.mean())
        )


def _base_biases(rbm: Layer, key: jax.Array, data: Any) -> jax.Array:
    if data is None:
        v = rbm.sample(key, 100, sweeps=200, anneal=True, means=True)
    else:
        v = replicate(ArrayBatches(rbm, data, 1, [0]).sample())
    biases = statistics(rbm, as_batch(rbm, v, "data"))["visible_bias"]
    return biases.astype(wide_dtype(biases))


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
    """Returns each chain's log weight, in float64, after following `betas`."""
    weights, pending = np.zeros(len(v)), np.zeros(len(v))
    steps = len(betas) - 1
    size = math.ceil(steps / math.ceil(steps / _BLOCK))
    for start in range(0, steps, size):
        # Repeating the last temperature fills a block, and adds nothing to the weights.
        block = betas.take(np.arange(start, start + size + 1), mode="clip").astype(v.dtype)
        v, latest = _block(rbm, key, v, base, block, start)
        weights += fetch(pending)  # One block behind, so that the device never waits.
        pending = latest
    return weights + fetch(pending)


@jax.jit
def _block(
    rbm: Layer, key: jax.Array, v: jax.Array, base: jax.Array, betas: jax.Array, start: int
) -> tuple[jax.Array, jax.Array]:
    def step(t: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        v, weights = carry
        up, down = jax.random.split(jax.random.fold_in(key, start + t))
        x, beta = rbm.hidden_pre_activation(v), betas[t + 1]
        weights += log_ratio(rbm, v, x, base, betas[t], beta)
        y = rbm.visible_pre_activation(rbm.hidden.sample(up, beta * x))
        return rbm.visible_unit.sample(down, tempered(y, base, beta)), weights

    v = split_rows(v)
    return jax.lax.fori_loop(0, len(betas) - 1, step, (v, jnp.zeros_like(rbm.total(v))))
