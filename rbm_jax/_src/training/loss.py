"""The contrastive loss."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from _lossax.checks import as_array, check_count, check_number
from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.stack import Model, Stack, coupling_of, inputs_of, layers_of
from rbm_jax._src.sampling.gibbs import run_chains

_MIN_ACTIVITY = 1e-6  # Keeps the sparsity penalty of a unit that is always off, or on, finite.


class Sparsity(NamedTuple):
    """The penalty cost · g · Σⱼ KL(target ‖ the mean of hidden unit or channel j over a batch)."""

    target: float
    cost: float

    def penalty(self, layer: Layer, activity: jax.Array) -> jax.Array:
        """The penalty for these hidden means, averaged over a batch."""
        p, q = self.target, layer.per_channel_mean(activity)
        on, off = (_MIN_ACTIVITY + (1 - 2 * _MIN_ACTIVITY) * share for share in (q, 1 - q))
        divergence = p * jnp.log(p / on) + (1 - p) * jnp.log((1 - p) / off)
        positions = math.prod(layer.hidden_shape[:-1])
        return self.cost * layer.hidden.gain * positions * divergence.sum()


def contrastive_loss(
    model: Model,
    v: ArrayLike,
    key: jax.Array | None = None,
    *,
    sweeps: int = 1,
    negatives: ArrayLike | Sequence[ArrayLike] | None = None,
    weights: ArrayLike | None = None,
    sparsity: float | None = None,
    sparsity_cost: float = 1.0,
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
        weights: One for each example, for a weighted mean over `v` and over chains started there.
        sparsity: A target in (0, 1) for each hidden unit's mean q over the batch. It adds
            `sparsity_cost` · gain · KL(target ‖ q) for each unit.
        sparsity_cost: The factor on that penalty.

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
    v = as_batch(layers[0], v, "v")
    shares = None if weights is None else as_shares(weights, len(v))
    return _loss(model, v, key, given, shares, as_sparsity(layers, sparsity, sparsity_cost), sweeps)


def as_sparsity(layers: Sequence[Layer], target: float | None, cost: float) -> Sparsity | None:
    """Checks the arguments `sparsity` and `sparsity_cost`."""
    if target is None:
        return None
    check_number("sparsity", target, lambda p: 0 < p < 1, "a mean activity between 0 and 1")
    check_number("sparsity_cost", cost, lambda c: 0 <= c < math.inf, "at least 0")
    if any(layer.hidden.levels is None for layer in layers):
        raise ValueError("`sparsity` needs hidden units with means in [0, 1], not Gaussian ones.")
    return Sparsity(target, cost)


def as_shares(weights: Any, count: int) -> Any:
    """Checks the weights of `count` examples, and scales them to a sum of 1."""
    weights = as_array(weights, "`weights`")
    if weights.shape != (count,):
        raise ValueError(
            f"`weights` must hold one number for each of {count} examples; got {weights.shape}."
        )
    if not isinstance(weights, jax.core.Tracer):
        weights = np.asarray(weights, np.float64)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise ValueError("`weights` must be finite and at least 0, and not all 0.")
    return weights / weights.sum()


def as_batch(layer: Layer, v: object, name: str) -> jax.Array:
    """Checks examples, and gives them exactly one batch axis."""
    batch = layer.as_visible(v, name).reshape(-1, *layer.state_shape)
    if not len(batch):
        raise ValueError(f"`{name}` holds no examples.")
    return batch


def summed_loss(
    layers: Sequence[Layer],
    inputs: Sequence[jax.Array],
    negatives: Sequence[jax.Array],
    sparsity: Sparsity | None = None,
    shares: tuple[jax.Array | None, jax.Array | None] = (None, None),
) -> jax.Array:
    """Adds up the layers' losses. `shares` weighs the examples and the negatives in their means."""

    def mean(terms: jax.Array, share: jax.Array | None) -> jax.Array:
        if share is None:
            return terms.mean(0)
        return jnp.sum(jnp.expand_dims(share, range(1, terms.ndim)) * terms, 0)

    parts = [
        # F reaches 1e7 in a large multinary layer, so subtract unit by unit before summing.
        jnp.sum(mean(data, shares[0]) - mean(chains, shares[1]))
        for layer, v, negative in zip(layers, inputs, negatives, strict=True)
        for data, chains in zip(
            layer.energy_terms(v), layer.energy_terms(jax.lax.stop_gradient(negative)), strict=True
        )
    ]
    if sparsity is not None:
        activity = lambda layer, v: mean(layer(v), shares[0])
        parts += map(sparsity.penalty, layers, map(activity, layers, inputs))
    return sum(parts[1:], parts[0])


@functools.partial(jax.jit, static_argnums=6)
def _loss(
    model: Model,
    v: jax.Array,
    key: jax.Array,
    negatives: list[jax.Array] | None,
    shares: jax.Array | None,
    sparsity: Sparsity | None,
    sweeps: int,
) -> jax.Array:
    layers = layers_of(model)
    inputs = inputs_of(layers, v, coupling_of(model))
    if negatives is not None:
        return summed_loss(layers, inputs, negatives, sparsity, (shares, None))
    each = zip(layers, jax.random.split(key, len(layers)), inputs, strict=True)
    negatives = [run_chains(layer, key, x, sweeps) for layer, key, x in each]
    return summed_loss(layers, inputs, negatives, sparsity, (shares, shares))
