"""Seconds to reach tuned Muon's loss, for K-BFGS and its peers on six tasks.

Every optimizer has the same schedule shape and the same search, judged by training loss: the
middle three of its nine settings, and three more beyond an edge that wins. The target is Muon's
mean training loss after a task's usual number of steps. A decaying schedule must know its length,
so each optimizer then trains afresh at lengths on a ladder, and the length that reaches the
target is interpolated; see `climb`. That length times the measured step is its time.

Losses do not depend on the hardware, and times are stored under the device's name. So the same
command with the same ``--out`` on another machine reuses the losses and only times the steps.
"""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import kbfgs_jax

from ... import peers
from ...errors import UsageError
from ...harness import plots
from ...harness.report import spread
from ...harness.run import MISSING, Run
from ...harness.settings import OrZero
from ...harness.training import Plan
from ._ladder import Ladder, climb
from ._optimizers import DEFAULTS, ENTRANTS, Entrant, rates
from ._sweep import runs_at_once, sweep
from ._tasks import MNIST_ENCODERS, RACED, problem

_REFERENCE, _UNTUNED = "Muon", "K-BFGS untuned"


def _variant(grid: Iterable[dict[str, float]], **changes: float) -> Entrant:
    return Entrant(ENTRANTS["K-BFGS"].build, tuple(DEFAULTS | hyper | changes for hyper in grid))


_FIELD = ENTRANTS | {
    "Muon": dataclasses.replace(ENTRANTS["Muon"], grid=rates(0.04, 1.5)),
    # Its authors' setting is in the middle, with shorter steps before it and longer ones after.
    "K-BFGS 2020": dataclasses.replace(
        ENTRANTS["K-BFGS 2020"],
        grid=tuple(
            {"learning_rate": rate, "damping": damping}
            for three, damping in (
                ((0.03, 0.1, 0.3), 1),
                ((0.1, 0.3, 1), 0.3),
                ((0.1, 0.3, 1), 0.1),
            )
            for rate in three
        ),
    ),
    "K-BFGS": _variant(ENTRANTS["K-BFGS"].grid),
    _UNTUNED: _variant([{}]),
    "K-BFGS with identity factors": _variant(ENTRANTS["K-BFGS"].grid, damping=math.inf),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = RACED
    optimizers: tuple[str, ...] = tuple(_FIELD)  # Muon runs in any case; it sets the target.
    seeds: int = 3
    length: float = 1.0  # Multiplies each task's usual number of steps.
    longer_rungs: OrZero = 3  # How far an optimizer that is behind may climb.
    timed_steps: OrZero = 6  # The median of three such stretches is a step's time; 0 for none.
    kfac_dampings: tuple[float, ...] = (1.0, 10.0)  # kfac-jax's trials, on the MNIST tasks.
    kfac_patience: float = 2.5  # It is stopped after this many times the untuned K-BFGS's time.
    tiny: bool = False


SCALES = {
    "smoke": Settings(("mnist-small",), (_UNTUNED,), 1, 0.02, 1, 1, (), tiny=True),
    "small": Settings(("mnist-small",), seeds=1, longer_rungs=1),
    "paper": Settings(),
}


class Course:
    """A task as it is raced, with the losses found so far."""

    def __init__(self, run: Run, name: str, settings: Settings) -> None:
        self.name, self._run, usual = name, run, problem(name)
        self.task, self.steps = usual.build(run, settings.tiny), usual.scaled(settings.length)
        self.batch_size = 16 if settings.tiny else usual.batch_size
        self._measured = usual.measured
        self._found: dict[tuple[Entrant, str], np.ndarray] = {}

    def losses(self, name: str, trials: list[dict[str, float]]) -> np.ndarray:
        """Returns each trial's final training and test loss, with the shape (trials, 2)."""
        missing = [trial for trial in trials if (_FIELD[name], _spell(trial)) not in self._found]
        for group in [missing] if missing and runs_at_once() else [[trial] for trial in missing]:
            self._train(name, group)
        return np.array([self._found[_FIELD[name], _spell(trial)] for trial in trials])

    def _train(self, name: str, trials: list[dict[str, float]]) -> None:
        found = self._run.arm(
            f"{self.name}, {name}: " + "; ".join(map(_spell, trials)),
            lambda _: sweep(
                self.task, _FIELD[name], trials, self.batch_size, measured=self._measured
            ),
        )
        for trial, *losses in zip(trials, found["train"], found["test"], strict=True):
            self._found[_FIELD[name], _spell(trial)] = np.array(losses)


def _spell(hyper: dict[str, float]) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in hyper.items())


def _tune(course: Course, name: str, seed: int) -> dict[str, float]:
    grid, losses = _FIELD[name].grid, np.full(9, np.inf)
    if len(grid) == 1:
        return grid[0]

    def best_after(part: slice) -> int:
        trials = [hyper | {"steps": course.steps, "seed": seed} for hyper in grid[part]]
        losses[part] = np.nan_to_num(course.losses(name, trials)[:, 0], nan=np.inf)
        return int(np.argmin(losses))

    best = best_after(slice(3, 6))
    return grid[best if best == 4 else best_after(slice(0, 3) if best < 4 else slice(6, 9))]


def _losses(
    course: Course, name: str, hyper: dict[str, float], steps: int, seeds: range
) -> np.ndarray:
    return course.losses(name, [hyper | {"steps": steps, "seed": seed} for seed in seeds])


def _device() -> str:
    return jax.devices()[0].device_kind


def _step_seconds(
    run: Run, course: Course, name: str, hyper: dict[str, float], steps: int
) -> float:
    if not steps:
        return math.nan
    plan = Plan(
        _FIELD[name],
        epochs=4,
        batch_size=course.batch_size,
        # The rate does not affect the time, and at its best one `kbfgs_2020` may diverge.
        hyper=hyper | {"steps": course.steps, "learning_rate": hyper["learning_rate"] / 10},
        steps_per_epoch=steps,
        measure=(),
    )
    if name.startswith("K-BFGS"):
        plan = dataclasses.replace(plan, differentiate=kbfgs_jax.differentiate)
    result = run.train(f"{course.name}, {name}, timing on {_device()}", course.task, plan)
    # The first stretch is left out, since it also warms the caches.
    return math.nan if result.diverged else np.median(np.diff(result.column("seconds"))[1:]) / steps


def _kfac(run: Run, course: Course, damping: float, target: float, limit: float) -> dict[str, Any]:
    """Returns kfac-jax's row. It needs no schedule, so one run is timed until it is there."""

    def compute(_: Path) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            np.save(examples := f"{folder}/examples.npy", course.task.splits["train"][0])
            model = {"encoder": MNIST_ENCODERS[course.name], "batch_size": course.batch_size}
            trial = {"damping": damping, "goal": float(target), "limit": float(limit)}
            found = peers.call("kfac", "kfac.autoencoder", examples=examples, **model, **trial)
            return found or MISSING

    found = run.arm(f"{course.name}, kfac-jax, damping {damping:g}, on {_device()}", compute)
    row = {"optimizer": "kfac-jax", "settings": f"adaptive, first damping {damping:g}"}
    if found is None:
        return row | {"settings": "not installed"}
    steps, seconds, reached = found["steps"], found["seconds"], found["loss"] <= target
    return row | {
        "steps to target": steps if reached else f"over {steps} (loss {found['loss']:.4g})",
        "ms a step": 1e3 * seconds / steps,
        "seconds to target": seconds if reached else f"over {seconds:.3g}",
    }


def _clock(needed: float, ladder: Ladder, step: float) -> float | str:
    return needed * step if math.isfinite(needed) else f"over {ladder.steps[-1] * step:.3g}"


def _race(run: Run, course: Course, settings: Settings) -> tuple[dict[str, Ladder], float]:
    ladders: dict[str, Ladder] = {}
    rows: list[dict[str, Any]] = []
    target, seconds = math.nan, {}
    for name in dict.fromkeys((_REFERENCE, *settings.optimizers)):
        hyper = _tune(course, name, run.seed)
        losses, seeds = functools.partial(_losses, course, name, hyper), run.seeds(settings.seeds)
        usual = losses(course.steps, seeds)
        target = usual.mean(axis=0)[0] if name == _REFERENCE else target
        ladder = ladders[name] = climb(losses, course.steps, seeds, target, settings.longer_rungs)
        needed = ladder.steps_to_reach(target)
        optimizer = _FIELD[name]
        if optimizer not in seconds:
            seconds[optimizer] = _step_seconds(run, course, name, hyper, settings.timed_steps)
        step, reached = seconds[optimizer], math.isfinite(needed)
        timed = math.isfinite(step)
        rows.append(
            {
                "optimizer": name,
                "settings": _spell(hyper),
                f"training loss after {course.steps} steps": spread(usual[:, 0]),
                "test loss": spread(usual[:, 1]),
                "steps to target": round(needed) if reached else f"over {ladder.steps[-1]}",
                "test loss there": ladder.test_loss_after(needed) if reached else None,
                "ms a step": 1e3 * step if timed else None,
                "seconds to target": _clock(needed, ladder, step) if timed else None,
            }
        )
    ours = next((row["seconds to target"] for row in rows if row["optimizer"] == _UNTUNED), None)
    # kfac-jax needs an older JAX, whose environment is set up for a CPU.
    if isinstance(ours, float) and course.name in MNIST_ENCODERS and jax.default_backend() == "cpu":
        limit = settings.kfac_patience * ours
        rows += [_kfac(run, course, damping, target, limit) for damping in settings.kfac_dampings]
    run.report.table(f"{course.name}, batch {course.batch_size}", rows)
    return ladders, target


def _check(settings: Settings) -> None:
    if unknown := set(settings.optimizers) - set(_FIELD):
        raise UsageError(f"Unknown optimizer {min(unknown)!r}: choose from {', '.join(_FIELD)}.")
    if not settings.tasks or not settings.seeds:
        raise UsageError("The race needs at least one task and one seed.")


def main(run: Run, settings: Settings) -> None:
    _check(settings)
    races = {name: _race(run, Course(run, name, settings), settings) for name in settings.tasks}
    caption = "Final training loss of runs of each length. The dotted line is the target."
    columns = min(len(races), 3)
    shape = -(-len(races) // columns), columns
    with run.report.figure("ladders", caption, *shape, size=(4.2, 3.4), squeeze=False) as axes:
        for ax, (task, (ladders, target)) in zip(axes.flat, races.items(), strict=False):
            for name, ladder in ladders.items():
                colour = f"C{list(_FIELD).index(name)}"
                ax.plot(ladder.steps, ladder.train, "o-", color=colour, markersize=4, label=name)
            ax.axhline(target, color="grey", linestyle=":")
            ax.set(title=task, xlabel="steps", ylabel="training loss")
            if 0 < target < math.inf:
                ax.set_ylim(0.85 * target, 1.5 * target)
        plots.legend_below(axes, 2 * columns)


def trace(run: Run, settings: Settings) -> None:
    _check(settings)
    for name in settings.tasks:
        course = Course(run, name, settings)
        for who in {_FIELD[name] for name in settings.optimizers}:
            trial = who.grid[0] | {"steps": course.steps}
            sweep(course.task, who, [trial], course.batch_size, trace=True)
