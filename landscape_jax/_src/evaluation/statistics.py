"""Running statistics for the points of a slice, measured on a whole data set."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.trees import PyTree, wide_dtype
from landscape_jax._src.evaluation import batch_norm, sizing
from landscape_jax._src.evaluation.batch_norm import BatchFn
from landscape_jax._src.evaluation.data import Dataset
from landscape_jax._src.evaluation.sweep import Sweep
from landscape_jax._src.leaves import put, take
from landscape_jax._src.projections.projection import Projection

_FLOOR = 1e-6  # Of a layer's mean variance. It gives a dead channel a finite ratio of variances.
_SETTLED = 1e-5  # A change in the statistics, in standard deviations, that float32 cannot tell.


class Statistics:
    """Maps the weights of a projection's points to running statistics for them.

    Without `repair`, they are the moments of each layer's input. With it, they are those at which
    the layer's normalized input has a blend of the means, and of the log variances, that it has in
    the anchors. So each anchor keeps its own statistics, whatever the data. That is REPAIR (Jordan
    et al., arXiv:2211.08403), with variances blended geometrically so that they stay positive.

    Attributes:
        like: The shape and dtype of one point's statistics.
        sweep: The pass that measures moments.
    """

    def __init__(
        self,
        loss_fn: BatchFn,
        update_fn: BatchFn | None,
        projection: Projection,
        dataset: Dataset,
        repair: bool,
        make_sweep: Callable[..., Sweep],
    ):
        params, self._projection, self._repair = projection.basis[0], projection, repair
        self._layers = batch_norm.layer_channels(params)
        leaves = take(params, batch_norm.statistic_indices(params))
        rows = lambda count: (count, self._layers[-1].stop)
        self.like = jax.ShapeDtypeStruct(rows(2), jnp.result_type(*map(wide_dtype, leaves)))

        def measure(batch: PyTree, moving: list[jax.Array], extras: list[jax.Array]) -> jax.Array:
            network, (is_given, given, correction) = put(params, projection.moving, moving), extras
            if update_fn is not None:
                return batch_norm.moments_from_update(update_fn, network, batch)
            choose = lambda channels, moments: jnp.where(
                is_given, given[:, channels], _corrected(moments, correction[:, channels], jnp)
            )
            return batch_norm.moments_from_loss(loss_fn, network, batch, choose)

        flag, correction = jax.ShapeDtypeStruct((), bool), self.like.update(shape=rows(3))
        split = _keep_whole if update_fn else _split
        self.sweep = make_sweep(measure, [flag, self.like, correction], dataset, split)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Returns the statistics at some points, as (points, 2, channels).

        A layer's input depends on the statistics before it. One batch settles them all in turn.
        Over several, each pass uses the last one's statistics, and settles at least one more layer.
        """
        correction, statistics = (
            self._correction(weights),
            np.zeros((len(weights), *self.like.shape)),
        )
        with np.errstate(all="ignore"):
            for done in range(1 if self.sweep.dataset.num_batches == 1 else len(self._layers)):
                extras = np.full(len(weights), done > 0), statistics, correction
                earlier, statistics = (
                    statistics,
                    _corrected(_pool(self.sweep(weights, extras)), correction, np),
                )
                scales = np.stack([np.sqrt(earlier[:, 1]), earlier[:, 1]], axis=1)
                if done and (np.abs(statistics - earlier) <= _SETTLED * scales).all():
                    break
        return statistics

    def _correction(self, weights: np.ndarray) -> np.ndarray:
        if not self._repair:
            return np.broadcast_to([[0.0], [1], [0]], (len(weights), 3, self.like.shape[1]))
        (shifts, log_ratios, floor), weights = self._anchors, weights[:, : len(self._anchors[0])]
        rows = weights @ shifts, np.exp(weights @ log_ratios), floor
        return np.stack(np.broadcast_arrays(*rows), axis=1)

    @functools.cached_property
    def _anchors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each anchor's normalized means and negated log variances on the data, and the floor."""
        basis, count = self._projection.basis, len(self._projection.anchors)
        stored = np.stack([batch_norm.stored_statistics(tree) for tree in basis[:count]])
        extras = np.ones(count, bool), stored, np.ones((count, 3, stored.shape[-1]))
        mean, variance, gain = _pool(self.sweep(np.eye(count, len(basis)), extras)).swapaxes(0, 1)
        own_mean, own_variance = stored.swapaxes(0, 1) * gain
        floor = np.full(stored.shape[-1], np.finfo(self.like.dtype).tiny)
        for channels in self._layers:
            floor[channels] += _FLOOR * own_variance[:, channels].mean()
        spread = own_variance + floor
        return (mean - own_mean) / np.sqrt(spread), np.log(spread / (variance + floor)), floor


def _corrected(moments: Any, correction: Any, xp: Any) -> Any:
    """Returns the statistics under which an input has the mean `shift` and variance `1 / ratio`."""
    mean, variance, gain = xp.moveaxis(moments, -2, 0)
    shift, ratio, floor = xp.moveaxis(correction, -2, 0)
    spread = ratio * (variance + floor)
    rows = mean - shift * xp.sqrt(spread), xp.maximum(spread - floor, 0)
    return xp.stack([row / gain for row in rows], axis=-2)


def _pool(batches: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
    """Returns the moments of all examples, from those of each batch and its size."""
    mean: Any = 0.0
    variance, total = mean, 0
    for moments, size in batches:
        total += size
        share, shift = size / total, moments[:, 0] - mean
        mean = mean + share * shift
        variance = (1 - share) * (variance + share * shift**2) + share * moments[:, 1]
    return np.stack([mean, variance, moments[:, 2]], axis=1)


def _split(dataset: Dataset, trace_on: sizing.TraceOn) -> None:
    """Keeps the data whole wherever it fits, since batches cost a pass for each layer."""
    if dataset.examples is None:
        return
    program = trace_on(dataset.head(dataset.examples))[0].program
    roomy = dataset.batch_size is None and 2 * sizing.peak_bytes(program) < sizing.device_bytes()
    if roomy or sizing.fits(program):
        dataset.batch_size = None
    else:
        dataset.batch_size = dataset.batch_size or sizing.batch_size_for(program, dataset.examples)


def _keep_whole(dataset: Dataset, trace_on: sizing.TraceOn) -> None:
    remedy = (
        "`update_fn` normalizes each batch by itself, so it must see all its examples at once. "
        "Pass a sample of them as `train_data`."
    )
    if dataset.examples is not None:
        sizing.require_room(trace_on(dataset.head(dataset.examples))[0].program, remedy)
        dataset.batch_size = None
    elif dataset.num_batches > 1:
        raise ValueError(remedy)
