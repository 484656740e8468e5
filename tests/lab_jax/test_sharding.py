"""Each way of summing over groups, with the leaves themselves split over devices."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import noise_like, normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

# Large enough that even a quarter is summed in runs; the sorted leaf is small.
PARAMS = {"gates": normal(256, 256), "sorted": normal(8, 8), "bits": normal(256, 256, seed=1)}


def optimizer(**options):
    rules = {
        "gates": lab_jax.binary(groups={-1: 2}, **options),
        "sorted": lab_jax.ternary(per_channel=True, **options),
        "bits": lab_jax.multibit(3, block_size=None, **options),
    }
    return lab_jax.lab(0.1, quantizer=rules)


def two_steps(tx, params, grads):
    params, state = lab_jax.init(tx, params)
    for _ in range(2):
        params, state = helpers.stepper(tx)(params, state, grads)
    return params, state


@pytest.fixture(scope="module")
def expected():
    return jax.jit(two_steps, static_argnums=0)(optimizer(), PARAMS, noise_like(PARAMS, 0))[0]


def assert_equal_to_rounding(params, expected):
    # A scale's last bit may differ, and with it the code of a weight on a boundary.
    for name, leaf in params.items():
        assert np.mean(~np.isclose(leaf, expected[name], rtol=3e-4)) < 1e-3


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_train_export_and_multiply(kind, expected):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))
    sharding = NamedSharding(mesh, P("rows", "columns"))
    with jax.set_mesh(mesh):
        params, grads = jax.device_put((PARAMS, noise_like(PARAMS, 0)), sharding)
        params, state = jax.jit(two_steps, static_argnums=0)(optimizer(), params, grads)
        assert params["gates"].sharding.is_equivalent_to(sharding, 2)
        assert_equal_to_rounding(params, expected)
        packed = lab_jax.pack(params, state)
        helpers.assert_same_bits(lab_jax.unpack(packed), params)
        for batch, binary_inputs in [(2, False), (2, True), (4, False), (36, True)]:
            x = np.sign(normal(batch, 256))
            split = jax.device_put(x, NamedSharding(mesh, P("rows")))
            result = lab_jax.matmul(split, packed["gates"], binary_inputs=binary_inputs)
            chex.assert_trees_all_close(result, x @ np.asarray(params["gates"]), atol=1e-4)


def test_groups_extend_over_a_named_axis_inside_shard_map(expected):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    local = lambda params, grads: two_steps(optimizer(axis_name="rows"), params, grads)[0]
    run = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))
    assert_equal_to_rounding(run(PARAMS, noise_like(PARAMS, 0)), expected)


def test_every_way_of_summing_lowers_for_accelerators():
    run = jax.jit(lambda params: two_steps(optimizer(), params, params)[0])
    module = jax.export.export(run, platforms=["cuda", "tpu"])(PARAMS).mlir_module()
    assert "f64" not in module
    assert "callback" not in module


def test_explicit_axes_need_no_mesh_context():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))
    w = jax.device_put(PARAMS["sorted"], NamedSharding(mesh, P("rows")))
    params, _ = helpers.train(lab_jax.lab(1e-12, quantizer=lab_jax.twn(groups={0: 2})), w, 1)
    np.testing.assert_allclose(params, lab_jax.twn(groups={0: 2})(PARAMS["sorted"]), rtol=1e-4)
