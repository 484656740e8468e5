"""The kinds of unit: what values one takes, and with what probability."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jax.typing import ArrayLike, DTypeLike

from _lossax.checks import check_count, check_number
from _lossax.trees import wide_dtype
from rbm_jax._src.sampling.binomial import binomial, log_choose
from rbm_jax._src.sampling.bits import random_words, uniform

_MIN_RATE = 1e-3  # Keeps the base rate of a constant pixel finite, and its bias trainable.
ROUNDING = 2.0**-11  # How far an input may miss a level or an end of [0, 1]: float16's error.


def as_float(x: ArrayLike) -> jax.Array:
    """Casts to float32 or wider; in 16 bits, small probabilities are drawn far too often."""
    return jnp.asarray(x, wide_dtype(x))


def along_last(vector: Any, like: jax.Array) -> Any:
    """Gives a per-channel vector the rank of `like`; numbers pass through."""
    return jax.lax.broadcast_to_rank(vector, like.ndim) if jnp.ndim(vector) else vector


class Unit(abc.ABC):
    """An exponential family with one pre-activation x.

    A unit takes the value u with probability `c(u) exp(g (u x - A(x)))`, where g is its `gain`, c
    its base measure and A its log-normalizer. Its mean is A'(x) and its variance A''(x) / g.
    """

    @property
    @abc.abstractmethod
    def gain(self) -> Any:
        """The factor g."""

    @property
    @abc.abstractmethod
    def levels(self) -> int | None:
        """How many values the unit can take, or None if it is continuous."""

    @abc.abstractmethod
    def mean(self, pre_activation: ArrayLike) -> jax.Array:
        """The expected value."""

    @abc.abstractmethod
    def sample(self, key: jax.Array, pre_activation: ArrayLike) -> jax.Array:
        """An exact draw, in float32 or wider. No gradient passes through it."""

    @abc.abstractmethod
    def log_normalizer(self, pre_activation: jax.Array) -> jax.Array:
        """A(x)."""

    @abc.abstractmethod
    def log_normalizer_change(self, pre_activation: jax.Array, step: jax.Array) -> jax.Array:
        """A(x + step) - A(x), without the cancellation of subtracting the two."""

    @abc.abstractmethod
    def log_base_measure(self, value: jax.Array) -> jax.Array:
        """log c(u)."""

    @abc.abstractmethod
    def pre_activation_for(self, mean: jax.Array, margin: float = _MIN_RATE) -> jax.Array:
        """The inverse of `mean`, for a mean kept `margin` away from the ends of its range."""

    @property
    def width(self) -> int:
        """The entries of the last axis that hold one unit's value or pre-activation."""
        return 1

    def value_of(self, level: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The values of a discrete unit at these levels, which count from 0."""
        return level.astype(dtype) / ((self.levels or 0) - 1)

    def level_of(self, value: jax.Array) -> jax.Array:
        """The inverse of `value_of`."""
        return jnp.round(value * ((self.levels or 0) - 1)).astype(jnp.int32)

    def straight_through(self, key: jax.Array, pre_activation: ArrayLike) -> jax.Array:
        """An exact draw that has the gradient of the mean."""
        mean = self.mean(pre_activation)
        return self.sample(key, pre_activation) + (mean - jax.lax.stop_gradient(mean))


@dataclasses.dataclass(frozen=True)
class Multinary(Unit):
    """The average of `n` binary units that share a pre-activation: values 0, 1/n, ..., 1.

    This is the unit of Hwang, Hwang and Jo (2020) with their k = 1, divided by `n`. The default
    has the 256 levels of an 8-bit pixel. Draws cost the same up to that, and then grow with `n`.

    Examples:
        >>> unit = Multinary(4)
        >>> unit.sample(jax.random.key(0), jnp.array([-jnp.inf, jnp.inf])).tolist()
        [0.0, 1.0]
    """

    n: int = 255

    def __post_init__(self) -> None:
        check_count("n", self.n)
        check_number("n", self.n, lambda n: n < 2**16, "at most 65535, as for 16-bit data")
        object.__setattr__(self, "n", int(self.n))

    @property
    def gain(self) -> float:
        return float(self.n)

    @property
    def levels(self) -> int:
        return self.n + 1

    def mean(self, pre_activation: ArrayLike) -> jax.Array:
        return jax.nn.sigmoid(as_float(pre_activation))

    def sample(self, key: jax.Array, pre_activation: ArrayLike) -> jax.Array:
        return _sample_levels(key, self.n, pre_activation)

    def log_normalizer(self, pre_activation: jax.Array) -> jax.Array:
        return jax.nn.softplus(pre_activation)

    def log_normalizer_change(self, pre_activation: jax.Array, step: jax.Array) -> jax.Array:
        small = jnp.log1p(jax.nn.sigmoid(pre_activation) * jnp.expm1(jnp.clip(step, -1, 1)))
        large = jax.nn.softplus(pre_activation + step) - jax.nn.softplus(pre_activation)
        return jnp.where(jnp.abs(step) < 1, small, large)

    def log_base_measure(self, value: jax.Array) -> jax.Array:
        if self.n == 1:  # Zero between the levels too, as is usual for grey inputs.
            return jnp.zeros_like(value)
        inside = jnp.where(
            value < 0, 0, jnp.where(value > 1, 1, value)
        )  # `clip` halves a gradient.
        return log_choose(self.n, self.n * inside)

    def pre_activation_for(self, mean: jax.Array, margin: float = _MIN_RATE) -> jax.Array:
        return logit(jnp.clip(mean, margin, 1 - margin))


@dataclasses.dataclass(frozen=True)
class Bernoulli(Multinary):
    """A binary unit: 1 with probability `sigmoid(x)`, else 0. It equals `Multinary(1)`."""

    n: int = dataclasses.field(default=1, init=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Gaussian(Unit):
    """A normal unit with mean `x` and standard deviation `scale`.

    Attributes:
        scale: The deviation. The default suits standardized data.
        learn_scale: Whether a layer learns one deviation for each visible unit or channel. It
            stays above `scale / 100`, since a constant input would drive it to zero.
    """

    scale: Any = 1.0
    learn_scale: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.scale, jax.Array):  # A layer binds its learned vector here.
            check_number("scale", self.scale, lambda s: 0 < s < math.inf, "a positive number")
            object.__setattr__(self, "scale", float(self.scale))

    @property
    def gain(self) -> Any:
        return self.scale**-2

    @property
    def levels(self) -> None:
        return None

    def mean(self, pre_activation: ArrayLike) -> jax.Array:
        return as_float(pre_activation)

    def sample(self, key: jax.Array, pre_activation: ArrayLike) -> jax.Array:
        x = as_float(pre_activation)
        noise = jax.random.normal(key, x.shape, x.dtype)
        return jax.lax.stop_gradient(x + along_last(self.scale, x) * noise)

    def log_normalizer(self, pre_activation: jax.Array) -> jax.Array:
        return pre_activation**2 / 2

    def log_normalizer_change(self, pre_activation: jax.Array, step: jax.Array) -> jax.Array:
        return step * (pre_activation + step / 2)

    def log_base_measure(self, value: jax.Array) -> jax.Array:
        scale = along_last(self.scale, value)
        return -((value / scale) ** 2) / 2 - jnp.log(scale * math.sqrt(2 * math.pi))

    def pre_activation_for(self, mean: jax.Array, margin: float = _MIN_RATE) -> jax.Array:
        return mean


@dataclasses.dataclass(frozen=True)
class Categorical(Unit):
    """A visible unit that takes one of `n` unordered symbols, with probabilities `softmax(x)`.

    Examples and samples hold the integers 0 to n - 1. Inside a layer, and for the methods here, a
    unit is `n` adjacent entries of the last axis, one-hot. So the weights of site i and symbol s
    are `kernel[i * n + s]`.

    Examples:
        >>> Categorical(3).sample(jax.random.key(0), jnp.array([0.0, 99, 0, 0, 0, 99])).tolist()
        [0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
    """

    n: int

    def __post_init__(self) -> None:
        check_count("n", self.n, 2)
        object.__setattr__(self, "n", int(self.n))

    @property
    def gain(self) -> float:
        return 1.0

    @property
    def levels(self) -> int:
        return self.n

    @property
    def width(self) -> int:
        return self.n

    def mean(self, pre_activation: ArrayLike) -> jax.Array:
        return jax.nn.softmax(self._by_unit(pre_activation)).reshape(np.shape(pre_activation))

    def sample(self, key: jax.Array, pre_activation: ArrayLike) -> jax.Array:
        x = jax.lax.stop_gradient(self._by_unit(pre_activation))
        cumulative = jnp.cumsum(jnp.exp(x - x.max(-1, keepdims=True)), -1)
        u = uniform(random_words(key, x.shape[:-1])[0])[..., None] * cumulative[..., -1:]
        return self.value_of(jnp.sum(cumulative[..., :-1] <= u, -1), x.dtype)

    def log_normalizer(self, pre_activation: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self._by_unit(pre_activation), -1)

    def log_normalizer_change(self, pre_activation: jax.Array, step: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(self._by_unit(pre_activation))
        return jax.nn.logsumexp(log_p + self._by_unit(step), -1)

    def log_base_measure(self, value: jax.Array) -> jax.Array:
        return jnp.zeros_like(value)

    def pre_activation_for(self, mean: jax.Array, margin: float = _MIN_RATE) -> jax.Array:
        return jnp.log(jnp.maximum(mean, margin / (self.n - 1)))

    def value_of(self, level: jax.Array, dtype: DTypeLike) -> jax.Array:
        level = level[..., None]
        one_hot = level == along_last(jnp.arange(self.n, dtype=jnp.int32), level)
        value = jnp.where(jnp.isnan(level), jnp.nan, one_hot).astype(dtype)  # NaN marks a gap.
        return value.reshape(*value.shape[:-2], value.shape[-2] * self.n)

    def level_of(self, value: jax.Array) -> jax.Array:
        return self._by_unit(value).argmax(-1).astype(jnp.int32)

    def _by_unit(self, x: ArrayLike) -> jax.Array:
        x = as_float(x)
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.n, self.n)


def learns_scale(unit: Unit) -> bool:
    """Whether a layer with these visible units has a `visible_log_scale`."""
    return isinstance(unit, Gaussian) and unit.learn_scale


def check_units(visible: Unit, hidden: Unit) -> None:
    """Refuses a pair of units that makes no layer."""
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
    if learns_scale(hidden):
        raise ValueError("`hidden` units cannot learn their scale; drop `learn_scale`.")
    if isinstance(hidden, Categorical):
        raise ValueError("`hidden` units cannot be Categorical. Use Bernoulli or Multinary units.")


def copies(unit: Unit) -> int:
    """How many binary units a multinary one averages; 1 for any other kind."""
    return unit.n if isinstance(unit, Multinary) else 1


def in_unit_interval(low: float, high: float) -> bool:
    """Whether a range lies in [0, 1] but for rounding, as the output of a scaler does."""
    return low >= -ROUNDING and high <= 1 + ROUNDING


def check_values(name: str, values: Any, unit: Unit) -> None:
    """Refuses values that `unit` cannot model. Traced values cannot be seen, and pass."""
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` is complex. Pass its real and imaginary parts as two units.")
    if isinstance(values, jax.core.Tracer) or not values.size:
        return
    with jax.ensure_compile_time_eval():  # A jitted function may have closed over the values.
        low, high = float(values.min()), float(values.max())
        fractional = isinstance(unit, Categorical) and values.dtype.kind not in "biu"
        fractional = fractional and bool((values != values.round()).any())
    if not np.isfinite([low, high]).all():
        raise ValueError(
            f"`{name}` holds NaN or infinity. Remove or fill those entries; `fit` and `inpaint` "
            "can leave them out with `known`."
        )
    if isinstance(unit, Categorical):
        if fractional or low < 0 or high >= unit.n:
            raise ValueError(
                f"`{name}` must hold the integers 0 to {unit.n - 1} for {unit} units, but runs "
                f"from {low:g} to {high:g}{' with fractions' * fractional}. Number the symbols "
                "from 0."
            )
    elif unit.levels and not in_unit_interval(low, high):
        raise ValueError(
            f"`{name}` must lie in [0, 1] for {unit} units, but runs from {low:g} to {high:g}. "
            "Divide 8-bit pixels by 255, or use Gaussian visible units."
        )


@functools.partial(jax.jit, static_argnums=1)
def _sample_levels(key: jax.Array, n: int, pre_activation: ArrayLike) -> jax.Array:
    x = jax.lax.stop_gradient(as_float(pre_activation))
    if n == 1:
        u = uniform(random_words(key, x.shape)[0])
        return (u < jax.nn.sigmoid(x)).astype(x.dtype)
    count = binomial(key, n, x).astype(x.dtype)
    # XLA divides by multiplying with 1 / n, which takes some n to just under 1.
    return jnp.where(count == n, 1, count / n)
