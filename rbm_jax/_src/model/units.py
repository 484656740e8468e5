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
from jax.typing import ArrayLike

from _lossax.checks import check_count, check_number
from _lossax.trees import wide_dtype
from rbm_jax._src.sampling.binomial import binomial, log_choose
from rbm_jax._src.sampling.bits import random_words, uniform

_MIN_RATE = 1e-3  # Keeps the base rate of a constant pixel finite, and its bias trainable.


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
        return _softplus(pre_activation)

    def log_normalizer_change(self, pre_activation: jax.Array, step: jax.Array) -> jax.Array:
        small = jnp.log1p(jax.nn.sigmoid(pre_activation) * jnp.expm1(jnp.clip(step, -1, 1)))
        large = _softplus(pre_activation + step) - _softplus(pre_activation)
        return jnp.where(jnp.abs(step) < 1, small, large)

    def log_base_measure(self, value: jax.Array) -> jax.Array:
        if self.n == 1:  # Zero between the levels too, as is usual for grey inputs.
            return jnp.zeros_like(value)
        return log_choose(self.n, self.n * value)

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


def check_values(name: str, values: Any, unit: Unit) -> None:
    """Refuses values that `unit` cannot model. Traced values cannot be seen, and pass."""
    if isinstance(values, jax.core.Tracer) or not values.size:
        return
    with jax.ensure_compile_time_eval():  # A jitted function may have closed over the values.
        low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"`{name}` holds NaN or infinity. Remove or fill those entries.")
    if unit.levels and (low < 0 or high > 1):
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


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    """Softplus with a sigmoid for its derivative, which a sampler has usually computed already."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
