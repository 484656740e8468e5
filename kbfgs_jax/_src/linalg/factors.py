"""Three forms of an inverse factor H. Each holds a stack of them along its first axis.

`factor.times(x)` is x H, for vectors (stack, size) or matrices (stack, rows, size).
`factor.update(s, y)` returns the new factor and, for each of the stack, whether it was accepted.
"""

from typing import NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from _lossax.trees import PyTree
from kbfgs_jax._src.linalg import bfgs

T = TypeVar("T")

# In TensorFloat-32 or bfloat16, the rounding of a product can exceed H's smallest eigenvalues.
EXACT = lax.Precision.HIGHEST


def _acceptable(s: jax.Array, y: jax.Array, *results: jax.Array) -> jax.Array:
    """Whether a pair has positive curvature, and the outer products of `results` are finite."""
    return (bfgs.dot(s, y) > 0) & jnp.isfinite(sum(bfgs.dot(v, v) for v in results))


@jax.custom_batching.sequential_vmap  # A batched LAPACK call can deadlock; see `block_bfgs`.
def _inverse_root(matrix: jax.Array) -> jax.Array:
    """Returns L⁻¹, where L Lᵀ = `matrix`."""
    eye = jnp.zeros_like(matrix) + jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lax.linalg.cholesky(matrix), eye, left_side=True, lower=True)


class Dense(NamedTuple):
    """A full matrix, updated by BFGS."""

    matrix: jax.Array  # (stack, size, size), symmetric.

    @classmethod
    def identity(cls, scale: jax.Array, size: int) -> Self:
        """Returns the identity times each of `scale`, which has the shape (stack, 1)."""
        return cls(scale[..., None] * jnp.eye(size, dtype=scale.dtype)[None])

    @classmethod
    def inverse(cls, moment: jax.Array, damping: jax.Array) -> Self:
        """Returns (`moment` + `damping` I)⁻¹, for a `damping` of shape (stack, 1)."""
        # Rounding can leave eigenvalues this far below zero, where Cholesky would give NaN.
        noise = 8 * jnp.finfo(moment.dtype).eps * jnp.trace(moment, axis1=1, axis2=2)[:, None]
        eye = jnp.eye(moment.shape[-1], dtype=moment.dtype)[None]
        root = jax.vmap(_inverse_root)(moment + jnp.maximum(damping, noise)[..., None] * eye)
        matrix = jnp.matmul(root.mT, root, precision=EXACT)
        return cls((matrix + matrix.mT) / 2)

    def times(self, x: jax.Array, precision: lax.PrecisionLike = EXACT) -> jax.Array:
        return jnp.einsum("s...j,sij->s...i", x, self.matrix, precision=precision)

    def update(self, s: jax.Array, y: jax.Array) -> tuple[Self, jax.Array]:
        s, y = bfgs.normalize(s, y)
        p, q = bfgs.rank_two(s, y, self.times(y))
        accept = _acceptable(s, y, p, q)
        # Rejecting the vectors rather than the result leaves one pass over the matrix.
        p, q = jnp.where(accept, p, 0), jnp.where(accept, q, 0)
        change = p[:, :, None] * p[:, None, :] - q[:, :, None] * q[:, None, :]
        return type(self)(self.matrix + change), accept[:, 0]


class Limited(NamedTuple):
    """Limited-memory BFGS in compact form: H = γ (I − QᵀY)(I − YᵀQ) + QᵀDQ.

    The rows of S and Y are the pairs, oldest first; R is the upper triangle of SYᵀ, D its
    diagonal, and Q = R⁻¹S. A row of Q depends on later pairs only, so the oldest can be dropped
    without a solve. Unused rows are zero. The form is positive semi-definite whatever Q holds.
    """

    scale: jax.Array  # γ: (stack, 1).
    steps: jax.Array  # Q: (stack, memory, size).
    changes: jax.Array  # Y: (stack, memory, size).
    curvatures: jax.Array  # D: (stack, memory).

    @classmethod
    def identity(cls, scale: jax.Array, size: int, memory: int) -> Self:
        """Returns the identity times each of `scale`, to hold `memory` pairs."""
        empty = lambda *shape: jnp.zeros((len(scale), memory, *shape), scale.dtype)
        return cls(scale, empty(size), empty(size), empty())

    def times(self, x: jax.Array, precision: lax.PrecisionLike = EXACT) -> jax.Array:
        product = lambda a, b: jnp.matmul(a, b, precision=precision)
        rows = x.reshape(len(x), -1, x.shape[-1])
        weights = product(rows, self.steps.mT)
        rest = self.scale[:, None] * (rows - product(weights, self.changes))
        weights = weights * self.curvatures[:, None] - product(rest, self.changes.mT)
        return (rest + product(weights, self.steps)).reshape(x.shape)

    def update(self, s: jax.Array, y: jax.Array) -> tuple[Self, jax.Array]:
        s, y = bfgs.normalize(s, y)
        curvature = bfgs.dot(s, y)
        step = bfgs.divide(s, curvature)
        accept = _acceptable(s, y, step)[:, 0]
        older = self.steps - bfgs.dot(self.steps, y[:, None]) * step[:, None]
        push = lambda rows, row: jnp.concatenate([rows[:, 1:], row[:, None]], axis=1)
        pushed = type(self)(
            self.scale,
            push(older, step),
            push(self.changes, y),
            push(self.curvatures, curvature[:, 0]),
        )
        return choose(accept, pushed, self), accept


class Diagonal(NamedTuple):
    """A diagonal matrix, for very wide inputs. It is exact for an embedding's one-hot inputs."""

    diagonal: jax.Array  # (stack, size).

    @classmethod
    def inverse(cls, moment: jax.Array, damping: jax.Array) -> Self:
        """Returns 1 / (`moment` + `damping`), for a `damping` of shape (stack, 1)."""
        return cls(1 / (moment + damping))

    def times(self, x: jax.Array, precision: lax.PrecisionLike = EXACT) -> jax.Array:
        return jnp.einsum("s...i,si->s...i", x, self.diagonal, precision=EXACT)

    def average(self, curvature: jax.Array, decay: float) -> tuple[Self, jax.Array]:
        """Moves the inverse of H towards `curvature`. It is measured, so it needs no pair."""
        averaged = type(self)(1 / (decay / self.diagonal + (1 - decay) * curvature))
        accept = all_finite(curvature)
        return choose(accept, averaged, self), accept


Factor: TypeAlias = Dense | Limited | Diagonal


def precondition(
    inputs: Factor, blocks: jax.Array, outputs: Factor, precision: lax.PrecisionLike = EXACT
) -> jax.Array:
    """Returns H_a M H_g for blocks M of shape (stack, inputs, outputs)."""
    blocks = outputs.times(blocks, precision)
    if isinstance(inputs, Dense):
        return jnp.matmul(inputs.matrix, blocks, precision=precision)
    return inputs.times(blocks.mT, precision).mT


def all_finite(*stacks: PyTree) -> jax.Array:
    """Whether each member of a stack is finite in every given array: shape (stack,)."""
    flags = [jnp.isfinite(x).all(axis=tuple(range(1, x.ndim))) for x in jax.tree.leaves(stacks)]
    return jnp.stack(flags).all(axis=0)


def choose(flags: jax.Array, chosen: T, other: T) -> T:
    """Picks each member of a stack from `chosen` where its flag is set, else from `other`."""
    pick = lambda a, b: jnp.where(jnp.expand_dims(flags, tuple(range(1, a.ndim))), a, b)
    return jax.tree.map(pick, chosen, other)
