"""The recommended K-BFGS: the 2021 method with a safeguarded step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.trees import Mask, PyTree, wide_dtype
from kbfgs_jax import _bfgs
from kbfgs_jax._driver import KBFGSState, Moments, Recipe, tally, transformation, when
from kbfgs_jax._factors import Dense, Diagonal, Limited, all_finite, choose, precondition
from kbfgs_jax._layouts import BlockShape, Layouts
from kbfgs_jax._network import Network, Scope
from kbfgs_jax._sharding import AxisName
from kbfgs_jax._statistics import Probe

_DECAY = 0.9
_WIDEST = 2112
_WIDE_MEMORY = 32


class Curvature(NamedTuple):
    """The curvature of a stack of layers. Every array leads with the stack."""

    inputs: Dense | Diagonal  # H_a.
    outputs: Dense | Limited  # H_g.
    step: jax.Array  # The moving average of s.
    change: jax.Array  # The moving average of y.


class History(NamedTuple):
    """What the method carries between steps, each shaped like the parameters."""

    momentum: optax.Updates  # Float32 or wider.
    previous: optax.Params  # The parameters one step ago, so that a pair spans the real step.


def _dense_inputs(block: BlockShape) -> bool:
    return block.inputs <= _WIDEST and not block.lookup


def _refresh(
    old: Curvature, before: Probe, now: Probe, damping: ArrayLike
) -> tuple[Curvature, jax.Array]:
    """Returns the curvature after one step, and which factor updates were skipped."""
    input_damping, output_damping = (jnp.sqrt(damping * now.positions**k) for k in (1, -1))
    pair = (
        now.output_mean() - before.output_mean(),
        now.output_gradient() - before.output_gradient(),
    )
    averages = old.step, old.change
    step, change = choose(
        all_finite(pair), optax.incremental_update(pair, averages, 1 - _DECAY), averages
    )
    s, y = _bfgs.normalize(step, change)
    s = _bfgs.damp_step(s, y, old.outputs.times)
    outputs, output_taken = old.outputs.update(s, y + output_damping * s)
    inputs: Dense | Diagonal
    if isinstance(old.inputs, Dense):
        s = old.inputs.times(now.input_mean())
        inputs, input_taken = old.inputs.update(s, now.action(s) + input_damping * s)
    else:
        inputs, input_taken = old.inputs.average(now.diagonal() + input_damping, _DECAY)
    return Curvature(inputs, outputs, step, change), ~jnp.stack([input_taken, output_taken])


def scale_by_kbfgs(
    *,
    damping: ArrayLike = 0.03,
    momentum: ArrayLike = 0.9,
    memory: int | None = None,
    update_period: int = 2,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The preconditioner of ``kbfgs`` alone; chain a learning rate after it."""
    checks.check_number("damping", damping, lambda x: 0 < x < jnp.inf, "positive")
    checks.check_number("momentum", momentum, lambda x: 0 <= x < 1, "in [0, 1)")
    checks.check_number(
        "update_period", update_period, lambda x: x >= 1 and x % 1 == 0, "a positive integer"
    )
    if memory is not None:
        checks.check_count("memory", memory)

    def start(block: BlockShape, moments: Moments) -> Curvature:
        positions = moments.positions
        kind = Dense if _dense_inputs(block) else Diagonal
        inputs = kind.inverse(moments.inputs, jnp.sqrt(damping * positions).astype(positions.dtype))
        scale = jnp.sqrt(positions / damping).astype(positions.dtype)
        if memory is None and block.outputs <= _WIDEST:
            outputs: Dense | Limited = Dense.identity(scale, block.outputs)
        else:
            outputs = Limited.identity(scale, block.outputs, memory or _WIDE_MEMORY)
        zeros = jnp.zeros((len(scale), block.outputs), scale.dtype)
        return Curvature(inputs, outputs, zeros, zeros)

    def init(params: PyTree) -> History:
        zeros = jax.tree.map(lambda p: jnp.zeros_like(p, wide_dtype(p)), params)
        return History(zeros, optax.tree.zeros_like(params))

    def update(
        gradients: PyTree, state: KBFGSState, params: PyTree, network: Network
    ) -> tuple[PyTree, KBFGSState]:
        def refresh(carry: tuple) -> tuple:
            curvature, skipped = dict(carry[0]), carry[1]
            before, now = network.probe(state.history.previous), network.first_pass()
            for name in network.blocks:
                curvature[name], left_out = _refresh(
                    curvature[name], before[name], now[name], damping
                )
                skipped = tally(skipped, left_out)
            return curvature, skipped

        due = (state.count > 0) & (state.count % update_period == 0)
        curvature, skipped = when(due, refresh, (state.curvature, state.skipped_updates))

        finite = jnp.isfinite(optax.tree.norm(gradients))
        average = optax.incremental_update(gradients, state.history.momentum, 1 - momentum)
        average = optax.tree.where(finite, average, state.history.momentum)
        ahead = optax.tree.where(
            finite, optax.incremental_update(gradients, average, 1 - momentum), average
        )
        blocks = {
            name: precondition(curvature[name].inputs, block, curvature[name].outputs)
            for name, block in network.to_blocks(ahead).items()
        }
        direction = network.from_blocks(blocks, optax.tree.scale(1 / damping, ahead))
        # One cap on the step's length in the metric of the curvature, for the whole model.
        length = jnp.abs(optax.tree.vdot(direction, ahead))
        return optax.tree.scale(jax.lax.rsqrt(jnp.maximum(length, 1.0)), direction), state._replace(
            skipped_updates=skipped,
            capped_steps=tally(state.capped_steps, length > 1),
            curvature=curvature,
            history=History(average, params),
        )

    recipe = Recipe("kbfgs", _dense_inputs, start, init, update)
    return transformation(recipe, Scope(mask, layouts, axis_name))


def kbfgs(
    learning_rate: optax.ScalarOrSchedule = 0.3,
    *,
    damping: ArrayLike = 0.03,
    momentum: ArrayLike = 0.9,
    memory: int | None = None,
    update_period: int = 2,
    weight_decay: ArrayLike = 0.0,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Kronecker-factored BFGS with a safeguarded step. ``update`` takes ``value_fn``."""
    checks.check_number("learning_rate", learning_rate, lambda x: 0 <= x < jnp.inf, "at least 0")
    return optax.chain(
        scale_by_kbfgs(
            damping=damping,
            momentum=momentum,
            memory=memory,
            update_period=update_period,
            mask=mask,
            layouts=layouts,
            axis_name=axis_name,
        ),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
