"""Binary RBMs' test log-likelihood on thresholded images, exactly or by annealing both ways."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import rbm_jax

from ...errors import UsageError
from ...harness.report import spread
from ...harness.run import Run
from . import _common

# Each variant's arguments for `fit`. Those named "inverted" also swap black and white.
_PCD_1 = {"sampler": rbm_jax.PersistentChains()}  # As in PyDeep.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "pcd-1": _PCD_1,
    "uncentered": _PCD_1 | {"centering": False},
    "inverted": _PCD_1,
    "inverted-uncentered": _PCD_1 | {"centering": False},
    "cd-1": {"sampler": rbm_jax.ContrastiveDivergence()},
    "pcd-10": {"sampler": rbm_jax.PersistentChains(sweeps=10)},
    "tempering": {"sampler": rbm_jax.ParallelTempering()},
}
# From PyDeep's MNIST tutorials, by hidden units and variant.
PYDEEP = {
    (16, "default"): -142.56,
    (16, "pcd-1"): -142.56,
    (16, "uncentered"): -149.05,
    (16, "inverted"): -142.09,
    (16, "inverted-uncentered"): -183.36,
    (500, "default"): -84.86,
    (500, "uncentered"): -130.81,
}
_MAX_EXACT_UNITS = 20


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "mnist"
    models: tuple[tuple[int, int], ...] = ((16, 50), (500, 200))  # Hidden units and epochs.
    variants: tuple[str, ...] = tuple(VARIANTS)
    seeds: int = 3
    chains: int = 1000  # In reverse, ten for each of a tenth as many test images.
    temperatures: int = 20_000


SCALES = {
    "smoke": Settings("digits", ((24, 1),), ("default",), 1, 20, 10),
    "small": Settings("mnist", ((16, 50), (500, 50)), ("default",), 1, 200, 10_000),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    if unknown := set(settings.variants) - set(VARIANTS):
        raise UsageError(f"Unknown variant {min(unknown)!r}: choose from {', '.join(VARIANTS)}.")
    images = run.images(settings.dataset)
    binary = images.train_images > 127, images.test_images > 127
    rows, pictures = [], dict[int, Any]()
    for hidden, epochs in settings.models:
        for variant in settings.variants:
            arm = functools.partial(_arm, run, settings, binary, hidden, epochs, variant)
            results = [
                run.arm(
                    f"{hidden} hidden, {epochs} epochs, {variant}, seed {s}",
                    functools.partial(arm, s),
                )
                for s in run.seeds(settings.seeds)
            ]
            row = {"hidden units": hidden, "epochs": epochs, "training": variant}
            names = results[0]["figures"]
            row |= {
                name: spread(r["figures"].get(name, math.nan) for r in results) for name in names
            }
            published = PYDEEP.get((hidden, variant)) if settings.dataset == "mnist" else None
            rows.append(row | {"PyDeep": published})
            if "samples" in results[0]:
                pictures.setdefault(hidden, results[0])
    run.report.table("Test log-likelihood, nats", rows)
    for hidden, result in pictures.items():
        caption = f"{hidden} hidden units: means after 1,000 sweeps from no data, and filters."
        with run.report.figure(f"sheets-{hidden}", caption, 1, 2, size=(4.4, 5.0)) as axes:
            for ax, name in zip(axes, ("samples", "filters"), strict=True):
                _common.draw(ax, result[name], math.ceil(len(result[name]) ** 0.5))
                ax.set_title(name)


def trace(run: Run, settings: Settings) -> None:
    shape = run.images(settings.dataset).shape
    for hidden, _ in settings.models:
        _common.trace_loss(functools.partial(_model, shape, hidden, 0), shape)


def _model(shape: tuple[int, ...], hidden: int, seed: int) -> rbm_jax.RBM:
    return rbm_jax.RBM(math.prod(shape), hidden, rngs=nnx.Rngs(seed))


def _arm(
    run: Run,
    settings: Settings,
    binary: tuple[np.ndarray, np.ndarray],
    hidden: int,
    epochs: int,
    variant: str,
    seed: int,
    folder: Path,
) -> dict[str, Any]:
    train, test = (split ^ variant.startswith("inverted") for split in binary)
    rbm, shape = _model(train.shape[1:], hidden, seed), train.shape[1:]
    options = {"epochs": epochs, "batch_size": 100, "checkpoint_dir": folder, "prepare": None}
    if not _common.train(run, rbm, train, seed, **options, **VARIANTS[variant]):
        return {"figures": {"exact" if hidden <= _MAX_EXACT_UNITS else "AIS": math.nan}}

    score = lambda log_z: float(rbm_jax.log_likelihood(rbm, test, log_z).mean())
    forward_key, reverse_key, sample_key = jax.random.split(jax.random.key(seed), 3)
    if hidden <= _MAX_EXACT_UNITS:
        figures = {"exact": score(None)}
    else:
        path = {"temperatures": settings.temperatures, "data": train, "mesh": _common.mesh_of(run)}
        forward = rbm_jax.ais(rbm, forward_key, chains=settings.chains, **path)
        reverse = rbm_jax.reverse_ais(rbm, reverse_key, test[: settings.chains // 10], **path)
        figures = {
            "AIS": score(forward.log_z),
            "AIS error": forward.stderr,
            "reverse AIS": score(reverse.log_z),
            "reverse error": reverse.stderr,
        }
    samples = rbm.sample(sample_key, 64, means=True).reshape(-1, *shape)
    filters = rbm_jax.filters(rbm, shape)[:64]
    return {
        "figures": figures,
        "samples": _common.eight_bit(samples),
        "filters": _common.eight_bit(filters),
    }
