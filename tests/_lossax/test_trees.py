from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from _lossax.trees import check_alike, named_leaves, resolve_mask

PARAMS = {"a": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}, "b": [jnp.ones(1), None]}


def test_leaves_are_named_by_their_paths():
    assert [name for name, _ in named_leaves(PARAMS)] == ["a/bias", "a/kernel", "b/0"]


def test_nnx_variables_and_their_arrays_have_one_name():
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    for tree in (state, nnx.to_pure_dict(state)):
        assert [name for name, _ in named_leaves(tree)] == ["bias", "kernel"]


def test_only_a_flax_box_loses_the_name_value():
    class Head(NamedTuple):
        query: object
        value: object

    tree = {"head": Head(nn.Partitioned(1.0, ()), 2.0), "boxed": Head(3.0, nnx.Param(4.0))}
    names = ["boxed/query", "boxed/value", "head/query", "head/value"]
    assert [name for name, _ in named_leaves(tree)] == names
    assert resolve_mask(Head(False, True), Head(1.0, 2.0)) == (False, True)


@pytest.mark.parametrize(
    ("mask", "flags"),
    [
        (True, [True, True, True]),
        ({"a": True, "b": False}, [True, True, False]),
        (lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params), [False, True, False]),
    ],
)
def test_masks_expand_to_every_leaf(mask, flags):
    assert jax.tree.leaves(resolve_mask(mask, PARAMS)) == flags


def test_a_callable_module_of_booleans_is_a_tree():
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    mask = jax.tree.map(lambda leaf: leaf.ndim > 1, layer)
    assert jax.tree.leaves(resolve_mask(mask, layer)) == [True, False]


def test_a_mask_without_a_leaf_names_it():
    with pytest.raises(ValueError, match="b/0"):
        resolve_mask({"a": True}, PARAMS)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([jnp.ones(3)], r"b/0 is of shape \(1,\) in x but of shape \(3,\) in y"),
        ([], "missing in y"),
    ],
)
def test_unlike_trees_name_the_leaf(other, message):
    with pytest.raises(ValueError, match=message):
        check_alike(PARAMS, PARAMS | {"b": other}, "x", "y")
