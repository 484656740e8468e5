"""The direction of a step, scaled so that a rate of one moves each unit's weights by about one."""

import functools

import jax
import jax.numpy as jnp

from _lossax.model import Leaf, Role
from kbfgs_jax._src.curvature import Curvature
from kbfgs_jax._src.linalg.bfgs import divide
from kbfgs_jax._src.linalg.block_bfgs import orthonormalizer, product
from kbfgs_jax._src.linalg.factors import precondition
from kbfgs_jax._src.linalg.stacks import inverse_norm, norm

_LEAST_CLIP = 0.01  # Below this share of the largest, a singular value may be mere rounding.
_LARGEST_GAIN = 4.0  # The largest singular value, over that of an orthogonal matrix of equal norm.
_VECTOR_NOISE = 0.01  # Added to the top vectors, so that they can find a direction that is new.
_ADAM_DECAY = 0.99  # Of the second moment; Adam's 0.999 adapts too slowly for short runs.
_VECTOR_RATE = 0.25  # Biases and scales are of order one, and a unit has several such entries.


def clip_singular_values(
    blocks: jax.Array, top_vectors: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Clips the leading singular values to the least of them, and scales to a norm of one.

    A few directions would otherwise take the whole step, and oscillate. They change slowly, so one
    round of subspace iteration a step keeps track of them. A matrix of too low a rank to spread
    its norm comes out shorter than one.

    Args:
        blocks: Matrices (stack, inputs, outputs).
        top_vectors: The last estimate of the right singular vectors (stack, count, outputs).
        noise: Random numbers, of at least the shape (count, outputs).

    Returns:
        The clipped matrices, and the new estimate.
    """
    _, count, outputs = top_vectors.shape
    left = (top_vectors + _VECTOR_NOISE / outputs**0.5 * noise[None, :count, :outputs]) @ blocks.mT
    left = product(orthonormalizer(product(left, left.mT), _LEAST_CLIP**2), left)
    right = product(left, blocks)
    values = jnp.linalg.norm(right, axis=2, keepdims=True)
    limit = jnp.maximum(values.min(1, keepdims=True), _LEAST_CLIP * values.max(1, keepdims=True))
    right = divide(right, values)
    blocks = blocks - product(left.mT, jnp.maximum(values - limit, 0) * right)
    length = jnp.maximum(norm(blocks), limit * min(blocks.shape[1:]) ** 0.5 / _LARGEST_GAIN)
    return blocks * divide(1, length), right


@functools.partial(jax.jit, static_argnames="lookup")
def of_layers(
    curvature: Curvature,
    momentum: jax.Array,
    gradient_norm: jax.Array,
    noise: jax.Array,
    lookup: bool,
) -> tuple[jax.Array, Curvature]:
    """Returns clip(H_a M H_g) for a stack of layers, and the curvature with new top vectors."""
    blocks = precondition(curvature.inputs, momentum, curvature.outputs, precision=None)
    blocks *= inverse_norm(momentum)
    blocks, top_vectors = clip_singular_values(blocks, curvature.top_vectors, noise)
    blocks *= momentum.shape[1 if lookup else 2] ** 0.5
    if lookup:  # The few rows of a table that a batch reads would take the length of them all.
        rows = jnp.linalg.norm(blocks, axis=2, keepdims=True)
        blocks *= _LARGEST_GAIN / jnp.maximum(rows, _LARGEST_GAIN)
    # At a set length, a layer whose gradient has stopped would follow its old momentum for ever.
    blocks *= jnp.minimum(divide(gradient_norm, norm(momentum)), 1)
    # H mixes entries. One that never had a gradient is frozen or pruned, and must stay.
    return jnp.where(momentum == 0, 0, blocks), curvature._replace(top_vectors=top_vectors)


def entry_rate(leaf: Leaf) -> float:
    """Returns the most by which an entry of a leaf without factors moves, at a rate of one."""
    if not leaf.layouts:
        return _VECTOR_RATE
    _, inputs, outputs = leaf.layouts[0].sizes(leaf.shape)
    return min(_VECTOR_RATE, max(outputs if leaf.role == Role.EMBEDDING else inputs, 1) ** -0.5)


@jax.jit
def of_entries(
    second_moment: jax.Array,
    momentum: jax.Array,
    gradient: jax.Array,
    count: jax.Array,
    rate: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns Adam's direction for a leaf without factors, and its new second moment."""
    second_moment = _ADAM_DECAY * second_moment + (1 - _ADAM_DECAY) * gradient**2
    corrected = second_moment / (1 - _ADAM_DECAY ** (count.astype(gradient.dtype) + 1))
    return rate * jnp.clip(divide(momentum, jnp.sqrt(corrected)), -1, 1), second_moment
