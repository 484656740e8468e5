"""The values that a quantized leaf may take: integer codes times a scale for each group.

A grid is a named tuple of small arrays, and its type says how weights are rounded. So the
optimizer's state describes itself to `pack` and `summary`, yet any checkpointer can store it.
Codes are computed as floats, which lets a NaN weight show in the result.
"""

import functools
import itertools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lab_jax._src.activations import sign
from lab_jax._src.quantizers.groups import spread

# `p + (q - p)` is exactly `q` in float32 if both have 16 significant bits and lie within a
# factor of 128, and optax can move the parameters in no other way.
LEVEL_BITS = 16


def round_scale(scale: jax.Array, dtype: DTypeLike, code_bits: int = 0) -> jax.Array:
    """Rounds a scale to fit `dtype`, and its products with the codes to fit `LEVEL_BITS`."""
    mantissa_bits = min(LEVEL_BITS - code_bits - 1, jnp.finfo(dtype).nmant)
    return jax.lax.reduce_precision(scale, jnp.finfo(scale.dtype).nexp, mantissa_bits)


def in_steps(magnitude: jax.Array, scale: jax.Array) -> jax.Array:
    """Divides by each group's scale, which is 0 only for a group of zeros."""
    return magnitude / spread(jnp.where(scale == 0, 1, scale), magnitude.shape)


def nearest_integer(x: jax.Array, top: int) -> jax.Array:
    """Rounds `x >= 0` to one of 0, 1, 2, ..., `top`; ties go toward zero."""
    return jnp.clip(jnp.ceil(x - 0.5), 0, top)


def nearest_power(x: jax.Array, top: int) -> jax.Array:
    """Rounds `x >= 0` to one of 0, 1, 2, 4, ..., `top`; ties go toward zero."""
    # Rounding log2(x) would put the boundaries at geometric means, which are not nearest.
    code = nearest_integer(x, 1)
    for low, high in itertools.pairwise(2**power for power in range(top.bit_length())):
        code = jnp.where(x > (low + high) / 2, high, code)
    return code


def _signed(code: jax.Array, w: jax.Array) -> jax.Array:
    # No -0.0: it would not survive `p + (q - p)`, and exports are compared bit for bit.
    return jnp.where((w < 0) & (code > 0), -code, code)


class BinaryGrid(NamedTuple):
    """The levels `scale * {-1, +1}`."""

    scale: jax.Array  # One per group; float32 or wider, as in every grid.

    def alphabet(self) -> tuple[int, ...]:
        return (-1, 1)

    def codes(self, w: jax.Array) -> jax.Array:
        return sign(w)


class TernaryGrid(NamedTuple):
    """The levels `scale * {-1, 0, +1}`."""

    scale: jax.Array
    threshold: jax.Array  # One per group: magnitudes up to this become 0.

    def alphabet(self) -> tuple[int, ...]:
        return (-1, 0, 1)

    def codes(self, w: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(w) <= spread(self.threshold, w.shape), 0, sign(w))


class TwoScaleGrid(NamedTuple):
    """The levels `{-negative_scale, 0, +scale}`."""

    scale: jax.Array
    negative_scale: jax.Array

    def alphabet(self) -> tuple[int, ...]:
        return (-1, 0, 1)

    def codes(self, w: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(w) <= scale_of(w, self.scale, self.negative_scale) / 2, 0, sign(w))


class LinearGrid(NamedTuple):
    """The levels `scale * {0, ±1, ±2, ..., ±k}`."""

    scale: jax.Array
    fitted: jax.Array  # The scale before rounding, which would swallow its small changes.
    magnitudes: jax.Array  # The k positive codes, int32. The length is known while tracing.

    def alphabet(self) -> tuple[int, ...]:
        return tuple(range(-len(self.magnitudes), len(self.magnitudes) + 1))

    def codes(self, w: jax.Array) -> jax.Array:
        return _signed(nearest_integer(in_steps(jnp.abs(w), self.scale), self.alphabet()[-1]), w)


class LogGrid(NamedTuple):
    """The levels `scale * {0, ±1, ±2, ±4, ..., ±2^(k-1)}`; the fields are `LinearGrid`'s."""

    scale: jax.Array
    fitted: jax.Array
    magnitudes: jax.Array

    def alphabet(self) -> tuple[int, ...]:
        powers = [2**power for power in range(len(self.magnitudes))]
        return tuple(sorted([0, *powers, *(-power for power in powers)]))

    def codes(self, w: jax.Array) -> jax.Array:
        return _signed(nearest_power(in_steps(jnp.abs(w), self.scale), self.alphabet()[-1]), w)


Grid: TypeAlias = BinaryGrid | TernaryGrid | TwoScaleGrid | LinearGrid | LogGrid


def negative_scale(grid: Grid) -> jax.Array | None:
    """Returns the scale of the negative codes if they have their own."""
    return grid.negative_scale if isinstance(grid, TwoScaleGrid) else None


def scale_of(x: jax.Array, scale: jax.Array, negative: jax.Array | None) -> jax.Array:
    """Returns the scale that applies to each weight or code, ready to broadcast."""
    if negative is None:
        return spread(scale, x.shape)
    return jnp.where(x < 0, spread(negative, x.shape), spread(scale, x.shape))


@functools.partial(jax.jit, static_argnums=2)
def project(grid: Grid, w: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds weights to the grid."""
    return (grid.codes(w) * scale_of(w, grid.scale, negative_scale(grid))).astype(dtype)
