"""The rule for `axis_name`, on traces alone. The contract suite checks the values it leads to."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from _lossax import jaxpr
from _lossax.replicas import Replicas, splitting_axes

ROWS = jnp.ones((4, 3))
REPLICAS, PARTS, SEPARATE = Replicas(("i",)), Replicas((), ("i",)), Replicas(())


def shard_map(spec, **options):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return lambda fn: jax.shard_map(
        fn, mesh=mesh, in_specs=(spec, P("i")), out_specs=P(), **options
    )


MAPS = {
    "shared": shard_map(P()),
    "differing": shard_map(P("i")),
    "unchecked": shard_map(P(), check_vma=False),
    "pmap": lambda fn: jax.pmap(fn, "i"),
    "unnamed pmap": jax.pmap,
    "vmap": lambda fn: jax.vmap(fn, axis_name="i"),
}
LOSSES = {
    "own": lambda w, x: w.sum() * x.sum(),
    "own key": lambda w, x: w.sum() * x.sum() * lax.axis_index("i"),
    "averaged": lambda w, x: jax.jit(lambda y: lax.pmean(y, "i"))(w.sum() * x.sum()),
    "gathered": lambda w, x: lax.all_gather(w, "i").sum() * x.sum(),
}


def outcome(kind, fn):
    seen = []
    try:
        jax.eval_shape(MAPS[kind](lambda w, x: seen.append(fn(w, x))), ROWS, ROWS)
    except ValueError as error:
        if "`axis_name`" not in str(error):
            raise
        return "asks"
    return seen[0]


@pytest.mark.parametrize(
    ("kind", "loss", "expected"),
    [
        ("shared", "own", REPLICAS),
        ("shared", "averaged", REPLICAS),
        ("differing", "own", SEPARATE),
        ("differing", "own key", SEPARATE),
        ("differing", "averaged", PARTS),
        ("differing", "gathered", PARTS),
        ("unchecked", "own", "asks"),
        ("unchecked", "averaged", REPLICAS),
        ("unchecked", "gathered", "asks"),
        ("pmap", "own", "asks"),
        ("pmap", "own key", "asks"),
        ("pmap", "averaged", REPLICAS),
        ("unnamed pmap", "own", SEPARATE),
        ("vmap", "own", SEPARATE),
        ("vmap", "averaged", REPLICAS),
        ("vmap", "gathered", "asks"),
    ],
)
def test_the_default_is_read_from_types_and_collectives(kind, loss, expected):
    def find(axis_name):
        traced = lambda w, x: jaxpr.trace(lambda w: LOSSES[loss](w, x), w)[0]
        return outcome(kind, lambda w, x: Replicas.find(axis_name, w, traced(w, x)))

    assert find(None) == expected
    assert find(()) == SEPARATE
    assert find("i") == REPLICAS


def test_one_gradient_reveals_replicas_that_were_cast_to_varying():
    def find(w, x):
        loss = jaxpr.trace(lambda w: LOSSES["own"](w, x), w)[0]
        return Replicas.find(None, w, loss, gradients=lax.pmean(w, "i"))

    assert outcome("differing", find) == REPLICAS


@pytest.mark.parametrize(
    ("kind", "default", "named"),
    [("shared", (), ()), ("differing", "asks", ("i",)), ("pmap", (), ("i",)), ("vmap", (), ("i",))],
)
def test_without_a_loss_only_a_leaf_that_differs_is_in_doubt(kind, default, named):
    axes = lambda axis_name: outcome(kind, lambda w, _: splitting_axes(axis_name, w, "The leaf w"))
    assert (axes(None), axes("i"), axes(())) == (default, named, ())
