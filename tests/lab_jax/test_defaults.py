"""What must hold with no options: long runs, frozen leaves, roles, axes and narrow dtypes."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import assert_same_bits, noise_like, normal


def descend(tx, loss, params, steps):
    """Returns the final parameters, and the loss before each step."""

    def step(carry, index):
        value, grads = jax.value_and_grad(loss)(carry[0], index)
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (params, _), losses = jax.lax.scan(step, helpers.start(tx, params), jnp.arange(steps))
    return params, np.asarray(losses)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [lab_jax.binary(), lab_jax.multibit(2)])
def test_the_loss_stays_level_for_100_000_steps(rule):
    x = jnp.asarray(normal(32, 8, 8))
    y = (np.tanh(normal(32, 8, 8) @ normal(8, 8, seed=1)) @ normal(8, 3, seed=2)).argmax(-1)

    def loss(p, index):
        logits = jax.nn.relu(x[index % 32] @ p["a"]) @ p["b"]
        labels = jnp.asarray(y)[index % 32]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    start = {"a": normal(8, 16, seed=3) / 3, "b": normal(16, 3, seed=4) / 4}
    _, losses = descend(lab_jax.lab(1e-2, quantizer=rule), loss, start, 100_000)
    means = losses.reshape(10, -1).mean(1)
    assert means[-1] < 1.5 * means.min(), means


@pytest.mark.parametrize("start", [0.1, 30.0])
def test_the_default_bound_leaves_weights_free_to_be_large(start):
    signs = np.sign(normal(6, 5))
    loss = lambda w, _: jnp.mean((w - 20 * signs) ** 2)
    w, _ = descend(lab_jax.lab(0.1), loss, start * signs, 1000)
    np.testing.assert_allclose(w, 20 * signs, rtol=0.02)


FROZEN = {"trained": False, "frozen": {"kernel": True, "bias": True}}
FREEZERS = {
    "inside": lambda rule: lab_jax.loss_aware(
        optax.selective_transform(optax.adam(0.1), freeze_mask=FROZEN), quantizer=rule, clip=0.5
    ),
    "before": lambda rule: optax.chain(
        optax.freeze(FROZEN), lab_jax.lab(0.1, quantizer=rule, weight_decay=0.1)
    ),
    "after": lambda rule: optax.chain(lab_jax.lab(0.1, quantizer=rule), optax.freeze(FROZEN)),
}


@pytest.mark.parametrize(
    ("place", "rule"),
    [
        ("inside", lab_jax.ternary()),
        ("inside", lab_jax.multibit(3, zero_point=True)),
        ("before", lab_jax.multibit(4)),
        ("after", lab_jax.binary()),
    ],
)
def test_frozen_leaves_do_not_move_by_a_bit(place, rule):
    floats = {name: {"kernel": normal(12, 5), "bias": normal(5)} for name in FROZEN}
    tx = FREEZERS[place](rule)
    step, (on_grid, first) = helpers.stepper(tx), helpers.start(tx, floats)
    for start in (floats, on_grid):  # As after `tx.init`, and after `lab_jax.init`.
        params, state = start, first
        for index in range(4):
            params, state = step(params, state, noise_like(params, index))
        assert_same_bits(params["frozen"], start["frozen"])
        assert (params["trained"]["kernel"] != on_grid["trained"]["kernel"]).any()
    if place != "after":
        assert_same_bits(lab_jax.unpack(lab_jax.pack(params, state)), params)


def test_one_frozen_layer_of_a_stack_does_not_move():
    tx = lab_jax.loss_aware(optax.chain(optax.adam(0.1), optax.scale(np.float32([[[0]], [[1]]]))))
    start = {"dense": {"kernel": normal(2, 6, 4), "bias": normal(2, 1, 4)}}
    before, after = (helpers.train(tx, start, steps)[0]["dense"]["kernel"] for steps in (0, 3))
    assert (before == after).all((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_apply_if_finite_skips_a_bad_batch_of_narrow_weights(dtype):
    tx = optax.apply_if_finite(lab_jax.lab(0.1), 5)
    params, state = helpers.train(tx, normal(9, 7, dtype=dtype), 3)
    assert len(np.unique(params)) == 2
    assert_same_bits(helpers.stepper(tx)(params, state, params * np.nan)[0], params)


def test_the_loss_tells_roles_and_axes_where_names_mislead():
    params = {"table": normal(9, 4), "attn.weight": normal(4, 6), "gate": normal(2, 6)}
    loss = lambda p: jnp.sum((p["table"][jnp.arange(2)] @ p["attn.weight"]) * p["gate"])
    assert lab_jax.default_mask(params, loss) == {
        "table": False,
        "attn.weight": True,
        "gate": False,
    }
    assert lab_jax.default_mask(params, loss, embeddings=True)["table"]
    tx = lab_jax.lab(0.1, quantizer=lab_jax.binary(per_channel=True), value_fn=loss)
    assert tx.init(params).grids["attn.weight"].scale.shape == (1, 6)


@pytest.mark.parametrize(
    ("params", "options", "scales"),
    [
        ({"kernel": normal(3, 8, 4), "bias": normal(3, 4)}, {}, (3, 1, 1)),
        ({"kernel": normal(3, 8, 4), "bias": normal(3, 4)}, {"channel_axis": -1}, (3, 1, 4)),
        ({"kernel": normal(3, 8, 4), "bias": normal(4)}, {"per_channel": True}, (1, 1, 4)),
        ({"kernel": normal(3, 8, 4)}, {"channel_axis": ()}, (1, 1, 1)),
        ({"kernel": normal(3, 3, 3, 4)}, {"block_size": 32}, (1, 1, 1, 4)),
        ({"conv.weight": normal(4, 64, 3, 3)}, {"block_size": 32}, (4, 2, 3, 3)),
        ({"q_proj.weight": normal(4, 70)}, {"block_size": 32}, (4, 3)),
        ({"embedding": normal(4, 64)}, {"block_size": 32}, (4, 2)),
        (eqx.nn.Linear(8, 4, key=jax.random.key(0)), {"per_channel": True}, (4, 1)),
    ],
)
def test_scales_follow_each_frameworks_axes(params, options, scales):
    mask = jax.tree.map(lambda leaf: leaf.size >= 32, params)
    tx = lab_jax.lab(0.1, quantizer=lab_jax.binary(**options), mask=mask)
    assert jax.tree.leaves(jax.eval_shape(tx.init, params).grids)[0].shape == scales


def test_a_leaf_that_may_be_stacked_is_named_with_the_keywords_that_settle_it():
    with pytest.raises(ValueError, match=r"block/kernel \(3, 8, 4\).*`value_fn`.*`channel_axis`"):
        lab_jax.lab(0.1).init({"block": {"kernel": normal(3, 8, 4)}})


class Head(NamedTuple):
    query: jax.Array
    value: jax.Array


def test_a_field_called_value_trains_and_is_saved_under_its_name(tmp_path):
    params, state = helpers.train(lab_jax.lab(0.1), Head(normal(4, 4), normal(4, 4, seed=1)), 1)
    lab_jax.save(tmp_path / "net", lab_jax.pack(params, state))
    assert_same_bits(lab_jax.unpack(lab_jax.load(tmp_path / "net")), params._asdict())


def test_int8_activations_are_within_half_a_step_and_pass_the_gradient():
    x = normal(3, 50) * np.float32([[1e-20], [0], [1e4]])
    steps = np.abs(x).max(1, keepdims=True) / 127
    assert (np.abs(lab_jax.int8(x) - x) <= 0.501 * steps).all()
    codes = lab_jax.int8(x)[2] / steps[2]
    np.testing.assert_allclose(codes, np.round(codes), atol=1e-4)
    assert (jax.grad(lambda x: lab_jax.int8(x).sum())(x) == 1).all()
