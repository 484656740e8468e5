"""rbm_jax beside scikit-learn, learnergy, and the binomial samplers of JAX and PyTorch."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import rbm_jax

from ..experiments.rbm._common import stack
from ._bench import Bench

_SGD = optax.sgd(0.1)


def epoch(bench: Bench) -> None:
    """One whole call of `fit` on host data, with batches of 100."""
    count, visible, hidden = bench.pick((100, 8, 4), (10_000, 784, 500), (10_000, 2304, 1700))
    data = _binary(count, visible)
    with _saved(data) as path:
        peers = {
            name: bench.peer("torch", f"rbm.{function}_epoch", path=path, hidden=hidden)
            for name, function in (("scikit-learn", "sklearn"), ("learnergy", "learnergy"))
        }
    multinary = rbm_jax.Multinary()
    variants: dict[str, Any] = {
        "SGD": ({}, {"optimizer": _SGD}),
        "defaults": ({}, {}),
        "contrastive divergence": ({}, {"sampler": rbm_jax.ContrastiveDivergence()}),
        "Gaussian visible units": ({"visible": rbm_jax.Gaussian()}, {}),
        "multinary, defaults": ({"visible": multinary, "hidden": multinary}, {}),
    }
    for name, (units, options) in list(variants.items())[: bench.pick(1, None, None)]:
        rbm = rbm_jax.RBM(visible, hidden, rngs=nnx.Rngs(0), **units)
        ours = bench.time(functools.partial(_one_epoch, rbm, data, **options))
        bench.row(f"epoch of {count} on {visible}×{hidden}, {name}", ours, {} if units else peers)


def sampler(bench: Bench) -> None:
    """Exact binomial draws with 255 trials."""
    count, key = bench.pick(100, 10**6, 10**7), jax.random.key(0)
    logits = 2 * jax.random.normal(key, (count,))
    plain = jax.jit(lambda key, x: jax.random.binomial(key, 255, jax.nn.sigmoid(x)) / 255)
    others = {
        "jax.random.binomial": bench.time(plain, key, logits),
        "torch.binomial": bench.peer("torch", "rbm.torch_binomial", count=count),
    }
    bench.row(f"{count:,} draws", bench.time(rbm_jax.Multinary().sample, key, logits), others)


def layer(bench: Bench) -> None:
    """A dense layer's functions, called eagerly."""
    count, visible, hidden = bench.pick((4, 8, 4), (500, 600, 300), (5000, 600, 300))
    data, key = _binary(count, visible), jax.random.key(0)
    rbm = rbm_jax.RBM(visible, hidden, rngs=nnx.Rngs(0))
    narrow = rbm_jax.RBM(visible, bench.pick(2, 14, 17), rngs=nnx.Rngs(0))
    symbols = (data[:, : visible // 4] * 3).astype(int)
    potts = rbm_jax.RBM(visible // 4, hidden, visible=rbm_jax.Categorical(4), rngs=nnx.Rngs(0))
    sweeps = bench.pick(2, 20, 20)
    with _saved(data) as path:
        peer = lambda method: {
            "scikit-learn": bench.peer(
                "torch", "rbm.sklearn_method", path=path, hidden=hidden, method=method
            )
        }
        bench.row(f"hidden means of {count}", bench.time(rbm, data), peer("transform"))
        bench.row("gibbs", bench.time(rbm.gibbs, key, data), peer("gibbs"))
        pseudo = bench.time(rbm_jax.pseudo_log_likelihood, rbm, data, key)
        bench.row("pseudo_log_likelihood, one site", pseudo, peer("score_samples"))
    annealing: dict[str, Any] = {"temperatures": sweeps, "data": data}

    def step_of(sampler: rbm_jax.Sampler) -> Any:
        return functools.partial(sampler.step, rbm, data, key, sampler.init(rbm, data, key))

    calls = {
        "reconstruct": lambda: rbm.reconstruct(data),
        "free_energy": lambda: rbm.free_energy(data),
        "contrastive_loss and gradient": lambda: jax.grad(rbm_jax.contrastive_loss)(rbm, data, key),
        f"sample, {sweeps} sweeps": lambda: rbm.sample(key, count, sweeps=sweeps),
        f"inpaint, {sweeps} sweeps": lambda: rbm.inpaint(key, data, data[0] > 0, sweeps=sweeps),
        f"ais, {sweeps} steps": lambda: rbm_jax.ais(rbm, key, chains=count, **annealing),
        f"reverse_ais, {sweeps} steps": lambda: rbm_jax.reverse_ais(
            rbm, key, data, chains=1, **annealing
        ),
        f"exact log_likelihood, {narrow.n_hidden} hidden": lambda: rbm_jax.log_likelihood(
            narrow, data
        ),
        f"log_partition, {narrow.n_hidden} hidden": lambda: rbm_jax.log_partition(narrow),
        f"exact sample, {narrow.n_hidden} hidden": lambda: narrow.sample(key, count),
        "gibbs, categorical": lambda: potts.gibbs(key, symbols),
        "sheet": lambda: rbm_jax.sheet(data.reshape(count, 2, -1, 1)),
        "filters": lambda: rbm_jax.filters(rbm, (2, visible // 2, 1)),
        "step of PersistentChains": step_of(rbm_jax.PersistentChains()),
        "step of ParallelTempering": step_of(rbm_jax.ParallelTempering()),
        "step of AnnealedChains": step_of(rbm_jax.AnnealedChains()),
    }
    for name, call in list(calls.items())[: bench.pick(2, None, None)]:
        bench.row(name, bench.time(call, seconds=0.2))


def convolution(bench: Bench) -> None:
    """A colour stack of multinary layers."""
    count, size, channels = bench.pick((2, 4, (2,)), (200, 24, (24, 48)), (200, 76, (24, 48)))
    images = np.random.default_rng(0).random((count, size, size, 3), np.float32)
    model = stack(images.shape[1:], channels)
    work = f"{count} images of {size}×{size}, channels {channels}"
    bench.row(f"epoch of {work}", bench.time(_one_epoch, model, images, seconds=0.2))
    bench.row(f"reconstruct {work}", bench.time(model.reconstruct, images, seconds=0.2))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stack.safetensors")
        bench.row("save", bench.time(rbm_jax.save, path, model, seconds=0.1))
        bench.row("load", bench.time(rbm_jax.load, path, seconds=0.1))


def quality(bench: Bench) -> None:
    """The measures of sample quality."""
    count, width = bench.pick((20, 4), (2000, 512), (6400, 512))
    real, generated = np.random.default_rng(0).normal(size=(2, count, width)).astype(np.float32)
    for measure in (rbm_jax.frechet_distance, rbm_jax.diversity):
        timing = bench.time(measure, real, generated, seconds=0.2)
        bench.row(f"{measure.__name__} of {count}×{width}", timing)


def _binary(count: int, width: int) -> np.ndarray:
    return (np.random.default_rng(0).random((count, width)) < 0.13).astype(np.float32)


def _one_epoch(model: rbm_jax.Layer | rbm_jax.Stack, data: np.ndarray, **options: Any) -> None:
    rbm_jax.fit(model, data, key=jax.random.key(0), epochs=1, progress=False, **options)


@contextlib.contextmanager
def _saved(data: np.ndarray) -> Iterator[str]:
    """The peers read the same examples from a file."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := str(Path(folder, "data.npy")), data)
        yield path


CASES = {case.__name__: case for case in (epoch, sampler, layer, convolution, quality)}
