"""`lossax demo`: each of the four methods on one image set."""

import dataclasses
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import kbfgs_jax
import lab_jax
import landscape_jax
import rbm_jax

from .data import datasets
from .experiments.kbfgs._shared.optimizers import DEFAULTS
from .harness import plots
from .harness.report import Report
from .harness.training import Plan, Result, State, train
from .models import networks, tasks


@dataclasses.dataclass(frozen=True)
class Settings:
    """Sizes that suit two CPU cores."""

    hidden: tuple[int, ...]
    classifier_steps: int
    encoder: tuple[int, ...]
    autoencoder_steps: int
    autoencoder_batch: int
    rbm_hidden: int
    rbm_steps: int


_FOR_TINY_IMAGES = Settings((128, 128), 600, (64, 32, 8), 400, 500, 64, 1500)
_FOR_LARGER = Settings((512, 512), 4800, (256, 128, 64, 30), 400, 1000, 256, 3000)
_MEASUREMENTS = 10  # Points on each training curve.
_BATCH = 100
_ADAM_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def run_demo(dataset: str, data_dir: Path | None, seed: int) -> Report:
    """Trains, and returns the report."""
    images = datasets.load_images(dataset, data_dir).head(60_000, 10_000)
    settings = _FOR_TINY_IMAGES if math.prod(images.shape) <= 256 else _FOR_LARGER
    report = Report(
        "demo",
        f"Binary weights, Kronecker-factored BFGS, RK2, an RBM and a loss surface on {dataset}.",
        {"dataset": dataset, "seed": seed} | dataclasses.asdict(settings),
    )
    classifier = tasks.classification(networks.MLP(settings.hidden, images.classes), images)
    trained = _classify(report, classifier, settings, seed)
    _autoencode(report, images, settings, seed)
    _reconstruct(report, images, settings, seed)
    if trained is not None:
        _draw_surface(report, classifier, trained, seed)
    return report


def _announce(part: int, doing: str) -> None:
    print(f"[{part}/4] {doing}", file=sys.stderr, flush=True)


def _schedule(peak: Any, steps: Any) -> optax.Schedule:
    """A short warm-up and a cosine decay, whose peak and length may be traced."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, 50, 1000)
    return lambda count: peak * shape(1000 * (count + 1) / steps)


def _classify(report: Report, task: tasks.Task, settings: Settings, seed: int) -> State | None:
    """Compares LAB and RK2 with Adam, and returns the state that Adam reached."""
    _announce(1, "Training a classifier with Adam, LAB and RK2")
    steps, batch = settings.classifier_steps, min(_BATCH, len(task.splits["train"][0]))
    heun = _schedule(0.5, steps // 2)
    arms: dict[str, tuple[optax.GradientTransformation, int, Callable[..., Any] | None]] = {
        # Each has its transformation, its gradients a step, and its way to start.
        "Adam": (optax.adam(_schedule(3e-3, steps)), 1, None),
        "LAB": (lab_jax.lab(_schedule(3e-3, steps)), 1, lab_jax.init),
        "RK2 + SGD": (optax.chain(landscape_jax.rk2(heun), optax.sgd(heun)), 2, None),
    }
    results = {}
    for name, (tx, cost, initialize) in arms.items():
        period = steps // cost // _MEASUREMENTS
        plan = Plan(tx, _MEASUREMENTS, batch, {}, seed, period, initialize=initialize)
        results[name] = train(task, plan, keep=lambda state: state, label=name)
    report.table(
        "Classifier, at equal gradient counts",
        (
            {
                "optimizer": name,
                "test error, %": 100 * result.final("test_error"),
                "values in each kernel": None if result.diverged else _levels(result.kept.params),
                "seconds": result.final("seconds"),
            }
            for name, result in results.items()
        ),
    )
    with report.figure("classifier", "The classifier's test error while it trains.") as ax:
        curves = {name: [result] for name, result in results.items()}
        plots.curves(ax, curves, "test_error", "seconds", ylabel="share of test images misread")
    return results["Adam"].kept


def _levels(params: Any) -> list[int]:
    return [len(np.unique(layer["kernel"])) for layer in params.values() if "kernel" in layer]


def _adam(peak: Any, steps: Any) -> optax.GradientTransformation:
    return optax.adam(_schedule(peak, steps))


def _autoencode(report: Report, images: datasets.Images, settings: Settings, seed: int) -> None:
    _announce(2, "Racing K-BFGS and Adam on an autoencoder")
    model = networks.Autoencoder(settings.encoder)
    task = tasks.autoencoding(model, images.train_images, images.test_images)
    batch = min(settings.autoencoder_batch, len(images.train_images))
    period = settings.autoencoder_steps // _MEASUREMENTS

    def race(name: str, optimizer: Any, periods: int, **hyper: float) -> Result:
        plan = Plan(optimizer, periods, batch, hyper, seed, period, ("train", "test"), 10_000)
        return train(task, plan, label=name)

    rate = _schedule(DEFAULTS["learning_rate"], settings.autoencoder_steps)  # Shaped as Adam's.
    ours = race("K-BFGS", kbfgs_jax.kbfgs(rate), _MEASUREMENTS)
    # Adam's schedule must know its length, so a short run first finds how many steps will fit.
    pilot = race("timing Adam", _adam, 4, peak=0.0, steps=1.0)
    periods = math.ceil(ours.history[-1]["seconds"] / np.diff(pilot.column("seconds")).min())
    trials = {
        f"Adam, best of {len(_ADAM_RATES)} rates ({peak:g})": race(
            f"Adam at {peak:g}", _adam, periods, peak=peak, steps=periods * period
        )
        for peak in _ADAM_RATES
    }
    best = min(trials, key=lambda name: np.nan_to_num(trials[name].final("train_loss"), nan=np.inf))
    results = {best: trials[best], "K-BFGS, untuned": ours}
    report.table(
        "Autoencoder, in equal time",
        (
            {
                "optimizer": name,
                "training loss": result.final("train_loss"),
                "test loss": result.final("test_loss"),
                "steps": result.final("step"),
                "seconds": result.final("seconds"),
            }
            for name, result in results.items()
        ),
    )
    caption = "The autoencoder's cross-entropy, summed over pixels, against the clock."
    with report.figure("autoencoder", caption) as ax:
        curves = {name: [result] for name, result in results.items()}
        plots.curves(ax, curves, "train_loss", "seconds", ylabel="training loss, nats an image")


def _reconstruct(report: Report, images: datasets.Images, settings: Settings, seed: int) -> None:
    _announce(3, "Training an RBM with 256-level units")
    seen, unseen = (x / np.float32(255) for x in (images.train_images, images.test_images))
    units, batch = rbm_jax.Multinary(255), min(_BATCH, len(seen))
    rbm = rbm_jax.RBM(
        math.prod(images.shape),
        settings.rbm_hidden,
        visible=units,
        hidden=units,
        rngs=nnx.Rngs(seed),
    )
    epochs = math.ceil(settings.rbm_steps * batch / len(seen))
    rbm_jax.fit(rbm, seen, key=jax.random.key(seed), epochs=epochs, batch_size=batch)
    rebuilt = np.asarray(rbm.reconstruct(unseen))
    guesses = {"the mean image": seen.mean(0), "RBM": rebuilt}
    report.table(
        "Reconstruction of test images",
        (
            {"by": name, "RMS pixel error": np.sqrt(np.mean((guess - unseen) ** 2))}
            for name, guess in guesses.items()
        ),
    )
    caption = "The first test images, and the RBM's reconstructions of them."
    with report.figure("rbm", caption, 2, size=(9, 1.15)) as axes:
        for ax, row, title in zip(axes, (unseen, rebuilt), ("data", "reconstructed"), strict=True):
            ax.imshow(np.hstack(list(row[:12])), cmap="gray", vmin=0, vmax=1)
            ax.set_title(title, loc="left")
            ax.set_axis_off()


def _draw_surface(report: Report, task: tasks.Task, state: State, seed: int) -> None:
    _announce(4, "Drawing the classifier's loss surface")
    examples = tuple(array[:1000] for array in task.splits["train"])
    plane = landscape_jax.random_plane(jax.random.key(seed), state.params, num=25)
    loss = lambda params, batch: task.loss(params, state.stats, batch, None)[0]["loss"]
    surface = landscape_jax.evaluate(loss, plane, examples)
    caption = (
        f"The loss on {len(examples[0]):,} training images, on a filter-normalized random plane "
        "through the classifier that Adam trained, with its batch statistics held fixed."
    )
    with report.figure("surface", caption, size=(5.6, 4.4)) as ax:
        surface.plot(ax=ax)
