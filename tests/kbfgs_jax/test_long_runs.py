"""Runs stay finite and live, and what is frozen or idle stays where it is."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kbfgs_jax
from tests.kbfgs_jax.helpers import dense, dense_params, make_step, mlp_loss, normal

METHODS = {
    "kbfgs": kbfgs_jax.kbfgs(weight_decay=0.01),
    "kbfgs_2020": kbfgs_jax.kbfgs_2020(0.03, 0.3),
    "kbfgs_2021": kbfgs_jax.kbfgs_2021(0.003, 0.3, weight_decay=0.01),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_100_000_steps_with_idle_saturated_and_frozen_layers(name):
    heads = ("live", "idle", "saturated", "frozen")
    params = {head: dense_params(3, 2)["Dense_0"] for head in heads}
    frozen = jax.tree.map(lambda _: False, params) | {"frozen": {"kernel": False, "bias": True}}
    tx, target = optax.chain(optax.freeze(frozen), METHODS[name]), normal(3, 2, seed=1)

    def loss(p, count):
        x = jax.random.normal(jax.random.key(count), (8, 4))
        error = lambda head: jnp.mean((dense(p[head], x[:, :3]) - x[:, :3] @ target) ** 2)
        noise = 0.1 * jnp.mean(x[:, 3:] * dense(p["live"], x[:, :3]))
        # Its gradient passes slowly through every magnitude, down to zero.
        fading = jnp.exp(-count / 100) * jnp.mean(jnp.tanh(dense(p["saturated"], x[:, :3])))
        return error("live") + noise + (count < 20) * error("idle") + fading + error("frozen")

    step = make_step(tx, loss)
    run = jax.jit(lambda carry, first: jax.lax.scan(step, carry, first + jnp.arange(1000))[0])
    early = carry = run((params, tx.init(params)), 0)
    for first in range(1000, 100_000, 1000):
        carry = run(carry, first)
    chex.assert_tree_all_finite(carry)
    np.testing.assert_allclose(carry[0]["live"]["kernel"], target, atol=0.05)
    chex.assert_trees_all_equal(carry[0]["idle"], early[0]["idle"])
    chex.assert_trees_all_equal(carry[0]["frozen"]["bias"], params["frozen"]["bias"])


def test_entries_whose_gradient_is_masked_do_not_move():
    params, tx = {"kernel": normal(4, 4)}, METHODS["kbfgs"]
    kept, x = np.tri(4, dtype=np.float32), normal(8, 4)
    step = make_step(tx, lambda p, _: jnp.mean((x @ (kept * p["kernel"]) - x) ** 2))
    (trained, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=10)
    np.testing.assert_array_equal(trained["kernel"] != params["kernel"], kept)


@pytest.mark.parametrize("name", METHODS)
def test_no_step_makes_a_batched_lapack_call(name):
    """Such a call blocks a thread of XLA's pool, so a few at once deadlock a CPU with few cores."""
    tx, x = METHODS[name], normal(8, 4)
    step = lambda p: make_step(tx, mlp_loss)((p, tx.init(p)), x)
    stacked = jax.tree.map(lambda p: jnp.stack([p, p]), dense_params(4, 4, 4))
    text = jax.jit(jax.vmap(step)).trace(stacked).lower(lowering_platforms=("cpu",)).as_text()
    results = re.findall(r"@lapack_.*-> \(?tensor<([\dx]+)xf32>", text)
    assert bool(results) == (name != "kbfgs")  # The published methods invert once, at the start.
    assert all(shape.count("x") == 1 for shape in results)
