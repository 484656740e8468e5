"""The quantization rules: each fits a grid to weights `w` with curvature `d`."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from _lossax.checks import check_count
from _lossax.trees import is_floating, wide_dtype
from lab_jax._src.quantizers import grids, scales
from lab_jax._src.quantizers.grids import Grid, round_scale
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.sharding import on_auto_axes

# Up to this many weights, sorting a leaf at every step costs well under a millisecond on a CPU.
_SORT_LIMIT = 4096
_MAX_BITS = {"linear": 8, "log": 6}  # Beyond these, levels or codes no longer fit their types.


class Grouping(TypedDict, total=False):
    """The keyword arguments by which every quantizer is told which weights share a scale.

    By default a whole leaf shares one, as in the papers.

    Attributes:
        per_channel: One scale for each index of the last axis, Flax's output features.
        channel_axis: One scale for each index of this axis, or of these axes, instead. Use 0 for
            Equinox kernels and for layers stacked by `scan`, and `(0, -1)` for the channels
            of stacked layers.
        groups: `{axis: count}` cuts an axis into equal blocks: `{-1: 4}` for fused LSTM gates.
        axis_name: Inside `shard_map`, the mesh axes across which each group is split.
    """

    per_channel: bool
    channel_axis: int | Sequence[int]
    groups: Mapping[int, int]
    axis_name: Hashable


@dataclasses.dataclass(frozen=True)
class _Layout:
    cuts: tuple[tuple[int, int | None], ...]  # (axis, number of groups); None is one per index.
    axis_name: Hashable | None

    def groups(self, shape: tuple[int, ...]) -> Groups:
        counts: dict[int, int] = {}
        for axis, count in self.cuts:
            if not -len(shape) <= axis < len(shape) or axis % len(shape) in counts:
                raise ValueError(
                    f"`channel_axis` and `groups` must name distinct axes of the shape {shape}; "
                    f"got {[axis for axis, _ in self.cuts]}."
                )
            if count and shape[axis] % count:
                raise ValueError(
                    f"`groups` cannot cut axis {axis} of the shape {shape} into {count} equal "
                    "blocks. Give this leaf a quantizer of its own."
                )
            counts[axis % len(shape)] = count or shape[axis]
        return Groups(tuple(counts.get(axis, 1) for axis in range(len(shape))), self.axis_name)


def _layout(
    per_channel: bool = False,
    channel_axis: int | Sequence[int] | None = None,
    groups: Mapping[int, int] | None = None,
    axis_name: Hashable | None = None,
) -> _Layout:
    if channel_axis is None:
        channel_axis = -1 if per_channel else ()
    if not isinstance(groups, Mapping | None):
        raise TypeError(f"`groups` must map axes to counts, as in {{-1: 4}}; got {groups!r}.")
    for count in (groups or {}).values():
        check_count("groups", count)
    channels = [(int(axis), None) for axis in np.atleast_1d(channel_axis)]
    return _Layout((*channels, *(groups or {}).items()), axis_name)


@dataclasses.dataclass(frozen=True)
class Quantizer(abc.ABC):
    """A rule from `binary`, `ternary`, `twn` or `multibit`."""

    layout: _Layout

    def __call__(self, w: ArrayLike, d: ArrayLike = 1.0) -> jax.Array:
        """Returns the quantized weights, given a curvature `d >= 0` that broadcasts to `w`."""
        w = jnp.asarray(w)
        if not is_floating(w) or not w.size:
            raise ValueError(
                f"`w` must be a floating array that is not empty; got {jax.typeof(w)}."
            )
        d = jnp.asarray(d)
        pairs = zip(d.shape[::-1], w.shape[::-1], strict=False)
        if d.ndim > w.ndim or any(ours not in (1, theirs) for ours, theirs in pairs):
            raise ValueError(f"`d` must broadcast to the shape {w.shape} of `w`; got {d.shape}.")
        return _quantize(self, w, d)

    def fit(self, w: jax.Array, d: ArrayLike, dtype: DTypeLike, previous: Grid | None) -> Grid:
        """Returns the grid for wide weights that will be stored as `dtype`.

        Iterative rules go on from `previous`, the last step's grid, if there is one.
        """
        groups = self.layout.groups(w.shape)

        def fit(w: jax.Array, d: jax.Array, previous: Grid | None) -> Grid:
            if not d.ndim:
                return self._fit(w, jnp.ones((), w.dtype), groups, dtype, previous)
            # The zeros give `d` the type of `w` inside `shard_map`.
            d = jnp.zeros_like(w) + jnp.broadcast_to(d, w.shape)
            if previous is None:  # A caller's own `d` may be tiny enough for d|w| to underflow.
                d = scales.normalized(d, groups)
            return self._fit(w, d, groups, dtype, previous)

        return on_auto_axes(fit, PartitionSpec(), w, jnp.asarray(d, w.dtype), previous)

    @abc.abstractmethod
    def _fit(
        self, w: jax.Array, d: jax.Array, groups: Groups, dtype: DTypeLike, previous: Grid | None
    ) -> Grid: ...


@functools.partial(jax.jit, static_argnums=0)
def _quantize(quantizer: Quantizer, w: jax.Array, d: jax.Array) -> jax.Array:
    wide = w.astype(wide_dtype(w))
    return grids.project(quantizer.fit(wide, d, w.dtype, None), wide, w.dtype)


@dataclasses.dataclass(frozen=True)
class _Binary(Quantizer):
    scaled: bool

    def _fit(
        self, w: jax.Array, d: jax.Array, groups: Groups, dtype: DTypeLike, previous: Grid | None
    ) -> Grid:
        if not self.scaled:
            return grids.BinaryGrid(jnp.ones(groups.shape, w.dtype))
        scale = scales.weighted_mean(jnp.abs(w), d, groups)
        return grids.BinaryGrid(round_scale(scale, dtype))


@dataclasses.dataclass(frozen=True)
class _Twn(Quantizer):
    def _fit(
        self, w: jax.Array, d: jax.Array, groups: Groups, dtype: DTypeLike, previous: Grid | None
    ) -> Grid:
        scale, threshold = scales.twn(jnp.abs(w), jnp.ones((), w.dtype), groups)
        return grids.TernaryGrid(round_scale(scale, dtype), threshold)


@dataclasses.dataclass(frozen=True)
class _Ternary(Quantizer):
    exact: bool | None
    two_scales: bool
    rounds: int

    def _fit(
        self, w: jax.Array, d: jax.Array, groups: Groups, dtype: DTypeLike, previous: Grid | None
    ) -> Grid:
        def fit_scale(magnitude: jax.Array, start: jax.Array | None) -> jax.Array:
            return round_scale(self._scale(magnitude, d, groups, start), dtype)

        start = None if previous is None else previous.scale
        if not self.two_scales:
            scale = fit_scale(jnp.abs(w), start)
            return grids.TernaryGrid(scale, scale / 2)
        negative_start = None if previous is None else grids.negative_scale(previous)
        return grids.TwoScaleGrid(
            fit_scale(jnp.maximum(w, 0), start), fit_scale(jnp.maximum(-w, 0), negative_start)
        )

    def _scale(
        self, magnitude: jax.Array, d: jax.Array, groups: Groups, start: jax.Array | None
    ) -> jax.Array:
        affordable = start is None or magnitude.size * groups.shards <= _SORT_LIMIT
        if affordable if self.exact is None else self.exact:
            return scales.exact_ternary(magnitude, d, groups)
        rounds = self.rounds
        if start is None:
            start, _ = scales.twn(magnitude, d, groups)
            rounds = max(rounds, scales.COLD_ROUNDS)
        return scales.alternate(
            magnitude, d, groups, grids.nearest_integer, 1, start=start, rounds=rounds
        )


@dataclasses.dataclass(frozen=True)
class _Multibit(Quantizer):
    bits: int
    spacing: str
    rounds: int

    def _fit(
        self, w: jax.Array, d: jax.Array, groups: Groups, dtype: DTypeLike, previous: Grid | None
    ) -> Grid:
        steps = np.arange(2 ** (self.bits - 1) - 1, dtype=np.int32)
        linear = self.spacing == "linear"
        magnitudes = steps + 1 if linear else 2**steps
        rounding = grids.nearest_integer if linear else grids.nearest_power
        problem = (jnp.abs(w), d, groups, rounding, int(magnitudes[-1]))
        if isinstance(previous, grids.LinearGrid | grids.LogGrid):
            start, rounds = previous.fitted, self.rounds
        else:
            start, rounds = scales.search(*problem), max(self.rounds, scales.COLD_ROUNDS)
        fitted = scales.alternate(*problem, start=start, rounds=rounds)
        scale = round_scale(fitted, dtype, code_bits=self.bits - 1 if linear else 0)
        grid = grids.LinearGrid if linear else grids.LogGrid
        return grid(scale, fitted, jnp.asarray(magnitudes))


def binary(*, scaled: bool = True, **grouping: Unpack[Grouping]) -> Quantizer:
    """Returns the one-bit rule q = α sign(w), with α = Σ d|w| / Σ d in each group.

    This minimises Σ d (q - w)². A constant `d` gives binary weight networks (BWN).

    Args:
        scaled: False fixes α = 1, as in BinaryConnect.
        **grouping: `per_channel`, `channel_axis`, `groups` and `axis_name` say which
            weights share a scale; see `Grouping`.

    Examples:
        >>> w, d = jnp.array([0.75, -0.5, 0.25, -0.125]), jnp.array([1.0, 3.0, 2.0, 2.0])
        >>> binary()(w, d).tolist()
        [0.375, -0.375, 0.375, -0.375]

    References:
        Hou, Yao and Kwok, Loss-aware Binarization of Deep Networks, ICLR 2017.
    """
    return _Binary(_layout(**grouping), scaled)


def ternary(
    *,
    exact: bool | None = None,
    two_scales: bool = False,
    rounds: int = 1,
    **grouping: Unpack[Grouping],
) -> Quantizer:
    """Returns the rule that minimises Σ d (q - w)² over the levels {-α, 0, +α} (LAT).

    Args:
        exact: True sorts the weights at every step and finds the global minimum, which is slow
            for large leaves. False alternates between the codes and the scale, from TWN's codes
            at first and then from the last step's scale. By default the rule is exact when called
            directly, at the start of training and for leaves of up to 4,096 weights; larger
            leaves follow that minimum by alternating.
        two_scales: Fit the negative and the positive level separately (LAT2).
        rounds: Alternations in a training step, each a pass over the weights. The authors allow
            10; one keeps up, because the weights change little in a step.
        **grouping: Which weights share a scale; see `Grouping`.

    Examples:
        >>> w, d = jnp.array([1.0, -0.5, 0.125, -0.125]), jnp.array([1.0, 3.0, 2.0, 2.0])
        >>> ternary()(w, d).tolist()
        [0.625, -0.625, 0.0, 0.0]
        >>> ternary(two_scales=True)(w, d).tolist()
        [1.0, -0.5, 0.0, 0.0]

    References:
        Hou and Kwok, Loss-aware Weight Quantization of Deep Networks, ICLR 2018.
    """
    check_count("rounds", rounds)
    return _Ternary(_layout(**grouping), exact, two_scales, rounds)


def twn(**grouping: Unpack[Grouping]) -> Quantizer:
    """Returns the rule of ternary weight networks, a baseline that ignores the curvature.

    Magnitudes up to 0.7 mean|w| become 0, and the others their mean.

    Examples:
        >>> twn()(jnp.array([1.0, -0.5, 0.125, -0.125])).tolist()
        [0.75, -0.75, 0.0, 0.0]
    """
    return _Twn(_layout(**grouping))


def multibit(
    bits: int,
    spacing: Literal["linear", "log"] = "linear",
    *,
    rounds: int = 1,
    **grouping: Unpack[Grouping],
) -> Quantizer:
    """Returns the rule that lowers Σ d (q - w)² over 2^bits - 1 levels (LAQ).

    It alternates between the nearest codes and the least-squares scale, which finds a local
    minimum. The authors' code keeps the ternary formula for the scale, which is not the minimiser,
    and starts from max|w|; this starts from the best of 24 scales.

    Args:
        bits: Up to 8 with linear spacing, or 6 with logarithmic. One bit gives `binary`, and
            two give `ternary`.
        spacing: With k = 2^(bits-1) - 1, `"linear"` has the codes {0, ±1, ±2, ..., ±k} and
            `"log"` has {0, ±1, ±2, ±4, ..., ±2^(k-1)}.
        rounds: Alternations in a training step, starting from the last step's scale.
        **grouping: Which weights share a scale; see `Grouping`.

    Examples:
        >>> multibit(3)(jnp.array([0.75, -0.5, 0.25, 0.01])).tolist()
        [0.75, -0.5, 0.25, 0.0]

    References:
        Hou and Kwok, Loss-aware Weight Quantization of Deep Networks, ICLR 2018.
    """
    check_count("bits", bits)
    check_count("rounds", rounds)
    if spacing not in _MAX_BITS:
        raise ValueError(f'`spacing` must be "linear" or "log"; got {spacing!r}.')
    if bits > _MAX_BITS[spacing]:
        raise ValueError(
            f"`bits` must be at most {_MAX_BITS[spacing]} with {spacing} spacing; got {bits}."
        )
    if bits == 1:
        return binary(**grouping)
    if bits == 2:
        return ternary(rounds=rounds, **grouping)
    return _Multibit(_layout(**grouping), int(bits), spacing, rounds)
