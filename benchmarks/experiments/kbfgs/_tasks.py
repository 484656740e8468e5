"""The problems on which K-BFGS is compared with other optimizers."""

import dataclasses
from collections.abc import Callable

from ...data import synthetic
from ...errors import UsageError
from ...harness.run import Run
from ...models import networks, tasks
from ...models.tasks import Task


@dataclasses.dataclass(frozen=True)
class Problem:
    """A task with its usual batch size, and the number of steps that a race on it takes.

    Attributes:
        build: Maps ``(run, tiny)`` to the task. A tiny one has embedded data and a narrow model.
        measured: The examples of each split on which a final loss is taken.
    """

    build: Callable[[Run, bool], Task]
    batch_size: int
    steps: int
    measured: int = 10_000

    def scaled(self, length: float) -> int:
        """The number of steps of a race that is ``length`` times as long."""
        return max(4, round(self.steps * length))


def _mnist(encoder: tuple[int, ...]) -> Callable[[Run, bool], Task]:
    def build(run: Run, tiny: bool) -> Task:
        images = run.images("digits" if tiny else "mnist")
        model = networks.Autoencoder((8,) if tiny else encoder)
        return tasks.autoencoding(model, images.train_images, images.test_images)

    return build


def _curves(run: Run, tiny: bool) -> Task:
    train, test = (200, 50) if tiny else (20_000, 10_000)
    model = networks.Autoencoder((6,) if tiny else (400, 200, 100, 50, 25, 6))
    return tasks.autoencoding(model, synthetic.curves(train), synthetic.curves(test, seed=1))


def _faces(run: Run, tiny: bool) -> Task:
    images = run.images("digits" if tiny else "olivetti")
    train, test = (200, 50) if tiny else (103_500, 41_400)
    return tasks.autoencoding(
        networks.Autoencoder((8,) if tiny else (2000, 1000, 500, 30)),
        synthetic.faces(images.train_images, train),
        synthetic.faces(images.test_images, test, seed=1),
        squared_error=True,
    )


def _cnn(run: Run, tiny: bool) -> Task:
    images = run.images("digits" if tiny else "cifar10")
    model = networks.CNN((4,) if tiny else (32, 64, 128), images.classes)
    return tasks.classification(model, images, augment=not tiny)


def _transformer(run: Run, tiny: bool) -> Task:
    text = run.text("python_docs" if tiny else "war_and_peace")
    model = networks.Transformer(len(text.vocabulary), *((8, 1) if tiny else (128, 2)))
    return tasks.language_modelling(model, text, 8 if tiny else 64)


def _lstm(run: Run, tiny: bool) -> Task:
    text = run.text("python_docs" if tiny else "war_and_peace")
    model = networks.LSTM(len(text.vocabulary), *((8, 4) if tiny else (256, 64)))
    return tasks.language_modelling(model, text, 8 if tiny else 32)


MNIST_ENCODERS = {"mnist-small": (256, 128, 64, 30), "mnist-paper": (1000, 500, 250, 30)}
PROBLEMS = {
    **{name: Problem(_mnist(encoder), 1000, 300) for name, encoder in MNIST_ENCODERS.items()},
    "curves": Problem(_curves, 1000, 300),
    "faces": Problem(_faces, 1000, 300),
    "cnn": Problem(_cnn, 256, 400),
    "transformer": Problem(_transformer, 32, 400, measured=1000),
    "lstm": Problem(_lstm, 64, 400, measured=2000),
}

# The defaults of K-BFGS were chosen on the first three. The others are only reported on.
RACED = ("mnist-small", "cnn", "transformer", "mnist-paper", "curves", "lstm")


def problem(name: str) -> Problem:
    """Looks up a problem that a setting names."""
    if name not in PROBLEMS:
        raise UsageError(f"Unknown task {name!r}: choose from {', '.join(PROBLEMS)}.")
    return PROBLEMS[name]
