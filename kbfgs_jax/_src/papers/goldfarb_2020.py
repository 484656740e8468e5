"""K-BFGS and K-BFGS(L) as Goldfarb, Ren and Bahamou published them in 2020."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax.replicas import AxisName
from _lossax.trees import Mask, PyTree
from kbfgs_jax._src import layerwise
from kbfgs_jax._src.linalg import bfgs
from kbfgs_jax._src.linalg.factors import EXACT, Dense, Diagonal, Limited, all_finite, choose
from kbfgs_jax._src.papers import common
from kbfgs_jax._src.state import PublishedState
from kbfgs_jax._src.statistics.moments import InputMoment, StackStatistics
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import BlockShape, Layouts

_LEAST_CURVATURE = 1e-4  # A pair is skipped unless sᵀy exceeds this times sᵀs ‖v‖.


class Curvature2020(NamedTuple):
    """The curvature of a stack of layers. Every array leads with the stack."""

    inputs: Dense | Diagonal  # H_a.
    outputs: Dense | Limited  # H_g.
    pair: bfgs.Pair  # The moving averages of s and y.
    moment: jax.Array  # A, undamped; its diagonal if the input factor is diagonal.


def _update(factor: Dense | Limited, s: jax.Array, y: jax.Array, v: jax.Array) -> tuple:
    """The BFGS update, with the authors' test for too little curvature."""
    s, y = bfgs.normalize(s, y)
    enough = bfgs.dot(s, y) > _LEAST_CURVATURE * bfgs.dot(s, s) * jnp.sqrt(bfgs.dot(v, v))
    return factor.update(jnp.where(enough, s, 0), y)


def _refresh(
    old: Curvature2020,
    before: StackStatistics,
    after: StackStatistics,
    damping: ArrayLike,
    count: jax.Array,
) -> tuple[Curvature2020, jax.Array]:
    """Returns the curvature after one step, and which factor updates were skipped."""
    input_damping, output_damping = common.split(damping, before.positions)
    measured = before.gram() if isinstance(old.inputs, Dense) else before.diagonal()
    averaged = common.average(old.moment, measured)
    moment = choose((count > 0) & all_finite(measured), averaged, old.moment)

    pair = common.average_pair(old.pair, before, after)
    s, y = bfgs.normalize(*pair)
    s = bfgs.damp_step(s, y, old.outputs.times)
    y = jnp.where(
        output_damping <= 1, bfgs.damp_change(s, y, output_damping), y + output_damping * s
    )
    outputs, output_taken = _update(old.outputs, s, y, before.output_gradient())

    if isinstance(old.inputs, Dense):
        mean = before.input_mean()
        s = old.inputs.times(mean)
        y = jnp.einsum("sij,sj->si", moment, s, precision=EXACT) + input_damping * s
        inputs, input_taken = _update(old.inputs, s, y, mean)
    else:
        inputs, input_taken = Diagonal.inverse(moment, input_damping), all_finite(measured)
    return Curvature2020(inputs, outputs, pair, moment), ~jnp.stack([input_taken, output_taken])


def kbfgs_2020(
    learning_rate: optax.ScalarOrSchedule,
    damping: ArrayLike,
    *,
    memory: int | None = None,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The algorithm of the 2020 paper, for reproducing it. For training, prefer `kbfgs`.

    For each layer, with its kernel and bias as one matrix W and gradient G:

        M ← 0.9 M + 0.1 G
        W ← W − α H_a M H_g

    A second pass over the same batch, at the new weights, gives the changes s and y in the layer's
    mean output and in the mean gradient by it. Their moving averages are damped twice and update
    H_g by BFGS. H_a is updated from s = H_a ā and y = (A + √λ I) s, where ā is the mean input and
    A a moving average of the inputs' second moment.

    A step costs a second pass without weight gradients. A layer with n inputs and k outputs keeps
    2n² + k² numbers besides the momentum. The step has no safeguard, so it can diverge close to
    its best rate. The second pass assumes that the step is applied as it is returned, so this
    transformation goes last in a chain. Put the paper's L2 penalty in the loss, and use
    `warm_start` for its start from the whole training set.

    The paper covers dense layers and a damping of at most one. Beyond that, we follow the 2021
    paper: convolutions split the damping by their positions, a larger damping is added to y in
    place of the second stage, and other leaves move by −α M / λ. A side wider
    than 4096 gets a diagonal H_a or a limited-memory H_g.

    Args:
        learning_rate: α, a number or a schedule. The authors use 0.3 on MNIST.
        damping: λ. The authors use 0.3 on MNIST.
        memory: For K-BFGS(L), the number of pairs that stand for H_g; 100 in the paper.
            Under `optax.inject_hyperparams`, name it in `static_args`.
        mask: Which leaves may have factors: a tree of booleans or a function that returns one.
        layouts: A tree of `Layout` or `None`, for kernels whose shape and name mislead.
        axis_name: The mapped axes that split one model's batch, where types do not show them.

    Returns:
        A transformation whose `update` takes `params` and `value_fn`, the batch-mean loss.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (32, 3))
        >>> loss = lambda p: jnp.mean((x @ p["kernel"] + p["bias"][None] - x) ** 2)
        >>> params = {"kernel": jnp.zeros((3, 3)), "bias": jnp.zeros(3)}
        >>> tx = kbfgs_2020(0.3, 0.3)
        >>> @jax.jit
        ... def step(params, state):
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params, value_fn=loss)
        ...     return optax.apply_updates(params, updates), state
        >>> state = tx.init(params)
        >>> for _ in range(100):
        ...     params, state = step(params, state)
        >>> bool(loss(params) < 1e-3)
        True

    References:
        Goldfarb, Ren and Bahamou, [Practical Quasi-Newton Methods for Training Deep Neural
        Networks](https://arxiv.org/abs/2006.08877), NeurIPS 2020.
    """
    common.check_options(learning_rate, damping)
    layerwise.check_options(memory)

    def first(block: BlockShape, measured: InputMoment) -> Curvature2020:
        return Curvature2020(
            common.first_inputs(measured, damping),
            common.first_outputs(block, jnp.ones_like(measured.positions), memory),
            common.zero_pair(block, measured),
            measured.moment,
        )

    def step(
        gradients: PyTree, state: PublishedState, params: PyTree, network: Network
    ) -> tuple[PyTree, PublishedState]:
        state = common.start_if_due(state, network, first)
        momentum, curvature = (
            common.average(state.momentum, gradients),
            network.take(state.curvature),
        )
        direction = common.direction(momentum, curvature, network, damping)
        updates = common.descend(direction, momentum, learning_rate, state.count)

        before, counters = network.statistics(), state.counters
        after = network.statistics_at(optax.apply_updates(params, updates))
        for name, old in curvature.items():
            curvature[name], skipped = _refresh(
                old, before[name], after[name], damping, state.count
            )
            counters = counters.add("skipped_updates", skipped)
        stored = network.put(state.curvature, curvature)
        return updates, state._replace(momentum=momentum, curvature=stored, counters=counters)

    init = functools.partial(common.init, first=first, previous=False)
    start = functools.partial(common.start, first=first)
    return layerwise.transformation(
        "kbfgs_2020",
        init,
        step,
        start,
        mask=mask,
        layouts=layouts,
        axis_name=axis_name,
        published=True,
    )
