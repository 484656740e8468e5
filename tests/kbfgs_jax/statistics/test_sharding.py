"""Several devices must give the results of one."""

import functools
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kbfgs_jax
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import Slots
from tests.kbfgs_jax.helpers import dense_params, make_step, mlp_loss, normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
TX = kbfgs_jax.kbfgs()
PARAMS, BATCHES = dense_params(20, 16, 20), normal(5, 16, 20)


def make_mesh(kind):
    return jax.make_mesh((4,), ("data",), (kind,))


def run(step, carry, place=lambda batch: batch):
    for batch in np.asarray(BATCHES):
        carry, _ = step(carry, place(batch))
    return carry


@functools.cache
def on_one_device():
    return jax.device_get(run(jax.jit(make_step(TX, mlp_loss)), (PARAMS, TX.init(PARAMS)))[0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_factors_stay_sharded_and_change_nothing(kind):
    expected, mesh = on_one_device(), make_mesh(kind)
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, P())
        shardings = kbfgs_jax.factor_shardings(jax.eval_shape(TX.init, params), mesh)
        state = jax.jit(TX.init, out_shardings=shardings)(params)
        options = {"out_shardings": ((None, shardings), None)} if kind == AxisType.Auto else {}
        step = jax.jit(make_step(TX, mlp_loss), **options)
        params, state = run(step, (params, state), lambda x: jax.device_put(x, P("data")))
    chex.assert_trees_all_close(jax.device_get(params), expected, atol=1e-4)
    factors = [x for x in jax.tree.leaves(state) if x.ndim == 3 and x.shape[-1] >= 8]
    assert len(factors) >= 4
    assert all(x.addressable_shards[0].data.size == x.size // 4 for x in factors)


def test_an_unknown_axis_is_named():
    with pytest.raises(ValueError, match=re.escape("`axis_name` has {'model'}")):
        kbfgs_jax.factor_shardings(
            jax.eval_shape(TX.init, PARAMS), make_mesh(AxisType.Auto), "model"
        )


def test_a_step_inside_shard_map():
    expected, mesh = on_one_device(), make_mesh(AxisType.Explicit)
    step = make_step(TX, lambda p, x: jax.lax.pmean(mlp_loss(p, x), "data"))
    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))
    carry = jax.device_put((PARAMS, TX.init(PARAMS)), NamedSharding(mesh, P()))
    params, _ = run(step, carry, lambda x: jax.device_put(x, NamedSharding(mesh, P("data"))))
    chex.assert_trees_all_close(jax.device_get(params), expected, atol=1e-4)


def first_update(loss, kernel, state):
    params = {"kernel": kernel}
    return TX.update(jax.grad(loss)(params), state, params, value_fn=loss)[0]["kernel"]


def on_each_device(loss, kernels):
    states = jax.vmap(lambda kernel: TX.init({"kernel": kernel}))(kernels)
    update = lambda *own: first_update(loss, *jax.tree.map(lambda x: x[0], own))[None]
    specs = dict.fromkeys(("in_specs", "out_specs"), P("data"))
    return jax.jit(jax.shard_map(update, mesh=make_mesh(AxisType.Auto), **specs))(kernels, states)


def test_a_model_split_inside_shard_map_is_refused():
    loss = lambda p: jax.lax.psum(jnp.mean(jnp.sin(BATCHES[0] @ p["kernel"])), "data")
    with pytest.raises(ValueError, match="K-BFGS needs whole layers"):
        on_each_device(loss, normal(4, 20, 4))


def test_each_device_may_train_a_model_of_its_own():
    loss, kernels = lambda p: jnp.mean(jnp.sin(BATCHES[0] @ p["kernel"])), normal(4, 20, 4)
    alone = jax.jit(lambda kernel: first_update(loss, kernel, TX.init({"kernel": kernel})))
    np.testing.assert_allclose(on_each_device(loss, kernels), [*map(alone, kernels)], atol=1e-5)


class Mixed(nn.Module):
    """A convolution, a scan, and an embedding whose rows do not belong to the examples."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (2,))(x) + nn.Embed(6, 4)(jnp.arange(6))[None]
        return nn.RNN(nn.SimpleCell(3))(x, initial_carry=jnp.zeros_like(x[:, 0, :3]))


def statistics(params, x, reduce=lambda loss: loss, axis_name=None):
    loss = lambda p: reduce(jnp.mean(jnp.sin(Mixed().apply(p, x))))
    network = Network(loss, params, Slots(params), axis_name)
    probes = network.statistics()
    shared = {
        name: (p.input_mean(), p.output_mean(), p.output_gradient(), p.diagonal())
        for name, p in probes.items()
    }
    rows = {
        name: (
            p.input_rows(10).gram(),
            p.output_rows(10).gram(),
            jnp.asarray(p.input_rows(10).count),
        )
        for name, p in probes.items()
    }
    return shared, rows


@functools.cache
def mixed_problem():
    x = normal(8, 6, 2)
    params = jax.tree.map(
        lambda s: normal(*s.shape) / 2, jax.eval_shape(Mixed().init, jax.random.key(0), x)
    )
    return jax.device_get((params, x, jax.jit(statistics)(params, x)))


@pytest.mark.parametrize(("check_vma", "averaged"), [(True, True), (True, False), (False, True)])
def test_statistics_inside_shard_map_whether_or_not_the_loss_is_averaged(check_vma, averaged):
    params, x, expected = mixed_problem()
    reduce = lambda loss: jax.lax.pmean(loss, "data") if averaged else loss
    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    mapped = jax.shard_map(
        functools.partial(statistics, reduce=reduce), mesh=make_mesh(AxisType.Auto), **specs
    )
    found = jax.device_get(jax.jit(mapped)(params, x))
    if not check_vma:  # Then nothing says that the embedding's rows repeat on each device.
        found[1]["6x4_lookup"] = expected[1]["6x4_lookup"]
    chex.assert_trees_all_close(found, expected, atol=1e-5)
