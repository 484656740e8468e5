import jax
import jax.numpy as jnp
import pytest

import landscape_jax as lj
from _lossax.jaxpr.traced import trace
from landscape_jax._src.evaluation.hoisting import hoist
from tests.landscape_jax.helpers import close, loop, normal

X, FROZEN = normal(0, 5, 8), normal(1, 8, 8)


def convolve(w, x):
    numbers = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(x[None], w[None], [1], "SAME", dimension_numbers=numbers)


# Each model, with the number of products that are fixed and the number that can be blended.
MODELS = {
    "dense": (lambda w, x: x @ w, 0, 1),
    "convolution": (convolve, 0, 1),
    "second layer": (lambda w, x: jnp.tanh(x @ w) @ w, 0, 1),
    "inner calls": (jax.checkpoint(lambda w, x: jax.jit(jnp.dot)(jax.nn.relu(x), w)), 0, 1),
    "scaled and transposed": (lambda w, x: x @ (2 * w.T - w / 3), 0, 1),
    "frozen layer": (lambda w, x: jnp.tanh(x @ FROZEN) @ w + x @ FROZEN, 1, 1),
    "offset": (lambda w, x: x @ (w + 1), 0, 0),
    "squared": (lambda w, x: x @ (w * w), 0, 0),
    "reciprocal": (lambda w, x: x @ (1 / (w + 9)), 0, 0),
    "weight norm": (lambda w, x: x @ (w / jnp.linalg.norm(w)), 0, 0),
    "quantized": (lambda w, x: x @ jnp.sign(w), 0, 0),
    "rounded": (lambda w, x: x @ w.astype(jnp.int32).astype(jnp.float32), 0, 0),
    "in a loop": (lambda w, x: jax.lax.map(lambda row: row @ w, x), 0, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_linear_products_are_shared_and_values_are_unchanged(name):
    model, fixed, linear = MODELS[name]
    loss_fn = lambda w, x: jnp.sin(model(w, x)).mean()
    projection = lj.along(normal(2, 8, 8), normal(3, 8, 8), num=4)
    program = trace(lambda x, w: loss_fn(w, x), X, FROZEN)[0].program
    parts = hoist(program, program.invars[-1:], [])
    assert (len(parts.fixed.outvars), len(parts.linear.outvars)) == (fixed, linear)
    assert all(var not in eqn.outvars for eqn in parts.point.eqns for var in parts.linear.outvars)
    close(lj.evaluate(loss_fn, projection, X, chunk_size=1)["loss"], loop(loss_fn, projection, X))


def test_a_narrowing_cast_ends_the_sharing():
    program = trace(lambda w: X @ w.astype(jnp.bfloat16).astype(jnp.float32), FROZEN)[0].program
    assert not hoist(program, program.invars[-1:], []).linear.outvars
