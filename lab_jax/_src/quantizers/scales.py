"""The scales that minimise E = Σ d (q - w)² in each group, from magnitudes `|w|` and `d`.

`d` is shaped like the weights, or is the scalar 1. It is then never spread and summed: the compiler
would do that itself, one entry at a time, and take a minute over a large leaf.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from lab_jax._src.quantizers.grids import in_steps
from lab_jax._src.quantizers.groups import Groups, spread

Rounding: TypeAlias = Callable[[jax.Array, int], jax.Array]  # (|w| / scale, top code) -> code

_CANDIDATES = 24  # A cold start tries top levels from max|w| down to a 54th of it...
_CANDIDATES_PER_OCTAVE = 4
COLD_ROUNDS = 10  # ...and then alternates as often as the authors' code does at most.


def _divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Takes 0 / 0 for 0, but lets NaN through."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def normalized(d: jax.Array, groups: Groups) -> jax.Array:
    """Rescales each group's curvature to a maximum of 1; all zeros become all ones."""
    peak = spread(groups.max(d), d.shape)
    return jnp.where(peak == 0, 1, _divide(d, peak))


def weighted_mean(magnitude: jax.Array, d: jax.Array, groups: Groups) -> jax.Array:
    """Returns Σ d|w| / Σ d, the best scale for the codes ±1."""
    if not d.ndim:
        return groups.sum(magnitude) / groups.count(magnitude)
    return _divide(*groups.reduce(sums=[d * magnitude, d]))


def twn(magnitude: jax.Array, d: jax.Array, groups: Groups) -> tuple[jax.Array, jax.Array]:
    """Returns the best scale for the weights above 0.7 mean|w|, and that threshold."""
    threshold = 0.7 * groups.sum(magnitude) / groups.count(magnitude)
    kept = magnitude > spread(threshold, magnitude.shape)
    return weighted_mean(magnitude, jnp.where(kept, d, 0), groups), threshold


def exact_ternary(magnitude: jax.Array, d: jax.Array, groups: Groups) -> jax.Array:
    """Returns the best scale for the codes {0, ±1}, by sorting.

    Keeping the j largest weights gives E = Σ d w² - S_j² / D_j, with S and D the running sums of
    d|w| and d. The best j gives the scale S_j / D_j.
    """
    magnitude = groups.rows(magnitude)
    d = groups.rows(normalized(d, groups)) if d.ndim else jnp.ones_like(magnitude)
    peak = magnitude.max(1, keepdims=True)  # Without dividing by it, S² underflows.
    negated, d = jax.lax.sort((-_divide(magnitude, peak), d), num_keys=1, is_stable=False)
    sums = jnp.cumsum(-negated * d, 1)
    means = _divide(sums, jnp.cumsum(d, 1))
    best = jnp.take_along_axis(means, jnp.argmax(sums * means, 1, keepdims=True), 1)
    return groups.agree((best * peak).reshape(groups.shape))


def search(
    magnitude: jax.Array, d: jax.Array, groups: Groups, rounding: Rounding, top: int
) -> jax.Array:
    """Returns the best of a range of scales. Alternating from max|w| needs hundreds of rounds."""
    peak = groups.max(magnitude)
    relative = in_steps(magnitude, peak)

    def error(fraction: jax.Array) -> jax.Array:
        return groups.sum(d * (rounding(relative / fraction, top) * fraction - relative) ** 2)

    fractions = 2 ** (-jnp.arange(_CANDIDATES, dtype=peak.dtype) / _CANDIDATES_PER_OCTAVE) / top
    return peak * fractions[jnp.argmin(jax.lax.map(error, fractions), 0)]


def alternate(
    magnitude: jax.Array,
    d: jax.Array,
    groups: Groups,
    rounding: Rounding,
    top: int,
    *,
    start: jax.Array,
    rounds: int,
) -> jax.Array:
    """Alternates nearest codes b and the scale Σ d b|w| / Σ d b²; neither can raise E."""

    def improve(_: int, scale: jax.Array) -> jax.Array:
        code = rounding(in_steps(magnitude, scale), top)
        sums = [d * code * magnitude, d * code * code]
        product, square, peak = groups.reduce(sums=sums, maxima=[magnitude])
        # A scale of 0, or one that the weights have fallen far below, would give zeros for ever.
        lost = (scale == 0) | (scale * top >= 2 * peak)
        return jnp.where(lost, peak / top, _divide(product, square))

    return improve(0, start) if rounds == 1 else jax.lax.fori_loop(0, rounds, improve, start)
