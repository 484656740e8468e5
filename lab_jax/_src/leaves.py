"""Matching the leaves of parameters, gradients and state by name.

Structure will not do: Flax shows `init` boxed variables and `update` bare arrays, and the
state has entries for the quantized leaves only.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import optax

from _lossax.trees import PyTree, path_parts

Name: TypeAlias = tuple[str, ...]


def label(name: Name) -> str:
    """Returns a name as messages, tables and files spell it."""
    return "/".join(name) or "<root>"


def by_name(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Name, Any]:
    """Returns the leaves of a tree under their names."""
    return {path_parts(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def replace(
    tree: PyTree, values: Mapping[Name, Any], is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """Returns the tree with the named leaves exchanged."""
    return jax.tree.map_with_path(
        lambda path, leaf: values.get(path_parts(path), leaf), tree, is_leaf=is_leaf
    )


def mirror(params: PyTree, values: Mapping[Name, Any], *, keep_boxes: bool = True) -> PyTree:
    """Returns a tree like `params` that holds `values`, and `optax.MaskedNode` elsewhere.

    A Flax box carries its parameter's sharding, so it suits only values of that shape.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    nodes = {path[: len(path_parts(path))] for path in paths}  # A box, or else the leaf itself.

    def fill(path: jax.tree_util.KeyPath, node: Any) -> Any:
        if (name := path_parts(path)) not in values:
            return optax.MaskedNode()
        return jax.tree.map(lambda _: values[name], node) if keep_boxes else values[name]

    return jax.tree.map_with_path(
        fill, params, is_leaf=lambda path, _: path in nodes, is_leaf_takes_path=True
    )


def find(state: PyTree, kind: Any) -> list[Any]:
    """Returns the outermost nodes of a type, however deep in optax's wrappers they lie."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def unbox(node: Any) -> Any:
    """Returns the array in a Flax variable, or the array itself."""
    (array,) = jax.tree.leaves(node)
    return array
