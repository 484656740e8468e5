"""Matching the leaves of parameters, gradients and state by name.

Structure will not do: Flax shows `init` boxed variables and `update` bare arrays, and the
state has entries for the quantized leaves only.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from _lossax.trees import Path, PyTree, is_box, map_with_paths, paths


def by_name(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    """Returns the leaves of a tree under their names."""
    return dict(zip(paths(tree, is_leaf), jax.tree.leaves(tree, is_leaf), strict=True))


def replace(
    tree: PyTree, values: Mapping[Path, Any], is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """Returns the tree with the named leaves exchanged."""
    return map_with_paths(values.get, tree, is_leaf=is_leaf)


def mirror(params: PyTree, values: Mapping[Path, Any], *, keep_boxes: bool = True) -> PyTree:
    """Returns a tree like `params` that holds `values`, and `optax.MaskedNode` elsewhere.

    A Flax box carries its parameter's sharding, so it suits only values of that shape.
    """

    def fill(name: Path, node: Any) -> Any:
        if name not in values:
            return optax.MaskedNode()
        return jax.tree.map(lambda _: values[name], node) if keep_boxes else values[name]

    return map_with_paths(fill, params, is_leaf=is_box)


def find(state: PyTree, kind: Any) -> list[Any]:
    """Returns the outermost nodes of a type, however deep in optax's wrappers they lie."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def unbox(tree: PyTree) -> PyTree:
    """Returns the tree with each Flax variable as the array in it."""
    return jax.tree.map(lambda node: jax.tree.leaves(node)[0], tree, is_leaf=is_box)
