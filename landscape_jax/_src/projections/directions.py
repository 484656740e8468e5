"""Random directions, scaled to the weights that they perturb."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import model
from _lossax.trees import Mask, PyTree, is_inexact, resolve_mask, wide_dtype
from landscape_jax._src.leaves import put, refuse_packed, zero_direction

Normalization: TypeAlias = Literal["filter", "layer"] | None
FilterAxes: TypeAlias = Mapping[str, int | Sequence[int]]
ValueFn: TypeAlias = Callable[[PyTree], Any]


def random_direction(
    key: jax.Array,
    params: PyTree,
    *,
    value_fn: ValueFn | None = None,
    normalization: Normalization = "filter",
    mask: Mask | None = None,
    filter_axes: FilterAxes | None = None,
) -> PyTree:
    """Draws a Gaussian direction in which each filter has the norm of the filter that it moves.

    Args:
        key: A random key.
        params: The model. Running statistics and leaves that are not floating never move.
        value_fn: The loss, or any function of `params` that runs the model. It is only traced, to
            see which leaves are kernels and which way they face. Otherwise names and shapes
            decide, and a leaf that they leave in doubt is refused.
        normalization: `"filter"` for one norm per output unit, `"layer"` for one per leaf, or
            `None` for a standard normal. A filter of zeros stays where it is.
        mask: The leaves to move, as in optax. By default these are the kernels, or every leaf of a
            model that has none. `True` includes biases and scales, each normalized as a whole.
        filter_axes: Maps glob patterns of leaf names to the axes that make up one filter. It
            overrides all else: `{"blocks/*/kernel": 1}` for the shape (layers, in, out).

    Examples:
        >>> params = {"kernel": jnp.array([[3.0, 0.0], [4.0, 0.0]]), "bias": jnp.ones(2)}
        >>> direction = random_direction(jax.random.key(0), params)
        >>> jnp.linalg.norm(direction["kernel"], axis=0).round(4).tolist()
        [5.0, 0.0]

    References:
        Li et al., *Visualizing the Loss Landscape of Neural Nets*, arXiv:1712.09913.
    """
    return random_directions([key], params, value_fn, normalization, mask, filter_axes)[0]


def random_directions(
    keys: Iterable[jax.Array],
    params: PyTree,
    value_fn: ValueFn | None,
    normalization: Normalization,
    mask: Mask | None,
    filter_axes: FilterAxes | None,
) -> list[PyTree]:
    """Returns a `random_direction` for each key, having read the model once."""
    if normalization not in ("filter", "layer", None):
        raise ValueError(
            f"`normalization` must be 'filter', 'layer' or None; got {normalization!r}."
        )
    flags = jax.tree.leaves(resolve_mask(True if mask is None else mask, params))
    refuse_packed(params, (i for i, flag in enumerate(flags) if flag))
    read, leaves = model.read(params, value_fn), jax.tree.leaves(params)
    chosen = [i for i, leaf in enumerate(leaves) if flags[i] and is_inexact(leaf)]
    chosen = [i for i in chosen if read[i].role != model.Role.STATISTIC]
    if mask is None:
        chosen = [i for i in chosen if read[i].layouts] or chosen
    if not chosen:
        raise ValueError("There is nothing to move: `params` and `mask` leave no floating leaf.")
    given = _match(filter_axes or {}, {i: read[i].name for i in chosen})

    axes: dict[int, tuple[int, ...]] = {}
    if normalization == "layer":
        axes = {i: tuple(range(np.ndim(leaves[i]))) for i in chosen}
    elif normalization == "filter":
        axes = {i: _filter_axes(read[i], given.get(i)) for i in chosen}
    zero = zero_direction(params)
    draw = lambda key: [_normalized_noise(key, i, leaves[i], axes.get(i)) for i in chosen]
    return [put(zero, chosen, draw(key)) for key in keys]


@functools.partial(jax.jit, static_argnames="axes")
def _normalized_noise(
    key: jax.Array, index: int, leaf: jax.Array, axes: tuple[int, ...] | None
) -> jax.Array:
    leaf = leaf.astype(wide_dtype(leaf))
    # A flat draw compiles and runs faster; adding zeros gives it the leaf's sharding.
    noise = jax.random.normal(jax.random.fold_in(key, index), (leaf.size,), leaf.dtype)
    noise = noise.reshape(leaf.shape) + jnp.zeros_like(leaf)
    if axes is None:
        return noise
    target, norm = (jnp.sqrt(jnp.sum(jnp.abs(x) ** 2, axes, keepdims=True)) for x in (leaf, noise))
    return noise * (target / jnp.where(norm > 0, norm, 1))


def _filter_axes(leaf: model.Leaf, given: int | Sequence[int] | None) -> tuple[int, ...]:
    rank = len(leaf.shape)
    if given is not None:
        return np.lib.array_utils.normalize_axis_tuple(given, rank, f"filter_axes of {leaf.name}")
    if not leaf.layouts:
        return tuple(axis for axis in range(rank) if axis not in leaf.stack_axes)
    remedy = "Pass the loss as `value_fn`, or give the leaf's input axes in `filter_axes`."
    return leaf.settle(lambda layout: layout.input_axes, remedy)


def _match(filter_axes: FilterAxes, names: dict[int, str]) -> dict[int, int | Sequence[int]]:
    """Returns the axes that the user gave for each leaf; the first matching pattern wins."""
    given: dict[int, int | Sequence[int]] = {}
    for pattern, axes in filter_axes.items():
        matches = [i for i, name in names.items() if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(
                f"The pattern {pattern!r} in `filter_axes` matches no moving leaf. Their names "
                f"look like {next(iter(names.values()))!r}."
            )
        given = dict.fromkeys(matches, axes) | given
    return given
