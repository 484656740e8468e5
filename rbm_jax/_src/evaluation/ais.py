"""Estimates of log Z by annealed importance sampling, forwards and in reverse."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from _lossax.checks import as_array, check_count
from _lossax.sharding import fetch
from rbm_jax._src.evaluation.likelihood import check_layer, on_levels
from rbm_jax._src.model.base import Layer, Precision, measuring
from rbm_jax._src.model.units import as_float
from rbm_jax._src.sampling import annealing, gibbs
from rbm_jax._src.sampling.generation import annealed_chains
from rbm_jax._src.training.batches import ArrayBatches
from rbm_jax._src.training.devices import data_parallel, replicate, split_rows
from rbm_jax._src.training.loss import as_batch

_BLOCK = 100  # Temperatures summed in float32 on the device; blocks are summed in float64.
_PILOT = 100  # Chains, and their sweeps, that stand in for data or search for the deepest mode.
_MIN_EFFECTIVE = 5  # The spread of fewer weights says nothing about their mean.
_MAX_SHIFT = 1.0  # Nats. If one more chain could move the estimate further, others could too.


class Estimate(NamedTuple):
    """An estimate of log Z."""

    log_z: float
    stderr: float  # Infinite if the annealing did not converge.
    effective_samples: float  # From 1 up to the number of chains. If low, add temperatures.

    @property
    def converged(self) -> bool:
        """Whether `stderr` is finite. If not, `log_z` may be off by any amount."""
        return math.isfinite(self.stderr)


def ais(
    rbm: Layer,
    key: jax.Array,
    *,
    chains: int = 100,
    temperatures: int = 10_000,
    data: ArrayLike | None = None,
    mesh: Mesh | None = None,
    precision: Precision = "highest",
) -> Estimate:
    """Estimates log Z by annealing from independent units to the model.

    Chains that all miss a narrow mode agree on too low a value. So a few more are annealed
    backwards, from the likeliest state that the chains, the data and random starts lead to. Their
    mean log weight is what a chain that ended there would have had, and the error includes the
    shift that one such chain would cause. If that exceeds a nat, or under 5 samples are effective,
    the call warns that it did not converge, and `stderr` is infinite.

    It costs about `1.1 * chains * temperatures` Gibbs sweeps.

    Args:
        rbm: One layer.
        key: The source of randomness.
        chains: Independent runs.
        temperatures: Steps of each run. Sharp units are annealed in their gain.
        data: Training examples, whose mean the first model is given. By default it gets the mean
            of a few of the model's own samples.
        mesh: The chains are split over its devices, as batches are in `fit`.
        precision: As for `log_likelihood`.

    References:
        Salakhutdinov and Murray, *On the quantitative analysis of deep belief networks*, 2008.
    """
    check_layer(rbm)
    check_count("chains", chains, 2)
    check_count("temperatures", temperatures)
    with data_parallel(mesh, rbm, data), measuring(rbm, precision) as rbm:
        rbm, key = replicate((rbm, key))
        pilot, forward = jax.random.split(key)
        examples = _examples(rbm, pilot, data)
        return _checked(_forward(rbm, forward, examples, chains, temperatures))


def reverse_ais(
    rbm: Layer,
    key: jax.Array,
    v: ArrayLike,
    *,
    chains: int = 10,
    temperatures: int = 10_000,
    data: ArrayLike | None = None,
    mesh: Mesh | None = None,
    precision: Precision = "highest",
) -> Estimate:
    """Estimates log Z conservatively, by annealing from examples back to independent units.

    With its `log_z`, the mean of `log_likelihood` over `v` is the RAISE estimate. On
    average that is a lower bound for the annealing process, which approaches the RBM as
    `temperatures` grows. Started from exact samples of the model, `log_z` is high on average.
    Its error includes its distance from a small run of `ais`, and is infinite, with a warning, if
    that did not converge.

    Args:
        rbm: One layer.
        key: The source of randomness.
        v: Where the chains start: 2 to about 100 held-out examples. The sampling error is over
            them, and the effective sample size is their mean.
        chains: Runs from each example.
        temperatures: As in `ais`.
        data: As in `ais`.
        mesh: As in `ais`.
        precision: As in `ais`.

    References:
        Burda, Grosse and Salakhutdinov, *Accurate and conservative estimates of MRF
        log-likelihood using reverse annealing*, 2015.
    """
    check_layer(rbm)
    check_count("chains", chains)
    check_count("temperatures", temperatures)
    with data_parallel(mesh, rbm, v, data), measuring(rbm, precision) as rbm:
        rbm, key, v = replicate((rbm, key, fetch(as_array(v, "`v`"))))
        starts = as_batch(rbm, on_levels(rbm, v), "v")
        if len(starts) < 2:
            raise ValueError("`v` must hold at least 2 examples, for a standard error.")
        pilot, backward, forward = jax.random.split(key, 3)
        examples = _examples(rbm, pilot, data)
        log_z = _backward(rbm, backward, jnp.repeat(starts, chains, 0), examples, temperatures)
        means, effective = _log_mean_exp(-log_z.reshape(len(starts), chains))
        check = _forward(rbm, forward, examples, max(len(log_z) // 10, 32), temperatures)
        sampling = means.std(ddof=1) / math.sqrt(len(means))
        stderr = math.hypot(sampling, check.stderr, means.mean() + check.log_z)
        return _checked(Estimate(-float(means.mean()), stderr, float(effective.mean())))


def _checked(estimate: Estimate) -> Estimate:
    if not estimate.converged:
        warnings.warn(
            "Annealing did not converge, so log Z may be off by any amount and its error is "
            "infinite. Raise `temperatures` and `chains`, and pass `data`.",
            RuntimeWarning,
            stacklevel=3,
        )
    return estimate


def _forward(
    rbm: Layer, key: jax.Array, examples: jax.Array, chains: int, temperatures: int
) -> Estimate:
    start, path, search, back = jax.random.split(key, 4)
    base = _base_biases(rbm, examples)
    v = annealing.first_draws(rbm, start, base, chains)
    v, log_z = _anneal(rbm, path, v, base, annealing.schedule(rbm, temperatures))
    log_z += annealing.first_log_z(rbm, base)
    estimate, effective = map(float, _log_mean_exp(log_z))
    # The delta method: the deviation of the mean weight, relative to that mean.
    sampling = math.sqrt(max(chains / effective - 1, 0) / (chains - 1))

    sweeps, count = min(math.ceil(temperatures / _PILOT), _PILOT), max(chains // 10, 4)
    deepest = _deepest(rbm, search, v, examples[:_PILOT], sweeps, count)
    missed = _backward(rbm, back, deepest, examples, temperatures).mean()
    shift = max(float(_log_mean_exp(np.r_[log_z, missed])[0]) - estimate, 0)
    converged = effective >= min(_MIN_EFFECTIVE, 0.75 * chains) and shift <= _MAX_SHIFT
    return Estimate(estimate, math.hypot(sampling, shift) if converged else math.inf, effective)


def _backward(
    rbm: Layer, key: jax.Array, v: jax.Array, examples: jax.Array, temperatures: int
) -> np.ndarray:
    """Each chain's own estimate of log Z, from annealing `v` back to independent units."""
    base, betas = _base_biases(rbm, examples), annealing.schedule(rbm, temperatures)[::-1]
    return annealing.first_log_z(rbm, base) - _anneal(rbm, key, v, base, betas)[1]


def _examples(rbm: Layer, key: jax.Array, data: Any) -> jax.Array:
    if data is None:
        return _pilot(rbm, key)
    return as_batch(rbm, replicate(ArrayBatches(rbm, data, 1, [0]).sample()), "data")


@jax.jit
def _pilot(rbm: Layer, key: jax.Array) -> jax.Array:
    v, _ = annealed_chains(rbm, key, _PILOT, _PILOT)
    return rbm.reconstruct(v) if rbm.visible.width == 1 else v


@jax.jit
def _base_biases(rbm: Layer, examples: jax.Array) -> jax.Array:
    return as_float(rbm.visible.pre_activation_for(rbm.per_channel_mean(examples)))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _deepest(
    rbm: Layer, key: jax.Array, ends: jax.Array, examples: jax.Array, sweeps: int, count: int
) -> jax.Array:
    """Visible draws given the likeliest hidden state found, whose energy has the least noise."""
    start, path, up, down = jax.random.split(key, 4)
    v = jnp.concatenate([ends[:_PILOT], examples, gibbs.random_start(rbm, start, _PILOT)])
    h = rbm.hidden.sample(up, rbm.hidden_pre_activation(gibbs.run_chains(rbm, path, v, sweeps)))
    y = rbm.visible_pre_activation(h[rbm.hidden_free_energy(h).argmin()])
    return rbm.visible_unit.sample(down, jnp.broadcast_to(y, (count, *y.shape)))


def _log_mean_exp(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the mean weight along the last axis, and the effective sample size."""
    top = log_weights.max(-1, keepdims=True)
    scaled = np.exp(log_weights - top)
    return top[..., 0] + np.log(scaled.mean(-1)), scaled.sum(-1) ** 2 / (scaled**2).sum(-1)


def _anneal(
    rbm: Layer, key: jax.Array, v: jax.Array, base: jax.Array, betas: np.ndarray
) -> tuple[jax.Array, np.ndarray]:
    """Returns the chains and their log weights, in float64, after following `betas`."""
    log_weights, pending = np.zeros(len(v)), np.zeros(len(v))
    count = len(betas) - 1
    size = math.ceil(count / math.ceil(count / _BLOCK))
    for start in range(0, count, size):
        # Repeating the last temperature fills a block, and adds nothing to the weights.
        block = betas.take(np.arange(start, start + size + 1), mode="clip")
        v, latest = _block(rbm, key, v, base, block, start)
        log_weights += fetch(pending)  # One block behind, so that the device never waits.
        pending = latest
    return v, log_weights + fetch(pending)


@jax.jit
def _block(
    rbm: Layer, key: jax.Array, v: jax.Array, base: jax.Array, betas: jax.Array, start: int
) -> tuple[jax.Array, jax.Array]:
    return annealing.anneal(rbm, jax.random.fold_in(key, start), split_rows(v), base, betas)
