"""Exact binomial draws from two random words, with no rejection loop.

A binomial draw counts how many of n uniform numbers fall below p. Split p at the grid point
p0 just under it. The count below p0 comes from a precomputed alias table, in one look-up. Each
of the other numbers then lies below p with probability (p - p0) / (1 - p0). The grid is so fine
that fewer than one does on average, so a dozen terms invert that second count's distribution.
Every probability is right to float32 rounding, or to about 2**-32 where that is larger.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from rbm_jax._src.sampling.bits import random_words, uniform

_COLUMNS = 256  # A table entry packs a 24-bit threshold above an 8-bit alias.
_TERMS = 12  # The second count exceeds this with probability under 1e-10.
_GROUP = 16  # Trials in one inversion, where their number is traced.


def binomial(key: jax.Array, n: int | jax.Array, logits: jax.Array) -> jax.Array:
    """Draws float32 counts of successes in `n` trials of probability `sigmoid(logits)`.

    A traced `n` has no table, and costs time in proportion.
    """
    # Counting the rarer outcome keeps the precision of probabilities close to 1.
    p = jax.nn.sigmoid(-jnp.abs(logits)).astype(jnp.float32)
    count = _count(key, n, p) if isinstance(n, int) else _count_in_groups(key, n, p)
    return jnp.where(logits > 0, n - count, count).astype(jnp.float32)


def log_choose(n: int, k: jax.Array) -> jax.Array:
    """log C(n, k) for real k in [0, n].

    A difference of `gammaln`s loses digits to cancellation, since log n! is far larger than the
    result. This shifts both factorials up by 7, where Stirling's series is good to 1e-12, and
    cancels their leading terms by hand.
    """
    total = n + 16
    constant = math.lgamma(n + 1) - (total - 8) * math.log(total) + total - math.log(2 * math.pi)

    def stirling(z: jax.Array) -> jax.Array:
        r = 1 / z**2
        series = 1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))
        return (z - 0.5) * jnp.log(z / total) + z * r * series

    shift = math.prod((k + j) * (n - k + j) / total for j in range(1, 8))
    return constant + jnp.log(shift) - stirling(k + 8) - stirling(n - k + 8)


def _count(key: jax.Array, n: int, p: jax.Array) -> jax.Array:
    if n < _COLUMNS:
        first, second = random_words(key, p.shape)
        row = jnp.floor(p * _grid(n))
        p0 = row / _grid(n)
        coarse = _look_up(first, n, row)
        return coarse + _invert(uniform(second), n - coarse, (p - p0) / (1 - p0), min(n, _TERMS))
    # More trials than a table holds: add up independent draws.
    whole, rest = divmod(n, _COLUMNS - 1)
    keys = jax.random.split(key, whole + 1)
    add = lambda count, key: (count + _count(key, _COLUMNS - 1, p), None)
    return jax.lax.scan(add, _count(keys[0], rest, p), keys[1:])[0]


def _count_in_groups(key: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    def add(group: jax.Array, count: jax.Array) -> jax.Array:
        u = uniform(random_words(jax.random.fold_in(key, group), p.shape)[0])
        trials = jnp.minimum(n - _GROUP * group, _GROUP).astype(p.dtype)
        return count + _invert(u, trials, p, _GROUP)

    return jax.lax.fori_loop(0, jnp.ceil(n / _GROUP).astype(jnp.int32), add, 0 * p)


def _grid(n: int) -> int:
    """Grid points per unit of probability: a power of two, so that `p - p0` is exact."""
    return 1 << n.bit_length()


def _look_up(bits: jax.Array, n: int, row: jax.Array) -> jax.Array:
    index = row.astype(jnp.uint32) * _COLUMNS + bits % _COLUMNS
    sharding = jax.typeof(index).sharding
    explicit = sharding if any(sharding.spec) else None  # A gather cannot infer such an axis.
    entry = jnp.asarray(_alias_table(n)).at[index].get(mode="clip", out_sharding=explicit)
    keep = bits // _COLUMNS < entry // _COLUMNS
    return (jnp.where(keep, index, entry) % _COLUMNS).astype(jnp.float32)


def _invert(u: jax.Array, trials: jax.Array, p: jax.Array, terms: int) -> jax.Array:
    """Inverts the survival function, whose small values float32 resolves well."""
    odds = p / (1 - p)
    masses = [jnp.exp(trials * jnp.log1p(-p))]
    for k in range(terms):
        masses.append(masses[-1] * (odds * (trials - k) * (1 / (k + 1))))
    tail = count = 0 * p  # Not `zeros_like`: a NaN probability must give a NaN draw.
    for mass in masses[:0:-1]:
        tail += mass
        count += u < tail
    return count


@functools.cache
def _alias_table(n: int) -> np.ndarray:
    """One row of Walker's aliases for each grid point from 0 to 1/2, flattened."""
    k = np.arange(n + 1)
    p0 = np.arange(_grid(n) // 2 + 1)[:, None] / _grid(n)
    ways = np.array([float(math.comb(n, i)) for i in k])
    weights = np.zeros((len(p0), _COLUMNS), np.int64)
    weights[:, : n + 1] = np.rint(2.0**32 * ways * p0**k * (1 - p0) ** (n - k))
    weights[np.arange(len(p0)), weights.argmax(1)] += 2**32 - weights.sum(1)
    return np.array([_alias_row(row.tolist()) for row in weights], np.uint32).ravel()


def _alias_row(weights: list[int]) -> list[int]:
    """Vose's construction, on integers that sum to 2**32 so that nothing is rounded."""
    capacity = 2**32 // _COLUMNS
    entries = list(range(_COLUMNS))  # A full column is its own alias.
    light = [k for k, weight in enumerate(weights) if weight < capacity]
    heavy = [k for k, weight in enumerate(weights) if weight >= capacity]
    while light:
        k, donor = light.pop(), heavy[-1]
        entries[k] = weights[k] * _COLUMNS + donor
        weights[donor] -= capacity - weights[k]
        if weights[donor] < capacity:
            light.append(heavy.pop())
    return entries
