"""The Hessian of a mean loss over a data set, as a product with flat vectors."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr.traced import Traced, trace
from _lossax.trees import Mask, PyTree, resolve_mask, wide_dtype
from landscape_jax._src.evaluation.data import Dataset, LossFn, signature
from landscape_jax._src.evaluation.hoisting import Hoisted, hoist
from landscape_jax._src.evaluation.objective import as_metrics
from landscape_jax._src.evaluation.sizing import fits, split
from landscape_jax._src.leaves import put, take, weight_indices, zero_direction

# A batch's program, its inputs, and the results of its forward and backward passes.
_Prepared: TypeAlias = tuple[Traced, Any, list[jax.Array]]


class HessianOptions(TypedDict, total=False):
    """`batches` and `batch_size` as in `evaluate`; `mask` picks leaves, as in optax."""

    batches: Iterable[PyTree] | None
    batch_size: int | None
    mask: Mask | None


class Hessian:
    """Multiplies a vector by the Hessian with respect to the weights, in float32 or wider."""

    def __init__(self, loss_fn: LossFn, params: PyTree, data: PyTree, options: HessianOptions):
        if unknown := options.keys() - HessianOptions.__optional_keys__:
            raise TypeError(f"Unknown options {sorted(unknown)}; use batches, batch_size or mask.")
        mask = options.get("mask")
        flags = jax.tree.leaves(resolve_mask(True if mask is None else mask, params))
        self._indices = [i for i in weight_indices(params) if flags[i]]
        self._weights = [jnp.asarray(x, wide_dtype(x)) for x in take(params, self._indices)]
        self.size = sum(leaf.size for leaf in self._weights)
        if not self.size:
            raise ValueError("`params` and `mask` leave no floating leaf to differentiate.")
        self._vector = jax.ShapeDtypeStruct((self.size,), jnp.result_type(*self._weights))
        self._params, self._metrics = params, as_metrics(loss_fn)
        self._dataset = Dataset(data, options.get("batches"), options.get("batch_size"))
        self._traces: dict[Any, tuple[Traced, list[Any]]] = {}
        self._kept: list[tuple[_Prepared, int]] = []
        self._keeps = self._dataset.num_batches == 1
        if self._dataset.unsplit_count is not None:
            self._split()

    def __call__(self, vector: jax.Array) -> jax.Array:
        mean, examples = vector, 0
        for prepared, size in self._kept or self._prepare():
            product = _multiply(*prepared, vector)
            examples += size
            mean = _average(mean, product, size / examples) if examples > size else product
            if not self._keeps:  # Waiting keeps the batches from piling up on the device.
                mean.block_until_ready()
        return mean

    def signs(self, key: jax.Array, index: int) -> jax.Array:
        """Returns the `index`-th random vector of ±1."""
        return _draw(jax.random.rademacher, self._vector, key, index)

    def noise(self, key: jax.Array, index: int) -> jax.Array:
        """Returns a Gaussian vector, which unlike signs is orthogonal to no eigenvector."""
        return _draw(jax.random.normal, self._vector, key, index)

    def as_direction(self, vector: jax.Array) -> PyTree:
        """Shapes a flat vector like the parameters."""
        return put(zero_direction(self._params), self._indices, _unravel(vector, self._weights))

    def _split(self) -> None:
        """Chooses a batch size. Batches that all fit in memory keep their passes."""
        whole, _ = self._trace(self._dataset.first())
        self._keeps = fits(whole.program)
        loss = lambda batch: trace(lambda b, w: self._loss(w, b), batch, self._weights)
        split(self._dataset, loss, whole.program)

    def _prepare(self) -> Iterator[tuple[_Prepared, int]]:
        kept = []
        for batch, size in self._dataset:
            traced, consts = self._trace(batch)
            inputs = consts, self._weights, jax.device_put(batch)
            prepared = traced, inputs, _primal_products(traced, inputs)
            if self._keeps:
                kept.append((prepared, size))
            yield prepared, size
        self._kept = kept

    def _trace(self, batch: PyTree) -> tuple[Traced, list[Any]]:
        if (key := signature(batch)) not in self._traces:
            # TensorFloat-32 would make the operator asymmetric at the third digit.
            with jax.default_matmul_precision("highest"):
                traced, consts = trace(self._product, self._weights, batch, self._vector)
            self._traces[key] = traced, jax.device_put(consts)
        return self._traces[key]

    def _loss(self, weights: list[jax.Array], batch: PyTree) -> jax.Array:
        metrics = self._metrics(put(self._params, self._indices, weights), batch)
        if "loss" not in metrics:
            raise ValueError(f"`loss_fn` must name one metric 'loss'; got {list(metrics)}.")
        return metrics["loss"]

    def _product(self, weights: list[jax.Array], batch: PyTree, vector: jax.Array) -> jax.Array:
        gradient = lambda at: jax.grad(self._loss)(at, batch)
        _, leaves = jax.jvp(gradient, (weights,), (_unravel(vector, weights),))
        return jnp.concatenate([_unsharded(leaf).ravel() for leaf in leaves])


def _plan(traced: Traced) -> Hoisted:
    return hoist(traced.program, [], traced.program.invars[-1:])


@functools.partial(jax.jit, static_argnums=0)
def _primal_products(traced: Traced, inputs: Any) -> list[jax.Array]:
    """The forward and backward passes, which are the same for every vector."""
    return jaxpr.run(_plan(traced).fixed, [*jax.tree.leaves(inputs), None])


@functools.partial(jax.jit, static_argnums=0)
def _multiply(traced: Traced, inputs: Any, fixed: list[jax.Array], vector: jax.Array) -> jax.Array:
    return jaxpr.run(_plan(traced).point, [*jax.tree.leaves(inputs), vector, *fixed])[0]


@jax.jit
def _average(mean: jax.Array, new: jax.Array, share: float) -> jax.Array:
    return mean + share * (new - mean)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(sample: Any, like: jax.ShapeDtypeStruct, key: jax.Array, index: int) -> jax.Array:
    return sample(jax.random.fold_in(key, index), like.shape, like.dtype)


@jax.jit
def _unravel(vector: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
    parts = jnp.split(vector, list(itertools.accumulate(np.size(leaf) for leaf in like[:-1])))
    # Adding zeros gives each part its leaf's sharding.
    return [
        part.reshape(leaf.shape).astype(leaf.dtype) + jnp.zeros_like(leaf)
        for part, leaf in zip(parts, like, strict=True)
    ]


def _unsharded(leaf: jax.Array) -> jax.Array:
    explicit = any(jax.typeof(leaf).sharding.spec)
    return jax.sharding.reshard(leaf, jax.sharding.PartitionSpec()) if explicit else leaf
