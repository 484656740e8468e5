"""The properties that every transformation keeps, so that it works wherever optax's own do."""

import functools

import chex
import flax.training.train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import lab_jax
from tests.contract.subjects import (
    RATE,
    STEPS,
    assert_close,
    batch_at,
    compiled,
    loop,
    loss,
    make_batches,
    make_params,
    plain_result,
    run,
    scan,
    step,
    types,
    update,
)


def shapes_after_update(tx, params, **options):
    """Returns the abstract initial state, updates and next state."""

    def first_update(params):
        state = tx.init(params)
        return state, *update(tx, params, state, batch_at(0), **options)

    return jax.eval_shape(first_update, params)


def test_01_eager_equals_jit_and_init_takes_shapes(family, params):
    tx = family()
    eager, _ = step(tx, params, tx.init(params), batch_at(0))
    assert_close(eager, loop(family, params, steps=[0])[0])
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


def test_03_state_is_stable_under_scan_and_cond(family, params):
    expected = plain_result(family)
    tx = family()
    assert_close(run(tx, params), expected)

    def maybe_step(params, state):
        # The loss, an extra argument, has another dtype than the parameters.
        half = lambda *args: loss(*args).astype(jnp.bfloat16)
        take = lambda: step(tx, params, state, batch_at(0), loss=half)
        return jax.lax.cond(params["gain"] > 0, take, lambda: (params, state))

    _, state = jax.eval_shape(maybe_step, params, compiled(family)[0](params))
    counts = [count for _, count in optax.tree.get_all_with_path(state, "count")]
    assert {count.dtype for count in counts} == {jnp.dtype("int32")}


def test_03_counters_saturate(subject, params):
    most = np.iinfo(np.int32).max
    state = jax.tree.map_with_path(
        lambda path, leaf: jnp.full_like(leaf, most) if str(path[-1]) == ".count" else leaf,
        loop(subject, params)[1],
    )
    params, state = loop(subject, params, state, [0])
    chex.assert_tree_all_finite(params)
    assert {int(count) for _, count in optax.tree.get_all_with_path(state, "count")} == {most}


def test_04_and_10_chain_passes_params_by_name_and_unknown_arguments(family, params):
    expected = plain_result(family)
    tx = family()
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


def test_05_partition_may_hide_a_bias(family, params):
    labels = {"dense": {"kernel": "ours", "bias": "frozen"}, "gain": "frozen"}
    tx = optax.partition({"ours": family(), "frozen": optax.set_to_zero()}, labels)

    def filled_loss(visible, batch):
        kernel = visible["dense"]["kernel"]
        return loss(params | {"dense": params["dense"] | {"kernel": kernel}}, batch)

    partitioned = run(tx, params, loss=filled_loss)
    alone = run(family(), {"dense": {"kernel": params["dense"]["kernel"]}}, loss=filled_loss)
    assert_close(partitioned["dense"].pop("kernel"), alone["dense"]["kernel"])
    chex.assert_trees_all_equal(partitioned, params | {"dense": {"bias": params["dense"]["bias"]}})


def test_05_a_loss_that_misses_hidden_leaves_gets_advice(subject, params):
    tx = optax.masked(subject(), {"dense": {"kernel": True, "bias": False}, "gain": True})
    if subject.needs_value_fn:
        with pytest.raises((ValueError, TypeError), match="mask"):
            shapes_after_update(tx, params)
    else:
        chex.assert_trees_all_equal_shapes(shapes_after_update(tx, params)[1], params)


@pytest.mark.parametrize("order", ["before", "after"])
def test_05_frozen_leaves_move_not_by_one_bit(family, order):
    # The bias shares a layer with a trained kernel, and the frozen kernel feeds that layer.
    params = make_params() | {"first": {"kernel": jnp.cos(np.arange(64.0).reshape(8, 8) ** 2) / 2}}
    frozen = {"first": {"kernel": True}, "dense": {"kernel": False, "bias": True}, "gain": False}
    deeper = lambda p, batch: loss(p, (batch[0] @ p["first"]["kernel"], batch[1]))
    pair = optax.freeze(frozen), family()
    tx = optax.chain(*(pair if order == "before" else pair[::-1]))
    start = lab_jax.init(tx, params) if family.quantizes else (params, tx.init(params))
    body = lambda carry, batch: (step(tx, *carry, batch, loss=deeper), None)
    (after, _), _ = jax.jit(lambda carry: jax.lax.scan(body, carry, make_batches()))(start)
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), after, start[0])
    assert moved == jax.tree.map(lambda flag: not flag, frozen)


def test_06_inject_hyperparams(subject, params):
    injected = optax.inject_hyperparams(subject.factory, static_args=subject.static_args)
    tx = injected(**{subject.rate_name: RATE}, **dict(subject.options))
    assert_close(run(tx, params), plain_result(subject))


def test_07_schedule_equals_number_and_is_followed(subject, params):
    after = run(subject(lambda count: jnp.where(count < 2, RATE, 0.0)), params)
    assert_close(after["gain"], loop(subject, params, steps=[0, 1])[0]["gain"])


def test_08_multi_steps(family, params):
    expected = plain_result(family)
    accumulated = optax.MultiSteps(family(), 2)
    tx = optax.chain(optax.GradientTransformationExtraArgs(accumulated.init, accumulated.update))
    twice = tuple(np.repeat(array, 2, axis=0) for array in make_batches())

    def micro_step(carry, inputs):
        # The micro-batches' gradients differ by noise that only their mean is free of.
        (params, state), (batch, noise) = carry, inputs
        value_fn = lambda p: loss(p, batch)
        grads = jax.tree.map(lambda g: g + noise, jax.grad(value_fn)(params))
        updates, state = tx.update(grads, state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), None

    inputs = twice, np.tile(np.float32([1, -1]) / 64, STEPS)
    after = jax.jit(lambda p: jax.lax.scan(micro_step, (p, tx.init(p)), inputs)[0][0])(params)
    assert_close(after, expected)


def test_08_a_chain_that_drops_value_fn_before_multi_steps_is_explained(subject, params):
    tx = optax.chain(optax.MultiSteps(subject(), 2))
    if subject.needs_value_fn:
        with pytest.raises(ValueError, match=r"MultiSteps.*ExtraArgs\(ms.init, ms.update\)"):
            shapes_after_update(tx, params)
    else:
        chex.assert_trees_all_equal_shapes(shapes_after_update(tx, params)[1], params)


def test_09_apply_if_finite_skips_a_bad_batch(family, params):
    expected = plain_result(family)
    with_nan = tuple(np.insert(array, 1, np.nan, axis=0) for array in make_batches())
    assert_close(run(optax.apply_if_finite(family(), 5), params, batches=with_nan), expected)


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
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(updates))


def test_12_bfloat16_follows_float32_and_skips_a_bad_batch(family):
    narrow = make_params(jnp.bfloat16)
    if not family.quantizes:  # Smaller weights, so that a cautious first step is not mere rounding.
        narrow["dense"] = jax.tree.map(lambda leaf: leaf / 16, narrow["dense"])
    wide = optax.tree.cast(narrow, jnp.float32)
    batches = tuple(np.stack([np.nan * array[0], *array[:2]]) for array in make_batches())
    after = run(optax.apply_if_finite(family(), 5), narrow, batches=batches)
    chex.assert_trees_all_equal_dtypes(after, narrow)
    expected = loop(family, wide, steps=range(2))[0]
    distance = lambda a, b: np.linalg.norm(np.float32(a) - b)
    for leaf in ("kernel", "bias"):
        got, right, start = (tree["dense"][leaf] for tree in (after, expected, wide))
        # No update at all would be at 1. Rounding to 8 bits accounts for up to about 0.2.
        assert distance(got, right) < 0.3 * distance(start, right)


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


def test_17_params_and_state_can_be_donated(family, params):
    expected = plain_result(family)
    tx = family()
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    state = tx.init(params)
    for index in range(STEPS):
        params, state = donating(params, state, batch_at(index))
    assert_close(params, expected)


def test_18_tree_map_params(subject, params):
    state = loop(subject, params)[1]
    shapes = []
    mapped = optax.tree.map_params(subject(), lambda x: shapes.append(x.shape) or x, state)
    chex.assert_trees_all_equal(mapped, state)
    scales = optax.tree.get(state, "grids")  # LAB's documented exception.
    assert set(shapes) <= {leaf.shape for leaf in jax.tree.leaves((params, scales))}


def test_19_vmap_over_rates_and_params_equals_a_loop(family, params):
    expected = plain_result(family)
    other = make_params(seed=1)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), params, other, other)
    rates = jnp.array([RATE, RATE, 0.0])
    after = jax.jit(jax.vmap(lambda rate, p: scan(family(rate), p)))(rates, stacked)
    first, second, third = (jax.tree.map(lambda leaf, i=i: leaf[i], after) for i in range(3))
    assert_close(first, expected)
    assert_close(second, loop(family, other)[0])
    assert third["gain"] == other["gain"]


def test_21_orbax_round_trip_equals_an_unbroken_run(family, params, tmp_path):
    expected = plain_result(family)
    halfway = loop(family, params, steps=range(2))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", (params, compiled(family)[0](params)))
    after, _ = loop(family, *jax.device_get(restored), range(2, STEPS))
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


def test_23_nnx_optimizer_matches_plain_trees(family, params):
    expected = plain_result(family)
    model = Model(params)
    optimizer = nnx.Optimizer(model, family(), wrt=nnx.Param)

    @nnx.jit
    def one_step(model, optimizer, batch):
        graph, state = nnx.split(model)
        value_fn = lambda state: nnx.merge(graph, state).loss(batch)
        optimizer.update(model, jax.grad(value_fn)(state), value_fn=value_fn)

    for index in range(STEPS):
        one_step(model, optimizer, batch_at(index))
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)
