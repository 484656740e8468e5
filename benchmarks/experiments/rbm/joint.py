"""Joint against greedy training of a stack, and whether gradients should flow between layers."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...data.datasets import Images
from ...harness import plots
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Result
from ...models.tasks import pixels
from . import _common, _kernel

ARMS = {"joint": (0.0, False), "joint, coupled": (1.0, False), "greedy": (0.0, True)}
_MACHINE = _kernel.Machine(gamma=1.0, ridge=0.01)


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "mnist"
    train: int | None = None
    channels: tuple[int, ...] = (64, 128)
    widths: tuple[int, ...] = (500,)
    epochs: int = 30  # Of the whole stack, or in greedy training of each layer.
    seeds: int = 3


SCALES = {
    "smoke": Settings("digits", 128, (), (6, 4), 1, 1),
    "small": Settings("mnist", 5000, (8, 16), (100,), 12, 2),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    images = run.images(settings.dataset).head(settings.train, settings.train)
    results = {
        name: [
            Result(
                **run.arm(
                    f"{name}, seed {s}", functools.partial(_arm, run, settings, images, name, s)
                )
            )
            for s in run.seeds(settings.seeds)
        ]
        for name in ARMS
    }
    columns = {
        "passes over the data": "epoch",
        "seconds": "seconds",
        "test reconstruction error": "error",
        "top code variance": "variance",
        "test error of the top codes, %": "classification",
    }
    run.report.table(
        "After training",
        (
            {"training": name} | {c: spread(r.final(k) for r in seeds) for c, k in columns.items()}
            for name, seeds in results.items()
        ),
    )
    caption = "Mean squared error of test images taken through the whole stack and back."
    with run.report.figure("error", caption, 1, 2, sharey=True) as axes:
        for ax, x in zip(axes, ("epoch", "seconds"), strict=True):
            plots.curves(ax, results, "error", x, ylabel="reconstruction error", log=True)


def trace(run: Run, settings: Settings) -> None:
    shape = run.images(settings.dataset).shape
    _common.trace_loss(
        lambda: _common.stack(shape, settings.channels, settings.widths, coupling=1), shape
    )


def _arm(
    run: Run, settings: Settings, images: Images, name: str, seed: int, _: Path
) -> dict[str, Any]:
    coupling, greedy = ARMS[name]
    sizes = images.shape, settings.channels, settings.widths
    build = lambda: _common.stack(*sizes, coupling=coupling, seed=seed)
    train = functools.partial(
        _common.train, run, images=images.train_images, seed=seed, greedy=greedy
    )
    if seed == run.seed:
        train(build(), epochs=1)  # Compiles, so that the clock below counts only training.
    model, test = build(), pixels(images.test_images[:1000])
    rows: list[dict[str, Any]] = [{"epoch": 0, "seconds": 0.0, "error": math.nan}]

    def measure(history: dict[str, list[Any]]) -> None:
        error = float(jnp.mean((model.reconstruct(test) - test) ** 2))
        rows.append({"epoch": len(rows), "seconds": history["seconds"][-1], "error": error})

    if not train(model, epochs=settings.epochs, callback=measure):
        return {"history": rows, "diverged": True}
    codes = [_common.encode(model, split) for split in (images.train_images, images.test_images)]
    error = _kernel.error(codes[0], images.train_labels, codes[1], images.test_labels, _MACHINE)
    rows[-1] |= {"variance": np.var(codes[1], 0).mean(), "classification": error}
    return {"history": rows, "diverged": False}
