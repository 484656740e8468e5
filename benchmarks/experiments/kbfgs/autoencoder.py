"""The 2020 paper's three autoencoders: its six optimizers, Muon, and the later K-BFGS methods."""

import dataclasses
import functools
from typing import Literal

from ...data import synthetic
from ...harness.run import Run
from ...models import networks, tasks
from ...models.tasks import Task
from ._shared.compare import SMOKE, Contest, compare, damped, draw, tabulate
from ._shared.kfac import kfac
from ._shared.optimizers import TunedOptimizer
from ._shared.tasks import problem

OPTIMIZERS = (
    "SGD with momentum",
    "RMSprop",
    "Adam",
    "Muon",
    "K-FAC",
    "K-BFGS 2020",
    "K-BFGS(L) 2020",
    "K-BFGS 2021",
    "K-BFGS",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Contest):
    tasks: tuple[Literal["mnist", "curves", "faces"], ...] = ("mnist", "curves", "faces")
    size: Literal["tiny", "narrow", "paper"] = "paper"
    batch_size: int = 1000


SCALES = {
    "smoke": Settings(
        optimizers=("K-FAC", "K-BFGS(L) 2020"),
        **SMOKE,
        tasks=("mnist",),
        size="tiny",
        batch_size=50,
    ),
    "small": Settings(
        optimizers=OPTIMIZERS, rounds=6, steps_per_round=40, size="narrow", batch_size=250
    ),
    "paper": Settings(optimizers=OPTIMIZERS, rounds=100, steps_per_round=60, measured=None),
}


def build(run: Run, name: str, size: str) -> Task:
    """Returns one of the paper's tasks, or its data under a much narrower model."""
    if size != "narrow":
        return problem("mnist-paper" if name == "mnist" else name).build(run, size == "tiny")
    model = networks.Autoencoder((128, 64, 32, 6 if name == "curves" else 16))
    if name == "curves":
        return tasks.autoencoding(model, synthetic.curves(10_000), synthetic.curves(2000, seed=1))
    images = run.images("mnist" if name == "mnist" else "olivetti")
    if name == "mnist":
        return tasks.autoencoding(model, images.train_images, images.test_images)
    train, test = (
        synthetic.faces(images.train_images, 10_000),
        synthetic.faces(images.test_images, 2000, seed=1),
    )
    return tasks.autoencoding(model, train, test, squared_error=True)


def main(run: Run, settings: Settings) -> None:
    panels = {}
    for name in settings.tasks:
        baseline = functools.partial(kfac, gaussian=name == "faces")
        more = {"K-FAC": TunedOptimizer(baseline, damped((0.03, 0.3, 3), (0.3, 1, 3)))}
        task = build(run, name, settings.size)
        panels[name] = compare(run, name, task, settings, settings.batch_size, more=more)
        tabulate(run, name, panels[name])
    draw(run, "by-step", "Each optimizer at its best setting, by step.", panels)
    draw(run, "by-second", "The same runs by the clock, compilation apart.", panels, x="seconds")
