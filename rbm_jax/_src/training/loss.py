"""The contrastive loss."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from _lossax.checks import check_count
from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.stack import Model, Stack, coupling_of, inputs_of, layers_of


def contrastive_loss(
    model: Model,
    v: ArrayLike,
    key: jax.Array | None = None,
    *,
    sweeps: int = 1,
    negatives: ArrayLike | Sequence[ArrayLike] | None = None,
) -> jax.Array:
    """The loss whose gradient is contrastive divergence. Minimize it.

        L = mean F(v) - mean F(v')

    No gradient passes through the negative samples v'. If they come from the model
    itself, the gradient of L is that of the negative log-likelihood. The value of L is no
    likelihood, and can have either sign. A stack's loss is the sum over its layers.

    Gradients reach `v` too, so the model can sit inside a larger one. They grow with the units'
    `n`: Adam does not mind, but divide an SGD rate by `n`.

    Args:
        model: A layer or a stack.
        v: A batch of examples.
        key: Draws the negative samples, by Gibbs sampling from `v`.
        sweeps: The length of those chains: the k of CD-k.
        negatives: Negative samples to use in place of `key`, such as a `Sampler`'s:
            an array, or for a stack one array for each layer. Their number need not match `v`.

    Examples:
        >>> from flax import nnx
        >>> from rbm_jax import RBM
        >>> rbm, batch = RBM(6, 4, rngs=nnx.Rngs(0)), jnp.eye(6)
        >>> grads = nnx.grad(lambda m: contrastive_loss(m, batch, jax.random.key(0)))(rbm)
        >>> grads["kernel"].shape
        (6, 4)

    References:
        Hwang, Hwang and Jo, *Tractable loss function and color image generation of multinary
        restricted Boltzmann machine*, 2020. It prints the opposite sign.
    """
    layers = layers_of(model)
    check_count("sweeps", sweeps)
    if (key is None) == (negatives is None):
        raise ValueError("Pass either `key`, to draw negative samples, or `negatives`; not both.")
    given = None
    if negatives is not None:
        each = negatives if isinstance(model, Stack) else [negatives]
        if not isinstance(each, Sequence) or len(each) != len(layers):
            raise ValueError(f"`negatives` must hold one array for each of {len(layers)} layers.")
        given = [as_batch(layer, x, "negatives") for layer, x in zip(layers, each, strict=True)]
    return _loss(model, as_batch(layers[0], v, "v"), key, given, sweeps)


def as_batch(layer: Layer, v: object, name: str) -> jax.Array:
    """Checks examples, and gives them exactly one batch axis."""
    batch = layer.as_visible(v, name).reshape(-1, *layer.visible_shape)
    if not len(batch):
        raise ValueError(f"`{name}` holds no examples.")
    return batch


def summed_loss(
    layers: Sequence[Layer],
    inputs: Sequence[jax.Array],
    negatives: Sequence[jax.Array],
    stride: int = 1,
) -> jax.Array:
    """Adds up the layers' losses, given both sides of each, over every `stride`-th example."""
    gaps = [
        # F reaches 1e7 in a large multinary layer, so subtract unit by unit before summing.
        jnp.sum(data[::stride].mean(0) - chains[::stride].mean(0))
        for layer, v, negative in zip(layers, inputs, negatives, strict=True)
        for data, chains in zip(
            layer.energy_terms(v), layer.energy_terms(jax.lax.stop_gradient(negative)), strict=True
        )
    ]
    return sum(gaps[1:], gaps[0])


@functools.partial(jax.jit, static_argnums=4)
def _loss(
    model: Model, v: jax.Array, key: jax.Array, negatives: list[jax.Array] | None, sweeps: int
) -> jax.Array:
    layers = layers_of(model)
    inputs = inputs_of(layers, v, coupling_of(model))
    if negatives is None:
        keys = jax.random.split(key, len(layers))
        negatives = [
            layer.gibbs(key, x, sweeps=sweeps)
            for layer, key, x in zip(layers, keys, inputs, strict=True)
        ]
    return summed_loss(layers, inputs, negatives)
