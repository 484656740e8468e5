"""The quantization rules: each fits a grid to weights `w` with curvature `d`."""

import abc
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from _lossax.trees import is_floating, wide_dtype
from lab_jax._src.quantizers import grids, scales
from lab_jax._src.quantizers.grids import Alphabet, Grid
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.sharing import Axes, Sharing
from lab_jax._src.sharding import across_devices, on_auto_axes

# Up to this many weights, sorting a leaf at every step costs well under a millisecond on a CPU.
_SORT_LIMIT = 4096

# optax can move a parameter p to its level q only as `p + (q - p)`. In float32 that is exactly q
# if both have 16 significant bits and lie within a factor of 128.
LEVEL_BITS = 16
# A narrower update needs two bits more than the scale to flip a sign while the scale doubles.
_HEADROOM_BITS = 2


class Problem(NamedTuple):
    """What a rule fits a grid to."""

    w: jax.Array
    d: jax.Array
    groups: Groups


@dataclasses.dataclass(frozen=True)
class Quantizer(abc.ABC):
    """A rule from `binary`, `ternary`, `twn` or `multibit`."""

    sharing: Sharing

    def __call__(self, w: ArrayLike, d: ArrayLike = 1.0) -> jax.Array:
        """Returns the quantized weights, given a curvature `d >= 0` that broadcasts to `w`.

        Unless the rule has `channel_axis`, the last axis of `w` has the output units.
        """
        w = jnp.asarray(w)
        if not is_floating(w) or not w.size:
            raise ValueError(
                f"`w` must be a floating array that is not empty; got {jax.typeof(w)}."
            )
        d = jnp.asarray(d)
        pairs = zip(d.shape[::-1], w.shape[::-1], strict=False)
        if d.ndim > w.ndim or any(ours not in (1, theirs) for ours, theirs in pairs):
            raise ValueError(f"`d` must broadcast to the shape {w.shape} of `w`; got {d.shape}.")
        groups = self.sharing.groups(w.shape, Axes.plain(w.ndim))
        groups = across_devices(groups, w, "`w`", self.sharing.axis_name)
        grid = fit(self, groups, w.dtype, w.astype(wide_dtype(w)), d, None)
        return grids.project(grid, groups, w.astype(wide_dtype(w)), w.dtype)

    def round_scale(self, scale: jax.Array, alphabet: Alphabet, dtype: DTypeLike) -> jax.Array:
        """Rounds a scale for storage, and so that updates of `dtype` can reach its levels."""
        stored = self.sharing.stored_dtype(scale.dtype)
        code_bits = max((code // (code & -code)).bit_length() for code in alphabet if code > 0)
        level_bits = LEVEL_BITS - (code_bits if code_bits > 1 else 0)
        fraction_bits = min(
            level_bits - 1, jnp.finfo(dtype).nmant - _HEADROOM_BITS, jnp.finfo(stored).nmant
        )
        # XLA may skip a cast that a wider one follows, so the value must fit before it is cast.
        scale = jax.lax.reduce_precision(scale, jnp.finfo(scale.dtype).nexp, fraction_bits)
        if stored == jnp.float16:
            least = float(jnp.finfo(stored).smallest_subnormal)
            scale = jnp.round(scale / least) * least
        return scale.astype(stored)

    @abc.abstractmethod
    def solve(self, problem: Problem, dtype: DTypeLike, previous: Grid | None) -> Grid:
        """Returns the grid for parameters of `dtype`, going on from the last step's if given."""


# Compiled, so that eager callers pay for one program a shape rather than for each operation.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def fit(
    rule: Quantizer,
    groups: Groups,
    dtype: DTypeLike,
    w: jax.Array,
    d: ArrayLike,
    previous: Grid | None,
) -> Grid:
    """Returns a rule's grid for wide weights that will be stored as `dtype`."""

    def solve(w: jax.Array, d: jax.Array, previous: Grid | None) -> Grid:
        if not d.ndim:
            return rule.solve(Problem(w, jnp.ones((), w.dtype), groups), dtype, previous)
        # The zeros give `d` the type of `w` inside `shard_map`.
        d = jnp.zeros_like(w) + jnp.broadcast_to(d, w.shape)
        if previous is None:  # A caller's own `d` may be tiny enough for d|w| to underflow.
            d = scales.normalized(d, groups)
        return rule.solve(Problem(w, d, groups), dtype, previous)

    return on_auto_axes(solve, PartitionSpec(), w, jnp.asarray(d, w.dtype), previous)


@dataclasses.dataclass(frozen=True)
class Binary(Quantizer):
    scaled: bool

    def solve(self, problem: Problem, dtype: DTypeLike, previous: Grid | None) -> Grid:
        w, d, groups = problem
        scale = jnp.ones(groups.shape, w.dtype)
        if self.scaled:
            scale = scales.weighted_mean(jnp.abs(w), d, groups)
        return grids.BinaryGrid(self.round_scale(scale, (1,), dtype))


@dataclasses.dataclass(frozen=True)
class Twn(Quantizer):
    def solve(self, problem: Problem, dtype: DTypeLike, previous: Grid | None) -> Grid:
        w, _, groups = problem
        scale, threshold = scales.twn(jnp.abs(w), jnp.ones((), w.dtype), groups)
        return grids.TernaryGrid(self.round_scale(scale, (1,), dtype), threshold)


@dataclasses.dataclass(frozen=True)
class Ternary(Quantizer):
    exact: bool | None
    two_scales: bool
    rounds: int

    def solve(self, problem: Problem, dtype: DTypeLike, previous: Grid | None) -> Grid:
        def side(magnitude: jax.Array, field: str) -> jax.Array:
            start = None if previous is None else getattr(previous, field).astype(w.dtype)
            return self.round_scale(self._scale(problem._replace(w=magnitude), start), (1,), dtype)

        w = problem.w
        if not self.two_scales:
            scale = side(jnp.abs(w), "scale")
            return grids.TernaryGrid(scale, scale.astype(w.dtype) / 2)
        return grids.TwoScaleGrid(
            side(jnp.maximum(w, 0), "scale"), side(jnp.maximum(-w, 0), "negative_scale")
        )

    def _scale(self, problem: Problem, start: jax.Array | None) -> jax.Array:
        affordable = start is None or problem.w.size * problem.groups.shards <= _SORT_LIMIT
        if affordable if self.exact is None else self.exact:
            return scales.exact_ternary(*problem)
        rounds = self.rounds
        if start is None:
            start, rounds = scales.twn(*problem)[0], max(rounds, scales.COLD_ROUNDS)
        return scales.repeat(functools.partial(scales.alternate, *problem, (0, 1)), start, rounds)


@dataclasses.dataclass(frozen=True)
class Multibit(Quantizer):
    bits: int
    kind: type[grids.LinearGrid]
    rounds: int

    def solve(self, problem: Problem, dtype: DTypeLike, previous: Grid | None) -> Grid:
        steps = np.arange(2 ** (self.bits - 1) - 1, dtype=np.int32)
        magnitudes = jnp.asarray(2**steps if self.kind is grids.LogGrid else steps + 1)
        alphabet = self.kind(magnitudes, magnitudes, magnitudes).alphabet()
        if not issubclass(self.kind, grids.FullGrid):
            problem, alphabet = problem._replace(w=jnp.abs(problem.w)), alphabet[len(steps) :]
        if isinstance(previous, grids.LinearGrid):
            start, rounds = previous.fitted, self.rounds
        else:
            start = scales.search(*problem, alphabet)
            rounds = max(self.rounds, scales.cold_rounds(problem.groups))
        improve = functools.partial(scales.alternate, *problem, alphabet)
        fitted = scales.repeat(improve, start, rounds)
        return self.kind(self.round_scale(fitted, alphabet, dtype), fitted, magnitudes)


@dataclasses.dataclass(frozen=True)
class ZeroPoint(Quantizer):
    bits: int
    rounds: int

    def solve(self, problem: Problem, dtype: DTypeLike, previous: Grid | None) -> Grid:
        top = 2**self.bits - 1
        if isinstance(previous, grids.OffsetGrid):
            start = previous.fitted, previous.offset.astype(problem.w.dtype)
            rounds = self.rounds
        else:
            start = scales.search_with_offset(*problem, top)
            rounds = max(self.rounds, scales.cold_rounds(problem.groups))
        improve = functools.partial(scales.alternate_with_offset, *problem, top)
        fitted, offset = scales.repeat(improve, start, rounds)
        scale, offset = (self.round_scale(x, (top,), dtype) for x in (fitted, offset))
        return grids.OffsetGrid(scale, offset, fitted, jnp.arange(1, top + 1, dtype=jnp.int32))
