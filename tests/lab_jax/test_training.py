import subprocess
import sys

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import LEVELS, RULES, assert_same_bits, noise_like, normal


def dense(dtype=np.float32):
    return {"kernel": normal(20, 10, dtype=dtype) / 8, "bias": normal(10, dtype=dtype)}


@pytest.mark.parametrize("method", ["lab", "bwn", "binary_connect"])
def test_steps_follow_the_algorithm_written_out_in_numpy(method):
    rate, decay, b1, b2, eps, bound = 0.05, 0.1, 0.8, 0.9, 1e-2, 0.2
    tx = getattr(lab_jax, method)(rate, weight_decay=decay, b1=b1, b2=b2, eps=eps, clip=bound)
    params, state = helpers.train(tx, dense(), 5)
    latent = {}
    for name, w in dense(np.float64).items():
        m = v = 0
        for t in range(1, 6):
            g = noise_like(params, t - 1)[name]
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            d = eps + np.sqrt(v / (1 - b2**t))
            w = w - rate * (m / (1 - b1**t) / d + decay * w)
            w = np.clip(w, -bound, bound) if name == "kernel" else w
        latent[name] = w
        if name == "kernel":
            scale = {
                "lab": np.average(abs(w), weights=d),
                "bwn": abs(w).mean(),
                "binary_connect": 1,
            }
            np.testing.assert_allclose(params[name], scale[method] * np.sign(w), rtol=1e-4)
    chex.assert_trees_all_close(lab_jax.latent_params(params, state), latent, atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [(rule, jnp.float32) for rule in RULES]
    + [(rule, jnp.bfloat16) for rule in ("binary", "ternary", "two_scales", "linear", "log")],
)
def test_params_are_exactly_codes_times_scales_after_every_step(rule, dtype):
    tx = lab_jax.lab(0.05, quantizer=RULES[rule]())
    step, (params, state) = helpers.stepper(tx), helpers.start(tx, dense(dtype))
    for index in range(8):
        params, state = step(params, state, noise_like(params, index))
        assert len(np.unique(params["kernel"])) == LEVELS.get(rule, 3)
    packed = lab_jax.pack(params, state)["kernel"]
    assert packed.codes().dtype == jnp.int32
    assert ((packed.codes() * packed.scales()).astype(dtype) == params["kernel"]).all()
    assert params["bias"].dtype == dtype


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_eight_bits_stay_on_the_grid_up_to_the_rounding_of_a_narrow_update(dtype):
    params, state = helpers.train(lab_jax.lab(0.05, quantizer=lab_jax.multibit(8)), dense(dtype), 5)
    exact = lab_jax.quantized_params(params, state)
    assert_same_bits(lab_jax.unpack(lab_jax.pack(exact, state)), exact)
    half_ulp = 0 if dtype == jnp.float32 else float(jnp.finfo(dtype).eps) / 2
    miss = np.abs(np.float32(params["kernel"]) - np.float32(exact["kernel"]))
    assert miss.max() <= half_ulp * np.abs(np.float32(exact["kernel"])).max()
    lab_jax.pack(params, state)


def test_plain_init_misses_the_grid_by_rounding_at_most():
    tx, params = lab_jax.lab(0.1), dense()
    params, state = helpers.stepper(tx)(params, tx.init(params), noise_like(params, 0))
    exported = lab_jax.unpack(lab_jax.pack(params, state))
    assert len(np.unique(exported["kernel"])) == 2
    chex.assert_trees_all_close(exported, params, rtol=3e-7)


def test_the_next_step_repairs_params_that_were_moved_off_the_grid():
    tx = lab_jax.lab(1e-6)
    params, state = helpers.start(tx, dense())
    params["kernel"] *= 1 + normal(20, 10) / 100
    params, state = helpers.stepper(tx)(params, state, noise_like(params, 0))
    assert len(np.unique(params["kernel"])) == 2


def test_small_steps_add_up_until_a_sign_flips_and_the_clip_bound_is_no_trap():
    tx = lab_jax.binary_connect(0.1)
    step, (params, state) = helpers.stepper(tx), helpers.start(tx, np.float32([[0.95]]))
    for gradient in [-1.0] * 3:
        params, state = step(params, state, np.float32([[gradient]]))
    assert lab_jax.latent_params(params, state) == 1
    signs = []
    for _ in range(25):
        params, state = step(params, state, np.float32([[1]]))
        signs.append(params.item())
    assert signs[:10] == [1] * 10
    assert signs[-1] == -1


def test_a_schedule_may_start_at_zero():
    params, state = helpers.train(lab_jax.lab(optax.linear_schedule(0.0, 0.1, 5)), dense(), 1)
    assert_same_bits(lab_jax.latent_params(params, state), dense())
    chex.assert_tree_all_finite(params)


@pytest.mark.parametrize("rule", ["binary", "twn", "two_scales", "log"])
def test_a_float_checkpoint_becomes_the_latent_weights_and_params_their_projection(rule):
    params, state = lab_jax.init(lab_jax.lab(0.1, quantizer=RULES[rule]()), dense())
    assert_same_bits(lab_jax.latent_params(params, state), dense())
    assert_same_bits(params, dense() | {"kernel": RULES[rule]()(dense()["kernel"])})


def test_annealing_moves_linearly_from_the_checkpoint_onto_the_grid():
    tx, w = lab_jax.bwn(0.0, anneal_steps=4), dense()["kernel"]
    step, (params, state) = helpers.stepper(tx), helpers.start(tx, w)
    q = lab_jax.binary()(w)
    assert_same_bits(params, w)
    for share in (0.25, 0.5, 0.75):
        params, state = step(params, state, w)
        np.testing.assert_allclose(params, w + share * (q - w), rtol=1e-5)
    with pytest.raises(ValueError, match="annealing"):
        lab_jax.pack(params, state)
    assert_same_bits(lab_jax.quantized_params(params, state), q)
    assert_same_bits(step(params, state, w)[0], q)


@pytest.mark.parametrize("rule", ["binary", "twn", "ternary", "approximate", "two_scales", "log"])
def test_a_dead_channel_recovers_and_shrunken_weights_do_not_collapse(rule):
    tx, w = lab_jax.lab(1e-6, quantizer=RULES[rule](per_channel=True)), normal(20, 10)
    w[:, 3] = 0
    step, (params, state) = helpers.stepper(tx), helpers.start(tx, w)
    params, state = step(params, state, 0 * w)
    assert not params[:, 3].any()
    shrunken, _ = step(params, state._replace(latent=state.latent / 100), w * 1e-12)
    assert np.asarray(shrunken).any(0).sum() == 9
    if rule in ("ternary", "two_scales"):
        np.testing.assert_array_equal(np.sign(shrunken), np.sign(params))
    params, state = step(params, state, np.ones_like(w))
    np.testing.assert_allclose(params[:, 3], state.latent[:, 3], rtol=1e-3)


@pytest.mark.parametrize("rule", ["ternary", "two_scales", "linear", "log"])
def test_one_round_a_step_keeps_up_with_solving_afresh(rule):
    params, state = helpers.train(
        lab_jax.lab(0.01, quantizer=RULES[rule]()), normal(256, 128) / 16, 100
    )
    w, d = state.latent, np.sqrt(state.inner_state[0].nu)
    assert np.std(w) > 1.5 / 16  # The weights have changed a lot.
    assert helpers.error(params, w, d) < 1.005 * helpers.error(RULES[rule]()(w, d), w, d)


def test_small_leaves_get_the_exact_ternary_rule_at_every_step():
    tx = lab_jax.lab(0.5, quantizer=lab_jax.ternary(per_channel=True))
    params, state = helpers.train(tx, normal(6, 50), 3)
    exact = lab_jax.ternary(exact=True, per_channel=True)
    np.testing.assert_allclose(params, exact(state.latent, np.sqrt(state.inner_state[0].nu)), 1e-4)


def test_the_state_adds_one_latent_copy_of_the_quantized_leaves_to_adam():
    size = lambda tx: optax.tree.size(tx.init(dense()))
    assert size(lab_jax.lab(0.1)) == size(optax.adam(0.1)) + 200 + 3  # Count, hardness, scale.
    assert size(lab_jax.loss_aware(optax.sgd(0.1))) == 2 * 200 + 3  # And a moment of its own.


def test_the_default_mask_and_a_rule_for_each_leaf():
    names = ("kernel", "bias", "scale", "embedding")
    layer = {name: normal(6, 6) for name in names} | {"gain": normal(36)}
    tx = lab_jax.lab(0.1, quantizer={"a": lab_jax.binary(), "b": {"kernel": lab_jax.ternary()}})
    params, _ = helpers.train(tx, {"a": layer, "b": layer}, 2)
    levels = jax.tree.map(lambda leaf: len(np.unique(leaf)), params)
    floats = dict.fromkeys(layer, 36)
    assert levels == {"a": floats | {"kernel": 2}, "b": floats | {"kernel": 3}}


def test_rules_from_a_function_and_from_a_partition_agree():
    start = {"a": normal(4, 4), "b": normal(5, 4)}
    choose = lambda w: lab_jax.binary() if len(w) == 4 else lab_jax.ternary()
    by_function = lab_jax.lab(0.1, quantizer=lambda params: jax.tree.map(choose, params))
    parts = {name: lab_jax.lab(0.1, quantizer=choose(w)) for name, w in start.items()}
    by_partition = optax.partition(parts, {"a": "a", "b": "b"})
    first, second = (helpers.train(tx, start, 2) for tx in (by_function, by_partition))
    assert_same_bits(lab_jax.pack(*first), lab_jax.pack(*second))


def test_a_selection_that_matches_nothing_lists_the_paths():
    named_weight = lambda p: jax.tree.map_with_path(lambda path, _: path[-1].key == "weight", p)
    with pytest.raises(ValueError, match=r"selects no leaf.*layer/bias.*layer/kernel \(20, 10\)"):
        lab_jax.lab(0.1, mask=named_weight).init({"layer": dense()})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab_jax.lab(-1.0), "`learning_rate`"),
        (lambda: lab_jax.lab(0.1, b2=1.0), "`b2`"),
        (lambda: lab_jax.lab(0.1, clip=0), "`clip`"),
        (lambda: lab_jax.lab(0.1, anneal_steps=-1), "`anneal_steps`"),
        (lambda: lab_jax.loss_aware(0.1), "`optimizer`"),
        (lambda: lab_jax.loss_aware(optax.sgd(1), curvature=lab_jax.constant), "note the call"),
        (lambda: lab_jax.lab(0.1, quantizer=lab_jax.ternary).init(dense()), "note the call"),
        (lambda: lab_jax.lab(0.1, quantizer={}).init(dense()), "`quantizer`"),
        (lambda: lab_jax.lab(0.1, quantizer={"w": lab_jax.twn()}).init(dense()), "leaf kernel"),
        (lambda: lab_jax.lab(0.1, quantizer=lab_jax.twn(groups={1: 4})).init(dense()), "kernel"),
        (lambda: lab_jax.init(optax.adam(0.1), dense()), "no `LossAwareState`"),
        (lambda: lab_jax.latent_params({}, lab_jax.lab(0.1).init(dense())), "leaf kernel"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


RESUME = """
import sys, pathlib, flax.serialization as io, optax, lab_jax
from tests.lab_jax import helpers
tx = lab_jax.lab(optax.cosine_decay_schedule(0.1, 20), quantizer=lab_jax.multibit(3))
path, step = pathlib.Path(sys.argv[1]), helpers.stepper(tx)
params, state = io.from_bytes(helpers.start(tx, helpers.normal(20, 10)), path.read_bytes())
for index in range(10, 20):
    params, state = step(params, state, helpers.noise_like(params, index))
path.write_bytes(io.to_bytes((params, state)))
"""


def test_resuming_in_a_new_process_equals_an_unbroken_run(tmp_path, pytestconfig):
    tx = lab_jax.lab(optax.cosine_decay_schedule(0.1, 20), quantizer=lab_jax.multibit(3))
    halfway, path = helpers.train(tx, normal(20, 10), 10), tmp_path / "run.msgpack"
    lab_jax.pack(*halfway), lab_jax.quantization_error(*halfway)  # Looking changes nothing.
    path.write_bytes(flax.serialization.to_bytes(halfway))
    subprocess.run([sys.executable, "-c", RESUME, path], check=True, cwd=pytestconfig.rootpath)
    resumed = flax.serialization.from_bytes(halfway, path.read_bytes())
    assert_same_bits(resumed, helpers.train(tx, normal(20, 10), 20))
