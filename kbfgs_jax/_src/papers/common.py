"""What the 2020 and the 2021 method have in common."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.trees import PyTree, wide_dtype
from kbfgs_jax._src import layerwise
from kbfgs_jax._src.linalg import bfgs
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Limited, all_finite, choose, precondition
from kbfgs_jax._src.state import Counters, PublishedState, not_parameter_shaped
from kbfgs_jax._src.statistics.moments import InputMoment, StackStatistics
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import BlockShape, Slots

FirstCurvature: TypeAlias = Callable[[BlockShape, InputMoment], Any]

DECAY = 0.9  # Of every moving average.
_WIDEST = 4096  # A dense factor of this size takes 64 MiB; the 2020 paper's widest is 2001.
_WIDE_MEMORY = 100  # The papers' number of pairs.


def check_options(learning_rate: optax.ScalarOrSchedule, damping: ArrayLike) -> None:
    checks.check_rate("learning_rate", learning_rate)
    checks.check_number("damping", damping, lambda x: 0 < x < jnp.inf, "positive")


def init(params: PyTree, slots: Slots, first: FirstCurvature, previous: bool) -> PublishedState:
    """Returns a state of zeros, whose layers start at the first step or in `warm_start`."""

    def blank(block: BlockShape, count: int) -> Any:
        dense = block.inputs <= _WIDEST and not block.lookup
        shapes = (count, *[block.inputs] * (1 + dense)), (count, 1)
        zeros = lambda: InputMoment(*(jnp.zeros(shape, slots.dtype) for shape in shapes))
        found = jax.eval_shape(lambda: first(block, zeros()))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), found)

    curvature = {str(block): blank(block, count) for block, count in slots.counts.items()}
    started = {str(block): jnp.zeros(count, bool) for block, count in slots.counts.items()}
    return PublishedState(
        jnp.zeros((), jnp.int32),
        jax.tree.map(lambda p: jnp.zeros_like(p, wide_dtype(p)), params),
        not_parameter_shaped(curvature, params),
        not_parameter_shaped(started, params),
        optax.tree.zeros_like(params) if previous else None,
        Counters.zeros(),
    )


def start(
    state: PublishedState, network: Network, moments: dict[str, InputMoment], first: FirstCurvature
) -> PublishedState:
    """Starts each layer that has not started, unless its first factors are not finite."""
    started, curvature = network.take(state.started), network.take(state.curvature)
    for name, block in network.blocks.items():
        fresh = first(block, moments[name])
        usable = ~started[name] & all_finite(fresh)
        curvature[name] = choose(usable, fresh, curvature[name])
        started[name] = started[name] | usable
    return state._replace(
        started=network.put(state.started, started),
        curvature=network.put(state.curvature, curvature),
    )


def start_if_due(state: PublishedState, network: Network, first: FirstCurvature) -> PublishedState:
    """Starts from the present batch any layer that has not started."""
    if not network.blocks:
        return state
    due = ~jnp.concatenate(list(network.take(state.started).values())).all()
    from_batch = lambda x: start(x, network, network.input_moments(x.curvature), first)
    started = layerwise.when(due, from_batch, state._replace(momentum=None, previous=None))
    return state._replace(started=started.started, curvature=started.curvature)


def average(old: PyTree, new: PyTree) -> PyTree:
    return optax.incremental_update(new, old, 1 - DECAY)


def split(damping: ArrayLike, positions: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns λ_a and λ_g. Both are √λ for a dense layer, which has one position."""
    positions = jnp.asarray(positions)
    damping = jnp.asarray(damping, positions.dtype)
    return jnp.sqrt(damping * positions), jnp.sqrt(damping / positions)


def first_inputs(measured: InputMoment, damping: ArrayLike) -> Dense | Diagonal:
    """Returns H_a = (A + λ_a I)⁻¹, the only inverse that either method takes."""
    kind = Dense if measured.moment.ndim == 3 else Diagonal
    return kind.inverse(measured.moment, split(damping, measured.positions)[0])


def first_outputs(block: BlockShape, scale: jax.Array, memory: int | None) -> Dense | Limited:
    """Returns H_g as the identity times `scale`."""
    if memory is None and block.outputs <= _WIDEST:
        return Dense.identity(scale, block.outputs)
    return Limited.identity(scale, block.outputs, memory or _WIDE_MEMORY)


def zero_pair(block: BlockShape, measured: InputMoment) -> bfgs.Pair:
    zeros = jnp.zeros((len(measured.positions), block.outputs), measured.positions.dtype)
    return zeros, zeros


def average_pair(old: bfgs.Pair, before: StackStatistics, after: StackStatistics) -> bfgs.Pair:
    """Averages in the changes of z̄ and ḡ over one step, unless they are not finite."""
    s = after.output_mean() - before.output_mean()
    y = after.output_gradient() - before.output_gradient()
    return choose(all_finite(s, y), average(old, (s, y)), old)


def direction(momentum: PyTree, curvature: dict, network: Network, damping: ArrayLike) -> PyTree:
    """Returns H_a M H_g for layers. Other leaves get M / λ, as if they had no curvature."""
    blocks = {
        name: precondition(curvature[name].inputs, block, curvature[name].outputs)
        for name, block in network.to_blocks(momentum).items()
    }
    return network.from_blocks(blocks, jax.tree.map(lambda m: m / damping, momentum))


def descend(
    steps: PyTree, momentum: PyTree, learning_rate: optax.ScalarOrSchedule, count: jax.Array
) -> PyTree:
    """Returns −α `steps`. H mixes a kernel with its bias, so a frozen leaf is kept at zero here."""
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    return jax.tree.map(lambda step, m: _unless_frozen(step, m, -rate), steps, momentum)


@jax.jit
def _unless_frozen(step: jax.Array, momentum: jax.Array, scale: ArrayLike) -> jax.Array:
    return jnp.where(jnp.any(momentum != 0), scale * step, 0)
