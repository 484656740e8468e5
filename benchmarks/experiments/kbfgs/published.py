"""The 2020 paper's MNIST autoencoder at the authors' settings, beside their training losses."""

import dataclasses
import math
from typing import Any

import jax

import kbfgs_jax

from ...errors import UsageError
from ...harness import plots
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Plan
from ...models import networks, tasks
from ._shared.kfac import kfac

# By epoch, with the L2 term, from the output stored in the notebook of the authors' repository,
# renyiryry/kbfgs_neurips2020_public. It has one seed, and no run of K-BFGS(L).
EPOCHS = (1, 2, 5, 10, 20, 50, 75, 120)
AUTHORS = {
    "K-BFGS": (169.02, 109.64, 68.03, 59.81, 56.30, 53.82, 53.11, 52.42),
    "K-FAC": (183.17, 135.14, 73.97, 61.65, 56.72, 53.75, 52.90),
}
METHODS = {
    "K-BFGS": kbfgs_jax.kbfgs_2020(0.3, 0.3),
    "K-BFGS(L)": kbfgs_jax.kbfgs_2020(0.3, 0.3, memory=100),
    "K-FAC": kfac(1.0, 3.0),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "mnist"
    encoder: tuple[int, ...] = (1000, 500, 250, 30)
    methods: tuple[str, ...] = tuple(METHODS)
    batch_size: int = 1000
    epochs: int = 120
    seeds: int = 3


SCALES = {
    "smoke": Settings("digits", (8,), ("K-BFGS",), 500, epochs=1, seeds=1),
    "small": Settings(methods=("K-BFGS",), epochs=20, seeds=1),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    if unknown := set(settings.methods) - set(METHODS):
        raise UsageError(f"Unknown method {min(unknown)!r}: choose from {', '.join(METHODS)}.")
    images = run.images(settings.dataset)
    model = networks.Autoencoder(settings.encoder)
    task = tasks.autoencoding(model, images.train_images, images.test_images, l2=1e-5)

    def warm_start(tx: Any, params: Any) -> Any:
        # The barrier keeps the compiler from working on the whole data set as a constant.
        everything = jax.lax.optimization_barrier(task.splits["train"])
        value_fn = lambda p: task.loss(p, {}, everything, None)[0]["loss"]
        return params, kbfgs_jax.warm_start(tx, params, [value_fn])

    set_up = lambda s: (s.dataset, s.encoder, s.batch_size)
    known = AUTHORS if set_up(settings) == set_up(Settings()) else {}
    authors = {name: dict(zip(EPOCHS, losses, strict=False)) for name, losses in known.items()}
    results = {}
    for name in settings.methods:
        start = None if name == "K-FAC" else warm_start
        plan = Plan(
            METHODS[name],
            settings.epochs,
            settings.batch_size,
            measure=("train", "test"),
            initialize=start,
        )
        results[name] = run.repeat(name, task, plan, settings.seeds)

    def row(name: str, epoch: int) -> dict[str, Any]:
        at = lambda key: spread(
            math.nan if r.diverged else r.history[epoch][key] for r in results[name]
        )
        ours, theirs = at("train_loss"), authors.get(name, {}).get(epoch)
        gap = None if theirs is None else 100 * (ours.mean / theirs - 1)
        return {
            "method": name,
            "epoch": epoch,
            "training loss": ours,
            "the authors'": theirs,
            "difference, %": gap,
            "test loss": at("test_loss"),
        }

    epochs = [epoch for epoch in EPOCHS if epoch <= settings.epochs]
    run.report.table("Loss by epoch", [row(name, epoch) for name in results for epoch in epochs])
    with run.report.figure("published", "Training loss. Dots are the authors' figures.") as ax:
        plots.curves(ax, results, "train_loss")
        for index, name in enumerate(results):
            points = {
                epoch: loss for epoch, loss in authors.get(name, {}).items() if epoch in epochs
            }
            ax.plot(list(points), list(points.values()), "o", color=f"C{index}")
        ax.set_xscale("log")
