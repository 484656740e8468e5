"""Samples and reconstructions from the paper's stack: how good, how varied, and how new."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

import rbm_jax

from ...data import features
from ...data.datasets import Images
from ...harness.run import Run
from ...models.tasks import pixels
from . import _common, _kernel

_COLUMNS = 12
_SEARCHED = 50_000  # Training images that are searched for the nearest, or used as a reference.


@dataclasses.dataclass(frozen=True)
class Settings:
    datasets: tuple[str, ...] = ("celeb_a",)
    train: int | None = None
    channels: tuple[int, ...] = (64, 128, 256, 256)
    widths: tuple[int, ...] = (1000, 500, 200, 100)
    epochs: int = 500
    batch_size: int = _common.BATCH_SIZE
    min_steps: int = 0  # A small set gets more epochs, to reach this many steps.
    learning_rate: float | None = None
    sweeps: int = 1000
    count: int = 10_000  # Pictures in each set that is scored, if the test split has as many.
    features: str = features.INCEPTION


SCALES = {
    "smoke": Settings(
        ("digits",), 128, (2,), (4,), 1, sweeps=2, count=24, features=features.PIXELS
    ),
    "small": Settings(
        ("cifar10", "olivetti"),
        20_000,
        (16, 32, 64),
        (300, 100),
        3,
        32,
        1000,
        count=250,
        features=features.PIXELS,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    features.extractor(settings.features)  # Missing weights should not wait for the training.
    sets = {
        name: run.images(name).head(settings.train, settings.count) for name in settings.datasets
    }
    made = {
        name: run.arm(name, functools.partial(_make, run, settings, images))
        for name, images in sets.items()
    }
    for name, images in sets.items():
        if made[name] is None:
            run.report.text(f"Training on {name} diverged.")
            continue
        score = functools.partial(_score, settings, images, made[name])
        scores = run.arm(f"{name}, scores", score)
        run.report.table(
            f"{name}: {len(images.test_images)} pictures each, on {settings.features}", scores
        )
        _draw(run, settings, name, images, made[name])
        if name.startswith("celeb_a"):
            count = functools.partial(_eyeglasses, images, made[name])
            run.report.table(f"{name}: eyeglasses, %", run.arm(f"{name}, eyeglasses", count))


def trace(run: Run, settings: Settings) -> None:
    for shape in (run.images(name).shape for name in settings.datasets):
        _common.trace_loss(
            functools.partial(_common.stack, shape, settings.channels, settings.widths), shape
        )


def _unfamiliar(images: Images) -> np.ndarray:
    """Test images upside down and in negative, then stripes and noise."""
    first, (height, width, _) = images.test_images[:4], images.shape
    stripes = (np.indices((height, width)) * 6 // max(height, width) % 2 * 255)[..., None]
    noise = np.random.default_rng(0).integers(256, size=(2, *images.shape))
    parts = [first[:, ::-1], 255 - first, np.broadcast_to(stripes, noise.shape), noise]
    return np.concatenate(parts).astype(np.uint8)


def _make(run: Run, settings: Settings, images: Images, folder: Path) -> dict[str, Any] | None:
    """Trains a stack, and keeps the pictures that it makes."""
    model = _common.stack(images.shape, settings.channels, settings.widths, seed=run.seed)
    epochs = max(
        settings.epochs, settings.min_steps * settings.batch_size // len(images.train_images)
    )
    options = {
        "epochs": epochs,
        "learning_rate": settings.learning_rate,
        "batch_size": settings.batch_size,
    }
    if not _common.train(
        run, model, images.train_images, run.seed, checkpoint_dir=folder, **options
    ):
        return None
    test, depth = images.test_images, len(settings.channels)
    shallow = functools.partial(model.reconstruct, depth=depth)
    keys = jax.random.split(jax.random.key(run.seed), -(-len(test) // 500))
    draw = functools.partial(model.sample, count=min(500, len(test)), sweeps=settings.sweeps)
    top_half = np.arange(images.shape[0])[:, None, None] < images.shape[0] // 2
    pictures = {
        "samples": np.concatenate([draw(key, anneal=False) for key in keys])[: len(test)],
        "annealed": np.concatenate([draw(key, return_mixing=True)[0] for key in keys])[: len(test)],
        "shallow": _common.apply(shallow, test),
        "deep": _common.apply(model.reconstruct, test),
        "inpainted": model.inpaint(keys[0], pixels(test[:_COLUMNS]), top_half),
        "unfamiliar": _common.apply(model.reconstruct, _unfamiliar(images)),
    }
    return {name: _common.eight_bit(value) for name, value in pictures.items()}


def _sets(images: Images, made: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        "real test images": images.test_images,
        "reconstructions, convolutional layers": made["shallow"],
        "reconstructions, all layers": made["deep"],
        "samples": made["samples"],
        "samples, annealed": made["annealed"],
    }


def _nearest(images: Images, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest training image to each picture, and the root mean square difference."""
    train = images.train_images[:_SEARCHED]
    flat = (features.image_features(x, features.PIXELS) for x in (pictures, train))
    index, distance = pairwise_distances_argmin_min(*flat)
    return train[index], distance / np.sqrt(train[0].size)


def _score(
    settings: Settings, images: Images, made: dict[str, Any], _: Path
) -> list[dict[str, Any]]:
    """Scores each set against as many training images, spread over the split."""
    train, count = images.train_images, len(images.test_images)
    chosen = np.linspace(0, len(train) - 1, min(count, len(train))).astype(int)
    real, rows = features.image_features(train[chosen], settings.features), []
    for name, pictures in _sets(images, made).items():
        found = features.image_features(pictures, settings.features)
        with warnings.catch_warnings(action="ignore"):  # The real row shows the bias of the count.
            row = {"pictures": name, "Fréchet distance": rbm_jax.frechet_distance(real, found)}
        row |= rbm_jax.diversity(real, found)._asdict()
        rows.append(row | {"nearest training image, RMS": _nearest(images, pictures)[1].mean()})
    return rows


def _eyeglasses(images: Images, made: dict[str, Any], _: Path) -> list[dict[str, Any]]:
    """Asks a classifier of real faces, trained on equally many with and without glasses."""
    labels, worn = images.train_labels, images.test_labels == 1
    each = min(5000, *np.bincount(labels, minlength=2))
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == kind)[:each] for kind in (0, 1)]))
    train = features.image_features(images.train_images[chosen], features.PIXELS)
    rows = [{"pictures": "CelebA's own test labels", "found in": 100 * worn.mean()}]
    for name, pictures in _sets(images, made).items():
        queries = features.image_features(pictures, features.PIXELS)
        machine = _kernel.Machine(gamma=1.0, ridge=0.1)
        found = np.asarray(_kernel.predict(train, labels[chosen], queries, 2, machine)) == 1
        rows.append({"pictures": name, "found in": 100 * found.mean()})
        if not name.startswith("samples"):
            rows[-1]["of faces with glasses"] = 100 * found[worn].mean()
            rows[-1]["of faces without"] = 100 * found[~worn].mean()
    return rows


def _draw(run: Run, settings: Settings, name: str, images: Images, made: dict[str, Any]) -> None:
    rows = {
        "test image": images.test_images,
        "via convolutions": made["shallow"],
        "via all layers": made["deep"],
        "lower half inpainted": made["inpainted"],
        "unfamiliar input": _unfamiliar(images),
        "its reconstruction": made["unfamiliar"],
        "sample": made["samples"],
        "nearest training image": _nearest(images, made["samples"][:_COLUMNS])[0],
    }
    with run.report.figure(
        f"{name}-rows", f"{name}: none is picked by hand.", size=(10, 4.9)
    ) as ax:
        _common.draw(
            ax, np.concatenate([row[:_COLUMNS] for row in rows.values()]), _COLUMNS, [*rows]
        )
    caption = f"{name}: the first samples, after {settings.sweeps} sweeps from a random state."
    with run.report.figure(f"{name}-samples", caption, size=(7.2, 3.7)) as ax:
        _common.draw(ax, made["samples"][: 6 * _COLUMNS], _COLUMNS)
