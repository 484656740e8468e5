"""The recommended K-BFGS: block updates from the first pass, and a safeguarded step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.model import Role
from _lossax.replicas import AxisName
from _lossax.trees import Mask, PyTree, wide_dtype
from kbfgs_jax._src import curvature as _curvature
from kbfgs_jax._src import step_size
from kbfgs_jax._src.curvature import Curvature
from kbfgs_jax._src.linalg.bfgs import divide
from kbfgs_jax._src.linalg.factors import precondition
from kbfgs_jax._src.statistics.network import Network, Scope
from kbfgs_jax._src.statistics.slots import Layouts
from kbfgs_jax._src.step_size import Budget
from kbfgs_jax._src.transform import KBFGSState, Recipe, tally, transformation, when

LEARNING_RATE = 0.2
DAMPING = 0.2
_MOMENTUM = 0.9
_UPDATE_PERIOD = 2
_FALLBACK_SIZE = 0.15  # The root mean square of the direction of a leaf without factors.


class History(NamedTuple):
    """What the method carries between steps, besides the factors."""

    momentum: optax.Updates  # Of gradients scaled to a norm of one; float32 or wider.
    budget: Budget


def _noise(count: jax.Array, network: Network) -> jax.Array:
    """Numbers uniform in ±1 that all layers share. They depend on the step alone."""
    widest = max((max(block[:2]) for block in network.blocks.values()), default=1)
    rows = max(_curvature.PAIRS, step_size.PEAKS)
    # Multiplying and shifting mixes well enough for probes, and compiles to one small kernel.
    bits = lax.iota(jnp.uint32, widest * rows) + count.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x85EBCA6B):
        bits = (bits ^ bits >> 15) * np.uint32(multiplier)
    return (bits.astype(network.dtype) / 2.0**31 - 1).reshape(rows, widest)


# The functions of one leaf are jitted so that a deep model traces each once for a shape.
@jax.jit
def _squares(leaf: jax.Array) -> jax.Array:
    return jnp.square(leaf).sum()


@jax.jit
def _average(old: jax.Array, gradient: jax.Array, decay: jax.Array, gain: jax.Array) -> jax.Array:
    return (decay * old + jnp.where(gain > 0, gain * gradient, 0)).astype(old.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _fallback(momentum: jax.Array, is_kernel: bool) -> tuple[jax.Array, jax.Array]:
    """Returns the direction of a leaf without factors, and its product with the momentum."""
    squares, length = _squares(momentum), _FALLBACK_SIZE * momentum.size**0.5
    # Unlevelled, most of a kernel's norm may lie along one singular vector.
    scale = divide(min(length, 1.0) if is_kernel else length, jnp.sqrt(squares))
    return scale * momentum, scale * squares


def _direction(
    ahead: PyTree,
    blocks: dict[str, jax.Array],
    curvature: dict[str, Curvature],
    noise: jax.Array,
    network: Network,
) -> tuple[PyTree, jax.Array, dict[str, Curvature]]:
    """Returns the direction, its product with the momentum, and the curvature with new peaks."""
    directions, tracked, slopes = {}, {}, []
    for name, block in blocks.items():
        inputs, outputs, peaks = curvature[name]
        direction = precondition(inputs, block, outputs, precision=None)
        direction, peaks = step_size.level(direction, peaks, noise)
        # The norm at which each unit's weights, or each embedding, move by about one.
        shape = network.blocks[name]
        directions[name] = direction * (shape.inputs if shape.lookup else shape.outputs) ** 0.5
        tracked[name] = Curvature(inputs, outputs, peaks)
        slopes.append(jnp.sum(directions[name] * block))

    def unless_factored(role: Role, leaf: jax.Array, factored: bool) -> jax.Array:
        if not factored:
            leaf, slope = _fallback(leaf, role == Role.KERNEL)
            slopes.append(slope)
        return leaf

    roles = jax.tree.unflatten(jax.tree.structure(ahead), network.roles)
    others = jax.tree.map(unless_factored, roles, ahead, network.factored)
    return network.from_blocks(directions, others), jnp.sum(jnp.array(slopes)), tracked


def _step(
    gradients: PyTree,
    state: KBFGSState,
    network: Network,
    rate: ArrayLike,
    damping: ArrayLike,
    decay: ArrayLike,
    update_period: ArrayLike,
) -> tuple[PyTree, jax.Array, KBFGSState]:
    """Returns the direction, the share of it that is safe at `rate`, and the new state."""
    size = jnp.sqrt(jnp.sum(jnp.array([_squares(leaf) for leaf in jax.tree.leaves(gradients)])))
    size = jnp.where(jnp.isfinite(size), size, 0)
    # Every batch counts equally, so that one huge gradient cannot own the momentum for long.
    gain, kept = jnp.where(size > 0, divide(1 - decay, size), 0), jnp.where(size > 0, decay, 1)
    average = lambda old: jax.tree.map(lambda m, g: _average(m, g, kept, gain), old, gradients)
    momentum = average(state.history.momentum)
    ahead = average(momentum)  # Nesterov's momentum.
    blocks, noise = network.to_blocks(ahead), _noise(state.count, network)

    def refresh(carry: tuple) -> tuple:
        curvature, skipped, budget, _ = carry
        loss, probes = network.measure()
        new = {
            name: _curvature.refresh(curvature[name], block, size, probes[name], noise, damping)
            for name, block in blocks.items()
        }
        skipped = tally(skipped, *(left_out for _, left_out in new.values()))
        curvature = {name: new[name][0] for name in new}
        return curvature, skipped, budget.record(loss, update_period), loss

    # A known period of one needs no `lax.cond`, for which a GPU waits on its host.
    always = isinstance(update_period, int) and update_period == 1
    due = always or state.count % update_period == 0
    unmeasured = jnp.full_like(state.history.budget.loss, jnp.inf)
    carry = state.curvature, state.skipped_updates, state.history.budget, unmeasured
    curvature, skipped, budget, loss = when(due, refresh, carry)

    direction, slope, curvature = _direction(ahead, blocks, curvature, noise, network)
    slope, first = size * jnp.abs(slope), state.count == 0
    limit, budget = budget.limit(slope, first)
    limit, budget = budget.brake(limit, slope, jnp.where(first, jnp.inf, loss), rate)
    capped = (rate > limit) & (size > 0)
    state = state._replace(
        skipped_updates=skipped,
        capped_steps=tally(state.capped_steps, capped),
        curvature=curvature,
        history=History(momentum, budget),
    )
    return direction, jnp.where(capped, divide(limit, jnp.asarray(rate)), size > 0), state


@jax.jit
def _combine(direction: jax.Array, leaf: jax.Array, weights: jax.Array) -> jax.Array:
    return weights[0] * direction + weights[1] * leaf


def _build(
    learning_rate: optax.ScalarOrSchedule,
    descend: bool,
    weight_decay: ArrayLike,
    damping: ArrayLike,
    momentum: ArrayLike,
    memory: int | None,
    update_period: int,
    scope: Scope,
) -> optax.GradientTransformationExtraArgs:
    """Returns `kbfgs` or, without `descend`, the transformation that leaves out its rate."""
    checks.check_rate("learning_rate", learning_rate)
    checks.check_number("weight_decay", weight_decay, lambda x: 0 <= x < jnp.inf, "at least 0")
    checks.check_number("damping", damping, lambda x: x > 0, "positive")
    checks.check_number("momentum", momentum, lambda x: 0 <= x < 1, "in [0, 1)")
    checks.check_number(
        "update_period", update_period, lambda x: x >= 1 and x % 1 == 0, "a positive integer"
    )
    if memory is not None:
        checks.check_count("memory", memory)

    def init(params: PyTree) -> History:
        zeros = jax.tree.map(lambda p: jnp.zeros_like(p, wide_dtype(p)), params)
        return History(zeros, Budget.empty(jnp.result_type(jnp.float32, *jax.tree.leaves(zeros))))

    def update(
        gradients: PyTree, state: KBFGSState, params: PyTree, network: Network
    ) -> tuple[PyTree, KBFGSState]:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        direction, share, state = _step(
            gradients, state, network, rate, damping, momentum, update_period
        )
        weights = jnp.array([share, weight_decay]) * (-rate if descend else 1)
        return jax.tree.map(lambda d, p: _combine(d, p, weights), direction, params), state

    warm = functools.partial(_curvature.warm, damping=damping, memory=memory)
    blank = functools.partial(_curvature.identity, memory=memory)
    return transformation(
        Recipe("kbfgs", _curvature.dense_inputs, warm, init, update, blank), scope
    )


def scale_by_kbfgs(
    *,
    damping: ArrayLike = DAMPING,
    momentum: ArrayLike = _MOMENTUM,
    memory: int | None = None,
    update_period: int = _UPDATE_PERIOD,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `kbfgs` alone, with its momentum; chain a learning rate after it.

    It cannot see that rate, so it caps the step as if the rate were `kbfgs`'s default. At that
    rate the chain equals `kbfgs`. At any other, the cap grows or shrinks with the rate, so prefer
    `kbfgs` for rates far above the default. The arguments are those of `kbfgs`.
    """
    options = damping, momentum, memory, update_period, Scope(mask, layouts, axis_name)
    return _build(LEARNING_RATE, False, 0.0, *options)


def kbfgs(
    learning_rate: optax.ScalarOrSchedule = LEARNING_RATE,
    *,
    damping: ArrayLike = DAMPING,
    momentum: ArrayLike = _MOMENTUM,
    memory: int | None = None,
    update_period: int = _UPDATE_PERIOD,
    weight_decay: ArrayLike = 0.0,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Kronecker-factored BFGS with a safeguarded step, which works untuned.

    Each layer's kernel and bias form one matrix, and its Nesterov momentum M gives the direction

        D = H_a M H_g.

    Three safeguards then set the step. The leading singular values of D are cut to one level. D is
    scaled so that each unit's weights move by about `learning_rate`; a leaf without factors follows
    its momentum, also at a set length. Last, the whole step is shortened if, to first order, it
    would lower the loss by more than 4% plus what recent steps did, or by more than twice the
    batch's loss. Nothing depends on the scale of the loss. A batch whose gradient is not finite is
    skipped. The cap works best when the least possible loss is near zero, so add no large constant
    to it.

    Unlike the paper's, both factors are updated from Hessian actions, 24 pairs at a time, along
    the momentum. The actions are those of the second moments of the layer's inputs and of the
    gradients by its outputs, so a step needs no second pass. A layer with n inputs and k outputs
    keeps n² + k² numbers besides the momentum. A wide side gets a limited-memory factor: over 2112
    inputs, over 512 outputs, or over 192 and four times the other side. An embedding's input gets
    a diagonal one.

    Args:
        learning_rate: A number or a schedule. It is a length, as in Muon, not a multiple of the
            gradient.
        damping: What is added to the input moment, as a share of its mean eigenvalue. Each layer
            raises or lowers it with how much its examples' gradients agree. Infinity keeps the
            factors at the identity.
        momentum: The decay of the average gradient.
        memory: For K-BFGS(L), the number of pairs that stand for every H_g. Under
            `optax.inject_hyperparams`, name it in `static_args`.
        update_period: The factors are updated once in this many steps.
        weight_decay: Decoupled decay of every floating leaf, times the learning rate.
        mask: Which leaves may have factors: a tree of booleans or a function that returns one.
        layouts: A tree of `Layout` or `None`, for kernels whose shape and name mislead.
        axis_name: The mapped axes that split the batch; by default, all of a `shard_map`'s.

    Returns:
        A transformation whose `update` takes `params` and `value_fn`, the batch-mean loss.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (32, 3))
        >>> loss = lambda p: jnp.mean((x @ p["kernel"] + p["bias"][None] - x) ** 2)
        >>> tx = kbfgs()
        >>> def step(carry, _):
        ...     params, state = carry
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params, value_fn=loss)
        ...     return (optax.apply_updates(params, updates), state), None
        >>> params = {"kernel": jnp.zeros((3, 3)), "bias": jnp.zeros(3)}
        >>> (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), length=200)
        >>> bool(loss(params) < 1e-3)
        True

    References:
        Goldfarb, Ren and Bahamou, [Practical Quasi-Newton Methods for Training Deep Neural
        Networks](https://arxiv.org/abs/2006.08877), NeurIPS 2020.
    """
    options = damping, momentum, memory, update_period, Scope(mask, layouts, axis_name)
    return _build(learning_rate, True, weight_decay, *options)
