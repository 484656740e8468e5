"""The first pass must cost no matrix product beyond those of the user's own gradient."""

import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import kbfgs_jax
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import Slots
from tests.kbfgs_jax.helpers import MLP, dense_params, mlp_loss, normal


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3,))(x)))
        return nn.Dense(3)(x + nn.MultiHeadAttention(2)(x))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(nn.Dense)(3)(nn.RNN(nn.SimpleCell(4))(x))


def products(model, gradient, listen):
    x = jnp.zeros((8, 5, 6))

    def step(params, x):
        loss = lambda p: jnp.mean(jnp.sin(model.apply(p, x)))
        value, grads, value_fn = gradient(loss, params)
        if not listen:
            return value, grads
        network = Network(value_fn, params, Slots(params))
        network.begin(params)
        seen = [
            (p.input_rows().local, p.output_rows().local) for p in network.statistics().values()
        ]
        return value, grads, seen

    lowered = jax.jit(step).lower(jax.eval_shape(model.init, jax.random.key(0), x), x)
    # On a GPU, products are calls to cuBLAS and cuDNN.
    return len(re.findall(r' dot\(| convolution\(|target="__cu', lowered.compile().as_text()))


def plain(loss, params):
    return *jax.value_and_grad(loss)(params), loss


@pytest.mark.parametrize(
    ("model", "gradient"),
    [(MLP(), plain), (Convolutional(), plain), (Recurrent(), kbfgs_jax.differentiate)],
)
def test_the_first_pass_adds_no_product(model, gradient):
    assert 0 < products(model, gradient, listen=True) <= products(model, plain, listen=False)


def test_a_whole_step_with_an_embedding_runs_the_model_once():
    model, tokens = nn.Sequential([nn.Embed(7, 4), nn.Dense(3)]), jnp.zeros((8, 5), int)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)

    def model_products(tx):
        def step(params, state, tokens):
            loss = lambda p: jnp.mean(jnp.sin(model.apply(p, tokens)))
            return tx.update(jax.grad(loss)(params), state, params, value_fn=loss)

        compiled = jax.jit(step).lower(params, jax.eval_shape(tx.init, params), tokens).compile()
        return len(re.findall(r'(?: dot\(|target="__cu).*jvp', compiled.as_text()))

    assert model_products(kbfgs_jax.kbfgs()) == model_products(optax.adam(0.1))


def test_differentiate_changes_no_result():
    params, x, tx = dense_params(4, 3, 4), normal(8, 4), kbfgs_jax.kbfgs_2020(0.3, 0.3)
    loss = lambda p: (mlp_loss(p, x), {"size": jnp.sum(p["Dense_0"]["bias"])})

    @jax.jit
    def both(params, other):
        results, grads, value_fn = kbfgs_jax.differentiate(loss, params, has_aux=True)
        step = lambda p, value_fn: tx.update(grads, tx.init(p), p, value_fn=value_fn)[0]
        ours = results, grads, step(params, value_fn), step(other, value_fn)
        bare = lambda p: loss(p)[0]
        return ours, (
            *jax.value_and_grad(loss, has_aux=True)(params),
            step(params, bare),
            step(other, bare),
        )

    # At other parameters, the recorded pass is out of date and must not be used.
    chex.assert_trees_all_close(*both(params, jax.tree.map(lambda p: 2 * p, params)), atol=1e-6)


def test_remat_keeps_its_saving():
    """Capturing would keep the inputs and output gradients of every layer."""
    block = jax.checkpoint(lambda x, p: (x + jnp.tanh(x @ p["up"]) @ p["down"], None))
    shapes = {"up": (12, 8, 32), "down": (12, 32, 8)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    def working_memory(tx):
        def step(params, state, x):
            loss = lambda p: jnp.mean(jax.lax.scan(block, x, p)[0] ** 2)
            return tx.update(jax.grad(loss)(params), state, params, value_fn=loss)

        lowered = jax.jit(step).lower(params, jax.eval_shape(tx.init, params), jnp.ones((4096, 8)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_memory(kbfgs_jax.kbfgs()) < 1.2 * working_memory(optax.adam(0.1))
