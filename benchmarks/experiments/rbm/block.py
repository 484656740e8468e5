"""An RBM layer inside a classifier and an autoencoder, with and without its contrastive loss."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import rbm_jax

from ...data.datasets import Images
from ...harness import plots
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Plan, Result
from ...models.tasks import Batch, Metrics, Task, cross_entropy, pixels


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "mnist"
    labels: int = 1000  # The classifier sees this many labels, and all the training images.
    valid: int = 5000
    width: int = 500
    code: int = 32
    trials: tuple[int, ...] = (1, 3, 255)  # The n of the autoencoder's bottleneck.
    weights: tuple[float, ...] = (0.001, 0.01, 0.1, 1.0)  # Of the contrastive loss; one is chosen.
    epochs: int = 30
    seeds: int = 3


SCALES = {
    "smoke": Settings("digits", 100, 297, 8, 4, (1,), (0.1,), 1, 1),
    "small": Settings(width=128, trials=(1, 255), weights=(0.001, 0.01, 0.1), epochs=4),
    "paper": Settings(),
}


class Classifier(nnx.Module):
    """An RBM on the pixels, under a linear layer."""

    def __init__(self, inputs: int, width: int, classes: int, rngs: nnx.Rngs):
        self.rbm = rbm_jax.RBM(inputs, width, rngs=rngs)
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, batch: Batch, key: jax.Array) -> tuple[Metrics, jax.Array]:
        labelled, labels, unlabelled = batch
        logits = self.head(self.rbm(pixels(labelled)))
        error = 100 * jnp.mean(logits.argmax(-1) != labels)
        contrast = rbm_jax.contrastive_loss(self.rbm, pixels(unlabelled), key)
        return {"loss": cross_entropy(logits, labels), "error": error}, contrast


class Autoencoder(nnx.Module):
    """A discrete bottleneck: the decoder sees an RBM's draws, in training and in testing."""

    def __init__(self, inputs: int, width: int, code: int, n: int, rngs: nnx.Rngs):
        self.encoder = nnx.Linear(inputs, width, rngs=rngs)
        # With one n on both sides, the means learn equally fast for every n.
        unit = rbm_jax.Multinary(n)
        self.rbm = rbm_jax.RBM(width, code, visible=unit, hidden=unit, rngs=rngs)
        self.decoder = nnx.Sequential(
            nnx.Linear(code, width, rngs=rngs), nnx.relu, nnx.Linear(width, inputs, rngs=rngs)
        )

    def __call__(self, batch: Batch, key: jax.Array) -> tuple[Metrics, jax.Array]:
        x = pixels(batch[0]).reshape(len(batch[0]), -1)
        v, (code_key, chain_key) = jax.nn.sigmoid(self.encoder(x)), jax.random.split(key)
        logits = self.decoder(self.rbm(v, key=code_key))
        error = optax.sigmoid_binary_cross_entropy(logits, x).sum(-1).mean()
        contrast = rbm_jax.contrastive_loss(self.rbm, v, chain_key) / self.rbm.hidden.gain
        return {"loss": error, "error": error}, contrast


def main(run: Run, settings: Settings) -> None:
    images, s = run.images(settings.dataset), settings
    inputs, splits = math.prod(images.shape), _splits(images, s)
    build = lambda rngs: Classifier(inputs, s.width, images.classes, rngs)
    results = {f"classifier, {s.labels} labels": _compare(run, s, "classifier", build, splits)}
    unlabelled = {name: split[2:] for name, split in splits.items()}
    for n in s.trials:
        name = f"autoencoder, n = {n}"
        autoencoder = functools.partial(Autoencoder, inputs, s.width, s.code, n)
        results[name] = _compare(run, s, name, autoencoder, unlabelled)

    run.report.table(
        "Test error: % for the classifier, cross-entropy in nats for the autoencoders",
        (
            {"model": name, "loss": arm, "test error": spread(r.final("test_error") for r in seeds)}
            for name, arms in results.items()
            for arm, seeds in arms.items()
        ),
    )
    caption = "Test error by epoch; the contrastive weight is chosen on held-out training images."
    with run.report.figure("error", caption, 1, len(results), squeeze=False) as axes:
        for index, (ax, (name, arms)) in enumerate(zip(axes[0], results.items(), strict=True)):
            plots.curves(ax, arms, "test_error", ylabel="test nats" if index else "test error, %")
            ax.set_title(name)


def _splits(images: Images, settings: Settings) -> dict[str, Batch]:
    x, y, cut = images.train_images, images.train_labels, len(images.train_labels) - settings.valid
    labelled = np.arange(cut) % settings.labels
    return {
        "train": (x[labelled], y[labelled], x[:cut]),
        "valid": (x[cut:], y[cut:], x[cut:]),
        "test": (images.test_images, images.test_labels, images.test_images),
    }


def _compare(
    run: Run, settings: Settings, name: str, build: Callable[..., Any], splits: dict[str, Batch]
) -> dict[str, list[Result]]:
    """Trains without the contrastive loss, and with the weight that validates best."""
    graph = nnx.graphdef(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    init = lambda key: nnx.to_pure_dict(nnx.state(build(nnx.Rngs(key))))

    def loss(params: Any, weight: Any, batch: Batch, key: jax.Array | None) -> tuple[Metrics, Any]:
        metrics, contrast = nnx.merge(graph, params)(
            batch, jax.random.key(0) if key is None else key
        )
        return metrics | {"loss": metrics["loss"] + weight * contrast}, weight

    def train(weight: float, seed: int) -> Result:
        # The weight travels where running statistics would, so that all arms share one program.
        task = Task(lambda key: (init(key), np.float32(weight)), loss, splits)
        plan = Plan(optax.adam, settings.epochs, 100, {"learning_rate": 0.003}, seed)
        return run.train(f"{name}, weight {weight:g}, seed {seed}", task, plan)

    first, *others = run.seeds(settings.seeds)
    trials = {weight: train(weight, first) for weight in (0.0, *settings.weights)}
    score = lambda weight: np.nan_to_num(trials[weight].final("valid_error"), nan=math.inf)
    best = min(settings.weights, key=score)
    arms = {"task loss alone": 0.0, f"plus {best:g} × contrastive": best}
    return {arm: [trials[w], *(train(w, seed) for seed in others)] for arm, w in arms.items()}
