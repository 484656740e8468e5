"""The scales that minimise E = Σ d (q - w)² in each group.

`d` is shaped like the weights, or is the scalar 1. It is then never spread and summed: the compiler
would do that itself, one entry at a time, and take a minute over a large leaf.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from lab_jax._src.quantizers.grids import divide, nearest
from lab_jax._src.quantizers.groups import Groups

T = TypeVar("T")

_CANDIDATES = 24  # A search tries top levels from max|w| down to a 54th of it.
_CANDIDATES_PER_OCTAVE = 4
# In a group this small, E has many local minima, as levels happen to meet weights. So a finer
# search follows, over a quarter of an octave either way, and alternating then adds little.
_SMALL_GROUP = 256
_FINE_CANDIDATES = 12
COLD_ROUNDS = 10  # Alternations from a cold start: the most that the authors' code takes.


def cold_rounds(groups: Groups) -> int:
    """Returns the alternations that follow a search."""
    return 2 if groups.size <= _SMALL_GROUP else COLD_ROUNDS


def normalized(d: jax.Array, groups: Groups) -> jax.Array:
    """Rescales each group's curvature to a maximum of 1; all zeros become all ones."""
    peak = groups.spread(groups.max(d))
    return jnp.where(peak == 0, 1, divide(d, peak))


def weighted_mean(x: jax.Array, d: jax.Array, groups: Groups) -> jax.Array:
    """Returns Σ d x / Σ d. For x = |w| that is the best scale for the codes ±1."""
    if not d.ndim:
        return groups.sum(x) / groups.count()
    return divide(*groups.reduce(sums=[d * x, d]))


def twn(magnitude: jax.Array, d: jax.Array, groups: Groups) -> tuple[jax.Array, jax.Array]:
    """Returns the best scale for the weights above 0.7 mean|w|, and that threshold."""
    threshold = 0.7 * groups.sum(magnitude) / groups.count()
    kept = magnitude > groups.spread(threshold)
    return weighted_mean(magnitude, jnp.where(kept, d, 0), groups), threshold


def exact_ternary(magnitude: jax.Array, d: jax.Array, groups: Groups) -> jax.Array:
    """Returns the best scale for the codes {0, ±1}, by sorting.

    Keeping the j largest weights gives E = Σ d w² - S_j² / D_j, with S and D the running sums of
    d|w| and d. The best j gives the scale S_j / D_j.
    """
    magnitude = groups.rows(magnitude)
    d = groups.rows(normalized(d, groups)) if d.ndim else jnp.ones_like(magnitude)
    peak = magnitude.max(1, keepdims=True)  # Without dividing by it, S² underflows.
    negated, d = jax.lax.sort((-divide(magnitude, peak), d), num_keys=1, is_stable=False)
    sums = jnp.cumsum(-negated * d, 1)
    means = divide(sums, jnp.cumsum(d, 1))
    best = jnp.take_along_axis(means, jnp.argmax(sums * means, 1, keepdims=True), 1)
    return groups.agree((best * peak).reshape(groups.shape))


def _best_share(
    rounded: Callable[[jax.Array], jax.Array], x: jax.Array, d: jax.Array, groups: Groups
) -> jax.Array:
    """Returns the share s of each group's range for which `rounded(s)` is nearest to `x`."""

    def best(centre: jax.Array, octaves: jax.Array) -> jax.Array:
        shares = 2**octaves
        error = lambda share: groups.sum(d * (rounded(centre * share) - x) ** 2)
        return shares[jnp.argmin(jax.lax.map(error, shares), 0)]

    # The largest of n weights is at most √n times their root mean square.
    count = min(_CANDIDATES, 1 + math.ceil(_CANDIDATES_PER_OCTAVE * math.log2(groups.size) / 2))
    share = best(jnp.ones((), x.dtype), -jnp.arange(count, dtype=x.dtype) / _CANDIDATES_PER_OCTAVE)
    if groups.size > _SMALL_GROUP:
        return share
    steps = jnp.arange(_FINE_CANDIDATES, dtype=x.dtype) * 2 / _FINE_CANDIDATES - 1
    return share * best(groups.spread(share), steps / _CANDIDATES_PER_OCTAVE)


def search(w: jax.Array, d: jax.Array, groups: Groups, alphabet: Sequence[int]) -> jax.Array:
    """Returns the best of a range of scales. Alternating from max|w| needs hundreds of rounds.

    With negative codes, the scale's sign puts the weight of largest magnitude at the lowest code.
    """
    top, peak = alphabet[-1], groups.max(w)
    if alphabet[0] < 0:
        low = groups.max(-w)
        top, peak = -alphabet[0], jnp.where(peak > low, -peak, low)
    relative = divide(w, groups.spread(peak)) * top
    rounded = lambda share: nearest(relative / share, alphabet) * share
    return peak * _best_share(rounded, relative, d, groups) / top


def repeat(improve: Callable[[T], T], start: T, rounds: int) -> T:
    """Applies a function so many times."""
    return (
        improve(start)
        if rounds == 1
        else jax.lax.fori_loop(0, rounds, lambda _, x: improve(x), start)
    )


def alternate(
    w: jax.Array, d: jax.Array, groups: Groups, alphabet: Sequence[int], scale: jax.Array
) -> jax.Array:
    """Takes the nearest codes b, and then the scale Σ d b w / Σ d b². Neither can raise E."""
    code, top = nearest(divide(w, groups.spread(scale)), alphabet), alphabet[-1]
    product, square, peak = groups.reduce(sums=[d * code * w, d * code * code], maxima=[jnp.abs(w)])
    # A scale of 0, or one that the weights have fallen far below, would give zeros for ever.
    lost = (scale == 0) | (jnp.abs(scale) * top >= 2 * peak)
    return jnp.where(lost, peak / top, divide(product, square))


def search_with_offset(
    w: jax.Array, d: jax.Array, groups: Groups, top: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the best scale and offset that shrink the range [min w, max w] toward the mean."""
    low, mean = -groups.max(-w), weighted_mean(w, d, groups)
    step = (groups.max(w) - low) / top
    relative, lowest = (
        divide(x - groups.spread(mean), groups.spread(step)) for x in (w, groups.spread(low))
    )
    rounded = lambda share: (nearest(relative / share - lowest, range(top + 1)) + lowest) * share
    share = _best_share(rounded, relative, d, groups)
    return step * share, mean + (low - mean) * share


def alternate_with_offset(
    w: jax.Array, d: jax.Array, groups: Groups, top: int, start: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Takes the nearest codes b, and then the regression line of w on b."""
    scale, offset = map(groups.spread, start)
    code = nearest(divide(w - offset, scale), range(top + 1))
    mean, mean_code = (weighted_mean(x, d, groups) for x in (w, code))
    centred = code - groups.spread(mean_code)
    sums = [d * centred * (w - groups.spread(mean)), d * centred * centred]
    product, square, high, low, most, least = groups.reduce(sums=sums, maxima=[w, -w, code, -code])
    lost = most + least < top / 2  # The weights use under half of the codes.
    slope = divide(product, square)
    return jnp.where(lost, (high + low) / top, slope), jnp.where(
        lost, -low, mean - slope * mean_code
    )
