"""The mean of a loss over a data set at any points of a projection."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.checks import check_count
from _lossax.jaxpr.traced import digest
from _lossax.trees import PyTree, named_leaves, wide_dtype
from landscape_jax._src.evaluation.batch_norm import (
    POLICIES,
    Policy,
    moments_from_loss,
    moments_from_update,
    pool,
    statistic_indices,
)
from landscape_jax._src.evaluation.data import Dataset, LossFn, with_batch
from landscape_jax._src.evaluation.sweep import Sweep
from landscape_jax._src.leaves import placed_like, put, take
from landscape_jax._src.projections.projection import Projection, differing_leaves


class Options(TypedDict, total=False):
    """How to read the data and run the model. `evaluate` describes each entry."""

    batches: Iterable[PyTree] | None
    batch_size: int | None
    batch_norm: Policy | None
    train_data: PyTree
    update_fn: Callable[[PyTree, PyTree], PyTree] | None
    chunk_size: int | None
    devices: Sequence[Any] | None


class Evaluator:
    """Maps rows of coordinates to each metric's mean over the data."""

    def __init__(self, loss_fn: LossFn, projection: Projection, data: PyTree, options: Options):
        if not isinstance(projection, Projection):
            raise TypeError(
                "`projection` must come from a function such as `line` or `random_plane`; got "
                f"{type(projection).__name__}."
            )
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"Unknown options {sorted(unknown)}; see `evaluate` for the list.")
        if (chunk_size := options.get("chunk_size")) is not None:
            check_count("chunk_size", chunk_size)
        self._arguments = loss_fn, projection, data, options
        model = projection.basis[0]
        statistics = statistic_indices(model)
        self.policy = _policy(projection, statistics, options)
        if self.policy != "interpolate":
            moving = tuple(i for i in projection.moving if i not in statistics)
            projection = dataclasses.replace(projection, moving=moving)
        self._projection = projection
        self._datasets = [Dataset(data, options.get("batches"), options.get("batch_size"))]

        metrics, update_fn = as_metrics(loss_fn), options.get("update_fn")
        moments = moments_from_update(update_fn) if update_fn else moments_from_loss(metrics)

        def measure(batch: PyTree, leaves: list[jax.Array], _: Any) -> list[jax.Array]:
            return moments(put(model, projection.moving, leaves), batch)

        def score(batch: PyTree, leaves: list[jax.Array], measured: list[jax.Array]) -> PyTree:
            if self.policy == "batch":
                measured = measure(batch, leaves, None)
            params = put(model, projection.moving, leaves)
            return metrics(put(params, statistics, measured) if measured else params, batch)

        def sweep(fn: Callable[..., PyTree], extras: list[Any], dataset: Dataset) -> Sweep:
            basis = projection.moving_basis()
            return Sweep(fn, basis, extras, dataset, chunk_size, options.get("devices"))

        stored = take(model, statistics if self.policy == "recompute" else [])
        extras = [jax.ShapeDtypeStruct(np.shape(x), wide_dtype(x)) for x in stored]
        self._sweeps = [sweep(score, extras, self._datasets[0])]
        if self.policy == "recompute":
            train_data, batches = options.get("train_data"), options.get("batches")
            source = (data, batches) if train_data is None else (train_data, None)
            self._datasets.append(Dataset(*source, options.get("batch_size")))
            self._sweeps.append(sweep(measure, [], self._datasets[-1]))
        self.names: list[str] = sorted(self._sweeps[0].traced.shapes, key=lambda n: n != "loss")
        self.capacity = min(sweep.capacity for sweep in self._sweeps)

    @property
    def settings(self) -> dict[str, Any]:
        """The choices that affect the values."""
        settings = {"batch_norm": self.policy, "batch_size": self._datasets[0].batch_size}
        if self.policy == "recompute":
            given = self._arguments[-1].get("train_data") is not None
            settings["statistics_from"] = "train_data" if given else "data"
            settings["statistics_batch_size"] = self._datasets[1].batch_size
        return settings

    def __call__(
        self, points: np.ndarray, advance: Callable[[float], Any] = lambda _: None
    ) -> dict[str, np.ndarray]:
        """Returns each metric at the points; `advance` hears of each fraction of them done."""
        weights = self._projection.weights_at(points)
        self.check_variances(points)
        starts = range(0, len(points), self.capacity)
        blocks = [self._means(weights[start : start + self.capacity], advance) for start in starts]
        return {name: np.concatenate([block[name] for block in blocks]) for name in self.names}

    def network_at(self, point: np.ndarray) -> PyTree:
        """Returns the parameters at a point, with the running statistics that the policy gives."""
        self.check_variances(point[None])
        params = self._projection.params_at(*point)
        if self.policy != "recompute":
            return params
        indices = statistic_indices(params)
        measured = pool(self._sweeps[1](self._projection.weights_at(point[None])))
        pairs = zip(measured, take(params, indices), strict=True)
        return put(params, indices, [placed_like(x[0].astype(old.dtype), old) for x, old in pairs])

    def at(self, params: PyTree) -> dict[str, float]:
        """Returns each metric for a network off the slice, with its own running statistics."""
        loss_fn, projection, data, options = self._arguments
        # The same number of basis trees and, mostly, of moving leaves: no new compilation.
        count = len(projection.basis)
        moving = {*projection.moving, *differing_leaves([projection.basis[0], params])}
        single = dataclasses.replace(
            projection,
            basis=(params,) * count,
            weights=lambda *_: tuple(np.eye(count, 1)),
            moving=tuple(sorted(moving)),
        )
        values = Evaluator(loss_fn, single, data, options)(np.zeros((1, len(projection.axes))))
        return {name: value.item() for name, value in values.items()}

    def fingerprint(self) -> str:
        """Returns a hash of everything that the values depend on. It reads all the data."""
        programs = [(sweep.traced.describe(), sweep.consts) for sweep in self._sweeps]
        data = [digest(batch) for dataset in self._datasets for batch, _ in dataset]
        projection = self._projection
        return digest((programs, data, projection.moving_basis(), projection.axes, projection.kind))

    def check_variances(self, points: np.ndarray) -> None:
        """Refuses points at which an interpolated variance would be negative."""
        if self.policy != "interpolate":
            return
        basis, weights = self._projection.basis, self._projection.weights_at(points)
        names = [name for name, _ in named_leaves(basis[0])]
        for i in statistic_indices(basis[0])[1::2]:
            variances = np.stack([np.ravel(take(tree, [i])[0]) for tree in basis]).astype(float)
            if (lowest := (weights @ variances).min(axis=1)).min() < 0:
                raise ValueError(
                    f"The interpolated {names[i]} is negative at {points[lowest.argmin()]}. "
                    "Narrow the `span`, or use `batch_norm='recompute'`."
                )

    def _means(self, weights: np.ndarray, advance: Callable[[float], Any]) -> dict[str, np.ndarray]:
        statistics = pool(self._sweeps[1](weights)) if self.policy == "recompute" else []
        sums, examples = {name: np.zeros(len(weights)) for name in self.names}, 0
        for values, size in self._sweeps[0](weights, statistics):
            with np.errstate(invalid="ignore"):
                sums = {name: sums[name] + size * values[name] for name in sums}
            examples += size
            advance(len(weights) / self._datasets[0].num_batches)
        return {name: total / examples for name, total in sums.items()}


def as_metrics(loss_fn: LossFn) -> Callable[[PyTree, PyTree], dict[str, jax.Array]]:
    """Returns `loss_fn` as a function to named scalars."""

    def metrics(params: PyTree, batch: PyTree) -> dict[str, jax.Array]:
        result = with_batch(loss_fn)(params, batch)
        named = dict(result) if isinstance(result, Mapping) else {"loss": result}
        is_scalar = lambda x: isinstance(x, float | int) or getattr(x, "shape", None) == ()
        if not named or not all(isinstance(k, str) and is_scalar(v) for k, v in named.items()):
            raise ValueError(
                "`loss_fn` must return a scalar mean over the batch, or a dict of named ones; got "
                f"shapes {jax.tree.map(np.shape, result)}."
            )
        return {name: jnp.asarray(value, wide_dtype(value)) for name, value in named.items()}

    return metrics


def _policy(projection: Projection, statistics: list[int], options: Options) -> str | None:
    """Returns the batch-norm policy, or `None` for a model without running statistics."""
    asked = options.get("batch_norm")
    if asked not in (None, *POLICIES):
        raise ValueError(f"`batch_norm` must be one of {POLICIES}; got {asked!r}.")
    measuring = options.get("train_data") is not None or options.get("update_fn") is not None
    if not statistics and (measuring or asked in ("recompute", "batch")):
        raise ValueError(
            "The trees hold no batch-norm statistics to measure. Build the projection from Linen's "
            "whole variables, or from `nnx.state(model)`; or leave out the batch-norm options."
        )
    if not statistics:
        return None
    policy = asked or ("recompute" if measuring else projection.batch_norm)
    if policy != "recompute" and options.get("train_data") is not None:
        raise ValueError(f"`train_data` serves `batch_norm='recompute'`, not {policy!r}.")
    return policy
