"""Where five optimizers end from one start: the surfaces, barriers and functions between them."""

import dataclasses
import functools
import re
from typing import Any

import landscape_jax
from _lossax.trees import named_leaves

from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Result
from ...models.tasks import PyTree
from ._common import SMALL, SMOKE, Model, Problem, Setup, column, draw_lines, recomputing


@dataclasses.dataclass(frozen=True)
class Settings(Setup):
    models: tuple[Model, ...] = ("vgg", "nin", "lstm")


SCALES = {
    "smoke": Settings(**SMOKE, models=("mlp",)),
    "small": Settings(**SMALL),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    run.report.text(
        "Within a seed, all optimizers share the initial weights and the data order. Surfaces show "
        "the loss on a fixed training sample, with batch-norm statistics recomputed at each point. "
        "Functional distance and disagreement are measured on test examples."
    )
    for model in settings.models:
        problem = Problem(run, settings, model)
        plans = {
            name: problem.plan(problem.tuned(f"{model}, {name}", name))
            for name in settings.optimizers
        }
        seeds = run.seeds(settings.seeds)
        results: dict[str, list[Result]] = {
            name: [problem.train(f"{model}, {name}, seed {s}", plan, s) for s in seeds]
            for name, plan in plans.items()
        }
        # Without this control, a barrier could not be credited to the choice of optimizer.
        first = settings.optimizers[0]
        control = [
            problem.train(f"{model}, control, seed {s}", plans[first], s + 1000, problem.initial(s))
            for s in seeds
        ]
        rates = {str(name): plan.hyper["learning_rate"] for name, plan in plans.items()}
        _end_points(problem, results, rates)
        pairs = {f"{first}, another data order": (results[first], control)}
        pairs |= {
            f"{first} and {name}": (results[first], results[name]) for name in list(plans)[1:]
        }
        pairs |= {f"{name}, another start": (runs, runs[1:]) for name, runs in results.items()}
        _pairs(problem, pairs)
        _pictures(problem, {name: runs[0].kept for name, runs in results.items()})


def _end_points(
    problem: Problem, results: dict[str, list[Result]], rates: dict[str, float]
) -> None:
    def describe(start: PyTree, end: PyTree) -> dict[str, float]:
        distance = landscape_jax.line(start, end).settings["length"]
        return {"distance": distance, "width": problem.basin_width(end)}

    rows = []
    for name, runs in results.items():
        measured = [
            problem.measure(
                f"{problem.model}, {name}, basin {s}", describe, problem.initial(s), r.kept
            )
            for s, r in zip(problem.run.seeds(len(runs)), runs, strict=True)
        ]
        rows.append(
            {
                "optimizer": name,
                "rate": rates[name],
                "training loss": spread(r.final("train_loss") for r in runs),
                problem.score.replace("_", " "): spread(r.final(problem.score) for r in runs),
                "distance moved": spread(column(measured, "distance")),
                "basin width": spread(column(measured, "width")),
            }
        )
    problem.run.report.table(f"{problem.model}: end points", rows)


def _pairs(problem: Problem, pairs: dict[str, tuple[list[Result], list[Result]]]) -> None:
    test = _test_sample(problem)
    spec = functools.cache(lambda: _spec(problem))

    def compare(a: PyTree, b: PyTree) -> dict[str, float]:
        return {
            "barrier": problem.barrier(a, b),
            "after alignment": problem.barrier(a, landscape_jax.align(a, b, spec())),
            **landscape_jax.functional_distance(problem.predict, a, b, test)._asdict(),
        }

    rows = []
    for name, ends in pairs.items():
        measured = [
            problem.measure(f"{problem.model}, {name}, pair {i}", compare, a.kept, b.kept)
            for i, (a, b) in enumerate(zip(*ends, strict=False))
        ]
        figures = "barrier", "after alignment", "distance", "disagreement"
        if measured:
            rows.append({"between": name} | {key: spread(column(measured, key)) for key in figures})
    problem.run.report.table(f"{problem.model}: pairs of end points", rows)


def _pictures(problem: Problem, ends: dict[str, PyTree]) -> None:
    model, start, num = problem.model, problem.initial(problem.run.seed), problem.setup.num
    (first, *others), last = ends, list(ends)[-1]
    line = lambda a, b, name, **grid: problem.surface(
        f"{model}, {name}", landscape_jax.line, a, b, **grid
    )
    outward = {
        name: line(start, end, f"line to {name}", span=(0, 2), num=2 * num - 1)
        for name, end in ends.items()
    }
    between = {name: line(ends[first], ends[name], f"line {first} to {name}") for name in others}

    def profile(a: PyTree, b: PyTree) -> dict[str, Any]:
        arguments = problem.predict, a, b, _test_sample(problem)
        options = recomputing(a) and recomputing(a) | {"train_data": problem.sample}
        return vars(landscape_jax.functional_profile(*arguments, num=num, **options))

    stored = problem.measure(f"{model}, profile", profile, ends[first], ends[last])
    with problem.run.report.figure(f"{model}-lines", f"{model}: lines, first seed.", 1, 3) as axes:
        draw_lines(axes[0], outward, "from the start (0) through the end (1)")
        draw_lines(axes[1], {first: None} | between, f"from {first} (0) to another (1)")
        for end, name in {"a": first, "b": last}.items() if stored else ():
            surface = landscape_jax.Surface(**stored)
            surface.plot(f"distance from {end}", ax=axes[2], log=False, label=f"from {name}")
            axes[2].legend()
        axes[2].set(ylabel="functional distance", title=f"from {first} (0) to {last} (1)")

    networks = {"start": start} | ends
    patches: dict[str, list[str]] = {
        "barycentric": ["start", first, last],
        "bilinear": [first, *others[:2], last]
        if len(ends) > 3
        else ["start", first, "start", last],
    }
    with problem.run.report.figure(
        f"{model}-patches", f"{model}: surfaces, first seed.", 1, 2
    ) as axes:
        for ax, (kind, names) in zip(axes, patches.items(), strict=True):
            anchors = [networks[name] for name in names]
            if patch := problem.surface(f"{model}, {kind}", getattr(landscape_jax, kind), *anchors):
                patch.plot(ax=ax, names=names, title=kind)


def _test_sample(problem: Problem) -> tuple[Any, ...]:
    return tuple(array[: len(problem.sample[0])] for array in problem.task.splits["test"])


def _spec(problem: Problem) -> dict[str, Any]:
    network = problem.initial(0)
    if problem.model != "lstm":
        return landscape_jax.permutation_spec(problem.predict, network, problem.sample)
    # The cells are inside a scan, where they cannot be followed automatically.
    patterns = {
        "embedding$": (None, "features"),
        "Dense_0/kernel$": ("cells", None),
        "Dense_0/bias$": (None,),
        "/i./kernel$": ("features", "cells"),
        "/h./kernel$": ("cells", "cells"),
        "/h./bias$": ("cells",),
    }
    names = [name for name, _ in named_leaves(network)]
    return {name: axes for name in names for key, axes in patterns.items() if re.search(key, name)}
