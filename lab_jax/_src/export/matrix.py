"""A packed kernel as one matrix of (inputs, outputs), in runs of 32 inputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from _lossax.trees import wide_dtype
from lab_jax._src.export.packed import PackedArray
from lab_jax._src.export.words import WORD_BITS, digits, from_words, spacing, to_codes
from lab_jax._src.quantizers.grids import Alphabet, Scales


def _group_numbers(kernel: PackedArray, axes: Sequence[int]) -> np.ndarray:
    """Returns, for each index of some axes merged into one, the merged index of its group."""
    numbers = np.zeros((), int)
    for axis in axes:
        own = np.arange(kernel.shape[axis]) // kernel.groups.block[axis]
        numbers = np.add.outer(numbers * kernel.groups.shape[axis], own)
    return numbers.ravel()


def _take(values: jax.Array, numbers: np.ndarray, axis: int) -> jax.Array:
    same = values.shape[axis] == numbers.size and (numbers.ravel() == np.arange(numbers.size)).all()
    return values if same else jnp.take(values, numbers.ravel(), axis)


def in_runs(x: jax.Array) -> jax.Array:
    """Pads a batch of inputs with zeros, and returns it as `(batch, runs, 32)`."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % WORD_BITS))).reshape(len(x), -1, WORD_BITS)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The words of a kernel, with scales that broadcast against its codes."""

    words: jax.Array  # (runs, bits, columns)
    scales: Scales  # Each (runs or 1, 32 or 1, columns).
    alphabet: Alphabet

    @classmethod
    def of(cls, kernel: PackedArray) -> "Matrix":
        rows, columns = (_group_numbers(kernel, axes) for axes in kernel.axes[1:])
        rows = np.pad(rows, (0, -len(rows) % WORD_BITS), "edge").reshape(-1, WORD_BITS)
        rows = rows[:, :1] if (rows == rows[:, :1]).all() else rows
        rows = rows if rows.any() else rows[:1]

        def arrange(x: jax.Array) -> jax.Array:
            x = _take(x.reshape(-1, columns[-1] + 1), rows, 0)
            x = _take(x, columns, 1) if columns.any() else jnp.repeat(x, len(columns), 1)
            return x.reshape(*rows.shape, -1)

        return cls(kernel.words, jax.tree.map(arrange, kernel.ordered_scales), kernel.alphabet)

    @property
    def columns(self) -> int:
        return self.words.shape[-1]

    @property
    def is_affine(self) -> bool:
        """Whether the weights in each run are one affine function of the stored positions."""
        scale, negative_scale, _ = self.scales
        return bool(spacing(self.alphabet)) and scale.shape[1] == 1 and negative_scale is None

    @property
    def scales_columns(self) -> bool:
        """Whether each column has just one scale, which can then wait until after the sum."""
        return len(jax.tree.leaves(self.scales)) == 1 and self.scales.scale.shape[:2] == (1, 1)

    def map_columns(self, select: Callable[[jax.Array], jax.Array]) -> "Matrix":
        """Returns the matrix with the columns that `select` takes from the last axis."""
        return Matrix(select(self.words), jax.tree.map(select, self.scales), self.alphabet)

    def codes(self, dtype: DTypeLike) -> jax.Array:
        """Returns `(runs, 32, columns)`. Reshaping last leaves a loop that XLA can vectorize."""
        return to_codes(from_words(self.words), self.alphabet, dtype)

    def weights(self, dtype: DTypeLike) -> jax.Array:
        """Returns `(32 * runs, columns)`."""
        levels = self.scales.levels(self.codes(jnp.promote_types(dtype, jnp.float32)))
        return levels.astype(dtype).reshape(-1, self.columns)

    def multiply_unpacked(self, x: jax.Array, precision: lax.PrecisionLike = None) -> jax.Array:
        """Multiplies a batch by the weights. Cutting their padding off would be slower."""
        weights, padded = self.weights(x.dtype), in_runs(x).reshape(len(x), -1)
        return jnp.matmul(
            padded, weights, precision=precision, preferred_element_type=wide_dtype(x)
        )

    def partial_sums(self, x: jax.Array) -> jax.Array:
        """Returns `(batch, terms, columns)`, whose sum over the terms is the product.

        A term is the sum over one word of its codes times their inputs. That is one fused loop, in
        which no weight is ever stored. The matrix must be affine.
        """
        x = in_runs(x.astype(wide_dtype(x)))
        scale, _, offset = jax.tree.map(lambda s: s[None].astype(x.dtype), self.scales)
        step, terms = self.alphabet[1] - self.alphabet[0], []
        for start, width in digits(self.words.shape[1]):
            inputs = x.reshape(*x.shape[:2], width, -1, 1)
            words = self.words[None, :, start : start + width]
            lowest = 0 if start else self.alphabet[0]
            products = []
            for i in range(WORD_BITS // width):
                digit = ((words >> i * width) & (2**width - 1)).astype(jnp.int32)
                products.append(
                    (digit * (step << start) + lowest).astype(x.dtype) * inputs[:, :, :, i]
                )
            total = functools.reduce(jnp.add, products) * scale
            terms.append(total if start or offset is None else total + offset * inputs.sum(3))
        return jnp.concatenate([term.reshape(len(x), -1, self.columns) for term in terms], 1)
