"""Sources of negative samples: short chains, persistent ones, tempered ones and exact draws."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from _lossax.checks import check_count
from rbm_jax._src.model.base import Layer, measuring
from rbm_jax._src.model.stack import Model, Stack, inputs_of, layers_of
from rbm_jax._src.model.units import along_last
from rbm_jax._src.sampling import enumeration, gibbs
from rbm_jax._src.sampling.annealing import tempered
from rbm_jax._src.sampling.generation import annealed_chains
from rbm_jax._src.training.devices import split_rows
from rbm_jax._src.training.loss import as_batch

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Sampler(abc.ABC):
    """Makes the `negatives` of `contrastive_loss`, for `fit` or a loop of your own.

    Attributes:
        sweeps: Gibbs sweeps for each update.

    Examples:
        >>> from flax import nnx
        >>> from rbm_jax import RBM, contrastive_loss
        >>> rngs, batch = nnx.Rngs(0), jnp.eye(6)
        >>> rbm, sampler = RBM(6, 4, rngs=rngs), PersistentChains(chains=32)
        >>> state = sampler.init(rbm, batch, rngs())
        >>> negatives, state = sampler.step(rbm, batch, rngs(), state)
        >>> negatives.shape, contrastive_loss(rbm, batch, negatives=negatives).shape
        ((32, 6), ())
    """

    sweeps: int = 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None:
                check_count(field.name, value, field.metadata.get("minimum", 1))

    def init(self, model: Model, v: ArrayLike, key: jax.Array) -> tuple[Any, ...]:
        """Returns the first state, a pytree of arrays with one entry for each layer."""
        return init_chains(*self._per_layer(model, v), key)

    def step(
        self, model: Model, v: ArrayLike, key: jax.Array, state: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        """Returns the negative samples for the batch `v`, and the next state."""
        negatives, state = step_chains(*self._per_layer(model, v), key, state)
        negatives = tuple(map(Layer.as_examples, layers_of(model), negatives))
        return negatives if isinstance(model, Stack) else negatives[0], state

    @abc.abstractmethod
    def init_layer(self, layer: Layer, v: jax.Array, key: jax.Array) -> Any:
        """One layer's first state."""

    @abc.abstractmethod
    def step_layer(
        self, layer: Layer, v: jax.Array, key: jax.Array, state: Any
    ) -> tuple[jax.Array, Any]:
        """One layer's negative samples and next state."""

    def _per_layer(self, model: Model, v: ArrayLike) -> tuple[Any, Any, Any]:
        layers = layers_of(model)
        return (self,) * len(layers), layers, inputs_of(layers, as_batch(layers[0], v, "v"))


@dataclasses.dataclass(frozen=True)
class ContrastiveDivergence(Sampler):
    """CD-k: chains start afresh at each batch. Good for features and reconstructions."""

    def init_layer(self, layer: Layer, v: jax.Array, key: jax.Array) -> None:
        return None

    def step_layer(
        self, layer: Layer, v: jax.Array, key: jax.Array, state: None
    ) -> tuple[jax.Array, None]:
        return gibbs.run_chains(layer, key, v, self.sweeps), None


@dataclasses.dataclass(frozen=True)
class PersistentChains(Sampler):
    """PCD-k: chains carry on from one update to the next. Good for likelihood and samples.

    Attributes:
        chains: How many there are; by default, as many as the first batch has examples.
    """

    chains: int | None = None

    def init_layer(self, layer: Layer, v: jax.Array, key: jax.Array) -> jax.Array:
        # Keeping the hidden side saves a product: the loss needs the last one up anyway.
        return layer.hidden.sample(key, layer.hidden_pre_activation(_cycle(v, self.chains)))

    def step_layer(
        self, layer: Layer, v: jax.Array, key: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def sweep(key: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
            down, up = jax.random.split(key)
            v = layer.visible_unit.sample(down, layer.visible_pre_activation(h))
            return v, layer.hidden.sample(up, layer.hidden_pre_activation(v))

        return _repeat(sweep, key, state, self.sweeps)


@dataclasses.dataclass(frozen=True)
class ExactDraws(Sampler):
    """Draws from the model itself, by enumerating a small side: the gradient has no bias.

    A step costs one free energy for each state, and at most 2**20 are allowed. The draws are
    stratified over the states, which lowers their noise. `sweeps` has no effect.
    """

    def init_layer(self, layer: Layer, v: jax.Array, key: jax.Array) -> None:
        if (bits := enumeration.state_bits(layer)) > enumeration.MAX_DRAWN_BITS:
            raise ValueError(
                f"`ExactDraws` enumerates at most 2**{enumeration.MAX_DRAWN_BITS} states, and the "
                f"layer's smaller side has 2**{bits:.4g}. Use `PersistentChains`."
            )

    def step_layer(
        self, layer: Layer, v: jax.Array, key: jax.Array, state: None
    ) -> tuple[jax.Array, None]:
        offset, up, down = jax.random.split(key, 3)
        quantiles = (jnp.arange(len(v)) + 1 - jax.random.uniform(offset)) / len(v)
        with measuring(layer, "highest") as exact:
            h = split_rows(enumeration.exact_hidden(exact, up, quantiles))
        return layer.visible_unit.sample(down, layer.visible_pre_activation(h)), None


@dataclasses.dataclass(frozen=True)
class AnnealedChains(Sampler):
    """Chains that are annealed afresh for each update, as `Layer.sample` anneals them.

    Training then fits the output of `sample(key, count, sweeps=2 * sweeps)` to the data. That gives
    varied pictures from a layer too sharp for any chain to mix, but not a good likelihood.

    Attributes:
        chains: How many there are.
    """

    sweeps: int = 20
    chains: int = 32

    def init_layer(self, layer: Layer, v: jax.Array, key: jax.Array) -> None:
        return None

    def step_layer(
        self, layer: Layer, v: jax.Array, key: jax.Array, state: None
    ) -> tuple[jax.Array, None]:
        return annealed_chains(layer, key, self.chains, self.sweeps)[0], None


class TemperingState(NamedTuple):
    """One layer's state under `ParallelTempering`."""

    hidden: jax.Array  # (chains, temperatures, *hidden_shape); the model itself comes last.
    base: jax.Array  # The visible biases of the hottest model.
    sweeps: jax.Array  # Sweeps so far, int32. Its parity picks the pairs that may swap.
    swap_rate: jax.Array  # (temperatures - 1,): a running mean of each pair's acceptance.


@dataclasses.dataclass(frozen=True)
class ParallelTempering(Sampler):
    """Persistent chains at temperatures from the data's base rate to the model, swapping states.

    It crosses between modes that plain chains cannot leave, at `temperatures` times the cost.
    If a swap rate is near zero, add temperatures.

    Attributes:
        chains: How many chains each temperature has; by default, the first batch's size.
        temperatures: How many there are, evenly spaced in inverse temperature.
    """

    chains: int | None = None
    temperatures: int = dataclasses.field(default=10, metadata={"minimum": 2})

    def init_layer(self, layer: Layer, v: jax.Array, key: jax.Array) -> TemperingState:
        x = layer.hidden_pre_activation(_cycle(v, self.chains))[:, None]
        return TemperingState(
            hidden=layer.hidden.sample(key, self._betas(x) * x),
            base=layer.visible.pre_activation_for(layer.per_channel_mean(v)),
            sweeps=jnp.zeros((), jnp.int32),
            swap_rate=jnp.zeros(self.temperatures - 1, x.dtype),
        )

    def step_layer(
        self, layer: Layer, v: jax.Array, key: jax.Array, state: TemperingState
    ) -> tuple[jax.Array, TemperingState]:
        return _repeat(functools.partial(self._sweep, layer), key, state, self.sweeps)

    def _betas(self, like: jax.Array) -> jax.Array:
        betas = jnp.linspace(0, 1, self.temperatures, dtype=like.dtype)
        return betas.reshape(1, -1, *(1,) * (like.ndim - 2))

    def _sweep(
        self, layer: Layer, key: jax.Array, state: TemperingState
    ) -> tuple[jax.Array, TemperingState]:
        down, swap, up = jax.random.split(key, 3)
        betas = self._betas(state.hidden)
        y = tempered(layer.visible_pre_activation(state.hidden), state.base, betas)
        v = layer.visible_unit.sample(down, y)
        x = layer.hidden_pre_activation(v)

        def change(part: slice) -> jax.Array:
            lower, upper = betas[:, :-1], betas[:, 1:]
            return _log_ratio(layer, v[:, part], x[:, part], state.base, lower, upper)

        chance = jnp.exp(jnp.minimum(change(slice(None, -1)) - change(slice(1, None)), 0))
        due = jnp.arange(self.temperatures - 1)[None] % 2 == state.sweeps % 2
        swapped = due & (jax.random.uniform(swap, chance.shape) < chance)
        v, x = _exchange(v, swapped), _exchange(x, swapped)
        weight = jnp.maximum(1 / (state.sweeps + 1), 0.01).astype(chance.dtype)
        return v[:, -1], state._replace(
            hidden=layer.hidden.sample(up, betas * x),
            sweeps=state.sweeps + 1,
            swap_rate=state.swap_rate + weight * (chance.mean(0) - state.swap_rate),
        )


@functools.partial(jax.jit, static_argnums=0)
def init_chains(
    samplers: tuple[Sampler, ...], layers: Sequence[Layer], inputs: list[jax.Array], key: jax.Array
) -> tuple[Any, ...]:
    """The first state of each layer's sampler."""
    each = zip(samplers, layers, inputs, jax.random.split(key, len(layers)), strict=True)
    return tuple(sampler.init_layer(layer, v, k) for sampler, layer, v, k in each)


@functools.partial(jax.jit, static_argnums=0)
def step_chains(
    samplers: tuple[Sampler, ...],
    layers: Sequence[Layer],
    inputs: list[jax.Array],
    key: jax.Array,
    state: tuple[Any, ...],
) -> tuple[tuple[jax.Array, ...], tuple[Any, ...]]:
    """Each layer's negative samples, and the next state of its sampler."""
    layers, inputs = jax.lax.stop_gradient((layers, inputs))
    each = zip(samplers, layers, inputs, jax.random.split(key, len(layers)), state, strict=True)
    steps = [sampler.step_layer(layer, v, k, chains) for sampler, layer, v, k, chains in each]
    negatives, state = zip(*steps, strict=True)
    return negatives, state


def _log_ratio(
    layer: Layer, v: jax.Array, x: jax.Array, base: jax.Array, old: jax.Array, new: jax.Array
) -> jax.Array:
    """F(v) at inverse temperature `old` minus at `new`; `x` is v's hidden pre-activation.

    The base measure cancels, and each unit's change is taken before the sum, for precision.
    """
    slope = along_last(layer.visible_unit.gain * (layer.visible_bias[...] - base), v)
    hidden = layer.hidden.log_normalizer_change(old * x, (new - old) * x)
    return layer.total((new - old) * slope * v) + layer.hidden.gain * layer.total(hidden)


def _exchange(x: jax.Array, swapped: jax.Array) -> jax.Array:
    """Swaps temperatures i and i + 1 of each chain where `swapped[chain, i]` holds."""
    swapped = jnp.expand_dims(swapped, range(2, x.ndim))
    never = jnp.zeros_like(swapped[:, :1])
    from_above, from_below = jnp.hstack([swapped, never]), jnp.hstack([never, swapped])
    return jnp.where(from_above, jnp.roll(x, -1, 1), jnp.where(from_below, jnp.roll(x, 1, 1), x))


def _cycle(v: jax.Array, count: int | None) -> jax.Array:
    return v if count in (None, len(v)) else split_rows(jnp.resize(v, (count, *v.shape[1:])))


def _repeat(
    sweep: Callable[[jax.Array, T], tuple[jax.Array, T]], key: jax.Array, state: T, sweeps: int
) -> tuple[jax.Array, T]:
    """Runs the last sweep outside the loop, where XLA can share its product with the loss."""
    keys = jax.random.split(key, sweeps)
    if sweeps > 1:
        state, _ = jax.lax.scan(lambda s, key: (sweep(key, s)[1], None), state, keys[1:])
    return sweep(keys[0], state)
