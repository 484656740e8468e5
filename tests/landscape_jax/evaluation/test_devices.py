import functools
import os
import socket
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lab_jax
import landscape_jax as lj
from landscape_jax._src.curvature import hessian
from landscape_jax._src.evaluation import sweep
from tests.landscape_jax.helpers import KEY, close, examples, loop, mlp, normal
from tests.landscape_jax.helpers import loss as mlp_loss

DATA = normal(0, 16, 8), normal(1, 16, 4)
A, B = ({"kernel": normal(seed, 8, 4)} for seed in (2, 3))


def loss(params, batch):
    return ((jnp.tanh(batch[0] @ params["kernel"]) - batch[1]) ** 2).mean()


def test_no_point_is_computed_on_two_devices():
    seen = []

    def note(w):
        seen.append(float(w))
        return w

    lj.evaluate(lambda w: jax.pure_callback(note, w, w), lj.line(0.0, 7.0, num=8), chunk_size=1)
    close(sorted(seen), np.arange(8))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_data_and_parameters_give_one_devices_results(axis_type):
    def measures(a, b, data):
        plane = lj.evaluate(loss, lj.random_plane(KEY, a, num=3), data, batch_size=12)
        line = lj.evaluate(loss, lj.line(a, b, num=3), data)
        top = lj.hessian_eigenvalues(loss, a, data, key=KEY, k=2)
        return np.concatenate([plane["loss"].ravel(), line["loss"], top.values])

    expected = measures(A, B, DATA)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    a, b = jax.device_put((A, B), NamedSharding(mesh, P(None, "model")))
    with jax.set_mesh(mesh):
        close(measures(a, b, jax.device_put(DATA, NamedSharding(mesh, P("data")))), expected)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_compiled_steps_export_without_callbacks_or_float64(platform, monkeypatch):
    modules, run, multiply = [], sweep._run, hessian._multiply

    def export(step, static, args):
        exporter = jax.export.export(
            jax.jit(functools.partial(step, *args[:static])), platforms=[platform]
        )
        modules.append(exporter(*args[static:]).mlir_module())
        return step

    spy = types.SimpleNamespace(lower=lambda *args: export(run, 2, args).lower(*args))
    monkeypatch.setattr(sweep, "_run", spy)
    monkeypatch.setattr(hessian, "_multiply", lambda *args: export(multiply, 1, args)(*args))
    lj.evaluate(loss, lj.line(A, B, num=3), DATA)
    lj.hessian_trace(loss, A, DATA, key=KEY, samples=2)
    assert len(modules) == 3
    assert not any("f64" in text or "python_" in text for text in modules)


def test_a_surface_through_binary_networks_quantizes_each_point():
    def binary_loss(latent, batch):
        quantize = lambda w: lab_jax.binary()(w, jnp.ones_like(w)) if w.ndim > 1 else w
        return mlp_loss(jax.tree.map(quantize, latent), batch)

    plane, data = lj.plane(mlp(0), mlp(1), mlp(2), num=4), examples()
    close(lj.evaluate(binary_loss, plane, data)["loss"], loop(binary_loss, plane, data))


WORKER = """
import sys, jax, numpy as np, landscape_jax as lj
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address,
                           cluster_detection_method="deactivate", initialization_timeout=300)
x = np.arange(6, dtype="f")
line = lj.line(jax.numpy.zeros(()), jax.numpy.ones(()), num=7)
loss = lambda w, x: ((w * x) ** 2).mean()
surface = lj.evaluate(loss, line, x, devices=jax.devices(), chunk_size=1)
np.testing.assert_allclose(surface["loss"], line.axes[0] ** 2 * (x**2).mean(), rtol=1e-5)

mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
split = jax.NamedSharding(mesh, jax.P("data"))
line = lj.line(*jax.device_put((0 * x, 0 * x + 1), split), num=7)
np.testing.assert_allclose(lj.evaluate(loss, line, x)["loss"], surface["loss"], rtol=1e-5)
"""


def test_two_processes_split_the_points_or_the_weights_and_both_get_the_surface():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, env = [sys.executable, "-c", WORKER, address], os.environ | {"JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(2)]
    try:
        assert [worker.wait(400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
