import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

from landscape_jax import rk2, rk2_value_and_grad
from tests.landscape_jax.helpers import (
    KEY,
    close,
    cross_entropy,
    examples,
    flat,
    linen_variables,
    loss,
    mlp,
)


def descend(tx, value_fn, params, steps):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0]


def quartic(theta):
    return theta**4 / 4


@pytest.mark.parametrize(
    ("method", "one_step", "error"),
    [
        ("midpoint", 0.9142625, 6.94e-6),
        ("ralston", 0.9140222, 5.94e-6),
        (0.75, 0.9139031, 5.44e-6),
        ("heun", 0.9135500, 3.94e-6),
    ],
)
def test_second_order_on_a_quartic(method, one_step, error):
    def solve(h, steps):
        return float(descend(optax.chain(rk2(h, method), optax.sgd(h)), quartic, 1.0, steps))

    with jax.enable_x64(True):
        assert solve(0.1, 1) == pytest.approx(one_step, abs=1e-7)
        errors = np.abs([solve(1 / n, n) - 3**-0.5 for n in (32, 64, 128)])
    np.testing.assert_allclose(np.log2(errors[:-1] / errors[1:]), 2, atol=0.05)
    assert errors[-1] == pytest.approx(error, rel=2e-3)


def test_a_schedule_keeps_the_second_order():
    def error(n):
        rates = optax.linear_schedule(1.5 / n, 0.5 / n, n - 1)  # They sum to 1.
        return descend(optax.chain(rk2(rates), optax.sgd(rates)), quartic, 1.0, n) - 3**-0.5

    with jax.enable_x64(True):
        assert np.log2(float(error(32) / error(64))) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    "base",
    [
        optax.sgd(0.1),
        optax.sgd(0.1, 0.9),
        optax.rmsprop(0.01),
        optax.adadelta(1.0),
        optax.adam(0.01),
    ],
    ids=["sgd", "momentum", "rmsprop", "adadelta", "adam"],
)
def test_on_a_quadratic_any_optimizer_descends_the_modified_loss(base):
    curvature, start = jnp.array([1.0, 3.0]), jnp.array([1.0, -2.0])
    quadratic = lambda scales: lambda p: (scales * p**2).sum() / 2
    actual = descend(optax.chain(rk2(0.2, "ralston"), base), quadratic(curvature), start, 5)
    close(actual, descend(optax.chain(base), quadratic(curvature - 0.1 * curvature**2), start, 5))


def test_the_wrapper_with_train_state_equals_the_chain():
    params, batch, rates = mlp(0), examples(), optax.linear_schedule(0.5, 0.1, 4)
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.01))

    @jax.jit
    def step(state):
        _, grads = rk2_value_and_grad(loss, rates)(state.params, batch, count=state.step)
        return state.apply_gradients(grads=grads)

    for _ in range(4):
        state = step(state)
    chained = descend(
        optax.chain(rk2(rates), optax.adam(0.01)), lambda p: loss(p, batch), params, 4
    )
    close(flat(state.params), flat(chained))


def test_a_frozen_parameter_stays_out_of_the_probe():
    value_fn, params = lambda p: (p["a"] * p["b"] - 1) ** 2, {"a": 2.0, "b": 3.0}
    base = optax.partition({"a": optax.sgd(0.01), "b": optax.set_to_zero()}, {"a": "a", "b": "b"})
    tx = optax.chain(rk2(0.01, "midpoint", mask={"a": True, "b": False}), base)
    close(flat(descend(tx, value_fn, params, 1)), [2 - 0.273, 3])
    unmasked = optax.chain(rk2(0.01, "midpoint"), base)
    close(flat(descend(unmasked, value_fn, params, 1)), [2 - 0.25317, 3])
    with pytest.raises(ValueError, match="its own `mask`"):
        descend(optax.masked(rk2(0.01), {"a": True, "b": False}), value_fn, params, 1)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=False)(x))


def test_statistics_and_aux_come_from_the_first_pass_and_the_probe_shares_its_dropout():
    x, y = examples()
    variables = linen_variables(Noisy(), x, 0)

    def fn(params):
        options = {"rngs": {"dropout": KEY}, "mutable": "batch_stats"}
        outputs, statistics = Noisy().apply(variables | {"params": params}, x, **options)
        return cross_entropy(outputs, y), statistics

    plain = jax.jit(jax.value_and_grad(fn, has_aux=True))
    value, first = plain(variables["params"])
    _, second = plain(
        jax.tree.map(lambda p, g: p - 0.3 * np.asarray(g), variables["params"], first)
    )
    actual, grads = jax.jit(rk2_value_and_grad(fn, 0.3, has_aux=True))(variables["params"])
    chex.assert_trees_all_close(actual, value, rtol=1e-5)
    close(flat(grads), (flat(first) + flat(second)) / 2)


def test_nnx_optimizer_forwards_the_loss():
    model, x = nnx.Linear(9, 1, rngs=nnx.Rngs(0)), examples()[0]
    graph, start = nnx.split(nnx.clone(model))
    value_fn = lambda params: (nnx.merge(graph, params)(x) ** 4).mean()
    tx = optax.chain(rk2(0.01), optax.sgd(0.01))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, jax.grad(value_fn)(nnx.state(m)), value_fn=value_fn))(
        model, optimizer
    )
    close(flat(nnx.state(model)), flat(descend(tx, value_fn, start, 1)))


@pytest.mark.parametrize("kind", ["shard_map", "unchecked", "vmap"])
@pytest.mark.parametrize("named", [True, False], ids=["axis_name", "averaged_loss"])
def test_replicas_average_both_gradients(kind, named):
    params, batch = mlp(0), examples(8)
    averaged = lambda *args: jax.lax.pmean(loss(*args), "data")
    local = (
        rk2_value_and_grad(loss, 0.5, axis_name="data")
        if named
        else rk2_value_and_grad(averaged, 0.5)
    )
    whole = jax.jit(rk2_value_and_grad(loss, 0.5))(params, batch)
    if kind == "vmap":
        batch = jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), batch)
        split = jax.vmap(local, (None, 0), None, axis_name="data")
    else:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
        specs = {"in_specs": (P(), P("data")), "out_specs": P()}
        split = jax.shard_map(local, mesh=mesh, **specs, check_vma=kind == "shard_map")
    close(flat(jax.jit(split)(params, batch)), flat(whole))


@pytest.mark.parametrize("method", ["midpoint", "ralston", "heun"])
def test_multi_steps_keeps_the_accumulated_gradient(method):
    # The micro-batches share their curvature, so the last one's correction is that of the mean.
    quadratic = lambda target: lambda p: jnp.sum(jnp.array([1.0, 3.0]) * (p - target) ** 2)
    tx, start = optax.chain(rk2(0.1, method), optax.sgd(0.1)), jnp.array([1.0, -2.0])
    accumulating = optax.MultiSteps(tx, 2)
    state = accumulating.init(start)
    for value_fn in map(quadratic, (5.0, -1.0)):
        grads = jax.grad(value_fn)(start)
        updates, state = accumulating.update(grads, state, start, value_fn=value_fn)
    close(start + updates, descend(tx, quadratic(2.0), start, 1))


def test_weight_decay_before_it_is_kept_and_grad_spares_a_pass():
    tx, theta, calls = optax.chain(optax.add_decayed_weights(2.0), rk2(0.1, "midpoint")), 1.0, []
    value_fn = lambda p: calls.append(p) or quartic(p)
    for extra, passes in [({}, 2), ({"grad": 1.0}, 1)]:
        calls.clear()
        updates, _ = tx.update(jnp.float32(1), tx.init(theta), theta, value_fn=value_fn, **extra)
        close(updates, 2 + (1 - 0.05 * 3) ** 3)
        assert len(calls) == passes


def test_zeros_stay_zero_if_frozen_but_not_if_the_gradient_was_zero():
    # The gradient by b[1:] is zero at the start, and not at the probe.
    value_fn = lambda p: (p["a"] - 1) ** 2 + p["b"][0] ** 2 + p["a"] * p["b"][1:].sum()
    params, tx = {"a": jnp.float32(0), "b": jnp.ones(3).at[1:].set(0.5)}, rk2(0.1)

    def moves(*kept):
        grads = jax.grad(value_fn)(params)
        grads["b"] *= jnp.array(kept)
        return (tx.update(grads, tx.init(params), params, value_fn=value_fn)[0]["b"] != 0).tolist()

    assert moves(1, 1, 1) == [True] * 3
    assert moves(0, 0, 0) == [False] * 3


def test_a_compiled_step_takes_two_gradients_not_three():
    def products(tx):
        def step(params, batch):
            value_fn = lambda p: loss(p, batch)
            return tx.update(jax.grad(value_fn)(params), tx.init(params), params, value_fn=value_fn)

        return jax.jit(step).lower(mlp(0), examples()).compile().as_text().count(" dot(")

    plain = products(optax.chain(optax.sgd(0.1)))
    assert products(optax.chain(rk2(0.1), optax.sgd(0.1))) == 2 * plain > 0


def test_accumulating_inside_the_loss_equals_the_whole_batch():
    params, batch = mlp(0), examples(8)
    halves = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch)
    accumulated = lambda p: jax.lax.map(lambda half: loss(p, half), halves).mean()
    tx = optax.chain(rk2(0.5), optax.sgd(0.5))
    whole = descend(tx, lambda p: loss(p, batch), params, 2)
    close(flat(descend(tx, accumulated, params, 2)), flat(whole))


def test_a_probe_outside_the_domain_is_skipped_and_counted():
    tx, theta = rk2(10.0), jnp.float32(1)
    updates, state = tx.update(jnp.float32(0.5), tx.init(theta), theta, value_fn=jnp.sqrt)
    assert (updates, state.skipped, state.count) == (0.5, 1, 1)


def test_mistakes_say_what_to_pass():
    tx = rk2(0.1)
    with pytest.raises(ValueError, match="value_fn=lambda"):
        tx.update(1.0, tx.init(1.0), 1.0)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(1.0, tx.init(1.0), value_fn=quartic)
    with pytest.raises(ValueError, match="count="):
        rk2_value_and_grad(quartic, optax.constant_schedule(0.1))(1.0)
    for method in ("euler", 0, -1.0):
        with pytest.raises(ValueError, match="'midpoint'"):
            rk2(0.1, method)
    with pytest.raises(ValueError, match="step_size"):
        rk2(-0.1)
