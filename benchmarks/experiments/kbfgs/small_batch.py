"""Does K-BFGS need large batches? The MNIST autoencoder with batches of 50 and 100."""

import dataclasses
from typing import Literal

from ...harness.run import Run
from ._shared.compare import SMOKE, Contest, compare, draw, tabulate
from .autoencoder import build

OPTIMIZERS = ("SGD with momentum", "Adam", "Muon", "K-BFGS 2020", "K-BFGS")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Contest):
    size: Literal["tiny", "narrow", "paper"] = "paper"
    batch_sizes: tuple[int, ...] = (50, 100)


SCALES = {
    "smoke": Settings(
        optimizers=("K-BFGS",),
        **SMOKE,
        size="tiny",
        batch_sizes=(50,),
    ),
    "small": Settings(optimizers=OPTIMIZERS, rounds=4, steps_per_round=100, size="narrow"),
    "paper": Settings(optimizers=OPTIMIZERS, rounds=50, steps_per_round=600, measured=None),
}


def main(run: Run, settings: Settings) -> None:
    task, panels = build(run, "mnist", settings.size), {}
    for batch_size in settings.batch_sizes:
        title = f"batch {batch_size}"
        panels[title] = compare(run, title, task, settings, batch_size)
        tabulate(run, title, panels[title])
    draw(run, "small-batch", "Each optimizer at its best setting for the batch size.", panels)
