"""Every formula against the joint distribution, in float64."""

import itertools

import chex
import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

import rbm_jax
from rbm_jax import Bernoulli, Gaussian, Multinary
from tests.rbm_jax.helpers import KEY, Enumeration, conv, dense, params, states

UNITS = [Bernoulli(), Multinary(3), Gaussian(0.8)]
PAIRS = [*list(itertools.product(UNITS, UNITS))[:-1], (Multinary(2), Multinary(5))]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(("visible", "hidden"), PAIRS, ids=str)
def test_energy_conditionals_log_z_and_gradients(visible, hidden):
    rbm = dense(2, 2, visible, hidden, scale=0.7, param_dtype=np.float64)
    truth = Enumeration(rbm)
    index = np.argsort(-truth.p)[:3]
    data, means = truth.v[index], truth.hidden_means[index]

    @jax.jit
    def ours(rbm):
        # The loss against each possible chain state, weighted by that state's probability.
        each = lambda m, v: rbm_jax.contrastive_loss(m, data, negatives=v[None])
        loss = lambda m: truth.p @ jax.vmap(each, (None, 0))(m, truth.v)
        nll = lambda m: -rbm_jax.log_likelihood(m, data).mean()
        values = rbm.free_energy(truth.v), rbm(truth.v), rbm.decode(truth.h)
        return *values, rbm_jax.log_partition(rbm), jax.grad(loss)(rbm), jax.grad(nll)(rbm)

    *values, contrastive, exact = ours(rbm)
    expected = [truth.free_energy, truth.hidden_means, truth.visible_means, truth.log_z]
    chex.assert_trees_all_close(values, expected, atol=1e-9)
    gradient = {
        "visible_bias": truth.gv * (truth.p @ truth.v - data.mean(0)),
        "hidden_bias": truth.gh * (truth.joint.sum(0) @ truth.h - means.mean(0)),
        "kernel": (truth.gv * truth.gh) ** 0.5
        * (truth.v.T @ truth.joint @ truth.h - data.T @ means / 3),
    }
    chex.assert_trees_all_close(params(contrastive), params(exact), gradient, atol=1e-9)


def test_the_worked_example():
    rbm = dense(2, 1, Multinary(2), Multinary(2), param_dtype=np.float64)
    values = {"visible_bias": [0.5, -1], "hidden_bias": [0.25], "kernel": [[1.0], [-2.0]]}
    nnx.update(rbm, {name: jax.numpy.array(value) for name, value in values.items()})
    found = rbm([0.5, 1])[0], rbm.free_energy([0.5, 1]), rbm_jax.log_partition(rbm)
    assert found == pytest.approx((0.222700, 0.302995, 4.731720), abs=1e-6)


def test_chunked_enumeration_of_either_side(monkeypatch):
    for module in (rbm_jax._src.evaluation.likelihood, rbm_jax._src.sampling.enumeration):
        monkeypatch.setattr(module, "CHUNK_VALUES", 50)
    for sizes in ((3, 4), (4, 3)):
        rbm = dense(*sizes, Multinary(2), Multinary(2), param_dtype=np.float64)
        truth = Enumeration(rbm)
        np.testing.assert_allclose(rbm_jax.log_likelihood(rbm, truth.v), np.log(truth.p))


def test_a_convolution_is_a_dense_layer_with_tied_weights():
    units = {"visible": Multinary(2), "hidden": Bernoulli(), "param_dtype": np.float64}
    layer, rbm = conv((3, 2, 1), 2, 2, (1, 2), **units), dense(6, 4, **units)
    p, kernel = params(layer), np.zeros((3, 2, 2, 2))
    kernel[:2, :, 0], kernel[1:, :, 1] = p["kernel"][:, :, 0], p["kernel"][:, :, 0]
    tied = {
        "kernel": kernel.reshape(6, 4),
        "visible_bias": np.tile(p["visible_bias"], 6),
        "hidden_bias": np.tile(p["hidden_bias"], 2),
    }
    nnx.update(rbm, jax.device_put(tied))
    truth = Enumeration(rbm)
    np.testing.assert_allclose(rbm_jax.log_likelihood(layer, truth.v), np.log(truth.p))
    decoded = layer.decode(truth.h.reshape(-1, 2, 1, 2)).reshape(-1, 6)
    np.testing.assert_allclose(decoded, truth.visible_means)


def test_learned_scales_give_a_normalized_density():
    rbm = dense(2, 2, Gaussian(0.9, learn_scale=True), Multinary(2), 1, 0.4, param_dtype=np.float64)
    grid, _ = states(Gaussian(), 2)
    assert np.exp(rbm_jax.log_likelihood(rbm, grid)).sum() * 0.25**2 == pytest.approx(1)


def test_the_gradient_of_the_input():
    rbm = dense(4, 3, Multinary(255), Multinary(255), param_dtype=np.float64)
    v, p, digamma = np.array([[0, 1, 0.3, 0.9]]), params(rbm), scipy.special.digamma
    y = p["visible_bias"] + scipy.special.expit(p["hidden_bias"] + v @ p["kernel"]) @ p["kernel"].T
    expected = 255 * (digamma(255 * v + 1) - digamma(256 - 255 * v) - y)
    np.testing.assert_allclose(jax.grad(rbm_jax.contrastive_loss, 1)(rbm, v, KEY), expected)


@pytest.mark.parametrize("visible", UNITS[:2], ids=str)
def test_pseudo_likelihood(visible):
    rbm = dense(3, 2, visible, Multinary(2), param_dtype=np.float64)
    truth = Enumeration(rbm)
    p = truth.p.reshape((visible.levels,) * 3)
    sites = np.log([p / p.sum(axis, keepdims=True) for axis in range(3)]).reshape(3, -1)
    np.testing.assert_allclose(rbm_jax.pseudo_log_likelihood(rbm, truth.v), sites.sum(0))
    random = rbm_jax.pseudo_log_likelihood(rbm, np.tile(truth.v[1], (60, 1)), KEY)
    np.testing.assert_allclose(np.unique(np.round(random, 9)), np.sort(3 * sites[:, 1]), atol=1e-8)
