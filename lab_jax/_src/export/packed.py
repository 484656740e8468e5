"""Quantized arrays as packed bits."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from _lossax.sharding import gather
from _lossax.trees import PyTree
from lab_jax._src.leaves import Name, by_name, label, replace
from lab_jax._src.quantizers.grids import LEVEL_BITS, Grid, negative_scale, scale_of
from lab_jax._src.state import quantized_leaves

WORD_BITS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedArray:
    """A quantized array at a few bits a weight. It is a pytree, so it passes through `jit`.

    Attributes:
        words: uint32 of shape `(bits, ceil(rows / 32), columns)`, with the array seen as a matrix
            whose columns are its last axis. Bit `i % 32` of `words[b, i // 32, j]` is bit `b`
            of the position in `alphabet` of the code at `[i, j]`.
        scale: One for each group, with as many axes as the array.
        negative_scale: The scale of negative codes if they have their own, or else `None`.
        alphabet: The integer codes, in ascending order.
        shape: The array's shape.
        dtype: The array's dtype.
    """

    words: jax.Array
    scale: jax.Array
    negative_scale: jax.Array | None
    alphabet: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def bits(self) -> int:
        """Bits a weight."""
        return bits_for(self.alphabet)

    def codes(self, dtype: DTypeLike = jnp.int32) -> jax.Array:
        """Returns each weight's integer code."""
        rows, _ = matrix_shape(self.shape)
        return to_codes(self.words, self.alphabet, rows, dtype).reshape(self.shape)

    def scales(self) -> jax.Array:
        """Returns scales that broadcast against the codes; their product is the array.

        The product is exact in float32. A narrower array is that product, rounded.
        """
        return scale_of(self.codes(), self.scale, self.negative_scale)


def bits_for(alphabet: tuple[int, ...]) -> int:
    """Returns how many bits tell these codes apart."""
    return (len(alphabet) - 1).bit_length()


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the rows and columns as which an array is packed."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def is_packed(node: Any) -> bool:
    """Whether a node of a tree is a `PackedArray`."""
    return isinstance(node, PackedArray)


@jax.jit
def to_words(bits: jax.Array) -> jax.Array:
    """Packs zeros and ones of shape `(..., rows, columns)` down each column, padding with 0."""
    *leading, rows, columns = bits.shape
    padding = [(0, 0)] * len(leading) + [(0, -rows % WORD_BITS), (0, 0)]
    bits = jnp.pad(bits, padding).reshape(*leading, -1, WORD_BITS, columns).astype(jnp.uint32)
    shifts = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 2)
    return jax.lax.reduce(bits << shifts, np.uint32(0), jax.lax.bitwise_or, (bits.ndim - 2,))


def _split(words: jax.Array) -> jax.Array:
    """Returns the bits of `(..., count, columns)` words as `(..., count, 32, columns)`."""
    shape = (*words.shape[:-1], WORD_BITS, words.shape[-1])
    return (words[..., None, :] >> jax.lax.broadcasted_iota(jnp.uint32, shape, words.ndim - 1)) & 1


def _join(split: jax.Array, rows: int) -> jax.Array:
    return split.reshape(*split.shape[:-3], -1, split.shape[-1])[..., :rows, :]


@functools.partial(jax.jit, static_argnums=1)
def from_words(words: jax.Array, rows: int) -> jax.Array:
    """Undoes `to_words`, giving booleans."""
    return _join(_split(words) == 1, rows)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def to_codes(words: jax.Array, alphabet: tuple[int, ...], rows: int, dtype: DTypeLike) -> jax.Array:
    """Maps words of shape `(bits, ..., count, columns)` to codes of `(..., rows, columns)`."""
    position = sum(_split(plane) << bit for bit, plane in enumerate(words))
    if len(words) == 1:
        codes = jnp.where(position == 1, jnp.array(1, dtype), jnp.array(-1, dtype))
    else:
        half = len(alphabet) // 2
        codes = jnp.int32(position) - half
        if alphabet[-1] > half:  # Logarithmic: ±1, ±2, ±3 stand for ±1, ±2, ±4.
            codes = jnp.sign(codes) << jnp.maximum(jnp.abs(codes) - 1, 0)
    # Reshaping last leaves the compiler a loop that it can vectorize.
    return _join(codes.astype(dtype), rows)


@jax.jit
def decode(packed: PackedArray) -> jax.Array:
    """Returns the array that was packed."""
    return (packed.codes(packed.scale.dtype) * packed.scales()).astype(packed.dtype)


def _positions(codes: jax.Array, alphabet: tuple[int, ...]) -> jax.Array:
    """Returns where each code stands in the alphabet; `to_codes` undoes it."""
    if bits_for(alphabet) == 1:
        return (codes > 0).astype(jnp.uint8)
    half = len(alphabet) // 2
    steps = jnp.sign(codes) * jnp.frexp(codes)[1] if alphabet[-1] > half else codes
    return (steps + half).astype(jnp.uint8)


@jax.jit
def _encode(q: jax.Array, grid: Grid) -> tuple[PackedArray, jax.Array]:
    """Returns the nearest packed array, and whether it is `q` up to rounding."""
    alphabet, codes = grid.alphabet(), grid.codes(q.astype(grid.scale.dtype))
    position = _positions(codes, alphabet).reshape(matrix_shape(q.shape))
    words = jnp.stack([to_words((position >> bit) & 1) for bit in range(bits_for(alphabet))])
    packed = PackedArray(words, grid.scale, negative_scale(grid), alphabet, q.shape, q.dtype)
    # `p + (q - p)` can miss q in its last bits after a far jump, such as the first from floats.
    levels = decode(packed).astype(codes.dtype)
    return packed, jnp.all(jnp.abs(q - levels) <= jnp.abs(levels).max() * 2.0**-LEVEL_BITS)


def pack(params: optax.Params, state: optax.OptState) -> PyTree:
    """Returns `params` with each quantized leaf as a `PackedArray`.

    Other leaves pass unchanged. `params` may hold more than was trained, such as all of a Flax
    model's variables, batch statistics included. Call it outside `jit`, and in every process of a
    multi-host job; each gets the whole model.

    Raises:
        ValueError: If a leaf is not on its grid, so that the export would differ from the model.

    Examples:
        >>> import lab_jax
        >>> params, state = lab_jax.init(lab_jax.lab(1e-3), {"kernel": jnp.array([[0.75, -0.25]])})
        >>> kernel = pack(params, state)["kernel"]
        >>> kernel.codes().tolist(), kernel.scales().tolist()
        ([[1, -1]], [[0.5]])
    """
    leaves, packed = by_name(params), dict[Name, PackedArray]()
    for name, leaf in quantized_leaves(params, state).items():
        # Through the host, so that it does not matter how the leaf is sharded.
        q, grid = jax.device_get(gather((leaves[name], leaf.grid)))
        packed[name], on_grid = _encode(q, grid)
        if on_grid:
            continue
        if not np.isfinite(q).all():
            raise ValueError(f"The leaf {label(name)} is not finite: training has diverged.")
        raise ValueError(
            f"The leaf {label(name)} is not on its grid. That happens before the first step "
            "without `lab_jax.init`, during annealing, with the state of another step, after "
            "averaging, or when a transformation follows ours in the chain. To export the "
            "quantized weights, pack `lab_jax.quantized_params(params, state)`."
        )
    return gather(replace(params, packed))


def unpack(packed: PyTree) -> PyTree:
    """Returns the tree with each `PackedArray` as the array that was packed."""
    restore = lambda leaf: decode(leaf) if is_packed(leaf) else leaf
    return jax.tree.map(restore, packed, is_leaf=is_packed)
