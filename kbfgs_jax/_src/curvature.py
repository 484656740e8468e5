"""The factors of `kbfgs`: what they stand for, and the pairs that update them.

For a second moment C of size n and a damping δ, a factor H follows the inverse of

    B = I + n C / (δ tr C).

So it starts at the identity, and does not depend on the scale of the loss or of the inputs. C is
the moment of the layer's inputs for H_a, and of the gradients by its outputs for H_g. Where those
are not captured, the layer's gradient G gives C = G H_g Gᵀ for H_a and C = Gᵀ H_a G for H_g, whose
expectations are multiples of the same two moments if G's covariance is their Kronecker product.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kbfgs_jax._src.linalg import block_bfgs
from kbfgs_jax._src.linalg.bfgs import Pair, divide
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Factor, Limited, all_finite, choose
from kbfgs_jax._src.linalg.stacks import inverse_norm, norm
from kbfgs_jax._src.statistics.moments import InputMoment, Rows, StackStatistics
from kbfgs_jax._src.statistics.slots import BlockShape

PAIRS = 24  # Of one update. Their Gram-Schmidt is sequential, and the rest is matrix products.
_TOP_VECTORS = 16  # The singular values of a direction that are clipped; at most PAIRS.
_ROWS = 1024  # A layer with more rows in a batch is measured on a sample of about this many.
_WIDEST_INPUTS = 2112  # Of a dense factor; 2048 inputs and a bias, padded.
_WIDEST_OUTPUTS = 512  # Beyond this, a dense H_g cost time and gained nothing.
_ASPECT = 4  # A factor is dense only up to this many times as wide as the layer's other side.
_MEMORY = 2 * PAIRS  # The pairs that stand for any other factor.
_OUTPUT_DAMPING = 3.0  # Gradients are a noisier guide than inputs, so they get this much more.
_USUAL_COHERENCE = 1e-3  # At this coherence, the damping is the one that the user gave.
_LEAST_DAMPING = 0.1  # As a share of the user's. It keeps H's spectrum within float32's reach.
_DIAGONAL_DECAY = 0.9  # The papers' decay of every average.
_GRADIENT_WEIGHT = 0.1  # One gradient tells less than a batch's rows, so about ten are averaged.


class Curvature(NamedTuple):
    """What is known about a stack of layers. Every array leads with the stack."""

    inputs: Factor  # H_a.
    outputs: Factor  # H_g.
    top_vectors: jax.Array  # The last direction's leading right singular vectors, as rows.


class Moment(NamedTuple):
    """One batch's n C / (δ tr C), for a stack of factors."""

    action: Callable[[jax.Array], jax.Array]  # Multiplies rows (stack, pairs, size) by it.
    diagonal: jax.Array  # (stack, size).
    weight: ArrayLike  # Its share in the moving average.


def identity(
    block: BlockShape, count: int, dtype: jnp.dtype, memory: int | None, ratio: float
) -> Curvature:
    """Returns the curvature of `count` layers. A factor has at most `ratio` numbers a weight."""
    (n, k, lookup), ones = block, lambda size=1: jnp.ones((count, size), dtype)

    def side(size: int, other: int, widest: int) -> Factor:
        # Up to four times the memory, a dense factor is also the cheaper one to multiply by.
        if size <= min(max(_ASPECT * other, 4 * _MEMORY), widest, ratio * other):
            return Dense.identity(ones(), size)
        pairs = int(min(_MEMORY, ratio * other / 2))
        return Limited.identity(ones(), size, pairs) if pairs else Diagonal(ones(size))

    return Curvature(
        Diagonal(ones(n)) if lookup else side(n, k, _WIDEST_INPUTS),
        side(k, n, _WIDEST_OUTPUTS) if memory is None else Limited.identity(ones(), k, memory),
        jnp.zeros((count, max(1, min(_TOP_VECTORS, min(n, k) // 2)), k), dtype),
    )


def start(old: Curvature, measured: InputMoment, damping: ArrayLike) -> Curvature:
    """Returns the curvature with exact input factors; limited-memory ones stay as they are."""
    if isinstance(old.inputs, Limited):
        return old
    moment, ones = measured.moment, jnp.ones_like(measured.positions)
    diagonal = moment if moment.ndim == 2 else jnp.diagonal(moment, axis1=1, axis2=2)
    gain = divide(moment.shape[1] / damping, diagonal.sum(axis=1))
    scaled = jnp.einsum("s,s...->s...", gain.astype(ones.dtype), moment)
    inputs = old.inputs.inverse(scaled, ones)
    return old._replace(inputs=choose(all_finite(inputs), inputs, old.inputs))


def captured_moments(
    old: Curvature,
    statistics: StackStatistics,
    momentum: jax.Array,
    gradient_norm: jax.Array,
    damping: ArrayLike,
) -> tuple[Moment, Moment]:
    """Returns the moments of the inputs and of the gradients by the outputs."""
    outputs = statistics.output_rows(_ROWS)
    outputs = outputs._replace(local=divide(outputs.local, gradient_norm))  # Squares stay in range.
    inputs = None if isinstance(old.inputs, Diagonal) else statistics.input_rows(_ROWS)
    diagonals = (statistics if inputs is None else inputs).diagonal(), outputs.diagonal()
    input_trace, output_trace = (x.sum(axis=1, keepdims=True) for x in diagonals)

    # The coherence ‖M‖² / (P tr A tr G) is 1 if all rows have one gradient, and about 1 / rows for
    # noise. As in a trust region, a stronger pull gets more damping. So does a smaller batch.
    largest = jnp.sqrt(input_trace * statistics.positions) * jnp.sqrt(output_trace)
    root_coherence = divide(norm(momentum)[:, 0], largest)
    damping = damping * jnp.maximum(root_coherence / _USUAL_COHERENCE**0.5, _LEAST_DAMPING)

    def moment(
        rows: Rows | None, diagonal: jax.Array, size: ArrayLike, damping: ArrayLike
    ) -> Moment:
        gain = divide(size, diagonal.sum(axis=1, keepdims=True)) / damping
        if rows is None:
            return Moment(jnp.zeros_like, gain * diagonal, 0)
        # The past weighs as much as `size` rows.
        weight = (rows.count / (rows.count + size)).astype(gain.dtype)[..., None]
        return Moment(lambda s: gain[..., None] * rows.action(s, None), gain * diagonal, weight)

    return (
        moment(inputs, diagonals[0], statistics.inputs, damping),
        moment(outputs, diagonals[1], statistics.outputs, _OUTPUT_DAMPING * damping),
    )


def gradient_moments(
    old: Curvature, gradient: jax.Array, momentum: jax.Array, noise: jax.Array, damping: ArrayLike
) -> tuple[Moment, Moment]:
    """Returns the moments G H_g Gᵀ and Gᵀ H_a G. A diagonal factor takes them without H."""
    # As above, the damping follows how much the gradients agree, here from step to step.
    adapted = jnp.clip(divide(norm(momentum), norm(gradient)), _LEAST_DAMPING, 1) * damping

    def moment(g: jax.Array, other: Factor) -> Moment:
        size = g.shape[1]
        # Hutchinson's estimate of the trace needs no product of G with the whole of H.
        probes = noise[None, :, :size] @ g
        trace = jnp.sum(probes * other.times(probes, None), (1, 2), keepdims=True)
        gain = divide(size / adapted * len(noise), trace)
        action = lambda s: gain * (other.times(s @ g, None) @ g.mT)
        return Moment(action, size * jnp.square(g).sum(axis=2) / adapted[:, 0], _GRADIENT_WEIGHT)

    gradient = gradient * inverse_norm(gradient)
    return moment(gradient, old.outputs), moment(gradient.mT, old.inputs)


def _pair(factor: Factor, v: jax.Array, moment: Moment) -> Pair:
    """Returns s = H v, and the action on it of a step from H⁻¹ towards B."""
    s = factor.times(v)
    # v is the action on s of the B that H stands for. So blending the two actions keeps a moving
    # average of B without storing it.
    return s, v + moment.weight * (s + moment.action(s) - v)


def update(
    old: Curvature,
    moments: tuple[Moment, Moment],
    momentum: jax.Array,
    active: jax.Array,
    noise: jax.Array,
) -> tuple[Curvature, jax.Array]:
    """Returns the curvature after one batch, and which factor updates were skipped.

    The pairs start from random mixtures of the momentum's columns and rows, so the factors learn
    where the step goes. Layers that are not `active` are skipped.
    """
    factors, scale = [old.inputs, old.outputs], active * inverse_norm(momentum)
    memories = [x.steps.shape[1] for x in factors if isinstance(x, Limited)]
    mixtures = scale * noise[None, : min(*momentum.shape[1:], PAIRS, *memories)]
    pairs, taken = {}, []
    for side, rows in enumerate((momentum.mT, momentum)):
        if isinstance(factor := factors[side], Diagonal):
            measured = jnp.where(scale[:, 0] > 0, 1 + moments[side].diagonal, jnp.nan)
            factors[side], accepted = factor.average(measured, _DIAGONAL_DECAY)
            taken.append(accepted[None])
        else:
            pairs[side] = (
                factor,
                _pair(factor, mixtures[..., : rows.shape[1]] @ rows, moments[side]),
            )
    if pairs:
        updated, accepted = block_bfgs.update(*zip(*pairs.values(), strict=True))
        taken.append(accepted)
        for side, factor in zip(pairs, updated, strict=True):
            factors[side] = factor
    return Curvature(factors[0], factors[1], old.top_vectors), ~jnp.concatenate(taken)
