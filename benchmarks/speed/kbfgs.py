"""K-BFGS: the time to Muon's loss, a step, its compilation, and preparing a run."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import kbfgs_jax

from ..data import datasets
from ..errors import UsageError
from ..experiments.kbfgs._shared.optimizers import BY_NAME, DEFAULTS, muon
from ..experiments.kbfgs._shared.tasks import MNIST_ENCODERS
from ..harness import training
from ..harness.timing import Timing
from ..models import networks, tasks
from ._bench import Bench

_STEPS = 20  # In one timed call, so that it averages over each method's update period.
_METHODS: dict[str, Callable[[], optax.GradientTransformationExtraArgs]] = {
    "kbfgs": kbfgs_jax.kbfgs,
    "scale_by_kbfgs": lambda: optax.chain(
        kbfgs_jax.scale_by_kbfgs(), optax.scale(-DEFAULTS["learning_rate"])
    ),
    "kbfgs, memory=32": lambda: kbfgs_jax.kbfgs(memory=32),
    "kbfgs_2020": lambda: kbfgs_jax.kbfgs_2020(1e-3, 1.0),
    "kbfgs_2021, update_period=10": lambda: kbfgs_jax.kbfgs_2021(1e-3, 1.0, update_period=10),
}


def _problem(model: Any, inputs: np.ndarray, classes: int) -> tuple[Callable, Any, tuple]:
    """Returns a classifier's loss, its parameters and a batch."""
    shape = inputs.shape if inputs.dtype.kind == "i" else len(inputs)
    batch = jax.device_put((inputs, np.random.default_rng(0).integers(classes, size=shape)))
    variables = jax.jit(model.init)(jax.random.key(0), batch[0])

    def loss(params: Any, batch: tuple) -> jax.Array:
        given = variables | {"params": params}
        logits, _ = model.apply(given, batch[0], True, mutable=["batch_stats"])
        return tasks.cross_entropy(logits, batch[1])

    return loss, variables["params"], batch


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def _mlp(width: int, depth: int, batch_size: int) -> tuple[Callable, Any, tuple]:
    model = networks.MLP((width,) * (depth - 1), 10, batch_norm=False)
    return _problem(model, _normal(batch_size, width), 10)


def _step(tx: Any, loss: Callable, carry: tuple, batch: tuple, one_pass: bool = False) -> tuple:
    params, state = carry
    value_fn: Callable = lambda p: loss(p, batch)
    if one_pass:
        _, grads, value_fn = kbfgs_jax.differentiate(value_fn, params)
    else:
        grads = jax.grad(value_fn)(params)
    updates, state = optax.with_extra_args_support(tx).update(
        grads, state, params, value_fn=value_fn
    )
    return optax.apply_updates(params, updates), state


def _time(
    bench: Bench, tx: Any, problem: tuple, jit: bool = True, one_pass: bool = False
) -> Timing:
    loss, params, batch = problem
    step: Callable = functools.partial(_step, tx, loss, one_pass=one_pass)
    step = jax.jit(step, donate_argnums=0) if jit else step
    count = bench.pick(1, _STEPS, _STEPS)
    steps = lambda carry: functools.reduce(step, itertools.repeat(batch, count), carry)
    timing = bench.time_steps(steps, jax.jit(lambda p: (p, tx.init(p)))(params), seconds=0.3)
    return timing._replace(
        **{k: getattr(timing, k) / count for k in ("median", "lowest", "highest")}
    )


def _time_peers(bench: Bench, problem: tuple) -> dict[str, Timing]:
    peers = {"Adam": optax.adam(1e-3)} | bench.pick({}, *[{"Muon": muon(1e-2)}] * 2)
    return {name: _time(bench, tx, problem) for name, tx in peers.items()}


def _compare(
    bench: Bench, work: str, problem: tuple, methods: tuple[str, ...] = ("kbfgs",)
) -> None:
    others = _time_peers(bench, problem)
    for name in methods:
        bench.row(f"{name}: step of {work}", _time(bench, _METHODS[name](), problem), others)


def race(bench: Bench) -> None:
    """Whole trainings of an MNIST autoencoder, at the lengths and rate that `kbfgs-race` found."""
    name, steps = bench.pick((None, 4), ("mnist-small", 200), ("mnist-paper", 250))
    try:
        images = datasets.load_images("mnist" if name else "digits", bench.data_dir)
    except UsageError as error:
        bench.rows.append({"work": f"not run: {error}"})
        return
    model = networks.Autoencoder(MNIST_ENCODERS[name] if name else (4,))
    task = tasks.autoencoding(model, images.train_images, images.test_images)

    def train(who: str, rate: float, steps: int, **options: Any) -> tuple[Timing, float]:
        hyper = {"learning_rate": rate, "steps": steps}
        options |= {"steps_per_epoch": steps, "measure": ("train",), "measure_limit": 10_000}
        result = training.train(task, training.Plan(BY_NAME[who], 1, 1000, hyper, **options))
        seconds, compiling = result.final("seconds"), result.final("compile_seconds")
        return Timing(seconds, seconds, seconds, seconds + compiling), result.final("train_loss")

    theirs, target = train("Muon", 0.04, bench.pick(4, 300, 300))
    ours, loss = train(
        "K-BFGS", DEFAULTS["learning_rate"], steps, differentiate=kbfgs_jax.differentiate
    )
    work = f"kbfgs: {steps} steps of the encoder {model.encoder}"
    outcome = {"loss": loss, "Muon's loss": target, "reached": "yes" if loss <= target else "no"}
    bench.row(work, ours, {"Muon, 300 steps": theirs}, **outcome)


def dense(bench: Bench) -> None:
    width, batch_size = bench.pick((4, 8), (384, 512), (832, 1104))
    problem = _mlp(width, bench.pick(1, 5, 5), batch_size)
    methods = bench.pick(("kbfgs_2020",), tuple(_METHODS), tuple(_METHODS))
    _compare(bench, f"an MLP {width} wide, batch {batch_size}", problem, methods)


def convolution(bench: Bench) -> None:
    channels, batch_size = bench.pick(((2,), 4), ((24, 48, 96), 96), ((52, 104, 208), 208))
    problem = _problem(networks.CNN(channels, 10), _normal(batch_size, 28, 28, 3), 10)
    methods = bench.pick(("kbfgs",), *[("kbfgs", "kbfgs_2021, update_period=10")] * 2)
    _compare(bench, f"a CNN of {channels} channels, batch {batch_size}", problem, methods)


def attention(bench: Bench) -> None:
    width, layers, batch_size = bench.pick((4, 0, 2), (96, 2, 16), (208, 2, 36))
    tokens = np.random.default_rng(1).integers(300, size=(batch_size, 48), dtype=np.int32)
    problem = _problem(networks.Transformer(300, width, layers), tokens, 300)
    _compare(bench, f"a transformer {width} wide, {tokens.size} tokens", problem)


def recurrent(bench: Bench) -> None:
    """Layers under a scan, where only `differentiate` spares the second pass."""
    cells, batch_size = bench.pick((2, 2), (160, 24), (344, 52))
    tokens = np.random.default_rng(1).integers(90, size=(batch_size, 40), dtype=np.int32)
    problem = _problem(networks.LSTM(90, cells, max(2, cells // 4)), tokens, 90)
    peers = _time_peers(bench, problem)
    for one_pass in bench.pick((True,), (False, True), (False, True)):
        ours = _time(bench, kbfgs_jax.kbfgs(), problem, one_pass=one_pass)
        how = "with differentiate" if one_pass else "with a plain value_fn"
        bench.row(
            f"kbfgs: step of an LSTM of {cells} cells, batch {batch_size}, {how}", ours, peers
        )


def eager(bench: Bench) -> None:
    width, batch_size = bench.pick((2, 2), (384, 512), (832, 1104))
    problem = _mlp(width, bench.pick(1, 5, 5), batch_size)
    ours, adam = (
        _time(bench, tx, problem, jit=False) for tx in (kbfgs_jax.kbfgs(), optax.adam(1e-3))
    )
    bench.row(f"kbfgs: step of an MLP {width} wide, without jit", ours, {"Adam": adam})


def compilation(bench: Bench) -> None:
    depth = bench.pick(1, 48, 480)
    loss, params, batch = _mlp(64, depth, 32)

    def compile_time(tx: Any) -> Timing:
        carry = params, jax.eval_shape(tx.init, params)

        def compile_afresh() -> None:
            if bench.size != "smoke":
                jax.clear_caches()
            jax.jit(functools.partial(_step, tx, loss)).lower(carry, batch).compile()

        return bench.time(compile_afresh, seconds=0)

    adam = {"Adam": compile_time(optax.adam(1e-3))}
    for name in bench.pick(("kbfgs",), ("kbfgs", "kbfgs_2020"), ("kbfgs",)):
        bench.row(f"{name}: trace and compile {depth} layers", compile_time(_METHODS[name]()), adam)


def preparation(bench: Bench) -> None:
    depth, batches = bench.pick((1, 1), (12, 10), (120, 10))
    loss, params, batch = _mlp(bench.pick(2, 96, 96), depth, 128)
    value_fn, tx = lambda p: loss(p, batch), kbfgs_jax.kbfgs_2020(0.3, 0.3)
    mesh, state = jax.make_mesh((jax.device_count(),), ("data",)), jax.eval_shape(tx.init, params)
    like = tx.init(params)
    stored = jax.device_get(like)
    calls = {
        "factor_shardings": lambda: len(kbfgs_jax.factor_shardings(state, mesh)),
        "upgrade_state": lambda: kbfgs_jax.upgrade_state(stored, like),
        "describe": lambda: kbfgs_jax.describe(value_fn, params).state_bytes,
        "find_layouts": lambda: kbfgs_jax.find_layouts(value_fn, params),
        f"warm_start from {batches} batches": lambda: kbfgs_jax.warm_start(
            tx, params, [value_fn] * batches
        ),
    }
    for name, call in calls.items():
        bench.row(f"{name}: {depth} layers", bench.time(call, seconds=0.3))


def tuning(bench: Bench) -> None:
    """A whole search. It compiles at each call, and its number of trials varies."""
    width, batch_size, steps = bench.pick((2, 2, 1), (96, 128, 20), (208, 276, 20))
    loss, params, batch = _mlp(width, bench.pick(1, 3, 3), batch_size)
    found: list[kbfgs_jax.Tuning] = []
    call = lambda: found.append(kbfgs_jax.tune(loss, params, [batch], steps=steps))
    timing = bench.time(call, seconds=0)
    bench.row(f"tune: runs of {steps} steps, {width} wide", timing, trials=len(found[0].trials))


CASES = {
    "race": race,
    "dense": dense,
    "convolution": convolution,
    "attention": attention,
    "recurrent": recurrent,
    "eager": eager,
    "compilation": compilation,
    "preparation": preparation,
    "tuning": tuning,
}
