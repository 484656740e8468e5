"""The parameters as one vector, which every device holds whole."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

# A Gram matrix or an inverse Hessian loses its small eigenvalues in TensorFloat-32.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def replicate(array: Any) -> Any:
    """Gathers an array that is split over explicit mesh axes."""
    split = any(axes is not None for axes in jax.typeof(array).sharding.spec)
    return jax.sharding.reshard(array, PartitionSpec()) if split else array


def vector_dtype(leaves: Sequence[Any]) -> jnp.dtype:
    """Returns the widest of the leaves' dtypes, and at least float32."""
    return jnp.result_type(jnp.float32, *leaves)


def ravel(arrays: Sequence[jax.Array], dtype: jnp.dtype) -> jax.Array:
    """Joins the entries of some arrays."""
    return jnp.concatenate([replicate(array).astype(dtype).ravel() for array in arrays])


def split(vector: jax.Array, like: Sequence[Any]) -> list[jax.Array]:
    """Cuts a vector into arrays with the shapes of `like`."""
    ends = list(itertools.accumulate(array.size for array in like))
    parts = jnp.split(vector, ends[:-1])
    return [part.reshape(array.shape) for part, array in zip(parts, like, strict=True)]


def unravel(vector: jax.Array, like: Sequence[Any]) -> list[jax.Array]:
    """Undoes `ravel`: the arrays have the shapes, dtypes and explicit shardings of `like`."""

    def restore(part: jax.Array, kind: Any) -> jax.Array:
        part = part.astype(kind.dtype)
        explicit = kind.sharding.mesh.explicit_axes
        return jax.sharding.reshard(part, kind.sharding) if explicit else part

    return list(map(restore, split(vector, like), map(jax.typeof, like)))
