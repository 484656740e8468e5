"""Stacks of matrices (stack, inputs, outputs): their norms, padding and splitting."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LEAST_NORM = 1e-15  # Beside a whole gradient of norm one. Smaller squares vanish in float32.


def norm(blocks: jax.Array) -> jax.Array:
    """Returns the Frobenius norms, with the shape (stack, 1, 1)."""
    return jnp.sqrt(jnp.square(blocks).sum(axis=(1, 2), keepdims=True))


def inverse_norm(blocks: jax.Array) -> jax.Array:
    """Returns one over each norm, or zero for a matrix that has all but vanished."""
    norms = norm(blocks)
    return jnp.where(norms > _LEAST_NORM, 1 / jnp.maximum(norms, _LEAST_NORM), 0)


def pad_to(x: jax.Array, *sizes: int, fill: int = 0) -> jax.Array:
    """Appends `fill` to the last axes until they have the given sizes."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    padding = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return x if shape == x.shape else lax.pad(x, np.array(fill, x.dtype), padding)


def unstack(stack: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """Splits the first axis into parts of the given lengths."""
    if jax.default_backend() != "cpu" or len(counts) < 3 or not isinstance(stack, jax.core.Tracer):
        ends = itertools.accumulate(counts, initial=0)
        return [lax.slice_in_dim(stack, *span) for span in itertools.pairwise(ends)]
    # On a CPU, XLA compiles one kernel for all equal loops, but a fixed offset makes each layer's
    # loop differ. So the offsets are computed, by an operation that XLA does not inline.
    start, parts = lax.optimization_barrier(jnp.int32(0)), []
    for count in counts:
        parts.append(lax.dynamic_slice_in_dim(stack, start, count, allow_negative_indices=False))
        start = lax.rem(lax.add(start, np.int32(count)), np.int32(len(stack)))
    return parts
