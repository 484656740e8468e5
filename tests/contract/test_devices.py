"""Every transformation gives one device's result on several, under one rule for `axis_name`."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.contract.subjects import (
    assert_close,
    batch_at,
    compiled,
    loop,
    loss,
    make_batches,
    make_params,
    scan,
    types,
)


def make_mesh(shape, names, axis_type=AxisType.Auto):
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


def shard_map(fn, in_specs, out_specs, **options):
    mesh = make_mesh((4,), ("i",))
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


def one_on_each_device(fn):
    """`pmap`, written with `shard_map`."""
    member = lambda tree: jax.tree.map(lambda x: x[None], fn(jax.tree.map(lambda x: x[0], tree)))
    return shard_map(member, P("i"), P("i"))


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def quarters():
    return tuple(np.stack(np.split(array, 4, axis=1)) for array in make_batches())


def averaged_loss(params, batch):
    return lax.pmean(loss(params, batch), "i")


def train_on_own_loss(tx, params, batches):
    """The usual data-parallel loop: `value_fn` is the device's own, and gradients are averaged."""

    def step(carry, batch):
        params, state = carry
        value_fn = lambda p: loss(p, batch)
        grads = lax.pmean(jax.grad(averaged_loss)(params, batch), "i")
        updates, state = tx.update(grads, state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), None

    return lax.scan(step, (params, tx.init(params)), batches)[0][0]


def unless_it_asks(call):
    """Returns the result, or `None` if the transformation asked for `axis_name`."""
    try:
        return jax.device_get(call())
    except ValueError as error:
        if "axis_name" not in str(error):
            raise
        return None


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_20_sharded_batch_and_params_match_one_device(family, params, axis_type):
    mesh = make_mesh((2, 2), ("batch", "model"), axis_type)
    place = lambda tree, spec: jax.device_put(tree, NamedSharding(mesh, spec))
    specs = {"dense": {"kernel": P(None, "model"), "bias": P("model")}, "gain": P()}
    expected = jax.device_get(loop(family, params)[0])
    with jax.set_mesh(mesh):
        params = jax.tree.map(place, params, specs)
        batches = place(make_batches(), P(None, "batch"))
        # The scan also proves that the state's sharded types do not change.
        after = jax.jit(lambda p, b: scan(family(), p, b))(params, batches)
        if axis_type == AxisType.Explicit:
            assert types(after) == types(params)
    assert_close(jax.device_get(after), expected)


def test_20_replicas_with_an_averaged_loss_need_no_axis_name(family, params):
    train = lambda p, batches: scan(family(), p, batches, loss=averaged_loss)
    after = shard_map(train, (P(), P(None, "i")), P())(jax.device_get(params), make_batches())
    assert_close(
        jax.device_get(after), jax.device_get(loop(family.on_replicas or family, params)[0])
    )


@pytest.mark.parametrize("kind", ["shard_map", "pmap"])
def test_20_replicas_with_their_own_losses_are_right_or_ask(family, params, kind):

    def train(**options):
        fn = functools.partial(train_on_own_loss, family(**options))
        if kind == "shard_map":
            return shard_map(fn, (P(), P(None, "i")), P())(jax.device_get(params), make_batches())
        return jax.tree.map(lambda x: x[3], jax.pmap(fn, "i")(stacked([params] * 4), quarters()))

    after = unless_it_asks(train) or jax.device_get(train(axis_name="i"))
    assert_close(after, jax.device_get(loop(family.on_replicas or family, params)[0]))


@pytest.mark.parametrize("kind", ["shard_map", "pmap"])
def test_20_separate_models_are_not_coupled(family, kind):
    members = [make_params(seed=seed) for seed in range(4)]

    def train(**options):
        # One step, since a scan would need every counter in the state cast to varying.
        def first_step(params):
            tx, value_fn = family(**options), lambda p: loss(p, batch_at(0))
            grads = jax.grad(value_fn)(params)
            updates, _ = tx.update(grads, tx.init(params), params, value_fn=value_fn)
            return optax.apply_updates(params, updates)

        mapped = (jax.pmap if kind == "pmap" else one_on_each_device)(first_step)
        return mapped(stacked(members))

    after = unless_it_asks(train) or jax.device_get(train(axis_name=()))
    assert_close(after, stacked([loop(family, member, steps=[0])[0] for member in members]))


def test_20_a_kernel_split_inside_shard_map_is_right_or_asks(family, params):
    specs = {"dense": {"kernel": P(None, "i"), "bias": P("i")}, "gain": P()}

    def train(**options):
        fn = lambda p, batches: scan(family(**options), p, batches, loss=averaged_loss)
        mapped = shard_map(fn, (specs, (P(), P(None, None, "i"))), specs)
        return mapped(jax.device_get(params), make_batches())

    after = unless_it_asks(train)
    if family.quantizes:
        after = after or jax.device_get(train(axis_name="i"))
    if after is None:
        assert family.needs_whole_layers
    else:
        assert_close(after, jax.device_get(loop(family, params)[0]))


def test_step_lowers_for_accelerators_without_callbacks_or_float64(subject, params):
    init, one_step = compiled(subject)
    export = jax.export.export(one_step, platforms=["cuda", "tpu"])
    exported = export(params, init(params), batch_at(0))
    # `export` itself refuses a host callback.
    assert not re.search(r"[<x]f64>", exported.mlir_module())
