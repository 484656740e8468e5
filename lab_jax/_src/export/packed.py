"""Quantized arrays as packed bits."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from _lossax import model
from _lossax.model import Shape
from _lossax.sharding import gather
from _lossax.trees import Path, PyTree, leaf_name, wide_dtype
from lab_jax._src.export.words import bits_for, from_words, to_codes, to_positions, to_words
from lab_jax._src.leaves import by_name, replace
from lab_jax._src.quantizers.grids import Alphabet, Grid, Scales, round_to, spread
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.rules import LEVEL_BITS
from lab_jax._src.quantizers.sharing import Axes
from lab_jax._src.state import quantized_leaves

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedArray:
    """A quantized array at a few bits a weight. It is a pytree, so it passes through `jit`.

    It is stored as matrices of (inputs, outputs) whichever way it faces, so a transpose is free.

    Attributes:
        words: uint32 of shape `(*stacked layers, ceil(inputs / 32), bits, outputs)`.
        ordered_scales: Those of `group_scales`, with their axes in the order of `axes`.
        alphabet: The integer codes, in ascending order.
        groups: The boxes of weights that share a scale; `groups.block` is the shape of one.
        axes: Which axes hold stacked layers, inputs and outputs.
        dtype: The array's dtype.
    """

    words: jax.Array
    ordered_scales: Scales
    alphabet: Alphabet = dataclasses.field(metadata=_STATIC)
    groups: Groups = dataclasses.field(metadata=_STATIC)
    axes: Axes = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return self.groups.leaf

    @property
    def bits(self) -> int:
        """Bits a weight, scales aside."""
        return bits_for(self.alphabet)

    @property
    def scale(self) -> jax.Array:
        """One for each group, with as many axes as the array."""
        return self.group_scales().scale

    @property
    def negative_scale(self) -> jax.Array | None:
        """The scale of negative codes if they have their own, or else `None`."""
        return self.group_scales().negative_scale

    @property
    def offset(self) -> jax.Array | None:
        """What each group adds to its codes times its scale, or else `None`."""
        return self.group_scales().offset

    @property
    def T(self) -> "PackedArray":
        """The array with its axes reversed."""
        return self.transpose(range(len(self.shape))[::-1])

    def transpose(self, permutation: Sequence[int]) -> "PackedArray":
        """Returns the array with its axes permuted; no bit moves."""
        shapes = (tuple(x[a] for a in permutation) for x in (self.shape, self.groups.block))
        axes = Axes(*(tuple(permutation.index(a) for a in role) for role in self.axes))
        return dataclasses.replace(self, groups=Groups(*shapes), axes=axes)

    def group_scales(self) -> Scales:
        """Returns `scale`, `negative_scale` and `offset`."""
        return jax.tree.map(self._restore_order, self.ordered_scales)

    def codes(self, dtype: DTypeLike = jnp.int32) -> jax.Array:
        """Returns each weight's integer code."""
        return _codes(self, dtype)

    def scales(self) -> jax.Array:
        """Returns scales that broadcast against the codes.

        The array is their product plus any offsets: exactly in float32, or else rounded.
        """
        scales = jax.tree.map(self.groups.spread, self.group_scales())
        return scales.of_codes(self.codes()).astype(jnp.promote_types(self.dtype, jnp.float32))

    def _restore_order(self, x: jax.Array) -> jax.Array:
        return jnp.transpose(x, np.argsort(self.axes.order).tolist())

    def _as_array(self, runs: jax.Array) -> jax.Array:
        """Gives values of shape `(..., runs, 32, outputs)` the array's own axes."""
        *stack, rows, columns = matrix_shape(self.shape, self.axes)
        matrices = runs.reshape(*stack, -1, columns)[..., :rows, :]
        return self._restore_order(matrices.reshape([self.shape[a] for a in self.axes.order]))


def matrix_shape(shape: Shape, axes: Axes) -> Shape:
    """Returns `(*stacked layers, inputs, outputs)`."""
    stack, inputs, outputs = ([shape[axis] for axis in role] for role in axes)
    return (*stack, math.prod(inputs), math.prod(outputs))


def is_packed(node: Any) -> bool:
    """Whether a node of a tree is a `PackedArray`."""
    return isinstance(node, PackedArray)


@functools.partial(jax.jit, static_argnums=1)
def _codes(packed: PackedArray, dtype: DTypeLike) -> jax.Array:
    return packed._as_array(to_codes(from_words(packed.words), packed.alphabet, dtype))


@jax.jit
def positions_of(packed: PackedArray) -> jax.Array:
    """Returns each code's position in the alphabet, as uint8."""
    return packed._as_array(from_words(packed.words).astype(jnp.uint8))


@jax.jit
def decode(packed: PackedArray) -> jax.Array:
    """Returns the array that was packed."""
    scales = jax.tree.map(packed.groups.spread, packed.group_scales())
    codes = packed.codes(jnp.promote_types(packed.dtype, jnp.float32))
    return scales.levels(codes).astype(packed.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def from_positions(
    positions: jax.Array,
    scales: Scales,
    alphabet: Alphabet,
    groups: Groups,
    axes: Axes,
    dtype: DTypeLike,
) -> PackedArray:
    """Packs the positions of an array's codes in their alphabet."""
    matrices = positions.transpose(axes.order).reshape(matrix_shape(groups.leaf, axes))
    ordered = jax.tree.map(lambda x: x.transpose(axes.order), scales)
    words = to_words(matrices, bits_for(alphabet))
    return PackedArray(words, ordered, alphabet, groups, axes, jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=(2, 3))
def encode(w: jax.Array, grid: Grid, groups: Groups, axes: Axes) -> PackedArray:
    """Packs the levels that are nearest to the weights."""
    codes = spread(grid, groups).codes(w.astype(jnp.promote_types(w.dtype, jnp.float32)))
    positions = to_positions(codes, grid.alphabet())
    return from_positions(positions, Scales.of(grid), grid.alphabet(), groups, axes, w.dtype)


def packing_axes(leaf: model.Leaf, groups: Groups) -> Axes:
    """Returns the axes along which a leaf is likely to be multiplied. They only affect speed.

    Scales that vary along the outputs settle what a name leaves open.
    """
    options = [Axes.of(leaf, layout) for layout in (*leaf.layouts, *leaf.possible)]
    sharing = lambda axes: math.prod(groups.block[axis] for axis in axes.outputs) > 1
    return min(options or [Axes.of(leaf)], key=sharing)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _encode_checked(
    q: jax.Array, grid: Grid, groups: Groups, axes: Axes
) -> tuple[PackedArray, jax.Array]:
    """Returns the nearest packed array, and whether it is `q` up to rounding."""
    # `p + (q - p)` can miss q in its last bits after a far jump, such as the first from floats.
    tolerance = max(2.0**-LEVEL_BITS, float(jnp.finfo(q.dtype).eps))
    wide = q.astype(wide_dtype(q))
    levels = round_to(spread(grid, groups), wide).astype(q.dtype)
    on_grid = jnp.all(jnp.abs(wide - levels) <= jnp.abs(wide).max() * tolerance)
    return encode(q, grid, groups, axes), on_grid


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
    leaves, packed = by_name(params), dict[Path, PackedArray]()
    read = {leaf.path: leaf for leaf in model.read(params)}
    for name, leaf in quantized_leaves(params, state).items():
        # Through the host, so that it does not matter how the leaf is sharded.
        q, grid = jax.device_get(gather((leaves[name], leaf.grid)))
        axes = packing_axes(read[name], leaf.groups)
        packed[name], on_grid = _encode_checked(q, grid, leaf.groups, axes)
        if on_grid:
            continue
        if not np.isfinite(q).all():
            raise ValueError(f"The leaf {leaf_name(name)} is not finite: training has diverged.")
        raise ValueError(
            f"The leaf {leaf_name(name)} is not on its grid. That happens without `lab_jax.init` "
            "until a step moves it, during annealing, with the state of another step, after "
            "averaging, or when a transformation follows ours in the chain. To export the "
            "quantized weights, pack `lab_jax.quantized_params(params, state)`."
        )
    return gather(replace(params, packed))


def unpack(packed: PyTree) -> PyTree:
    """Returns the tree with each `PackedArray` as the array that was packed."""
    restore = lambda leaf: decode(leaf) if is_packed(leaf) else leaf
    return jax.tree.map(restore, packed, is_leaf=is_packed)
