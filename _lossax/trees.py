"""Naming, selecting and comparing the leaves of a pytree."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

PyTree: TypeAlias = Any
Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]


def path_parts(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """Returns a key path as plain names, alike for NNX variables and the arrays inside them."""
    # `nnx.Optimizer` shows `init` the leaf at ['kernel'].value, and `update` at ['kernel'].
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def leaf_name(path: jax.tree_util.KeyPath) -> str:
    """Returns a name such as ``Dense_0/kernel`` for messages, tables and files."""
    return "/".join(path_parts(path)) or "<root>"


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """Returns each leaf with its name, in flattening order."""
    return [(leaf_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def is_floating(leaf: Any) -> bool:
    """Whether a leaf is a real floating array, or the shape and dtype of one."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.floating)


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
    flags = {path_parts(path): bool(flag) for path, flag in jax.tree.leaves_with_path(mask)}

    def flag_for(path: jax.tree_util.KeyPath, _: Any) -> bool:
        parts = path_parts(path)
        for length in range(len(parts) + 1):
            if parts[:length] in flags:
                return flags[parts[:length]]
        raise ValueError(
            f"`mask` has no entry for the leaf {leaf_name(path)}. Pass a tree of booleans shaped "
            "like the parameters, a prefix of one, or a function that returns one."
        )

    return jax.tree.map_with_path(flag_for, params)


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
