import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

import rbm_jax
from rbm_jax import RBM, ConvRBM, Gaussian, Multinary, Stack, contrastive_loss
from rbm_jax._src.model import convolution
from tests.rbm_jax.helpers import KEY, Enumeration, binary_data, conv, dense, params

RNG = np.random.default_rng(0)


def test_each_sweep_has_fresh_noise_and_a_seed_repeats_them():
    rbm, v = dense(64, 8, scale=0.1), np.ones((2, 64))

    def sequence():
        rngs = nnx.Rngs(1)
        return np.array([rbm.gibbs(rngs(), v) for _ in range(100)])

    draws = sequence()
    assert len(np.unique(draws.reshape(200, 64), axis=0)) == 200
    np.testing.assert_array_equal(draws, sequence())


@pytest.mark.parametrize("anneal", [None, False, True])
def test_samples_follow_the_model(anneal):
    rbm = dense(3, 2, Multinary(2))
    assert Enumeration(rbm).p_value(rbm.sample(KEY, 5000, sweeps=60, anneal=anneal)) > 1e-3


def test_inpainting_follows_the_conditional_distribution():
    rbm = dense()
    truth = Enumeration(rbm)
    weights = truth.p * (truth.v[:, :2] == [1, 0]).all(1)
    v = np.tile([1, 0, np.nan, np.nan], (4000, 1))
    filled = np.asarray(rbm.inpaint(KEY, v, [True, True, False, False], sweeps=30))
    np.testing.assert_array_equal(filled[:, :2], v[:, :2])
    np.testing.assert_allclose(filled.mean(0), weights @ truth.v / weights.sum(), atol=0.02)


def test_autodiff_gives_the_hand_formula_at_the_final_chain_state():
    rbm, v = dense(4, 3, Multinary(4), Multinary(9)), binary_data(5)
    negatives = np.asarray(rbm.gibbs(jax.random.split(KEY, 1)[0], v, sweeps=3))
    p = params(rbm)
    h, h2 = (
        scipy.special.expit(p["hidden_bias"] + x @ p["kernel"] * 2 / 3) for x in (v, negatives)
    )
    expected = {
        "visible_bias": -4 * (v - negatives).mean(0),
        "hidden_bias": -9 * (h - h2).mean(0),
        "kernel": -6 * (v.T @ h - negatives.T @ h2) / 5,
    }
    grads = nnx.grad(lambda m: contrastive_loss(m, v, KEY, sweeps=3))(rbm)
    chex.assert_trees_all_close(nnx.to_pure_dict(grads), expected, atol=1e-5)


def test_no_gradient_passes_through_given_negatives():
    rbm, v = dense(), binary_data(5)
    inside = jax.grad(lambda m: contrastive_loss(m, v, negatives=m.reconstruct(v)))
    outside = jax.grad(lambda m: contrastive_loss(m, v, negatives=rbm.reconstruct(v)))
    chex.assert_trees_all_close(jax.jit(inside)(rbm), jax.jit(outside)(rbm), atol=1e-6)


def test_each_side_of_the_loss_is_averaged_over_its_own_count():
    rbm, v, negatives = dense(), binary_data(13), binary_data(32, seed=1)
    energy = Enumeration(rbm).free_energy
    data, chains = (energy[(x @ [8, 4, 2, 1]).astype(int)].mean() for x in (v, negatives))
    for batch in (v, np.repeat(v, 3, 0)):
        assert contrastive_loss(rbm, batch, negatives=negatives) == pytest.approx(
            data - chains, 1e-5
        )


def test_the_loss_keeps_its_digits_where_the_free_energy_is_huge():
    rbm = dense(20_000, 1, Multinary(), Multinary(), scale=0)
    rbm.visible_bias[...] = jnp.full(20_000, 3.0)
    v = np.ones((1, 20_000), np.float32)
    negatives = v.copy()
    negatives[0, 0] = 254 / 255  # F is -1.5e7, where float32 steps by 1.
    assert contrastive_loss(rbm, v, negatives=negatives) == pytest.approx(np.log(255) - 3, abs=1e-3)


@pytest.mark.parametrize("n", [1, 255])
def test_large_activations_stay_finite_and_unclamped(n):
    rbm, v = dense(2, 2, Multinary(n), Multinary(n), scale=0), np.float32([[1, 0], [0, 1]])
    rbm.kernel[...] = jnp.array([[200.0, -200.0], [-200.0, 200.0]])
    np.testing.assert_allclose(rbm.free_energy(v), -200 * n, 1e-6)
    chex.assert_tree_all_finite(jax.jit(jax.value_and_grad(contrastive_loss, (0, 1)))(rbm, v, KEY))


def test_inputs_may_miss_the_unit_interval_by_rounding():
    rbm, v = dense(2, 2, Multinary(65535), scale=0.01), np.float32([[1 + 1e-4, -1e-4]])
    np.testing.assert_allclose(rbm.free_energy(v), rbm.free_energy(v.clip(0, 1)), 1e-3)


def test_draws_pass_gradients_straight_through():
    rbm, v = dense(), binary_data(5)
    assert set(np.unique(rbm(v, key=KEY))) == {0, 1}
    gradient = jax.jit(jax.grad(lambda m, v, key: m(v, key=key).sum(), (0, 1)))
    chex.assert_trees_all_close(gradient(rbm, v, KEY), gradient(rbm, v, None), atol=1e-6)


def test_a_layer_trains_inside_a_larger_model():
    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.front, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
            self.rbm = dense()

    model, x = Classifier(nnx.Rngs(0)), binary_data()
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def loss(model, key):
        v = jax.nn.sigmoid(model.front(x))
        logits = model.head(model.rbm(v))
        error = optax.softmax_cross_entropy_with_integer_labels(logits, x[:, 0].astype(int)).mean()
        return error + 0.01 * contrastive_loss(model.rbm, v, key), error

    @nnx.jit
    @chex.assert_max_traces(1)
    def step(model, optimizer, seed):
        grads, error = nnx.grad(loss, has_aux=True)(model, jax.random.key(seed))
        optimizer.update(model, grads)
        return error

    assert [step(model, optimizer, seed) for seed in range(40)][-1] < 0.05


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 7, 2), {}),
        ((9, 12, 3), {}),
        ((9, 12, 1), {"kernel_size": (2, 5), "strides": (3, 1), "padding": (3, 0)}),
        ((11, 2), {"kernel_size": 3, "strides": 4}),
        ((4, 5, 3, 1), {"kernel_size": 2, "strides": 2}),
    ],
)
def test_the_way_down_is_the_adjoint(shape, options):
    layer = conv(shape, 3, **options)
    v, h = (RNG.random((2, *s), np.float32) for s in (shape, layer.hidden_shape))

    @jax.jit
    def both_ways(layer):
        assert layer.down(h).shape == v.shape
        up = jax.value_and_grad(lambda m: jnp.vdot(m.up(v), h))(layer)
        return up, jax.value_and_grad(lambda m: jnp.vdot(v, m.down(h)))(layer)

    up, down = both_ways(layer)
    chex.assert_trees_all_close(up, down, rtol=1e-4)
    # The form is linear in the kernel, so its gradient must give back its value.
    assert jnp.vdot(up[1].kernel[...], layer.kernel[...]) == pytest.approx(float(up[0]), 1e-4)


def test_convolution_derivatives_match_those_of_jax():
    window = convolution.Window((2, 1), ((1, 2), (0, 0)), (1, 2))
    x, kernel = RNG.random((2, 5, 4, 2), np.float32), RNG.random((3, 2, 2, 3), np.float32)

    def derivatives(convolve):
        gradient = jax.grad(lambda *a: jnp.sin(convolve(*a, window)).sum(), (0, 1))
        return jax.jit(lambda *a: jax.jvp(gradient, a, a))(x, kernel)

    ours, theirs = map(derivatives, (convolution.convolve, convolution._direct))
    chex.assert_trees_all_close(ours, theirs, atol=1e-3)


def test_a_stack_restores_awkward_sizes():
    layers = [conv((28, 28, 1), 2)]
    layers += [conv((14, 14, 2), 2), conv((7, 7, 2), 2), dense(18, 12), conv((2, 2, 3), 2)]
    stack, v = Stack(*layers), np.ones((3, 28, 28, 1), np.float32)
    shape = lambda f: jax.eval_shape(f).shape
    assert [shape(lambda d=d: stack(v, depth=d))[1] for d in (1, 2, 3, 4)] == [14, 7, 3, 12]
    assert {shape(lambda d=d: stack.reconstruct(v, depth=d)) for d in range(1, 6)} == {v.shape}
    assert shape(lambda: stack.sample(KEY, 3)) == v.shape
    assert shape(lambda: stack.inpaint(KEY, v, v > 0)) == v.shape
    assert shape(lambda: stack.reconstruct(v[0])) == v.shape[1:]
    assert shape(lambda: stack.reconstruct(v[..., 0])) == v.shape[:-1]


def test_coupling_scales_the_gradient_from_above():
    lower, upper, v = dense(), dense(3, 2, seed=1), binary_data(5)
    negatives = [binary_data(5, 4, 1), binary_data(5, 3, 2)]
    grad = lambda loss: jax.jit(jax.grad(loss))(lower).kernel[...]
    own = grad(lambda m: contrastive_loss(m, v, negatives=negatives[0]))
    above = grad(lambda m: upper.free_energy(m(v)).mean())
    for c in (0, 0.3, 1):
        joint = grad(
            lambda m, c=c: contrastive_loss(Stack(m, upper, coupling=c), v, negatives=negatives)
        )
        np.testing.assert_allclose(joint, own + c * above, atol=1e-6)
    through = grad(lambda m: Stack(m, upper)(v).sum())
    np.testing.assert_allclose(through, grad(lambda m: upper(m(v)).sum()), atol=1e-6)


def test_a_learned_scale_stays_positive_and_sets_the_draws():
    rbm = dense(2, 1, Gaussian(2.0, learn_scale=True), scale=0)
    rbm.visible_log_scale[...] = jnp.array([0.0, -1e4])
    np.testing.assert_allclose(np.std(rbm.gibbs(KEY, np.zeros((9000, 2))), 0), [2, 0.02], 0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense()(np.full((2, 4), 255, np.uint8)), r"\[0, 1\].*Divide 8-bit pixels by 255"),
        (lambda: dense()(np.full((2, 4), np.nan)), "NaN"),
        (lambda: dense()(np.full((2, 4), 1.01)), r"\[0, 1\]"),
        (lambda: dense()(np.full((2, 4), 1j)), "complex"),
        (lambda: dense()(np.ones((2, 5))), r"visible shape \(4,\)"),
        (lambda: dense().decode(np.ones((2, 5))), "`h` must end"),
        (lambda: conv((4, 4, 3), 2)(np.ones((2, 3, 4, 4))), "channels last"),
        (lambda: dense(2, 2, Gaussian(), Gaussian()), "both be Gaussian"),
        (lambda: dense(2, 2, hidden=Gaussian(learn_scale=True)), "learn_scale"),
        (lambda: RBM(2, 2, visible=Multinary, rngs=nnx.Rngs(0)), "must be a unit"),
        (lambda: ConvRBM((1, 1, 1), 2, rngs=nnx.Rngs(0)), "does not fit"),
        (lambda: Stack(dense(), dense()), r"layers\[0\]` gives codes of shape \(3,\)"),
        (lambda: Stack(dense(hidden=Gaussian()), dense(3)), "unbounded"),
        (lambda: Stack(dense())(np.ones(4), depth=2), "`depth`"),
        (lambda: contrastive_loss(dense(), np.ones((2, 4))), "either `key`"),
        (lambda: contrastive_loss(dense(), np.ones((0, 4)), KEY), "no examples"),
        (lambda: rbm_jax.log_partition(Stack(dense())), "stack has no likelihood"),
        (lambda: rbm_jax.log_partition(dense(26, 26)), "ais"),
        (lambda: rbm_jax.log_likelihood(dense(), np.full((1, 4), 0.4)), "levels"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
