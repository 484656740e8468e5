"""Seconds to reach tuned Muon's loss, for K-BFGS and its peers on six tasks.

Every optimizer has the same schedule shape and nine tuning trials, judged by training loss. The
target is Muon's mean training loss after a task's usual number of steps. A decaying schedule must
know its length, so each optimizer then trains afresh at lengths on a ladder, and the length that
reaches the target is interpolated. That length times the measured step is its time.

Losses do not depend on the hardware, and times are stored under the device's name. So the same
command with the same ``--out`` on another machine reuses the losses and only times the steps.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

import kbfgs_jax

from ..errors import UsageError
from ..report import spread
from ..run import Run
from ..tasks import Task
from ..training import Plan
from ._kbfgs_optimizers import DEFAULTS, ENTRANTS, Entrant
from ._kbfgs_sweep import sweep
from ._kbfgs_tasks import RACED, problem

# Multiples of the usual length. The outer rungs are run only if the target lies beyond the middle.
_SHORT, _MIDDLE, _LONG = (0.18, 0.25, 0.35), (0.5, 0.7, 1.0), (1.4, 2.0, 2.8)
_REFERENCE = "Muon"


def _variant(grid: Iterable[dict[str, float]], **changes: float) -> Entrant:
    return Entrant(ENTRANTS["K-BFGS"].build, tuple(DEFAULTS | hyper | changes for hyper in grid))


_FIELD = ENTRANTS | {
    "K-BFGS": _variant(ENTRANTS["K-BFGS"].grid),
    "K-BFGS untuned": _variant([{}]),
    "K-BFGS with identity factors": _variant(ENTRANTS["K-BFGS"].grid, damping=math.inf),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = RACED
    optimizers: tuple[str, ...] = tuple(_FIELD)  # Muon runs in any case; it sets the target.
    seeds: int = 3
    length: float = 1.0  # Multiplies each task's usual number of steps.
    timed_steps: int = 6  # The median of three such stretches is the time of a step; 0 for none.
    tiny: bool = False


SCALES = {
    "smoke": Settings(("mnist-small",), ("K-BFGS untuned",), 1, 0.02, 1, tiny=True),
    "small": Settings(("mnist-small",), ("Adam", "K-BFGS untuned"), 1),
    "paper": Settings(),
}


class Course(NamedTuple):
    """A task as it is raced."""

    name: str
    task: Task
    batch_size: int
    steps: int

    def sweep(self, who: Entrant, trials: list[dict[str, float]], **options: bool) -> Any:
        return sweep(self.task, who, trials, self.batch_size, **options)


class Ladder(NamedTuple):
    """Final losses by length of training: arrays of shape (lengths, seeds)."""

    steps: list[int]
    train: np.ndarray
    test: np.ndarray


def steps_to_reach(steps: list[int], losses: np.ndarray, target: float) -> float:
    """Interpolates, in the logarithm of the steps, where the loss first falls to the target.

    It is infinite if no run got there, and the shortest run's length if that one already did.
    """
    reached = np.flatnonzero(losses <= target)
    if not len(reached):
        return math.inf
    first = reached[0]
    if first == 0 or not np.isfinite(losses[first - 1]):
        return steps[first]
    share = (losses[first - 1] - target) / (losses[first - 1] - losses[first])
    return steps[first - 1] * (steps[first] / steps[first - 1]) ** share


def _course(run: Run, name: str, settings: Settings) -> Course:
    usual = problem(name)
    steps = usual.scaled(settings.length)
    return Course(
        name, usual.build(run, settings.tiny), 16 if settings.tiny else usual.batch_size, steps
    )


def _tune(run: Run, course: Course, name: str) -> dict[str, float]:
    who = _FIELD[name]
    if len(who.grid) == 1:
        return who.grid[0]
    trials = [hyper | {"steps": course.steps} for hyper in who.grid]
    losses = run.arm(f"{course.name}, {name}, tuning", lambda _: course.sweep(who, trials))["train"]
    return who.grid[np.argmin(np.nan_to_num(losses, nan=np.inf))]


def _ladder(
    run: Run, course: Course, name: str, hyper: dict[str, float], seeds: range, target: float | None
) -> Ladder:
    def climb(lengths: tuple[float, ...]) -> Ladder:
        steps = [round(course.steps * length) for length in lengths]
        trials = [hyper | {"steps": count, "seed": seed} for count in steps for seed in seeds]
        compute = lambda _: course.sweep(_FIELD[name], trials)
        losses = run.arm(f"{course.name}, {name}, lengths {lengths}", compute)
        return Ladder(
            steps, *(losses[split].reshape(len(steps), -1) for split in ("train", "test"))
        )

    rungs = [climb(_MIDDLE)]
    means = rungs[0].train.mean(1)
    if target is not None and means[0] <= target:
        rungs.insert(0, climb(_SHORT))
    elif target is not None and not (means <= target).any():
        rungs.append(climb(_LONG))
    steps, train, test = map(np.concatenate, zip(*rungs, strict=True))
    return Ladder(steps.tolist(), train, test)


def _step_seconds(
    run: Run, course: Course, name: str, hyper: dict[str, float], steps: int
) -> float:
    if not steps:
        return math.nan
    plan = Plan(
        _FIELD[name],
        epochs=4,
        batch_size=course.batch_size,
        hyper=hyper | {"steps": course.steps},
        steps_per_epoch=steps,
        measure=(),
    )
    if name.startswith("K-BFGS"):
        plan = dataclasses.replace(plan, differentiate=kbfgs_jax.differentiate)
    device = jax.devices()[0].device_kind
    result = run.train(f"{course.name}, {name}, timing on {device}", course.task, plan)
    # The first stretch is left out, since it also warms the caches.
    return math.nan if result.diverged else np.median(np.diff(result.column("seconds"))[1:]) / steps


def _race(run: Run, course: Course, settings: Settings) -> tuple[dict[str, Ladder], float]:
    ladders: dict[str, Ladder] = {}
    rows, target, seconds = [], None, {}
    for name in dict.fromkeys((_REFERENCE, *settings.optimizers)):
        hyper = _tune(run, course, name)
        ladder = ladders[name] = _ladder(
            run, course, name, hyper, run.seeds(settings.seeds), target
        )
        usual = ladder.steps.index(course.steps)
        target = ladder.train.mean(1)[usual] if target is None else target
        needed = steps_to_reach(ladder.steps, ladder.train.mean(1), target)
        optimizer = _FIELD[name]
        if optimizer not in seconds:
            seconds[optimizer] = _step_seconds(run, course, name, hyper, settings.timed_steps)
        step, reached = seconds[optimizer], math.isfinite(needed)
        timed = math.isfinite(step)
        test = np.interp(np.log(needed), np.log(ladder.steps), ladder.test.mean(1))
        rows.append(
            {
                "optimizer": name,
                "settings": ", ".join(f"{key} {value:g}" for key, value in hyper.items()),
                f"training loss after {course.steps} steps": spread(ladder.train[usual]),
                "test loss": spread(ladder.test[usual]),
                "steps to target": round(needed) if reached else f"over {ladder.steps[-1]}",
                "test loss there": test if reached else None,
                "ms a step": 1e3 * step if timed else None,
                "seconds to target": needed * step if timed and reached else None,
            }
        )
    run.report.table(f"{course.name}, batch {course.batch_size}", rows)
    return ladders, target


def _check(settings: Settings) -> None:
    if unknown := set(settings.optimizers) - set(_FIELD):
        raise UsageError(f"Unknown optimizer {min(unknown)!r}: choose from {', '.join(_FIELD)}.")
    if not settings.tasks or not settings.seeds:
        raise UsageError("The race needs at least one task and one seed.")


def main(run: Run, settings: Settings) -> None:
    _check(settings)
    races = {name: _race(run, _course(run, name, settings), settings) for name in settings.tasks}
    caption = "Final training loss of runs of each length. The dotted line is the target."
    columns = min(len(races), 3)
    shape = -(-len(races) // columns), columns
    with run.report.figure("ladders", caption, *shape, size=(4.2, 3.4), squeeze=False) as axes:
        for ax, (task, (ladders, target)) in zip(axes.flat, races.items(), strict=False):
            for name, ladder in ladders.items():
                ax.plot(ladder.steps, ladder.train.mean(1), "o-", markersize=3, label=name)
            ax.axhline(target, color="grey", linestyle=":")
            ax.set(title=task, xlabel="steps", ylabel="training loss")
            ax.set_xscale("log")
            if 0 < target < math.inf:
                ax.set_ylim(0.85 * target, 1.5 * target)
        axes[0, 0].legend(fontsize=8)


def trace(run: Run, settings: Settings) -> None:
    _check(settings)
    for name in settings.tasks:
        course = _course(run, name, settings)
        for who in {_FIELD[name] for name in settings.optimizers}:
            course.sweep(who, [who.grid[0] | {"steps": course.steps}], trace=True)
