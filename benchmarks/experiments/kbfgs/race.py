"""Seconds to reach tuned Muon's held-out loss, for K-BFGS and its peers.

Every optimizer has the same schedule shape and the same search, judged by held-out loss: the
middle three of its nine rates, three more beyond an edge that wins, and then each of its other
options in turn. The target is Muon's mean held-out loss after a task's usual number of steps. A
decaying schedule must know its length, so each optimizer then trains afresh at lengths √2 apart,
and the length that reaches the target is interpolated. That length times its step is its time.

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

from ... import peers
from ...errors import UsageError
from ...harness import plots
from ...harness.report import spread
from ...harness.run import MISSING, Run
from ...harness.settings import OrZero
from ._shared.optimizers import BY_NAME, DEFAULTS, TunedOptimizer, rates
from ._shared.steps_to_target import FinalLosses, bracket_target
from ._shared.sweep import runs_at_once, sweep
from ._shared.tasks import MNIST_ENCODERS, RACED, problem

_REFERENCE, _UNTUNED = "Muon", "K-BFGS untuned"


def _variant(grid: Iterable[dict[str, float]], **changes: float) -> TunedOptimizer:
    return TunedOptimizer(
        BY_NAME["K-BFGS"].build, tuple(DEFAULTS | hyper | changes for hyper in grid)
    )


_OPTIMIZERS = BY_NAME | {
    "Muon": dataclasses.replace(
        BY_NAME["Muon"],
        grid=rates(0.04, 1.5),
        options={"momentum": (0.95, 0.9, 0.8), "weight_decay": (0, 0.01, 0.1)},
    ),
    # Its authors' setting is in the middle, with shorter steps before it and longer ones after.
    "K-BFGS 2020": dataclasses.replace(
        BY_NAME["K-BFGS 2020"],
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
    "K-BFGS": _variant(BY_NAME["K-BFGS"].grid),
    _UNTUNED: _variant([{}]),
    "K-BFGS with identity factors": _variant(BY_NAME["K-BFGS"].grid, damping=math.inf),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = RACED
    optimizers: tuple[str, ...] = tuple(_OPTIMIZERS)  # Muon runs in any case; it sets the target.
    seeds: int = 3
    length: float = 1.0  # Multiplies each task's usual number of steps.
    longer_runs: OrZero = 3  # How many times an optimizer that is behind may train √2 longer.
    timed_steps: OrZero = 20  # The median of three such runs is the time of a step; 0 for none.
    kfac_dampings: tuple[float, ...] = (1.0, 10.0)  # kfac-jax's trials, on the MNIST tasks.
    kfac_patience: float = 2.5  # It is stopped after this many times the untuned K-BFGS's time.
    tiny: bool = False


SCALES = {
    "smoke": Settings(("mnist-small",), (_UNTUNED,), 1, 0.02, 1, 1, (), tiny=True),
    "small": Settings(("mnist-small",), seeds=1, longer_runs=1),
    "paper": Settings(),
}


class RaceTask:
    """A task as it is raced, with the losses found so far."""

    def __init__(self, run: Run, name: str, settings: Settings) -> None:
        self.name, self._run, usual = name, run, problem(name)
        self.task, self.steps = usual.build(run, settings.tiny), usual.scaled(settings.length)
        self.batch_size = 16 if settings.tiny else usual.batch_size
        self.measured = usual.measured
        self._found: dict[tuple[TunedOptimizer, str], np.ndarray] = {}

    def losses(self, name: str, trials: list[dict[str, float]]) -> np.ndarray:
        """Returns each trial's final training and test loss, with the shape (trials, 2)."""
        missing = [
            trial for trial in trials if (_OPTIMIZERS[name], _spell(trial)) not in self._found
        ]
        for group in [missing] if missing and runs_at_once() else [[trial] for trial in missing]:
            self._train(name, group)
        return np.array([self._found[_OPTIMIZERS[name], _spell(trial)] for trial in trials])

    def _train(self, name: str, trials: list[dict[str, float]]) -> None:
        found = self._run.arm(
            f"{self.name}, {name}: " + "; ".join(map(_spell, trials)),
            lambda _: sweep(
                self.task, _OPTIMIZERS[name], trials, self.batch_size, measured=self.measured
            ),
        )
        for trial, *losses in zip(trials, found["train"], found["test"], strict=True):
            self._found[_OPTIMIZERS[name], _spell(trial)] = np.array(losses)


def _spell(hyper: dict[str, float]) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in hyper.items())


def _tune(task: RaceTask, name: str, seed: int) -> dict[str, float]:
    options = _OPTIMIZERS[name].options
    grid = [x | {key: values[0] for key, values in options.items()} for x in _OPTIMIZERS[name].grid]
    if len(grid) == 1:
        return grid[0]

    def best_of(settings: list[dict[str, float]]) -> dict[str, float]:
        trials = [hyper | {"steps": task.steps, "seed": seed} for hyper in settings]
        return settings[np.nan_to_num(task.losses(name, trials)[:, 1], nan=np.inf).argmin()]

    best = best_of(grid[3:6])
    best = best if best == grid[4] else best_of(grid[:4] if best == grid[3] else grid[5:])
    for key, values in options.items():
        best = best_of([best | {key: value} for value in values])
    return best


def _losses(
    task: RaceTask, name: str, hyper: dict[str, float], steps: int, seeds: range
) -> np.ndarray:
    return task.losses(name, [hyper | {"steps": steps, "seed": seed} for seed in seeds])


def _device() -> str:
    return jax.devices()[0].device_kind


def _step_seconds(
    run: Run, task: RaceTask, name: str, hyper: dict[str, float], steps: int
) -> float:
    if not steps:
        return math.nan
    # The rate does not affect the time, and at its best one `kbfgs_2020` may diverge.
    trial = hyper | {"steps": steps + 1, "learning_rate": hyper["learning_rate"] / 10}
    once = lambda: sweep(
        task.task, _OPTIMIZERS[name], [trial], task.batch_size, measured=task.measured
    )["seconds"][0]
    timing = f"{task.name}, {name}, timing on {_device()}"
    return float(run.arm(timing, lambda _: np.median([once() for _ in range(3)])))


def _kfac(run: Run, task: RaceTask, damping: float, target: float, limit: float) -> dict[str, Any]:
    """Returns kfac-jax's row. It needs no schedule, so one run is timed until it is there."""

    def compute(_: Path) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            splits = {name: split[0] for name, split in task.task.splits.items()}
            np.savez(
                examples := f"{folder}/examples.npz", train=splits["train"], test=splits["test"]
            )
            model = {"encoder": MNIST_ENCODERS[task.name], "batch_size": task.batch_size}
            trial = {"damping": damping, "goal": float(target), "limit": float(limit)}
            found = peers.call("kfac", "kfac.autoencoder", examples=examples, **model, **trial)
            return found or MISSING

    found = run.arm(f"{task.name}, kfac-jax, damping {damping:g}, on {_device()}", compute)
    row = {"optimizer": "kfac-jax", "settings": f"adaptive, first damping {damping:g}"}
    if found is None:
        return row | {"settings": "not installed"}
    steps, seconds, reached = found["steps"], found["seconds"], found["loss"] <= target
    return row | {
        "steps to target": steps if reached else f"over {steps} (loss {found['loss']:.4g})",
        "ms a step": 1e3 * seconds / steps,
        "seconds to target": seconds if reached else f"over {seconds:.3g}",
    }


def _clock(needed: float, curve: FinalLosses, step: float) -> float | str:
    return needed * step if math.isfinite(needed) else f"over {curve.steps[-1] * step:.3g}"


def _race(run: Run, task: RaceTask, settings: Settings) -> tuple[dict[str, FinalLosses], float]:
    curves: dict[str, FinalLosses] = {}
    rows: list[dict[str, Any]] = []
    target, seconds = math.nan, {}
    for name in dict.fromkeys((_REFERENCE, *settings.optimizers)):
        hyper = _tune(task, name, run.seed)
        losses, seeds = functools.partial(_losses, task, name, hyper), run.seeds(settings.seeds)
        usual = losses(task.steps, seeds)
        target = usual.mean(axis=0)[1] if name == _REFERENCE else target
        curve = curves[name] = bracket_target(
            losses, task.steps, seeds, target, settings.longer_runs
        )
        needed = curve.steps_to_reach(target)
        optimizer = _OPTIMIZERS[name]
        if optimizer not in seconds:
            seconds[optimizer] = _step_seconds(run, task, name, hyper, settings.timed_steps)
        step, reached = seconds[optimizer], math.isfinite(needed)
        timed = math.isfinite(step)
        rows.append(
            {
                "optimizer": name,
                "settings": _spell(hyper),
                f"training loss after {task.steps} steps": spread(usual[:, 0]),
                "test loss": spread(usual[:, 1]),
                "steps to target": round(needed) if reached else f"over {curve.steps[-1]}",
                "training loss there": curve.train_loss_after(needed) if reached else None,
                "ms a step": 1e3 * step if timed else None,
                "seconds to target": _clock(needed, curve, step) if timed else None,
            }
        )
    ours = next((row["seconds to target"] for row in rows if row["optimizer"] == _UNTUNED), None)
    # kfac-jax needs an older JAX, whose environment is set up for a CPU.
    if isinstance(ours, float) and task.name in MNIST_ENCODERS and jax.default_backend() == "cpu":
        limit = settings.kfac_patience * ours
        rows += [_kfac(run, task, damping, target, limit) for damping in settings.kfac_dampings]
    run.report.table(f"{task.name}, batch {task.batch_size}", rows)
    return curves, target


def _check(settings: Settings) -> None:
    if unknown := set(settings.optimizers) - set(_OPTIMIZERS):
        raise UsageError(
            f"Unknown optimizer {min(unknown)!r}: choose from {', '.join(_OPTIMIZERS)}."
        )
    if not settings.tasks or not settings.seeds:
        raise UsageError("The race needs at least one task and one seed.")


def main(run: Run, settings: Settings) -> None:
    _check(settings)
    races = {name: _race(run, RaceTask(run, name, settings), settings) for name in settings.tasks}
    caption = "Final held-out loss of runs of each length. The dotted line is the target."
    columns = min(len(races), 3)
    shape = -(-len(races) // columns), columns
    with run.report.figure("curves", caption, *shape, size=(4.2, 3.4), squeeze=False) as axes:
        for ax, (task, (curves, target)) in zip(axes.flat, races.items(), strict=False):
            for name, curve in curves.items():
                colour = f"C{list(_OPTIMIZERS).index(name)}"
                ax.plot(curve.steps, curve.test, "o-", color=colour, markersize=4, label=name)
            ax.axhline(target, color="grey", linestyle=":")
            ax.set(title=task, xlabel="steps", ylabel="held-out loss")
            if 0 < target < math.inf:
                ax.set_ylim(0.85 * target, 1.5 * target)
        plots.legend_below(axes, 2 * columns)


def trace(run: Run, settings: Settings) -> None:
    _check(settings)
    for name in settings.tasks:
        task = RaceTask(run, name, settings)
        for who in {_OPTIMIZERS[name] for name in settings.optimizers}:
            trial = who.grid[0] | {"steps": task.steps}
            sweep(task.task, who, [trial], task.batch_size, trace=True)
