import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from flax import nnx
from sklearn.datasets import load_digits

import kbfgs_jax
import rbm_jax
from rbm_jax import RBM, Gaussian, Multinary, PersistentChains, Stack, fit
from rbm_jax._src.model.base import params_of
from rbm_jax._src.training.batches import ArrayBatches
from rbm_jax._src.training.coordinates import Coordinates, Offsets
from rbm_jax._src.training.step import Trainer
from tests.rbm_jax.helpers import KEY, Enumeration, binary_data, conv, dense, params, trained

SGD = optax.sgd(0.1)
DATA = binary_data()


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


@pytest.mark.parametrize(
    "form", [np.uint8, np.bool_, np.float16, scipy.sparse.coo_array, lambda x: x.astype(object)]
)
def test_other_forms_of_the_data_train_alike(form):
    chex.assert_trees_all_equal(trained(form(DATA))[0], trained()[0])


def test_batches_stored_class_by_class_give_the_biases_of_all(monkeypatch):
    monkeypatch.setattr(rbm_jax._src.training.batches, "_SAMPLE_VALUES", 200)
    batches = [np.full((10, 4), value, np.float32) for value in (0, 1) for _ in range(32)]
    found, _ = trained(batches, dense(scale=0), epochs=1, learning_rate=1e-9)
    np.testing.assert_allclose(found["visible_bias"], 0, atol=1e-3)


def test_gaussian_units_train_alike_in_any_units_and_at_any_origin():
    z, likelihoods = 3 * DATA + np.random.default_rng(0).normal(size=DATA.shape), []
    for unit, origin in ((1, 0), (2**-14, 100)):
        x = np.float32(unit * (z + origin))
        rbm = RBM(4, 3, visible=Gaussian(unit), rngs=nnx.Rngs(0))
        trained(x, rbm, epochs=50)
        likelihoods.append(float(rbm_jax.log_likelihood(rbm, x).mean()) + 4 * np.log(unit))
    assert likelihoods[1] == pytest.approx(likelihoods[0], abs=0.05)
    with pytest.raises(ValueError, match="Standardize"):
        trained(1e-4 * z, RBM(4, 3, visible=Gaussian(learn_scale=True), rngs=nnx.Rngs(0)))


def freezing(name, entries=True):
    """Zeroes the updates of these entries of one parameter, in every layer."""
    hold = lambda layer: layer | {name: jnp.where(np.array(entries), 0, layer[name])}
    return optax.stateless(lambda updates, _: tuple(map(hold, updates)))


def test_frozen_biases_do_not_move_by_a_bit_in_a_new_jointly_trained_stack():
    stack = Stack(RBM(4, 4, rngs=nnx.Rngs(0)), RBM(4, 4, rngs=nnx.Rngs(1)))
    frozen = np.array([True, False, True, False])
    optimizer = optax.chain(freezing("hidden_bias"), SGD, freezing("visible_bias", frozen))
    found, _ = trained(model=stack, optimizer=optax.MultiSteps(optimizer, 2), greedy=False)
    for layer in found["layers"].values():
        assert not layer["hidden_bias"].any()
        np.testing.assert_array_equal(layer["visible_bias"] == 0, frozen)


def test_value_fn_is_the_function_whose_value_and_gradient_the_optimizer_gets():
    def update(grads, state, params, *, value, grad, value_fn):
        errors = jax.tree.map(jnp.subtract, jax.value_and_grad(value_fn)(params), (value, grad))
        wrong = optax.tree.norm(errors) > 1e-4
        return optax.tree.scale(jnp.where(wrong, jnp.nan, -0.1), grads), state

    checking = optax.GradientTransformationExtraArgs(lambda _: (), update)
    chex.assert_tree_all_finite(trained(model=dense(visible=Gaussian(0.5)), optimizer=checking)[0])


@pytest.mark.filterwarnings("error:K-BFGS trains these leaves without factors")
def test_kbfgs_finds_the_layer_in_centered_coordinates():
    rbm = dense()
    trainer = Trainer((nnx.graphdef(rbm),), 0, (PersistentChains(),), kbfgs_jax.kbfgs(), True)
    state = jax.eval_shape(lambda: trainer.init((params_of(rbm),), (), DATA, 10, KEY))
    after, _ = jax.eval_shape(trainer.step, state, (), DATA[:10], np.ones(1, np.float32), KEY)
    chex.assert_trees_all_equal_shapes(after, state)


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
    offsets, grads = Offsets(mu, nu), params(dense(seed=1))

    def plain(p):
        shifts = {"visible_bias": p["kernel"] @ nu / r, "hidden_bias": r * mu @ p["kernel"]}
        return p | {name: p[name] - shift for name, shift in shifts.items()}

    @jax.jit
    def both(grads):
        centered = Coordinates(rbm, {}, offsets)
        (chain_rule,) = jax.vjp(plain, grads)[1](grads)
        return centered.plain_step(centered.gradient(grads)), plain(chain_rule)

    chex.assert_trees_all_close(*both(grads), atol=1e-5)


def test_divergence_names_the_step_and_spares_the_model():
    rbm = dense(4, 3, Gaussian(), scale=0.1)
    blow_up = optax.sgd(lambda count: jnp.where(count == 5, jnp.inf, 0.01))
    kept = []
    with pytest.raises(FloatingPointError, match="step 6, in epoch 2"):
        trained(model=rbm, optimizer=blow_up, callback=lambda _: kept.append(params(rbm)))
    chex.assert_trees_all_equal(params(rbm), kept[0])
    chex.assert_tree_all_finite(kept)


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
    old, new = (Offsets(jnp.mean(x, 0), jnp.zeros(3)) for x in (v, v + drift))
    nnx.update(layer, {"visible_bias": layer.visible.pre_activation_for(old.visible)})
    before = layer(v)
    step = Coordinates(layer, {}, new).plain_step(optax.tree.zeros_like(params(layer)), old)
    nnx.update(layer, optax.apply_updates(params(layer), step))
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
        ({"data": [(DATA, DATA[:, 0])]}, "labels"),
        ({"data": DATA * 1j}, "complex"),
        ({"weights": -np.ones(40)}, "at least 0"),
        ({"weights": np.ones(4)}, "each of 40"),
        ({"known": np.ones(3)}, "`known` must broadcast"),
        ({"data": [DATA], "known": DATA}, "one array"),
        ({"sparsity": 1}, "`sparsity`"),
        ({"checkpoint_dir": "gs://bucket/run"}, "file system"),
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
