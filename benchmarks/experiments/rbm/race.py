"""How soon `fit` reaches the best likelihood of scikit-learn's BernoulliRBM. Run it when idle."""

import contextlib
import dataclasses
import functools
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from sklearn.neural_network import BernoulliRBM

import rbm_jax

from ...harness.run import Run
from . import _common

Score = Callable[[rbm_jax.RBM], float]


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "mnist"
    hidden: int = 500
    rates: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3)  # scikit-learn gets the best of these.
    epochs: int = 100  # Its budget at each rate.
    measurements: int = 10
    temperatures: int = 10_000


SCALES = {
    "smoke": Settings("digits", 24, (0.1,), 1, 1, 10),
    "small": Settings(rates=(0.03, 0.1), epochs=20, measurements=4, temperatures=5000),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    images = run.images(settings.dataset).train_images
    binary = (images > 127).reshape(len(images), -1).astype(np.float32)
    train, valid = np.split(binary, [len(binary) * 5 // 6])

    def score(rbm: rbm_jax.RBM) -> float:
        key = jax.random.key(run.seed)
        estimate = rbm_jax.ais(rbm, key, temperatures=settings.temperatures, data=train)
        return float(rbm_jax.log_likelihood(rbm, valid, estimate.log_z).mean())

    arguments = settings, train, score, run.seed
    curves = {}
    for rate in settings.rates:
        name = f"scikit-learn, rate {rate:g}"
        curves[name] = run.arm(name, functools.partial(_theirs, *arguments, rate))
    rows = [{"trainer": name} | row for name, curve in curves.items() for row in curve]
    best = max(rows, key=lambda row: row["log-likelihood"])
    curves["fit"] = run.arm("fit", functools.partial(_ours, *arguments, best["log-likelihood"]))
    ours = {"trainer": "fit"} | curves["fit"][-1]
    if ours["log-likelihood"] >= best["log-likelihood"]:
        ours["times sooner"] = best["seconds"] / ours["seconds"]
    run.report.table(
        "Held-out log-likelihood by AIS: their best, and our first past it", [best, ours]
    )
    with run.report.figure("race", "Each point of `fit` is a whole run, compiled before.") as ax:
        for name, curve in curves.items():
            ax.plot(
                *([row[k] for row in curve] for k in ("seconds", "log-likelihood")),
                "o-",
                label=name,
            )
        ax.set(xscale="log", xlabel="seconds of training", ylabel="log-likelihood, nats")
        ax.legend()


def trace(run: Run, settings: Settings) -> None:
    size = run.images(settings.dataset).train_images[0].size
    _common.trace_loss(lambda: rbm_jax.RBM(size, settings.hidden, rngs=nnx.Rngs(0)), (size,))


def _theirs(
    settings: Settings, train: np.ndarray, score: Score, seed: int, rate: float, _: Path
) -> list[dict[str, Any]]:
    moments = []

    class Watched(BernoulliRBM):
        def score_samples(self, X: np.ndarray) -> np.ndarray:
            """A verbose `fit` calls this after each epoch; it has no other hook."""
            arrays = self.components_.T, self.intercept_visible_, self.intercept_hidden_
            moments.append((time.perf_counter() - started, [array.copy() for array in arrays]))
            return np.zeros(1)

    options = {"batch_size": 100, "n_iter": settings.epochs, "random_state": seed, "verbose": 1}
    with contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        Watched(settings.hidden, learning_rate=rate, **options).fit(train)
    rbm, rows = rbm_jax.RBM(train.shape[1], settings.hidden, rngs=nnx.Rngs(0)), []
    for epoch in sorted(
        range(settings.epochs, 0, -max(1, settings.epochs // settings.measurements))
    ):
        seconds, arrays = moments[epoch - 1]
        rbm.kernel[...], rbm.visible_bias[...], rbm.hidden_bias[...] = jax.device_put(arrays)
        rows.append({"epochs": epoch, "seconds": seconds, "log-likelihood": score(rbm)})
    return rows


def _ours(
    settings: Settings, train: np.ndarray, score: Score, seed: int, target: float, _: Path
) -> list[dict[str, Any]]:
    """Runs the defaults for 1, 2, 4, ... epochs, until they pass the target."""

    def timed(epochs: int) -> tuple[rbm_jax.RBM, float]:
        rbm = rbm_jax.RBM(train.shape[1], settings.hidden, rngs=nnx.Rngs(seed))
        started = time.perf_counter()
        rbm_jax.fit(rbm, train, key=jax.random.key(seed), epochs=epochs, progress=False)
        return rbm, time.perf_counter() - started

    first, rows = timed(1)[1], list[dict[str, Any]]()
    for epochs in (2**power for power in range(settings.epochs.bit_length())):
        rbm, seconds = timed(epochs)
        rows.append({"epochs": epochs, "seconds": seconds, "log-likelihood": score(rbm)})
        rows[-1]["compiling, s"] = first - rows[0]["seconds"]
        if rows[-1]["log-likelihood"] >= target:
            break
    return rows
