"""The ways to choose a slice through parameter space.

Each takes `num`, the number of grid points (one integer, or one for each axis), and `span`,
the range of the coordinates: `s` for (-s, s), a pair (low, high), or one pair for each axis.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.trees import Mask, PyTree, wide_dtype
from landscape_jax._src.leaves import direction_from, gram, refuse_packed, take, weight_indices
from landscape_jax._src.projections.directions import (
    FilterAxes,
    Normalization,
    ValueFn,
    random_directions,
)
from landscape_jax._src.projections.projection import (
    Num,
    Projection,
    Span,
    check_finite,
    check_structure,
    check_trees,
    differing_leaves,
    grid_axes,
    nonzero_leaves,
)
from landscape_jax._src.projections.span import basin_span


def line(a: PyTree, b: PyTree, *, num: Num = 25, span: Span = (0, 1)) -> Projection:
    """The line (1 - α) a + α b.

    Examples:
        >>> line({"w": jnp.zeros(2)}, {"w": jnp.ones(2)}).params_at(0.25)["w"].tolist()
        [0.25, 0.25]
    """
    axes = grid_axes(num, span, 1)
    segment = _between("line", (a, b), lambda t: (1 - t, t), [[0], [1]], axes, ("α",))
    length = np.sqrt(gram((a, b), [[-1, 1]]).item())
    return dataclasses.replace(segment, settings={"length": float(length)})


def bilinear(
    a: PyTree, b: PyTree, c: PyTree, d: PyTree, *, num: Num = 25, span: Span = (0, 1)
) -> Projection:
    """The patch (1 - β) [(1 - α) a + α b] + β [(1 - α) c + α d], which is twisted in general."""
    weights = lambda x, y: ((1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y)
    corners = [[0, 0], [1, 0], [0, 1], [1, 1]]
    return _between("bilinear", (a, b, c, d), weights, corners, grid_axes(num, span, 2), ("α", "β"))


def barycentric(
    a: PyTree, b: PyTree, c: PyTree, *, num: Num = 25, span: Span = (0, 1)
) -> Projection:
    """The triangle (1 - α) a + α β b + α (1 - β) c.

    α runs from `a` to the far edge, and β along that edge from `c` to `b`.
    """
    weights = lambda x, y: (1 - x, x * y, x * (1 - y))
    corners = [[0, 0], [1, 1], [1, 0]]
    return _between("barycentric", (a, b, c), weights, corners, grid_axes(num, span, 2), ("α", "β"))


def plane(
    a: PyTree, b: PyTree, c: PyTree, *, num: Num = 25, span: Span | None = None
) -> Projection:
    """The plane through three networks, with orthonormal axes.

    `a` is at the origin and `b` on the first axis; `.anchors` holds all three coordinates.
    The default span holds the three with a margin.

    Examples:
        >>> corners = jnp.array([[1.0, 1, 1], [1, 1, 4], [1, 3, 2]])
        >>> plane(*corners).anchors.round(6).tolist()
        [[0.0, 0.0], [3.0, 0.0], [1.0, 2.0]]

    References:
        Garipov et al., *Loss Surfaces, Mode Connectivity, and Fast Ensembling of DNNs*,
        arXiv:1802.10026.
    """
    check_trees({"a": a, "b": b, "c": c})
    (bb, bc), (_, cc) = gram((a, b, c), [[-1, 1, 0], [-1, 0, 1]])
    noise = _rounding_noise(a)
    if bb <= noise or cc - bc**2 / bb <= noise * (1 + cc / bb) + 1e-14 * cc:
        raise ValueError(
            "`a`, `b` and `c` lie on one line, so they define no plane. Pass a third network off "
            "that line, or use `line`."
        )
    bx, cx, cy = float(np.sqrt(bb)), float(bc / np.sqrt(bb)), float(np.sqrt(cc - bc**2 / bb))

    def weights(x: Any, y: Any) -> tuple[Any, ...]:
        toward_c = y / cy
        toward_b = (x - toward_c * cx) / bx
        return 1 - toward_b - toward_c, toward_b, toward_c

    corners = np.array([[0, 0], [bx, 0], [cx, cy]])
    axes = grid_axes(num, _around(corners) if span is None else span, 2)
    labels = ("distance toward b", "distance across")
    return _between("plane", (a, b, c), weights, corners, axes, labels)


def along(params: PyTree, *directions: PyTree, num: Num = 25, span: Span = 1.0) -> Projection:
    """The line or plane `params + x * directions[0] + y * directions[1]`."""
    if len(directions) not in (1, 2):
        raise ValueError(f"Pass one or two directions; got {len(directions)}.")
    labels = tuple(f"direction {k + 1}" for k in range(len(directions)))
    axes = grid_axes(num, span, len(directions))
    trees = {"params": params} | dict(zip(labels, directions, strict=True))
    check_structure(trees)
    check_finite(trees, moving := nonzero_leaves(directions))
    refuse_packed(params, moving)
    if not moving:
        raise ValueError(
            "The directions are zero, so the surface would be flat. For random directions around "
            "weights that are all zero, pass `normalization=None`."
        )
    weights = lambda *coordinates: (1.0, *coordinates)
    centre = np.zeros((1, len(directions)))
    return Projection(
        "along", axes, labels, (params, *directions), weights, moving, centre, "fixed"
    )


def random_plane(
    key: jax.Array,
    params: PyTree,
    *,
    value_fn: ValueFn | None = None,
    num: Num = 25,
    span: Span | None = None,
    normalization: Normalization = "filter",
    mask: Mask | None = None,
    filter_axes: FilterAxes | None = None,
) -> Projection:
    """The plane around `params` along two directions from `random_direction`.

    `value_fn(params)` is the loss on a few examples. Besides telling each kernel's axes, it sets
    the default span, from 25 evaluations, so that the basin fills the picture. Without it the
    default span is 1. To compare networks by eye, give them all the same `span`.

    Examples:
        >>> well = lambda w: 1 - jnp.exp(-((w - 1) ** 2).sum() / 0.03**2)
        >>> random_plane(jax.random.key(0), jnp.ones(1), value_fn=well, num=3).axes[0].tolist()
        [-0.026, 0.0, 0.026]
    """
    grid_axes(num, 1 if span is None else span, 2)  # Refuse an impossible grid before any work.
    directions = random_directions(
        jax.random.split(key), params, value_fn, normalization, mask, filter_axes
    )
    flat = along(params, *directions)
    if span is None:
        span = 1.0 if value_fn is None else basin_span(value_fn, flat)
    return dataclasses.replace(
        flat,
        axes=grid_axes(num, span, 2),
        kind="random_plane",
        settings=key_settings(key) | {"normalization": normalization},
    )


def pca_plane(
    checkpoints: Iterable[PyTree], *, num: Num = 25, span: Span | None = None
) -> Projection:
    """The plane through the last checkpoint along a trajectory's two principal directions.

    `.settings["explained_variance"]` holds their shares of the variance. A surface over this
    plane comes with the trajectory. The default span holds the trajectory with a margin.
    """
    trees = tuple(checkpoints)
    if len(trees) < 3:
        raise ValueError(f"A PCA plane needs at least 3 `checkpoints`; got {len(trees)}.")
    check_trees({f"checkpoint {t}": tree for t, tree in enumerate(trees)})
    variances, vectors = np.linalg.eigh(gram(trees, np.eye(len(trees)) - 1 / len(trees)))
    top, vectors = variances[:-3:-1], vectors[:, :-3:-1]
    if top[1] <= len(trees) * _rounding_noise(trees[-1]) + 1e-14 * top[0]:
        raise ValueError("The `checkpoints` lie on one line; use `line(first, last)`.")
    vectors = vectors * np.where(vectors[0] >= vectors[-1], 1, -1)
    path = (vectors - vectors[-1]) * np.sqrt(top)
    directions = [direction_from(trees, weights) for weights in (vectors / np.sqrt(top)).T]
    shares = (top / variances.sum()).tolist()
    return dataclasses.replace(
        along(trees[-1], *directions, num=num, span=_around(path) if span is None else span),
        kind="pca_plane",
        labels=tuple(f"PC {k + 1} ({share:.1%})" for k, share in enumerate(shares)),
        batch_norm="repair",
        checkpoints=trees,
        settings={"explained_variance": shares},
    )


def key_settings(key: jax.Array) -> dict[str, Any]:
    """Returns a key as JSON values, from which `jax.random.wrap_key_data` rebuilds it."""
    return {"key": jax.random.key_data(key).tolist(), "key_impl": str(jax.random.key_impl(key))}


def _between(
    kind: str,
    trees: tuple[PyTree, ...],
    weights: Callable[..., tuple[Any, ...]],
    corners: Any,
    axes: tuple[np.ndarray, ...],
    labels: tuple[str, ...],
) -> Projection:
    check_trees(dict(zip("abcd", trees, strict=False)))
    moving, anchors = differing_leaves(trees), np.array(corners, float)
    return Projection(kind, axes, labels, trees, weights, moving, anchors, "repair")


def _around(points: np.ndarray) -> list[list[float]]:
    low, high = points.min(axis=0), points.max(axis=0)
    margin = 0.25 * (high - low)
    return np.stack([low - margin, high + margin], axis=1).tolist()


def _rounding_noise(tree: PyTree) -> float:
    """Returns the squared distance by which rounding alone can move a tree."""
    leaves = take(tree, weight_indices(tree))
    epsilon = max((float(jnp.finfo(wide_dtype(leaf)).eps) for leaf in leaves), default=0.0)
    return epsilon**2 * gram([tree], [[1]]).item()
