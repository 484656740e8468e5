"""The properties that every transformation keeps, so that it works wherever optax's own do."""

import functools
import re

import chex
import flax.training.train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.contract.subjects import (
    RATE,
    STEPS,
    batch_at,
    compiled,
    loop,
    loss,
    make_batches,
    make_params,
    scan,
    step,
    update,
)

# Quantization levels have 16 significant bits, so rounding can move one by 3e-5.
assert_close = functools.partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-5)


def run(tx, params, **options):
    return jax.jit(lambda params: scan(tx, params, **options))(params)


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def shapes_after_update(tx, params, **options):
    """Returns the abstract initial state, updates and next state."""

    def first_update(params):
        state = tx.init(params)
        return state, *update(tx, params, state, batch_at(0), **options)

    return jax.eval_shape(first_update, params)


def test_01_eager_equals_jit_and_init_takes_shapes(subject, params):
    tx = subject()
    eager, _ = step(tx, params, tx.init(params), batch_at(0))
    assert_close(eager, loop(subject, params, steps=[0])[0])
    assert loss(eager, batch_at(0)) != loss(params, batch_at(0))

    abstract = jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal_shapes_and_dtypes(tx.init(abstract), tx.init(params))


def test_02_second_step_is_not_traced(subject, params):
    tx = subject()
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *args: step(tx, *args), n=1))
    start = params, tx.init(params)
    jitted.trace(*start, batch_at(0))
    after = compiled(subject)[1](*start, batch_at(0))
    jitted.trace(*after, batch_at(1))
    assert types(after) == types(start)


def test_03_state_is_stable_under_scan_and_cond(subject, params, expected):
    tx = subject()
    assert_close(run(tx, params), expected)

    def maybe_step(params, state):
        # The loss, an extra argument, has another dtype than the parameters.
        half = lambda *args: loss(*args).astype(jnp.bfloat16)
        take = lambda: step(tx, params, state, batch_at(0), loss=half)
        return jax.lax.cond(params["gain"] > 0, take, lambda: (params, state))

    _, state = jax.eval_shape(maybe_step, params, compiled(subject)[0](params))
    counts = [count for _, count in optax.tree.get_all_with_path(state, "count")]
    assert all(count.dtype == jnp.int32 for count in counts)


def test_03_counters_saturate(subject, params):
    most = np.iinfo(np.int32).max
    state = jax.tree.map_with_path(
        lambda path, leaf: jnp.full_like(leaf, most) if str(path[-1]) == ".count" else leaf,
        loop(subject, params)[1],
    )
    params, state = loop(subject, params, state, [0])
    chex.assert_tree_all_finite(params)
    assert all(count == most for _, count in optax.tree.get_all_with_path(state, "count"))


def test_04_and_10_chain_passes_params_by_name_and_unknown_arguments(subject, params, expected):
    tx = subject()
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    by_name = optax.GradientTransformationExtraArgs(
        tx.init, lambda updates, state, p, **extra: tx.update(updates, state, params=p, **extra)
    )
    chained = optax.chain(optax.clip_by_global_norm(1e6), by_name)
    assert_close(run(chained, params, unknown=jnp.ones(3), value=0.5), expected)


def test_04_updates_point_downhill(subject, params):
    # The first step also moves a quantized leaf onto its grid, so look at a float leaf.
    after, _ = loop(subject, params, steps=[0])
    gradient = jax.grad(loss)(params, batch_at(0))["gain"]
    assert (after["gain"] - params["gain"]) * gradient < 0


def test_05_partition_may_hide_a_bias(subject, params):
    labels = {"dense": {"kernel": "ours", "bias": "frozen"}, "gain": "frozen"}
    tx = optax.partition({"ours": subject(), "frozen": optax.set_to_zero()}, labels)

    def filled_loss(visible, batch):
        kernel = visible["dense"]["kernel"]
        return loss(params | {"dense": params["dense"] | {"kernel": kernel}}, batch)

    partitioned = run(tx, params, loss=filled_loss)
    alone = run(subject(), {"dense": {"kernel": params["dense"]["kernel"]}}, loss=filled_loss)
    assert_close(partitioned, params | {"dense": params["dense"] | alone["dense"]})


def test_05_a_loss_that_misses_hidden_leaves_gets_advice(subject, params):
    tx = optax.masked(subject(), {"dense": {"kernel": True, "bias": False}, "gain": True})
    if subject.needs_value_fn:
        with pytest.raises((ValueError, TypeError), match="mask"):
            shapes_after_update(tx, params)
    else:
        chex.assert_trees_all_equal_shapes(shapes_after_update(tx, params)[1], params)


def test_06_inject_hyperparams(subject, params, expected):
    injected = optax.inject_hyperparams(subject.factory, static_args=subject.static_args)
    tx = injected(**{subject.rate_name: RATE}, **dict(subject.options))
    assert_close(run(tx, params), expected)


def test_07_schedule_equals_number_and_is_followed(subject, params):
    after = run(subject(lambda count: jnp.where(count < 2, RATE, 0.0)), params)
    assert_close(after["gain"], loop(subject, params, steps=[0, 1])[0]["gain"])


def test_08_multi_steps(subject, params, expected):
    accumulated = optax.MultiSteps(subject(), 2)
    tx = optax.chain(optax.GradientTransformationExtraArgs(accumulated.init, accumulated.update))
    twice = tuple(np.repeat(array, 2, axis=0) for array in make_batches())
    assert_close(run(tx, params, batches=twice), expected)


def test_09_apply_if_finite_skips_a_bad_batch(subject, params, expected):
    with_nan = tuple(np.insert(array, 1, np.nan, axis=0) for array in make_batches())
    assert_close(run(optax.apply_if_finite(subject(), 5), params, batches=with_nan), expected)


def test_09_zero_gradients_stay_finite(subject):
    params = jax.tree.map(jnp.zeros_like, make_params())
    init, one_step = compiled(subject)
    carry = params, init(params)
    for _ in range(12):
        carry = one_step(*carry, tuple(map(np.zeros_like, batch_at(0))))
    chex.assert_tree_all_finite(carry)


def test_10_missing_value_fn_is_named(subject, params):
    tx = subject()
    call = lambda: jax.eval_shape(lambda p: tx.update(p, tx.init(p), p)[0], params)
    if subject.needs_value_fn:
        with pytest.raises(ValueError, match="value_fn="):
            call()
    else:
        chex.assert_trees_all_equal_shapes(call(), params)


def test_11_missing_params_are_named(subject, params):
    state = compiled(subject)[0](params)
    with pytest.raises(ValueError, match="needs the parameters"):
        subject().update(params, state, value_fn=lambda p: loss(p, batch_at(0)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_12_half_precision_keeps_its_dtypes(subject, dtype):
    params = make_params(dtype)
    state, updates, next_state = shapes_after_update(subject(), params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, next_state)
    if subject.quantizes:
        assert updates["dense"].pop("kernel").dtype == jnp.float32
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(updates))


def test_12_bfloat16_follows_float32(subject, expected):
    after = run(subject(), make_params(jnp.bfloat16))
    chex.assert_tree_all_finite(after)
    assert_close(after["gain"].astype(jnp.float32), expected["gain"], atol=0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_13_x64_keeps_dtypes(subject, dtype):
    with jax.enable_x64(True):
        state, updates, next_state = shapes_after_update(subject(), make_params(dtype))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, next_state)
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(updates))
    if dtype == np.float32:
        assert all(leaf.dtype != np.float64 for leaf in jax.tree.leaves(state))


def test_14_none_leaves_stay_none(subject, params):
    _, updates, _ = shapes_after_update(subject(), params | {"absent": None})
    assert updates["absent"] is None


def test_15_integer_leaves_get_integer_zeros_or_are_named(subject, params):
    params |= {"tally": jnp.int32(2**24 + 1)}
    tx, value_fn = (subject.unchained or subject)(), lambda p: loss(p, batch_at(0))

    def tally_update(params):
        grads = jax.grad(value_fn, allow_int=True)(params) | {"tally": jnp.int32(0)}
        return tx.update(grads, tx.init(params), params, value_fn=value_fn)[0]["tally"]

    try:
        outcome = jax.jit(tally_update)(params)
    except (TypeError, ValueError) as error:
        outcome = error
    if isinstance(outcome, Exception):
        assert "tally" in str(outcome)
    else:
        assert outcome.dtype == jnp.int32
        assert outcome == 0


def test_16_empty_tree(subject):
    tx = subject()
    assert tx.update({}, tx.init({}), {}, value_fn=lambda _: jnp.float32(0))[0] == {}


def test_16_mask_that_hides_everything(subject, params):
    tx = optax.masked(subject(), jax.tree.map(lambda _: False, params))
    hidden = lambda p: tx.update(p, tx.init(p), p, value_fn=lambda _: jnp.float32(0))[0]
    chex.assert_trees_all_equal(jax.jit(hidden)(params), params)


def test_17_params_and_state_can_be_donated(subject, params, expected):
    tx = subject()
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    state = tx.init(params)
    for index in range(STEPS):
        params, state = donating(params, state, batch_at(index))
    assert_close(params, expected)


def test_18_tree_map_params(subject, params):
    state = loop(subject, params)[1]
    chex.assert_trees_all_equal(optax.tree.map_params(subject(), lambda leaf: leaf, state), state)


def test_19_vmap_over_rates_and_params_equals_a_loop(subject, params, expected):
    other = make_params(seed=1)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), params, other, other)
    rates = jnp.array([RATE, RATE, 0.0])
    after = jax.jit(jax.vmap(lambda rate, p: scan(subject(rate), p)))(rates, stacked)
    first, second, third = (jax.tree.map(lambda leaf, i=i: leaf[i], after) for i in range(3))
    assert_close(first, expected)
    assert_close(second, loop(subject, other)[0])
    assert third["gain"] == other["gain"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_20_sharded_batch_and_params_match_one_device(subject, params, expected, axis_type):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((2, 2), ("batch", "model"), (axis_type,) * 2, devices=devices)
    place = lambda tree, spec: jax.device_put(tree, NamedSharding(mesh, spec))
    specs = {"dense": {"kernel": P(None, "model"), "bias": P("model")}, "gain": P()}
    with jax.set_mesh(mesh):
        params = jax.tree.map(place, params, specs)
        batches = place(make_batches(), P(None, "batch"))
        # The scan also proves that the state's sharded types do not change.
        after = jax.jit(lambda p, b: scan(subject(), p, b))(params, batches)
        if axis_type == AxisType.Explicit:
            assert types(after) == types(params)
    assert_close(jax.device_get(after), jax.device_get(expected))


def test_20_shard_map_matches_one_device(subject, params, expected):
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    mean_loss = lambda p, batch: jax.lax.pmean(loss(p, batch), "batch")
    sharded = jax.shard_map(
        lambda p, batches: scan(subject(), p, batches, loss=mean_loss),
        mesh=mesh,
        in_specs=(P(), P(None, "batch")),
        out_specs=P(),
    )
    after = jax.jit(sharded)(jax.device_get(params), make_batches())
    assert_close(jax.device_get(after), jax.device_get(expected))


def test_21_orbax_round_trip_equals_an_unbroken_run(subject, params, expected, tmp_path):
    halfway = loop(subject, params, steps=range(2))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", (params, compiled(subject)[0](params)))
    after, _ = loop(subject, *jax.device_get(restored), range(2, STEPS))
    chex.assert_trees_all_equal(after, expected)


def test_22_train_state_works_or_says_why_not(subject, params):
    def first_step(params):
        create = flax.training.train_state.TrainState.create
        state = create(apply_fn=None, params=params, tx=subject())
        return state.apply_gradients(grads=jax.grad(loss)(params, batch_at(0))).params

    if subject.needs_value_fn:
        with pytest.raises(ValueError, match="TrainState"):
            jax.jit(first_step)(params)
    else:
        assert_close(jax.jit(first_step)(params), loop(subject, params, steps=[0])[0])


class Model(nnx.Module):
    def __init__(self, params):
        self.dense = nnx.Linear(8, 4, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        self.dense.kernel[...] = params["dense"]["kernel"]
        self.dense.bias[...] = params["dense"]["bias"]
        self.gain = nnx.Param(params["gain"])

    def loss(self, batch):
        x, y = batch
        return jnp.mean((self.gain[...] * jnp.tanh(self.dense(x)) - y) ** 2)


def test_23_nnx_optimizer_matches_plain_trees(subject, params, expected):
    model = Model(params)
    optimizer = nnx.Optimizer(model, subject(), wrt=nnx.Param)

    @nnx.jit
    def one_step(model, optimizer, batch):
        graph, state = nnx.split(model)
        value_fn = lambda state: nnx.merge(graph, state).loss(batch)
        optimizer.update(model, jax.grad(value_fn)(state), value_fn=value_fn)

    for index in range(STEPS):
        one_step(model, optimizer, batch_at(index))
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_lowers_for_accelerators_without_callbacks_or_float64(subject, params, platform):
    init, one_step = compiled(subject)
    exported = jax.export.export(one_step, platforms=[platform])(params, init(params), batch_at(0))
    # `export` itself refuses a host callback.
    assert not re.search(r"[<x]f64>", exported.mlir_module())
