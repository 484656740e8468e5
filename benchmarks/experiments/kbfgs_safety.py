"""The default K-BFGS at other rates, batch sizes and loss scales, beside Adam at its best rate."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import kbfgs_jax

from ..errors import UsageError
from ..run import Run
from ..tasks import Task
from ._kbfgs_optimizers import DEFAULTS, ENTRANTS, schedule
from ._kbfgs_sweep import sweep
from ._kbfgs_tasks import RACED, problem

# Each is the multiple of the default rate, whether the rate is constant, and the loss's scale.
_VARIANTS = {
    "default": (1, False, 1),
    "rate/10": (0.1, False, 1),
    "rate*10": (10, False, 1),
    "loss/1000": (1, False, 1e-3),
    "loss*1000": (1, False, 1e3),
    "constant": (1, True, 1),
    "constant/10": (0.1, True, 1),
    "constant*10": (10, True, 1),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = RACED
    batch_sizes: tuple[int, ...] = (100, 50, 1000)
    variants: tuple[str, ...] = tuple(_VARIANTS)
    adam_rates: tuple[float, ...] = tuple(x["learning_rate"] for x in ENTRANTS["Adam"].grid)
    length: float = 1.0  # Multiplies each task's usual number of steps.
    measured: int = 10_000  # The training examples on which the final loss is taken.
    tiny: bool = False


SCALES = {
    "smoke": Settings(("mnist-small",), (16,), length=0.02, tiny=True),
    "small": Settings(RACED, (100,), ("default", "constant*10"), (0.002, 0.006, 0.018), 0.5),
    "paper": Settings(),
}


def _rate(learning_rate: Any, steps: Any, constant: Any) -> optax.Schedule:
    return lambda count: jnp.where(constant, learning_rate, schedule(learning_rate, steps)(count))


def _kbfgs(**rate: Any) -> optax.GradientTransformation:
    return kbfgs_jax.kbfgs(_rate(**rate))


def _adam(**rate: Any) -> optax.GradientTransformation:
    return optax.adam(_rate(**rate))


def _trials(settings: Settings) -> dict[str, tuple[Any, list[dict[str, float]]]]:
    if not (settings.variants and settings.adam_rates and {*settings.variants} <= {*_VARIANTS}):
        raise UsageError(f"Give some `adam_rates`, and `variants` from {', '.join(_VARIANTS)}.")
    ours = [
        {
            "learning_rate": times * DEFAULTS["learning_rate"],
            "constant": constant,
            "loss_scale": scale,
        }
        for times, constant, scale in (_VARIANTS[name] for name in settings.variants)
    ]
    # A constant rate is best at a lower value than a schedule's peak.
    adam = [
        {"learning_rate": rate / (1 + constant), "constant": constant}
        for constant in ((False, True) if "constant" in settings.variants else (False,))
        for rate in settings.adam_rates
    ]
    return {"K-BFGS": (_kbfgs, ours), "Adam": (_adam, adam)}


def _sweep(
    task: Task, who: str, batch_size: int, steps: int, settings: Settings, trace: bool = False
) -> Any:
    optimizer, trials = _trials(settings)[who]
    return sweep(
        task,
        optimizer,
        [x | {"steps": steps} for x in trials],
        batch_size,
        measured=settings.measured,
        trace=trace,
    )


def _row(run: Run, name: str, task: Task, batch_size: int, settings: Settings) -> dict[str, Any]:
    steps = problem(name).scaled(settings.length)

    def arm(who: str) -> Any:
        compute = lambda _: _sweep(task, who, batch_size, steps, settings)
        return run.arm(f"{name}, batch {batch_size}, {who}", compute)

    ours, adam = arm("K-BFGS"), arm("Adam")
    best = np.fmin.reduce(adam["train"].reshape(-1, len(settings.adam_rates)), axis=1)
    return (
        {"task": name, "batch": batch_size, "steps": steps}
        | dict(zip(("best Adam", "best constant Adam"), best, strict=False))
        | dict(zip(settings.variants, ours["train"], strict=True))
        | {"highest batch loss / first": np.max(ours["peak"] / ours["start"])}
    )


def main(run: Run, settings: Settings) -> None:
    rows = []
    for name in settings.tasks:
        task = problem(name).build(run, settings.tiny)
        rows += [_row(run, name, task, size, settings) for size in settings.batch_sizes]
    run.report.table("Final training loss", rows)
    run.report.text(
        "The rate has a warm-up and a cosine decay, except where it is called constant. Adam has "
        "the best of its rates in each case. The last column is the worst of the K-BFGS runs."
    )


def trace(run: Run, settings: Settings) -> None:
    for name in settings.tasks:
        task = problem(name).build(run, settings.tiny)
        for who in _trials(settings):
            _sweep(task, who, max(settings.batch_sizes), 1, settings, trace=True)
