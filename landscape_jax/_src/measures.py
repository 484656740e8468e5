"""Numbers that summarize a surface: barriers, basin widths, and distances between functions."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from _lossax.checks import check_count, check_number
from _lossax.trees import PyTree, wide_dtype
from landscape_jax._src.evaluation.data import LossFn
from landscape_jax._src.evaluation.evaluate import evaluate
from landscape_jax._src.evaluation.objective import Evaluator, Options
from landscape_jax._src.projections.slices import along, line
from landscape_jax._src.surface import Barrier, Surface

_SCAN = 64  # Steps outward. A bump narrower than one is missed.
_BISECTIONS = 14  # With the scan, they find the edge to a millionth of `max_distance`.


class Basin(NamedTuple):
    """How far the loss stays low, in multiples of a direction; infinite if it never rose enough."""

    width: float  # The sum of the other two.
    forward: float
    backward: float


class FunctionalDistance(NamedTuple):
    """How differently two networks behave on the same examples."""

    distance: float  # The root mean square of the distance between their outputs.
    disagreement: float  # The share of examples on which they predict different classes.


def barrier(
    loss_fn: LossFn,
    a: PyTree,
    b: PyTree,
    data: PyTree = None,
    *,
    num: int = 25,
    metric: str | None = None,
    form: Literal["chord", "mean"] = "chord",
    **options: Unpack[Options],
) -> Barrier:
    """Returns how far the loss rises on the line between two networks; see `Surface.barrier`.

    `num` is odd, so that the grid holds the midpoint. The options are those of `evaluate`.

    Examples:
        >>> barrier(lambda w: (w**2 - 1) ** 2, -1.0, 1.0)
        Barrier(height=1.0, alpha=0.5, form='chord')
    """
    check_count("num", num, minimum=3)
    if num % 2 == 0:
        raise ValueError(f"`num` must be odd, so that the midpoint is on the grid; got {num}.")
    return evaluate(loss_fn, line(a, b, num=num), data, **options).barrier(metric, form=form)


def basin_width(
    loss_fn: LossFn,
    params: PyTree,
    direction: PyTree,
    data: PyTree = None,
    *,
    epsilon: float = 0.1,
    max_distance: float = 2.0,
    metric: str | None = None,
    **options: Unpack[Options],
) -> Basin:
    """Returns how far one can move along ±`direction` before the loss rises by `epsilon`.

    It scans `max_distance` in 64 steps to the first crossing, and bisects that step. A loss that
    is not finite counts as a crossing. The unit is the direction itself; one from
    `random_direction` makes widths comparable between networks whose filters differ in scale.
    `metric` picks one of several; by default "loss", or else the first.

    Examples:
        >>> round(basin_width(lambda w: w**2, 0.0, 1.0, epsilon=0.25).width, 4)
        1.0
    """
    for name, value in {"epsilon": epsilon, "max_distance": max_distance}.items():
        check_number(name, value, lambda x: 0 < x < math.inf, "a positive number")
    evaluator = Evaluator(loss_fn, along(params, direction), data, options)
    if (metric := metric or evaluator.names[0]) not in evaluator.names:
        raise ValueError(f"`metric` must be one of {evaluator.names}; got {metric!r}.")
    loss_at = lambda distances: evaluator(distances.reshape(-1, 1))[metric]
    if not math.isfinite(centre := loss_at(np.zeros(1)).item()):
        raise ValueError(f"The loss at `params` is {centre}, so they lie in no basin.")

    def crossed(distances: np.ndarray) -> np.ndarray:
        losses = loss_at(distances).reshape(distances.shape)
        return ~np.isfinite(losses) | (losses - centre >= epsilon)

    def radius(step: float) -> float:
        for distances in step * np.arange(1, _SCAN + 1).reshape(-1, 8):
            if (outside := distances[crossed(distances)]).size:
                ends = np.array([outside[0] - step, outside[0]])
                for _ in range(_BISECTIONS):
                    ends[int(crossed(ends.mean(keepdims=True)).item())] = ends.mean()
                return abs(float(ends.mean()))
        return math.inf

    forward, backward = radius(max_distance / _SCAN), radius(-max_distance / _SCAN)
    return Basin(forward + backward, forward, backward)


def functional_distance(
    apply_fn: Callable[[PyTree, PyTree], jax.Array],
    a: PyTree,
    b: PyTree,
    data: PyTree = None,
    *,
    logits: bool = True,
    **options: Unpack[Options],
) -> FunctionalDistance:
    """Compares two networks' predictions; both results are 0 for a permuted copy.

    Args:
        apply_fn: `apply_fn(params, batch)` returns outputs whose last axis is the class. A single
            output is the logit, or else the probability, of the second of two classes.
        a: One network, with its own running statistics.
        b: The other.
        data: The inputs, as in `evaluate`.
        logits: Whether to compare softmax probabilities, since logits can shift without effect.
        **options: Those of `evaluate`.
    """
    comparison = _comparison(apply_fn, {"b": b}, logits)
    evaluator = Evaluator(comparison, line(a, a), data, {"batch_norm": "fixed", **options})
    means = {name: values.item() for name, values in evaluator(np.zeros((1, 1))).items()}
    return FunctionalDistance(math.sqrt(means["distance from b"]), means["disagreement with b"])


def functional_profile(
    apply_fn: Callable[[PyTree, PyTree], jax.Array],
    a: PyTree,
    b: PyTree,
    data: PyTree = None,
    *,
    num: int = 25,
    logits: bool = True,
    **options: Unpack[Options],
) -> Surface:
    """Returns `functional_distance` between each point of a line and both of its ends.

    The metrics are "distance from a", "distance from b", "disagreement with a" and "disagreement
    with b". The ends get running statistics as the other points do, so each is at 0 from itself.
    """
    segment = line(a, b, num=num)
    networks = Evaluator(lambda *inputs: apply_fn(*inputs).real.mean(), segment, data, options)
    ends = {"a": networks.network_at(np.zeros(1)), "b": networks.network_at(np.ones(1))}
    surface = evaluate(_comparison(apply_fn, ends, logits), segment, data, **options)
    roots = {name: np.sqrt(surface[name]) for name in ("distance from a", "distance from b")}
    surface.values = roots | {k: v for k, v in surface.values.items() if k not in roots}
    return surface


def recompute_statistics(
    loss_fn: LossFn, params: PyTree, data: PyTree = None, **options: Unpack[Options]
) -> PyTree:
    """Returns `params` with the batch-norm statistics of the whole of `data`."""
    options["batch_norm"] = "recompute"
    return Evaluator(loss_fn, line(params, params), data, options).network_at(np.zeros(1))


def _comparison(
    apply_fn: Callable[[PyTree, PyTree], jax.Array], ends: dict[str, PyTree], logits: bool
) -> LossFn:
    """Returns batch means of squared distances, whose roots the caller takes after all batches."""

    def outputs(params: PyTree, batch: PyTree) -> jax.Array:
        result = jnp.asarray(apply_fn(params, batch))
        result = result.astype(wide_dtype(result)).reshape(*result.shape, *[1] * (result.ndim == 1))
        if logits and result.shape[-1] == 1:
            result = jnp.concatenate([jnp.zeros_like(result), result], axis=-1)
        return jax.nn.softmax(result) if logits else result

    def predicted(outputs: jax.Array) -> jax.Array:
        return outputs[..., 0].real > 0.5 if outputs.shape[-1] == 1 else outputs.real.argmax(-1)

    def compare(params: PyTree, batch: PyTree) -> dict[str, jax.Array]:
        ours, means = outputs(params, batch), {}
        for name, end in ends.items():
            theirs = outputs(end, batch)
            means[f"distance from {name}"] = jnp.square(jnp.abs(ours - theirs)).sum(-1).mean()
            means[f"disagreement with {name}"] = (predicted(ours) != predicted(theirs)).mean()
        return means

    return compare
