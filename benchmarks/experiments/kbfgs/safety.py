"""The default K-BFGS at other rates, batch sizes and loss scales, beside Adam at its best rate."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import kbfgs_jax

from ...errors import UsageError
from ...harness.run import Run, TraceRun
from ...models.tasks import Task
from ._shared.optimizers import BY_NAME, DEFAULTS, schedule
from ._shared.sweep import sweep
from ._shared.tasks import RACED, problem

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
    adam_rates: tuple[float, ...] = tuple(x["learning_rate"] for x in BY_NAME["Adam"].grid)
    length: float = 1.0  # Multiplies each task's usual number of steps.
    measured: int | None = None  # Examples for the final loss; by default as in the race.
    tiny: bool = False


SCALES = {
    "smoke": Settings(("mnist-small",), (16,), length=0.02, tiny=True),
    "small": Settings(
        batch_sizes=(100,),
        variants=("default", "rate/10", "rate*10", "constant*10", "loss/1000", "loss*1000"),
        adam_rates=(0.001, 0.002, 0.005, 0.01, 0.02, 0.04),
        length=0.5,
    ),
    "paper": Settings(),
}


def _rate(learning_rate: Any, steps: Any, constant: Any) -> optax.Schedule:
    return lambda count: jnp.where(constant, learning_rate, schedule(learning_rate, steps)(count))


def _kbfgs(**rate: Any) -> optax.GradientTransformation:
    return kbfgs_jax.kbfgs(_rate(**rate))


def _adam(**rate: Any) -> optax.GradientTransformation:
    return optax.adam(_rate(**rate))


def _trials(settings: Settings) -> dict[str, tuple[Any, list[dict[str, float]]]]:
    if not (settings.variants and {*settings.variants} <= {*_VARIANTS}):
        raise UsageError(f"Give some `variants` from {', '.join(_VARIANTS)}.")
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
    return {"K-BFGS": (_kbfgs, ours)} | ({"Adam": (_adam, adam)} if adam else {})


def _sweep(run: Run, name: str, task: Task, who: str, batch_size: int, settings: Settings) -> Any:
    (optimizer, trials), usual = _trials(settings)[who], problem(name)
    trials = [x | {"steps": usual.scaled(settings.length), "seed": run.seed} for x in trials]
    measured = settings.measured or usual.measured
    return sweep(
        task, optimizer, trials, batch_size, measured=measured, trace=isinstance(run, TraceRun)
    )


def _row(run: Run, name: str, task: Task, batch_size: int, settings: Settings) -> dict[str, Any]:
    def arm(who: str) -> Any:
        compute = lambda _: _sweep(run, name, task, who, batch_size, settings)
        return run.arm(f"{name}, batch {batch_size}, {who}", compute)

    ours = arm("K-BFGS")
    row = {"task": name, "batch": batch_size, "steps": problem(name).scaled(settings.length)}
    row["first loss"] = ours["start"][0]
    if rates := settings.adam_rates:
        adam = np.nan_to_num(arm("Adam")["train"], nan=np.inf).reshape(-1, len(rates))
        row |= dict(zip(("best Adam", "best constant Adam"), adam.min(axis=1), strict=False))
        row["Adam's rate"] = rates[adam[0].argmin()]
    row |= dict(zip(settings.variants, ours["train"], strict=True))
    return row | {"highest batch loss / first": np.max(ours["peak"] / ours["start"])}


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
            _sweep(run, name, task, who, max(settings.batch_sizes), settings)
