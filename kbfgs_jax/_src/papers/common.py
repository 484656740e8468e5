"""What the 2020 and the 2021 method have in common."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.trees import PyTree, wide_dtype
from kbfgs_jax._src.linalg import bfgs
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Limited, all_finite, choose, precondition
from kbfgs_jax._src.statistics.moments import Probe
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import BlockShape
from kbfgs_jax._src.transform import Moments

DECAY = 0.9  # Of every moving average.
_WIDEST = 4096  # A dense factor of this size takes 64 MiB; the 2020 paper's widest is 2001.
_WIDE_MEMORY = 100  # The papers' number of pairs.


def check_options(
    learning_rate: optax.ScalarOrSchedule, damping: ArrayLike, memory: int | None
) -> None:
    checks.check_rate("learning_rate", learning_rate)
    checks.check_number("damping", damping, lambda x: 0 < x < jnp.inf, "positive")
    if memory is not None:
        checks.check_count("memory", memory)


def average(old: PyTree, new: PyTree) -> PyTree:
    return optax.incremental_update(new, old, 1 - DECAY)


def zero_momentum(params: PyTree) -> PyTree:
    return jax.tree.map(lambda p: jnp.zeros_like(p, wide_dtype(p)), params)


def dense_inputs(block: BlockShape) -> bool:
    return block.inputs <= _WIDEST and not block.lookup


def split(damping: ArrayLike, positions: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns λ_a and λ_g. Both are √λ for a dense layer, which has one position."""
    positions = jnp.asarray(positions)
    damping = jnp.asarray(damping, positions.dtype)
    return jnp.sqrt(damping * positions), jnp.sqrt(damping / positions)


def first_inputs(block: BlockShape, moments: Moments, damping: ArrayLike) -> Dense | Diagonal:
    """Returns H_a = (A + λ_a I)⁻¹, the only inverse that either method takes."""
    kind = Dense if dense_inputs(block) else Diagonal
    return kind.inverse(moments.inputs, split(damping, moments.positions)[0])


def first_outputs(block: BlockShape, scale: jax.Array, memory: int | None) -> Dense | Limited:
    """Returns H_g as the identity times `scale`."""
    if memory is None and block.outputs <= _WIDEST:
        return Dense.identity(scale, block.outputs)
    return Limited.identity(scale, block.outputs, memory or _WIDE_MEMORY)


def zero_pair(block: BlockShape, moments: Moments) -> bfgs.Pair:
    zeros = jnp.zeros((len(moments.positions), block.outputs), moments.positions.dtype)
    return zeros, zeros


def average_pair(old: bfgs.Pair, before: Probe, after: Probe) -> bfgs.Pair:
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
