"""What every RBM layer does, given a linear map and its adjoint."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from _lossax.checks import check_count
from rbm_jax._src.model.units import Gaussian, Unit, along_last, as_float, check_values

Shape = tuple[int, ...]

_SCALE_FLOOR = 0.01  # The least learned deviation, as a share of the unit's `scale`.


class Layer(nnx.Module):
    """The base of `RBM` and `ConvRBM`.

    With gains g and base measures c from the units, visible bias a, hidden bias b and kernel W,
    the energy is

        E(v, h) = -gv a·v - gh b·h - √(gv gh) vᵀWh - Σ log c(v) - Σ log c(h)

    Inputs have any leading batch axes, followed by `visible_shape`. Inputs outside the units'
    range are refused, except under `jit`, where their values cannot be seen.

    Attributes:
        kernel, visible_bias, hidden_bias: The parameters.
        visible_log_scale: A fourth parameter, for `Gaussian(learn_scale=True)` units only.
        visible, hidden: The units.
        visible_shape, hidden_shape: The shapes of one example and of its code.
    """

    def __init__(
        self,
        visible_shape: Shape,
        hidden_shape: Shape,
        kernel: jax.Array,
        visible: Unit,
        hidden: Unit,
        dtype: DTypeLike | None,
    ):
        _check_units(visible, hidden)
        self.visible_shape, self.hidden_shape = visible_shape, hidden_shape
        self.visible, self.hidden = visible, hidden
        self.dtype = None if dtype is None else jnp.dtype(dtype)
        self.kernel = nnx.Param(kernel)
        self.visible_bias = nnx.Param(jnp.zeros(visible_shape[-1], kernel.dtype))
        self.hidden_bias = nnx.Param(jnp.zeros(hidden_shape[-1], kernel.dtype))
        if _learns_scale(visible):
            self.visible_log_scale = nnx.Param(jnp.zeros(visible_shape[-1], kernel.dtype))

    @abc.abstractmethod
    def _linear(self, v: jax.Array, kernel: jax.Array) -> jax.Array:
        """v W."""

    @abc.abstractmethod
    def _adjoint(self, h: jax.Array, kernel: jax.Array) -> jax.Array:
        """W h."""

    def __call__(self, v: ArrayLike, *, key: jax.Array | None = None) -> jax.Array:
        """Returns the hidden means or, given a key, draws with a straight-through gradient."""
        return _encode(self, self.as_visible(v), key)

    def decode(self, h: ArrayLike) -> jax.Array:
        """Returns the visible means, given the hidden values."""
        return _decode(self, as_float(h))

    def reconstruct(self, v: ArrayLike) -> jax.Array:
        """Takes means up and then down. The result has the shape of `v`."""
        return _reconstruct(self, self.as_visible(v)).reshape(np.shape(v))

    def free_energy(self, v: ArrayLike) -> jax.Array:
        """Returns F(v) for each example, where log p(v) = -F(v) - log Z."""
        return _free_energy(self, self.as_visible(v))

    def gibbs(self, key: jax.Array, v: ArrayLike, *, sweeps: int = 1) -> jax.Array:
        """Returns the visible state after drawing h given v and v given h, `sweeps` times."""
        check_count("sweeps", sweeps)
        return _gibbs(self, key, self.as_visible(v), sweeps).reshape(np.shape(v))

    def sample(
        self,
        key: jax.Array,
        count: int,
        *,
        sweeps: int = 1000,
        anneal: bool | None = None,
        means: bool = False,
    ) -> jax.Array:
        """Generates examples from independent Gibbs chains that have seen no data.

        Args:
            key: The source of randomness.
            count: How many examples to make.
            sweeps: The length of each chain.
            anneal: If true, the weights fade in over the first half of the sweeps, which finds
                the modes in about their true shares. If false, chains start from uniformly random
                hidden values and settle in a nearby mode. By default only binary layers anneal:
                one mode of a trained multinary layer tends to hold nearly all its probability.
            means: Whether to return the last visible means, which look smoother than draws.
        """
        check_count("count", count)
        check_count("sweeps", sweeps)
        return _sample(self, key, count, sweeps, self.binary if anneal is None else anneal, means)

    def inpaint(
        self, key: jax.Array, v: ArrayLike, known: ArrayLike, *, sweeps: int = 200
    ) -> jax.Array:
        """Fills in `v` where `known` is false, by Gibbs sampling with the rest clamped.

        Args:
            key: The source of randomness. Another key gives another completion.
            v: The examples. Their unknown entries are ignored, and may be NaN.
            known: Booleans that broadcast to the shape of `v`.
            sweeps: The length of each chain.

        Returns:
            The known entries unchanged, and the chains' last visible means elsewhere.
        """
        return inpaint(self, self, key, v, known, sweeps)

    def init_from_data(self, v: ArrayLike) -> None:
        """Fits the visible biases, and learned deviations, to each unit's statistics in `v`.

        `fit` does this for a new layer. Call it before a training loop of your own.
        """
        nnx.update(self, statistics(self, self.as_visible(v)))

    @property
    def binary(self) -> bool:
        """Whether the units on both sides take two values."""
        return self.visible.levels == self.hidden.levels == 2

    @property
    def visible_unit(self) -> Unit:
        """`visible`, with its learned deviations if it has any."""
        if not (isinstance(self.visible, Gaussian) and self.visible.learn_scale):
            return self.visible
        growth = _SCALE_FLOOR + (1 - _SCALE_FLOOR) * jnp.exp(as_float(self.visible_log_scale[...]))
        return dataclasses.replace(self.visible, scale=self.visible.scale * growth)

    def up(self, v: jax.Array, kernel: jax.Array | None = None) -> jax.Array:
        """What `v` adds to the hidden pre-activations, through `kernel` or the layer's own."""
        return as_float(self._linear(*self._operands(v * self._gain_ratio(v), kernel)))

    def down(self, h: jax.Array, kernel: jax.Array | None = None) -> jax.Array:
        """What `h` adds to the visible pre-activations: the counterpart of `up`."""
        field = as_float(self._adjoint(*self._operands(h, kernel)))
        return field / self._gain_ratio(field)

    def hidden_pre_activation(self, v: jax.Array) -> jax.Array:
        """The pre-activations of the hidden units, given the visible values."""
        field = self.up(v)
        return field + along_last(self.hidden_bias[...], field)

    def visible_pre_activation(self, h: jax.Array) -> jax.Array:
        """The pre-activations of the visible units, given the hidden values."""
        if h.shape[-len(self.hidden_shape) :] != self.hidden_shape:
            raise ValueError(f"`h` must end in the axes {self.hidden_shape}; got {h.shape}.")
        field = self.down(h)
        return field + along_last(self.visible_bias[...], field)

    def energy_terms(self, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each visible and each hidden unit's share of F(v)."""
        unit = self.visible_unit
        bias = along_last(unit.gain * as_float(self.visible_bias[...]), v)
        hidden = self.hidden.gain * self.hidden.log_normalizer(self.hidden_pre_activation(v))
        return -bias * v - unit.log_base_measure(v), -hidden

    def total(self, terms: jax.Array) -> jax.Array:
        """Sums over the units of each example, on either side of the layer."""
        return terms.sum(range(-len(self.visible_shape), 0))

    def per_channel_mean(self, values: jax.Array) -> jax.Array:
        """Averages everything that shares a bias."""
        return values.mean(range(values.ndim - 1))

    def as_visible(self, v: Any, name: str = "v") -> jax.Array:
        """Checks examples, and gives them a float type and the axes of `visible_shape`."""
        v = v if isinstance(v, jax.Array) else np.asarray(v)
        shape = self.batched_shape(v.shape, name)
        check_values(name, v, self.visible)
        return jnp.asarray(v.reshape(shape), jnp.result_type(v, self.kernel.dtype, jnp.float32))

    def batched_shape(self, shape: Shape, name: str) -> Shape:
        """Ends `shape` in `visible_shape`, flattening or unflattening a batch's examples."""
        wanted, example = self.visible_shape, shape[1:]
        if shape[-len(wanted) :] == wanted:
            return shape
        # Images whose axes are merely in another order must not be reshaped.
        unambiguous = len(wanted) == 1 or len(example) == 1 or example == wanted[:-1]
        if shape and unambiguous and math.prod(example) == math.prod(wanted):
            return (shape[0], *wanted)
        raise ValueError(
            f"`{name}` must have batch axes followed by the model's visible shape {wanted}, "
            f"with channels last; got shape {shape}."
        )

    def _gain_ratio(self, like: jax.Array) -> Any:
        return along_last((self.visible_unit.gain / self.hidden.gain) ** 0.5, like)

    def _operands(self, x: jax.Array, kernel: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        kernel = self.kernel[...] if kernel is None else kernel
        dtype = jnp.result_type(x, kernel) if self.dtype is None else self.dtype
        return x.astype(dtype), kernel.astype(dtype)


def tempered(y: jax.Array, base: jax.Array, beta: jax.Array) -> jax.Array:
    """Moves visible pre-activations from the `base` biases, at beta 0, to `y`, at 1."""
    return (1 - beta) * along_last(base, y) + beta * y


def sweep(layer: Layer, key: jax.Array, v: jax.Array) -> jax.Array:
    """One Gibbs sweep."""
    up, down = jax.random.split(key)
    h = layer.hidden.sample(up, layer.hidden_pre_activation(v))
    return layer.visible_unit.sample(down, layer.visible_pre_activation(h))


def inpaint(
    model: Any, bottom: Layer, key: jax.Array, v: Any, known: Any, sweeps: int
) -> jax.Array:
    """Clamped sampling in a layer, or in a stack whose first layer is `bottom`."""
    check_count("sweeps", sweeps)
    try:
        known = jnp.broadcast_to(jnp.asarray(known, bool), np.shape(v))
    except ValueError:
        raise ValueError(
            f"`known` must broadcast to the shape of `v`, {np.shape(v)}; got {np.shape(known)}."
        ) from None
    given = bottom.as_visible(jnp.where(known, jnp.asarray(v), 0))
    return _inpaint(model, bottom, key, given, known.reshape(given.shape), sweeps).reshape(
        known.shape
    )


# A module is a pytree, so these compile once for each architecture and keep eager calls fast.


@jax.jit
def _encode(layer: Layer, v: jax.Array, key: jax.Array | None) -> jax.Array:
    x = layer.hidden_pre_activation(v)
    return layer.hidden.mean(x) if key is None else layer.hidden.straight_through(key, x)


@jax.jit
def _decode(layer: Layer, h: jax.Array) -> jax.Array:
    return layer.visible.mean(layer.visible_pre_activation(h))


@jax.jit
def _reconstruct(layer: Layer, v: jax.Array) -> jax.Array:
    return layer.decode(layer(v))


@jax.jit
def _free_energy(layer: Layer, v: jax.Array) -> jax.Array:
    visible, hidden = layer.energy_terms(v)
    return layer.total(visible) + layer.total(hidden)


@functools.partial(jax.jit, static_argnums=3)
def _gibbs(layer: Layer, key: jax.Array, v: jax.Array, sweeps: int) -> jax.Array:
    layer, v = jax.lax.stop_gradient((layer, v))
    if sweeps == 1:  # Outside a loop, XLA shares this product with the loss's own.
        return sweep(layer, key, v)
    keys = jax.random.split(key, sweeps)
    return jax.lax.scan(lambda v, key: (sweep(layer, key, v), None), v, keys)[0]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _sample(
    layer: Layer, key: jax.Array, count: int, sweeps: int, anneal: bool, means: bool
) -> jax.Array:
    layer = jax.lax.stop_gradient(layer)
    unit, base = layer.visible_unit, as_float(layer.visible_bias[...])
    first, path, last = jax.random.split(key, 3)

    def step(t: jax.Array, y: jax.Array) -> jax.Array:
        down, up = jax.random.split(jax.random.fold_in(path, t))
        beta = jnp.minimum(2 * (t + 1) / sweeps if anneal else 1, 1).astype(y.dtype)
        h = layer.hidden.sample(up, beta * layer.hidden_pre_activation(unit.sample(down, y)))
        return tempered(layer.visible_pre_activation(h), base, beta)

    if anneal:
        y = jnp.broadcast_to(base, (count, *layer.visible_shape))
    else:
        h = jax.random.uniform(first, (count, *layer.hidden_shape), base.dtype)
        y = layer.visible_pre_activation(h)
    y = jax.lax.fori_loop(0, sweeps, step, y)
    return unit.mean(y) if means else unit.sample(last, y)


@functools.partial(jax.jit, static_argnums=5)
def _inpaint(
    model: Any, bottom: Layer, key: jax.Array, given: jax.Array, known: jax.Array, sweeps: int
) -> jax.Array:
    unit = bottom.visible_unit
    known |= jnp.zeros_like(given, bool)  # The mask takes on the sharding of the examples.

    def step(t: jax.Array, mean: jax.Array) -> jax.Array:
        down, up = jax.random.split(jax.random.fold_in(key, t))
        v = jnp.where(known, given, unit.sample(down, unit.pre_activation_for(mean, margin=0)))
        return model.decode(model(v, key=up))

    start = jnp.zeros_like(given) + along_last(unit.mean(bottom.visible_bias[...]), given)
    return jnp.where(known, given, jax.lax.fori_loop(0, sweeps, step, start))


@jax.jit
def statistics(layer: Layer, v: jax.Array) -> dict[str, jax.Array]:
    """The parameters that fit each visible unit to `v` on its own."""
    mean = layer.per_channel_mean(v)
    found = {"visible_bias": layer.visible.pre_activation_for(mean)}
    if isinstance(layer.visible, Gaussian) and layer.visible.learn_scale:
        deviation = jnp.sqrt(layer.per_channel_mean((v - along_last(mean, v)) ** 2))
        found["visible_log_scale"] = jnp.log(deviation / layer.visible.scale + _SCALE_FLOOR)
    return jax.tree.map(lambda x: x.astype(layer.kernel.dtype), found)


def _learns_scale(unit: Unit) -> bool:
    return isinstance(unit, Gaussian) and unit.learn_scale


def _check_units(visible: Unit, hidden: Unit) -> None:
    for name, unit in (("visible", visible), ("hidden", hidden)):
        if not isinstance(unit, Unit):
            raise TypeError(
                f"`{name}` must be a unit such as Bernoulli(), Multinary(255) or Gaussian(); "
                f"got {unit!r}."
            )
    if visible.levels is None and hidden.levels is None:
        raise ValueError(
            "`visible` and `hidden` cannot both be Gaussian: such a model stops being a "
            "distribution once its weights grow. Use Multinary units on one side."
        )
    if _learns_scale(hidden):
        raise ValueError("`hidden` units cannot learn their scale; drop `learn_scale`.")
