"""The values that a quantized leaf may take: integer codes times a scale for each group.

A grid is a named tuple of small arrays, and its type says how weights are rounded. So the
optimizer's state describes itself to `pack` and `summary`, yet any checkpointer can store it.
`codes` needs a grid that broadcasts against the weights, from `spread`. Codes are computed as
floats, which lets a NaN weight show in the result.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from _lossax.model import Shape
from lab_jax._src.activations import sign
from lab_jax._src.quantizers.groups import Groups

Alphabet: TypeAlias = tuple[int, ...]  # The codes, in ascending order.


def divide(numerator: jax.Array, denominator: Any) -> jax.Array:
    """Takes 0 / 0 for 0, but lets NaN through."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def nearest(x: jax.Array, alphabet: Sequence[int]) -> jax.Array:
    """Rounds `x` to the nearest code; ties go to the lower one."""
    if alphabet[-1] - alphabet[0] < len(alphabet):
        return jnp.clip(jnp.ceil(x - 0.5), alphabet[0], alphabet[-1])
    code = jnp.clip(x, alphabet[0], alphabet[0])
    for low, high in itertools.pairwise(alphabet):
        code = jnp.where(x > (low + high) / 2, high, code)
    return code


def _symmetric_codes(w: jax.Array, scale: jax.Array, alphabet: Alphabet) -> jax.Array:
    code = nearest(divide(jnp.abs(w), scale), alphabet[len(alphabet) // 2 :])
    return jnp.where(w < 0, -code, code)


class BinaryGrid(NamedTuple):
    """The levels `scale * {-1, +1}`."""

    scale: jax.Array  # One per group.

    def alphabet(self) -> Alphabet:
        return (-1, 1)

    def codes(self, w: jax.Array) -> jax.Array:
        return sign(w)


class TernaryGrid(NamedTuple):
    """The levels `scale * {-1, 0, +1}`."""

    scale: jax.Array
    threshold: jax.Array  # Magnitudes up to this become 0.

    def alphabet(self) -> Alphabet:
        return (-1, 0, 1)

    def codes(self, w: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(w) <= self.threshold, 0, sign(w))


class TwoScaleGrid(NamedTuple):
    """The levels `{-negative_scale, 0, +scale}`."""

    scale: jax.Array
    negative_scale: jax.Array

    def alphabet(self) -> Alphabet:
        return (-1, 0, 1)

    def codes(self, w: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(w) <= Scales.of(self).of_codes(w) / 2, 0, sign(w))


class LinearGrid(NamedTuple):
    """The levels `scale * {0, ±1, ±2, ..., ±k}`."""

    scale: jax.Array
    fitted: jax.Array  # The scale before rounding, which would swallow its small changes.
    magnitudes: jax.Array  # The k positive codes, int32. The length is known while tracing.

    def alphabet(self) -> Alphabet:
        return tuple(range(-len(self.magnitudes), len(self.magnitudes) + 1))

    def codes(self, w: jax.Array) -> jax.Array:
        return _symmetric_codes(w, self.scale, self.alphabet())


class LogGrid(LinearGrid):
    """The levels `scale * {0, ±1, ±2, ±4, ..., ±2^(k-1)}`."""

    def alphabet(self) -> Alphabet:
        powers = [2**power for power in range(len(self.magnitudes))]
        return tuple(sorted([0, *powers, *(-power for power in powers)]))


class FullGrid(LinearGrid):
    """The levels `scale * {-k - 1, ..., k}`. The scale's sign turns the longer side either way."""

    def alphabet(self) -> Alphabet:
        return tuple(range(-len(self.magnitudes) - 1, len(self.magnitudes) + 1))

    def codes(self, w: jax.Array) -> jax.Array:
        return nearest(divide(w, self.scale), self.alphabet())


class NormalGrid(FullGrid):
    """k negative and k + 1 positive normal quantiles and 0, in 256ths of the largest: NF4."""

    def alphabet(self) -> Alphabet:
        k = len(self.magnitudes)
        last = 1 - (1 / (2 * k + 1) + 1 / (2 * k + 2)) / 4  # QLoRA's outermost probability.
        quantile = statistics.NormalDist().inv_cdf
        shares = [*np.linspace(1 - last, 0.5, k + 1), *np.linspace(0.5, last, k + 2)[1:]]
        return tuple(round(256 * quantile(share) / quantile(last)) for share in shares)


class OffsetGrid(NamedTuple):
    """The levels `scale * {0, 1, ..., k} + offset`."""

    scale: jax.Array
    offset: jax.Array
    fitted: jax.Array
    magnitudes: jax.Array

    def alphabet(self) -> Alphabet:
        return tuple(range(len(self.magnitudes) + 1))

    def codes(self, w: jax.Array) -> jax.Array:
        return nearest(divide(w - self.offset, self.scale), self.alphabet())


Grid: TypeAlias = BinaryGrid | TernaryGrid | TwoScaleGrid | LinearGrid | OffsetGrid


class Scales(NamedTuple):
    """The part of a grid that turns codes into levels."""

    scale: jax.Array
    negative_scale: jax.Array | None = None
    offset: jax.Array | None = None

    @classmethod
    def of(cls, grid: Any) -> "Scales":
        return cls(grid.scale, *(getattr(grid, field, None) for field in cls._fields[1:]))

    def of_codes(self, codes: jax.Array) -> jax.Array:
        """Returns the scale that applies to each code."""
        if self.negative_scale is None:
            return self.scale
        return jnp.where(codes < 0, self.negative_scale, self.scale)

    def levels(self, codes: jax.Array) -> jax.Array:
        """Returns scale * codes + offset, in the dtype of `codes`."""
        # No -0.0: it would not survive `p + (q - p)`, and exports are compared bit for bit.
        levels = jnp.where(codes == 0, 0, codes * self.of_codes(codes).astype(codes.dtype))
        return levels if self.offset is None else levels + self.offset.astype(codes.dtype)


def map_groups(fn: Callable[..., jax.Array], grid: Any, *others: Grid) -> Grid:
    """Applies a function to the fields that hold a value for each group."""
    fields = (field for field in grid._fields if field != "magnitudes")
    return grid._replace(**{f: fn(*(getattr(x, f) for x in (grid, *others))) for f in fields})


def with_scales(grid: Any, scales: Scales) -> Grid:
    """Returns the grid that rounds to the nearest of these levels."""
    values = scales._asdict() | {"fitted": scales.scale, "threshold": scales.scale / 2}
    fields = (field for field in grid._fields if field in values)
    return grid._replace(**{f: values[f].astype(getattr(grid, f).dtype) for f in fields})


def spread(grid: Grid, groups: Groups) -> Grid:
    """Returns the grid with fields that broadcast against the leaf."""
    return map_groups(groups.spread, grid)


def round_to(grid: Grid, w: jax.Array) -> jax.Array:
    """Rounds weights to a grid that broadcasts against them."""
    return Scales.of(grid).levels(grid.codes(w))


@functools.partial(jax.jit, static_argnums=(1, 3))
def project(grid: Grid, groups: Groups, w: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds a leaf to its grid."""
    return round_to(spread(grid, groups), w).astype(dtype)


class RaggedGrid(NamedTuple):
    """A grid in the state whose last blocks are short, so that its shape does not tell them."""

    grid: Grid
    block: jax.Array  # Booleans in the shape of a whole block, which is known while tracing.


def to_state(grid: Grid, groups: Groups) -> Grid | RaggedGrid:
    """Returns a leaf's entry in `LossAwareState.grids`."""
    return RaggedGrid(grid, jnp.zeros(groups.block, bool)) if groups.ragged else grid


def from_state(entry: Grid | RaggedGrid, shape: Shape) -> tuple[Grid, Groups]:
    """Undoes `to_state`, for a leaf of this shape."""
    if isinstance(entry, RaggedGrid):
        return entry.grid, Groups(shape, entry.block.shape)
    return entry, Groups.equal(shape, entry.scale.shape)


def is_grid(node: Any) -> bool:
    """Whether a node of `LossAwareState.grids` belongs to one leaf."""
    return isinstance(node, Grid | RaggedGrid)
