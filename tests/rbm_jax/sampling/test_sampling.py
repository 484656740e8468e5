"""Chains and annealing against exact distributions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rbm_jax
from rbm_jax import Gaussian, Multinary, ais, reverse_ais
from tests.rbm_jax.helpers import KEY, Enumeration, binary_data, conv, dense


def run_chains(sampler, rbm, v, steps):
    @jax.jit
    def run(rbm):
        step = lambda state, key: sampler.step(rbm, v, key, state)[::-1]
        state, negatives = jax.lax.scan(
            step, sampler.init(rbm, v, KEY), jax.random.split(KEY, steps)
        )
        return negatives[-1], state[0]

    return run(rbm)


@pytest.mark.parametrize(
    ("sampler", "steps"),
    [
        (rbm_jax.ContrastiveDivergence(sweeps=40), 1),
        (rbm_jax.PersistentChains(sweeps=2), 20),
        (rbm_jax.ParallelTempering(temperatures=3), 40),
        (rbm_jax.ExactDraws(), 1),
    ],
    ids=str,
)
def test_chains_reach_the_model(sampler, steps):
    rbm = dense(3, 2, Multinary(2), Multinary(3))
    negatives, _ = run_chains(sampler, rbm, binary_data(5000, 3), steps)
    assert Enumeration(rbm).p_value(negatives) > 1e-3


def test_tempering_crosses_between_modes_that_plain_chains_cannot_leave():
    rbm = dense(6, 1, scale=0)
    rbm.kernel[...], rbm.visible_bias[...] = jnp.full((6, 1), 10.0), jnp.full(6, -5.0)
    rbm.hidden_bias[...] = jnp.full(1, -29.0)  # All on has probability 0.73, and all off the rest.
    v = np.repeat(np.float32([[0], [1]]), 6, 1)
    plain, _ = run_chains(rbm_jax.PersistentChains(chains=1000), rbm, v, 200)
    tempered, state = run_chains(rbm_jax.ParallelTempering(chains=1000), rbm, v, 200)
    assert np.mean(plain) == pytest.approx(0.5, abs=0.02)
    assert np.mean(tempered) == pytest.approx(0.73, abs=0.05)
    assert np.all((state.swap_rate > 0.3) & (state.swap_rate < 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Annealing did not")  # The coarse runs may not.
@pytest.mark.parametrize(
    "units", [(Multinary(3), Multinary(2)), (Gaussian(0.8), Multinary(2))], ids=["discrete", "real"]
)
def test_both_estimates_approach_log_z(units):
    rbm = dense(2, 4, *units, scale=1.5)
    truth = Enumeration(rbm)
    starts = truth.draw(20)
    forward = [ais(rbm, KEY, chains=200, temperatures=t, data=starts) for t in (2, 1000)]
    backward = [reverse_ais(rbm, KEY, starts, temperatures=t, data=starts) for t in (2, 1000)]
    for coarse, fine in (forward, backward):
        assert abs(fine.log_z - truth.log_z) < min(4 * fine.stderr, 0.15)
        assert fine.stderr < 0.1
        assert fine.stderr < coarse.stderr / 3
        assert fine.effective_samples > coarse.effective_samples
    assert backward[0].log_z > truth.log_z


def test_short_runs_are_unbiased_for_z_and_their_error_bars_are_honest():
    rbm = dense(2, 4, Multinary(3), Multinary(2), scale=0.5)
    truth = Enumeration(rbm)
    data = truth.draw(20)
    runs = [
        ais(rbm, key, chains=200, temperatures=3, data=data) for key in jax.random.split(KEY, 30)
    ]
    scores = np.array([(run.log_z - truth.log_z) / run.stderr for run in runs])
    assert abs(scores.mean()) < 0.6
    assert 0.6 < scores.std() < 1.5


def test_both_estimates_are_exact_for_independent_units():
    rbm = conv((2, 2, 2), 1, visible=Multinary(), hidden=Multinary(), scale=0)
    rbm.visible_bias[...] = jnp.array([1.0, -2.0])
    exact = 255 * (4 * np.logaddexp(0, [1, -2]).sum() + np.log(2))
    for estimate in (
        ais(rbm, KEY, temperatures=1),
        reverse_ais(rbm, KEY, np.zeros((10, 2, 2, 2)), temperatures=3),
    ):
        assert estimate.log_z == pytest.approx(exact, abs=0.01)
        assert estimate.stderr < 1e-3


def sharp(visible, seed):
    """A layer of 8 binary hidden units whose modes lie tens of nats apart, like a trained one."""
    rbm, root = dense(12, 8, visible, seed=seed), visible.gain**0.5
    spread = 3 if visible.levels is None else root  # A hidden unit moves a pixel's logit by 1.
    rbm.kernel[...] *= spread
    center = rbm.decode(np.full(8, 0.5, np.float32))
    rbm.hidden_bias[...] -= rbm.up(center)
    return rbm


@pytest.mark.filterwarnings("ignore:Annealing did not")
@pytest.mark.parametrize("visible", [Multinary(), Gaussian(0.1)], ids=str)
def test_log_z_of_a_sharp_layer_lies_within_the_error_or_is_disowned(visible):
    converged = []
    for seed in range(6):
        rbm = sharp(visible, seed)
        exact = float(rbm_jax.log_partition(rbm))
        for temperatures in (100, 1000):
            estimate = ais(rbm, jax.random.key(seed), temperatures=temperatures)
            assert abs(estimate.log_z - exact) < 0.02 + 4 * estimate.stderr
        converged.append(estimate.stderr < 0.5)
    assert sum(converged) >= 5


def test_chains_that_all_miss_a_narrow_mode_do_not_converge():
    # Only the state with all 8 hidden units on is likely, and nothing leads there.
    rbm = dense(12, 8, Multinary(), scale=0)
    rbm.kernel[...], rbm.visible_bias[...] = jnp.full((12, 8), 255**0.5 * 10), jnp.full(12, -70.0)
    rbm.hidden_bias[...] = jnp.full(8, -255 * 12 * 10 / 8 + 5.0)
    data = np.repeat(np.float32([[0], [1]]), [99, 1], 0).repeat(12, 1)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        estimate = ais(rbm, KEY, temperatures=100, data=data)
    assert estimate.log_z < rbm_jax.log_partition(rbm) - 30
    assert estimate.effective_samples > 5  # The weights alone would have passed.
    assert (estimate.stderr, estimate.converged) == (math.inf, False)


def test_sharp_layers_are_sampled_in_the_modes_true_shares():
    rbm = dense(1, 1, Multinary(), Multinary(), scale=0)
    rbm.kernel[...] = jnp.full((1, 1), 10.0)
    rbm.visible_bias[...], rbm.hidden_bias[...] = jnp.full(1, -4.995), jnp.full(1, -5.0)
    truth = Enumeration(rbm)
    share = truth.p[truth.v[:, 0] > 0.5].sum()
    assert 0.7 < share < 0.85  # Chains from random starts would give 0.5.
    for anneal in (None, True):
        v, mixing = rbm.sample(KEY, 2000, sweeps=6000, anneal=anneal, return_mixing=True)
        assert mixing.mixed
        assert np.mean(v > 0.5) == pytest.approx(share, abs=0.05)
    # Too few sweeps give noisy weights in one mode alone, and a share of 0.1.
    assert not rbm.sample(KEY, 2000, sweeps=200, anneal=True, return_mixing=True)[1].mixed


def test_chains_that_have_not_mixed_say_so():
    rbm = dense(40, 30, Multinary(), scale=16)
    rbm.hidden_bias[...] = -rbm.up(rbm.decode(np.full(30, 0.5, np.float32)))
    with pytest.warns(RuntimeWarning, match="did not mix"):
        rbm.sample(KEY, 64, sweeps=10)
