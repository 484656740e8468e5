"""One step of `kbfgs`: momentum, factors, direction and step size."""

import copy
import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax.model import Role
from _lossax.trees import Mask, PyTree, resolve_mask, wide_dtype
from kbfgs_jax._src import curvature, direction, step_size
from kbfgs_jax._src.curvature import Curvature
from kbfgs_jax._src.layerwise import when
from kbfgs_jax._src.linalg.bfgs import divide
from kbfgs_jax._src.linalg.stacks import norm
from kbfgs_jax._src.state import Counters, KBFGSState, not_parameter_shaped
from kbfgs_jax._src.statistics.moments import InputMoment
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import Slots

_STATE_RATIO, _STATE_SLACK = 5, 900_000  # The state's bound: numbers a parameter, and besides.
_FACTOR_RATIOS = math.inf, 3, 1.5, 0.75, 0.375, 0  # Tried in turn, until the state is within it.


def step(
    gradients: PyTree,
    state: KBFGSState,
    params: PyTree,
    network: Network,
    *,
    learning_rate: optax.ScalarOrSchedule,
    damping: ArrayLike,
    decay: ArrayLike,
    update_period: ArrayLike,
    weight_decay: ArrayLike,
    weight_decay_mask: Mask | None,
) -> tuple[PyTree, KBFGSState]:
    """Returns the updates that `learning_rate` is still to multiply, and the new state."""
    # Every batch counts equally, so that one huge gradient cannot own the momentum for long.
    gradients, gradient_norm = _normalize(gradients)
    decay = jnp.where(gradient_norm > 0, decay, 1)
    momentum = jax.tree.map(lambda m, g: _average(m, g, decay), state.momentum, gradients)
    nesterov = jax.tree.map(lambda m, g: _average(m, g, decay), momentum, gradients)
    m, g = network.to_blocks(nesterov), network.to_blocks(gradients)
    noise, norms = _noise(state.count, network), {name: norm(x) for name, x in g.items()}

    def update_factors(carry: tuple[dict[str, Curvature], Counters]) -> tuple:
        factors, counters, statistics = dict(carry[0]), carry[1], network.statistics()
        for name, old in carry[0].items():
            moments = (
                curvature.captured_moments(old, statistics[name], m[name], gradient_norm, damping)
                if name in statistics
                else curvature.gradient_moments(old, g[name], m[name], noise, damping)
            )
            active = norms[name] > 0
            factors[name], skipped = curvature.update(old, moments, m[name], active, noise)
            counters = counters.add("skipped_updates", skipped)
        return factors, counters

    # A known period of one needs no `lax.cond`, for which a GPU waits on its host.
    always = isinstance(update_period, int) and update_period == 1
    due = always or state.count % update_period == 0
    factors, counters = when(due, update_factors, (network.take(state.curvature), state.counters))

    blocks = {}
    for name, block in network.blocks.items():
        blocks[name], factors[name] = direction.of_layers(
            factors[name], m[name], norms[name], noise, block.lookup
        )
    others, second_moments = _without_factors(state, nesterov, gradients, gradient_norm, network)
    directions = network.from_blocks(blocks, others)

    rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
    size = step_size.update(
        state.step_size, state.count, rate, params, gradients, gradient_norm, nesterov, directions
    )
    counters = counters.add("capped_steps", (size.rate < rate) & (gradient_norm > 0))
    share = divide(size.rate, jnp.asarray(rate))
    decays = _weight_decays(weight_decay, weight_decay_mask, params, network.slots)
    updates = jax.tree.map(functools.partial(_shorten, share), directions, params, decays)
    stored = network.put(state.curvature, factors)
    return updates, KBFGSState(state.count, momentum, stored, second_moments, size, counters)


def init(params: PyTree, slots: Slots, *, memory: int | None) -> KBFGSState:
    """Returns the first state, with the fullest factors that keep it within its bound."""
    zeros = lambda leaf: jnp.zeros_like(leaf, wide_dtype(leaf))
    described = zip(slots.leaves, slots.options, jax.tree.leaves(params), strict=True)
    second_moments = {leaf.name: zeros(x) for leaf, options, x in described if not options}

    def factors(ratio: float) -> dict[str, Curvature]:
        return {
            str(block): curvature.identity(block, count, slots.dtype, memory, ratio)
            for block, count in slots.counts.items()
        }

    # The momentum takes one number a parameter, and the last direction half of one.
    size = lambda tree: sum(leaf.size for leaf in jax.tree.leaves(tree))
    allowed = (_STATE_RATIO - 1.5) * size(params) - size(second_moments) + _STATE_SLACK
    fits = lambda ratio: size(jax.eval_shape(lambda: factors(ratio))) <= allowed
    return KBFGSState(
        jnp.zeros((), jnp.int32),
        jax.tree.map(zeros, params),
        not_parameter_shaped(factors(next(filter(fits, _FACTOR_RATIOS), 0)), params),
        not_parameter_shaped(second_moments, params),
        step_size.init(params, slots.dtype),
        Counters.zeros(),
    )


def start(
    state: KBFGSState, network: Network, moments: dict[str, InputMoment], *, damping: ArrayLike
) -> KBFGSState:
    old = network.take(state.curvature)
    started = {name: curvature.start(old[name], moments[name], damping) for name in old}
    return state._replace(curvature=network.put(state.curvature, started))


def _noise(count: jax.Array, network: Network) -> jax.Array:
    """Returns random numbers of variance one, which depend on the step alone. Layers share them."""
    widest = max((max(block.inputs, block.outputs) for block in network.blocks.values()), default=1)
    key, shape = jax.random.fold_in(jax.random.key(0), count), (curvature.PAIRS, widest)
    # Drawn in float32 whatever the dtype, so that float64 follows the same run.
    return jax.random.uniform(key, shape, jnp.float32, -(3**0.5), 3**0.5).astype(
        network.slots.dtype
    )


# Functions of one leaf are jitted, so that a deep model traces each once for a shape.
@jax.jit
def _leaf_norm(leaf: jax.Array) -> jax.Array:
    """Returns a norm whose squares neither overflow nor vanish, at any scale of the loss."""
    largest = jnp.max(jnp.abs(leaf), initial=0)
    return largest * jnp.sqrt(jnp.square(divide(leaf, largest)).sum())


@jax.jit
def _over(leaf: jax.Array, total: jax.Array) -> jax.Array:
    return jnp.where(total > 0, divide(leaf, total), 0).astype(leaf.dtype)


def _normalize(gradients: PyTree) -> tuple[PyTree, jax.Array]:
    """Returns the gradient over its norm, and that norm; zeros if it is not finite."""
    total = _leaf_norm(jnp.array([jnp.float32(0), *map(_leaf_norm, jax.tree.leaves(gradients))]))
    total = jnp.where(jnp.isfinite(total), total, 0)
    return jax.tree.map(lambda leaf: _over(leaf, total), gradients), total


@jax.jit
def _average(old: jax.Array, new: jax.Array, decay: jax.Array) -> jax.Array:
    return (decay * old + (1 - decay) * new).astype(old.dtype)


def _without_factors(
    state: KBFGSState,
    momentum: PyTree,
    gradients: PyTree,
    gradient_norm: jax.Array,
    network: Network,
) -> tuple[PyTree, dict[str, jax.Array]]:
    """Returns `momentum` with Adam's direction for the leaves in no layer, and their moments."""
    leaves, structure = jax.tree.flatten(momentum)
    second_moments, gradients = copy.copy(state.second_moments), jax.tree.leaves(gradients)
    for i in network.others:
        leaf = network.slots.leaves[i]
        rate = direction.entry_rate(leaf) * (gradient_norm > 0)
        leaves[i], second_moments[leaf.name] = direction.of_entries(
            second_moments[leaf.name], leaves[i], gradients[i], state.count, rate
        )
    return jax.tree.unflatten(structure, leaves), second_moments


def _weight_decays(amount: ArrayLike, mask: Mask | None, params: PyTree, slots: Slots) -> PyTree:
    """Returns each leaf's weight decay; by default, kernels and embeddings have one."""
    flags = [leaf.role in (Role.KERNEL, Role.EMBEDDING) for leaf in slots.leaves]
    if mask is not None:
        flags = jax.tree.leaves(resolve_mask(mask, params))
    return jax.tree.unflatten(jax.tree.structure(params), [amount if x else 0.0 for x in flags])


@jax.jit
def _shorten(
    share: jax.Array, direction: jax.Array, leaf: jax.Array, decay: ArrayLike
) -> jax.Array:
    # Decay is capped with the step, or it would erase a model that takes short ones.
    return jnp.where(direction == 0, 0, share * (direction + decay * leaf.astype(direction.dtype)))
