"""Drawing examples from a layer, with a report of how well the chains mixed."""

import functools
import warnings
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from rbm_jax._src.model.units import as_float
from rbm_jax._src.sampling import annealing, enumeration, gibbs

if TYPE_CHECKING:
    from rbm_jax._src.model.base import Layer

_MIN_CHAINS = 64  # Fewer tell too little about their own mixing.
_MIN_EFFECTIVE = 0.1  # Under this share of the chains, resampling would leave a few ancestors.
_MAX_AUTOCORRELATION = 0.1


class Mixing(NamedTuple):
    """Whether samples follow the model. Neither test can see a mode that no chain found."""

    mixed: jax.Array  # The draws are exact, or one of the two figures below is good.
    effective_share: jax.Array  # Of the annealed chains, by their weights. Good from 0.1 up.
    autocorrelation: jax.Array  # Of the hidden means, across the Gibbs sweeps. Good under 0.1.

    def warn_unless_mixed(self) -> None:
        """Warns the caller of `sample`, unless the report is traced."""
        if not isinstance(self.mixed, jax.core.Tracer) and not self.mixed:
            warnings.warn(
                "The chains did not mix, so the samples may not follow the model: "
                f"{self.effective_share:.1%} of them are effective, and their autocorrelation is "
                f"{self.autocorrelation:.2f}. Raise `sweeps`.",
                RuntimeWarning,
                stacklevel=3,
            )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def generate(
    layer: "Layer", key: jax.Array, count: int, sweeps: int, anneal: bool | None, means: bool
) -> tuple[jax.Array, Mixing]:
    """See `Layer.sample`."""
    layer = jax.lax.stop_gradient(layer)
    first, second, last = jax.random.split(key, 3)
    if anneal is None and enumeration.state_bits(layer) <= enumeration.MAX_DRAWN_BITS:
        h = enumeration.exact_hidden(layer, second, 1 - jax.random.uniform(first, (count,)))
        mixing = Mixing(jnp.ones((), bool), jnp.ones(()), jnp.zeros(()))
    else:
        h, mixing = _by_chains(layer, first, max(count, _MIN_CHAINS), sweeps, anneal is not False)
    unit, y = layer.visible_unit, layer.visible_pre_activation(h[:count])
    v = layer.as_means(unit.mean(y)) if means else layer.as_examples(unit.sample(last, y))
    return v, mixing


def annealed_chains(
    layer: "Layer", key: jax.Array, count: int, sweeps: int
) -> tuple[jax.Array, jax.Array]:
    """Visible values annealed from the layer's own visible biases, and their log weights."""
    base, (start, path) = as_float(layer.visible_bias[...]), jax.random.split(key)
    v = annealing.first_draws(layer, start, base, count)
    return annealing.anneal(layer, path, v, base, jnp.asarray(annealing.schedule(layer, sweeps)))


def _by_chains(
    layer: "Layer", key: jax.Array, count: int, sweeps: int, anneal: bool
) -> tuple[jax.Array, Mixing]:
    start, choice, path, last = jax.random.split(key, 4)
    annealed = (sweeps + 1) // 2 if anneal else 0
    if anneal:
        v, log_weights = annealed_chains(layer, start, count, annealed)
        share = 1 / (count * jnp.sum(jax.nn.softmax(log_weights) ** 2))
        chosen = enumeration.choose(log_weights, 1 - jax.random.uniform(choice, (count,)))
        # Uneven weights overstate how far the chains are from the model, but even ones repay use.
        v = jnp.where(share >= _MIN_EFFECTIVE, v[chosen], v)
        # A mode whose weights are noisy looks light, and leaves the others even. The share that
        # log-normal weights would have sees that.
        share = jnp.minimum(share, jnp.exp(-log_weights.var()))
    else:
        v, share = gibbs.random_start(layer, start, count), jnp.zeros(())
    before = layer.hidden_pre_activation(v)
    x = layer.hidden_pre_activation(gibbs.run_chains(layer, path, v, sweeps - annealed))
    correlation = _correlation(layer.hidden.mean(before), layer.hidden.mean(x))
    mixed = (share >= _MIN_EFFECTIVE) | (correlation < _MAX_AUTOCORRELATION)
    return layer.hidden.sample(last, x), Mixing(mixed, share, correlation)


def _correlation(a: jax.Array, b: jax.Array) -> jax.Array:
    """Over chains, pooled over units. Chains that are all alike count as not having moved."""
    a, b = a - a.mean(0, keepdims=True), b - b.mean(0, keepdims=True)
    scale = jnp.sqrt(jnp.mean(a**2) * jnp.mean(b**2))
    return jnp.where(scale > 1e-12, jnp.mean(a * b) / scale, 1)
