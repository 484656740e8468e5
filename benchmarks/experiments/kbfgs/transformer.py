"""K-BFGS on a character transformer: does attention gain from factors, and does it generalize?"""

import dataclasses

import kbfgs_jax

from ...harness.run import Run
from ...models import networks, tasks
from ._shared.compare import SMOKE, Contest, compare, damped, draw, tabulate, untuned
from ._shared.optimizers import TunedOptimizer

OPTIMIZERS = (
    "SGD with momentum",
    "Adam",
    "Muon",
    "K-BFGS 2021",
    "K-BFGS without attention",
    "K-BFGS",
)
MORE = {
    "K-BFGS 2021": TunedOptimizer(
        kbfgs_jax.kbfgs_2021, damped((0.003, 0.03, 0.3), (0.03, 0.1, 0.3))
    ),
    "K-BFGS without attention": untuned(lambda name: "Attention" in name),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Contest):
    dataset: str = "war_and_peace"
    width: int = 384
    layers: int = 6
    length: int = 256
    batch_size: int = 64


SCALES = {
    "smoke": Settings(
        optimizers=("K-BFGS",),
        **SMOKE,
        measured=50,
        dataset="python_docs",
        width=8,
        layers=1,
        length=8,
        batch_size=4,
    ),
    "small": Settings(
        optimizers=OPTIMIZERS,
        rounds=6,
        steps_per_round=60,
        measured=500,
        width=64,
        layers=2,
        length=32,
        batch_size=16,
    ),
    "paper": Settings(optimizers=OPTIMIZERS, rounds=20, steps_per_round=100),
}


def main(run: Run, settings: Settings) -> None:
    text = run.text(settings.dataset)
    model = networks.Transformer(len(text.vocabulary), settings.width, settings.layers)
    task = tasks.language_modelling(model, text, settings.length)
    outcomes = compare(
        run, "transformer", task, settings, settings.batch_size, by="valid_loss", more=MORE
    )
    tabulate(run, "Nats a character", outcomes)
    caption = "Each optimizer at the setting with its lowest validation loss."
    draw(run, "transformer", caption, {"transformer": outcomes})
