"""The coordinates in which an optimizer steps. The model keeps its plain parameters.

Centering (Melchior, Fischer and Wiskott, 2016) writes the energy in v - μ and h - ν, for running
means μ and ν. That is the same model with the biases a = a' - Wν and b = b' - μW, up to the gains.
Any linear change of coordinates leaves the optimum where it is.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rbm_jax._src.model.base import Layer, Params, params_of
from rbm_jax._src.model.units import Gaussian, as_float, copies


class Offsets(NamedTuple):
    """Running means of a layer's inputs and hidden means, shaped like one example of each."""

    visible: jax.Array
    hidden: jax.Array


def batch_means(layer: Layer, v: jax.Array) -> Offsets:
    """The offsets of one batch."""
    return Offsets(as_float(v).mean(0), layer(v).mean(0))


def natural_units(layer: Layer) -> dict[str, Any]:
    """A Gaussian unit's bias is in the data's units, so it is measured in deviations."""
    sides = {"visible_bias": layer.visible_unit, "hidden_bias": layer.hidden}
    return {name: unit.scale for name, unit in sides.items() if isinstance(unit, Gaussian)}


def kernel_unit(layer: Layer) -> float:
    """The weight at which a hidden unit moves a visible logit by 1, if that is more than 1."""
    return math.sqrt(max(copies(layer.visible) / copies(layer.hidden), 1))


def scaled(params: Params, factors: dict[str, Any], power: int = 1) -> Params:
    """Multiplies the named parameters by a power of their factors."""
    return params | {name: params[name] * factor**power for name, factor in factors.items()}


class Coordinates(NamedTuple):
    """A linear change of one layer's coordinates, for one step."""

    layer: Layer
    units: dict[str, Any]  # What a step of 1 is worth, for the parameters where that is not 1.
    offsets: Offsets | None  # None without centering.
    free: Params | None = None  # The entries of the biases that centering may move; by default all.

    def point(self) -> Params:
        """The layer's parameters as the optimizer sees them."""
        return scaled(params_of(self.layer), self.units, -1)

    def params_at(self, point: Params) -> Params:
        """The plain parameters at any point of these coordinates."""
        params = scaled(point, self.units)
        # A kernel minus a constant still counts as that kernel, and K-BFGS would take these
        # products for further layers. Its negation does not.
        shifts = self._shifts(jnp.negative(self.layer.kernel[...] - params["kernel"]))
        return params | {name: params[name] - shift for name, shift in shifts.items()}

    def gradient(self, grads: Params) -> Params:
        """A plain gradient in these coordinates."""
        if self.offsets is not None:
            shifts, transpose = jax.vjp(self._shifts, grads["kernel"])
            (shift,) = transpose({name: grads[name] for name in shifts})
            grads = grads | {"kernel": grads["kernel"] - shift}
        return scaled(grads, self.units)

    def plain_step(self, step: Params, earlier: Offsets | None = None) -> Params:
        """A step in these coordinates as one of the plain parameters.

        Given the `earlier` offsets, the biases also follow the mean of the inputs, so that
        deviations from it act as before. The codes of a layer in training drift faster than the
        biases above them can learn. The hidden units there would take up the difference, saturate,
        and give one code for every example.
        """
        step = scaled(step, self.units)
        shifts = self._shifts(step["kernel"])
        if earlier is not None and self.offsets is not None:
            layer, old, new = self.layer, earlier.visible, self.offsets.visible
            base = lambda mean: layer.visible.pre_activation_for(layer.per_channel_mean(mean))
            drift = self._by_bias(
                base(old) - base(new), layer.per_channel_mean(layer.up(new - old))
            )
            shifts = optax.tree.add(shifts, drift)
        return step | {name: step[name] - shift for name, shift in shifts.items()}

    def _shifts(self, kernel: jax.Array) -> Params:
        """Wν and μW. Positions share a convolution's bias, so it takes their mean shift."""
        if self.offsets is None:
            return {}
        down = self.layer.down(self.offsets.hidden, kernel)
        up = self.layer.up(self.offsets.visible, kernel)
        return self._by_bias(*map(self.layer.per_channel_mean, (down, up)))

    def _by_bias(self, visible: jax.Array, hidden: jax.Array) -> Params:
        shifts, free = {"visible_bias": visible, "hidden_bias": hidden}, self.free
        return {k: x if free is None else jnp.where(free[k], x, 0) for k, x in shifts.items()}


def track_frozen(
    moves: tuple[Params, ...], grads: tuple[Params, ...], updates: tuple[Params, ...]
) -> tuple[Params, ...]:
    """Updates what is known of each entry: 1 if the optimizer moves it, -1 if not, 0 if unknown.

    An update of zero shows a frozen entry only if its gradient was not zero, and if the optimizer
    took a step at all, which `optax.MultiSteps` and a warm-up do not always.
    """
    stepped = jnp.stack([leaf.any() for leaf in jax.tree.leaves(updates)]).any()

    def track(known: jax.Array, grad: jax.Array, update: jax.Array) -> jax.Array:
        return jnp.where(update != 0, 1, jnp.where(stepped & (grad != 0), -1, known))

    return tuple(
        {name: track(known, grad[name], update[name]) for name, known in layer.items()}
        for layer, grad, update in zip(moves, grads, updates, strict=True)
    )
