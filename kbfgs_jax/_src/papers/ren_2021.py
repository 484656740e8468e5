"""K-BFGS as Ren, Bahamou and Goldfarb extended it to convolutions in 2021."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.replicas import AxisName
from _lossax.trees import Mask, PyTree
from kbfgs_jax._src.linalg import bfgs
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Limited
from kbfgs_jax._src.papers import common
from kbfgs_jax._src.statistics.moments import Probe
from kbfgs_jax._src.statistics.network import Network, Scope
from kbfgs_jax._src.statistics.slots import BlockShape, Layouts
from kbfgs_jax._src.transform import KBFGSState, Moments, Recipe, tally, transformation, when


class Curvature(NamedTuple):
    """The curvature of a stack of layers. Every array leads with the stack."""

    inputs: Dense | Diagonal  # H_a.
    outputs: Dense | Limited  # H_g.
    pair: bfgs.Pair  # The moving averages of s and y.


class History(NamedTuple):
    """What the method carries between steps, each shaped like the parameters."""

    momentum: optax.Updates  # Float32 or wider.
    previous: optax.Params  # The parameters one step ago, so that a pair spans the real step.


def _refresh(
    old: Curvature, before: Probe, now: Probe, damping: ArrayLike
) -> tuple[Curvature, jax.Array]:
    """Returns the curvature after one step, and which factor updates were skipped."""
    input_damping, output_damping = common.split(damping, now.positions)
    pair = common.average_pair(old.pair, before, now)
    s, y = bfgs.normalize(*pair)
    s = bfgs.damp_step(s, y, old.outputs.times)
    outputs, output_taken = old.outputs.update(s, y + output_damping * s)
    inputs: Dense | Diagonal
    if isinstance(old.inputs, Dense):
        s = old.inputs.times(now.input_mean())
        inputs, input_taken = old.inputs.update(s, now.action(s) + input_damping * s)
    else:
        inputs, input_taken = old.inputs.average(now.diagonal() + input_damping, common.DECAY)
    return Curvature(inputs, outputs, pair), ~jnp.stack([input_taken, output_taken])


def kbfgs_2021(
    learning_rate: optax.ScalarOrSchedule,
    damping: ArrayLike,
    *,
    memory: int | None = None,
    update_period: ArrayLike = 1,
    weight_decay: ArrayLike = 0.0,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The 2021 method, for comparisons. For training, prefer `kbfgs`.

    It differs from `kbfgs_2020` in these ways. The momentum is M ← 0.9 M + G,
    so its rates are a tenth as large. The second stage of damping is
    y ← y + λ_g s, and H_g starts at I / λ_g. The
    product A s comes from the present batch, so A is not stored. Factors are updated only
    every `update_period` steps.

    Unlike the paper, we take a pair between the previous and the present parameters, both on the
    present batch. That measures the step that was really applied, in any chain. It costs a copy
    of the parameters, and a second pass without weight gradients at each update. A layer with n
    inputs and k outputs keeps n² + k² numbers. The step has no safeguard.

    Args:
        learning_rate: α, a number or a schedule.
        damping: λ. With P positions, λ_a = √(λP) and
            λ_g = √(λ/P).
        memory: The number of pairs that stand for H_g, or `None` for a matrix. Under
            `optax.inject_hyperparams`, name it in `static_args`.
        update_period: The steps between updates of the factors.
        weight_decay: Decoupled, and multiplied by the learning rate.
        mask: Which leaves may have factors: a tree of booleans or a function that returns one.
        layouts: A tree of `Layout` or `None`, for kernels whose shape and name mislead.
        axis_name: The mapped axes that split the batch; by default, all of a `shard_map`'s.

    Returns:
        A transformation whose `update` takes `params` and `value_fn`, the batch-mean loss.

    Examples:
        >>> state = kbfgs_2021(0.03, 0.3, memory=5).init({"kernel": jnp.zeros((3, 3, 1, 8))})
        >>> state.curvature["9x8"].outputs.changes.shape
        (1, 5, 8)

    References:
        Ren, Bahamou and Goldfarb, [Kronecker-factored Quasi-Newton Methods for Deep
        Learning](https://arxiv.org/abs/2102.06737), 2021.
    """
    common.check_options(learning_rate, damping, memory)
    checks.check_number(
        "update_period", update_period, lambda x: x >= 1 and x % 1 == 0, "a positive integer"
    )
    checks.check_number("weight_decay", weight_decay, lambda x: 0 <= x < jnp.inf, "at least 0")

    def start(block: BlockShape, moments: Moments) -> Curvature:
        scale = 1 / common.split(damping, moments.positions)[1]
        return Curvature(
            common.first_inputs(block, moments, damping),
            common.first_outputs(block, scale, memory),
            common.zero_pair(block, moments),
        )

    def init(params: PyTree) -> History:
        return History(common.zero_momentum(params), optax.tree.zeros_like(params))

    def update(
        gradients: PyTree, state: KBFGSState, params: PyTree, network: Network
    ) -> tuple[PyTree, KBFGSState]:
        def refresh(carry: tuple[dict, jax.Array]) -> tuple[dict, jax.Array]:
            curvature, skipped = dict(carry[0]), carry[1]
            before, now = network.probe(state.history.previous), network.first_pass()
            for name in network.blocks:
                curvature[name], missed = _refresh(
                    curvature[name], before[name], now[name], damping
                )
                skipped = tally(skipped, missed)
            return curvature, skipped

        due = (state.count > 0) & (state.count % jnp.asarray(update_period, jnp.int32) == 0)
        curvature, skipped = when(due, refresh, (state.curvature, state.skipped_updates))
        momentum = optax.tree.add_scale(gradients, common.DECAY, state.history.momentum)
        history = History(momentum, jax.tree.map(jnp.copy, params))
        new_state = state._replace(skipped_updates=skipped, curvature=curvature, history=history)
        steps = common.direction(momentum, curvature, network, damping)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        return optax.tree.scale(-rate, optax.tree.add_scale(steps, weight_decay, params)), new_state

    recipe = Recipe("kbfgs_2021", common.dense_inputs, start, init, update)
    return transformation(recipe, Scope(mask, layouts, axis_name))
