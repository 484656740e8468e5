"""Quantized character transformers on War and Peace or any text, which the paper predates."""

import dataclasses
from typing import Any

import lab_jax

from ...errors import UsageError
from ...harness.run import Run
from ...models import networks, tasks
from . import _common


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "war_and_peace"
    methods: tuple[str, ...] = (*_common.WEIGHT_METHODS, "LAT", "LAQ3")
    width: int = 384
    layers: int = 6
    dropout: float = 0.1
    length: int = 256
    epochs: int = 50
    steps_per_epoch: int | None = None
    batch_size: int = 64
    learning_rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3)  # Each method takes its best.
    measure_limit: int | None = None  # Windows of the validation and the test split.
    seeds: int = 3


SCALES = {
    "smoke": Settings("python_docs", ("LAT",), 8, 1, 0.0, 8, 1, 5, 8, (1e-3,), seeds=1),
    "small": Settings(
        width=64,
        layers=2,
        dropout=0.0,
        length=32,
        epochs=4,
        steps_per_epoch=200,
        batch_size=32,
        learning_rates=(1e-2,),
        measure_limit=1000,
        seeds=1,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    text, runs, rates = run.text(settings.dataset), {}, {}
    size = (len(text.vocabulary), settings.width, settings.layers)
    model = networks.Transformer(*size, dropout=settings.dropout)
    task = tasks.language_modelling(model, text, settings.length)

    def mask(params: Any) -> Any:
        """The output layer stays float, as in the paper's LSTM, and so do the embeddings."""
        return lab_jax.default_mask(params) | {f"Dense_{2 * settings.layers}": False}

    for name, method in _common.methods(settings.methods).items():
        if method.binary_activations:
            raise UsageError(
                f"{name} has binary activations, which this model lacks: leave it out."
            )
        recipe = (settings.epochs, settings.batch_size, 0.0)
        sizes = {key: getattr(settings, key) for key in ("steps_per_epoch", "measure_limit")}
        plan = _common.plan(method, task, *recipe, "cosine", mask=mask, **sizes)
        rates[name], runs[name] = _common.tuned_repeats(
            run, name, task, plan, settings.learning_rates, settings.seeds
        )
    _common.report_text(run, runs, rates)
