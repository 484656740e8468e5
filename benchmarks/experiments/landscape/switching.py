"""Changing the optimizer mid-run, beside a control that changes only the data order."""

import dataclasses
import math
from typing import Any

import landscape_jax

from ...harness import plots
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Result
from ._common import SMALL, SMOKE, Model, Optimizer, Problem, Setup, draw_lines

_CONTROL = "control"


@dataclasses.dataclass(frozen=True)
class Settings(Setup):
    model: Model = "nin"
    begin_with: tuple[Optimizer, ...] = ("SGD", "Adam")
    switch_at: tuple[float, ...] = (0.25, 0.75)  # Shares of the epochs.


SCALES = {
    "smoke": Settings(**SMOKE, model="mlp", begin_with=("SGD",), switch_at=(0.5,)),
    "small": Settings(**SMALL, model="vgg"),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    run.report.text(
        "At the switch every branch keeps the weights and statistics, starts from fresh optimizer "
        "state, and sees the same batches. The control keeps the optimizer and changes only their "
        "order. Each barrier, in training loss, is to the branch that changed nothing."
    )
    problem = Problem(run, settings, settings.model)
    names = dict.fromkeys([*settings.optimizers, *settings.begin_with])
    hypers: dict[str, Any] = {name: problem.tuned(name, name) for name in names}
    rows, pictures = [], {}
    for first in settings.begin_with:
        for share in settings.switch_at:
            epoch = max(min(round(share * settings.epochs), settings.epochs - 1), 1)
            title = f"{first} for {share:.0%} of the run"
            seeds = [
                _branches(problem, hypers, first, epoch, title, s)
                for s in run.seeds(settings.seeds)
            ]
            for name in seeds[0]:
                ends, lines = zip(*(branches[name] for branches in seeds), strict=True)
                barriers = [line.barrier().height if line else math.nan for line in lines]
                rows.append(
                    {
                        "first": title,
                        "then": name,
                        "test error": spread(
                            r.final(problem.score) if r else math.nan for r in ends
                        ),
                        "distance": spread(x.settings["length"] if x else math.nan for x in lines),
                        "barrier": spread(barriers),
                    }
                )
            pictures[title] = {name: line for name, (_, line) in seeds[0].items()}
    run.report.table("Branches", rows)
    shape = len(settings.begin_with), len(settings.switch_at)
    caption = "The loss from the unchanged branch (0) to each other one (1), first seed."
    with run.report.figure("lines", caption, *shape, squeeze=False) as axes:
        for ax, (title, curves) in zip(axes.flat, pictures.items(), strict=False):
            draw_lines(ax, dict.fromkeys([_CONTROL, *hypers]) | curves, title)
        plots.legend_below(axes, 3 * shape[1])


def _branches(
    problem: Problem, hypers: dict[str, Any], first: str, epoch: int, title: str, seed: int
) -> dict[str, tuple[Result | None, landscape_jax.Surface | None]]:
    """Returns each branch's result, and the line to it from the branch that changed nothing."""
    trunk = problem.train(f"{title}, seed {seed}", problem.plan(hypers[first], epoch), seed).kept
    names = [_CONTROL, *(name for name in hypers if name != first)]
    if trunk is None:
        return dict.fromkeys(names, (None, None))

    def branch(name: str) -> Result:
        plan = problem.plan(hypers.get(name, hypers[first]), max(problem.setup.epochs - epoch, 1))
        order = seed + (2000 if name == _CONTROL else 1000)
        return problem.train(f"{title}, then {name}, seed {seed}", plan, order, trunk)

    stay, ends = branch(first).kept, {name: branch(name) for name in names}
    label = lambda name: f"{title}, line to {name}, seed {seed}"
    return {
        name: (end, problem.surface(label(name), landscape_jax.line, stay, end.kept))
        for name, end in ends.items()
    }
