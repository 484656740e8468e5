"""The networks, optimizers and measurements that the landscape experiments share."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
import optax

import landscape_jax

from ...harness.run import Run
from ...harness.training import Plan, Result, State
from ...models import tasks
from ...models.networks import LSTM, MLP, NIN, VGG
from ...models.tasks import Batch, PyTree

Model: TypeAlias = Literal["vgg", "nin", "mlp", "lstm"]
Optimizer: TypeAlias = Literal["SGD", "momentum", "RMSprop", "Adadelta", "Adam"]

# Each optimizer, and the learning rate at the middle of its search.
_OPTIMIZERS: dict[Optimizer, tuple[Callable[..., optax.GradientTransformation], float]] = {
    "SGD": (optax.sgd, 0.1),
    "momentum": (lambda rate: optax.sgd(rate, momentum=0.9), 0.03),
    "RMSprop": (optax.rmsprop, 0.001),
    "Adadelta": (optax.adadelta, 1.0),
    "Adam": (optax.adam, 0.003),
}
_WINDOW = 35  # Words that the LSTM reads at a time.
_DIRECTIONS = 3  # Random directions over which a basin's width is averaged.


@dataclasses.dataclass(frozen=True)
class Setup:
    """The settings that every landscape experiment has."""

    dataset: str = "cifar10"
    text: str = "ptb"
    optimizers: tuple[Optimizer, ...] = tuple(_OPTIMIZERS)
    train: int | None = None  # Images to use, a tenth of them for validation; None means all.
    words: int | None = None  # Likewise for the training text.
    vocabulary: int = 10_000  # Rarer words than these count as one.
    shrink: int = 1  # Images are made smaller by this factor.
    width: int = 64  # Of VGG's first block. The other networks scale with it.
    epochs: int = 100
    batch_size: int = 128
    rates: int = 5  # Learning rates to try first, a factor of √10 apart.
    seeds: int = 5
    examples: int = 10_000  # The training examples on which surfaces are measured.
    num: int = 25  # Points along an axis.


SMOKE: dict[str, Any] = {
    "dataset": "digits", "text": "python_docs", "optimizers": ("SGD", "Adam"), "train": 200,
    "width": 1, "epochs": 2, "batch_size": 60, "rates": 1, "seeds": 1, "examples": 50, "num": 3,
}  # fmt: skip
SMALL: dict[str, Any] = {
    "train": 4000, "words": 20_000, "vocabulary": 1000, "shrink": 2, "width": 8, "epochs": 10,
    "batch_size": 100, "rates": 3, "seeds": 2, "examples": 500, "num": 11,
}  # fmt: skip

# Experiments with hundreds of arms use a small dense network.
SMALL_MLP: dict[str, Any] = SMALL | {
    "dataset": "fashion_mnist", "model": "mlp", "train": 5000, "width": 16, "epochs": 20,
    "seeds": 5, "examples": 1000,
}  # fmt: skip


def optimizer(
    learning_rate: Any, kind: Any, weight_decay: Any = 0.0
) -> optax.GradientTransformation:
    """The optimizer with the number `kind`, which is traced so that all five compile as one."""
    choices = [build(learning_rate) for build, _ in _OPTIMIZERS.values()]

    def update(updates: PyTree, states: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        # A select, because a GPU must ask the host which branch of a switch to take.
        results = [tx.update(updates, old, params) for tx, old in zip(choices, states, strict=True)]
        steps, states = zip(*results, strict=True)
        return jax.tree.map(lambda *xs: jax.lax.select_n(kind.astype(int), *xs), *steps), states

    init = lambda params: tuple(choice.init(params) for choice in choices)
    decay = optax.add_decayed_weights(weight_decay)
    return optax.chain(decay, optax.GradientTransformation(init, update))


def kind_of(name: Optimizer) -> int:
    """The number by which `optimizer` knows a name."""
    return list(_OPTIMIZERS).index(name)


def recomputing(network: PyTree) -> dict[str, Any]:
    """Options that measure statistics at the ends too, since short runs leave stale averages."""
    return {"batch_norm": "recompute"} if jax.tree.leaves(network["batch_stats"]) else {}


class Problem:
    """A task, seen through whole networks: trees of parameters and running statistics."""

    def __init__(self, run: Run, setup: Setup, model: Model, **options: Any) -> None:
        self.run, self.setup, self.model = run, setup, model
        if model == "lstm":
            self.task, self.score = _language_task(run, setup), "test_loss"
            # As many words in a step, and in a sample, as four times the images.
            self.batch_size, count = (
                max(4 * n // _WINDOW, 1) for n in (setup.batch_size, setup.examples)
            )
        else:
            self.task, self.score = _image_task(run, setup, model, options), "test_error"
            self.batch_size, count = setup.batch_size, setup.examples
        self.sample = tuple(np.asarray(array[:count]) for array in self.task.splits["train"])

    def loss(self, network: PyTree, batch: Batch) -> jax.Array:
        """The loss in inference mode."""
        return self.task.loss(network["params"], network["batch_stats"], batch, None)[0]["loss"]

    def predict(self, network: PyTree, batch: Batch) -> jax.Array:
        """The logits in inference mode."""
        assert self.task.predict is not None
        return self.task.predict(network["params"], network["batch_stats"], batch[0])

    def initial(self, seed: int) -> PyTree:
        """The network from which training with this seed starts."""
        params, stats = jax.jit(self.task.init)(jax.random.key(seed))
        return {"params": params, "batch_stats": stats}

    def plan(self, hyper: dict[str, float], epochs: int | None = None) -> Plan:
        """A plan in few stages, since only its end is compared."""
        steps = (epochs or self.setup.epochs) * self.task.steps_per_epoch(self.batch_size)
        # Ten stages at the paper's scale, so that a long run has checkpoints.
        stages = math.ceil(self.setup.epochs / 10)
        return Plan(
            optimizer,
            stages,
            self.batch_size,
            {"weight_decay": 0.0} | hyper,
            steps_per_epoch=math.ceil(steps / stages),
            measure=("train", "valid", "test"),
            measure_limit=max(len(self.sample[0]), len(self.task.splits["test"][0])),
        )

    def tune(self, label: str, name: Optimizer, plan: Plan, by: str) -> Plan:
        """Tries learning rates, and goes on outward while the best is at an end of their range."""
        count = self.setup.rates
        trials: dict[int, tuple[Plan, Result]] = {}
        middle = 2 if self.model == "lstm" else 0  # It needs rates about ten times higher.
        pending = [middle + i - (count - 1) // 2 for i in range(count)]
        while pending and len(trials) < 2 * count:
            grid = [{"learning_rate": _OPTIMIZERS[name][1] * 10 ** (pending[0] / 2)}]
            trials[pending.pop(0)] = self.run.tune(label, self.task, plan, grid, by)
            best = min(trials, key=lambda i: np.nan_to_num(trials[i][1].final(by), nan=math.inf))
            if count > 1 and not pending:
                pending = [i for i in (best - 1, best + 1) if i not in trials]
        return trials[best][0]

    def tuned(self, label: str, name: Optimizer) -> dict[str, float]:
        """The hyper-parameters with the best score on the validation split."""
        by = self.score.replace("test", "valid")
        return dict(self.tune(label, name, self.plan({"kind": kind_of(name)}), by).hyper)

    def train(self, label: str, plan: Plan, seed: int, start: PyTree = None) -> Result:
        """Trains, keeping the network. With `start`, the seed sets only the data order."""
        start = start and (start["params"], start["batch_stats"])
        plan = dataclasses.replace(plan, seed=seed, start=start)
        return self.run.train(label, self.task, plan, keep=network_of)

    def measure(self, label: str, compute: Callable[..., Any], *networks: PyTree) -> Any:
        """Returns `compute(*networks)` as an arm, or `None` if one of them diverged."""
        if any(network is None for network in networks):
            return None
        return self.run.arm(label, lambda _: compute(*networks))

    def surface(
        self, label: str, projection: Callable[..., Any], *networks: PyTree, **grid: Any
    ) -> landscape_jax.Surface | None:
        """The training loss over a projection of the networks, as an arm."""

        def compute(*anchors: PyTree) -> dict[str, Any]:
            policy = recomputing(anchors[0])
            points = projection(*anchors, **{"num": self.setup.num} | grid)
            return vars(landscape_jax.evaluate(self.loss, points, self.sample, **policy))

        stored = self.measure(label, compute, *networks)
        return stored and landscape_jax.Surface(**stored)

    def barrier(self, a: PyTree, b: PyTree) -> float:
        """The barrier in training loss."""
        num = self.setup.num | 1
        return landscape_jax.barrier(self.loss, a, b, self.sample, num=num, **recomputing(a)).height

    def basin_width(self, network: PyTree) -> float:
        """The mean width along filter-normalized directions at which the loss is 0.1 higher."""
        keys = jax.random.split(jax.random.key(0), _DIRECTIONS)
        directions = (landscape_jax.random_direction(key, network) for key in keys)
        basins = [
            landscape_jax.basin_width(self.loss, network, d, self.sample, max_distance=8)
            for d in directions
        ]
        return float(np.mean([basin.width for basin in basins]))


def network_of(state: State) -> PyTree:
    """The parameters and running statistics of a training state."""
    return {"params": state.params, "batch_stats": state.stats}


def column(rows: Sequence[dict[str, float] | None], name: str) -> list[float]:
    """One figure of each measurement; NaN for a run that diverged."""
    return [math.nan if row is None else row[name] for row in rows]


def draw_lines(ax: Any, lines: dict[str, Any], title: str) -> None:
    """Draws labelled curves, leaving out those of runs that diverged."""
    for i, (name, line) in enumerate(lines.items()):
        if line is not None and np.isfinite(line["loss"]).any():
            line.plot(ax=ax, log=False, label=name, color=f"C{i}")
    ax.set_title(title)
    if ax.get_ylim()[1] > 50:
        ax.set_yscale("log")
    if ax.lines:
        ax.legend()


def _image_task(run: Run, setup: Setup, model: Model, options: dict[str, Any]) -> tasks.Task:
    images = run.images(setup.dataset).head(setup.train, setup.train)
    if setup.shrink > 1:
        train, test = (_shrunk(x, setup.shrink) for x in (images.train_images, images.test_images))
        images = dataclasses.replace(images, train_images=train, test_images=test)
    networks = {
        "vgg": VGG(setup.width, images.classes, hidden=(8 * setup.width,), **options),
        "nin": NIN(2 * setup.width, images.classes, **options),
        "mlp": MLP((8 * setup.width,) * 2, images.classes, **options),
    }
    return tasks.classification(networks[model], images, valid=len(images.train_images) // 10)


def _shrunk(images: np.ndarray, factor: int) -> np.ndarray:
    count, height, width, channels = images.shape
    rows, columns = height // factor, width // factor
    blocks = images[:, : rows * factor, : columns * factor]
    blocks = blocks.reshape(count, rows, factor, columns, factor, channels)
    return blocks.mean((2, 4)).round().astype(np.uint8)


def _language_task(run: Run, setup: Setup) -> tasks.Task:
    text = run.text(setup.text, words=True)
    held_out = setup.words and max(setup.words // 10, 2 * _WINDOW)
    counts = np.bincount(text.train, minlength=len(text.vocabulary))
    size = min(setup.vocabulary, len(counts))
    rank = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), size - 1).astype(np.int32)
    parts = text.train[: setup.words], text.valid[:held_out], text.test[:held_out]
    train, valid, test = (rank[part] for part in parts)
    text = text._replace(train=train, valid=valid, test=test)
    model = LSTM(size, 4 * setup.width, 4 * setup.width)
    return tasks.language_modelling(model, text, _WINDOW)
