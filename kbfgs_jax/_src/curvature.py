"""The factors of the recommended K-BFGS: what they stand for, and the pairs that teach them.

For a second moment C of size n and a damping δ, a factor H follows the inverse of

    B = I + n C / (δ tr C).

So it starts at the identity, and does not depend on the scale of the loss or of the inputs. C is
the moment of the layer's inputs for H_a, and of the gradients by its outputs for H_g. Both come
from the pass that gave the gradient, so there is no second one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kbfgs_jax._src import step_size
from kbfgs_jax._src.linalg import block_bfgs
from kbfgs_jax._src.linalg.bfgs import Pair, divide
from kbfgs_jax._src.linalg.block_bfgs import Updatable
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Factor, Limited
from kbfgs_jax._src.statistics.moments import Probe, Rows
from kbfgs_jax._src.statistics.slots import BlockShape
from kbfgs_jax._src.transform import Moments

# Of one update. From 32 on, OpenBLAS solves on threads of its own, which slow all of XLA's.
PAIRS = 24
_ROWS = 1024  # A layer with more rows in a batch is measured on a sample of about this many.
_WIDEST_INPUTS = 2112  # Of a dense factor; 2048 inputs and a bias, padded.
_WIDEST_OUTPUTS = 512  # Beyond this, a dense H_g cost time and gained nothing.
_ASPECT = 4  # A factor is dense only up to this many times as wide as the layer's other side.
_MEMORY = 48  # The pairs that stand for any other factor.
_OUTPUT_DAMPING = 3.0  # Gradients are a noisier guide than inputs, so they get this much more.
_USUAL_COHERENCE = 1e-3  # At this coherence, the damping is the one that the user gave.
_LEAST_DAMPING = 0.1  # As a share of the user's. It keeps H's spectrum within float32's reach.
_LOOKUP_DECAY = 0.9


class Curvature(NamedTuple):
    """What is known about a stack of layers. Every array leads with the stack."""

    inputs: Factor  # H_a.
    outputs: Dense | Limited  # H_g.
    peaks: jax.Array  # The last direction's leading right singular vectors, as rows.


def _is_dense(size: int, other: int, widest: int) -> bool:
    # Up to four times the memory, a dense factor is also the cheaper one to multiply by.
    return size <= min(max(_ASPECT * other, 4 * _MEMORY), widest)


def dense_inputs(block: BlockShape) -> bool:
    return not block.lookup and _is_dense(block.inputs, block.outputs, _WIDEST_INPUTS)


def identity(block: BlockShape, count: int, dtype: jnp.dtype, memory: int | None) -> Curvature:
    """Returns the curvature of `count` layers before any step."""
    (n, k, lookup), ones = block, jnp.ones((count, 1), dtype)

    def side(size: int, dense: bool, pairs: int = _MEMORY) -> Dense | Limited:
        return Dense.identity(ones, size) if dense else Limited.identity(ones, size, pairs)

    return Curvature(
        Diagonal(jnp.ones((count, n), dtype)) if lookup else side(n, dense_inputs(block)),
        side(k, _is_dense(k, n, _WIDEST_OUTPUTS)) if memory is None else side(k, False, memory),
        jnp.zeros((count, step_size.peak_count(n, k), k), dtype),
    )


def warm(block: BlockShape, moments: Moments, damping: ArrayLike, memory: int | None) -> Curvature:
    """Returns the curvature with exact input factors; limited-memory ones stay the identity."""
    moment, ones = moments.inputs, jnp.ones_like(moments.positions)
    blank = identity(block, len(ones), ones.dtype, memory)
    if isinstance(blank.inputs, Limited):
        return blank
    diagonal = moment if moment.ndim == 2 else jnp.diagonal(moment, axis1=1, axis2=2)
    gain = divide(block.inputs / damping, diagonal.sum(axis=1))
    scaled = jnp.einsum("s,s...->s...", gain.astype(ones.dtype), moment)
    return blank._replace(inputs=blank.inputs.inverse(scaled, ones))


def _pair(factor: Updatable, v: jax.Array, rows: Rows, size: np.ndarray, gain: jax.Array) -> Pair:
    """Returns s = H v, and the action on it of a step from H⁻¹ towards B = I + `gain` C."""
    s = factor.times(v)
    measured = s + gain[..., None] * rows.action(s, None)
    # v is the action on s of the B that H stands for. So blending the two actions keeps a moving
    # average of B without storing it, in which the past weighs as much as `size` rows.
    weight = (rows.count / (rows.count + size)).astype(s.dtype)[..., None]
    return s, v + weight * (measured - v)


def refresh(
    old: Curvature,
    momentum: jax.Array,
    size: jax.Array,
    probe: Probe,
    noise: jax.Array,
    damping: ArrayLike,
) -> tuple[Curvature, jax.Array]:
    """Returns the curvature after one batch, and which factor updates were skipped.

    Args:
        old: The curvature so far.
        momentum: The average gradient over `size`, as blocks (stack, inputs, outputs).
        size: The norm of the whole model's gradient; zero if it is not finite.
        probe: This batch's statistics.
        noise: Random numbers, of at least the shape (pairs, widest side).
        damping: δ at the usual coherence.
    """
    total = lambda diagonal: diagonal.sum(axis=1, keepdims=True)
    gradient_rows = probe.output_rows(_ROWS)
    if isinstance(old.inputs, Diagonal):
        input_diagonal = probe.diagonal()
    else:
        input_rows = probe.input_rows(_ROWS)
        input_diagonal = input_rows.diagonal()
    input_trace, output_trace = total(input_diagonal), total(gradient_rows.diagonal())

    # The coherence is 1 if all rows pull one way, as at the start, and about 1 / rows for noise.
    # As in a trust region, a stronger pull gets more damping. So does a smaller, noisier batch.
    fullest = jnp.sqrt(input_trace * probe.positions) * jnp.sqrt(output_trace)
    root_coherence = divide(size * step_size.norm(momentum)[:, 0], fullest)
    damping = damping * jnp.maximum(root_coherence / _USUAL_COHERENCE**0.5, _LEAST_DAMPING)
    input_gain = divide(probe.inputs, input_trace) / damping
    output_gain = divide(probe.outputs, output_trace) / (_OUTPUT_DAMPING * damping)

    # Random mixtures of the momentum's rows and columns: the factors learn where the step goes.
    _, n, k = momentum.shape
    memories = [x.steps.shape[1] for x in old[:2] if isinstance(x, Limited)]
    mixtures = noise[: min(n, k, PAIRS, *memories)] * (size > 0)  # A skipped batch has no pairs.
    rows = jnp.einsum("pn,snk->spk", mixtures[:, :n], momentum)
    output_pair = _pair(old.outputs, rows, gradient_rows, probe.outputs, output_gain)
    if isinstance(old.inputs, Diagonal):
        diagonal, input_taken = old.inputs.average(1 + input_gain * input_diagonal, _LOOKUP_DECAY)
        (outputs,), taken = block_bfgs.update([old.outputs], [output_pair])
        return Curvature(diagonal, outputs, old.peaks), ~jnp.stack([input_taken, taken[0]])
    columns = jnp.einsum("pk,snk->spn", mixtures[:, :k], momentum)
    input_pair = _pair(old.inputs, columns, input_rows, probe.inputs, input_gain)
    factors, taken = block_bfgs.update([old.inputs, old.outputs], [input_pair, output_pair])
    return Curvature(factors[0], factors[1], old.peaks), ~taken
