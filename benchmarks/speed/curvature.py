"""Timings of `landscape_jax`'s curvature and RK2, beside PyHessian."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import landscape_jax

from .. import peers
from ..harness.timing import Timing
from ._bench import Bench
from .landscape import _Problem, _problem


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
        answer = peers.call(
            "torch", "landscapes.eigenvalues", device=device, model=model, path=str(path), k=k
        )
    return (Timing(*answer[0]), answer[1]) if answer else (None, [])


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
    every = [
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
    "measures": measures,
    "solvers": solvers,
    "monitor": monitor,
    "rk2": rk2,
}
