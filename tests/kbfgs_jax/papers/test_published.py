"""The published methods against a NumPy reference, step for step."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kbfgs_jax
from tests.kbfgs_jax import reference
from tests.kbfgs_jax.helpers import dense_params, make_step, mlp_loss, normal, train

# Seventeen inputs, so that the padding of the factors takes part.
PARAMS, BATCHES = dense_params(17, 3, 17), np.asarray(normal(12, 16, 17) / 2 + 0.3, float)


def as_matrices(params):
    return [
        np.vstack([layer["kernel"], layer["bias"]]).T.astype(float) for layer in params.values()
    ]


def check_steps(tx, loss, expected, start):
    with jax.enable_x64(True):
        params = jax.tree.map(jnp.float64, PARAMS)
        carry, step = (params, start(params)), jax.jit(make_step(tx, loss))
        for batch, weights in zip(BATCHES, expected, strict=True):
            carry, _ = step(carry, batch)
            chex.assert_trees_all_close(as_matrices(carry[0]), weights, rtol=0, atol=1e-10)


@pytest.mark.parametrize("memory", [None, 3])
def test_2020_matches_the_reference(memory):
    """The L2 term is in the loss and must stay out of ḡ; a memory of three wraps three times."""
    loss = lambda p, x: mlp_loss(p, x) + 0.01 / 2 * optax.tree.norm(p, squared=True)
    tx, warm = kbfgs_jax.kbfgs_2020(0.2, 0.3, memory=memory), BATCHES[5:8]
    value_fns = (lambda p, x=x: loss(p, x) for x in warm)
    expected = reference.kbfgs_2020(as_matrices(PARAMS), warm, BATCHES, 0.2, 0.3, 0.01, memory)
    check_steps(tx, loss, expected, jax.jit(lambda p: kbfgs_jax.warm_start(tx, p, value_fns)))


def test_2021_matches_the_reference_when_a_chain_alters_its_step():
    ours = kbfgs_jax.kbfgs_2021(0.05, 2.0, update_period=2, weight_decay=0.1)
    tx = optax.chain(ours, optax.scale(0.5))
    expected = reference.kbfgs_2021(as_matrices(PARAMS), BATCHES, 0.05, 2.0, 2, 0.1, shrink=0.5)
    check_steps(tx, mlp_loss, expected, tx.init)


def test_2020_adds_a_damping_above_one_instead_of_meeting_the_pole():
    """Here y = s, where the paper's second stage divides by zero. H_g must be 1 / (1 + λ_g)."""
    loss = lambda p, x: jnp.mean((x @ p["kernel"]) ** 2) / 2
    params = {"kernel": jnp.ones((2, 1))}
    _, state, _ = train(kbfgs_jax.kbfgs_2020(0.1, 4.0), loss, params, normal(1, 8, 2) + 1)
    np.testing.assert_allclose(state.curvature["2x1"].outputs.matrix, 1 / 3, rtol=1e-5)


def test_pairs_come_from_the_loss_and_not_from_clipped_gradients():
    """With a clip that halves them and twice the rate, the run must be the same."""
    batches = BATCHES.astype(np.float32)
    plain, *_ = train(kbfgs_jax.kbfgs_2020(0.2, 0.3), mlp_loss, PARAMS, batches)
    halved = optax.chain(optax.scale(0.5), kbfgs_jax.kbfgs_2020(0.4, 0.3))
    chex.assert_trees_all_close(train(halved, mlp_loss, PARAMS, batches)[0], plain, atol=1e-5)


def test_warm_start_reaches_into_a_chain_and_changes_nothing_else():
    tx = optax.chain(optax.ema(0.5), kbfgs_jax.kbfgs_2020(optax.constant_schedule(0.1), 1.0))
    params, x = {"kernel": jnp.ones((2, 1))}, np.asarray(normal(2, 8, 2))
    state = kbfgs_jax.warm_start(tx, params, [lambda p, x=x: (x @ p["kernel"]).sum() for x in x])
    rows = x.reshape(16, 2)
    inverse = np.linalg.inv(rows.T @ rows / 16 + np.eye(2))
    np.testing.assert_allclose(state[1].curvature["2x1"].inputs.matrix[0], inverse, atol=1e-6)
    assert state[0].count == state[1].count == 0


def test_warm_start_refuses_what_cannot_start():
    params, tx = {"kernel": jnp.ones((2, 1))}, kbfgs_jax.kbfgs_2020(0.1, 1.0)
    poisoned = lambda p: (jnp.full((8, 2), jnp.nan) @ p["kernel"]).sum()
    with pytest.raises(ValueError, match="is empty"):
        kbfgs_jax.warm_start(tx, params, [])
    with pytest.raises(ValueError, match="no K-BFGS"):
        kbfgs_jax.warm_start(optax.adam(0.1), params, [poisoned])
    with pytest.raises(ValueError, match="started no layer"):
        kbfgs_jax.warm_start(tx, params, [poisoned])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", -1),
        ("damping", 0),
        ("damping", optax.constant_schedule(1)),
        ("memory", 0),
        ("update_period", 1.5),
        ("weight_decay", -1),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        kbfgs_jax.kbfgs_2021(**{"learning_rate": 0.1, "damping": 0.1, name: value})
