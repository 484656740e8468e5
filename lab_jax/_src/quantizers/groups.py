"""Groups of weights that share a scale.

A leaf's scales form an array with as many axes as the leaf. An axis of length `g` there cuts
the leaf's axis into `g` equal blocks: 1 shares a scale along it, and the full length gives each
index its own. So the shape of the scales says all there is to know about the groups.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

_LONGEST_FOLD = 8  # At 16, the longer rules are no longer unrolled and vectorized.
_SMALLEST_FOLDED = 2**14  # Smaller leaves stay in the cache anyway.


def _largest_divisor(number: int, limit: int) -> int:
    """Returns the largest divisor of `number` up to `limit`."""
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def spread(scale: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats one value per group until it broadcasts against a leaf of this shape."""
    for axis, (count, length) in enumerate(zip(scale.shape, shape, strict=True)):
        if 1 < count < length:
            scale = jnp.repeat(scale, length // count, axis)
    return scale


@dataclasses.dataclass(frozen=True)
class Groups:
    """Reduces a leaf to one value per group."""

    shape: tuple[int, ...]  # The number of groups along each axis.
    axis_name: Hashable | None = None  # Mapped axes over which every group extends.

    @property
    def shards(self) -> int:
        """The number of devices across which a group is split."""
        return 1 if self.axis_name is None else jax.lax.axis_size(self.axis_name)

    def count(self, x: jax.Array) -> float:
        """Returns the number of weights in a group."""
        return x.size * self.shards / math.prod(self.shape)

    def reduce(
        self, *, sums: Sequence[jax.Array] = (), maxima: Sequence[jax.Array] = ()
    ) -> list[jax.Array]:
        """Returns the sums and then the maxima, in one pass over what they are computed from."""
        blocks = [self._blocks(x) for x in (*sums, *maxima)]
        plain = functools.partial(self._reduce_each, len(sums))
        if len(blocks) == 1 or blocks[0].size < _SMALLEST_FOLDED:
            results = plain(blocks)
        else:
            folded = lambda blocks: plain(self._fold(len(sums), blocks))
            results = jax.lax.platform_dependent(blocks, cpu=folded, default=plain)
        if self.axis_name is None:
            return results
        totals = jax.lax.psum(results[: len(sums)], self.axis_name)
        return [*totals, *map(self.agree, results[len(sums) :])]

    def sum(self, x: jax.Array) -> jax.Array:
        return self.reduce(sums=[x])[0]

    def max(self, x: jax.Array) -> jax.Array:
        return self.reduce(maxima=[x])[0]

    def agree(self, x: jax.Array) -> jax.Array:
        """Returns the largest of the values that the devices sharing a group hold."""
        return x if self.axis_name is None else jax.lax.pmax(x, self.axis_name)

    def rows(self, x: jax.Array) -> jax.Array:
        """Returns a matrix with all the weights of one group in each row."""
        outer_axes = tuple(axis - 1 for axis in self._inner_axes)
        rows = self._blocks(x).transpose(outer_axes + self._inner_axes)
        rows = rows.reshape(math.prod(self.shape), -1)
        if self.axis_name is None:
            return rows
        return jax.lax.all_gather(rows, self.axis_name, axis=1, tiled=True)

    @property
    def _inner_axes(self) -> tuple[int, ...]:
        return tuple(range(1, 2 * len(self.shape), 2))

    def _reduce_each(self, sums: int, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        axes = self._inner_axes
        return [x.sum(axes) for x in blocks[:sums]] + [x.max(axes) for x in blocks[sums:]]

    def _fold(self, sums: int, blocks: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Combines a few neighbours at a time, to leave less for the real reductions.

        On a CPU, XLA first writes the operands of a plain sum to memory, which takes six times as
        long. It fuses a joint reduction with its operands, and vectorizes one that is short.
        """
        shape, dtype = blocks[0].shape, blocks[0].dtype
        folds = {axis: _largest_divisor(shape[axis], _LONGEST_FOLD) for axis in self._inner_axes}
        axis = max(folds, key=lambda axis: folds[axis])
        split = [x.reshape(*shape[:axis], -1, folds[axis], *shape[axis + 1 :]) for x in blocks]
        start = [jnp.array(0 if n < sums else -jnp.inf, dtype) for n in range(len(blocks))]

        def combine(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> list[jax.Array]:
            pairs = enumerate(zip(left, right, strict=True))
            return [a + b if n < sums else jnp.maximum(a, b) for n, (a, b) in pairs]

        return jax.lax.reduce(split, start, combine, (axis + 1,))

    def _blocks(self, x: jax.Array) -> jax.Array:
        """Splits each axis in two: which group, and where in the group."""
        pairs = zip(self.shape, x.shape, strict=True)
        return x.reshape([size for count, length in pairs for size in (count, length // count)])
