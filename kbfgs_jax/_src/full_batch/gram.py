"""The smaller of JᵀJ and JJᵀ, for the Jacobian J of the residuals. J is never held whole."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _lossax import jaxpr, model
from _lossax.jaxpr import Program, Trait, has
from _lossax.replicas import varying_like
from kbfgs_jax._src.full_batch import kernels
from kbfgs_jax._src.full_batch.entries import entry_program
from kbfgs_jax._src.full_batch.squares import UnsuitedLoss, flatten, select, varying
from kbfgs_jax._src.full_batch.vectors import matmul, ravel, vector_dtype

LARGEST_GRAM = 8192  # Half a gigabyte in float64, and as much again for its Cholesky factor.
_LARGEST_BLOCK = 2**26  # Entries of J that are held at once: as many as in that Gram matrix.
_MOST_TERMS = 64  # Each is compiled apart.
_CHUNK = 1024  # Rows of J in each product: enough for it to run at full speed.
_STRIP = 256  # Columns in each product. Narrower strips skip more of the upper triangle.
# A program cut down to one point does the work of the whole divided by the points, within a small
# factor. One that could not be cut does all of it.
_MOST_WASTE = 32

# Some rows of J: the columns that are held, and U and V for each kernel that is not.
Rows: TypeAlias = tuple[jax.Array, dict[int, tuple[jax.Array, jax.Array]]]


class Jacobian:
    """The rows of J, each computed from its own point.

    Attributes:
        wide: Whether there are fewer residuals than parameters, so that `gram` is JJᵀ.

    Raises:
        UnsuitedLoss: If the Gram matrix would cost too much time or memory.
    """

    def __init__(self, residuals: Program, leaves: Sequence[jax.Array]):
        self._leaves, self._dtype = list(leaves), vector_dtype(leaves)
        self._counts = [jaxpr.aval(r).size for r in residuals.outvars]
        count, size = sum(self._counts), sum(leaf.size for leaf in leaves)
        self.wide = count < size
        if not 0 < min(count, size) <= LARGEST_GRAM:
            raise UnsuitedLoss(
                f"it has {count:,} residuals and {size:,} parameters, and one of the two must be "
                f"from 1 to {LARGEST_GRAM:,}"
            )
        if len(self._counts) > _MOST_TERMS:
            raise UnsuitedLoss(f"it squares more than {_MOST_TERMS} arrays; join some with `vmap`")
        # A custom derivative is tied to its shapes. Dropping it here alters only the step's metric.
        program = flatten(functools.partial(jaxpr.run, residuals), leaves, keep_custom=False)
        moving = varying(program)
        for eqn in program.eqns:
            if moving.intersection(eqn.outvars) and (jaxpr.bodies(eqn) or has(eqn, Trait.OPAQUE)):
                raise UnsuitedLoss(f"its residuals pass through `{eqn.primitive.name}`")
        self._entries = [entry_program(select(program, [r]), leaves) for r in program.outvars]
        work = sum(
            n * _work(e, len(leaves)) for n, e in zip(self._counts, self._entries, strict=True)
        )
        if work > _MOST_WASTE * (_work(program, len(leaves)) + count * size):
            raise UnsuitedLoss("its residuals cannot be computed one point at a time")
        self._factored = self._choose_factored() if self.wide else []
        held = size - sum(leaves[place].size for place in self._factored)
        if self.wide and count * held > _LARGEST_BLOCK:
            raise UnsuitedLoss(f"{held:,} of its parameters lie outside plain dense kernels")

    def gram(self, scales: jax.Array, live: Sequence[jax.Array]) -> jax.Array:
        """Returns the Gram matrix, of which only the lower triangle may be read.

        Args:
            scales: A factor for each row of J.
            live: For each leaf, whether its columns count.
        """
        parts = jnp.split(scales, list(itertools.accumulate(self._counts))[:-1])
        terms = [
            (jax.jit(jax.vmap(functools.partial(self._row, entry, live))), part)
            for entry, part in zip(self._entries, parts, strict=True)
            if part.size
        ]
        if not self.wide:
            return sum(_column_products(rows, part) for rows, part in terms)  # type: ignore[return-value]
        blocks = [rows(jnp.arange(part.size, dtype=jnp.int32), part) for rows, part in terms]
        return _lower_triangle(
            [
                jnp.concatenate([_row_products(block, other) for other in blocks[: k + 1]], axis=1)
                for k, block in enumerate(blocks)
            ]
        )

    def _row(self, entry: Program, live: Sequence[jax.Array], index: Any, scale: Any) -> Rows:
        residual = lambda leaves: jaxpr.run(entry, [*leaves, index])[0]
        if self._factored:
            trace = model.Trace(residual, self._leaves)
            used = [place for place in self._factored if trace.uses[place]]
            factors, gradients = kernels.outer_factors(trace, self._leaves, used)
        else:
            factors, gradients = {}, jax.grad(residual)(self._leaves)

        def scaled(x: jax.Array, keep: jax.Array, scale: Any = scale) -> jax.Array:
            # Without its custom rule, a derivative may be NaN at a kink.
            return jnp.where(keep & jnp.isfinite(x), scale * x.astype(self._dtype), 0)

        held = [scaled(g, live[k]) for k, g in enumerate(gradients) if k not in self._factored]
        factors = {k: (scaled(u, live[k]), scaled(v, live[k], 1)) for k, (u, v) in factors.items()}
        return ravel(held or [jnp.zeros(1)], self._dtype), factors

    def _choose_factored(self) -> list[int]:
        """Returns the kernels whose part of JJᵀ is better computed from U and V."""
        chosen = {place for place, leaf in enumerate(self._leaves) if leaf.ndim == 2}
        ranks = dict.fromkeys(chosen, 0)
        for entry in self._entries:
            residual = lambda leaves, entry=entry: jaxpr.run(entry, [*leaves, jnp.int32(0)])[0]
            trace = model.Trace(residual, self._leaves)
            dense = kernels.dense_kernels(trace, self._leaves)
            for place in sorted(chosen):
                uses = trace.uses[place]
                ranks[place] = max(ranks[place], sum(use.call.rows for use in uses))
                if _products(entry, entry.invars[place]) != (len(uses) if place in dense else 0):
                    chosen.remove(place)

        def pays(leaf: jax.Array, rank: int) -> bool:
            too_large = 8 * sum(self._counts) * leaf.size > _LARGEST_BLOCK  # There are several.
            return rank ** (1 if too_large else 2) * sum(leaf.shape) < leaf.size

        return [place for place in sorted(chosen) if pays(self._leaves[place], ranks[place])]


def _work(program: Program, leaves: int) -> int:
    """Counts the values that a backward pass must visit."""
    return sum(jaxpr.aval(v).size for v in varying(program, leaves) - {*program.invars})


def _products(program: Program, kernel: Any) -> float:
    """Counts the products with a kernel; NaN if anything else but a transpose reads it."""
    count = 0.0
    for eqn in program.eqns:
        if any(atom is kernel for atom in eqn.invars):
            if eqn.primitive.name == "transpose":
                count += _products(program, eqn.outvars[0])
            else:
                count += 1 if has(eqn, Trait.PRODUCT) else math.nan
    return count


def _lower_triangle(strips: Sequence[jax.Array]) -> jax.Array:
    size = strips[-1].shape[1]
    return jnp.concatenate([jnp.pad(s, ((0, 0), (0, size - s.shape[1]))) for s in strips])


def _column_products(rows: Callable[..., Rows], scales: jax.Array) -> jax.Array:
    """Returns the lower triangle of JᵀJ, summed over chunks of rows."""
    chunks = -(-scales.size // _CHUNK)
    padded = jnp.pad(scales, (0, -scales.size % chunks)).reshape(chunks, -1)
    indices = np.minimum(np.arange(padded.size, dtype=np.int32), scales.size - 1).reshape(
        chunks, -1
    )
    size = jax.eval_shape(rows, indices[0], padded[0])[0].shape[1]
    edges = np.linspace(0, size, min(8, -(-size // _STRIP)) + 1).astype(int)
    spans = list(itertools.pairwise(edges.tolist()))

    def add(strips: list[jax.Array], chunk: Any) -> tuple[list[jax.Array], None]:
        columns = lax.optimization_barrier(rows(*chunk)[0].T)
        new = (matmul(columns[start:stop], columns[:stop].T) for start, stop in spans)
        return list(map(jnp.add, strips, new)), None

    zeros = [jnp.zeros((stop - start, stop), scales.dtype) for start, stop in spans]
    return _lower_triangle(lax.scan(add, varying_like(zeros, scales), (indices, padded))[0])


def _row_products(first: Rows, second: Rows) -> jax.Array:
    """Returns J₁J₂ᵀ. A factored kernel adds Σₛₜ (U₁ₛ U₂ₜᵀ) ∘ (V₁ₛ V₂ₜᵀ) over its rows s and t."""
    same = first is second
    total = varying_like(jnp.zeros((len(first[0]), len(second[0])), first[0].dtype), first)
    for place in sorted(first[1].keys() & second[1].keys()):
        (u1, v1), (u2, v2) = first[1][place], second[1][place]
        s, t = np.indices((u1.shape[1], u2.shape[1])).reshape(2, -1)
        if same:  # The pair (t, s) gives the transpose of (s, t).
            s, t = s[s <= t], t[s <= t]

        def add(factors: Any, total: jax.Array, pair: Any) -> tuple[jax.Array, None]:
            (u1, v1, u2, v2), (s, t) = factors, pair
            product = matmul(u1[:, s], u2[:, t].T) * matmul(v1[:, s], v2[:, t].T)
            return total + jnp.where(same & (s == t), product / 2, product), None

        total, _ = lax.scan(functools.partial(add, (u1, v1, u2, v2)), total, (s, t))
    return matmul(first[0], second[0].T) + (total + total.T if same else total)
