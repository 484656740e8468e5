"""Rounding a matrix W of (inputs, outputs) to lower tr(Eᵀ A E G), where E = W - Q.

A and G are the Kronecker factors of the curvature. With A = (I + U) D (I + U)ᵀ for a strictly upper
triangular U, rounding row i of W + Uᵀ E in turn leaves only the errors weighted by D. That is GPTQ
(Frantar et al., 2023), in the form of QuIP's LDLQ (Chee et al., 2023). G passes errors on from one
group of outputs to the later ones in the same way.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from lab_jax._src.quantizers import grids
from lab_jax._src.quantizers.grids import Grid

_ROWS_AT_ONCE = 32  # Their errors reach the later rows in one product.
# Outputs in one group are rounded together, which ignores an eighth of their correlations.
_OUTPUT_GROUPS = 8
_FLOOR = 1e-4  # Of a factor's mean diagonal, so that a unit that the data never reached counts.

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Feedback(NamedTuple):
    """How errors pass along one side of a matrix, whose length is padded to whole groups."""

    order: jax.Array  # The indices by falling curvature.
    upper: jax.Array | None  # U, in that order; `None` for a diagonal factor.


def _feedback(factor: jax.Array, shrinkage: jax.Array, multiple: int, group: int) -> Feedback:
    """Decomposes a factor, after shrinking it toward its diagonal.

    Args:
        factor: A second moment, or its diagonal.
        shrinkage: The share of its correlations that are taken for noise.
        multiple: The length is padded to a multiple of this.
        group: So many neighbours in the order pass no errors to each other.
    """
    diagonal = factor if factor.ndim == 1 else jnp.diag(factor)
    size, mean = len(diagonal), diagonal.mean()
    relative = grids.divide(diagonal, mean) + _FLOOR
    if factor.ndim == 1:
        return Feedback(jnp.arange(size), None)
    padding = -size % multiple
    padded = jnp.pad(relative, (0, padding), constant_values=_FLOOR / 2)
    order, index = jnp.argsort(-padded), jnp.arange(size + padding)
    root = jnp.sqrt(padded[order])
    moment = jnp.pad(grids.divide(factor, mean), (0, padding))[order][:, order]
    on_diagonal = index[:, None] == index[None]
    correlation = jnp.where(on_diagonal, 1, (1 - shrinkage) * moment / jnp.outer(root, root))
    upper = root[:, None] * jnp.linalg.cholesky(correlation[::-1, ::-1])[::-1, ::-1]
    own = jnp.where(index[:, None] // group == index[None] // group, upper, 0)
    unit = upper / jnp.diag(own)[None] if group == 1 else solve_triangular(own, upper.T, trans=1).T
    later = index[:, None] // group < index[None] // group
    return Feedback(order, jnp.where(later, unit, 0))


@jax.jit
def input_feedback(factor: jax.Array, shrinkage: jax.Array) -> Feedback:
    """Decomposes A."""
    return _feedback(factor, shrinkage, _ROWS_AT_ONCE, 1)


@jax.jit
def output_feedback(factor: jax.Array, shrinkage: jax.Array) -> Feedback:
    """Decomposes G."""
    return _feedback(factor, shrinkage, _OUTPUT_GROUPS, -(-len(factor) // _OUTPUT_GROUPS))


def _round_rows(target: jax.Array, grid: Grid, upper: jax.Array | None) -> jax.Array:
    """Returns the codes of each row in turn, after adding the errors of the rows before it."""
    if upper is None:
        return grid.codes(target)
    rows = lambda x, start: lax.dynamic_slice_in_dim(x, start, _ROWS_AT_ONCE)

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = rows(upper.T, start)
        wanted, local = rows(target, start), grids.map_groups(lambda x: rows(x, start), grid)
        shifted, within = wanted + _dot(weights, errors), rows(weights.T, start).T

        def round_row(own: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
            row = grids.map_groups(lambda x: x[i], local)
            codes = row.codes(shifted[i] + _dot(within[i], own))
            return own.at[i].set(wanted[i] - grids.Scales.of(row).levels(codes)), codes

        own, codes = lax.scan(round_row, jnp.zeros_like(wanted), jnp.arange(_ROWS_AT_ONCE))
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), codes

    starts = jnp.arange(0, len(target), _ROWS_AT_ONCE)
    return lax.scan(round_block, jnp.zeros_like(target), starts)[1].reshape(target.shape)


@jax.jit
def round_matrix(w: jax.Array, grid: Grid, inputs: Feedback, outputs: Feedback) -> jax.Array:
    """Returns the codes of a matrix, on a grid whose fields have its shape."""
    count = 1 if outputs.upper is None else _OUTPUT_GROUPS

    def arrange(x: jax.Array) -> jax.Array:
        """Returns (groups, inputs, outputs in a group). Padding copies the last row and column."""
        x = x.take(inputs.order, 0, mode="clip").take(outputs.order, 1, mode="clip")
        return x.reshape(len(x), count, -1).swapaxes(0, 1)

    ordered, grid = arrange(w), grids.map_groups(lambda x: arrange(x.astype(w.dtype)), grid)
    width = ordered.shape[2]

    def round_group(errors: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        target, local = ordered[k], grids.map_groups(lambda x: x[k], grid)
        if outputs.upper is not None:
            target += _dot(errors, lax.dynamic_slice_in_dim(outputs.upper, k * width, width, 1))
        codes = _round_rows(target, local, inputs.upper)
        own = ordered[k] - grids.Scales.of(local).levels(codes)
        return lax.dynamic_update_slice_in_dim(errors, own, k * width, 1), codes

    errors = jnp.zeros((len(inputs.order), len(outputs.order)), w.dtype)
    codes = lax.scan(round_group, errors, jnp.arange(count))[1].swapaxes(0, 1).reshape(errors.shape)
    return codes[jnp.argsort(inputs.order)[: len(w)]][:, jnp.argsort(outputs.order)[: w.shape[1]]]
