"""What the training loop trains: a model, a loss and data, as pure functions and arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..data.datasets import Images, Text
from ..errors import UsageError

PyTree: TypeAlias = Any
Batch: TypeAlias = tuple[Any, ...]  # Arrays that share a leading axis; the inputs come first.
Metrics: TypeAlias = dict[str, jax.Array]
Loss: TypeAlias = Callable[[PyTree, PyTree, Batch, jax.Array | None], tuple[Metrics, PyTree]]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A training problem.

    Attributes:
        init: Maps a key to the parameters and the running statistics.
        loss: Maps ``(params, stats, batch, key)`` to batch means and the new statistics. The mean
            named ``"loss"`` is minimized. A key means training mode, and ``None`` inference.
        splits: The ``"train"`` examples, and any others to measure on.
        predict: Maps ``(params, stats, inputs)`` to the outputs in inference mode.
    """

    init: Callable[[jax.Array], tuple[PyTree, PyTree]]
    loss: Loss
    splits: dict[str, Batch]
    predict: Callable[[PyTree, PyTree, Any], jax.Array] | None = None

    def steps_per_epoch(self, batch_size: int) -> int:
        """The number of whole batches in the training split."""
        count = len(self.splits["train"][0])
        if not 0 < batch_size <= count:
            raise UsageError(
                f"A batch of {batch_size} does not fit {count} training examples: use more data "
                "or another batch size."
            )
        return count // batch_size


def pixels(images: Any) -> jax.Array:
    """Maps uint8 images to [0, 1]; floating ones pass unchanged."""
    images = jnp.asarray(images)
    return images / jnp.float32(255) if images.dtype == jnp.uint8 else images


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean negative log-probability of the labels, in nats."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def squared_hinge(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The squared hinge loss on ±1 targets, averaged over examples and classes."""
    targets = 2 * jax.nn.one_hot(labels, logits.shape[-1]) - 1
    return jnp.mean(jax.nn.relu(1 - targets * logits) ** 2)


def crop_and_flip(key: jax.Array, images: jax.Array, padding: int = 4) -> jax.Array:
    """Shifts each image by up to ``padding`` pixels, and mirrors half of them."""
    shift_key, flip_key = jax.random.split(key)
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * padding + 1)
    padded = jnp.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    crop = lambda image, corner: jax.lax.dynamic_slice(image, (*corner, 0), images.shape[1:])
    images = jax.vmap(crop)(padded, corners)
    flip = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
    return jnp.where(flip, images[:, :, ::-1], images)


def linen_task(
    model: nn.Module,
    objective: Callable[[jax.Array, Batch, PyTree], Metrics],
    splits: dict[str, Batch],
    *,
    prepare: Callable[[jax.Array], jax.Array] = jnp.asarray,
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> Task:
    """Makes a task of a Linen model and ``objective(outputs, batch, params)``."""
    example = np.asarray(splits["train"][0][:2])

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        variables = model.init(key, prepare(jnp.asarray(example)))
        return variables["params"], variables.get("batch_stats", {})

    def predict(params: PyTree, stats: PyTree, inputs: Any) -> Any:
        return model.apply({"params": params, "batch_stats": stats}, prepare(inputs))

    def loss(
        params: PyTree, stats: PyTree, batch: Batch, key: jax.Array | None
    ) -> tuple[Metrics, PyTree]:
        if key is None:
            return objective(predict(params, stats, batch[0]), batch, params), stats
        augment_key, dropout_key = jax.random.split(key)
        inputs = prepare(batch[0])
        outputs, changed = model.apply(
            {"params": params, "batch_stats": stats},
            inputs if augment is None else augment(augment_key, inputs),
            True,
            rngs={"dropout": dropout_key},
            mutable=["batch_stats"],
        )
        return objective(outputs, batch, params), changed["batch_stats"]

    return Task(init, loss, splits, predict)


def classification(
    model: nn.Module,
    images: Images,
    *,
    valid: int = 0,
    loss: Callable[[jax.Array, jax.Array], jax.Array] = cross_entropy,
    prepare: Callable[[jax.Array], jax.Array] | None = None,
    augment: bool = False,
) -> Task:
    """Measures ``loss`` and ``error``, holding out the last ``valid`` training images.

    ``prepare`` maps a uint8 batch to inputs; by default it standardizes each channel.
    """
    sample = images.train_images[:2000] / 255
    mean = sample.mean((0, 1, 2), keepdims=True).astype(np.float32)
    deviation = np.maximum(sample.std((0, 1, 2), keepdims=True), 1e-3).astype(np.float32)

    def objective(logits: jax.Array, batch: Batch, _: PyTree) -> Metrics:
        logits = logits.astype(jnp.float32)
        return {"loss": loss(logits, batch[1]), "error": jnp.mean(logits.argmax(-1) != batch[1])}

    splits = _hold_out((images.train_images, images.train_labels), valid)
    return linen_task(
        model,
        objective,
        splits | {"test": (images.test_images, images.test_labels)},
        prepare=prepare or (lambda x: (pixels(x) - mean) / deviation),
        augment=crop_and_flip if augment else None,
    )


def autoencoding(
    model: nn.Module,
    train: np.ndarray,
    test: np.ndarray,
    *,
    valid: int = 0,
    squared_error: bool = False,
    l2: float = 0.0,
) -> Task:
    """Sums over pixels the cross-entropy on logits, or half the squared error."""
    flatten = lambda images: pixels(images).reshape(len(images), -1)
    error = optax.l2_loss if squared_error else optax.sigmoid_binary_cross_entropy

    def objective(outputs: jax.Array, batch: Batch, params: PyTree) -> Metrics:
        penalty = l2 / 2 * optax.tree.norm(params, squared=True) if l2 else 0.0
        return {"loss": error(outputs, flatten(batch[0])).sum(-1).mean() + penalty}

    splits = _hold_out((train,), valid) | {"test": (test,)}
    return linen_task(model, objective, splits, prepare=flatten)


def language_modelling(model: nn.Module, text: Text, length: int) -> Task:
    """Measures the next token's cross-entropy on consecutive windows of ``length`` tokens."""

    def windows(name: str, tokens: np.ndarray) -> Batch:
        end = (len(tokens) - 1) // length * length
        if end <= 0:
            raise UsageError(
                f"The text's {name} split has {len(tokens)} tokens, too few for a window of "
                f"{length}: use a longer text."
            )
        return tokens[:end].reshape(-1, length), tokens[1 : end + 1].reshape(-1, length)

    def objective(logits: jax.Array, batch: Batch, _: PyTree) -> Metrics:
        return {"loss": cross_entropy(logits.astype(jnp.float32), batch[1])}

    splits = {name: windows(name, getattr(text, name)) for name in ("train", "valid", "test")}
    return linen_task(model, objective, splits)


def _hold_out(examples: Batch, count: int) -> dict[str, Batch]:
    if not count:
        return {"train": examples}
    if not 0 < count < len(examples[0]):
        raise UsageError(
            f"Cannot hold out {count} of {len(examples[0])} training examples: use more data or "
            "a smaller validation split."
        )
    return {
        "train": tuple(array[:-count] for array in examples),
        "valid": tuple(array[-count:] for array in examples),
    }
