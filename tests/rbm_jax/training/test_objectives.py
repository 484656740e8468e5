"""What `fit` converges to, by enumeration."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import rbm_jax
from rbm_jax import RBM, Categorical, Multinary, contrastive_loss, fit
from rbm_jax._src.training.batches import ArrayBatches
from tests.rbm_jax.helpers import KEY, Enumeration, binary_data, dense

# Two sites with three symbols, which mostly agree.
TARGET = np.array([0.3, 0.03, 0.02, 0.05, 0.2, 0.05, 0.02, 0.03, 0.3])
STATES = np.stack(np.divmod(np.arange(9), 3), 1)


def divergence_after(data, **options):
    rbm = RBM(2, 4, visible=Categorical(3), rngs=nnx.Rngs(0))
    fit(rbm, data, key=KEY, epochs=40, learning_rate=0.1, **options)
    return TARGET @ np.log(TARGET / Enumeration(rbm).p)  # Independent sites give 0.44.


def test_weights_set_the_distribution():
    assert divergence_after(np.tile(STATES, (200, 1)), weights=np.tile(TARGET, 200)) < 0.005


def test_an_epoch_holds_each_example_in_proportion_to_its_weight():
    weights = np.arange(40) % 5
    batches = ArrayBatches(dense(1), np.arange(40)[:, None] / 64, 10, [0], weights=weights)
    counts = [
        np.bincount(np.int32(64 * c[:n].ravel()), minlength=40)
        for e in range(200)
        for c, n in batches.chunks(e)
    ]
    assert np.abs(counts - weights / 2).max() < 1
    np.testing.assert_allclose(np.mean(counts, 0), weights / 2, atol=0.15)


def test_missing_entries_are_integrated_out():
    data = np.repeat(STATES, np.int32(np.round(4000 * TARGET)), 0)
    # The second site is mostly missing after a 0, so the complete examples alone would mislead.
    known = np.ones(data.shape, bool)
    known[:, 1] = np.random.default_rng(0).random(len(data)) < np.where(data[:, 0], 0.8, 0.3)
    assert divergence_after(np.where(known, data, np.nan), known=known) < 0.01


def test_weights_in_the_loss_count_as_repeats():
    rbm, v, negatives = dense(), binary_data(3), binary_data(5, seed=1)
    weighted = contrastive_loss(rbm, v, negatives=negatives, weights=[2, 0, 1])
    repeated = contrastive_loss(rbm, v[[0, 0, 2]], negatives=negatives)
    np.testing.assert_allclose(weighted, repeated, 1e-5)


def test_the_sparsity_penalty_is_its_formula_and_reaches_its_target():
    rbm, v = dense(hidden=Multinary(2)), binary_data(400)
    q = Enumeration(rbm).hidden_means[np.int32(v @ [8, 4, 2, 1])].mean(0)
    divergence = np.sum(0.1 * np.log(0.1 / q) + 0.9 * np.log(0.9 / (1 - q)))
    options = {"sparsity": 0.1, "sparsity_cost": 3.0}
    assert contrastive_loss(rbm, v, negatives=v, **options) == pytest.approx(6 * divergence, 1e-4)
    fit(rbm, v, key=KEY, epochs=50, learning_rate=0.1, **options)
    np.testing.assert_allclose(rbm(v).mean(0), 0.1, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("n", [16, 255])
def test_default_training_fits_the_distribution_of_sharp_units(n):
    x = np.float32(np.round(load_digits().data / 16 * n) / n)
    rbm = RBM(64, 12, visible=Multinary(n), rngs=nnx.Rngs(0))
    start = nnx.clone(rbm)
    fit(rbm, x, key=KEY)
    codes = np.float32(np.arange(4096)[:, None] >> np.arange(12)[None] & 1)
    a, b, w = (np.float64(p[...]) for p in (rbm.visible_bias, rbm.hidden_bias, rbm.kernel))
    y = a + codes @ w.T / n**0.5
    log_p = codes @ b + n * np.logaddexp(0, y).sum(1)
    exact = np.exp(log_p - np.logaddexp.reduce(log_p)) @ (1 / (1 + np.exp(-y)))
    assert np.abs(rbm.sample(KEY, 2000).mean(0) - exact).max() < 0.05
    assert np.abs(exact - x.mean(0)).max() < 0.05

    # As many steps of Adam on the exact likelihood of all the data, at the better of two rates.
    @jax.jit
    def by_exact_gradient(model, rate):
        adam = optax.adam(lambda t: rate * optax.cosine_decay_schedule(1.0, 180)(t))
        loss = lambda m: -rbm_jax.log_likelihood(m, x).mean()

        def step(_, carry):
            updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
            return optax.apply_updates(carry[0], updates), state

        return -loss(jax.lax.fori_loop(0, 180, step, (model, adam.init(model)))[0])

    start.init_from_data(x)
    reference = [float(by_exact_gradient(start, rate)) for rate in (0.0175, 0.05)]
    assert rbm_jax.log_likelihood(rbm, x).mean() > max(reference) - 1
