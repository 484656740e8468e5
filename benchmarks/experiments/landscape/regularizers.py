"""Dropout and weight decay: does the size of a basin predict the test error?"""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
import scipy.stats

import landscape_jax

from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Result
from ...models.tasks import PyTree
from ._common import SMALL_MLP, SMOKE, Model, Optimizer, Problem, Setup, column

_SIZES = "basin width", "top eigenvalue"
_HESSIAN_EXAMPLES = 2000


@dataclasses.dataclass(frozen=True)
class Settings(Setup):
    optimizers: tuple[Optimizer, ...] = ("momentum", "Adam")
    model: Model = "vgg"
    dropouts: tuple[float, ...] = (0.0, 0.25, 0.5)
    weight_decays: tuple[float, ...] = (0.0, 5e-4, 5e-3)  # Added to the gradient, as an L2 penalty.


SCALES = {
    "smoke": Settings(**SMOKE, model="mlp", dropouts=(0.25,), weight_decays=(0.0, 0.1)),
    "small": Settings(**SMALL_MLP),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    run.report.text(
        "A basin's width is the mean, over three filter-normalized directions, of the distance "
        "within which the training loss rises by less than 0.1. Rates are tuned once for each "
        "optimizer, by validation error, with the first dropout rate and no weight decay."
    )
    problems = {p: Problem(run, settings, settings.model, dropout=p) for p in settings.dropouts}
    rows: list[dict[str, Any]] = []
    for name in settings.optimizers:
        hyper = problems[settings.dropouts[0]].tuned(name, name)
        for (dropout, problem), decay in itertools.product(
            problems.items(), settings.weight_decays
        ):
            label = f"{name}, dropout {dropout:g}, weight decay {decay:g}"
            plan = problem.plan(hyper | {"weight_decay": decay})
            results = [
                problem.train(f"{label}, seed {s}", plan, s) for s in run.seeds(settings.seeds)
            ]
            row = {"optimizer": name, "dropout": dropout, "weight decay": decay}
            rows.append(row | _figures(problem, label, results))
    run.report.table("Settings", rows)

    # Seeds of one setting are not independent evidence, so the settings' means are compared.
    means = lambda key: np.array([row[key].mean for row in rows])
    correlations = [
        {"measure": size, "against": outcome} | _rank_correlation(means(size), means(outcome))
        for size, outcome in itertools.product(_SIZES, ("test error", "error gap"))
    ]
    run.report.table("Rank correlation over the settings", correlations)
    with run.report.figure("prediction", "Each point is the mean of one setting.", 1, 2) as axes:
        for ax, size in zip(axes, _SIZES, strict=True):
            for name in settings.optimizers:
                chosen = [row["optimizer"] == name for row in rows]
                ax.plot(means(size)[chosen], means("test error")[chosen], "o", label=name)
            ax.set(xlabel=size, ylabel="test error")
            ax.legend()


def _figures(problem: Problem, label: str, results: list[Result]) -> dict[str, Any]:
    def sizes(network: PyTree) -> dict[str, float]:
        sample = tuple(array[:_HESSIAN_EXAMPLES] for array in problem.sample)
        top = landscape_jax.hessian_eigenvalues(
            problem.loss, network, sample, key=jax.random.key(0)
        )
        return dict(zip(_SIZES, (problem.basin_width(network), top.values[0]), strict=True))

    measured = [
        problem.measure(f"{label}, basin {i}", sizes, r.kept) for i, r in enumerate(results)
    ]
    return {
        "test error": spread(r.final("test_error") for r in results),
        "error gap": spread(r.final("test_error") - r.final("train_error") for r in results),
    } | {size: spread(column(measured, size)) for size in _SIZES}


def _rank_correlation(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    finite = np.isfinite(x + y)
    if finite.sum() < 3 or not (np.ptp(x[finite]) and np.ptp(y[finite])):
        return {"Spearman": None, "p": None}
    result = scipy.stats.spearmanr(x[finite], y[finite])
    return {"Spearman": result.statistic, "p": result.pvalue}
