"""What the RBM experiments share: the paper's stack, and training and encoding 8-bit images."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import rbm_jax

from ...harness.batches import RESIDENT_BYTES
from ...harness.run import Run
from ...models.tasks import pixels

BATCH_SIZE = 128
_ENCODED_AT_ONCE = 1000


def stack(
    shape: tuple[int, ...],
    channels: Sequence[int],
    widths: Sequence[int] = (),
    *,
    n: int = 255,
    coupling: float = 0.0,
    seed: int = 0,
) -> rbm_jax.Stack:
    """Convolutional layers that each halve the image, then dense ones, all with `n` trials."""
    unit = rbm_jax.Multinary(n)
    options: dict[str, Any] = {"visible": unit, "hidden": unit, "rngs": nnx.Rngs(seed)}
    layers: list[rbm_jax.Layer] = []
    for features in channels:
        layers.append(rbm_jax.ConvRBM(shape, features, **options))
        shape = layers[-1].hidden_shape
    for width in widths:
        layers.append(rbm_jax.RBM(math.prod(shape), width, **options))
        shape = (width,)
    return rbm_jax.Stack(*layers, coupling=coupling)


def mesh_of(run: Run) -> Mesh | None:
    """The run's devices, if there are several."""
    devices = run.devices or jax.devices()
    return Mesh(np.array(devices), ("batch",)) if len(devices) > 1 else None


def train(run: Run, model: Any, images: np.ndarray, seed: int, **options: Any) -> Any:
    """Calls `rbm_jax.fit` on 8-bit images. Returns its history, or `None` if it diverged."""
    options.setdefault("greedy", False)  # The paper trains all layers at once.
    options = {"batch_size": BATCH_SIZE, "prepare": pixels, "mesh": mesh_of(run), **options}
    data = jnp.asarray(images) if images.nbytes <= RESIDENT_BYTES else images
    try:
        return rbm_jax.fit(model, data, key=jax.random.key(seed), **options)
    except FloatingPointError:
        return None


def apply(function: Callable[[jax.Array], jax.Array], images: np.ndarray) -> jax.Array:
    """Maps 8-bit images through a model, a part at a time."""
    starts = range(0, len(images), _ENCODED_AT_ONCE)
    return jnp.concatenate([function(pixels(images[i : i + _ENCODED_AT_ONCE])) for i in starts])


def encode(model: rbm_jax.Stack, images: np.ndarray, depth: int | None = None) -> jax.Array:
    """A layer's hidden means, one row for each image."""
    return apply(lambda v: model(v, depth=depth).reshape(len(v), -1), images)


def eight_bit(images: Any) -> np.ndarray:
    """Rounds pictures in [0, 1]."""
    return np.rint(255 * np.asarray(images)).astype(np.uint8)


def draw(ax: Any, images: np.ndarray, columns: int, labels: Sequence[str] = ()) -> None:
    """Shows a sheet, with a label for each row if they are given."""
    ax.imshow(rbm_jax.sheet(images, columns=columns), interpolation="nearest")
    ax.set_yticks((np.arange(len(labels)) + 0.5) * (images.shape[1] + 1), labels)
    ax.set(xticks=[], frame_on=False)
    ax.tick_params(length=0)
    ax.set_anchor("E" if labels else "C")  # Spare width goes to the labels.


def trace_loss(build: Callable[[], Any], shape: tuple[int, ...]) -> None:
    """Traces a model's training gradient on shapes alone."""

    def gradient(v: jax.Array) -> Any:
        return jax.tree.leaves(jax.grad(rbm_jax.contrastive_loss)(build(), v, jax.random.key(0)))

    jax.eval_shape(gradient, jax.ShapeDtypeStruct((BATCH_SIZE, *shape), jnp.float32))
