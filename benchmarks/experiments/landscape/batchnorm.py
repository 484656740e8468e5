"""Whether batch normalization makes each optimizer less sensitive to the initial weights."""

import dataclasses
from typing import Any

import jax

import landscape_jax

from ...harness.report import spread
from ...harness.run import Run
from ...models.tasks import PyTree
from ._common import SMALL_MLP, SMOKE, Model, Problem, Setup, draw_lines


@dataclasses.dataclass(frozen=True)
class Settings(Setup):
    model: Model = "vgg"
    gains: tuple[float, ...] = (0.1, 1.0, 10.0)  # Multiples of He's initial weights.


SCALES = {
    "smoke": Settings(**SMOKE, model="mlp", gains=(1.0, 10.0)),
    "small": Settings(**SMALL_MLP),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    run.report.text(
        "Each learning rate is tuned at gain 1, by validation error, and kept for the other gains."
    )
    rows = []
    pictures: dict[str, dict[str, Any]] = {}
    for title, batch_norm in {"with batch norm": True, "without batch norm": False}.items():
        problem = Problem(run, settings, settings.model, batch_norm=batch_norm)
        lines: dict[float, dict[str, Any]] = {gain: {} for gain in settings.gains}
        for name in settings.optimizers:
            hyper = problem.tuned(f"{name} {title}", name)
            row: dict[str, Any] = {
                "network": title,
                "optimizer": name,
                "rate": hyper["learning_rate"],
            }
            for gain in settings.gains:
                label = f"{name} {title}, gain {gain:g}"
                starts = {s: _scaled(problem.initial(s), gain) for s in run.seeds(settings.seeds)}
                results = [
                    problem.train(f"{label}, seed {seed}", problem.plan(hyper), seed, start)
                    for seed, start in starts.items()
                ]
                row[f"gain {gain:g}"] = spread(result.final(problem.score) for result in results)
                ends = starts[run.seed], results[0].kept
                lines[gain][name] = problem.surface(f"{label}, line", landscape_jax.line, *ends)
            rows.append(row)
        pictures |= {f"{title}, gain {gain:g}": curves for gain, curves in lines.items()}
    run.report.table("Test error", rows)
    caption = "The training loss from the initial (0) to the final weights (1), first seed."
    with run.report.figure("lines", caption, 2, len(settings.gains), squeeze=False) as axes:
        for ax, (title, curves) in zip(axes.flat, pictures.items(), strict=False):
            draw_lines(ax, curves, title)


def _scaled(network: PyTree, gain: float) -> PyTree:
    return jax.tree.map(lambda x: gain * x if x.ndim > 1 else x, jax.device_get(network))
