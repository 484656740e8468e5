"""The problems on which K-BFGS is compared with other optimizers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ....data import synthetic
from ....errors import UsageError
from ....harness.run import Run
from ....models import networks, pretrained, tasks
from ....models.tasks import Task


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


def _autoencoder(encoder: tuple[int, ...], data: str = "mnist") -> Callable[[Run, bool], Task]:
    def build(run: Run, tiny: bool) -> Task:
        images = run.images("digits" if tiny else data)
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


class _Llama(nn.Module):
    """`pretrained.llama` with new weights, stacked layers and a tied embedding."""

    vocabulary: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        d, normal, ones = self.width, nn.initializers.normal(0.02), nn.initializers.ones
        layer: dict[str, Any] = {f"self_attn.{name}_proj": (d, d) for name in "qkvo"}
        layer |= {
            "mlp.gate_proj": (3 * d, d),
            "mlp.up_proj": (3 * d, d),
            "mlp.down_proj": (d, 3 * d),
        }
        layer |= {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
        shapes: dict[str, Any] = {
            f"layers.{name}": (self.layers, *shape) for name, shape in layer.items()
        }
        shapes |= {"embed_tokens": (self.vocabulary, d), "norm": (d,)}
        params = {
            (key := f"model.{name}.weight"): self.param(
                key, ones if "norm" in name else normal, shape
            )
            for name, shape in shapes.items()
        }
        return pretrained.llama(params, tokens, {"rms_norm_eps": 1e-5, "num_attention_heads": 4})


def _llama(run: Run, tiny: bool) -> Task:
    text = run.text("python_docs" if tiny else "war_and_peace")
    model = _Llama(len(text.vocabulary), *((8, 1) if tiny else (256, 4)))
    return tasks.language_modelling(model, text, 8 if tiny else 64)


def _poisson(run: Run, tiny: bool) -> Task:
    """Δu = −2π² sin πx sin πy on the unit square, with u = 0 on its edge, by nested `jax.grad`."""
    width, random = 2 if tiny else 20, np.random.default_rng(0)
    model: Any = nn.Sequential([nn.Dense(width), nn.tanh, nn.Dense(width), nn.tanh, nn.Dense(1)])

    def points(count: int) -> tasks.Batch:
        inside, edge = random.uniform(size=(2, count, 2)).astype(np.float32)
        edge[np.arange(count), random.integers(2, size=count)] = random.integers(2, size=count)
        return inside, edge

    def loss(params: Any, stats: Any, batch: tasks.Batch, _: Any) -> tuple[tasks.Metrics, Any]:
        u = lambda x: model.apply(params, x[None])[0, 0]
        second = lambda x, i: jax.grad(lambda x: jax.grad(u)(x)[i])(x)[i]
        residual = lambda x: second(x, 0) + second(x, 1) + 2 * np.pi**2 * jnp.sin(np.pi * x).prod()
        errors = jax.vmap(residual)(batch[0]) ** 2 + 100 * jax.vmap(u)(batch[1]) ** 2
        return {"loss": errors.mean()}, stats

    init: Any = lambda key: (model.init(key, jnp.zeros((1, 2))), {})
    return Task(init, loss, {"train": points(10_000), "test": points(2000)})


MNIST_ENCODERS = {"mnist-small": (256, 128, 64, 30), "mnist-paper": (1000, 500, 250, 30)}
PROBLEMS = {
    **{name: Problem(_autoencoder(encoder), 1000, 300) for name, encoder in MNIST_ENCODERS.items()},
    "fashion": Problem(_autoencoder(MNIST_ENCODERS["mnist-small"], "fashion_mnist"), 1000, 300),
    "llama": Problem(_llama, 32, 400, measured=1000),
    "poisson": Problem(_poisson, 128, 2000),
    "curves": Problem(_curves, 1000, 300),
    "faces": Problem(_faces, 1000, 300),
    "cnn": Problem(_cnn, 256, 400),
    "transformer": Problem(_transformer, 32, 400, measured=1000),
    "lstm": Problem(_lstm, 64, 400, measured=2000),
}

# The defaults of K-BFGS were chosen on the first four, or on smaller copies.
RACED = (
    "mnist-small",
    "cnn",
    "transformer",
    "poisson",
    "mnist-paper",
    "curves",
    "lstm",
    "fashion",
    "llama",
)


def problem(name: str) -> Problem:
    """Looks up a problem that a setting names."""
    if name not in PROBLEMS:
        raise UsageError(f"Unknown task {name!r}: choose from {', '.join(PROBLEMS)}.")
    return PROBLEMS[name]
