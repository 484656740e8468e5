"""How much do rate and damping matter? A map of the MNIST autoencoder's final training loss."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal

import matplotlib.colors
import numpy as np

import kbfgs_jax

from ...harness.run import Run
from ._shared.optimizers import DEFAULTS, TunedOptimizer
from ._shared.sweep import sweep
from .autoencoder import build

Method = Literal["K-BFGS 2020", "K-BFGS 2021", "K-BFGS"]

# Each method, and the rate and damping in the middle of its map.
METHODS: dict[str, tuple[Callable[..., Any], float, float]] = {
    "K-BFGS 2020": (kbfgs_jax.kbfgs_2020, 0.3, 0.3),
    "K-BFGS 2021": (kbfgs_jax.kbfgs_2021, 0.1, 1.0),
    "K-BFGS": (
        lambda rate, damping: kbfgs_jax.kbfgs(rate, damping=damping),
        DEFAULTS["learning_rate"],
        DEFAULTS["damping"],
    ),
}
_NEAR = 1.1  # A run counts as good if it ends within this factor of its method's best.


@dataclasses.dataclass(frozen=True)
class Settings:
    size: Literal["tiny", "narrow", "paper"] = "paper"
    methods: tuple[Method, ...] = ("K-BFGS 2020", "K-BFGS 2021", "K-BFGS")
    factors: tuple[float, ...] = (0.03, 0.1, 0.3, 1, 3, 10, 30)  # Times the middle of the map.
    batch_size: int = 1000
    steps: int = 3000
    seeds: int = 1


SCALES = {
    "smoke": Settings("tiny", ("K-BFGS 2021",), (1, 1000), batch_size=50, steps=2),
    "small": Settings("narrow", factors=(0.1, 0.3, 1, 3, 10), batch_size=250, steps=240),
    "paper": Settings(),
}


def _sweeps(run: Run, settings: Settings) -> dict[Method, Any]:
    task, sweeps = build(run, "mnist", settings.size), {}
    for name in settings.methods:
        method, rate, damping = METHODS[name]
        cells = itertools.product(settings.factors, settings.factors, run.seeds(settings.seeds))
        trials = [
            {
                "damping": damping * d,
                "learning_rate": rate * r,
                "seed": seed,
                "steps": settings.steps,
            }
            for d, r, seed in cells
        ]
        sweeps[name] = functools.partial(
            sweep, task, TunedOptimizer(method, ()), trials, settings.batch_size
        )
    return sweeps


def trace(run: Run, settings: Settings) -> None:
    for compute in _sweeps(run, settings).values():
        compute(trace=True)


def _draw(ax: Any, name: str, losses: np.ndarray, factors: tuple[float, ...], best: float) -> None:
    _, rate, damping = METHODS[name]
    colours = matplotlib.colors.LogNorm(best, 3 * best, clip=True)
    ax.imshow(losses, norm=colours, cmap="YlOrBr", origin="lower", alpha=0.7, aspect="auto")
    for (row, column), loss in np.ndenumerate(losses):
        ax.text(column, row, "×" if np.isnan(loss) else f"{loss:.3g}", ha="center", va="center")
    ax.set_xticks(range(len(factors)), [f"{rate * factor:.2g}" for factor in factors])
    ax.set_yticks(range(len(factors)), [f"{damping * factor:.2g}" for factor in factors])
    ax.set(title=name, xlabel="learning rate", ylabel="damping")


def main(run: Run, settings: Settings) -> None:
    side, maps, rows = len(settings.factors), {}, []
    for name, compute in _sweeps(run, settings).items():
        found = run.arm(name, lambda _, compute=compute: compute())  # type: ignore[misc]
        # A run that ends above its start has diverged, even if it is still finite.
        losses = np.where(found["train"] < found["start"], found["train"], np.nan)
        maps[name] = losses.reshape(side, side, -1).mean(axis=2)
        best = float(np.fmin.reduce(maps[name], axis=None))
        rows.append(
            {
                "method": name,
                "lowest loss": best,
                "runs": losses.size,
                "within 10% of it": int(np.sum(losses < _NEAR * best)),
                "diverged": int(np.isnan(losses).sum()),
            }
        )
    run.report.table("Over the whole map", rows)
    best = float(np.nan_to_num(np.fmin.reduce(np.stack([*maps.values()]), axis=None), nan=1))
    caption = "Final training loss, the mean over seeds. A cross marks divergence on any seed."
    with run.report.figure("sensitivity", caption, 1, len(maps), squeeze=False) as axes:
        for ax, (name, losses) in zip(axes[0], maps.items(), strict=True):
            _draw(ax, name, losses, settings.factors, best)
