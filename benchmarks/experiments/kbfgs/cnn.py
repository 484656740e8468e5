"""K-BFGS on convolutions, with and without batch normalization, and how it generalizes."""

import dataclasses
from typing import Literal

import kbfgs_jax

from ...harness.run import Run
from ...models import tasks
from ...models.networks import CNN, VGG, ResNet
from ._shared.compare import SMOKE, Contest, compare, damped, draw, tabulate, untuned
from ._shared.optimizers import TunedOptimizer

OPTIMIZERS = (
    "SGD with momentum",
    "Adam",
    "Muon",
    "K-BFGS 2021",
    "K-BFGS without convolutions",
    "K-BFGS",
)
MORE = {
    "K-BFGS 2021": TunedOptimizer(
        lambda rate, damping: kbfgs_jax.kbfgs_2021(rate, damping, update_period=20),
        damped((0.1, 1, 10), (0.03, 0.1, 0.3)),
    ),
    "K-BFGS without convolutions": untuned(lambda name: "Conv" in name),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Contest):
    dataset: str = "cifar10"
    networks: tuple[Literal["cnn", "cnn-bn", "resnet32", "vgg"], ...] = ("resnet32", "vgg")
    channels: tuple[int, ...] = (16, 32, 64)  # Of the plain CNNs.
    batch_size: int = 128
    valid: int = 5000


SCALES = {
    "smoke": Settings(
        optimizers=("K-BFGS",),
        **SMOKE,
        dataset="digits",
        networks=("cnn-bn",),
        channels=(4,),
        batch_size=20,
        valid=100,
    ),
    "small": Settings(
        optimizers=OPTIMIZERS,
        rounds=6,
        steps_per_round=60,
        networks=("cnn", "cnn-bn"),
        batch_size=100,
        measured=5000,
    ),
    "paper": Settings(optimizers=OPTIMIZERS, rounds=100, steps_per_round=351, measured=None),
}


def main(run: Run, settings: Settings) -> None:
    images, panels = run.images(settings.dataset), {}
    networks = {
        "cnn": CNN(settings.channels, images.classes, batch_norm=False),
        "cnn-bn": CNN(settings.channels, images.classes),
        "resnet32": ResNet(16, images.classes),
        "vgg": VGG(64, images.classes, blocks=4),
    }
    for name in settings.networks:
        augment = not name.startswith("cnn")
        task = tasks.classification(networks[name], images, valid=settings.valid, augment=augment)
        panels[name] = compare(
            run, name, task, settings, settings.batch_size, by="valid_loss", more=MORE
        )
        tabulate(run, name, panels[name], ("train_loss", "test_loss", "train_error", "test_error"))
    caption = "Each optimizer at the setting with its lowest validation loss."
    draw(run, "cnn", caption, panels, ("train_loss", "test_error"))
