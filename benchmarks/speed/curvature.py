"""Timings of `landscape_jax`'s curvature and RK2, beside PyHessian, curvlinops and eigenthings."""

import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import psutil
from matplotlib.figure import Figure

import landscape_jax

from .. import peers
from ..harness.timing import Timing
from ..models import pretrained
from ..models.tasks import cross_entropy
from ..peers.curvature import PRODUCTS, TOLERANCES, loosest
from ._bench import Bench
from .landscape import _Problem, _problem

# Each of these 33 words, with the space before it, is one token.
_TEXT = (
    "The shape of a loss says how far a step may go before it does harm and along most "
    "directions a trained network is nearly flat but along a few it rises fast"
)


def eigenvalues(model: str, count: int, bench: Bench) -> None:
    """PyHessian's defaults, beside ours and a looser tolerance; errors are against a tight run."""
    count = bench.pick(count, count, 10 * count)
    problem = _problem(bench, model, count, steps=10)
    arguments = problem.loss, problem.network, problem.data
    top = functools.partial(landscape_jax.hessian_eigenvalues, *arguments, key=jax.random.key(0))
    for k in (1, 5):
        exact = top(k=k, tolerance=1e-5).values
        theirs, found = _pyhessian(problem, model, k) if bench.size != "smoke" else (None, [])
        error = lambda values, exact=exact: np.abs(values / exact - 1).max()
        its_error = np.median([error(values) for values in found]) if found else None
        for tolerance in (1e-3, 3e-2):
            call = functools.partial(top, k=k, tolerance=tolerance)
            ours, errors = bench.time(call, seconds=0.3), {"error": error(call().values)}
            work = f"top {k} of {problem.name}, {count:,} examples, tolerance {tolerance}"
            bench.row(work, ours, {"PyHessian": theirs}, **errors, **{"its error": its_error})


def _pyhessian(problem: _Problem, model: str, k: int) -> tuple[Timing | None, list[Any]]:
    answer = _in_pytorch("landscapes.eigenvalues", problem, model, k=k)
    return (Timing(*answer[0]), answer[1]) if answer else (None, [])


def _in_pytorch(target: str, problem: _Problem, model: str, **arguments: Any) -> Any:
    """Calls a peer with the same weights and data."""
    inputs, labels = map(np.asarray, problem.data)
    weights = []
    for name, layer in sorted(jax.device_get(problem.network["params"]).items()):
        kernel = layer["kernel"]
        if model == "cnn" and name == "Dense_0":  # PyTorch flattens channels first.
            kernel = kernel.reshape(16, 64, 10).swapaxes(0, 1).reshape(1024, 10)
        weights += [kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T, layer["bias"]]
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "network.npz"), np.moveaxis(inputs, -1, 1), labels, *weights)
        return peers.call("torch", target, device=device, model=model, path=str(path), **arguments)


def spectra(model: str, count: int, bench: Bench) -> None:
    """Beside curvlinops and hessian-eigenthings, each at its loosest setting that is accurate."""
    problem, key = _problem(bench, model, count, steps=10), jax.random.key(0)
    on = lambda function, **options: function(
        problem.loss, problem.network, problem.data, key=key, **options
    )
    top = lambda tolerance: on(landscape_jax.hessian_eigenvalues, k=5, tolerance=tolerance).values
    tolerance = loosest(top, TOLERANCES, exact := top(1e-3))
    product = landscape_jax.hessian_product(
        lambda p: problem.loss(p, problem.data), problem.network
    )
    counted = landscape_jax.top_eigenpairs(
        jax.jit(product), problem.network, key=key, k=5, tolerance=tolerance
    )
    jobs = {
        "top five": (lambda: top(tolerance), int(counted.steps)),
        "trace": (lambda: on(landscape_jax.hessian_trace, samples=PRODUCTS), PRODUCTS),
        "density": (lambda: on(landscape_jax.hessian_density, steps=PRODUCTS, samples=1), PRODUCTS),
    }
    theirs = bench.size != "smoke" and _in_pytorch(
        "curvature.spectra", problem, model, exact=exact.tolist()
    )
    for job, (call, products) in jobs.items():
        ours, work = bench.time(call, seconds=0), f"{job} of {problem.name}, {count:,} examples"
        if not theirs:
            bench.row(work, ours, products=products)
        for name, (timing, its) in theirs[job].items() if theirs else ():
            bench.row(
                work, ours, {name: Timing(*timing)}, products=products, **{"its products": its}
            )


def measures(bench: Bench) -> None:
    """The other functions of a loss and a data set, on a network with batch normalization."""
    key, count = jax.random.key(0), bench.pick(300, 300, 3000)
    _, apply, loss, a, data = _problem(bench, "norm", count)
    on = lambda function, loss=loss, **options: lambda: function(loss, a, data, key=key, **options)
    outputs = lambda params, batch: apply(params, batch[0])
    each = lambda z, batch: optax.softmax_cross_entropy_with_integer_labels(z, batch[1])
    matrices = {
        "gauss_newton": landscape_jax.gauss_newton(outputs, lambda *args: each(*args).mean()),
        "fisher": landscape_jax.fisher(outputs),
        "empirical_fisher": landscape_jax.empirical_fisher(lambda p, b: each(outputs(p, b), b)),
    }
    samples = bench.pick(4, 100, 100)
    calls: dict[str, Callable[[], Any]] = {
        "hessian_plane": on(landscape_jax.hessian_plane),
        "hessian_extremes": on(landscape_jax.hessian_extremes),
        "hessian_trace": on(landscape_jax.hessian_trace, samples=samples),
        "hessian_diagonal": on(landscape_jax.hessian_diagonal, samples=samples),
        "hessian_density": on(landscape_jax.hessian_density),
        "curvature_ratio, 3×3": lambda: landscape_jax.curvature_ratio(
            loss, landscape_jax.random_plane(key, a, num=3), data, key=key
        ),
    }
    if bench.size != "smoke":
        calls |= {
            "hessian_trace, XTrace": on(landscape_jax.hessian_trace, method="xtrace"),
            "hessian_diagonal, XDiag": on(landscape_jax.hessian_diagonal, method="xdiag"),
            "layer_curvature": on(landscape_jax.layer_curvature),
        }
        for name, matrix in matrices.items():
            calls[f"top eigenvalue of {name}"] = on(landscape_jax.hessian_eigenvalues, matrix)
    for name, call in calls.items():
        bench.row(f"{name}, {count:,} examples", bench.time(call, seconds=0.1))


def solvers(bench: Bench) -> None:
    """The pure solvers, each compiled whole with its product."""
    problem = _problem(bench, "mlp", count := bench.pick(100, 100, 1000))
    every: Any = [
        landscape_jax.estimate_trace,
        landscape_jax.estimate_diagonal,
        landscape_jax.estimate_density,
        landscape_jax.extreme_eigenvalues,
        landscape_jax.top_eigenpairs,
    ]

    def solve(solver: Callable[..., Any], params: Any, data: Any) -> Any:
        product = landscape_jax.hessian_product(lambda p: problem.loss(p, data), params)
        return solver(product, params, key=jax.random.key(0))

    for solver in every[: bench.pick(1, None, None)]:
        ours = bench.time(jax.jit(functools.partial(solve, solver)), problem.network, problem.data)
        bench.row(f"{solver.__name__} of {problem.name}, {count:,} examples", ours)


def monitor(bench: Bench) -> None:
    """Training for two default periods with the sharpness monitor, beside the plain optimizer."""
    problem = _problem(bench, "mlp", count := bench.pick(100, 100, 1000))
    adam, steps = optax.adam(1e-4), bench.pick(2, 500, 500)

    def train(tx: Any, params: Any, data: Any) -> Any:
        def step(carry: Any, _: None) -> Any:
            (params, state), value_fn = carry, lambda p: problem.loss(p, data)
            updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]

    timed = lambda tx: bench.time(
        jax.jit(functools.partial(train, tx)), problem.network, problem.data
    )
    tx = landscape_jax.monitor_sharpness(adam, preconditioner=landscape_jax.adam_preconditioner())
    work = f"{steps} steps of {problem.name}, {count:,} examples"
    bench.row(f"monitor_sharpness: {work}", timed(tx), {"plain Adam": timed(adam)})

    def picture() -> None:
        bound, ax = landscape_jax.stability_bound(1e-4, "adam"), Figure().subplots()
        landscape_jax.plot_sharpness(np.arange(steps), np.ones(steps), bound, ax=ax)

    bench.row(f"plot_sharpness, {steps} points", bench.time(picture, seconds=0))


def top_eigenvalue(bench: Bench) -> None:
    """At `large`, the top eigenvalue to 1% of SmolLM2, stacked for `scan`; else of an MLP."""
    import resource  # Not on Windows.

    if bench.size == "large":
        params, config = pretrained.load(name := pretrained.SMOLLM2)
        params = pretrained.stack(params, "model.layers")
        tokenizer = json.loads((pretrained.folder(name) / "tokenizer.json").read_bytes())
        data: Any = np.array([[tokenizer["model"]["vocab"][f"Ġ{word}"] for word in _TEXT.split()]])
        logits = lambda p, tokens: pretrained.llama(p, tokens[:, :-1], config)
        loss = lambda p, tokens: cross_entropy(logits(p, tokens), tokens[:, 1:])
    else:
        name, _, loss, params, data = _problem(bench, "mlp", 32)
    started, key = time.perf_counter(), jax.random.key(0)
    top = landscape_jax.hessian_eigenvalues(loss, params, data, key=key, tolerance=0.01)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    # A second difference along the vector checks the value. This step changes the loss by 0.005.
    step = float(np.sqrt(0.01 / top.values[0]))
    at = jax.jit(lambda t, p, v: loss(optax.tree.add_scale(p, t, v), data))
    losses = np.array([at(t, params, top.vectors[0]) for t in (-step, 0.0, step)], float)
    bench.rows.append(
        {
            "work": f"top eigenvalue of {name}",
            "first call, s": seconds,
            "process peak, MB": round(peak / 1e6),
            "eigenvalue": top.values[0],
            "residual": top.residuals[0],
            "second difference": np.diff(losses, 2).item() / step**2,
        }
    )


def rk2(bench: Bench) -> None:
    """A step with RK2 beside a plain one, which computes half the gradients."""
    count = bench.pick(100, 100, 1000)
    problem, sgd = _problem(bench, "mlp", count), optax.sgd(1e-3)

    def timed(tx: Any, value_and_grad: Callable[..., Any]) -> Timing:
        @functools.partial(jax.jit, donate_argnums=0)
        def step(carry: Any, batch: Any) -> Any:
            params, state = carry
            _, grads = value_and_grad(params, batch)
            updates, state = tx.update(
                grads, state, params, value_fn=lambda p: problem.loss(p, batch)
            )
            return optax.apply_updates(params, updates), state

        params = jax.tree.map(lambda x: x.copy(), problem.network)
        return bench.time_steps(step, (params, tx.init(params)), problem.data, seconds=0.3)

    plain = jax.value_and_grad(problem.loss)
    beside = {"plain SGD": timed(sgd, plain)}
    work = f"a step of {problem.name}, {count:,} examples"
    bench.row(f"rk2: {work}", timed(optax.chain(landscape_jax.rk2(1e-3), sgd), plain), beside)
    wrapped = landscape_jax.rk2_value_and_grad(problem.loss, 1e-3)
    bench.row(f"rk2_value_and_grad: {work}", timed(sgd, wrapped), beside)


CASES = {
    "eigenvalues-mlp": functools.partial(eigenvalues, "mlp", 1000),
    "eigenvalues-cnn": functools.partial(eigenvalues, "cnn", 200),
    "spectra-mlp": functools.partial(spectra, "mlp", 1000),
    "spectra-cnn": functools.partial(spectra, "cnn", 200),
    "measures": measures,
    "solvers": solvers,
    "monitor": monitor,
    "top-eigenvalue": top_eigenvalue,
    "rk2": rk2,
}
