"""Quantized character LSTMs on War and Peace or any text, where BinaryConnect fails."""

import dataclasses

from ...harness.run import Run
from ...models import tasks
from . import _common

PUBLISHED = {"war_and_peace": (1.268, 2.942, 1.312, 1.291, 3.050, 1.425, 1.376)}


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "war_and_peace"
    methods: tuple[str, ...] = (*_common.PAPER_METHODS, "LAT", "LAQ3")
    cells: int = 512
    length: int = 100
    epochs: int = 200
    steps_per_epoch: int | None = None
    batch_size: int = 100
    learning_rates: tuple[float, ...] = (0.002,)  # Each method takes its best on validation.
    decay: _common.Decay = "slow"
    embedding: int = 0  # The width of a float embedding; 0 gives the paper's one-hot inputs.
    measure_limit: int | None = None  # Windows of the validation and the test split.
    seeds: int = 1


SCALES = {
    "smoke": Settings("python_docs", ("LAB",), 8, 10, epochs=1, steps_per_epoch=5, batch_size=8),
    "small": Settings(
        methods=_common.WEIGHT_METHODS,
        epochs=4,
        steps_per_epoch=100,
        batch_size=32,
        learning_rates=(0.005, 0.01),
        decay="cosine",
        embedding=64,  # One-hot inputs need several times as many steps.
        measure_limit=600,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    text, runs, rates = run.text(settings.dataset), {}, {}
    for name, method in _common.methods(settings.methods).items():
        model = _common.LSTM(
            len(text.vocabulary), settings.cells, method.binary_activations, settings.embedding
        )
        task = tasks.language_modelling(model, text, settings.length)
        recipe = (settings.epochs, settings.batch_size, 0.0, settings.decay)
        sizes = {key: getattr(settings, key) for key in ("steps_per_epoch", "measure_limit")}
        plan = _common.lstm_plan(method, task, *recipe, **sizes)
        rates[name], runs[name] = _common.tuned_repeats(
            run, name, task, plan, settings.learning_rates, settings.seeds
        )
    _common.report_text(run, runs, rates, PUBLISHED.get(settings.dataset, ()))
