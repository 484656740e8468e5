"""The recommended K-BFGS: block updates from the first pass, and a safeguarded step."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.trees import Mask, PyTree, wide_dtype
from kbfgs_jax import _curvature, _safeguards
from kbfgs_jax._bfgs import divide
from kbfgs_jax._driver import KBFGSState, Recipe, tally, transformation, when
from kbfgs_jax._factors import precondition
from kbfgs_jax._layouts import Layouts
from kbfgs_jax._network import Network, Scope
from kbfgs_jax._safeguards import Budget
from kbfgs_jax._sharding import AxisName

LEARNING_RATE = 0.1
DAMPING = 0.15
_MOMENTUM = 0.9
_UPDATE_PERIOD = 2
_FALLBACK_SIZE = 0.15  # The root mean square of the direction of a leaf without factors.


class History(NamedTuple):
    """What the method carries between steps, besides the factors."""

    momentum: optax.Updates  # Of gradients scaled to a norm of one; float32 or wider.
    budget: Budget


def _noise(count: jax.Array, network: Network) -> jax.Array:
    """Random numbers that all layers share. They depend on the step alone, so runs repeat."""
    widest = max((max(block[:2]) for block in network.blocks.values()), default=1)
    shape = max(_curvature.PAIRS, _safeguards.PEAKS), widest
    bits = jax.random.bits(jax.random.key(count, impl="threefry2x32"), (widest,), jnp.uint32)
    places = jnp.arange(shape[0], dtype=jnp.uint32)[:, None]
    return 2 * (bits[None] >> places & 1).astype(network.dtype) - 1


def _fallback(momentum: jax.Array) -> jax.Array:
    return _FALLBACK_SIZE * divide(momentum, jnp.sqrt(jnp.mean(jnp.square(momentum))))


def _step(
    gradients: PyTree,
    state: KBFGSState,
    network: Network,
    rate: ArrayLike,
    damping: ArrayLike,
    decay: ArrayLike,
    update_period: ArrayLike,
) -> tuple[PyTree, KBFGSState]:
    """Returns the direction, shortened to be safe at ``rate``, and the new state."""
    size = optax.tree.norm(gradients)
    finite = jnp.isfinite(size)
    size = jnp.where(finite, size, 0)
    # Every batch counts equally, so that one huge gradient cannot own the momentum for long.
    unit = jax.tree.map(lambda g: jnp.where(finite, g, 0) * divide(1, size), gradients)
    momentum = optax.incremental_update(unit, state.history.momentum, finite * (1 - decay))
    ahead = optax.incremental_update(unit, momentum, 1 - decay)  # Nesterov's momentum.
    blocks, noise = network.to_blocks(ahead), _noise(state.count, network)

    def refresh(carry: tuple) -> tuple:
        curvature, skipped, budget = dict(carry[0]), *carry[1:]
        loss, probes = network.measure()
        for name, block in blocks.items():
            curvature[name], left_out = _curvature.refresh(
                curvature[name], size * block, probes[name], noise, damping
            )
            skipped = tally(skipped, left_out)
        return curvature, skipped, budget.record(loss, update_period)

    carry = state.curvature, state.skipped_updates, state.history.budget
    curvature, skipped, budget = when(state.count % update_period == 0, refresh, carry)

    directions, tracked = {}, {}
    for name, block in blocks.items():
        inputs, outputs, peaks = curvature[name]
        direction = precondition(inputs, block, outputs, precision=None)
        direction, peaks = _safeguards.level(direction, peaks, noise)
        # The norm at which each unit's weights, or each embedding, move by about one.
        shape = network.blocks[name]
        directions[name] = direction * (shape.inputs if shape.lookup else shape.outputs) ** 0.5
        tracked[name] = _curvature.Curvature(inputs, outputs, peaks)
    direction = network.from_blocks(directions, jax.tree.map(_fallback, ahead))

    limit, budget = budget.limit(size * jnp.abs(optax.tree.vdot(direction, ahead)))
    capped = (rate > limit) & (size > 0)
    share = jnp.where(capped, divide(limit, jnp.asarray(rate)), size > 0)
    return optax.tree.scale(share, direction), state._replace(
        skipped_updates=skipped,
        capped_steps=tally(state.capped_steps, capped),
        curvature=tracked,
        history=History(momentum, budget),
    )


def _build(
    finish: Callable[[PyTree, ArrayLike, PyTree], PyTree],
    learning_rate: optax.ScalarOrSchedule,
    damping: ArrayLike,
    momentum: ArrayLike,
    memory: int | None,
    update_period: int,
    scope: Scope,
) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation whose updates are ``finish(direction, rate, params)``."""
    checks.check_number("learning_rate", learning_rate, lambda x: 0 <= x < jnp.inf, "at least 0")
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
        direction, state = _step(gradients, state, network, rate, damping, momentum, update_period)
        return finish(direction, rate, params), state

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
    return _build(lambda direction, *_: direction, LEARNING_RATE, *options)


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

    Three safeguards then set the step. The leading singular values of D are cut to one level. D
    is scaled so that each unit's weights move by about `learning_rate`; a leaf without factors
    follows its momentum, also at a set length. Last, the whole step is shortened if, to first
    order, it would lower the loss by more than 1.5% plus 1.5 times what recent steps did. Nothing
    depends on the scale of the loss. A batch whose gradient is not finite is skipped.

    Unlike the paper's, both factors are updated from Hessian actions, 24 pairs at a time, along
    the momentum. The actions are those of the second moments of the layer's inputs and of the
    gradients by its outputs, so a step needs no second pass. A layer with n inputs and k outputs
    keeps n² + k² numbers besides the momentum. A side that is over four times the other, or over
    2112, gets a limited-memory factor, and an embedding's input a diagonal one.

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
    checks.check_number("weight_decay", weight_decay, lambda x: 0 <= x < jnp.inf, "at least 0")

    def finish(direction: PyTree, rate: ArrayLike, params: PyTree) -> PyTree:
        return jax.tree.map(lambda d, p: -rate * (d + weight_decay * p), direction, params)

    options = damping, momentum, memory, update_period, Scope(mask, layouts, axis_name)
    return _build(finish, learning_rate, *options)
