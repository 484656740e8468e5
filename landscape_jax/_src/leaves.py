"""Which leaves of a model are weights or running statistics, and geometry on the weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from _lossax import model
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, is_inexact, named_leaves, owners, wide_dtype

_PIECE = 2**16  # Entries of a leaf that are widened to float64 at a time.


def refuse_packed(tree: PyTree, indices: Iterable[int]) -> None:
    """Refuses the leaves of a quantized array, whose scales could move but not its codes."""
    packed = owners(tree, lambda node: type(node).__name__ == "PackedArray")
    for i in (i for i in indices if packed[i] is not None):
        raise ValueError(
            f"{named_leaves(tree)[i][0]} is part of a packed array, which cannot move. Pass "
            "`lab_jax.unpack(params)`, or the latent weights with a loss that quantizes them."
        )


def weight_indices(tree: PyTree) -> list[int]:
    """Returns the indices of the floating leaves that are not running statistics."""
    statistics = {i for i, leaf in enumerate(model.read(tree)) if leaf.role == model.Role.STATISTIC}
    leaves = jax.tree.leaves(tree)
    return [i for i, leaf in enumerate(leaves) if is_inexact(leaf) and i not in statistics]


def take(tree: PyTree, indices: Sequence[int]) -> list[Any]:
    """Returns the leaves at `indices`."""
    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in indices]


def put(tree: PyTree, indices: Sequence[int], values: Sequence[Any]) -> PyTree:
    """Returns a copy of `tree` with `values` as its leaves at `indices`."""
    leaves, treedef = jax.tree.flatten(tree)
    for i, value in zip(indices, values, strict=True):
        leaves[i] = value
    return jax.tree.unflatten(treedef, leaves)


def zero_direction(tree: PyTree) -> PyTree:
    """Returns the direction that moves nothing; leaves that are not floating are carried over."""
    zeros = lambda leaf: np.zeros(np.shape(leaf), wide_dtype(leaf))
    return jax.tree.map(
        lambda leaf: placed_like(zeros(leaf), leaf) if is_inexact(leaf) else leaf, tree
    )


def placed_like(value: np.ndarray, leaf: Any) -> jax.Array:
    """Returns a host array on the devices of `leaf`, sharded as it is."""
    committed = isinstance(leaf, jax.Array) and leaf.committed
    return jax.device_put(value, leaf.sharding if committed else None)


def gram(trees: Sequence[PyTree], mix: ArrayLike) -> np.ndarray:
    """Returns the real inner products of the vectors `mix @ trees`, over the weights alone.

    It works in float64 on the host, since checkpoints may differ by little beside their size.
    """
    mix = np.asarray(mix, np.float64)
    indices = weight_indices(trees[0])
    products = np.zeros((len(mix), len(mix)))
    for leaves in zip(*(take(tree, indices) for tree in trees), strict=True):
        for piece in _pieces(leaves):
            vectors = mix @ piece
            products += (vectors @ vectors.conj().T).real
    return products


def direction_from(trees: Sequence[PyTree], weights: np.ndarray) -> PyTree:
    """Returns `weights @ trees` for weights that sum to zero, shaped like the last tree."""

    def combine(*leaves: Any) -> Any:
        last = leaves[-1]
        if not is_inexact(last) or not np.size(last):
            return last
        # Subtracting first makes the direction exactly zero wherever the trees agree.
        pieces = [weights @ (piece - piece[-1]) for piece in _pieces(leaves)]
        return placed_like(
            np.concatenate(pieces, dtype=wide_dtype(last)).reshape(jnp.shape(last)), last
        )

    combined = [combine(*leaves) for leaves in zip(*map(jax.tree.leaves, trees), strict=True)]
    return jax.tree.unflatten(jax.tree.structure(trees[-1]), combined)


def _pieces(leaves: Sequence[Any]) -> Iterator[np.ndarray]:
    flat = [to_numpy(leaf).ravel() for leaf in leaves]
    dtype = np.complex128 if any(map(np.iscomplexobj, flat)) else np.float64
    for start in range(0, flat[0].size, _PIECE):
        piece = np.stack([leaf[start : start + _PIECE].astype(dtype) for leaf in flat])
        # Only constant buffers may be infinite, and those add nothing to a difference.
        yield np.where(np.isfinite(piece), piece, 0)
