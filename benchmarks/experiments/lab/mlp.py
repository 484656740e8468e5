"""Binary, ternary and 3-bit dense networks on MNIST, beside the paper's table."""

import dataclasses

from ...harness.run import Run
from . import _common

PUBLISHED = {"mnist": (1.19, 1.28, 1.20, 1.17, 1.47, 1.45, 1.38)}


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "mnist"
    methods: tuple[str, ...] = (*_common.PAPER_METHODS, "LAT", "LAQ3")
    hidden: tuple[int, ...] = (2048, 2048, 2048)
    epochs: int = 50
    batch_size: int = 100
    learning_rate: float = 0.01  # Halved with binary activations.
    decay: _common.Decay = "tenths"
    valid: int = 10_000
    seeds: int = 3


SCALES = {
    "smoke": Settings("digits", ("LAB2",), (32,), epochs=2, valid=200, seeds=1),
    "small": Settings(hidden=(128, 128, 128), epochs=10),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    images, runs = run.images(settings.dataset), {}
    for name, method in _common.methods(settings.methods).items():
        task = _common.mlp_task(method, images, settings.hidden, settings.valid)
        rate = settings.learning_rate / (2 if method.binary_activations else 1)
        plan = _common.plan(
            method, task, settings.epochs, settings.batch_size, rate, settings.decay
        )
        runs[name] = run.repeat(name, task, plan, settings.seeds)
    _common.report_images(run, settings.dataset, runs, PUBLISHED.get(settings.dataset, ()))
