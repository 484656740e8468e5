"""Gauss-Newton and Fisher matrices, and each layer's block, against dense ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import landscape_jax as lj
from tests.landscape_jax.helpers import (
    KEY,
    close,
    cross_entropy,
    examples,
    logits,
    loss,
    mlp,
    normal,
)

PARAMS, DATA = mlp(0), examples()
THETA, UNRAVEL = ravel_pytree(PARAMS)
outputs = lambda params, batch: logits(params, batch[0])
each = lambda params, batch: optax.softmax_cross_entropy_with_integer_labels(
    outputs(params, batch), batch[1]
)


def dense_hessian(loss_fn, params, data):
    theta, unravel = ravel_pytree(params)
    return np.asarray(jax.jit(jax.hessian(lambda v: loss_fn(unravel(v), data)))(theta), float)


@pytest.fixture(scope="module")
def expected():
    """Each matrix from its definition, by the Jacobian J of the outputs."""
    fn = lambda theta: outputs(UNRAVEL(theta), DATA)
    z, jacobian = map(np.float64, jax.jit(lambda t: (fn(t), jax.jacobian(fn)(t)))(THETA))
    softmax, sigmoid = np.exp(z) / np.exp(z).sum(1, keepdims=True), 1 / (1 + np.exp(-z))
    scores = np.einsum("nyc,ncp->nyp", np.eye(3) - softmax[:, None], jacobian)  # ∇ log p(y).
    outer = lambda weights, rows: np.einsum("ny,nyp,nyq->pq", weights, rows, rows) / len(z)
    return {
        "categorical": outer(softmax, scores),
        "gauss_newton": outer(softmax, scores),
        "empirical": outer(np.eye(3)[DATA[1]], scores),
        "bernoulli": outer(sigmoid * (1 - sigmoid), jacobian),
        "gaussian": outer(np.ones_like(z), jacobian),
    }


MATRICES = {
    "gauss_newton": lj.gauss_newton(outputs, lambda z, batch: cross_entropy(z, batch[1])),
    "empirical": lj.empirical_fisher(each),
} | {name: lj.fisher(outputs, name) for name in ("categorical", "bernoulli", "gaussian")}


@pytest.mark.parametrize("name", MATRICES)
def test_each_matrix_equals_its_definition(name, expected):
    product = lambda v: lj.hessian_product(lambda t: MATRICES[name](UNRAVEL(t), DATA), THETA)(v)
    close(jax.jit(jax.vmap(product))(np.eye(len(THETA), dtype="f")), expected[name])


def test_they_serve_as_losses_over_batches_or_none(expected):
    top = lj.hessian_eigenvalues(MATRICES["empirical"], PARAMS, DATA, key=KEY, batch_size=5)
    close(top.values, np.linalg.eigvalsh(expected["empirical"])[-1], 1e-4)
    squares = lj.gauss_newton(lambda p: p[1] ** p[0], lambda y: (y - 5) ** 2 / 2)
    close(lj.hessian_trace(squares, (2, 3.0), key=KEY, samples=2).value, 36)


def test_outputs_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="bernoulli"):
        lj.fisher(lambda w: w)(jnp.ones((4, 1)))
    with pytest.raises(ValueError, match="each example"):
        lj.empirical_fisher(loss)(PARAMS, DATA)


def scanned_loss(params, x):
    layer = lambda h, p: (jnp.tanh(h @ p["kernel"] + p["bias"][None]), None)
    return jnp.mean(jax.lax.scan(layer, x, params["blocks"])[0] ** 2)


STACKED = {"blocks": {"bias": normal(0, 2, 3), "kernel": normal(1, 2, 3, 3)}}
LAYERS = {
    "separate": (loss, PARAMS, DATA, {"layer_0": np.r_[:60], "layer_1": np.r_[60:81]}),
    "stacked": (
        scanned_loss,
        STACKED,
        normal(2, 7, 3),
        {"blocks[0]": np.r_[:3, 6:15], "blocks[1]": np.r_[3:6, 15:24]},
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_each_layers_measures_are_those_of_its_dense_block(kind):
    *problem, entries = LAYERS[kind]
    dense, layers = dense_hessian(*problem), lj.layer_curvature(*problem, key=KEY, samples=300)
    blocks = [dense[np.ix_(rows, rows)] for rows in entries.values()]
    assert (layers.names, list(layers.sizes)) == (list(entries), list(map(len, blocks)))
    close(layers.top_eigenvalues, [np.linalg.eigvalsh(block)[-1] for block in blocks], 1e-3)
    assert (abs(layers.traces - list(map(np.trace, blocks))) < 3 * layers.stderrs).all()
    assert (layers.stderrs < 1.5 * np.linalg.norm(dense) / np.sqrt(300)).all()
    assert [label.get_text() for label in layers.plot().get_yticklabels()] == layers.names


def test_layers_follow_their_numbers_or_a_function():
    params = {f"h.{i}.{name}": 0.0 for i in (10, 9) for name in ("weight", "bias")}
    loss_fn = lambda p: sum(int(name.split(".")[1]) * x**2 for name, x in p.items())
    layers = lj.layer_curvature(loss_fn, params, key=KEY, samples=2)
    assert (layers.names, layers.traces.tolist()) == (["h.9", "h.10"], [36, 40])
    kinds = lj.layer_curvature(loss_fn, params, key=KEY, samples=2, layer_of=lambda x: x[-4:])
    assert (kinds.names, kinds.traces.tolist()) == (["bias", "ight"], [38, 38])
