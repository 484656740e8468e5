"""Groups of weights that share a scale.

A group is a box in the leaf, of the shape `block`. Boxes tile the leaf, and the last one along an
axis may be short. The scales form an array with as many axes as the leaf, one entry for each box.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.model import Shape

_LONGEST_FOLD = 8  # At 16, the longer rules are no longer unrolled and vectorized.
_SMALLEST_FOLDED = 2**14  # Smaller leaves stay in the cache anyway.


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


@dataclasses.dataclass(frozen=True)
class Groups:
    """Reduces a leaf to one value per group, and spreads such values over the leaf."""

    leaf: Shape
    block: Shape
    axis_names: tuple[Hashable, ...] = ()  # Mapped axes over which every group extends.

    @classmethod
    def equal(cls, leaf: Shape, counts: Shape) -> "Groups":
        """Returns the groups that cut each axis into so many equal parts."""
        return cls(leaf, tuple(n // count for n, count in zip(leaf, counts, strict=True)))

    @property
    def shape(self) -> Shape:
        """The number of groups along each axis."""
        return tuple(-(-n // length) for n, length in zip(self.leaf, self.block, strict=True))

    @property
    def shards(self) -> int:
        """The number of devices across which a group is split."""
        return jax.lax.axis_size(self.axis_names) if self.axis_names else 1

    @property
    def size(self) -> int:
        """The number of weights in a whole group."""
        return math.prod(self.block) * self.shards

    @property
    def ragged(self) -> bool:
        """Whether some groups are short."""
        return any(n % length for n, length in zip(self.leaf, self.block, strict=True))

    def count(self) -> np.ndarray | float:
        """Returns the number of weights in each group."""
        if not self.ragged:
            return float(self.size)
        pairs = zip(self.leaf, self.block, strict=True)
        lengths = (np.minimum(n - np.arange(0, n, length), length) for n, length in pairs)
        return self.shards * functools.reduce(np.multiply.outer, lengths).astype(np.float32)

    def spread(self, values: jax.Array) -> jax.Array:
        """Repeats one value per group until it broadcasts against the leaf."""
        for axis, (n, length) in enumerate(zip(self.leaf, self.block, strict=True)):
            if 1 < length < n:
                values = jax.lax.slice_in_dim(jnp.repeat(values, length, axis), 0, n, axis=axis)
        return values

    def reduce(
        self, *, sums: Sequence[jax.Array] = (), maxima: Sequence[jax.Array] = ()
    ) -> list[jax.Array]:
        """Returns the sums and then the maxima, in one pass over what they are computed from."""
        blocks = [self._blocks(x) for x in sums] + [self._blocks(x, -jnp.inf) for x in maxima]
        plain = functools.partial(self._reduce_each, len(sums))
        if len(blocks) == 1 or blocks[0].size < _SMALLEST_FOLDED:
            results = plain(blocks)
        else:
            folded = lambda blocks: plain(self._fold(len(sums), blocks))
            results = jax.lax.platform_dependent(blocks, cpu=folded, default=plain)
        if not self.axis_names:
            return results
        totals = jax.lax.psum(results[: len(sums)], self.axis_names)
        return [*totals, *map(self.agree, results[len(sums) :])]

    def sum(self, x: jax.Array) -> jax.Array:
        return self.reduce(sums=[x])[0]

    def max(self, x: jax.Array) -> jax.Array:
        return self.reduce(maxima=[x])[0]

    def agree(self, x: jax.Array) -> jax.Array:
        """Returns the largest of the values that the devices sharing a group hold."""
        return jax.lax.pmax(x, self.axis_names) if self.axis_names else x

    def rows(self, x: jax.Array) -> jax.Array:
        """Returns a matrix with all the weights of one group in each row, padded with zeros."""
        outer_axes = tuple(axis - 1 for axis in self._inner_axes)
        rows = self._blocks(x).transpose(outer_axes + self._inner_axes)
        rows = rows.reshape(math.prod(self.shape), -1)
        if not self.axis_names:
            return rows
        return jax.lax.all_gather(rows, self.axis_names, axis=1, tiled=True)

    @property
    def _inner_axes(self) -> tuple[int, ...]:
        return tuple(range(1, 2 * len(self.leaf), 2))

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

    def _blocks(self, x: jax.Array, padding: float = 0) -> jax.Array:
        """Splits each axis in two: which group, and where in the group."""
        if self.ragged:
            widths = [(0, -n % length) for n, length in zip(self.leaf, self.block, strict=True)]
            x = jnp.pad(x, widths, constant_values=padding)
        return x.reshape([n for pair in zip(self.shape, self.block, strict=True) for n in pair])
