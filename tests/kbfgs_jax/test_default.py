"""The recommended optimizer: its maths against dense references, and its promises in training."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import kbfgs_jax
from kbfgs_jax._src import curvature, direction
from kbfgs_jax._src.alias import DAMPING, LEARNING_RATE
from kbfgs_jax._src.linalg import block_bfgs
from kbfgs_jax._src.linalg.factors import Dense, Limited

SIZE, PAIRS = 12, 4
STEPS = 200
DIGITS = (load_digits().data / 16).astype(np.float32)


def identity(kind):
    one = jnp.ones((1, 1))
    return Dense.identity(one, SIZE) if kind is Dense else Limited.identity(one, SIZE, 2 * PAIRS)


@jax.jit
def block_update(factor, s, y):
    (factor,), accepted = block_bfgs.update([factor], [(s[None], y[None])])
    return factor, factor.times(jnp.eye(SIZE)[None])[0], accepted[0, 0]


@pytest.mark.parametrize("kind", [Dense, Limited])
def test_a_block_update_is_the_textbook_formula(kind):
    random = np.random.default_rng(0)
    root = random.normal(size=(SIZE, SIZE))
    hessian = np.eye(SIZE) + root @ root.T / SIZE
    factor, expected = identity(kind), np.eye(SIZE)
    for _ in range(2):
        s = np.linalg.qr(random.normal(size=(SIZE, PAIRS)))[0].T
        y = s @ hessian
        solved = s.T @ np.linalg.inv(s @ y.T)
        away = np.eye(SIZE) - solved @ y
        expected = away @ expected @ away.T + solved @ s
        factor, matrix, accepted = block_update(factor, s, y)
        assert accepted
        np.testing.assert_allclose(matrix, expected, atol=5e-3)
        np.testing.assert_allclose(y @ matrix, s, atol=1e-2)


@pytest.mark.parametrize("kind", [Dense, Limited])
@given(seed=st.integers(0, 99), power=st.integers(-12, 12), rank=st.integers(1, PAIRS))
def test_factors_stay_positive_definite_for_pairs_of_any_scale_and_rank(kind, seed, power, rank):
    random, factor = np.random.default_rng(seed), identity(kind)
    for _ in range(5):
        s = 10.0**power * random.normal(size=(PAIRS, rank)) @ random.normal(size=(rank, SIZE))
        factor, matrix, accepted = block_update(factor, s, s * np.logspace(0, 3, SIZE)[None])
        assert accepted
        assert np.linalg.eigvalsh(matrix).min() > 0


@pytest.mark.parametrize("kind", [Dense, Limited])
@pytest.mark.parametrize("spoil", [0.0, -1.0, np.nan, np.inf])
def test_pairs_without_positive_curvature_leave_the_factor_alone(kind, spoil):
    s = np.random.default_rng(0).normal(size=(PAIRS, SIZE))
    before = block_update(identity(kind), s, 3 * s)[0]
    after, _, accepted = block_update(before, s, spoil * s)
    assert not accepted
    chex.assert_trees_all_equal(after, before)


def test_factors_approach_the_damped_inverses_of_the_two_moments():
    random = np.random.default_rng(0)
    x = random.normal(size=(256, 6)) * np.logspace(0, -1, 6)
    # The factors learn along the gradient, so this one is made to span every direction.
    g = random.normal(size=(256, 6)) * np.logspace(0, -1, 6)
    g += np.linalg.pinv(x.T) @ (256 * 0.02 * np.eye(6) - x.T @ g)
    # The loss is linear, so its gradients by the outputs are g wherever the parameters are.
    loss = lambda p: jnp.sum(x @ p["kernel"] * g) / 256
    params, tx = {"kernel": jnp.zeros((6, 6))}, kbfgs_jax.kbfgs()
    step = lambda _, state: tx.update(jax.grad(loss)(params), state, params, value_fn=loss)[1]
    found = jax.lax.fori_loop(0, 200, step, tx.init(params))[0].curvature["6x6"]

    inputs, outputs = x.T @ x / 256, g.T @ g / 256
    coherence = np.sum((x.T @ g / 256) ** 2) / inputs.trace() / outputs.trace()
    damping = DAMPING * np.sqrt(coherence / curvature._USUAL_COHERENCE)
    for factor, moment, times in [
        (found.inputs, inputs, 1),
        (found.outputs, outputs, curvature._OUTPUT_DAMPING),
    ]:
        expected = np.linalg.inv(np.eye(6) + 6 * moment / (times * damping * moment.trace()))
        np.testing.assert_allclose(factor.matrix[0], expected, atol=1e-4)


def test_clipping_lowers_the_leading_singular_values_and_keeps_the_rest():
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(n, 6)))[0] for n in (9, 6))
    values = np.array([20, 7, 3, 1.5, 1, 0.5])
    top, clip = jnp.zeros((1, 3, 6)), jax.jit(direction.clip_singular_values)
    for _ in range(10):
        found, top = clip((left * values @ right.T)[None], top, random.normal(size=(3, 6)))
    expected = left * np.minimum(values, 3) @ right.T
    np.testing.assert_allclose(found[0], expected / np.linalg.norm(expected), atol=5e-3)


def test_elimination_equals_the_cholesky_solve():
    root = np.random.default_rng(0).normal(size=(3, 5, 9)).astype(np.float32)
    gram = root @ root.swapaxes(1, 2)
    expected = np.linalg.inv(np.linalg.cholesky(gram))
    np.testing.assert_allclose(block_bfgs.orthonormalizer(gram, 0.0), expected, atol=1e-4)


def dense_layers(widths, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"kernel": np.float32(random.normal(size=(n, k)) / n**0.5), "bias": np.zeros(k, np.float32)}
        for n, k in itertools.pairwise(widths)
    ]


def autoencoder_loss(params, x):
    z = x
    for depth, layer in enumerate(params):
        z = (jax.nn.relu(z) if depth else z) @ layer["kernel"] + layer["bias"][None]
    return optax.sigmoid_binary_cross_entropy(z, x).sum(1).mean()


@functools.partial(jax.jit, static_argnums=0)
def _train(optimizer, rate, final_share, options, scales):
    schedule = lambda count: rate * (1 - (1 - final_share) * count / STEPS)
    tx = optax.with_extra_args_support(optimizer(schedule, **options))
    rows = np.random.default_rng(0).integers(len(DIGITS), size=(STEPS, 200))

    def step(carry, inputs):
        (params, state), (rows, scale) = carry, inputs
        batch = jnp.asarray(DIGITS)[rows]
        _, gradients, value_fn = kbfgs_jax.differentiate(
            lambda p: scale * autoencoder_loss(p, batch), params
        )
        updates, state = tx.update(gradients, state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), autoencoder_loss(params, DIGITS[:300])

    params = dense_layers((64, 32, 32, 32, 32, 32, 64))
    (_, state), losses = jax.lax.scan(step, (params, tx.init(params)), (rows, scales))
    return losses, state[0]


def train(learning_rate=LEARNING_RATE, damping=DAMPING, scales=1.0, constant=False):
    """Returns each step's loss on fixed digits, and the state. All calls share one program."""
    scales = np.full(STEPS, scales, np.float32)
    return _train(kbfgs_jax.kbfgs, learning_rate, float(constant), {"damping": damping}, scales)


def test_untuned_it_beats_adam_at_its_best_rate_and_itself_with_identity_factors():
    ours = train()[0][-1]
    for rate in (0.001, 0.003, 0.01, 0.03):
        assert ours < _train(optax.adam, rate, 0.0, {}, np.ones(STEPS))[0][-1]
        losses, state = train(10 * rate, damping=np.inf)
        assert ours < losses[-1]
    np.testing.assert_allclose(state.curvature["68x32"].inputs.matrix[0], np.eye(68), atol=1e-6)


@pytest.mark.parametrize("times", [0.1, 10, 1e4])
def test_no_rate_blows_it_up(times):
    losses, state = train(times * LEARNING_RATE, constant=True)
    assert losses.max() == losses[0]
    assert losses[-1] < 0.55 * losses[0]
    assert (state.counters.capped_steps == STEPS) == (times > 1)


@pytest.mark.parametrize("scale", [2.0**-30, 1e-3, 1e3, 2.0**30])
def test_the_scale_of_the_loss_does_not_matter(scale):
    (losses, _), (expected, _) = train(scales=scale), train()
    np.testing.assert_allclose(losses[:10], expected[:10], rtol=1e-3)
    np.testing.assert_allclose(losses[-1], expected[-1], rtol=0.03)


@pytest.mark.parametrize("wild", [np.nan, np.inf, 1e12, 1e30])
def test_wild_batches_leave_no_lasting_harm(wild):
    scales = np.ones(STEPS)
    scales[[20, 41] if np.isfinite(wild) else [0, 20, 41]] = wild
    losses, state = train(scales=scales)
    chex.assert_tree_all_finite(state)
    assert losses.max() <= 1.01 * losses[0]
    np.testing.assert_allclose(losses[-1], train()[0][-1], rtol=0.03)
    if not np.isfinite(wild):
        assert losses[21] == losses[20]
        assert (
            state.counters.skipped_updates == 2 * 12
        )  # Two updates were due, of six layers' factors.


def test_factors_from_gradients_alone_approach_the_two_moments():
    """The gradients are noise whose covariance is a known Kronecker product."""
    left, right = np.logspace(0, -0.5, 6, dtype="f"), np.logspace(-0.5, 0, 6, dtype="f")
    params, tx = {"kernel": jnp.zeros((6, 6))}, kbfgs_jax.scale_by_kbfgs(damping=0.02)

    def step(state, noise):
        loss = lambda p: jnp.sum(jnp.tanh(p["kernel"]) * np.outer(left, right) * noise)
        state = tx.update(jax.grad(loss)(params), state, params, value_fn=loss)[1]
        return state, state.curvature["6x6"][:2]

    noise = np.random.default_rng(0).normal(size=(2000, 6, 6)).astype("f")
    for factor, root in zip(
        jax.lax.scan(step, tx.init(params), noise)[1], (left, right), strict=True
    ):
        moment = np.linalg.inv(factor.matrix[500:, 0]).mean(0)
        whitened = moment / np.outer(root, root)
        np.testing.assert_allclose(whitened / whitened.trace() * 6, np.eye(6), atol=0.15)


MODELS = {
    "autoencoder": dict(enumerate(itertools.pairwise((784, 1000, 500, 30, 500, 1000, 784)))),
    "LoRA": {f"{k}_{x}": s for k in "qkvo" for x, s in (("a", (30, 576, 8)), ("b", (30, 8, 576)))},
    "rank one": {f"w{i}": (9000, 1) for i in range(200)},
    "tall": {f"w{i}": (190, 2) for i in range(300)},
    "PyTorch": {f"layers.{i}.up_proj.weight": (1536, 576) for i in range(4)},
    "depthwise": {f"conv{i}.weight": (2048, 1, 3, 3) for i in range(100)},
    "vectors": {"scale": (4_000_000,), "embedding": (1_000_000, 2)},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_state_is_within_five_times_the_parameters_and_four_megabytes(name):
    params = {key: jax.ShapeDtypeStruct(shape, "float32") for key, shape in MODELS[name].items()}
    size = lambda tree: sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
    assert size(jax.eval_shape(kbfgs_jax.kbfgs().init, params)) <= 5 * size(params) + 4e6


@pytest.mark.parametrize(
    "option",
    [
        {"learning_rate": -1},
        {"damping": 0},
        {"damping": np.nan},
        {"damping": optax.constant_schedule(0.2)},
        {"momentum": 1},
        {"memory": 0},
        {"update_period": 1.5},
        {"weight_decay": -1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kbfgs_jax.kbfgs(**option)
