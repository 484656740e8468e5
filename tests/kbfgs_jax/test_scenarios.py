"""What users run into. Scenario 7 is in `test_discovery`, and geometry in `test_statistics`."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import kbfgs_jax
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import Slots
from tests.kbfgs_jax.helpers import MLP, dense, dense_params, make_step, mlp_loss, normal, train

PARAMS, BATCHES = dense_params(4, 3, 4), np.asarray(normal(20, 16, 4))
TX = kbfgs_jax.kbfgs(update_period=3)
STEP = jax.jit(make_step(TX, mlp_loss))
close = functools.partial(chex.assert_trees_all_close, atol=1e-4)


def loop(step, carry, batches):
    for batch in batches:
        carry, _ = step(carry, batch)
    return carry


@functools.cache
def after(steps):
    return loop(STEP, (PARAMS, TX.init(PARAMS)), BATCHES[:steps])


def test_1_a_scan_equals_a_python_loop():
    close(train(TX, mlp_loss, PARAMS, BATCHES)[0], after(20)[0])


def test_2_flax_and_plain_jax_get_the_same_layers_and_updates():
    loss = lambda p, x: jnp.mean(jnp.sum((MLP().apply({"params": p}, x) - x) ** 2, -1))
    tables = [
        kbfgs_jax.describe(functools.partial(f, x=BATCHES[0]), PARAMS) for f in (loss, mlp_loss)
    ]
    assert tables[0] == tables[1]
    assert len(tables[0].preconditioned) == 4
    close(train(TX, loss, PARAMS, BATCHES)[0], after(20)[0])


def test_3_parameters_outside_any_layer_train():
    def loss(p, x):
        hidden = nn.LayerNorm().apply({"params": p["norm"]}, dense(p["Dense_0"], x))
        outputs = p["gain"] * hidden + jnp.mean(p["Dense_1"]["kernel"], axis=1)[None]
        return jnp.mean((outputs - x[:, :3] - 1) ** 2)

    params = PARAMS | {
        "gain": jnp.float32(0.1),
        "norm": {"scale": jnp.ones(3), "bias": jnp.zeros(3)},
    }
    trained, _, losses = train(TX, loss, params, BATCHES)
    moved = jax.tree.map(lambda a, b: bool(np.all(a != b)), *jax.device_get((trained, params)))
    assert not moved["Dense_1"].pop("bias")  # The loss does not read it.
    assert all(jax.tree.leaves(moved))
    assert losses[-1] < 0.7 * losses[0]


def test_4_bfloat16_parameters_with_a_float32_loss_and_gradient():
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), PARAMS)

    @jax.jit
    @chex.assert_max_traces(1)
    def step(carry, x):
        def update(params, state):
            value_fn = lambda p: mlp_loss(p, x)
            grads = jax.grad(value_fn)(optax.tree.cast(params, jnp.float32))
            updates, state = TX.update(grads, state, params, value_fn=value_fn)
            return optax.apply_updates(params, updates), state

        return jax.lax.cond(x[0, 0] < 9, update, lambda *carry: carry, *carry), None

    start = params, TX.init(params)
    end = loop(step, start, BATCHES)
    chex.assert_trees_all_equal_shapes_and_dtypes(start, end)
    chex.assert_trees_all_close(optax.tree.cast(end[0], jnp.float32), after(20)[0], atol=0.1)


def test_5_nnx_matches_linen_and_a_missing_argument_shows_the_call():
    class Model(nnx.Module):
        def __init__(self):
            for name, layer in PARAMS.items():
                options = {f"{key}_init": nn.initializers.constant(x) for key, x in layer.items()}
                setattr(self, name, nnx.Linear(*layer["kernel"].shape, **options, rngs=nnx.Rngs(0)))

    @nnx.jit
    def step(model, optimizer, x):
        graph, params = nnx.split(model)

        def value_fn(params):
            model = nnx.merge(graph, params)
            return jnp.mean(jnp.sum((model.Dense_1(jnp.tanh(model.Dense_0(x))) - x) ** 2, -1))

        optimizer.update(model, jax.grad(value_fn)(params), value_fn=value_fn)

    model = Model()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    for x in BATCHES[:10]:
        step(model, optimizer, x)
    close(nnx.to_pure_dict(nnx.state(model)), after(10)[0])
    with pytest.raises(ValueError, match="value_fn=lambda p"):
        optimizer.update(model, nnx.state(model))


def test_6_a_restored_run_continues_without_a_second_warm_start(tmp_path):
    build = lambda: kbfgs_jax.kbfgs_2021(0.02, 1.0, update_period=5)
    warm = lambda p: kbfgs_jax.warm_start(build(), p, [lambda p: mlp_loss(p, 3 * BATCHES[0])])
    step = jax.jit(make_step(build(), mlp_loss))
    saved = loop(step, (PARAMS, jax.jit(warm)(PARAMS)), BATCHES[:7])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step_7", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step_7", (PARAMS, build().init(PARAMS)))
    resumed = loop(jax.jit(make_step(build(), mlp_loss)), restored, BATCHES[7:])
    chex.assert_trees_all_equal(resumed, loop(step, saved, BATCHES[7:]))


def test_8_a_convolution_with_one_position_is_a_dense_layer():
    tx, images = kbfgs_jax.kbfgs_2021(0.02, 1.0), normal(6, 8, 3, 3, 2)
    params = dense_params(18, 2)["Dense_0"]
    as_window = lambda p: p | {"kernel": p["kernel"].reshape(3, 3, 2, 2)}
    layer = nn.Conv(2, (3, 3), padding="VALID")
    convolved = lambda p, x: jnp.mean(layer.apply({"params": p}, x) ** 2)
    flat = lambda p, x: jnp.mean(dense(p, x.reshape(8, 18)) ** 2)
    close(
        train(tx, convolved, as_window(params), images)[0],
        as_window(train(tx, flat, params, images)[0]),
    )


def test_9_the_second_pass_keeps_batch_statistics_and_dropout_and_moves_nothing():
    model = nnx.Sequential(
        nnx.Linear(4, 3, rngs=nnx.Rngs(0)),
        nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)),
        nnx.Linear(3, 2, rngs=nnx.Rngs(1)),
        nnx.Dropout(0.5, rngs=nnx.Rngs(2)),
    )
    optimizer = nnx.Optimizer(model, kbfgs_jax.kbfgs_2020(0.3, 0.3), wrt=nnx.Param)
    x = BATCHES[0] + 1
    batch_mean = model.layers[0](x).mean(0)

    @nnx.jit
    def step(model, optimizer):
        loss = lambda model: jnp.mean(model(x))
        graph, _, rest = nnx.split(nnx.clone(model), nnx.Param, ...)
        value_fn = lambda p: loss(nnx.merge(graph, p, rest, copy=True))
        optimizer.update(model, nnx.grad(loss)(model), value_fn=value_fn)

    step(model, optimizer)
    close(model.layers[1].mean[...], batch_mean / 2)
    # Under batch statistics the first layer's ḡ is zero. The last one's depends on the dropout
    # mask alone. So with the same statistics and mask in both passes, y is zero in both layers.
    pairs = [curvature.pair for curvature in optimizer.opt_state.curvature.values()]
    assert (
        max(np.abs(y[...]).max() for _, y in pairs)
        < 1e-6
        < max(np.abs(s[...]).max() for s, _ in pairs)
    )


@pytest.mark.parametrize("tx", [TX, kbfgs_jax.kbfgs_2020(0.3, 0.3, memory=2)])
def test_10_nothing_left_to_learn(tx):
    """The ReLUs are dead, and the output is at its minimum."""
    params = jax.tree.map(jnp.zeros_like, PARAMS)
    params["Dense_0"]["bias"] -= 1
    loss = lambda p, x: jnp.mean(dense(p["Dense_1"], jax.nn.relu(dense(p["Dense_0"], x))) ** 2)
    trained, state, _ = train(tx, loss, params, np.tile(BATCHES, (5, 1, 1)))
    chex.assert_trees_all_equal(trained, params)
    chex.assert_tree_all_finite(state)
    assert optax.tree.get(state, "skipped_updates") >= 2 * 33


def test_11_two_calls_equal_one_call_on_two_positions():
    params, batches = PARAMS["Dense_0"], BATCHES.reshape(20, 8, 2, 4)
    once = lambda p, x: jnp.mean(jnp.cos(dense(p, x)))
    twice = lambda p, x: jnp.mean(jnp.cos(jnp.stack([dense(p, x[:, 0]), dense(p, x[:, 1])])))
    tx = kbfgs_jax.kbfgs_2021(0.02, 1.0)
    close(train(tx, twice, params, batches)[0], train(tx, once, params, batches)[0])


def test_a_custom_rule_still_sets_the_gradient_of_earlier_layers():
    @jax.custom_vjp
    def reversing(x, kernel):
        return x @ kernel

    reversing.defvjp(lambda x, k: (x @ k, (x, k)), lambda r, g: (-g @ r[1].T, r[0].T @ g))
    loss = lambda p: jnp.mean(reversing(dense(p["Dense_0"], BATCHES[0]), p["Dense_1"]["kernel"]))
    ours = jax.jit(lambda p: Network(loss, p, Slots(p)).statistics()["5x3"].output_gradient()[0])
    close(ours(PARAMS), jax.jit(jax.grad(loss))(PARAMS)["Dense_0"]["bias"])


def test_losses_that_take_turns_keep_each_layer_s_factors_apart():
    params = {"a": {"kernel": jnp.ones((4, 2))}, "b": {"kernel": jnp.ones((4, 2))}}
    tx = kbfgs_jax.kbfgs_2021(0.0, 1.0, update_period=9)

    @jax.jit
    def run(carry):
        for head, x in (("b", BATCHES[0]), ("a", BATCHES[1])):
            carry, _ = make_step(tx, lambda p, x, head=head: jnp.mean(x @ p[head]["kernel"]))(
                carry, x
            )
        return carry[1].curvature["4x2"].inputs.matrix

    expected = [np.linalg.inv(x.T @ x / 16 + np.eye(4)) for x in BATCHES[1::-1]]
    close(run((params, tx.init(params))), np.stack(expected))
