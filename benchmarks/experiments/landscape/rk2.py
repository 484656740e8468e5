"""RK2 before each optimizer at equal gradient counts, and a test of why it does not help Adam."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

import landscape_jax

from ...harness import plots
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Plan, Result, State
from ...models.tasks import PyTree
from ._common import SMOKE, Model, Optimizer, Problem, Setup, kind_of, network_of, optimizer

_FRACTIONS = {"midpoint": 1 / 2, "Ralston": 2 / 3, "Heun": 1.0}
_ADADELTA_STEP = 0.1  # Adadelta has no step size of its own; this is SGD's usual one.
_DIAGNOSTICS = "gradient change", "step change", "cosine"
_STAGES = 4
_SMOKE: dict[str, Any] = SMOKE | {"optimizers": ("SGD",), "batch_size": 20}


@dataclasses.dataclass(frozen=True)
class Settings(Setup):
    model: Model = "vgg"
    methods: tuple[Literal["midpoint", "Ralston", "Heun"], ...] = ("midpoint", "Ralston", "Heun")
    regimes: tuple[Literal["small batch", "full batch", "full batch with b1 = 0"], ...] = (
        "small batch",
        "full batch",
        "full batch with b1 = 0",
    )
    multiples: tuple[float, ...] = (0.1, 1.0, 10.0, 100.0)  # Probe steps over Adam's rate.
    full_batch: int = 5000  # Images in the full-batch regimes.
    full_batch_gradients: int = 1000


SCALES = {
    "smoke": Settings(
        **_SMOKE,
        model="mlp",
        methods=("Heun",),
        regimes=("small batch",),
        multiples=(1.0,),
    ),
    "small": Settings(
        "fashion_mnist",
        train=10_000,
        shrink=2,
        width=8,
        epochs=8,
        batch_size=50,
        examples=1000,
        model="mlp",
        full_batch=1000,
        full_batch_gradients=80,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    run.report.text(
        "The arms of a table compute the same number of per-example gradients, so RK2 takes half "
        "the steps; a half-budget arm takes as many steps as RK2. Each arm's rate is tuned by its "
        "final training loss on the first seed."
    )
    problem = Problem(run, settings, settings.model, batch_norm=False)
    gradients = settings.epochs * problem.task.steps_per_epoch(problem.batch_size)
    if settings.optimizers:
        _compare(problem, gradients)
    for regime in settings.regimes:
        if regime == "small batch":
            _diagnose(problem, regime, problem.batch_size, gradients, 0.9)
        else:
            subset = dataclasses.replace(settings, train=settings.full_batch)
            whole = Problem(run, subset, settings.model, batch_norm=False)
            size, b1 = len(whole.task.splits["train"][0]), 0.9 * (regime == "full batch")
            _diagnose(whole, regime, size, settings.full_batch_gradients, b1)


def _compare(problem: Problem, gradients: int) -> None:
    rows, curves = [], {}
    settings: Any = problem.setup
    for name in settings.optimizers:
        size, hyper = problem.batch_size, {"kind": float(kind_of(name))}
        plans = {"plain": _plan(problem, optimizer, size, gradients, hyper)}
        plans["plain, half budget"] = _plan(problem, optimizer, size, gradients // 2, hyper)
        for method in settings.methods:
            extra = {"fraction": _FRACTIONS[method]}
            plans[method] = _plan(problem, _with_rk2, size, gradients // 2, hyper | extra)
        arms = {arm: _tuned(problem, f"{name}, {arm}", name, plan) for arm, plan in plans.items()}
        curves[name] = {arm: results for arm, (_, results) in arms.items()}
        rows += [{"optimizer": name, "arm": arm} | _outcome(*tuned) for arm, tuned in arms.items()]
    problem.run.report.table("RK2 at equal gradient counts", rows)
    caption = "Training loss; the band spans the seeds."
    options: dict[str, Any] = {"size": (3.2, 3.2), "squeeze": False}
    with problem.run.report.figure("curves", caption, 1, len(curves), **options) as axes:
        for ax, (name, results) in zip(axes.flat, curves.items(), strict=True):
            plots.curves(ax, results, "train_loss", log=True, legend=False)
            ax.set(title=name, xlabel="quarters of the arm's budget")
        plots.legend_below(axes, len(curves))


def _diagnose(problem: Problem, regime: str, size: int, gradients: int, b1: float) -> None:
    settings: Any = problem.setup
    half = functools.partial(_plan, problem, steps=gradients // 2)
    plans = {"Adam": _plan(problem, optax.adam, size, gradients, {"b1": b1})}
    plans["Adam, half budget"] = half(optax.adam, size, hyper={"b1": b1})
    if 2 * size <= len(problem.task.splits["train"][0]):
        plans["Adam, doubled batch"] = half(optax.adam, 2 * size, hyper={"b1": b1})
    probes = {f"RK2, h = {m:g} × rate": {"multiple": m, "aligned": 0} for m in settings.multiples}
    probes["probe along Adam's step"] = {"multiple": 0, "aligned": 1}
    for arm, hyper in probes.items():
        plan = half(_probing_adam, size, hyper=hyper | {"b1": b1})
        plans[arm] = dataclasses.replace(plan, monitor=_read_diagnostics)

    def sharpness(state: State) -> float:
        arguments = problem.loss, network_of(state), problem.sample
        return float(landscape_jax.hessian_eigenvalues(*arguments, key=jax.random.key(0)).values[0])

    rows = []
    for arm, plan in plans.items():
        rate, results = _tuned(problem, f"{regime}, {arm}", "Adam", plan, sharpness)
        top = [math.nan if r.diverged else r.kept for r in results]
        row = {"arm": arm} | _outcome(rate, results) | {"λmax": spread(top)}
        if plan.monitor:
            means = lambda key, runs=results: (r.column(f"batch_{key}")[1:].mean() for r in runs)
            row |= {
                key: spread(means(key) if not results[0].diverged else []).mean
                for key in _DIAGNOSTICS
            }
        if plan.hyper.get("multiple"):
            row["h λmax"] = rate * plan.hyper["multiple"] * spread(top).mean
        rows.append(row)
    problem.run.report.table(f"Adam, {regime}", rows)


def _plan(problem: Problem, build: Any, size: int, steps: int, hyper: dict[str, float]) -> Plan:
    stage = max(steps // _STAGES, 1)
    changes: dict[str, Any] = {"epochs": _STAGES, "batch_size": size, "steps_per_epoch": stage}
    return dataclasses.replace(
        problem.plan({}), optimizer=build, hyper=hyper, measure=("train", "test"), **changes
    )


def _tuned(
    problem: Problem,
    label: str,
    name: Optimizer,
    plan: Plan,
    keep: Callable[[State], Any] | None = None,
) -> tuple[float, list[Result]]:
    run, setup = problem.run, problem.setup
    plan = problem.tune(label, name, plan, by="train_loss")
    return plan.hyper["learning_rate"], run.repeat(
        label, problem.task, plan, setup.seeds, keep=keep
    )


def _outcome(rate: float, results: list[Result]) -> dict[str, Any]:
    return {
        "rate": rate,
        "training loss": spread(result.final("train_loss") for result in results),
        "test error": spread(result.final("test_error") for result in results),
    }


def _with_rk2(learning_rate: Any, kind: Any, fraction: Any) -> optax.GradientTransformation:
    step = jnp.where(kind == kind_of("Adadelta"), _ADADELTA_STEP, learning_rate)
    return optax.chain(landscape_jax.rk2(step, fraction), optimizer(learning_rate, kind))


class _ProbingState(NamedTuple):
    adam: optax.OptState
    diagnostics: jax.Array  # In the order of `_DIAGNOSTICS`.


def _probing_adam(
    learning_rate: Any, b1: Any, multiple: Any, aligned: Any
) -> optax.GradientTransformation:
    """Adam on Heun's gradient, probing along the raw gradient or, if `aligned`, Adam's step."""
    adam, tree = optax.adam(learning_rate, b1), optax.tree
    change = lambda new, old: tree.norm(tree.sub(new, old)) / (tree.norm(old) + 1e-30)

    def update(
        grads: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        plain, _ = adam.update(grads, state.adam)
        probe = tree.where(aligned > 0, plain, tree.scale(-multiple * learning_rate, grads))
        probed = jax.grad(extra["value_fn"])(tree.add(params, probe))
        mean = tree.scale(0.5, tree.add(grads, probed))
        step, moments = adam.update(mean, state.adam)
        cosine = tree.vdot(probe, step) / (tree.norm(probe) * tree.norm(step) + 1e-30)
        return step, _ProbingState(
            moments, jnp.stack([change(mean, grads), change(step, plain), cosine])
        )

    init = lambda params: _ProbingState(adam.init(params), jnp.zeros(len(_DIAGNOSTICS)))
    return optax.GradientTransformationExtraArgs(init, update)


def _read_diagnostics(grads: PyTree, before: State, after: State) -> dict[str, jax.Array]:
    state: Any = after.opt_state
    return dict(zip(_DIAGNOSTICS, state.diagnostics, strict=True))
