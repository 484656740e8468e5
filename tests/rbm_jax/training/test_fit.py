import subprocess
import sys
import tracemalloc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import rbm_jax
from rbm_jax import RBM, Gaussian, Multinary, PersistentChains, Stack, fit
from rbm_jax._src.training import step
from rbm_jax._src.training.batches import ArrayBatches
from tests.rbm_jax.helpers import KEY, Enumeration, binary_data, conv, dense, params

SGD = optax.sgd(0.1)
DATA = binary_data()


def trained(data=DATA, model=None, **options):
    model = model or dense(scale=0.1)
    history = fit(model, data, **{"key": KEY, "epochs": 2, "batch_size": 10} | options)
    return params(model), history


def test_it_learns_a_known_distribution():
    source = dense(4, 1, scale=0)
    source.kernel[...], source.visible_bias[...] = jnp.full((4, 1), 4.0), jnp.full(4, -2.0)
    source.hidden_bias[...] = jnp.full(1, -7.0)
    teacher, student = Enumeration(source), RBM(4, 3, rngs=nnx.Rngs(0))
    data = teacher.draw(4000).astype(np.float32)
    history = fit(student, data, key=KEY, epochs=30, batch_size=10)
    divergence = lambda q: teacher.p @ np.log(teacher.p / q)
    mean = teacher.p @ teacher.v
    independent = np.where(teacher.v, mean, 1 - mean).prod(1)
    assert divergence(Enumeration(student).p) < 0.01 < divergence(independent) / 5
    assert history["step"] == list(range(400, 12_001, 400))
    assert {len(column) for column in history.values()} == {30}


@pytest.mark.parametrize(("count", "steps"), [(13, 2), (3, 1)])
def test_uneven_batches(count, steps):
    found, history = trained(DATA[:count], sampler=PersistentChains(chains=32))
    assert history["step"] == [steps, 2 * steps]
    chex.assert_tree_all_finite(found)


def test_each_epoch_sees_every_example_in_a_new_order():
    data = np.arange(1003.0)[:, None]
    batches = ArrayBatches(dense(1, 1, Gaussian()), data, 10, [0])
    seen = [np.concatenate([c[:n] for c, n in batches.chunks(epoch)]).ravel() for epoch in (0, 1)]
    assert len(seen[0]) == 1010
    assert set(seen[0]) == set(seen[1]) == set(data.ravel())
    assert np.mean(seen[0] == seen[1]) < 0.1


def test_a_list_a_generator_and_a_reused_buffer_train_alike():
    batches = np.split(DATA, 4)

    def reusing():
        buffer = np.empty_like(batches[0])
        for batch in batches:
            buffer[:] = batch
            yield buffer

    results = [
        trained(data, epochs=1, optimizer=SGD) for data in (batches, iter(batches), reusing())
    ]
    chex.assert_trees_all_equal(*(found for found, _ in results))
    assert trained([*batches, DATA[:3]], optimizer=SGD)[1]["step"] == [5, 10]


def test_only_a_new_layer_takes_its_biases_from_the_data():
    data, still = (
        np.tile(np.float32([[0, 1, 0, 1], [0, 1, 1, 1]]), (20, 1)),
        {"learning_rate": 1e-9},
    )
    found, _ = trained(data, dense(scale=0), **still)
    np.testing.assert_allclose(
        found["visible_bias"], np.log(999) * np.array([-1, 1, 0, 1]), atol=1e-3
    )
    chex.assert_trees_all_close(trained(data, dense(), **still)[0], params(dense()), atol=1e-6)


def test_prepare_converts_the_data_a_chunk_at_a_time():
    pixels, scale = (255 * DATA).astype(np.uint8), lambda x: x / np.float32(255)
    chex.assert_trees_all_equal(trained(pixels, prepare=scale)[0], trained()[0])
    chex.assert_trees_all_equal(trained([pixels[:10]], prepare=scale)[0], trained([DATA[:10]])[0])


def test_gaussian_scales_are_learned_and_constant_columns_stay_finite():
    data = np.random.default_rng(0).normal(size=(2000, 3)) * [3, 0.2, 0] + [5, -1, 1]
    rbm = RBM(3, 2, visible=Gaussian(learn_scale=True), rngs=nnx.Rngs(0))
    fit(rbm, data, key=KEY, epochs=10)
    samples = np.asarray(rbm.sample(KEY, 2000, sweeps=50))
    np.testing.assert_allclose(samples.mean(0), [5, -1, 1], atol=0.3)
    np.testing.assert_allclose(samples.std(0), [3, 0.2, 0], rtol=0.15, atol=0.02)


def test_a_centered_step_is_a_plain_step_in_centered_coordinates():
    rbm, r = dense(4, 3, Multinary(4), Multinary(9)), 2 / 3
    mu, nu = np.float32([0.1, 0.9, 0.5, 0.3]), np.float32([0.2, 0.7, 0.4])
    offsets, grads = step.Offsets(mu, nu), params(dense(seed=1))

    def plain(p):
        shifts = {"visible_bias": p["kernel"] @ nu / r, "hidden_bias": r * mu @ p["kernel"]}
        return p | {name: p[name] - shift for name, shift in shifts.items()}

    @jax.jit
    def both(grads):
        ours = step.centered_gradient(rbm, offsets, grads)
        (chain_rule,) = jax.vjp(plain, grads)[1](grads)
        return step.uncentered_step(rbm, offsets, ours), plain(chain_rule)

    chex.assert_trees_all_close(*both(grads), atol=1e-5)


def test_divergence_names_the_step_and_spares_the_model():
    rbm = dense(4, 3, Gaussian(), scale=0.1)
    blow_up = optax.sgd(lambda count: jnp.where(count == 5, jnp.inf, 0.01))
    kept = []
    with pytest.raises(FloatingPointError, match="step 6, in epoch 2"):
        trained(model=rbm, optimizer=blow_up, callback=lambda _: kept.append(params(rbm)))
    chex.assert_trees_all_equal(params(rbm), kept[0])
    chex.assert_tree_all_finite(kept)


def test_a_run_resumes_in_a_new_process(tmp_path):
    options = {"epochs": 2, "batch_size": 8, "sampler": rbm_jax.ParallelTempering(temperatures=2)}
    unbroken, history = trained(**options)
    _, half = trained(checkpoint_dir=tmp_path, callback=lambda _: True, **options)
    assert half["step"] == [5]
    script = f"""
import jax, rbm_jax
from tests.rbm_jax.helpers import *
jax.config.update("jax_default_matmul_precision", "highest")
rbm, sampler = dense(seed=9), rbm_jax.ParallelTempering(temperatures=2)
rbm_jax.fit(rbm, binary_data(), key=KEY, epochs=2, batch_size=8, sampler=sampler,
            checkpoint_dir={str(tmp_path)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
    resumed, again = trained(checkpoint_dir=tmp_path, callback=pytest.fail, **options)
    chex.assert_trees_all_equal(resumed, unbroken)
    assert again | {"seconds": 0} == history | {"seconds": 0}
    assert np.shape(history["swap_rates"]) == (2, 1, 1)


def test_other_settings_never_resume_a_run(tmp_path):
    trained(checkpoint_dir=tmp_path / "default")
    changes = {
        "optimizer": {"epochs": 3},
        "key": {"key": jax.random.key(1)},
        "data": {"data": DATA[::-1]},
    }
    for name, change in changes.items():
        with pytest.raises(ValueError, match=f"another `{name}`"):
            trained(checkpoint_dir=tmp_path / "default", **change)

    trained(checkpoint_dir=tmp_path / "own", optimizer=SGD, epochs=1)
    with pytest.raises(ValueError, match="another `optimizer`"):
        trained(checkpoint_dir=tmp_path / "own", optimizer=optax.sgd(0.11))
    extended, _ = trained(checkpoint_dir=tmp_path / "own", optimizer=SGD)
    chex.assert_trees_all_equal(extended, trained(optimizer=SGD)[0])


def test_by_default_a_stack_finishes_each_layer_before_the_next():
    stack, seen = Stack(conv((2, 2, 1), 3, scale=0.1), dense(3, 2, scale=0.1)), []
    start = params(stack)["layers"]
    watch = lambda _: seen.append(params(stack)["layers"])
    _, history = trained(model=stack, epochs=1, callback=watch)
    assert history["step"] == [4, 8]
    chex.assert_trees_all_equal((seen[0][1], seen[1][0]), (start[1], seen[0][0]))
    assert all((seen[1][i]["kernel"] != start[i]["kernel"]).any() for i in (0, 1))


@pytest.mark.parametrize(("coupling", "greedy"), [(0, False), (1, None)])
def test_joint_training_moves_all_layers_in_each_step(coupling, greedy):
    stack = Stack(dense(4, 3, scale=0.1), dense(3, 2, scale=0.1), coupling=coupling)
    start = params(stack)["layers"]
    found, history = trained(model=stack, epochs=1, greedy=greedy)
    assert history["step"] == [4]
    assert all((found["layers"][i]["kernel"] != start[i]["kernel"]).any() for i in (0, 1))


def test_a_layer_that_moves_along_with_its_inputs_treats_deviations_as_before():
    layer, v = dense(4, 3), np.random.default_rng(0).uniform(0.3, 0.6, (5, 4)).astype("f")
    drift = np.float32([[0.3, -0.2, 0, 0.1]])
    old, new = (step.Offsets(jnp.mean(x, 0), None) for x in (v, v + drift))
    nnx.update(layer, {"visible_bias": layer.visible.pre_activation_for(old.visible)})
    before = layer(v)
    nnx.update(layer, step.moved_along(layer, old, new, params(layer)))
    np.testing.assert_allclose(layer(v + drift), before, atol=1e-6)
    np.testing.assert_allclose(jax.nn.sigmoid(layer.visible_bias[...]), new.visible, atol=1e-6)


def test_joint_training_keeps_a_dense_top_layer_from_saturating():
    options = {"visible": Multinary(), "hidden": Multinary(), "rngs": nnx.Rngs(0)}
    stack = Stack(rbm_jax.ConvRBM((8, 8, 1), 16, **options), RBM(256, 20, **options))
    history = fit(stack, np.float32(load_digits().data / 16), key=KEY, greedy=False)
    assert history["code_variance"][-1][1] > 0.05  # With biases that stay behind, it is 0.03.


def test_16_bit_parameters_keep_their_type_and_their_small_steps():
    low = dense(scale=0.1, param_dtype=jnp.bfloat16)
    wide = dense()
    nnx.update(wide, jax.tree.map(lambda p: jnp.asarray(p, np.float32), params(low)))
    expected = jax.tree.map(lambda p: p.astype(jnp.bfloat16), trained(model=wide)[0])
    chex.assert_trees_all_equal(trained(model=low)[0], expected, strict=True)


def test_float64_data_train_a_float32_model():
    with jax.enable_x64(True):
        found, _ = trained(DATA.astype(np.float64))
    assert all(p.dtype == np.float32 and np.isfinite(p).all() for p in found.values())


def test_memory_does_not_grow_with_the_data():
    rbm, peaks = dense(1024, 2, scale=0.1), []
    for count in (5000, 5000, 40_000):  # The first run compiles.
        data = np.broadcast_to(np.arange(1024, dtype=np.float32) % 2, (count, 1024))
        tracemalloc.start() if peaks else None
        fit(rbm, data, key=KEY, epochs=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 40e6 < data.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": DATA * 255}, "Divide 8-bit pixels"),
        ({"data": [DATA, DATA * np.nan]}, "NaN"),
        ({"data": DATA[:0]}, "one or more examples"),
        ({"data": DATA.tolist()}, "iterable of such arrays"),
        ({"data": []}, "no batches"),
        ({"data": iter([DATA])}, "read only once"),
        ({"epochs": 0}, "`epochs`"),
        ({"key": 0}, "`key`"),
        ({"optimizer": optax.sgd}, "`optimizer`"),
        ({"optimizer": SGD, "learning_rate": 0.1}, "default optimizer"),
        ({"learning_rate": -1}, "positive"),
        ({"sampler": "pcd"}, "`sampler`"),
    ],
)
def test_bad_arguments_get_a_clear_error(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trained(**options)
