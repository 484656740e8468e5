"""The default K-BFGS at other rates, batch sizes and loss scales, beside Adam at its best rate."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import kbfgs_jax

from ..run import Run
from ..tasks import Task
from ._kbfgs_optimizers import DEFAULTS, ENTRANTS, schedule
from ._kbfgs_sweep import sweep
from ._kbfgs_tasks import RACED, problem

# Each is the multiple of the default rate, whether the rate is constant, and the loss's scale.
_VARIANTS = {
    "default": (1, False, 1),
    "rate × 0.1": (0.1, False, 1),
    "rate × 10": (10, False, 1),
    "loss × 0.001": (1, False, 1e-3),
    "loss × 1000": (1, False, 1e3),
    "constant": (1, True, 1),
    "constant × 0.1": (0.1, True, 1),
    "constant × 10": (10, True, 1),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = RACED
    batch_sizes: tuple[int, ...] = (100, 50, 1000)
    length: float = 1.0  # Multiplies each task's usual number of steps.
    tiny: bool = False


SCALES = {
    "smoke": Settings(("mnist-small",), (16,), 0.02, tiny=True),
    "small": Settings(("mnist-small",), (100, 50)),
    "paper": Settings(),
}


def _rate(learning_rate: Any, steps: Any, constant: Any) -> optax.Schedule:
    return lambda count: jnp.where(constant, learning_rate, schedule(learning_rate, steps)(count))


def _kbfgs(**rate: Any) -> optax.GradientTransformation:
    return kbfgs_jax.kbfgs(_rate(**rate))


def _adam(**rate: Any) -> optax.GradientTransformation:
    return optax.adam(_rate(**rate))


_TRIALS = {
    "K-BFGS": (
        _kbfgs,
        [
            {
                "learning_rate": times * DEFAULTS["learning_rate"],
                "constant": constant,
                "loss_scale": scale,
            }
            for times, constant, scale in _VARIANTS.values()
        ],
    ),
    # A constant rate is best at a lower value than a schedule's peak.
    "Adam": (
        _adam,
        [
            {"learning_rate": hyper["learning_rate"] / (1 + constant), "constant": constant}
            for constant in (False, True)
            for hyper in ENTRANTS["Adam"].grid
        ],
    ),
}


def _sweep(task: Task, name: str, batch_size: int, steps: int, **options: bool) -> Any:
    optimizer, trials = _TRIALS[name]
    trials = [trial | {"steps": steps} for trial in trials]
    return sweep(task, optimizer, trials, batch_size, **options)


def _row(run: Run, name: str, task: Task, batch_size: int, steps: int) -> dict[str, Any]:
    ours, adam = (
        run.arm(
            f"{name}, batch {batch_size}, {who}",
            lambda _, who=who: _sweep(task, who, batch_size, steps),  # type: ignore[misc]
        )
        for who in _TRIALS
    )
    scheduled, constant = np.fmin.reduce(adam["train"].reshape(2, -1), axis=1)
    return (
        {"task": name, "batch": batch_size, "best Adam": scheduled, "best constant Adam": constant}
        | dict(zip(_VARIANTS, ours["train"], strict=True))
        | {"highest batch loss / first": np.max(ours["peak"] / ours["start"])}
    )


def main(run: Run, settings: Settings) -> None:
    rows = []
    for name in settings.tasks:
        task, steps = problem(name).build(run, settings.tiny), problem(name).scaled(settings.length)
        rows += [_row(run, name, task, size, steps) for size in settings.batch_sizes]
    run.report.table("Final training loss", rows)
    run.report.text(
        "The rate has a warm-up and a cosine decay, except where it is called constant. Adam has "
        "the best of nine rates in each case. The last column is the worst of the K-BFGS runs."
    )


def trace(run: Run, settings: Settings) -> None:
    for name in settings.tasks:
        task, steps = problem(name).build(run, settings.tiny), problem(name).scaled(settings.length)
        for who in _TRIALS:
            _sweep(task, who, max(settings.batch_sizes), steps, trace=True)
