"""The step size: on any level and scale of the loss, in a chain, and on a trained model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kbfgs_jax
from kbfgs_jax._src.alias import LEARNING_RATE
from tests.kbfgs_jax.helpers import normal

STEPS = 300
X = np.asarray(normal(64, 8))
EXACT = np.eye(8, dtype=np.float32)[::-1]


@jax.jit
def fit(offset=0.0, scale=1.0, rate=LEARNING_RATE, noise=0.0, start=0.0, frozen=0.0):
    """Returns each step's excess loss and cap, in least squares with `scale_by_kbfgs` in a chain.

    The loss always slopes down along `other`, whose updates a later link multiplies by 1 - frozen.
    """
    freeze = optax.masked(optax.scale(1 - frozen), {"kernel": False, "other": True})
    tx = optax.chain(kbfgs_jax.scale_by_kbfgs(), optax.scale_by_learning_rate(rate), freeze)

    def step(carry, errors):
        params, state = carry
        error = lambda p: jnp.mean((X @ (p["kernel"] - EXACT) - noise * errors) ** 2)
        loss = lambda p: scale * (error(p) + frozen * p["other"].sum()) + offset
        updates, state = tx.update(jax.grad(loss)(params), state, params, value_fn=loss)
        params = optax.apply_updates(params, updates)
        excess = jnp.mean((X @ (params["kernel"] - EXACT)) ** 2)
        return (params, state), (excess, optax.tree.get(state, "cap"))

    params = {"kernel": start * EXACT, "other": jnp.zeros(4)}
    return jax.lax.scan(step, (params, tx.init(params)), normal(STEPS, 64, 8))[1]


def run(**options):
    """All calls share one program."""
    usual = dict.fromkeys(("offset", "noise", "start", "frozen"), 0.0)
    return jax.device_get(fit(**usual | {"scale": 1.0, "rate": LEARNING_RATE} | options))


@pytest.mark.parametrize("offset", [-1e6, -1.02, 1.0, 1e6])
def test_a_constant_added_to_the_loss_changes_not_one_bit(offset):
    chex.assert_trees_all_equal(run(offset=offset), run())


@pytest.mark.parametrize("scale", [1.0, 1e-20, 1e20])
@pytest.mark.parametrize("rate", [0.02, LEARNING_RATE, 2.0, 20.0])
def test_it_converges_with_no_schedule_at_any_rate_and_scale(rate, scale):
    assert run(rate=rate, scale=scale)[0][-1] < 1e-10


def test_under_noise_it_anneals_slowly():
    excess, cap = run(noise=1.0)
    assert cap[-60:].mean() < 0.7 * cap[30:90].mean()
    assert excess[-60:].mean() < 0.8 * excess[30:90].mean()


def test_a_trained_model_keeps_short_steps():
    excess, cap = run(noise=1.0, start=1.0)
    assert cap.max() < LEARNING_RATE / 10
    assert excess.max() < 0.01  # Of a loss of 1.


def test_a_leaf_that_a_later_link_freezes_does_not_raise_the_cap():
    assert run(frozen=1.0)[0][-1] < 1e-8


def test_the_first_step_of_each_kind_of_leaf_without_factors_is_adams():
    params = dict.fromkeys(("embedding", "kernel", "scale"), np.zeros((100, 25), "f"))
    slopes = np.exp(3 * np.asarray(normal(100, 25)) / 2)
    loss = lambda p: sum(jnp.sum(slopes * leaf) for leaf in p.values())
    tx = kbfgs_jax.kbfgs(1e-3, momentum=0.0, mask=False)
    step = jax.jit(lambda p: tx.update(jax.grad(loss)(p), tx.init(p), p, value_fn=loss)[0])
    for update, size in zip(step(params).values(), (1 / 5, 1 / 10, 1 / 4), strict=True):
        np.testing.assert_allclose(update, -1e-3 * size, rtol=1e-4)


def test_no_row_of_a_tied_table_takes_the_whole_step():
    params, tx = {"embedding": normal(2000, 8)}, kbfgs_jax.kbfgs(1e-3)
    logits = lambda p: p["embedding"][:2] @ p["embedding"].T
    loss = lambda p: -jax.nn.log_softmax(logits(p))[:, 5].mean()
    step = jax.jit(lambda p: tx.update(jax.grad(loss)(p), tx.init(p), p, value_fn=loss)[0])
    assert 0 < np.linalg.norm(step(params)["embedding"], axis=1).max() <= 4.001e-3


@pytest.mark.parametrize("mask", [None, {"kernel": False, "bias": True, "scale": True}])
def test_weight_decay_follows_its_mask_and_is_capped_with_the_step(mask):
    params = {"kernel": normal(8, 2), "bias": normal(2), "scale": normal(2, seed=1)}
    loss = lambda p: jnp.sum(jnp.sin(X @ p["kernel"] + p["bias"][None]) * p["scale"][None])

    @jax.vmap
    def update(decay):
        tx = kbfgs_jax.kbfgs(weight_decay=decay, weight_decay_mask=mask, mask=False)
        return tx.update(jax.grad(loss)(params), tx.init(params), params, value_fn=loss)[0]

    for name, (without, decayed) in jax.jit(update)(jnp.array([0, 2.0])).items():
        decays = (name == "kernel") == (mask is None)
        np.testing.assert_allclose(decayed - without, -0.006 * decays * params[name], atol=1e-7)
