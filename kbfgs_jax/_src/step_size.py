"""What sets the length of the recommended step: a bound for each layer, and one for the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from kbfgs_jax._src.linalg.bfgs import divide
from kbfgs_jax._src.linalg.block_bfgs import orthonormalizer, product

PEAKS = 16  # The singular values of a layer's direction that are tracked and levelled.
_DEEPEST_CUT = 0.01  # Below this share of the largest, a singular value may be mere rounding.
_STEEPEST = 4.0  # The largest singular value, over that of an orthogonal matrix of equal norm.
_STIR = 0.01  # Noise in the tracked vectors, so that they can find a direction that is new.

_SHARE = 0.04  # Of the loss, which one step may always promise to remove.
_FIRST_RATE = 0.03  # The limit on the learning rate starts here,
_GROWTH = 1.2  # and rises by at most this factor a step.
_LEAST_FIRST_RATE = 0.005
_MEMORY = 0.7  # The decay of the two averages in `Budget`.
_SPIKE = 3.0  # A batch's loss counts as at most this many times the average above it.


def norm(blocks: jax.Array) -> jax.Array:
    """Returns the Frobenius norms of a stack of matrices, with the shape (stack, 1, 1)."""
    return jnp.sqrt(jnp.square(blocks).sum(axis=(1, 2), keepdims=True))


def peak_count(inputs: int, outputs: int) -> int:
    return max(1, min(PEAKS, min(inputs, outputs) // 2))


def level(blocks: jax.Array, peaks: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cuts the leading singular values down to the least of them, and scales to a norm of one.

    A few directions would otherwise take the whole step, and oscillate. They change slowly, so one
    round of subspace iteration a step keeps track of them. A matrix of too low a rank to spread
    its norm comes out shorter than one.

    Args:
        blocks: Matrices (stack, inputs, outputs).
        peaks: The last estimate of their leading right singular vectors (stack, count, outputs).
        noise: Random numbers, of at least the shape (count, outputs).

    Returns:
        The levelled matrices, and the new estimate.
    """
    _, count, outputs = peaks.shape
    left = (peaks + _STIR / outputs**0.5 * noise[None, :count, :outputs]) @ blocks.mT
    left = product(orthonormalizer(product(left, left.mT), _DEEPEST_CUT**2), left)
    right = product(left, blocks)
    values = jnp.linalg.norm(right, axis=2, keepdims=True)
    height = jnp.maximum(values.min(1, keepdims=True), _DEEPEST_CUT * values.max(1, keepdims=True))
    right = divide(right, values)
    blocks = blocks - product(left.mT, jnp.maximum(values - height, 0) * right)
    length = jnp.maximum(norm(blocks), height * min(blocks.shape[1:]) ** 0.5 / _STEEPEST)
    return blocks * divide(1, length), right


class Budget(NamedTuple):
    """How much of the loss one step may promise to remove, to first order.

    A step that is too long promises much and delivers nothing. Bounding the promise by a small
    share of the loss, plus what steps have lately delivered, stops that at any learning rate, and
    shortens the steps as the loss falls. All fields are scalars.
    """

    loss: jax.Array  # A moving average; zero until the first batch.
    progress: jax.Array  # A moving average of its fall in one step.
    highest: jax.Array  # Its largest magnitude so far.
    signed: jax.Array  # Whether a loss was negative, so that nearing zero means nothing.
    rate: jax.Array  # The last limit on the learning rate.

    @classmethod
    def empty(cls, dtype: jnp.dtype) -> "Budget":
        zero = lambda: jnp.zeros((), dtype)
        return cls(zero(), zero(), zero(), jnp.zeros((), bool), jnp.full((), _FIRST_RATE, dtype))

    def record(self, loss: jax.Array, steps: jax.typing.ArrayLike) -> "Budget":
        """Takes in a batch's loss, `steps` steps after the last. One not finite is ignored."""
        loss = jnp.where(jnp.isfinite(loss), loss, self.loss).astype(self.loss.dtype)
        before = jnp.where(self.loss == 0, loss, self.loss)
        fall = (1 - _MEMORY) * jnp.maximum(before - loss, -_SPIKE * jnp.abs(before))
        return Budget(
            before - fall,
            _MEMORY * self.progress + (1 - _MEMORY) * fall / steps,
            jnp.maximum(self.highest, jnp.abs(before - fall)),
            self.signed | (loss < 0),
            self.rate,
        )

    def limit(self, slope: jax.Array, first: jax.Array) -> tuple[jax.Array, "Budget"]:
        """Returns the highest safe rate for a direction of this slope, and the budget after it."""
        # A loss may start at zero and be meant to fall below. So the first step is never held
        # under a small rate, and what it promises also counts towards the loss's size.
        least = jnp.where(first, _LEAST_FIRST_RATE * slope, 0)
        highest = jnp.maximum(self.highest, least / _SHARE)
        size = jnp.where(self.signed, highest, self.loss)
        allowance = jnp.maximum(_SHARE * size + jnp.maximum(self.progress, 0), least)
        # Where an oscillation turns, the slope is small for a moment, so the limit rises slowly.
        limit = jnp.minimum(_GROWTH * self.rate, divide(allowance, slope))
        # One wild batch shortens its own step in full, but those after it by half at most.
        rate = jnp.where(slope > 0, jnp.maximum(limit, self.rate / 2), self.rate)
        rate = jnp.maximum(rate, jnp.finfo(rate.dtype).eps ** 2)
        return limit, self._replace(highest=highest, rate=rate)

    def brake(
        self, limit: jax.Array, slope: jax.Array, loss: jax.Array, rate: jax.typing.ArrayLike
    ) -> tuple[jax.Array, "Budget"]:
        """Lowers `limit` where a step would promise over twice this batch's whole `loss`.

        On separable data the loss falls far faster than its average, down to rounding. Steps of
        full length along what is left of the gradient would then undo the training.
        """
        # Twice the loss is the exact step on a parabola, and lets a loss pass through zero.
        ceiling = divide(2 * loss, slope)
        binds = ~self.signed & (slope > 0) & (ceiling < limit)
        after = jnp.maximum(ceiling, jnp.minimum(self.rate, rate) / 2).astype(self.rate.dtype)
        after = jnp.maximum(after, jnp.finfo(after.dtype).eps ** 2)
        budget = self._replace(rate=jnp.where(binds, after, self.rate))
        return jnp.where(binds, ceiling, limit), budget
