"""The annealing path from independent units, at inverse temperature β = 0, to a layer, at β = 1.

The usual path scales the parameters by β. For sharp units that shrinks the two large terms of
log p(h), whose difference sets the weights of the modes, at different rates, so that other modes
dominate until β is nearly 1. This path lowers the gain instead:

- Of the n binary copies that a multinary unit averages, βn take part. The last, fractional one has
  its logit scaled by that fraction. For n = 1 this is the usual path.
- A Gaussian visible unit has the variance scale² / β.

With binary hidden units, p(h) at β is then proportional to p(h)^β wherever βn is whole, and at
every β for Gaussian visible units.
"""

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from rbm_jax._src.model.units import Bernoulli, Gaussian, Unit, along_last, copies
from rbm_jax._src.sampling.binomial import binomial

if TYPE_CHECKING:
    from rbm_jax._src.model.base import Layer

# A Gaussian unit is as sharp as its weights make it, so it gets the path of an 8-bit pixel.
_GAUSSIAN_SHARPNESS = 255


def schedule(layer: "Layer", count: int) -> np.ndarray:
    """`count + 1` values of β from 0 to 1: evenly spaced up to one copy, then geometrically."""
    gaussian = isinstance(layer.visible, Gaussian)
    n = max(_GAUSSIAN_SHARPNESS if gaussian else copies(layer.visible), copies(layer.hidden))
    t = np.linspace(0, 1 + math.log(n), count + 1)
    return np.r_[np.where(t < 1, t, np.exp(t - 1))[:-1] / n, 1].astype(np.float32)


def anneal(
    layer: "Layer", key: jax.Array, v: jax.Array, base: jax.Array, betas: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs a Gibbs sweep for each step, and returns the visible values and log importance weights.

    Args:
        layer: The model at β = 1.
        key: The source of randomness.
        v: The chains' visible values at the first β, averaged over the copies that take part.
        base: The visible biases at β = 0.
        betas: A `schedule` or part of one, forwards or backwards. A value may repeat.
    """

    def advance(carry: tuple[jax.Array, jax.Array], pair: tuple[jax.Array, jax.Array]) -> tuple:
        v, change = _step(layer, *pair, carry[0], base)
        return (v, carry[1] + change), None

    keys, steps = jax.random.split(key, len(betas) - 1), jnp.stack([betas[:-1], betas[1:]], 1)
    return jax.lax.scan(advance, (v, jnp.zeros_like(layer.total(v))), (keys, steps))[0]


def first_draws(layer: "Layer", key: jax.Array, base: jax.Array, count: int) -> jax.Array:
    """Exact draws of the visible values at β = 0."""
    return layer.visible_unit.sample(key, jnp.broadcast_to(base, (count, *layer.state_shape)))


def first_log_z(layer: "Layer", base: jax.Array) -> float:
    """log Z at β = 0."""
    visible, hidden = layer.visible_unit, layer.hidden
    per_unit = 0 if isinstance(visible, Gaussian) else visible.gain * visible.log_normalizer(base)
    return float(
        math.prod(layer.visible_shape[:-1]) * np.asarray(per_unit, np.float64).sum()
        + math.prod(layer.hidden_shape) * hidden.gain * float(hidden.log_normalizer(jnp.zeros(())))
    )


def tempered(y: jax.Array, base: jax.Array, share: jax.Array) -> jax.Array:
    """Moves visible pre-activations from the `base` biases, at 0, to `y`, at 1."""
    return (1 - share) * along_last(base, y) + share * y


def _step(
    layer: "Layer", key: jax.Array, betas: jax.Array, v: jax.Array, base: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves from one β to the next, and returns the new v and the change in the log weight.

    A side gains its copies while it is summed out, since guessing their states would add noise.
    """
    up, down = jax.random.split(key)
    hidden, visible, x = layer.hidden, layer.visible_unit, layer.hidden_pre_activation(v)
    b, a = (p[...].astype(x.dtype) for p in (layer.hidden_bias, layer.visible_bias))
    if copies(hidden) == 1:  # It gains none, so one change of β, with h held, will do.
        h = hidden.sample(up, betas[0] * x)
        before = y = layer.visible_pre_activation(h)
        change = (betas[1] - betas[0]) * layer.total(along_last(hidden.gain * b, h) * h)
    else:
        # In between, the hidden side is at the new β, the visible one at the old, and the weight
        # between two copies is that of the larger β.
        ratios = jnp.where(betas.max() > 0, betas / betas.max(), 1)
        between, zeros = tempered(x, b, ratios[0]), jnp.zeros_like(b)
        change = layer.total(_log_normalizer_change(hidden, x, between, zeros, betas))
        y = layer.visible_pre_activation(_draw(hidden, up, between, zeros, betas[1]))
        before = tempered(y, a, ratios[1])
    change += layer.total(_log_normalizer_change(visible, before, y, base, betas))
    return _draw(visible, down, y, base, betas[1]), change


def _draw(unit: Unit, key: jax.Array, y: jax.Array, base: jax.Array, beta: jax.Array) -> jax.Array:
    """Draws the average of the copies that take part at `beta`, given pre-activations `y`."""
    if isinstance(unit, Gaussian):  # At β = 0 the hidden units ignore the draw.
        return y + unit.sample(key, jnp.zeros_like(y)) * jnp.where(beta > 0, beta, 1) ** -0.5
    if copies(unit) == 1:
        return unit.sample(key, tempered(y, base, beta))
    whole, share = _split(unit, beta)
    first, second = jax.random.split(key)
    on, fading_on = binomial(first, whole, y), Bernoulli().sample(second, tempered(y, base, share))
    share = jnp.where(whole > 0, share, 1)  # It cancels, and may be zero.
    return ((on + share * fading_on) / (whole + share)).astype(y.dtype)


def _log_normalizer_change(
    unit: Unit, old: jax.Array, new: jax.Array, base: jax.Array, betas: jax.Array
) -> jax.Array:
    """Each unit's share of a step's log weight, arranged so that large terms cancel."""
    normalizer, gain = unit.log_normalizer, along_last(unit.gain / copies(unit), new)
    moved = 0 if new is old else normalizer(new) - normalizer(old)
    if isinstance(unit, Gaussian):
        return gain * ((betas[1] - betas[0]) * normalizer(new) + betas[0] * moved)
    whole, shares = _split(unit, betas)
    change = normalizer(tempered(new, base, shares[1])) - normalizer(tempered(old, base, shares[0]))
    if copies(unit) > 1:
        entered = normalizer(new) - normalizer(along_last(base, new))
        change += (whole[1] - whole[0]) * entered + whole[0] * moved
    return gain * change


def _split(unit: Unit, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The number of whole copies at `beta`, and the share of the next."""
    whole = jnp.minimum(jnp.floor(beta * copies(unit)), copies(unit) - 1)
    return whole, beta * copies(unit) - whole
