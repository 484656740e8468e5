"""Layers on top of each other."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from _lossax.checks import check_count, check_number
from rbm_jax._src.model.base import Layer, Precision, Shape
from rbm_jax._src.model.units import as_float
from rbm_jax._src.sampling.gibbs import inpaint


class Stack(nnx.Module):
    """Dense and convolutional layers, each modelling the hidden means of the one below.

    Its contrastive loss is the sum of its layers' losses, so one optimizer can train them all
    at once. That sum is not a likelihood: only a single layer has one.

    Args:
        *layers: From the bottom up. Codes are flattened or unflattened between them.
        coupling: The share of a layer's gradient that flows into the layers below. At 0 each
            layer gets exactly its own gradient; 1 is plain backpropagation through the sum,
            which also rewards a layer for codes that are easy to model.

    Examples:
        >>> import numpy as np
        >>> from rbm_jax import RBM, ConvRBM
        >>> rngs = nnx.Rngs(0)
        >>> stack = Stack(ConvRBM((8, 8, 1), 4, rngs=rngs), RBM(4 * 4 * 4, 10, rngs=rngs))
        >>> images = np.ones((2, 8, 8, 1))
        >>> stack(images).shape, stack(images, depth=1).shape, stack.reconstruct(images).shape
        ((2, 10), (2, 4, 4, 4), (2, 8, 8, 1))
    """

    def __init__(self, *layers: Layer, coupling: float = 0.0):
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise TypeError("`Stack` takes one or more RBM or ConvRBM layers: `Stack(*layers)`.")
        check_number("coupling", coupling, lambda c: 0 <= c <= 1, "in [0, 1]")
        for index, (lower, upper) in enumerate(itertools.pairwise(layers)):
            _check_joint(index, lower, upper)
        self.layers = nnx.List(layers)
        self.coupling = float(coupling)

    def __call__(
        self, v: ArrayLike, *, key: jax.Array | None = None, depth: int | None = None
    ) -> jax.Array:
        """Returns the hidden means of layer number `depth`, by default the top one.

        Given a key, that layer is drawn instead, with a straight-through gradient.
        """
        layers = self._first(depth)
        return layers[-1](inputs_of(layers, layers[0].as_visible(v), 1.0)[-1], key=key)

    def decode(self, h: ArrayLike, *, depth: int | None = None) -> jax.Array:
        """Takes means down from the hidden values of layer number `depth`."""
        layers = self._first(depth)
        v = layers[-1].decode(h)
        for upper, lower in itertools.pairwise(layers[::-1]):
            v = lower.decode(_reshape(v, upper.visible_shape, lower.hidden_shape))
        return v

    def reconstruct(self, v: ArrayLike, *, depth: int | None = None) -> jax.Array:
        """Takes means up to layer number `depth` and down again, to the shape of `v`."""
        return self.layers[0].shaped_like(v, self.decode(self(v, depth=depth), depth=depth))

    def sample(
        self,
        key: jax.Array,
        count: int,
        *,
        sweeps: int = 1000,
        anneal: bool | None = None,
        return_mixing: bool = False,
        precision: Precision = "highest",
    ) -> Any:
        """Generates examples: `Layer.sample` in the top layer, then means down.

        Symbols are drawn from their probabilities.
        """
        *lower, top = self.layers
        options: Any = {"sweeps": sweeps, "anneal": anneal, "precision": precision}
        found = top.sample(key, count, means=True, return_mixing=return_mixing, **options)
        v, mixing = found if return_mixing else (found, None)
        if lower:
            h = _reshape(v, top.visible_shape, lower[-1].hidden_shape)
            v = self.decode(h, depth=len(lower))
        if self.layers[0].visible.width > 1:
            v = jax.random.categorical(jax.random.fold_in(key, 2**31), jnp.log(v))
        return (v, mixing) if return_mixing else v

    def inpaint(
        self, key: jax.Array, v: ArrayLike, known: ArrayLike, *, sweeps: int = 200
    ) -> jax.Array:
        """Like `Layer.inpaint`, passing means through the layers between the two ends."""
        return inpaint(self, self.layers[0], key, v, known, sweeps)

    def init_from_data(self, v: ArrayLike) -> None:
        """Calls `Layer.init_from_data` on each layer, with the input that `v` gives it."""
        layers = layers_of(self)
        for layer, inputs in zip(layers, inputs_of(layers, layers[0].as_visible(v)), strict=True):
            layer.init_from_data(inputs)

    def _first(self, depth: int | None) -> tuple[Layer, ...]:
        layers = layers_of(self)
        if depth is not None:
            check_count("depth", depth)
            check_number("depth", depth, lambda d: d <= len(layers), f"at most {len(layers)}")
        return layers[:depth]


Model: TypeAlias = Layer | Stack


def layers_of(model: Model) -> tuple[Layer, ...]:
    """A model's layers, from the bottom up."""
    if isinstance(model, Stack):
        return tuple(model.layers)
    if isinstance(model, Layer):
        return (model,)
    raise TypeError(f"`model` must be an RBM, a ConvRBM or a Stack; got {type(model).__name__}.")


def coupling_of(model: Model) -> float:
    """A model's `coupling`; a single layer has nothing below it."""
    return model.coupling if isinstance(model, Stack) else 0.0


def inputs_of(layers: Sequence[Layer], v: jax.Array, coupling: float = 0.0) -> list[jax.Array]:
    """What each layer sees when the first sees `v`."""
    inputs = [as_float(v)]
    for lower, upper in itertools.pairwise(layers):
        code = _reshape(lower(inputs[-1]), lower.hidden_shape, upper.visible_shape)
        frozen = jax.lax.stop_gradient(code)
        if 0 < coupling < 1:
            code = frozen + coupling * (code - frozen)
        inputs.append(code if coupling else frozen)
    return inputs


def _reshape(x: jax.Array, old: Shape, new: Shape) -> jax.Array:
    return x.reshape(*x.shape[: -len(old)], *new)


def _check_joint(index: int, lower: Layer, upper: Layer) -> None:
    given, wanted = lower.hidden_shape, upper.visible_shape
    flat = 1 in (len(given), len(wanted))
    if given != wanted and not (flat and math.prod(given) == math.prod(wanted)):
        raise ValueError(
            f"`layers[{index}]` gives codes of shape {given}, or {math.prod(given)} when "
            f"flattened, but `layers[{index + 1}]` takes {wanted}. Build it from `hidden_shape`."
        )
    if upper.visible.width > 1:
        raise ValueError(
            f"`layers[{index + 1}]` has {upper.visible} units, but codes are no symbols. Only the "
            "first layer can have them."
        )
    if lower.hidden.levels is None and upper.visible.levels:
        raise ValueError(
            f"`layers[{index}]` gives unbounded codes, which the {upper.visible} units of "
            f"`layers[{index + 1}]` cannot model. Give that layer Gaussian visible units."
        )
