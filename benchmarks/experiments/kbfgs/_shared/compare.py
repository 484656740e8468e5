"""Compares the untuned K-BFGS with other optimizers, each at the best of nine settings."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import optax

import kbfgs_jax
from _lossax.trees import leaf_name, map_with_paths

from ....errors import UsageError
from ....harness import plots
from ....harness.report import spread
from ....harness.run import Run
from ....harness.training import Plan, Result
from ....models.tasks import Task
from . import optimizers
from .optimizers import TunedOptimizer, rates


def damped(dampings: Iterable[float], ratios: Sequence[float]) -> tuple[dict[str, float], ...]:
    """A grid for the methods whose best rate grows with their damping."""
    return tuple({"learning_rate": r * d, "damping": d} for d in dampings for r in ratios)


def untuned(left_out: Callable[[str], bool] = lambda name: False) -> TunedOptimizer:
    """`kbfgs` at its defaults, with no factors for the leaves whose names are `left_out`."""
    mask = lambda params: map_with_paths(lambda p, _: not left_out(leaf_name(p)), params)
    setting = {"learning_rate": optimizers.DEFAULTS["learning_rate"]}
    return TunedOptimizer(lambda rate: kbfgs_jax.kbfgs(rate, mask=mask), (setting,))


BY_NAME = {
    **optimizers.BY_NAME,
    "RMSprop": TunedOptimizer(lambda rate: optax.rmsprop(rate, momentum=0.9), rates(8e-4, 2)),
    "K-BFGS(L) 2020": TunedOptimizer(
        lambda rate, damping: kbfgs_jax.kbfgs_2020(rate, damping, memory=100),
        optimizers.BY_NAME["K-BFGS 2020"].grid,
    ),
    "K-BFGS 2021": TunedOptimizer(kbfgs_jax.kbfgs_2021, damped((0.3, 3, 10), (0.03, 0.1, 0.3))),
    "K-BFGS": untuned(),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contest:
    """The settings that every comparison has.

    Attributes:
        rounds: How often the losses are measured.
        trials: How many of each optimizer's nine settings are tried.
        measured: The examples of each split on which losses are measured; ``None`` for all.
    """

    optimizers: tuple[str, ...]
    rounds: int
    steps_per_round: int
    seeds: int = 3
    trials: int = 9
    measured: int | None = 2000


SMOKE: dict[str, Any] = {"rounds": 2, "steps_per_round": 2, "seeds": 1, "trials": 1}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An optimizer's best setting, its runs there, and how many of its trials diverged."""

    setting: str
    runs: list[Result]
    diverged: str


def compare(
    run: Run,
    title: str,
    task: Task,
    contest: Contest,
    batch_size: int,
    *,
    by: str = "train_loss",
    more: Mapping[str, TunedOptimizer] = {},
) -> dict[str, Outcome]:
    """Tunes each optimizer on the first seed for the final `by`, then runs the other seeds."""
    known, outcomes = {**BY_NAME, **more}, {}
    if unknown := [name for name in contest.optimizers if name not in known]:
        raise UsageError(f"Unknown optimizer {unknown[0]!r}: choose from {', '.join(known)}.")
    steps = contest.rounds * contest.steps_per_round
    for name in contest.optimizers:
        whole, label = known[name].grid, f"{title}, {name}"
        grid = whole[max(len(whole) - contest.trials + 1, 0) // 2 :][: max(contest.trials, 1)]
        plan = Plan(
            known[name],
            contest.rounds,
            batch_size,
            hyper={"steps": steps},
            steps_per_epoch=contest.steps_per_round,
            measure=("train", "valid", "test"),
            measure_limit=contest.measured,
        )
        if name.startswith("K-BFGS"):
            plan = dataclasses.replace(plan, differentiate=kbfgs_jax.differentiate)
        before = set(run.report.arms)
        plan, first = run.tune(label, task, plan, grid, by)
        lost = sum(arm["diverged"] for key, arm in run.report.arms.items() if key not in before)
        setting = ", ".join(f"{plan.hyper[key]:.2g}" for key in grid[0])
        others = (dataclasses.replace(plan, seed=seed) for seed in run.seeds(contest.seeds)[1:])
        runs = [first, *(run.train(f"{label}, seed {p.seed}", task, p) for p in others)]
        rates_tried = sorted(trial["learning_rate"] for trial in grid)
        if len(grid) > 1 and plan.hyper["learning_rate"] in (rates_tried[0], rates_tried[-1]):
            setting += " (edge of the grid)"
        outcomes[name] = Outcome(setting, runs, f"{lost} of {len(grid)}")
    return outcomes


def tabulate(
    run: Run,
    title: str,
    outcomes: Mapping[str, Outcome],
    columns: Sequence[str] = ("train_loss", "test_loss"),
) -> None:
    """Adds a table of the final values of some measures."""

    def row(name: str, outcome: Outcome) -> dict[str, Any]:
        finals = {
            column.replace("_", " "): spread(result.final(column) for result in outcome.runs)
            for column in (*columns, "seconds")
        }
        tuning = {"rate, damping": outcome.setting, "trials diverged": outcome.diverged}
        return {"optimizer": name} | finals | tuning

    run.report.table(title, [row(*item) for item in outcomes.items()])


def draw(
    run: Run,
    name: str,
    caption: str,
    panels: Mapping[Any, Mapping[str, Outcome]],
    measures: Sequence[str] = ("train_loss", "test_loss"),
    x: str = "step",
) -> None:
    """Adds a figure with a column for each comparison and a row for each measure."""
    with run.report.figure(name, caption, len(measures), len(panels), squeeze=False) as axes:
        for column, (title, outcomes) in zip(axes.T, panels.items(), strict=True):
            runs = {optimizer: outcome.runs for optimizer, outcome in outcomes.items()}
            for ax, measure in zip(column, measures, strict=True):
                plots.curves(ax, runs, measure, x, legend=False)
                ax.set_title(title)
        plots.legend_below(axes, 2 * len(panels))
