"""A least-squares support vector machine with a Gaussian kernel, solved on the accelerator.

It fits ±1 targets, one class against the rest, by kernel ridge regression. Block coordinate descent
recomputes the kernel's rows as it needs them, so memory grows only with the features.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK = 2500


class Machine(NamedTuple):
    """The classifier's settings."""

    gamma: float  # The kernel is exp(-gamma d²), where d² is 1 on average between examples.
    ridge: float


@functools.partial(jax.jit, static_argnums=(3, 5))
def predict(
    train: jax.Array,
    labels: jax.Array,
    queries: jax.Array,
    classes: int,
    machine: Machine,
    passes: int = 8,
) -> jax.Array:
    """Fits on `train` and returns the class of each query."""
    count, size = len(train), min(_BLOCK, len(train))
    mean = train.mean(0, keepdims=True)
    scale = jnp.sqrt(machine.gamma / (2 * train.var(0).sum() + 1e-30))
    train, queries = (train - mean) * scale, (queries - mean) * scale
    lengths = jnp.sum(train**2, 1)[None]
    targets = 2 * jax.nn.one_hot(labels, classes) - 1
    targets -= targets.mean(0, keepdims=True)

    def kernel(x: jax.Array) -> jax.Array:
        return jnp.exp(2 * x @ train.T - jnp.sum(x**2, 1, keepdims=True) - lengths)

    apply = functools.partial(jnp.matmul, precision="highest")

    def solve_block(weights: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
        gram = kernel(train[rows])
        residual = targets[rows] - apply(gram, weights) - machine.ridge * weights[rows]
        # The extra damping leaves the solution alone, and outweighs a GPU's rounding of products.
        system = gram[:, rows] + (machine.ridge + 0.01) * jnp.eye(size)
        step = jax.scipy.linalg.solve(system, residual, assume_a="pos")
        return weights.at[rows].add(step), None

    rng = np.random.default_rng(0)
    orders = [np.resize(rng.permutation(count), (-(-count // size), size)) for _ in range(passes)]
    weights, _ = jax.lax.scan(solve_block, jnp.zeros_like(targets), jnp.concatenate(orders))
    scores = jax.lax.map(lambda x: apply(kernel(x[None]), weights)[0], queries, batch_size=size)
    return jnp.where(jnp.isfinite(scores).all(), scores.argmax(1), -1)


def error(
    train: jax.Array,
    labels: np.ndarray,
    queries: jax.Array,
    truth: np.ndarray,
    machine: Machine,
    passes: int = 8,
) -> float:
    """The percentage of queries that are classified wrongly."""
    guesses = predict(train, labels, queries, int(labels.max()) + 1, machine, passes)
    return 100 * float(np.mean(np.asarray(guesses) != truth))


def tune(features: jax.Array, labels: np.ndarray, grid: Sequence[Machine], passes: int) -> Machine:
    """Returns the machine that is best on the last sixth of the examples."""
    cut = len(features) * 5 // 6
    split = features[:cut], labels[:cut], features[cut:], labels[cut:]
    return min(grid, key=lambda machine: error(*split, machine, passes))


@functools.partial(jax.jit, static_argnums=2)
def project(train: jax.Array, test: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Keeps the leading principal components, which makes the kernel cheap enough for a CPU."""
    _, vectors = jnp.linalg.eigh(jnp.cov(train[:10_000].T))
    return train @ vectors[:, -count:], test @ vectors[:, -count:]
