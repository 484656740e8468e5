"""A grid of points in parameter space, each a linear combination of a few trees."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.checks import check_count
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, check_alike, is_inexact, named_leaves, wide_dtype
from landscape_jax._src.leaves import gram, put, refuse_packed, take

Num: TypeAlias = int | Sequence[int]
Span: TypeAlias = float | Sequence[float] | Sequence[Sequence[float]]

MAX_POINTS = 10_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """A slice through parameter space, with a grid on it. Functions such as `line` make one.

    Attributes:
        kind: The name of the function that made it.
        axes: The grid's coordinates, one vector for each dimension.
        labels: A name for each axis.
        basis: Trees shaped like the parameters: one for each anchor, and then any directions.
        weights: Maps coordinates to each basis tree's weight, elementwise.
        moving: The indices of the leaves that vary. The others are those of `basis[0]`.
        anchors: The coordinates of the networks that define the slice, one row each.
        batch_norm: The policy for running statistics that suits this kind of slice.
        checkpoints: A trajectory to draw on the surface.
        settings: What else is worth keeping with a result, such as the key.
    """

    kind: str
    axes: tuple[np.ndarray, ...]
    labels: tuple[str, ...]
    basis: tuple[PyTree, ...] = dataclasses.field(repr=False)
    weights: Callable[..., tuple[Any, ...]] = dataclasses.field(repr=False)
    moving: tuple[int, ...] = dataclasses.field(repr=False)
    anchors: np.ndarray
    batch_norm: str
    checkpoints: tuple[PyTree, ...] = dataclasses.field(default=(), repr=False)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of grid points along each axis."""
        return tuple(len(axis) for axis in self.axes)

    def params_at(self, *coordinates: Any) -> PyTree:
        """Returns the parameters at a point, on the grid or off it.

        Leaves that move come back in float32 or wider, since bfloat16 would swallow small steps.
        """
        if len(coordinates) != len(self.axes):
            raise ValueError(f"Pass one coordinate for each of {self.labels}; got {coordinates}.")
        weights = jnp.asarray(self.weights(*coordinates), float)
        return put(self.basis[0], self.moving, _blend_jit(weights, self.moving_basis()))

    def project(self, params: PyTree) -> tuple[np.ndarray, float]:
        """Returns the coordinates of the slice's point nearest to `params`, and its distance."""
        if self.kind in ("bilinear", "barycentric", "bezier"):
            raise ValueError(
                f"A {self.kind} slice has curved coordinates, so nothing can be projected on it. "
                "Use `plane(a, b, c)`."
            )
        check_trees({"the projection": self.basis[0], "the checkpoint": params})
        dimensions = len(self.axes)
        origin, *units = self.weights_at(np.eye(dimensions + 1, dimensions, k=-1))
        mix = [*([*(unit - origin), 0] for unit in units), [*-origin, 1]]
        products = gram([*self.basis, params], mix)
        coordinates = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1])[0]
        return coordinates, math.sqrt(max(products[-1, -1] - coordinates @ products[:-1, -1], 0))

    def weights_at(self, points: np.ndarray) -> np.ndarray:
        """Returns the basis trees' weights for rows of coordinates."""
        return np.stack(np.broadcast_arrays(*self.weights(*points.T)), axis=-1, dtype=float)

    def moving_basis(self) -> list[tuple[Any, ...]]:
        """Returns, for each moving leaf, its value in each basis tree."""
        return list(zip(*(take(tree, self.moving) for tree in self.basis), strict=True))


def blend(weights: jax.Array, basis: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
    """Returns the weighted sum of each group of arrays, in float32 or wider."""

    def weighted_sum(arrays: Sequence[jax.Array]) -> jax.Array:
        factors = weights.astype(wide_dtype(arrays[0]))
        terms = [factors[k] * array.astype(factors.dtype) for k, array in enumerate(arrays)]
        return functools.reduce(jnp.add, terms)

    return [weighted_sum(arrays) for arrays in basis]


_blend_jit = jax.jit(blend)


def grid_axes(num: Num, span: Span, dimensions: int) -> tuple[np.ndarray, ...]:
    """Returns evenly spaced coordinates; a `span` of s means (-s, s)."""
    counts = list(num) if isinstance(num, Sequence | np.ndarray) else [num] * dimensions
    if len(counts) != dimensions:
        raise ValueError(f"`num` must be an integer, or {dimensions} of them; got {num!r}.")
    for count in counts:
        check_count("num", count, minimum=2)
    if (points := math.prod(map(int, counts))) > MAX_POINTS:
        raise ValueError(
            f"`num={num!r}` asks for {points:,} points, and the limit is {MAX_POINTS:,}. "
            "A picture seldom needs more than 201 along an axis."
        )
    try:
        ends = np.asarray(span, float)
        ends = ends * [-1, 1] if ends.ndim == 0 else ends
        ends = np.broadcast_to(ends, (dimensions, 2))
        valid = np.isfinite(ends).all() and (ends[:, 0] < ends[:, 1]).all()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            "`span` must be a positive number, a pair (low, high) with low < high, or one such "
            f"pair for each axis; got {span!r}."
        )
    return tuple(np.linspace(a, b, count) for (a, b), count in zip(ends, counts, strict=True))


def check_trees(trees: dict[str, PyTree]) -> None:
    """Checks that named networks are of one model, and finite wherever they differ."""
    check_structure(trees)
    check_finite(trees, moving := differing_leaves(list(trees.values())))
    refuse_packed(next(iter(trees.values())), moving)


def check_structure(trees: dict[str, PyTree]) -> None:
    """Checks that named trees have leaves of the same names and shapes, in the same order."""
    outline = lambda leaf: np.broadcast_to(0, np.shape(leaf))  # Even a function has a shape here.
    (first_name, first), *others = ((k, jax.tree.map(outline, tree)) for k, tree in trees.items())
    for name, tree in others:
        check_alike(first, tree, first_name, name)
        for (ours, _), (theirs, _) in zip(named_leaves(first), named_leaves(tree), strict=True):
            if ours != theirs:
                raise ValueError(
                    f"{name} has {theirs} where {first_name} has {ours}. Pass trees of one type."
                )


def check_finite(trees: dict[str, PyTree], moving: Sequence[int]) -> None:
    """Checks the leaves that move; a constant one, such as an attention mask, may be infinite."""
    for name, tree in trees.items():
        leaves = named_leaves(tree)
        for path, leaf in (leaves[i] for i in moving):
            if not np.isfinite(to_numpy(leaf)).all():
                raise ValueError(
                    f"The leaf {path} of {name} is not finite. If its training diverged, pass an "
                    "earlier checkpoint."
                )


def differing_leaves(anchors: Sequence[PyTree]) -> tuple[int, ...]:
    """Returns the indices of the floating leaves on which the anchors disagree."""
    columns = enumerate(zip(*map(jax.tree.leaves, anchors), strict=True))
    return tuple(
        i
        for i, (first, *others) in columns
        if is_inexact(first) and not all(_agree(first, other) for other in others)
    )


def nonzero_leaves(directions: Sequence[PyTree]) -> tuple[int, ...]:
    """Returns the indices of the floating leaves that some direction moves."""
    columns = enumerate(zip(*map(jax.tree.leaves, directions), strict=True))
    return tuple(
        i
        for i, leaves in columns
        if is_inexact(leaves[0]) and any(to_numpy(x).any() for x in leaves)
    )


def _agree(first: Any, second: Any) -> bool:
    return np.array_equal(to_numpy(first), to_numpy(second))
