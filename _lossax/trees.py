"""Naming, selecting and comparing the leaves of a pytree."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

PyTree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]
Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]


@functools.cache
def _is_box_type(kind: type) -> bool:
    bases = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("flax."))
    return not {"Variable", "AxisMetadata"}.isdisjoint(bases)


def is_box(node: Any) -> bool:
    """Whether a node is one of Flax's wrappers around an array, such as `nnx.Param`."""
    kind: type = type(node)
    return _is_box_type(kind)


def paths(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[Path]:
    """Returns each leaf's keys as plain names, in flattening order.

    A Flax box adds no name, since `nnx.Optimizer` shows `init` the leaf at ['kernel'].value and
    `update` at ['kernel']. Any other field called `value` keeps its name.
    """
    plain = lambda keys: tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
    stops = lambda node: is_box(node) or (is_leaf is not None and is_leaf(node))
    found = []
    for keys, node in jax.tree.leaves_with_path(tree, stops):
        inside = jax.tree.leaves_with_path(node, is_leaf) if is_box(node) else [((), node)]
        found += [plain(keys) + plain(rest[1:]) for rest, _ in inside]
    return found


def owners(tree: PyTree, is_owner: Callable[[Any], bool]) -> list[Any]:
    """Returns, for each leaf, the outermost node around it that passes a test, or `None`."""
    nodes = jax.tree.leaves(tree, is_owner)
    return [node if is_owner(node) else None for node in nodes for _ in jax.tree.leaves(node)]


def map_with_paths(
    fn: Callable[..., Any],
    tree: PyTree,
    *others: PyTree,
    is_leaf: Callable[[Any], bool] | None = None,
) -> PyTree:
    """Like `jax.tree.map_with_path`, but gives `fn` the plain names of `paths`."""
    names = iter(paths(tree, is_leaf))
    return jax.tree.map(lambda *leaves: fn(next(names), *leaves), tree, *others, is_leaf=is_leaf)


def leaf_name(path: Path) -> str:
    """Returns a name such as ``Dense_0/kernel`` for messages, tables and files."""
    return "/".join(path) or "<root>"


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """Returns each leaf with its name, in flattening order."""
    return list(zip(map(leaf_name, paths(tree)), jax.tree.leaves(tree), strict=True))


def is_floating(leaf: Any) -> bool:
    """Whether a leaf is a real floating array, or the shape and dtype of one."""
    # Equinox modules also hold functions and strings.
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) if dtype is None else jnp.issubdtype(dtype, jnp.floating)


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf is floating, real or complex. Equinox modules also hold functions."""
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def floating(tree: PyTree, like: PyTree) -> PyTree:
    """Replaces by `None` each leaf that is not floating in `like`."""
    return jax.tree.map(lambda p, x: x if is_floating(p) else None, like, tree)


def fill(tree: PyTree, like: PyTree, filler: Callable[[jax.Array], jax.Array]) -> PyTree:
    """Undoes `floating`, with `filler` of the leaf in `like` for each one it removed."""
    leaves = iter(jax.tree.leaves(tree))
    return jax.tree.map(lambda p: next(leaves) if is_floating(p) else filler(p), like)


def is_key(leaf: Any) -> bool:
    """Whether a leaf holds typed random keys, which NumPy cannot."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def wide_dtype(leaf: Any) -> jnp.dtype:
    """Returns the dtype for statistics about a leaf: its own, but at least float32."""
    return jnp.promote_types(jnp.result_type(leaf), jnp.float32)


def tree_for(option: PyTree | Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """Returns an option that is a tree, or a function from ``params`` to one, as a tree."""
    # An Equinox module full of booleans is callable, yet it is a tree.
    is_function = callable(option) and all(map(callable, jax.tree.leaves(option)))
    return option(params) if is_function else option


def resolve_mask(mask: Mask, params: PyTree) -> PyTree:
    """Expands an optax-style mask to one Python boolean for each leaf of ``params``.

    Args:
        mask: A tree of booleans, a prefix of one, or a function from ``params`` to either.
        params: The tree whose structure the result has.
    """
    mask = tree_for(mask, params)
    # Matching by name lets one mask serve NNX variables and bare arrays alike.
    flags = dict(zip(paths(mask), map(bool, jax.tree.leaves(mask)), strict=True))

    def flag_for(path: Path, _: Any) -> bool:
        for length in range(len(path) + 1):
            if path[:length] in flags:
                return flags[path[:length]]
        raise ValueError(
            f"`mask` has no entry for the leaf {leaf_name(path)}. Pass a tree of booleans shaped "
            "like the parameters, a prefix of one, or a function that returns one."
        )

    return map_with_paths(flag_for, params)


def check_alike(first: PyTree, second: PyTree, first_name: str, second_name: str) -> None:
    """Raises a ``ValueError`` that names the first leaf whose presence or shape differs."""
    ours, theirs = (
        {name: jnp.shape(leaf) for name, leaf in named_leaves(tree)} for tree in (first, second)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            here, there = (
                f"of shape {shapes[name]}" if name in shapes else "missing"
                for shapes in (ours, theirs)
            )
            raise ValueError(
                f"The leaf {name} is {here} in {first_name} but {there} in {second_name}. "
                "Pass trees of the same model."
            )
