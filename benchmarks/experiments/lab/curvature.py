"""Does curvature matter? Three estimators, Adam's b2 and eps, and the assumption d > β."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

import lab_jax

from ...errors import UsageError
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Plan, Result, State
from ...models import networks, tasks
from . import _common

ESTIMATORS: dict[str, Callable[[Any, Any], lab_jax.Curvature]] = {
    "constant": lambda b2, eps: lab_jax.constant(),
    "second moment": lab_jax.second_moment,
    "Hutchinson": lambda b2, eps: lab_jax.hutchinson(jax.random.key(0), every=10),
}
# Batch normalization cancels a layer's scale, which is all that curvature changes at one bit.
CASES = {
    "binary": (lab_jax.binary(), False),
    "ternary": (lab_jax.ternary(), False),
    "binary-normalized": (lab_jax.binary(), True),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "fashion_mnist"
    cases: tuple[str, ...] = tuple(CASES)  # The first is also used for the other two questions.
    estimators: tuple[str, ...] = tuple(ESTIMATORS)
    b2s: tuple[float, ...] = (0.9, 0.99)  # Beside the default, 0.999.
    epsilons: tuple[float, ...] = (1e-12, 1e-5, 1e-3)  # Beside the default, 1e-8.
    hidden: tuple[int, ...] = (2048, 2048, 2048)
    epochs: int = 50
    batch_size: int = 100
    learning_rate: float = 1e-3
    valid: int = 10_000
    seeds: int = 5


SCALES = {
    "smoke": Settings(
        "digits", ("binary",), ("second moment",), (0.9,), (), (8,), epochs=1, valid=200, seeds=1
    ),
    "small": Settings(hidden=(128, 128), epochs=10, learning_rate=3e-3, seeds=3),
    "paper": Settings(),
}


def _plan(task: tasks.Task, case: str, estimator: str, settings: Settings) -> Plan:
    steps = task.steps_per_epoch(settings.batch_size)
    rates = _common.schedule("tenths", settings.learning_rate, settings.epochs, steps)

    def optimizer(b2: Any, eps: Any) -> optax.GradientTransformation:
        adam, curvature = optax.adam(rates, b2=b2, eps=eps), ESTIMATORS[estimator](b2, eps)
        return lab_jax.loss_aware(adam, quantizer=CASES[case][0], curvature=curvature, clip=1.0)

    @jax.jit
    def probe(state: State) -> dict[str, jax.Array]:
        batch = tuple(array[:1000] for array in task.splits["train"])
        value_fn = lambda params: task.loss(params, state.stats, batch, None)[0]["loss"]
        rate, key = rates(state.step), jax.random.key(0)
        check = lab_jax.check_convergence(value_fn, state.params, state.opt_state, rate, key=key)
        return check._asdict()

    probed = (case, estimator) == (settings.cases[0], "second moment")
    return Plan(
        optimizer,
        settings.epochs,
        settings.batch_size,
        hyper={"b2": 0.999, "eps": 1e-8},
        initialize=lab_jax.init,
        probe=probe if probed else None,
    )


def _report_assumption(run: Run, results: Sequence[Result]) -> None:
    if not (finished := [result for result in results if not result.diverged]):
        return
    beta, smallest, share = (
        np.array([result.column(name)[1:] for result in finished])
        for name in lab_jax.ConvergenceCheck._fields
    )
    epochs = finished[0].column("epoch")[1:]
    rows = [
        {
            "epoch": int(epoch),
            "lower bound on β": spread(beta[:, index]),
            "smallest d / rate": spread(smallest[:, index]),
            "share of weights above β": spread(share[:, index]),
        }
        for index, epoch in enumerate(epochs)
    ]
    run.report.table("The assumption of Theorem 3.1", rows)
    caption = "The theorem needs the smallest d / rate above β. Means over seeds."
    with run.report.figure("assumption", caption, columns=2) as (left, right):
        left.semilogy(epochs, beta.mean(0), marker="o", label="lower bound on β")
        left.semilogy(epochs, smallest.mean(0), marker="o", label="smallest d / learning rate")
        left.set(xlabel="epoch", ylabel="curvature")
        left.legend()
        right.plot(epochs, share.mean(0), marker="o")
        right.set(xlabel="epoch", ylabel="share of weights above β", ylim=(-0.03, 1.03))


def main(run: Run, settings: Settings) -> None:
    for chosen, known in [(settings.cases, [*CASES]), (settings.estimators, [*ESTIMATORS])]:
        if not chosen or not set(chosen) <= set(known):
            raise UsageError(f"Cannot run {chosen}: choose some of {', '.join(known)}.")
    images, arms, runs = run.images(settings.dataset), {}, {}
    for case in settings.cases:
        model = networks.MLP(settings.hidden, images.classes, batch_norm=CASES[case][1])
        task = tasks.classification(model, images, valid=settings.valid)
        for name in settings.estimators:
            arms[case, name] = task, _plan(task, case, name, settings)
            runs[case, name] = run.repeat(f"{case}, {name}", *arms[case, name], settings.seeds)
    rows = [
        {
            "weights": case,
            "curvature": name,
            "training loss": spread(result.final("batch_loss") for result in results),
            "test error, %": spread(_common.test_errors(results)),
        }
        for (case, name), results in runs.items()
    ]
    run.report.table("Curvature estimators", rows)

    case = settings.cases[0]
    changes = [("b2", b2) for b2 in settings.b2s] + [("eps", eps) for eps in settings.epsilons]
    sensitivity: dict[str, dict[str, Any]] = {}
    for name in (name for name in settings.estimators if name != "Hutchinson"):
        task, plan = arms[case, name]
        sensitivity.setdefault("defaults", {})[name] = spread(_common.test_errors(runs[case, name]))
        for key, value in changes:
            changed = dataclasses.replace(plan, hyper={**plan.hyper, key: value}, probe=None)
            setting = f"{key} = {value:g}"
            results = run.repeat(f"{case}, {name}, {setting}", task, changed, settings.seeds)
            sensitivity.setdefault(setting, {})[name] = spread(_common.test_errors(results))
    rows = [{"setting": setting} | errors for setting, errors in sensitivity.items()]
    run.report.table("Test error, %, when Adam and the curvature share a changed setting", rows)
    _report_assumption(run, runs.get((case, "second moment"), []))
