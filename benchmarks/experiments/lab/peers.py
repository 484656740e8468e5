"""Test error at equal bits beside PARQ and Brevitas, on one network, recipe and tuning budget."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ... import peers
from ...errors import UsageError
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Plan
from ...models import tasks
from . import _common

OURS = {2: "LAB", 3: "LAT", 7: "LAQ3"}  # By the number of levels.


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "fashion_mnist"
    libraries: tuple[str, ...] = ("lab_jax", "PARQ", "Brevitas")
    levels: tuple[int, ...] = (2, 3, 7)  # For 7, PARQ has 8, which fit the same three bits.
    hidden: tuple[int, ...] = (2048, 2048, 2048)
    epochs: int = 50
    batch_size: int = 100
    learning_rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2)
    anneal: float = 0.8  # The share of the run over which PARQ moves onto the grid.
    valid: int = 10_000
    seeds: int = 3


SCALES = {
    "smoke": Settings("digits", ("lab_jax",), (2,), (8,), 1, 100, (1e-2,), valid=200, seeds=1),
    "small": Settings(
        levels=(2, 3), hidden=(128, 128), epochs=10, learning_rates=(3e-3, 1e-2, 3e-2)
    ),
    "paper": Settings(),
}


def _our_plan(task: tasks.Task, levels: int, settings: Settings) -> Plan:
    recipe = (settings.epochs, settings.batch_size, settings.learning_rates[0])
    return _common.plan(_common.METHODS[OURS[levels]], task, *recipe, "cosine")


def _task(run: Run, settings: Settings) -> tasks.Task:
    images = run.images(settings.dataset)
    return _common.mlp_task(_common.METHODS["LAB"], images, settings.hidden, settings.valid)


def _write_splits(task: tasks.Task, path: Path) -> None:
    """Gives the peers our splits, standardized as our task does it."""
    sample, arrays = task.splits["train"][0][:2000], {}
    for name, (images, labels) in task.splits.items():
        inputs = (images - sample.mean((0, 1, 2))) / np.maximum(sample.std((0, 1, 2)), 0.255)
        arrays[f"{name}_inputs"] = inputs.reshape(len(images), -1).astype(np.float32)
        arrays[f"{name}_labels"] = labels
    np.savez(path, **arrays)


def trace(run: Run, settings: Settings) -> None:
    task = _task(run, settings)
    for levels in settings.levels:
        run.train(OURS[levels], task, _our_plan(task, levels, settings))


def main(run: Run, settings: Settings) -> None:
    known = Settings()
    if set(settings.levels) - set(known.levels) or set(settings.libraries) - set(known.libraries):
        raise UsageError(f"Choose levels from {known.levels} and libraries from {known.libraries}.")
    task = _task(run, settings)
    plans = {levels: _our_plan(task, levels, settings) for levels in settings.levels}

    def train(library: str, levels: int, rate: float, seed: int) -> dict[str, float]:
        name = f"{library}, {levels} levels, rate {rate:g}, seed {seed}"
        if library == "lab_jax":
            plan = dataclasses.replace(plans[levels], hyper={"learning_rate": rate}, seed=seed)
            result = run.train(name, task, plan)
            return {key: result.final(key) for key in ("valid_error", "test_error")}

        def compute(_: Path) -> Any:
            options = {
                key: getattr(settings, key) for key in ("hidden", "epochs", "batch_size", "anneal")
            }
            options |= {"library": library, "levels": levels, "rate": rate, "seed": seed}
            with tempfile.TemporaryDirectory() as folder:
                _write_splits(task, data := Path(folder, "splits.npz"))
                errors = peers.call("torch", "lab.train", data=str(data), **options)
            if errors is None:
                raise UsageError(f"{library} is not installed; leave it out with --set libraries=.")
            return errors

        return run.arm(name, compute)

    rows = []
    for levels in settings.levels:
        for library in settings.libraries:
            trials = {
                rate: train(library, levels, rate, run.seed) for rate in settings.learning_rates
            }
            rate = min(trials, key=lambda r: np.nan_to_num(trials[r]["valid_error"], nan=math.inf))
            others = [train(library, levels, rate, seed) for seed in run.seeds(settings.seeds)[1:]]
            errors = {
                f"{split} error, %": spread(
                    100 * r[f"{split}_error"] for r in (trials[rate], *others)
                )
                for split in ("valid", "test")
            }
            rows.append({"levels": levels, "library": library, "learning rate": rate} | errors)
    run.report.table("Error after the last epoch, at each library's best rate on validation", rows)
