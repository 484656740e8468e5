"""K-BFGS as Ren, Bahamou and Goldfarb extended it to convolutions in 2021."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.replicas import AxisName
from _lossax.trees import Mask, PyTree
from kbfgs_jax._src import layerwise
from kbfgs_jax._src.linalg import bfgs
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Limited
from kbfgs_jax._src.papers import common
from kbfgs_jax._src.state import Counters, PublishedState
from kbfgs_jax._src.statistics.moments import InputMoment, StackStatistics
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import BlockShape, Layouts


class Curvature2021(NamedTuple):
    """The curvature of a stack of layers. Every array leads with the stack."""

    inputs: Dense | Diagonal  # H_a.
    outputs: Dense | Limited  # H_g.
    pair: bfgs.Pair  # The moving averages of s and y.


def _refresh(
    old: Curvature2021, before: StackStatistics, now: StackStatistics, damping: ArrayLike
) -> tuple[Curvature2021, jax.Array]:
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
    return Curvature2021(inputs, outputs, pair), ~jnp.stack([input_taken, output_taken])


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
        axis_name: The mapped axes that split one model's batch, where types do not show them.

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
    common.check_options(learning_rate, damping)
    layerwise.check_options(memory, update_period)
    checks.check_number("weight_decay", weight_decay, lambda x: 0 <= x < jnp.inf, "at least 0")

    def first(block: BlockShape, measured: InputMoment) -> Curvature2021:
        scale = 1 / common.split(damping, measured.positions)[1]
        return Curvature2021(
            common.first_inputs(measured, damping),
            common.first_outputs(block, scale, memory),
            common.zero_pair(block, measured),
        )

    def step(
        gradients: PyTree, state: PublishedState, params: PyTree, network: Network
    ) -> tuple[PyTree, PublishedState]:
        def refresh(carry: tuple[dict, Counters]) -> tuple[dict, Counters]:
            curvature, counters = dict(carry[0]), carry[1]
            before, now = network.statistics_at(state.previous), network.statistics()
            for name, old in carry[0].items():
                curvature[name], skipped = _refresh(old, before[name], now[name], damping)
                counters = counters.add("skipped_updates", skipped)
            return curvature, counters

        state = common.start_if_due(state, network, first)
        due = (state.count > 0) & (state.count % jnp.asarray(update_period, jnp.int32) == 0)
        carry = network.take(state.curvature), state.counters
        curvature, counters = layerwise.when(due, refresh, carry)
        momentum = optax.tree.add_scale(gradients, common.DECAY, state.momentum)
        steps = common.direction(momentum, curvature, network, damping)
        steps = optax.tree.add_scale(steps, weight_decay, params)
        return common.descend(steps, momentum, learning_rate, state.count), state._replace(
            momentum=momentum,
            curvature=network.put(state.curvature, curvature),
            previous=jax.tree.map(jnp.copy, params),
            counters=counters,
        )

    init = functools.partial(common.init, first=first, previous=True)
    start = functools.partial(common.start, first=first)
    return layerwise.transformation(
        "kbfgs_2021",
        init,
        step,
        start,
        mask=mask,
        layouts=layouts,
        axis_name=axis_name,
        published=True,
    )
