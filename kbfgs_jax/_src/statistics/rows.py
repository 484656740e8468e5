"""Choosing some of a call's rows, and laying them out as rows of a layer's matrices."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.model.calls import LayerCall
from _lossax.replicas import Replicas
from kbfgs_jax._src.linalg.stacks import pad_to


def stride(wanted: int, call: LayerCall) -> int:
    """Rounds a stride up: one with a factor of the positions would never visit some of them."""
    return next(step for step in itertools.count(wanted) if math.gcd(step, call.positions) == 1)


def every(
    wanted: int, call: LayerCall, replicas: Replicas
) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns the indices of about every `wanted`-th row, and a weight for each.

    Both have the shape (*loops, chosen), and are `None` for all rows. The choice goes by a
    row's place in the whole batch, so it is the same however devices share the batch.
    """
    if wanted == 1:
        return None, None
    step = stride(wanted, call)
    turns = jnp.arange(math.prod(call.loops)).reshape(*call.loops, 1)
    first = (turns - replicas.index() * call.rows) % step
    chosen = first + jnp.arange(0, call.rows, step).reshape(*(1 for _ in call.loops), -1)
    return jnp.minimum(chosen, call.rows - 1), jnp.where(chosen < call.rows, step**0.5, 0)


def _gather(values: jax.Array, sources: np.ndarray, axis: int) -> jax.Array:
    """Takes along an axis by static indices, with zeros at -1."""
    size, length = values.shape[axis], sources.shape[axis]
    plain = np.where(np.arange(length) < size, np.arange(length), -1)
    if length >= size and (np.moveaxis(sources, axis, -1) == plain).all():
        return pad_to(values, length, *values.shape[axis + 1 :])
    sources = np.where(sources < 0, size, sources)
    return jnp.take_along_axis(values, sources, axis, mode="fill", fill_value=0)


def arrange(
    rows: jax.Array, matrices: np.ndarray, columns: np.ndarray, stack: int, size: int
) -> jax.Array:
    """Sorts rows (*loops, groups, rows, entries) into an array (stack, rows, size).

    Args:
        rows: A call's rows.
        matrices: For each of (*loops, groups), the matrix that it belongs to, or -1.
        columns: For each of (*loops, groups, entries), its column, or -1.
        stack: The number of matrices.
        size: The number of columns.
    """
    # The turns of a loop that shares the kernel are more rows of one product.
    shared = [axis for axis, length in enumerate(matrices.shape) if length < rows.shape[axis]]
    rows = jnp.moveaxis(rows, shared, tuple(range(-2 - len(shared), -2)))
    rows = rows.reshape(matrices.size, -1, columns.shape[-1])
    sources = np.full((matrices.size, size + 1), -1)  # The spare last column collects each -1.
    np.put_along_axis(sources, columns.reshape(matrices.size, -1), np.arange(rows.shape[2]), axis=1)
    rows = _gather(rows, sources[:, None, :size], axis=2)
    members = [np.flatnonzero(matrices == matrix) for matrix in range(stack)]
    most = max(map(len, members))
    table = [np.pad(found, (0, most - len(found)), constant_values=-1) for found in members]
    return _gather(rows, np.reshape(table, (-1, 1, 1)), axis=0).reshape(stack, -1, size)
