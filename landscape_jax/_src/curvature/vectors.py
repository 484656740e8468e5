"""Linear algebra on vectors that are trees of real arrays, and loops that run anywhere.

A *stack* is such a tree with one more leading axis, whose rows are vectors.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from _lossax.replicas import varying_like
from _lossax.trees import PyTree, is_floating, named_leaves, wide_dtype

T = TypeVar("T")
Product: TypeAlias = Callable[[PyTree], PyTree]

# What a solver may store by default. It is fixed, so that results do not depend on the machine.
_STACK_BYTES = 2**30
_PACKED_SIZE = 2**24  # Entries. At 64 MB a vector, two more copies do not matter.


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def small(*arrays: PyTree) -> tuple[Any, ...]:
    """Returns the array library for a solver's small matrices, and those as its arrays.

    Outside `jit` that is NumPy, since XLA would take seconds to compile their many operations.
    """
    if _is_traced(arrays):
        return jnp, *jax.tree.map(jnp.asarray, arrays)
    return np, *jax.tree.map(np.asarray, arrays)


def loop(goes_on: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` under `jit`. Outside, a Python loop, whose body may read a data set."""
    while not _is_traced(state):
        if not goes_on(state):
            return state
        with np.errstate(all="ignore"):  # As in JAX, trouble shows as NaN in the result.
            state = body(state)
    first = varying_like(jax.tree.map(jnp.asarray, state), state)
    step = lambda old: varying_like(optax.tree.cast_like(body(old), old), old)
    return lax.while_loop(goes_on, step, first)


def branch(condition: Any, if_true: Callable[..., T], if_false: Callable[..., T], *args: Any) -> T:
    """`lax.cond` under `jit`. Outside, a Python `if`, which compiles no new closure."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, if_true, if_false, *args)
    return (if_true if condition else if_false)(*args)


def check_real(like: PyTree) -> None:
    """Refuses a tree that is no real vector."""
    for name, leaf in named_leaves(like):
        if not is_floating(leaf):
            raise TypeError(
                f"The leaf {name} is not real and floating. Let the function close over integer "
                "leaves, and pass a complex one as its real and imaginary parts."
            )
    if not size(like):
        raise ValueError("The vector has no entries; pass a tree of floating arrays.")


def size(vector: PyTree) -> int:
    """Returns the number of entries."""
    return sum(math.prod(np.shape(x)) for x in jax.tree.leaves(vector))


def num_bytes(vector: PyTree) -> int:
    """Returns the memory that a solver's copy takes."""
    return sum(size(x) * wide_dtype(x).itemsize for x in jax.tree.leaves(vector))


def affordable_rows(vector: PyTree, least: int, most: int) -> int:
    """Returns how many vectors to store by default."""
    return max(least, min(most, _STACK_BYTES // num_bytes(vector)))


def scalar_dtype(vector: PyTree) -> jnp.dtype:
    """Returns the dtype of inner products."""
    return jnp.result_type(*map(wide_dtype, jax.tree.leaves(vector)))


def rounding(vector: PyTree) -> float:
    """Returns the relative size below which the result of a product is rounding error."""
    return 16 * max(float(jnp.finfo(wide_dtype(x)).eps) for x in jax.tree.leaves(vector))


def packed(product: Product, like: PyTree) -> tuple[Product, PyTree, Callable[[PyTree], PyTree]]:
    """Returns `product` and `like` in the form that a solver works on, and the way back.

    A solver takes longer to compile with each leaf, so a small tree becomes one flat array. A
    large one stays as it is, since packing would take two more copies and undo its sharding.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(like)]
    alike = len(set(map(wide_dtype, types))) == 1 and not any(any(x.sharding.spec) for x in types)
    if size(like) > _PACKED_SIZE or not alike:
        return product, like, lambda vector: vector
    unpack = functools.partial(_unpack, jax.tree.structure(like), tuple(x.shape for x in types))
    return lambda vector: _pack(product(unpack(vector))), _pack(like), unpack


@jax.jit
def _pack(vector: PyTree) -> jax.Array:
    flat = [jnp.ravel(leaf) for leaf in jax.tree.leaves(vector)]
    return jnp.concatenate(flat, dtype=scalar_dtype(vector))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unpack(structure: Any, shapes: tuple[tuple[int, ...], ...], flat: jax.Array) -> PyTree:
    """Undoes `_pack`, for a vector or a stack."""
    parts = jnp.split(flat, np.cumsum(list(map(math.prod, shapes)))[:-1], axis=-1)
    shaped = lambda part, shape: part.reshape(flat.shape[:-1] + shape)
    return structure.unflatten(map(shaped, parts, shapes))


def random(sample: Callable[..., jax.Array], key: jax.Array, index: Any, like: PyTree) -> PyTree:
    """Returns the `index`-th vector that `sample`, such as `jax.random.normal`, draws."""
    leaves, structure = jax.tree.flatten(like)
    draw = lambda i, leaf: _draw(sample, key, index * len(leaves) + i, leaf)
    return jax.tree.unflatten(structure, itertools.starmap(draw, enumerate(leaves)))


# Compiled for each shape rather than each tree: a deep network has few shapes and many leaves.
@functools.partial(jax.jit, static_argnums=0)
def _draw(sample: Any, key: jax.Array, number: Any, leaf: jax.Array) -> jax.Array:
    base = zeros(leaf)
    return base + sample(jax.random.fold_in(key, number), base.shape, base.dtype)


@jax.jit
def zeros(like: PyTree) -> PyTree:
    """Returns zeros that are sharded as `like` is."""
    # On automatic axes, `zeros_like` under `jit` is a constant, which every device holds whole.
    return jax.tree.map(lambda x: 0 * (x > 0).astype(wide_dtype(x)), like)


def multiply(product: Product, vector: PyTree) -> PyTree:
    """Returns `product(vector)` in the vector's dtypes, and in buffers that may be donated."""
    fits = lambda y, x: isinstance(y, jax.Array) and y.dtype == x.dtype and y is not x
    own = lambda y, x: y if fits(y, x) else jnp.array(y, x.dtype)
    return jax.tree.map(own, product(vector), vector)


def dot(first: PyTree, second: PyTree) -> jax.Array:
    """Returns the inner product."""
    return _reduce(jnp.sum, jax.tree.map(_dot, first, second))


def scaled(vector: PyTree, factor: ArrayLike) -> PyTree:
    """Returns `factor * vector`, in the buffers of `vector`."""
    return jax.tree.map(lambda x: _scaled(x, factor), vector)


def subtract(total: PyTree, factor: ArrayLike, vector: PyTree) -> PyTree:
    """Returns `total - factor * vector`, in the buffers of `total`."""
    return jax.tree.map(lambda x, y: _subtract(x, factor, y), total, vector)


def normalized(vector: PyTree) -> tuple[PyTree, jax.Array]:
    """Returns the direction, in the buffers of `vector`, and the norm. Zero stays zero."""
    # Squares of entries beyond 1e±19 would leave the range of float32.
    peak = _reduce(jnp.max, jax.tree.map(_peak, vector))
    vector = scaled(vector, _inverse(peak))
    length = jnp.sqrt(dot(vector, vector))
    return scaled(vector, _inverse(length)), peak * length


@jax.jit
def row(stack: PyTree, index: Any) -> PyTree:
    """Returns one vector of a stack."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), stack)


# These are compiled for each shape of leaf. A program for a whole tree would take far longer to
# compile, and would hold scratch memory for all the leaves at once.
_peak = jax.jit(lambda x: jnp.max(abs(x), initial=0))
_dot = jax.jit(lambda x, y: jnp.sum(x * y))  # A tree of sums; `jnp.vdot` is less accurate.
_scaled = jax.jit(lambda x, factor: x * jnp.asarray(factor, x.dtype), donate_argnums=0)
_subtract = jax.jit(lambda x, factor, y: x - _scaled(y, factor), donate_argnums=0)
_dot_row = jax.jit(lambda x, rows, i: _dot(x, row(rows, i)))
_subtract_row = jax.jit(
    lambda x, factor, rows, i: _subtract(x, factor, row(rows, i)), donate_argnums=0
)
_reduce = jax.jit(lambda fn, tree: fn(jnp.stack(jax.tree.leaves(tree))), static_argnums=0)
_inverse = jax.jit(lambda x: 1 / jnp.where(x > 0, x, 1))
_add_at = jax.jit(lambda parts, i, part: parts.at[i].add(part))


@functools.partial(jax.jit, static_argnums=0)
def empty_stack(rows: int, like: PyTree) -> PyTree:
    """Returns a stack of zeros."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), zeros(like))


def num_rows(stack: PyTree) -> int:
    """Returns how many vectors a stack holds."""
    return len(jax.tree.leaves(stack)[0])


@functools.partial(jax.jit, donate_argnums=0)
def with_row(stack: PyTree, index: Any, vector: PyTree) -> PyTree:
    """Returns the stack with one vector replaced."""
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), stack, vector)


def combine(weights: jax.Array, stack: PyTree) -> PyTree:
    """Returns `weights @ stack`: a vector for a row of weights, and a stack for a matrix."""
    mix = lambda x: jnp.tensordot(weights.astype(x.dtype), x, 1, precision="highest")
    return jax.tree.map(mix, stack)


def coordinates(stack: PyTree, vector: PyTree) -> jax.Array:
    """Returns the inner product with each row."""
    return lax.map(lambda other: dot(other, vector), stack)


def orthogonalize(
    vector: PyTree, stack: PyTree, count: Any, small_before: Any = 0
) -> tuple[PyTree, jax.Array]:
    """Removes the parts along the first `count` rows, which are orthonormal.

    One pass leaves rounding errors of the size of what it removed, so a second follows. The first
    skips the rows before `small_before`. Returns what is left, in the buffers of `vector`, and
    the parts.
    """

    def remove(state: Any) -> Any:
        turn, rest, parts = state
        i = turn % count
        part = _reduce(jnp.sum, jax.tree.map(lambda x, rows: _dot_row(x, rows, i), rest, stack))
        rest = jax.tree.map(lambda x, rows: _subtract_row(x, part, rows, i), rest, stack)
        return turn + 1, rest, _add_at(parts, i, part)

    parts: Any = np.zeros(num_rows(stack), scalar_dtype(vector))
    return loop(lambda state: state[0] < 2 * count, remove, (small_before, vector, parts))[1:]
