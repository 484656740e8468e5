"""Timings of `landscape_jax`, beside loss-landscapes."""

import functools
import importlib.util
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import psutil
from matplotlib.figure import Figure

import landscape_jax

from ..harness.timing import Timing
from ..models import networks
from ..models.tasks import PyTree, cross_entropy
from ._bench import Bench


class _PaddedCNN(nn.Module):
    """Padded on both sides, as PyTorch does, so that the two can share weights."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32, 64):
            x = nn.relu(nn.Conv(features, (3, 3), 2, padding=1)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


_MODELS: dict[str, tuple[str, Any, tuple[int, ...]]] = {
    "mlp": ("784-512-256-10", networks.MLP((512, 256), 10, batch_norm=False), (784,)),
    "cnn": ("a 16-32-64 CNN", _PaddedCNN(), (32, 32, 3)),
    "resnet": ("ResNet-20", networks.ResNet(16, 10, (3, 3, 3)), (32, 32, 3)),
    "norm": ("a 96-200-72-10 MLP with batch norm", networks.MLP((200, 72), 10), (96,)),
    "tiny": ("6-4-10", networks.MLP((4,), 10, batch_norm=False), (6,)),
    "wide": ("784-4608-4608-10", networks.MLP((4608, 4608), 10, batch_norm=False), (784,)),
}


class _Problem(NamedTuple):
    name: str
    apply: Callable[..., Any]
    loss: Callable[..., jax.Array]
    network: PyTree
    data: tuple[jax.Array, jax.Array]


def _problem(bench: Bench, model: str, count: int, seed: int = 0, steps: int = 0) -> _Problem:
    """A network on ten noisy clusters, after some steps of Adam."""
    name, module, shape = _MODELS[bench.pick("tiny", model, model)]
    rng, labels = np.random.default_rng(0), np.arange(bench.pick(10, count, count)) % 10
    inputs = 0.2 * rng.normal(size=(10, *shape))[labels] + rng.normal(size=(len(labels), *shape))
    data = jax.device_put((inputs.astype(np.float32), labels.astype(np.int32)))
    loss = lambda network, batch: cross_entropy(module.apply(network, batch[0]), batch[1])

    def draw(path: Any, like: Any) -> np.ndarray:
        if like.ndim == 1:
            return np.full(like.shape, path[-1].key in ("scale", "var"), np.float32)
        scale = np.float32(like.shape[-1] / like.size) ** 0.5
        return scale * weights.standard_normal(like.shape, np.float32)

    weights = np.random.default_rng(seed + 1)
    shapes = jax.eval_shape(module.init, jax.random.key(0), data[0])
    network, tx = jax.device_put(jax.tree.map_with_path(draw, shapes)), optax.adam(1e-3)

    @jax.jit
    def step(network: PyTree, state: Any, batch: Any) -> tuple[PyTree, Any]:
        updates, state = tx.update(jax.grad(loss)(network, batch), state)
        return optax.apply_updates(network, updates), state

    state = jax.jit(tx.init)(network) if steps else None
    for _ in range(steps):
        network, state = step(network, state, data)
    return _Problem(name, module.apply, loss, network, data)


def _surface(problem: _Problem, num: int, **options: Any) -> landscape_jax.Surface:
    plane = landscape_jax.random_plane(jax.random.key(0), problem.network, num=num)
    return landscape_jax.evaluate(problem.loss, plane, problem.data, progress=False, **options)


def _peers(bench: Bench, model: str, count: int, num: int) -> dict[str, Timing | None]:
    layouts = {"loss-landscapes": False}
    if model != "mlp":
        layouts["loss-landscapes, channels last"] = True
    arguments: dict[str, Any] = {"model": model, "count": count, "num": num}
    return {
        name: bench.peer("torch", "landscapes.random_plane", channels_last=last, **arguments)
        for name, last in layouts.items()
    }


def plane(model: str, count: int, num: int, bench: Bench) -> None:
    """Drawing the directions, tracing and evaluating, as one call from a user."""
    count, num = bench.pick(count, count, 10 * count), bench.pick(3, num, num)
    problem = _problem(bench, model, count)
    ours = bench.time(lambda: _surface(problem, num), seconds=3)
    work = f"{num}×{num} plane of {problem.name}, {count:,} examples"
    bench.row(work, ours, _peers(bench, model, count, num))


def adaptive(bench: Bench) -> None:
    """A picture to 1% of its range, and its true error against the full grid."""
    problem = _problem(bench, "mlp", 1000, steps=10)
    for num in bench.pick([9], [21, 51], [67]):
        picture = functools.partial(_surface, problem, num, tolerance=0.01)
        ours, surface, exact = bench.time(picture), picture(), _surface(problem, num)["loss"]
        assert surface.error is not None
        columns = {
            "points computed": int(surface.computed.sum()),
            "reported error": surface.error["loss"] / np.ptp(exact),
            "true error": np.abs(surface["loss"] - exact).max() / np.ptp(exact),
        }
        work = f"{num}×{num} adaptive plane of {problem.name}"
        bench.row(work, ours, _peers(bench, "mlp", 1000, num), **columns)


def memory(bench: Bench) -> None:
    """Peak memory beside the grid's size and the number of batches, once compiled."""
    problem = _problem(bench, "norm", 200)
    plane = functools.partial(landscape_jax.random_plane, jax.random.key(0), problem.network)
    for num, batches in bench.pick([(3, 2)], [(21, 1), (201, 1), (21, 100)], [(21, 1000)]):
        options: dict[str, Any] = {"batches": [problem.data] * batches, "progress": False}
        run = functools.partial(landscape_jax.evaluate, problem.loss, plane(num=num), **options)
        landscape_jax.evaluate(problem.loss, plane(num=2), problem.data)
        before, ours = psutil.Process().memory_info().rss, bench.time(run, seconds=0)
        total = {"process MB": round((before + (ours.peak_bytes or 0)) / 1e6)}
        bench.row(f"{num}×{num} plane of {problem.name}, {batches} batches", ours, **total)


def large_model(bench: Bench) -> None:
    """25 million parameters."""
    problem, num = _problem(bench, "wide", 100), bench.pick(3, 3, 10)
    work = f"{num}×{num} plane of {problem.name}, 100 examples"
    bench.row(work, bench.time(lambda: _surface(problem, num)))


def measures(bench: Bench) -> None:
    """Every other function, on a network with batch normalization."""
    lj, key, count = landscape_jax, jax.random.key(0), bench.pick(300, 300, 3000)
    _, apply, loss, a, data = _problem(bench, "norm", count)
    b, c, d = (_problem(bench, "norm", count, seed).network for seed in (1, 2, 3))
    direction, on = lj.random_direction(key, a), functools.partial(lj.evaluate, loss, data=data)
    calls: dict[str, Callable[[], Any]] = {
        "barrier": lambda: lj.barrier(loss, a, b, data),
        "line, 25 points": lambda: on(lj.line(a, b, num=25)),
        "along, 25 points": lambda: on(lj.along(a, direction, num=25)),
        "bilinear, 11×11": lambda: on(lj.bilinear(a, b, c, d, num=11)),
        "barycentric, 11×11": lambda: on(lj.barycentric(a, b, c, num=11)),
        "plane, 11×11": lambda: on(lj.plane(a, b, c, num=11)),
        "pca_plane, 11×11, 4 checkpoints": lambda: on(lj.pca_plane([a, b, c, d], num=11)),
        "basin_width": lambda: lj.basin_width(loss, a, direction, data),
        "functional_distance": lambda: lj.functional_distance(apply, a, b, data[0]),
        "functional_profile": lambda: lj.functional_profile(apply, a, b, data[0]),
        "permutation_spec and align": lambda: lj.align(
            a, b, lj.permutation_spec(apply, a, data[0])
        ),
        "align_activations": lambda: lj.align_activations(apply, a, b, data[0]),
        "bezier, 100 steps": lambda: lj.bezier(loss, a, b, data, key=key, steps=100),
        "random_plane, finding its span": lambda: lj.random_plane(
            key, a, value_fn=lambda network: loss(network, data)
        ),
    }
    if bench.size != "smoke":
        calls["recompute_statistics"] = lambda: lj.recompute_statistics(loss, a, data)
    for name, call in calls.items():
        bench.row(f"{name}, {count:,} examples", bench.time(call, seconds=0.1))


def outputs(bench: Bench) -> None:
    """What can be done with a surface."""
    surface = _surface(_problem(bench, "tiny", 10), bench.pick(3, 51, 161))

    def picture() -> None:
        surface.plot(ax=(figure := Figure()).subplots())
        figure.savefig(io.BytesIO())

    with tempfile.TemporaryDirectory() as folder:
        calls: dict[str, Callable[[], Any]] = {
            "save": lambda: surface.save(Path(folder, "surface.npz")),
            "load": lambda: len(landscape_jax.Surface.load(Path(folder, "surface.npz")).axes),
            "plot": picture,
        }
        if importlib.util.find_spec("plotly"):
            calls["to_html"] = lambda: surface.to_html(Path(folder, "surface.html"))
        for name, call in list(calls.items())[: bench.pick(2, None, None)]:
            bench.row(f"{name}, {surface.computed.size:,} points", bench.time(call, seconds=0))


CASES = {
    "plane-mlp": functools.partial(plane, "mlp", 1000, 21),
    "plane-cnn": functools.partial(plane, "cnn", 500, 11),
    "plane-resnet": functools.partial(plane, "resnet", 100, 9),
    "adaptive": adaptive,
    "memory": memory,
    "large-model": large_model,
    "measures": measures,
    "outputs": outputs,
}
