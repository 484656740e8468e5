"""A loss over a data set at any points of a projection."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import jaxpr
from _lossax.checks import check_count
from _lossax.io.fingerprints import fingerprint
from _lossax.jaxpr.traced import trace
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, is_inexact, is_key, named_leaves, wide_dtype
from landscape_jax._src.evaluation import batch_norm, sizing
from landscape_jax._src.evaluation.batch_norm import BatchFn, statistic_indices, with_statistics
from landscape_jax._src.evaluation.data import Dataset, LossFn, with_batch
from landscape_jax._src.evaluation.statistics import Statistics
from landscape_jax._src.evaluation.sweep import Sweep
from landscape_jax._src.leaves import placed_like, put, take
from landscape_jax._src.projections.projection import Projection, differing_leaves

Policy: TypeAlias = Literal["repair", "recompute", "interpolate", "fixed", "batch"]
_MEASURED = "repair", "recompute"


class Options(TypedDict, total=False):
    """How to read the data and run the model. `evaluate` describes each entry."""

    batches: Iterable[PyTree] | None
    batch_size: int | None
    batch_norm: Policy | None
    train_data: PyTree
    update_fn: BatchFn | None
    precision: str | None
    chunk_size: int | None
    devices: Sequence[Any] | None


class Evaluator:
    """Maps rows of coordinates to each metric's value on the data.

    Attributes:
        names: The metrics, of which the first is the loss.
        policy: The batch-norm policy, or `None` for a model without running statistics.
        capacity: The number of points that share one pass over the data.
        workers: The number of devices or threads that take points.
    """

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
        model, metrics, update_fn = (
            projection.basis[0],
            as_metrics(loss_fn),
            options.get("update_fn"),
        )
        statistics = statistic_indices(model)
        self._loss_fn, self._data, self._options = loss_fn, data, options
        self.policy = _policy(projection, statistics, options)
        if self.policy != "interpolate":
            moving = tuple(i for i in projection.moving if i not in statistics)
            projection = dataclasses.replace(projection, moving=moving)
        self._projection = projection
        dataset = Dataset(data, options.get("batches"), options.get("batch_size"))
        _check_carried_leaves(metrics, projection, dataset.first())
        if self.policy in (*_MEASURED, "batch"):
            metrics = _traced_once(metrics, model, [*projection.moving, *statistics])

        def make_sweep(fn: Callable[..., PyTree], *arguments: Any) -> Sweep:
            def precise(*inputs: Any) -> PyTree:
                with jax.default_matmul_precision(options.get("precision", "highest")):
                    return fn(*inputs)

            basis, devices = projection.moving_basis(), options.get("devices")
            return Sweep(precise, basis, *arguments, chunk_size=chunk_size, devices=devices)

        def score(batch: PyTree, leaves: list[jax.Array], extras: list[jax.Array]) -> PyTree:
            params = put(model, projection.moving, leaves)
            if self.policy == "batch":
                params = batch_norm.as_in_training(metrics, update_fn, params, batch)
            return metrics(with_statistics(params, extras[0]) if extras else params, batch)

        self._statistics = None
        if self.policy in _MEASURED:
            train_data, repair = options.get("train_data"), self.policy == "repair"
            sample = (
                dataset.copy()
                if train_data is None
                else Dataset(train_data, None, dataset.batch_size)
            )
            self._statistics = Statistics(
                metrics, update_fn, projection, sample, repair, make_sweep
            )
        extras = [self._statistics.like] if self._statistics else []
        self._score = make_sweep(score, extras, dataset, sizing.split)
        self._sweeps = [self._score, *([self._statistics.sweep] if self._statistics else [])]
        self.names: list[str] = list(self._score.traced.shapes)
        self.capacity = min(sweep.capacity for sweep in self._sweeps)
        self.workers = self._score.workers
        if not statistics and "fixed" not in (projection.batch_norm, options.get("batch_norm")):
            _check_no_hidden_statistics(self._score)

    @property
    def settings(self) -> dict[str, Any]:
        """The choices that affect the values."""
        settings = {"batch_norm": self.policy, "batch_size": self._score.dataset.batch_size}
        settings["precision"] = self._options.get("precision", "highest")
        if self._statistics:
            given = self._options.get("train_data") is not None
            settings["statistics_from"] = "train_data" if given else "data"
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
        if not self._statistics:
            return params
        (measured,) = self._statistics(self._projection.weights_at(point[None]))
        indices = statistic_indices(params)
        pairs = zip(
            *(take(x, indices) for x in (with_statistics(params, measured), params)), strict=True
        )
        return put(params, indices, [placed_like(x.astype(old.dtype), old) for x, old in pairs])

    def at(self, params: PyTree) -> dict[str, float]:
        """Returns each metric for a network off the slice."""
        projection, options = self._projection, self._options
        if self.policy in ("repair", None):  # It is an anchor of its own.
            options = options | Options(batch_norm="fixed", train_data=None, update_fn=None)
        # The same number of basis trees and, mostly, of moving leaves: no new compilation.
        count = len(projection.basis)
        moving = {*projection.moving, *differing_leaves([projection.basis[0], params])}
        single = dataclasses.replace(
            projection,
            basis=(params,) * count,
            weights=lambda *_: tuple(np.eye(count, 1)),
            moving=tuple(sorted(moving)),
        )
        origin = np.zeros((1, len(projection.axes)))
        values = Evaluator(self._loss_fn, single, self._data, options)(origin)
        return {name: value.item() for name, value in values.items()}

    def fingerprints(self) -> dict[str, str]:
        """Returns hashes of everything that the values depend on. It reads all the data."""
        projection, statistics = self._projection, statistic_indices(self._projection.basis[0])
        stored = [take(tree, statistics) for tree in projection.basis]
        return {
            "grid": fingerprint(projection.kind, projection.axes),
            "data": fingerprint([sweep.dataset.fingerprint() for sweep in self._sweeps]),
            "model": fingerprint(projection.moving_basis(), stored),
            "batch_norm": str(self.policy),
            "loss": fingerprint([(sweep.traced, sweep.consts) for sweep in self._sweeps]),
        }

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
                    "Narrow the `span`, or use `batch_norm='repair'`."
                )

    def _means(self, weights: np.ndarray, advance: Callable[[float], Any]) -> dict[str, np.ndarray]:
        extras = [self._statistics(weights)] if self._statistics else []
        sums, examples = {name: np.zeros(len(weights)) for name in self.names}, 0
        for values, size in self._score(weights, extras):
            with np.errstate(invalid="ignore"):
                sums = {name: sums[name] + size * values[name] for name in sums}
            examples += size
            advance(len(weights) / self._score.dataset.num_batches)
        return {name: total / examples for name, total in sums.items()}


def as_metrics(loss_fn: LossFn) -> Callable[[PyTree, PyTree], dict[str, jax.Array]]:
    """Returns `loss_fn` as a function to named scalars: "loss" first, and then in their order."""
    # `jit` would sort the names. Only its wrapper is dropped; the whole is compiled anyway.
    while isinstance(loss_fn, jax.stages.Wrapped) and hasattr(loss_fn, "__wrapped__"):
        loss_fn = loss_fn.__wrapped__

    def metrics(params: PyTree, batch: PyTree) -> dict[str, jax.Array]:
        result = with_batch(loss_fn)(params, batch)
        named = dict(result) if isinstance(result, Mapping) else {"loss": result}
        is_scalar = lambda x: isinstance(x, float | int) or getattr(x, "shape", None) == ()
        if not named or not all(isinstance(k, str) and is_scalar(v) for k, v in named.items()):
            raise ValueError(
                "`loss_fn` must return a scalar mean over the batch, or a dict of named ones; got "
                f"shapes {jax.tree.map(np.shape, result)}."
            )
        if any(map(jnp.iscomplexobj, named.values())):
            raise ValueError("`loss_fn` must return real numbers. Take the real part, or `abs`.")
        ordered = sorted(named.items(), key=lambda item: item[0] != "loss")
        return collections.OrderedDict((k, jnp.asarray(v, wide_dtype(v))) for k, v in ordered)

    return metrics


def _traced_once(metrics: BatchFn, model: PyTree, indices: list[int]) -> BatchFn:
    """Lets measuring and scoring share a trace, for networks that differ from `model` there."""
    cached = jax.jit(lambda leaves, batch: metrics(put(model, indices, leaves), batch))
    return lambda params, batch: cached(take(params, indices), batch)


def _policy(projection: Projection, statistics: list[int], options: Options) -> str | None:
    asked = options.get("batch_norm")
    if asked not in (None, *get_args(Policy)):
        raise ValueError(f"`batch_norm` must be one of {get_args(Policy)}; got {asked!r}.")
    measuring = options.get("train_data") is not None or options.get("update_fn") is not None
    if not statistics and (measuring or asked in (*_MEASURED, "batch")):
        raise ValueError(
            "The trees hold no batch-norm statistics to measure. Build the projection from Linen's "
            "whole variables, from `nnx.state(model)`, or from a pair of weights and state; or "
            "leave out the batch-norm options."
        )
    if not statistics:
        return None
    policy = asked or ("repair" if measuring else projection.batch_norm)
    if policy not in _MEASURED and options.get("train_data") is not None:
        raise ValueError(f"`train_data` serves the policies {_MEASURED}, not {policy!r}.")
    return policy


def _check_no_hidden_statistics(score: Sweep) -> None:
    num_arrays = len(jax.tree.leaves(score.dataset.first()))
    if batch_norm.closes_over_statistics(score.traced.program, len(score.consts), num_arrays):
        raise ValueError(
            "The loss closes over batch-norm statistics, so every network would run with the same "
            "ones. Build the projection from trees that hold them, such as Linen's whole "
            "variables. If the networks do share them, pass `batch_norm='fixed'`."
        )


def _check_carried_leaves(metrics: BatchFn, projection: Projection, batch: PyTree) -> None:
    """Refuses anchors that differ in an integer that the loss reads, since it cannot be blended."""
    model, *others = projection.basis[: len(projection.anchors)]
    leaves = named_leaves(model)
    differing = [
        i
        for i, (_, leaf) in enumerate(leaves)
        if (hasattr(leaf, "dtype") or type(leaf) is int) and not (is_inexact(leaf) or is_key(leaf))
        if any(not np.array_equal(to_numpy(leaf), to_numpy(*take(x, [i]))) for x in others)
    ]
    if not differing:
        return
    run = lambda values, batch: metrics(put(model, differing, values), batch)
    traced, consts = trace(run, take(model, differing), batch)
    used = {var for eqn in traced.program.eqns for var in jaxpr.variables(eqn.invars)}
    for i, var in zip(differing, traced.program.invars[len(consts) :], strict=False):
        if var in used:
            raise ValueError(
                f"The networks differ in {leaves[i][0]}, which the loss reads, but only floating "
                "leaves can be blended. Convert it to floats, or give them all the same value."
            )
