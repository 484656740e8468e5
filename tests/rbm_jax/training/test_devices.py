"""Several devices give one device's results, and every compiled step lowers for accelerators."""

import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rbm_jax
from rbm_jax import Multinary, Stack
from rbm_jax._src.model.base import params_of
from rbm_jax._src.training.step import Trainer
from tests.rbm_jax.helpers import KEY, binary_data, conv, dense, params

DATA = binary_data(16, 16)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(kind):
    return jax.make_mesh((jax.device_count(),), ("data",), (kind,))


def stack():
    return Stack(conv((4, 4, 1), 2, 2, hidden=Multinary(3), scale=0.3), dense(8, 3), coupling=0.5)


@jax.jit
def gradient(model, v):
    sampler = rbm_jax.ParallelTempering(temperatures=2)
    top, codes = model.layers[1], model(v, depth=1)
    negatives, _ = sampler.step(top, codes, KEY, sampler.init(top, codes, KEY))
    scores = rbm_jax.log_likelihood(top, negatives), rbm_jax.pseudo_log_likelihood(top, negatives)
    filled = model.inpaint(KEY, v, np.arange(16) < 8, sweeps=2)
    return jax.grad(rbm_jax.contrastive_loss)(model, v, KEY), scores, filled


@KINDS
def test_a_loop_of_ones_own(kind):
    expected = gradient(stack(), DATA)
    with jax.set_mesh(mesh_of(kind)):
        found = gradient(stack(), jax.device_put(DATA, P("data")))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), atol=1e-5)


def test_inside_shard_map():
    rbm, mesh = dense(16, 3, Multinary(3)), mesh_of(AxisType.Auto)
    keys = jax.random.split(KEY, mesh.size)
    loss = lambda m, v, key: rbm_jax.contrastive_loss(m, v, key, sweeps=2)
    mean = lambda m, v, keys: jax.lax.pmean(loss(m, v, keys[0]), "data")
    sharded = jax.shard_map(mean, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    looped = lambda m, v, keys: jax.vmap(loss, (None, 0, 0))(
        m, v.reshape(len(keys), -1, 16), keys
    ).mean()
    found, expected = (jax.jit(jax.grad(f))(rbm, DATA, keys) for f in (sharded, looped))
    chex.assert_trees_all_close(params(found), params(expected), atol=1e-5)


def train_and_anneal(data, **options):
    rbm = dense(16, 3, scale=0.3)
    sampler = rbm_jax.PersistentChains(chains=12)
    rbm_jax.fit(rbm, data, key=KEY, epochs=2, batch_size=8, sampler=sampler, **options)
    forward = rbm_jax.ais(rbm, KEY, chains=16, temperatures=50, data=data, **options)
    backward = rbm_jax.reverse_ais(rbm, KEY, data, chains=1, temperatures=50, data=data, **options)
    return params(rbm), forward, backward


def test_fit_and_annealing():
    expected = train_and_anneal(DATA)
    auto, explicit = mesh_of(AxisType.Auto), mesh_of(AxisType.Explicit)
    results = [
        train_and_anneal(DATA, mesh=auto),
        train_and_anneal(jax.device_put(DATA, NamedSharding(auto, P("data")))),
    ]
    with jax.set_mesh(explicit):
        results.append(train_and_anneal(jax.device_put(DATA, P("data"))))
    chex.assert_trees_all_close(expected, *results, atol=1e-4)


@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices")
def test_fit_really_splits_the_chains(monkeypatch):
    run, shapes = rbm_jax._src.training.step.Trainer.run, []

    def watched(*args):
        state, loss = run(*args)
        shapes.append((args[3].addressable_shards[0].data.shape[1], state.chains[0].sharding))
        return state, loss

    monkeypatch.setattr(rbm_jax._src.training.step.Trainer, "run", watched)
    train_and_anneal(DATA, mesh=mesh_of(AxisType.Auto))
    assert all(rows < 8 and not chains.is_fully_replicated for rows, chains in shapes)


def test_steps_lower_for_tpu_and_cuda_without_callbacks_or_float64():
    model = stack()
    top, graphs = model.layers[1], tuple(map(nnx.graphdef, model.layers))
    trainer = Trainer(
        graphs, 0.5, (rbm_jax.PersistentChains(),) * 2, optax.adam(1.0), centering=True
    )

    def work(v):
        state = trainer.init(tuple(map(params_of, model.layers)), (), v, 8, KEY)
        trained = trainer.run(state, (), v[None], v[:1, :2], None, KEY)
        annealed = top.sample(KEY, 2, anneal=True)
        return jax.tree.leaves((trained, annealed, gradient(model, v), model.sample(KEY, 2)))

    text = jax.export.export(jax.jit(work), platforms=["tpu", "cuda"])(DATA).mlir_module()
    assert "f64>" not in text
    assert not re.search(r"custom_call @\w*callback", text)


def test_importing_loads_nothing_heavy():
    script = """
import sys, rbm_jax
assert not {"matplotlib", "sklearn", "orbax.checkpoint", "scipy.stats"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
