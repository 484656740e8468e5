"""The length of a step: the learning rate, under a cap that follows what the last step did.

Let D be the last direction, M the momentum that it came from, and G the present gradient. Along
−D, the loss was predicted to fall with the slope ⟨M, D⟩, and at the step's end it still falls
with the slope ⟨G, D⟩. G is from a batch that the step had not seen, so their ratio

    ρ = ⟨G, D⟩ / ⟨M, D⟩

is positive if the step was too short on held-out data, and negative if it passed the minimum.
Aiming at ρ = 0 is greedy, and long runs do better with longer steps. So a step may overshoot by
as much as the average step so far has gained:

    cap ← cap · exp(0.2 (ρ + τ)),    τ = mean decrease of the loss a step / predicted decrease.

A model that gains little, such as a trained one, thus keeps short steps, and τ fades as a run
converges. Once the slope is below a thousandth of the mean decrease, the rate fades with it, so
that steps along rounding cannot undo an exact fit. Only gradients enter, and only in ratios: the
loss's level and scale do not matter, and nothing is evaluated twice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from _lossax.trees import PyTree
from kbfgs_jax._src.linalg.bfgs import divide

FIRST_CAP = 0.003  # About what Adam at a fine-tuning rate of 1e-4 moves a unit with 1000 weights.
_GAIN = 0.2  # The cap then changes over about as many steps as the momentum averages.
_LARGEST_RATIO = 2.0  # Of |ρ + τ| and τ. Steps that only oscillate have ρ near −6, so they shrink.
_NEGLIGIBLE = 1e-3  # Of the mean decrease. Like Adam's ε, it acts only on vanishing gradients.
_PRIOR_STEPS = 20  # Added to the steps in the mean decrease, so that the first few earn little.


class StepSizeState(NamedTuple):
    """The cap, and what is needed to judge the last step. Unless noted, fields are scalars."""

    cap: jax.Array
    decrease: jax.Array  # Σ rate ⟨G, D⟩, which for a convex loss is at most its true decrease.
    best_decrease: jax.Array  # The largest that `decrease` has been.
    rate: jax.Array  # The last step's rate, after the cap.
    gradient_norm: jax.Array  # Of the last step's gradient.
    direction: PyTree  # D, shaped like the parameters. Only its products matter, so bfloat16.
    slopes: jax.Array  # ⟨M, D⟩ of each leaf: (leaves + 1,), since Orbax refuses an empty array.
    checksums: jax.Array  # Of each leaf's bits before the last step: (leaves + 1,), uint32.


def init(params: PyTree, dtype: jnp.dtype) -> StepSizeState:
    zero, leaves = lambda: jnp.zeros((), dtype), len(jax.tree.leaves(params)) + 1
    direction = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.bfloat16), params)
    by_leaf = jnp.zeros(leaves, dtype), jnp.zeros(leaves, jnp.uint32)
    return StepSizeState(zero() + FIRST_CAP, zero(), zero(), zero(), zero(), direction, *by_leaf)


# Functions of one leaf are jitted, so that a deep model traces each once for a shape.
@jax.jit
def _product(x: jax.Array, direction: jax.Array) -> jax.Array:
    return jnp.sum(x * direction)


@jax.jit
def _checksum(leaf: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32).sum(dtype=jnp.uint32)


def _by_leaf(values: PyTree, dtype: jnp.dtype) -> jax.Array:
    return jnp.array([*jax.tree.leaves(values), 0], dtype)


def update(
    state: StepSizeState,
    count: jax.Array,
    learning_rate: ArrayLike,
    params: PyTree,
    unit_gradient: PyTree,
    gradient_norm: jax.Array,
    momentum: PyTree,
    direction: PyTree,
) -> StepSizeState:
    """Judges the last step, and returns the state whose `rate` is for the new `direction`."""
    dtype = state.cap.dtype
    checksums = _by_leaf(jax.tree.map(_checksum, params), jnp.uint32)
    # A leaf that a later transformation froze keeps its slope, which would raise the cap for ever.
    # If none moved, the step was lost to rounding, and the cap should rise.
    moved = checksums != state.checksums
    moved |= ~moved.any()
    end_slopes = _by_leaf(jax.tree.map(_product, unit_gradient, state.direction), dtype)
    slope, end_slope = (jnp.sum(x, where=moved) for x in (state.slopes, end_slopes))
    ratio = divide(end_slope, slope)

    # With the smaller of the two norms, one wild batch cannot pass for a great decrease.
    predicted = state.rate * slope * jnp.minimum(gradient_norm, state.gradient_norm)
    decrease = state.decrease + ratio * predicted
    best = jnp.maximum(state.best_decrease, decrease)
    mean_decrease = best / (count.astype(dtype) + _PRIOR_STEPS)
    tolerance = jnp.minimum(divide(mean_decrease, predicted), _LARGEST_RATIO)
    change = jnp.clip(ratio + tolerance, -_LARGEST_RATIO, _LARGEST_RATIO)

    # A cap far above the rate would take many steps to bind, and one of zero could never rise.
    cap = jnp.clip(state.cap, jnp.finfo(dtype).eps ** 2, jnp.maximum(learning_rate, FIRST_CAP))
    cap *= jnp.exp(_GAIN * jnp.where((slope > 0) & (gradient_norm > 0), change, 0))
    slopes = _by_leaf(jax.tree.map(_product, momentum, direction), dtype)
    # On separable data the slope fades to rounding but never turns, so the cap would stay high.
    negligible = _NEGLIGIBLE * mean_decrease
    ceiling = divide(jnp.abs(slopes.sum()) * gradient_norm, negligible)
    rate = jnp.minimum(jnp.minimum(learning_rate, cap), jnp.where(negligible > 0, ceiling, jnp.inf))
    return StepSizeState(cap, decrease, best, rate, gradient_norm, direction, slopes, checksums)
