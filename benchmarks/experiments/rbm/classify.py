"""The paper's error table: a support vector machine on a stack's codes, N = 255 against N = 1."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from ...data.datasets import Images
from ...harness.report import spread
from ...harness.run import Run
from ...models.tasks import pixels
from . import _common, _kernel

# Test errors in Table 1 of Hwang, Hwang and Jo (2020), by N.
PUBLISHED = {
    "mnist": {255: 1.23, 1: 2.44},
    "fashion_mnist": {255: 9.26, 1: 13.12},
    "cifar10": {255: 35.78, 1: 58.72},
}
_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class Settings:
    datasets: tuple[str, ...] = tuple(PUBLISHED)
    train: int | None = None
    channels: tuple[int, ...] = (64, 128)
    trials: tuple[int, ...] = (255, 1)
    epochs: int = 500
    learning_rate: float | None = None
    seeds: int = 3
    gammas: tuple[float, ...] = (1.0, 2.0, 4.0)  # The classifier's kernel widths, to choose from.
    ridge: float = 0.01
    tuning: int = 12_000  # Training images on which the width is chosen.
    components: int | None = None  # If set, the classifier sees this many principal components.
    passes: int = 8  # Of its solver.


SCALES = {
    "smoke": Settings(("digits",), 297, (2,), (255,), 1, None, 1, (1.0,)),
    "small": Settings(
        ("mnist", "fashion_mnist"),
        None,
        (16, 32),
        epochs=3,
        seeds=1,
        tuning=6000,
        components=200,
        passes=4,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    rows = []
    for dataset in settings.datasets:
        images = run.images(dataset).head(settings.train)
        shown = {"test image": images.test_images[:_SHOWN]}
        for n in settings.trials:
            arm = functools.partial(_arm, run, settings, images, n)
            results = [
                run.arm(f"{dataset}, N = {n}, seed {seed}", functools.partial(arm, seed))
                for seed in run.seeds(settings.seeds)
            ]
            row: dict[str, Any] = {"data": dataset, "features": f"N = {n}"}
            row["test error, %"] = spread(result["error"] for result in results)
            row["paper"] = PUBLISHED.get(dataset, {}).get(n)
            row["reconstruction error"] = spread(result["squared"] for result in results)
            rows.append(row)
            if "pictures" in results[0]:
                shown[f"N = {n}"] = results[0]["pictures"]
        with run.report.figure(dataset, f"{dataset}: reconstructions.", size=(8, 2.1)) as ax:
            _common.draw(ax, np.concatenate(list(shown.values())), _SHOWN, list(shown))
    for dataset in settings.datasets:
        baseline = functools.partial(_baseline, settings, run.images(dataset).head(settings.train))
        error = run.arm(f"{dataset}, pixels", baseline)
        rows.append({"data": dataset, "features": "pixels", "test error, %": error})
    run.report.table("A least-squares SVM with a Gaussian kernel, on the top hidden means", rows)


def trace(run: Run, settings: Settings) -> None:
    for shape in (run.images(name).shape for name in settings.datasets):
        for n in settings.trials:
            _common.trace_loss(
                functools.partial(_common.stack, shape, settings.channels, n=n), shape
            )


def _arm(
    run: Run, settings: Settings, images: Images, n: int, seed: int, folder: Path
) -> dict[str, Any]:
    model = _common.stack(images.shape, settings.channels, n=n, seed=seed)
    options = {"epochs": settings.epochs, "learning_rate": settings.learning_rate}
    if not _common.train(run, model, images.train_images, seed, checkpoint_dir=folder, **options):
        return {"error": math.nan, "squared": math.nan}
    test = images.test_images[:1000]
    pictures = np.asarray(_common.apply(model.reconstruct, test))
    return {
        "error": _classify(settings, images, functools.partial(_common.encode, model)),
        "squared": np.mean((pictures - test / 255) ** 2),
        "pictures": _common.eight_bit(pictures[:_SHOWN]),
    }


def _baseline(settings: Settings, images: Images, _: Path) -> float:
    return _classify(settings, images, lambda split: pixels(split).reshape(len(split), -1))


def _classify(settings: Settings, images: Images, encode: Any) -> float:
    train, test, labels = (
        encode(images.train_images),
        encode(images.test_images),
        images.train_labels,
    )
    if settings.components:
        train, test = _kernel.project(train, test, settings.components)
    grid = [_kernel.Machine(gamma, settings.ridge) for gamma in settings.gammas]
    first = slice(settings.tuning)
    machine = _kernel.tune(train[first], labels[first], grid, settings.passes)
    return _kernel.error(train, labels, test, images.test_labels, machine, settings.passes)
