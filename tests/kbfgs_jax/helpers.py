"""Models and loops that several test files share."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def dense_params(*sizes):
    return {
        f"Dense_{i}": {"kernel": normal(n, k, seed=i) / n**0.5, "bias": normal(k, seed=i) / 4}
        for i, (n, k) in enumerate(itertools.pairwise(sizes))
    }


def dense(layer, x):
    return x @ layer["kernel"] + jnp.broadcast_to(
        layer["bias"], (*x.shape[:-1], layer["bias"].size)
    )


def mlp_loss(params, x):
    """A two-layer autoencoder in plain JAX."""
    return jnp.mean(
        jnp.sum((dense(params["Dense_1"], jnp.tanh(dense(params["Dense_0"], x))) - x) ** 2, -1)
    )


class MLP(nn.Module):
    """The network of ``mlp_loss`` in Linen."""

    @nn.compact
    def __call__(self, x):
        hidden = jnp.tanh(nn.Dense(3)(x))
        return nn.Dense(x.shape[-1])(hidden)


def make_step(tx, loss):
    def step(carry, batch):
        params, state = carry
        value_fn = lambda p: loss(p, batch)
        value, grads = jax.value_and_grad(value_fn)(params)
        updates, state = tx.update(grads, state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), value

    return step


def train(tx, loss, params, batches, state=None):
    """Returns the parameters, the state and the losses after a scan over the batches."""

    @jax.jit
    def run(params, state, batches):
        state = tx.init(params) if state is None else state
        return jax.lax.scan(make_step(tx, loss), (params, state), batches)

    (params, state), losses = run(params, state, batches)
    return params, state, losses
