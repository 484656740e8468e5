"""Binary, ternary and 3-bit VGG networks on CIFAR-10, SVHN and downsampled ImageNet."""

import dataclasses
from typing import NamedTuple

from ...harness.run import Run
from ...models import networks, tasks
from . import _common


class Recipe(NamedTuple):
    width: int
    epochs: int
    valid: int
    rates: tuple[float, float]  # With float activations, and with binary ones.
    decay: _common.Decay
    published: tuple[float, ...] = ()


RECIPES = {
    "cifar10": Recipe(
        128, 200, 5000, (0.03, 0.02), "halves", (11.90, 9.86, 11.03, 10.50, 12.87, 12.37, 12.28)
    ),
    "svhn": Recipe(
        64, 50, 6000, (1e-3, 5e-4), "tenths", (2.277, 2.450, 2.531, 2.354, 3.500, 3.580, 3.362)
    ),
}
OTHER_DATA = Recipe(128, 30, 10_000, (2e-3, 2e-3), "cosine")  # The paper has no such run.


@dataclasses.dataclass(frozen=True)
class Settings:
    """A setting of `None` takes the data set's own recipe."""

    datasets: tuple[str, ...] = ("cifar10", "svhn", "imagenet32")
    methods: tuple[str, ...] = (*_common.PAPER_METHODS, "LAT", "LAQ3")
    width: int | None = None
    hidden: tuple[int, ...] = (1024, 1024)
    epochs: int | None = None
    batch_size: int = 50
    decay: _common.Decay | None = None
    whiten: bool = True
    examples: int | None = None  # Of the training split, validation included.
    valid: int | None = None
    learning_rate: float | None = None
    seeds: int = 1


SCALES = {
    "smoke": Settings(("digits",), ("LAB",), 2, (), epochs=1, examples=300, valid=100),
    "small": Settings(
        ("cifar10",),
        width=8,
        hidden=(128,),
        epochs=3,
        decay="cosine",
        examples=11_000,
        valid=1000,
        learning_rate=0.003,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    for dataset in settings.datasets:
        changes = {key: getattr(settings, key) for key in ("width", "epochs", "valid", "decay")}
        recipe = RECIPES.get(dataset, OTHER_DATA)._replace(
            **{key: value for key, value in changes.items() if value is not None}
        )
        images, runs = run.images(dataset).head(settings.examples), {}
        prepare = _common.whitening(images) if settings.whiten else None
        # With 1,000 classes, the hinge loss is nearly minimized by rejecting them all.
        loss = tasks.squared_hinge if images.classes <= 100 else tasks.cross_entropy
        for name, method in _common.methods(settings.methods).items():
            options = _common.network_options(method)
            model = networks.VGG(recipe.width, images.classes, hidden=settings.hidden, **options)
            task = tasks.classification(
                model, images, valid=recipe.valid, loss=loss, prepare=prepare
            )
            rate = settings.learning_rate or recipe.rates[method.binary_activations]
            plan = _common.plan(
                method, task, recipe.epochs, settings.batch_size, rate, recipe.decay
            )
            runs[name] = run.repeat(f"{dataset}, {name}", task, plan, settings.seeds)
        _common.report_images(run, dataset, runs, recipe.published)
