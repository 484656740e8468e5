"""A damped Gauss-Newton step that follows the curve of the residuals.

With J the Jacobian at x and λ the damping, the step δ solves

    Jᵀ r(x + δ) + λ δ = 0

by the chord method, δ ← δ − (JᵀJ + λI)⁻¹ (Jᵀ r(x + δ) + λ δ), from δ = 0. The first iterate is
the Levenberg-Marquardt step, and the second adds its geodesic acceleration. Later ones bend the
step further along a curved valley, so λ can be far smaller. Each costs about one gradient, since
all share one Cholesky factor. With fewer residuals than parameters, δ = Jᵀz and the same iterates
come from z ← z − (JJᵀ + λI)⁻¹ (r(x + δ) + λ z).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from _lossax.replicas import varying_like
from kbfgs_jax._src.full_batch.vectors import matmul

# These and the thresholds below were chosen on Burgers' and Helmholtz's equations.
_MOST_ITERATIONS = 12
_MOST_SETBACKS = 2
_MOST_ATTEMPTS = 6  # They raise the damping by 3 · 9 · 27 ··· 729, or ten orders of magnitude.


class Step(NamedTuple):
    """The outcome of `step`. `change` is zero if no attempt lowered the loss."""

    change: jax.Array
    damping: jax.Array
    evaluations: jax.Array
    accepted: jax.Array


class _Chord(NamedTuple):
    unknowns: jax.Array  # δ, or z.
    residuals: jax.Array  # At x + δ.
    change: jax.Array  # The best δ so far.
    decrease: jax.Array  # Of the loss, at the best δ.
    predicted: jax.Array  # The decrease at the first δ if r were linear.
    iterations: jax.Array
    setbacks: jax.Array
    done: jax.Array


def step(
    residuals: Callable[[jax.Array], jax.Array],
    signs: jax.Array,
    gram: jax.Array,
    wide: bool,
    x: jax.Array,
    live: jax.Array,
    stored: Callable[[jax.Array], jax.Array],
    damping: jax.Array,
) -> Step:
    """Lowers Σ signᵢ rᵢ(x)², raising the damping until a step does.

    Args:
        residuals: r, with the roots of the weights' sizes in it.
        signs: The signs of the weights. A negative one turns its residual in Jᵀr, but not in JᵀJ.
        gram: The lower triangle of JJᵀ if `wide`, and else of JᵀJ.
        wide: See `gram`.
        x: The parameters.
        live: Which of them may move.
        stored: Rounds parameters to their own dtypes.
        damping: The last step's result, or zero at first.
    """
    start, pullback = jax.vjp(residuals, x)
    transposed = lambda r: jnp.where(live, pullback(r)[0], 0)
    eps, trace = jnp.finfo(x.dtype).eps, jnp.trace(gram)
    rounding = eps * matmul(start, start)
    zero, none = jnp.zeros((), x.dtype), jnp.zeros((), jnp.int32)
    origin = _Chord(
        jnp.zeros_like(gram[0]),
        start,
        jnp.zeros_like(x),
        -jnp.inf + zero,
        zero,
        none,
        none,
        none > 0,
    )

    def solve(damping: jax.Array) -> _Chord:
        damped = gram + damping * jnp.eye(len(gram), dtype=x.dtype)
        factor = lax.linalg.cholesky(damped, symmetrize_input=False)

        def iterate(chord: _Chord) -> _Chord:
            signed = signs * chord.residuals
            error = (signed if wide else transposed(signed)) + damping * chord.unknowns
            unknowns = chord.unknowns - jax.scipy.linalg.cho_solve((factor, True), error)
            change = stored(x + (transposed(unknowns) if wide else unknowns)) - x
            new = residuals(x + change)
            decrease = matmul(signs * (start - new), start + new)
            # |r|² − |r + Jδ|² = |Jδ|² + 2λ|δ|², from what the first iteration has at hand.
            rest, length = error + damping * unknowns, damping * matmul(change, change)
            linear = matmul(rest, rest) + 2 * length if wide else length - matmul(error, change)
            linear = jnp.where(jnp.any(change != 0), linear, 0)
            predicted = jnp.where(chord.iterations == 0, linear, chord.predicted)
            better = (decrease > chord.decrease) & jnp.isfinite(decrease)
            iterations, setbacks = chord.iterations + 1, chord.setbacks + ~better
            done = (
                ~jnp.isfinite(decrease)
                | (jnp.abs(predicted) <= rounding)
                | (decrease > 0.9 * predicted)
                | (jnp.abs(decrease - chord.decrease) < 0.02 * decrease)
                | (setbacks >= _MOST_SETBACKS)
                | (iterations >= _MOST_ITERATIONS)
            )
            change = jnp.where(better, change, chord.change)
            decrease = jnp.where(better, decrease, chord.decrease)
            return _Chord(unknowns, new, change, decrease, predicted, iterations, setbacks, done)

        return lax.while_loop(lambda chord: ~chord.done, iterate, varying_like(origin, x))

    def attempt(carry: tuple[Step, jax.Array, jax.Array]) -> tuple[Step, jax.Array, jax.Array]:
        last, attempts, _ = carry
        chord = solve(last.damping)
        accepted = chord.decrease > 0
        # A step too short to show in the loss says that the damping is too high, if anything.
        unseen = jnp.abs(chord.predicted) <= rounding
        raised = jnp.power(3 + zero, attempts + 1)
        factor = jnp.where(unseen, 0.1, jnp.where(accepted, _damping_factor(chord), raised))
        result = Step(
            jnp.where(accepted, chord.change, 0),
            last.damping * factor,
            last.evaluations + chord.iterations,
            accepted,
        )
        return result, attempts + 1, accepted | unseen | (attempts + 1 >= _MOST_ATTEMPTS)

    # The trace bounds every eigenvalue, so the first step is short along all of them.
    first = jnp.where(damping > 0, jnp.clip(damping, eps**2 * trace, trace / eps), trace)
    hopeless = ~((trace > 0) & jnp.isfinite(trace + rounding))
    unmoved = Step(origin.change, jnp.where(hopeless, damping, first), none + 1, none > 0)
    carry = varying_like((unmoved, none, hopeless), x)
    return lax.while_loop(lambda carry: ~carry[2], attempt, carry)[0]


def _damping_factor(chord: _Chord) -> jax.Array:
    """Marquardt's rule, from the ratio of the true decrease to the predicted one."""
    ratio = chord.decrease / chord.predicted
    # A first iterate's shortfall is proportional to its length, so this one can grow a hundredfold.
    linear = (chord.iterations == 1) & (jnp.abs(1 - ratio) < 1e-3)
    lower = jnp.where(linear, 0.01, 1 / 3)
    return jnp.where(ratio > 0.75, lower, jnp.where(ratio > 0.3, 1, 2))
