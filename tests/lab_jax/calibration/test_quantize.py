import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lab_jax
from lab_jax._src.calibration import rounding
from lab_jax._src.calibration.moments import Calibration
from lab_jax._src.quantizers.grids import FullGrid
from lab_jax._src.selection import plan
from tests.lab_jax import helpers
from tests.lab_jax.helpers import assert_same_bits, normal

RULE = lab_jax.multibit(3)


def correlated(rows, width, seed=0):
    return (
        normal(rows, 3, seed=seed) @ normal(3, width, seed=99) + normal(rows, width, seed=seed) / 4
    )


def test_rounding_equals_the_optimal_update_of_the_weights_that_remain():
    """After each weight, the rest move to the minimum of the dense Kronecker form (OBS)."""
    w, a, g = normal(5, 8), *(x.T @ x for x in (correlated(40, 5), correlated(40, 8, seed=1)))
    inputs, outputs = rounding.input_feedback(a, 0.0), rounding.output_feedback(g, 0.0)
    grid = FullGrid(*[jnp.full(w.shape, 0.5)] * 2, jnp.arange(3))
    codes = rounding.round_matrix(w, grid, inputs, outputs)
    sides = [np.argsort(-np.diag(x)) for x in (g, a)]
    floored = (x + 1e-4 * np.diag(x).mean() * np.eye(len(x)) for x in (g, a))
    hessian = np.kron(*(x[np.ix_(order, order)] for x, order in zip(floored, sides, strict=True)))
    start = np.float64(w.T[np.ix_(*sides)]).ravel()
    q = np.zeros(40)
    for i in range(40):
        shift = np.linalg.solve(hessian[i:, i:], hessian[i:, :i] @ (start - q)[:i])
        q[i] = np.clip(np.round((start[i] + shift[0]) / 0.5), -4, 3) * 0.5
    np.testing.assert_array_equal(np.asarray(codes).T[np.ix_(*sides)].ravel() / 2, q)


def outputs(params, batch):
    """A tied table, a grouped convolution, stacked layers and a matrix stored outputs first."""
    x = params["table"][batch["tokens"]] + batch["x"]
    x = nn.Conv(12, (2,), feature_group_count=2, use_bias=False).apply(
        {"params": params["conv"]}, x
    )
    x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["stack"])[0]
    return jnp.einsum("oi,bti->bto", params["fc"], x) @ params["table"].T


def loss(params, batch):
    logits = outputs(params, batch)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, ::-1]).mean()


def batch(seed):
    tokens = np.random.default_rng(seed).integers(0, 12, (16, 8))
    return {"tokens": tokens, "x": correlated(128, 12, seed).reshape(16, 8, 12)}


PARAMS = {
    "table": normal(12, 12) / 6,
    "conv": {"kernel": normal(2, 6, 12, seed=1) / 6},
    "stack": normal(2, 12, 12, seed=2) / 6,
    "fc": normal(12, 12, seed=3) / 3,
    "unused": normal(12, 12, seed=4),
    "steps": np.int32(7),
}
DATA = {"loss_fn": loss, "batches": [batch(0), batch(1)]}
MASK = dict.fromkeys(PARAMS, True) | {"steps": False}


@pytest.fixture(scope="module")
def packed():
    return lab_jax.quantize(PARAMS, RULE, **DATA, mask=MASK, progress=False)


def test_every_kind_of_layer_changes_the_outputs_less_than_nearest_rounding(packed):
    held_out, run = batch(2), jax.jit(outputs)
    nearest = lab_jax.quantize(PARAMS, RULE, mask=MASK, value_fn=lambda p: loss(p, held_out))
    predict = lambda params: jax.nn.log_softmax(run(lab_jax.unpack(params), held_out))
    for name in ("table", "conv", "stack", "fc"):
        ours, plain = (
            optax.losses.kl_divergence_with_log_targets(
                predict(PARAMS | {name: x[name]}), predict(PARAMS)
            )
            for x in (packed, nearest)
        )
        assert ours.mean() < 0.8 * plain.mean(), name
    assert_same_bits(packed["unused"], nearest["unused"])
    assert packed["steps"] == 7


def test_the_limit_on_memory_does_not_change_the_result(packed):
    options = {"batches": iter(DATA["batches"]), "moment_bytes": 2000, "progress": False}
    assert_same_bits(lab_jax.quantize(PARAMS, RULE, loss_fn=loss, mask=MASK, **options), packed)


def test_the_factors_of_a_kernel_that_is_used_in_two_halves():
    x, y = normal(20, 3), normal(20, 4, seed=1)
    halves = lambda w, x: jnp.sum((x @ w[:, :2]) * y[:, :2]) + jnp.sum((x @ w[:, 2:]) * y[:, 2:])
    w = normal(3, 4)
    calibration = Calibration(w, halves, [x], plan(w, RULE, None, lambda w: halves(w, x)))
    (moments,) = calibration.moments([((), 0)], (9, 9), lambda: None).values()
    np.testing.assert_allclose(moments.inputs, 2 * x.T @ x, rtol=1e-4)
    np.testing.assert_allclose(moments.outputs, y.T @ y * np.kron(np.eye(2), np.ones((2, 2))), 1e-4)


def test_training_starts_from_the_very_model(packed):
    start = {name: packed[name] for name in ("stack", "conv")}
    tx = lab_jax.lab(1e-3, quantizer=RULE, value_fn=lambda p: loss(PARAMS | p, batch(0)))
    params, state = lab_jax.init(tx, start)
    assert_same_bits(params, lab_jax.unpack(start))
    assert_same_bits(lab_jax.unpack(lab_jax.pack(params, state)), params)
    after, _ = helpers.stepper(tx)(params, state, params)
    np.testing.assert_allclose(after["stack"], params["stack"], rtol=0.03)
    with pytest.raises(TypeError, match="conv/kernel is packed"):
        tx.init(start)


def test_a_budget_goes_where_the_curvature_is():
    params = {"loud": normal(12, 12), "quiet": normal(12, 12, seed=1)}
    loss_fn = lambda p, x: jnp.sum((x @ p["loud"]) ** 2) + 0.01 * jnp.sum((x @ p["quiet"]) ** 2)
    options = {"loss_fn": loss_fn, "batches": [normal(30, 12)]}
    small, large = lab_jax.binary(), lab_jax.ternary()
    rules = lab_jax.allocate_bits(params, [large, small], 1.75, **options)
    assert rules == {"loud": large, "quiet": small}
    assert 8 * lab_jax.summary(lab_jax.quantize(params, rules)).packed_bytes <= 1.75 * 288
    with pytest.raises(ValueError, match=r"`bits` must be at least 1\.222"):
        lab_jax.allocate_bits(params, [large, small], 1, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": None}, "both `loss_fn"),
        ({"batches": []}, "one batch or more"),
        ({"batches": {"x": normal(2, 4)}}, r"pass `\[batch\]`"),
        ({"loss_fn": lambda p, x: x @ p["kernel"]}, "floating scalar"),
        ({"batches": [normal(2, 4) * np.nan]}, "gradients of kernel are not finite"),
        (
            {"loss_fn": None, "batches": None, "params": {"w": normal(4, 4) * np.inf}},
            "w is not finite",
        ),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"params": {"kernel": normal(4, 4)}, "quantizer": RULE, "batches": [normal(2, 4)]}
    good |= {"loss_fn": lambda p, x: jnp.sum(x @ p["kernel"]), "progress": False}
    with pytest.raises((ValueError, TypeError), match=message):
        lab_jax.quantize(**good | changes)
