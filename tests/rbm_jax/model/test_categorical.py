"""Categorical units against the joint distribution of two sites with three symbols."""

import jax
import numpy as np
import pytest

import rbm_jax
from rbm_jax import Categorical, Multinary, Stack
from tests.rbm_jax.helpers import KEY, Enumeration, conv, dense, params

RBM = dense(2, 4, Categorical(3))  # Its visible side is the smaller one.
TRUTH = Enumeration(RBM)


@pytest.mark.parametrize("hidden", [4, 2], ids=["sum over symbols", "sum over codes"])
def test_formulas_and_the_gradient(hidden):
    rbm = dense(2, hidden, Categorical(3))
    truth = Enumeration(rbm)
    x, p = truth.examples, truth.p.reshape(3, 3)
    conditionals = np.log(p / p.sum(0, keepdims=True) * p / p.sum(1, keepdims=True)).ravel()
    gradient = jax.grad(lambda m: rbm_jax.log_likelihood(m, x[:1]).sum())

    @jax.jit
    def ours(m):
        scores = rbm_jax.log_likelihood(m, x), rbm_jax.pseudo_log_likelihood(m, x)
        return *scores, m(x), m.decode(truth.h), gradient(m).kernel[...]

    moments = np.outer(truth.v[0], truth.hidden_means[0]) - truth.v.T @ truth.joint @ truth.h
    means = truth.hidden_means, truth.visible_means.reshape(-1, 2, 3)
    for found, expected in zip(
        ours(rbm), (np.log(truth.p), conditionals, *means, moments), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_samples_chains_and_annealing_follow_the_model():
    for v in (RBM.sample(KEY, 4000), RBM.gibbs(KEY, np.zeros((4000, 2), int), sweeps=30)):
        assert v.dtype == np.int32
        assert TRUTH.p_value(v) > 1e-3
    estimate = rbm_jax.ais(RBM, KEY, temperatures=100, data=TRUTH.draw(100))
    assert abs(estimate.log_z - TRUTH.log_z) < 4 * estimate.stderr < 0.2


def test_inpainting_draws_from_the_conditional():
    filled = np.asarray(RBM.inpaint(KEY, np.tile([2, -1], (4000, 1)), [True, False], sweeps=20))
    assert set(filled[:, 0]) == {2}
    np.testing.assert_allclose(
        np.bincount(filled[:, 1]) / 4000, TRUTH.p[6:] / TRUTH.p[6:].sum(), atol=0.03
    )


def test_a_convolution_over_symbols_in_a_stack_keeps_the_examples_shape():
    stack = Stack(conv((6, 1), 2, 3, 1, visible=Categorical(4)), dense(12, 2))
    x, shape = np.zeros((5, 6, 1), np.uint8), lambda f: jax.eval_shape(f).shape
    assert params(stack)["layers"][0]["kernel"].shape == (3, 4, 2)
    assert shape(lambda: stack.decode(stack(x))) == (5, 6, 1, 4)
    assert shape(lambda: stack.reconstruct(x[..., 0])) == (5, 6)
    assert shape(lambda: stack.sample(KEY, 5)) == x.shape
    assert shape(lambda: stack.inpaint(KEY, x, x > 0)) == x.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBM(np.array([[1, 3]])), "integers 0 to 2"),
        (lambda: RBM(np.array([[0.5, 1]])), "fractions"),
        (lambda: Categorical(1), "`n`"),
        (lambda: dense(2, 2, Multinary(), Categorical(3)), "cannot be Categorical"),
        (lambda: Stack(dense(2, 2), RBM), "first layer"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
