"""Binarization's cost against width, depth and time steps, and the gradient norms behind it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.ticker import NullLocator

from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Result
from ...models import networks, tasks
from . import _common

Sweep = Mapping[str, Mapping[int, Sequence[Result]]]  # By method, then by the swept setting.


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "svhn"
    text: str = "war_and_peace"
    methods: tuple[str, ...] = _common.WEIGHT_METHODS
    network: Literal["vgg", "mlp"] = "vgg"
    widths: tuple[int, ...] = (16, 32, 64, 128)  # Each at the usual depth.
    depths: tuple[int, ...] = (1, 2, 4, 5)  # VGG blocks or dense layers, each at the usual width.
    width: int = 64
    depth: int = 3
    epochs: int = 50
    batch_size: int = 50
    learning_rate: float = 1e-3
    valid: int = 6000
    lengths: tuple[int, ...] = (10, 50, 100, 150)
    cells: int = 512
    text_epochs: int = 200
    text_steps_per_epoch: int | None = None
    text_batch_size: int = 100
    text_learning_rate: float = 2e-3
    text_decay: _common.Decay = "slow"
    embedding: int = 0  # The width of a float embedding; 0 gives the paper's one-hot inputs.
    measure_limit: int | None = None  # Windows of the text's validation and test splits.
    seeds: int = 1


_SMALL = Settings(
    "fashion_mnist",
    network="mlp",
    widths=(16, 256),
    depths=(1, 6),
    epochs=4,
    batch_size=100,
    learning_rate=0.01,
    lengths=(5, 20, 100),
    cells=128,
    text_epochs=2,
    text_steps_per_epoch=100,
    text_batch_size=32,
    text_learning_rate=0.01,
    text_decay="cosine",
    embedding=64,
    measure_limit=600,
    seeds=1,
)
SCALES = {
    "smoke": dataclasses.replace(
        _SMALL,
        dataset="digits",
        text="python_docs",
        methods=("BWN",),
        widths=(8,),
        depths=(1,),
        width=8,
        depth=1,
        epochs=1,
        valid=200,
        lengths=(4,),
        cells=4,
        text_steps_per_epoch=2,
        seeds=1,
    ),
    "small": _SMALL,
    "paper": Settings(),
}


def _sweep_images(run: Run, settings: Settings) -> tuple[Sweep, Sweep]:
    images = run.images(settings.dataset)

    def train(name: str, method: _common.Method, width: int, depth: int) -> list[Result]:
        options = _common.network_options(method)
        model = (
            networks.VGG(width, images.classes, depth, **options)
            if settings.network == "vgg"
            else networks.MLP((width,) * depth, images.classes, **options)
        )
        task = tasks.classification(model, images, valid=settings.valid, loss=tasks.squared_hinge)
        recipe = (settings.epochs, settings.batch_size, settings.learning_rate)
        plan = _common.plan(method, task, *recipe, "tenths")
        return run.repeat(f"{name}, width {width}, depth {depth}", task, plan, settings.seeds)

    widths = {
        width: (width, settings.depth) for width in sorted({settings.width, *settings.widths})
    }
    depths = {
        depth: (settings.width, depth) for depth in sorted({settings.depth, *settings.depths})
    }
    runs = {
        (name, size): train(name, method, *size)
        for name, method in _common.methods(settings.methods).items()
        for size in sorted({*widths.values(), *depths.values()})
    }
    by_width, by_depth = (
        {name: {x: runs[name, size] for x, size in sizes.items()} for name in settings.methods}
        for sizes in (widths, depths)
    )
    return by_width, by_depth


def _sweep_text(run: Run, settings: Settings) -> Sweep:
    text = run.text(settings.text)

    def train(name: str, method: _common.Method, length: int) -> list[Result]:
        model = _common.LSTM(
            len(text.vocabulary), settings.cells, method.binary_activations, settings.embedding
        )
        task = tasks.language_modelling(model, text, length)
        recipe = (settings.text_epochs, settings.text_batch_size, settings.text_learning_rate)
        sizes = {
            "steps_per_epoch": settings.text_steps_per_epoch,
            "measure_limit": settings.measure_limit,
        }
        plan = _common.lstm_plan(method, task, *recipe, settings.text_decay, **sizes)
        return run.repeat(f"{name}, {length} time steps", task, plan, settings.seeds)

    return {
        name: {length: train(name, method, length) for length in settings.lengths}
        for name, method in _common.methods(settings.methods).items()
    }


def _gradient_norms(results: Sequence[Result]) -> list[float]:
    """The mean of log10 of the gradient's norm over the last epoch that was run."""
    return [result.history[-1].get("batch_log_gradient_norm", np.nan) for result in results]


def _show(
    run: Run, ax: Any, sweep: Sweep, across: str, what: str, measure: Callable[[Any], list[float]]
) -> None:
    """Adds a table of one sweep, and draws it."""
    cells = {name: {x: spread(measure(r)) for x, r in row.items()} for name, row in sweep.items()}
    rows = [{"method": name} | {str(x): c for x, c in row.items()} for name, row in cells.items()]
    run.report.table(f"{what}, by {across}", rows)
    for name, row in cells.items():
        means, deviations, *_ = np.array(list(row.values()), float).reshape(-1, 4).T
        ax.errorbar(list(row), means, np.nan_to_num(deviations), marker="o", capsize=3, label=name)
        ax.set_xscale("log")
        ax.set_xticks(list(row), map(str, row))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set(xlabel=across, ylabel=what)


def main(run: Run, settings: Settings) -> None:
    by_width, by_depth = _sweep_images(run, settings)
    by_length = _sweep_text(run, settings)
    caption = "Means over seeds with one standard deviation. Runs that diverged are left out."
    with run.report.figure("robustness", caption, 2, 2, size=(4.4, 3.2)) as (top, bottom):
        _show(run, top[0], by_width, "width", "test error, %", _common.test_errors)
        _show(run, top[1], by_depth, "depth", "test error, %", _common.test_errors)
        _show(run, bottom[0], by_length, "time steps", "test cross-entropy", _common.test_losses)
        _show(run, bottom[1], by_length, "time steps", "log10 of gradient norm", _gradient_norms)
        top[0].legend()
