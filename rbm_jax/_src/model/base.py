"""What every RBM layer does, given a linear map and its adjoint."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from _lossax.checks import as_array, check_count
from _lossax.sharding import fetch
from rbm_jax._src.model.units import (
    Bernoulli,
    Gaussian,
    Unit,
    along_last,
    as_float,
    check_values,
    learns_scale,
)
from rbm_jax._src.sampling import gibbs
from rbm_jax._src.sampling.generation import generate

Shape: TypeAlias = tuple[int, ...]
Params: TypeAlias = dict[str, jax.Array]
Precision: TypeAlias = str | jax.lax.Precision | None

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
        self.visible_shape, self.hidden_shape = visible_shape, hidden_shape
        self.visible, self.hidden = visible, hidden
        self.dtype = None if dtype is None else jnp.dtype(dtype)
        self.kernel = nnx.Param(kernel)
        self.visible_bias = nnx.Param(jnp.zeros(self.state_shape[-1], kernel.dtype))
        self.hidden_bias = nnx.Param(jnp.zeros(hidden_shape[-1], kernel.dtype))
        if learns_scale(visible):
            self.visible_log_scale = nnx.Param(jnp.zeros(self.state_shape[-1], kernel.dtype))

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
        """Returns the visible means, given the hidden values.

        For `Categorical` units they are the symbols' probabilities, along a further last axis.
        """
        return _decode(self, as_float(as_array(h, "`h`")))

    def reconstruct(self, v: ArrayLike) -> jax.Array:
        """Takes means up and then down, to the shape of `v`: for symbols, to the likeliest."""
        return self.shaped_like(v, _reconstruct(self, self.as_visible(v)))

    def free_energy(self, v: ArrayLike, *, precision: Precision = "highest") -> jax.Array:
        """Returns F(v) for each example, where log p(v) = -F(v) - log Z.

        `precision` is that of the products, as for `log_likelihood`.
        """
        with measuring(self, precision) as layer:
            return _free_energy(layer, self.as_visible(v))

    def gibbs(self, key: jax.Array, v: ArrayLike, *, sweeps: int = 1) -> jax.Array:
        """Returns the visible state after drawing h given v and v given h, `sweeps` times."""
        check_count("sweeps", sweeps)
        return self.shaped_like(v, gibbs.run_chains(self, key, self.as_visible(v), sweeps))

    def sample(
        self,
        key: jax.Array,
        count: int,
        *,
        sweeps: int = 1000,
        anneal: bool | None = None,
        means: bool = False,
        return_mixing: bool = False,
        precision: Precision = "highest",
    ) -> Any:
        """Draws examples from the model, and warns if the chains may not have reached it.

        A layer with at most 2**20 states on one side is enumerated, and its draws are exact.
        Otherwise chains are annealed over the first half of the sweeps, on the path of `ais`, and
        resampled by their importance weights. The second half are Gibbs sweeps.

        Args:
            key: The source of randomness.
            count: How many examples to make.
            sweeps: The length of each chain.
            anneal: If true, even a small layer is annealed. If false, chains start from uniformly
                random hidden values, which shows the modes but not their shares.
            means: Whether to return the last visible means, which look smoother than draws.
            return_mixing: Whether to return a `Mixing` too, in place of the warning. Under `jit`
                there is no warning.
            precision: That of the products, as for `log_likelihood`.

        Returns:
            The examples, or the examples and their `Mixing`.
        """
        check_count("count", count)
        check_count("sweeps", sweeps)
        with measuring(self, precision) as layer:
            v, mixing = generate(layer, key, count, sweeps, anneal, means)
        if return_mixing:
            return v, mixing
        if anneal is not False:
            mixing.warn_unless_mixed()
        return v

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
            The known entries unchanged, and the chains' last visible means elsewhere; for
            `Categorical` units, draws.
        """
        return gibbs.inpaint(self, self, key, v, known, sweeps)

    def init_from_data(self, v: ArrayLike) -> None:
        """Fits the visible biases, and learned deviations, to each unit's statistics in `v`.

        Hidden biases of zero are set to cancel the mean of Gaussian inputs.
        `fit` does this for a new layer. Call it before a training loop of your own.
        """
        v = self.as_visible(v)
        check_scale(self, v)
        nnx.update(self, statistics(self, v))

    @property
    def binary(self) -> bool:
        """Whether the units on both sides take two values."""
        return self.visible.levels == self.hidden.levels == 2

    @property
    def state_shape(self) -> Shape:
        """The shape of the visible values: `visible_shape`, but with symbols one-hot."""
        return (*self.visible_shape[:-1], self.visible_shape[-1] * self.visible.width)

    @property
    def visible_unit(self) -> Unit:
        """`visible`, with its learned deviations if it has any."""
        if not (isinstance(self.visible, Gaussian) and self.visible.learn_scale):
            return self.visible
        scale = self.visible.scale * _growth(self.visible_log_scale[...])
        return dataclasses.replace(self.visible, scale=scale)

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

    def hidden_free_energy(self, h: jax.Array) -> jax.Array:
        """The counterpart of F for hidden values: log p(h) = -F(h) - log Z."""
        unit, y = self.visible_unit, self.visible_pre_activation(h)
        bias = along_last(self.hidden.gain * as_float(self.hidden_bias[...]), h)
        visible = along_last(unit.gain, y) * unit.log_normalizer(y)
        return -self.total(bias * h + self.hidden.log_base_measure(h)) - self.total(visible)

    def total(self, terms: jax.Array) -> jax.Array:
        """Sums over the units of each example, on either side of the layer."""
        return terms.sum(range(-len(self.visible_shape), 0))

    def per_channel_mean(self, values: jax.Array) -> jax.Array:
        """Averages everything that shares a bias."""
        return values.mean(range(values.ndim - 1))

    def as_visible(self, v: Any, name: str = "v") -> jax.Array:
        """Checks examples, and gives them a float type and the axes of `state_shape`."""
        v = as_array(v, f"`{name}`")
        shape = self.batched_shape(v.shape, name)
        self.check(v, name)
        v, dtype = v.reshape(shape), jnp.result_type(v, self.kernel.dtype, jnp.float32)
        if shape[-1] == self.state_shape[-1]:
            return jnp.asarray(v, dtype)
        return self.visible.value_of(jnp.asarray(v), dtype)

    def check(self, v: Any, name: str) -> None:
        """Refuses examples that the visible units cannot model."""
        one_hot = self.visible.width > 1 and v.shape[-1] == self.state_shape[-1]
        check_values(name, v, Bernoulli() if one_hot else self.visible)

    def as_examples(self, v: jax.Array) -> jax.Array:
        """Undoes `as_visible`: one-hot values become symbols."""
        return self.visible.level_of(v) if self.visible.width > 1 else v

    def as_means(self, v: jax.Array) -> jax.Array:
        """Gives the symbols' probabilities an axis of their own."""
        shape = (*v.shape[:-1], self.visible_shape[-1], self.visible.width)
        return v.reshape(shape) if self.visible.width > 1 else v

    def shaped_like(self, given: Any, v: jax.Array) -> jax.Array:
        """Returns visible values or means in the form of the examples that the user gave."""
        shape = np.shape(given)
        if v.size != math.prod(shape):
            v = self.as_examples(v.reshape(-1, *self.state_shape))
        return v.reshape(shape)

    def batched_shape(self, shape: Shape, name: str) -> Shape:
        """Ends `shape` in `visible_shape`, flattening or unflattening a batch's examples."""
        wanted, example = self.visible_shape, shape[1:]
        if shape[-len(wanted) :] in (wanted, self.state_shape):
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


def params_of(layer: Layer) -> Params:
    """A layer's parameters as a plain dictionary."""
    return nnx.to_pure_dict(nnx.state(layer))


@contextlib.contextmanager
def measuring(layer: Layer, precision: Precision) -> Iterator[Layer]:
    """Yields the layer with its products at `precision`; at the highest, without a 16-bit `dtype`.

    Gains multiply the error of a rounded product, which can move a likelihood by whole nats.
    """
    name = precision.name.lower() if isinstance(precision, jax.lax.Precision) else precision
    if name == "highest" and layer.dtype is not None and layer.dtype.itemsize < 4:
        layer = jax.tree.map(lambda leaf: leaf, layer)
        layer.dtype = None
    with jax.default_matmul_precision(name):
        yield layer


# A module is a pytree, so these compile once for each architecture and keep eager calls fast.


@jax.jit
def _encode(layer: Layer, v: jax.Array, key: jax.Array | None) -> jax.Array:
    x = layer.hidden_pre_activation(v)
    return layer.hidden.mean(x) if key is None else layer.hidden.straight_through(key, x)


@jax.jit
def _decode(layer: Layer, h: jax.Array) -> jax.Array:
    return layer.as_means(layer.visible.mean(layer.visible_pre_activation(h)))


@jax.jit
def _reconstruct(layer: Layer, v: jax.Array) -> jax.Array:
    return layer.decode(layer(v))


@jax.jit
def _free_energy(layer: Layer, v: jax.Array) -> jax.Array:
    visible, hidden = layer.energy_terms(v)
    return layer.total(visible) + layer.total(hidden)


@jax.jit
def statistics(layer: Layer, v: jax.Array) -> Params:
    """The parameters that fit each visible unit to `v` on its own. Entries of NaN are left out."""
    average = lambda x: jnp.nanmean(x, range(x.ndim - 1))
    unit, mean = layer.visible, average(v)
    found = {"visible_bias": unit.pre_activation_for(mean)}
    if isinstance(unit, Gaussian):
        gain = unit.gain
        if unit.learn_scale:
            deviation = jnp.sqrt(average((v - along_last(mean, v)) ** 2))
            found["visible_log_scale"] = jnp.log(deviation / unit.scale + _SCALE_FLOOR)
            gain = (unit.scale * _growth(found["visible_log_scale"])) ** -2
        # Data far from the origin would saturate the hidden units before the first step.
        center = jnp.nan_to_num(mean * (gain / layer.visible_unit.gain) ** 0.5)
        shift = layer.per_channel_mean(layer.up(jnp.broadcast_to(center, layer.state_shape)))
        own = layer.hidden_bias[...]
        found["hidden_bias"] = jnp.where(own.any(), own, -shift)
    return jax.tree.map(lambda x: jnp.nan_to_num(x).astype(layer.kernel.dtype), found)


def check_scale(layer: Layer, v: Any) -> None:
    """Refuses data in units so small that no learned deviation could reach theirs."""
    unit = layer.visible
    if isinstance(v, jax.core.Tracer) or not (isinstance(unit, Gaussian) and unit.learn_scale):
        return
    deviations = np.ma.masked_invalid(np.asarray(fetch(v), float).reshape(-1, *layer.state_shape))
    largest = float(deviations.std(tuple(range(deviations.ndim - 1))).filled(0).max())
    if 0 < largest < _SCALE_FLOOR * unit.scale:
        raise ValueError(
            f"The data's largest deviation is {largest:.3g}, but {unit} units cannot learn one "
            f"under {_SCALE_FLOOR * unit.scale:.3g}. Standardize the data, or pass "
            f"`Gaussian({largest:.1g}, learn_scale=True)`."
        )


def _growth(log_scale: jax.Array) -> jax.Array:
    return _SCALE_FLOOR + (1 - _SCALE_FLOOR) * jnp.exp(as_float(log_scale))
