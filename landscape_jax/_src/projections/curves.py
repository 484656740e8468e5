"""Learning a curve of low loss between two networks."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.checks import check_count
from _lossax.jaxpr.traced import Traced, trace
from _lossax.trees import PyTree, wide_dtype
from landscape_jax._src.evaluation.batch_norm import BatchFn, as_in_training, statistic_indices
from landscape_jax._src.evaluation.data import Dataset, LossFn
from landscape_jax._src.evaluation.objective import as_metrics
from landscape_jax._src.leaves import put, take, weight_indices, zero_direction
from landscape_jax._src.projections.projection import Num, Projection, Span, blend
from landscape_jax._src.projections.slices import key_settings, line

# Of the distance between the ends, in each leaf. Bends end up about half that distance away.
_LEARNING_RATE = 0.03


def bezier(
    loss_fn: LossFn,
    a: PyTree,
    b: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    bends: int = 1,
    steps: int = 1000,
    batch_size: int = 128,
    optimizer: optax.GradientTransformation | None = None,
    update_fn: BatchFn | None = None,
    num: Num = 25,
    span: Span = (0, 1),
) -> Projection:
    """Learns a Bézier curve from `a` to `b` along which the loss stays low.

    With n = `bends` + 1, the curve is θ(t) = (1 − t) a + t b + Σₖ C(n, k) tᵏ (1 − t)ⁿ⁻ᵏ δₖ. It
    starts as the line, δ = 0. Each step draws a batch and a uniform t, and descends the loss at
    θ(t), so it costs about one training step. Batch norm uses each batch's statistics meanwhile.
    `.basis[2:]` holds the δₖ.

    Args:
        loss_fn: As in `evaluate`.
        a: One end.
        b: The other. Leaves on which the two agree never move.
        data: The training examples.
        key: Draws the batches and the points.
        bends: The number of control points between the ends.
        steps: The number of gradient steps. A curve needs about as many as its ends did.
        batch_size: The examples in each.
        optimizer: For the δₖ. By default Adam, with a cosine schedule whose rate in each leaf
            starts at 3% of the root mean square of `b − a`.
        update_fn: As in `evaluate`.
        num: The number of grid points.
        span: The range of t.

    Examples:
        >>> ring = lambda w: (w @ w - 1) ** 2
        >>> curve = bezier(ring, jnp.array([1.0, 0]), jnp.array([0, 1.0]), key=jax.random.key(0))
        >>> round(float(jnp.linalg.norm(curve.params_at(0.5))), 1)
        1.0

    References:
        Garipov et al., *Loss Surfaces, Mode Connectivity, and Fast Ensembling of DNNs*,
        arXiv:1802.10026.
    """
    for name, count in {"bends": bends, "steps": steps, "batch_size": batch_size}.items():
        check_count(name, count)
    segment, metrics = line(a, b, num=num, span=span), as_metrics(loss_fn)
    if not (moving := sorted(set(segment.moving).intersection(weight_indices(a)))):
        raise ValueError("`a` and `b` have the same weights, so there is no curve to learn.")
    ends = [[jnp.asarray(x, wide_dtype(x)) for x in take(tree, moving)] for tree in (a, b)]
    offsets = [[jnp.zeros_like(x) for x in ends[0]] for _ in range(bends)]
    tx = optax.with_extra_args_support(optimizer or _relative_adam(ends, steps))
    weights = functools.partial(_bernstein, bends + 1)

    def loss(offsets: Any, t: jax.Array, batch: PyTree) -> jax.Array:
        leaves = blend(jnp.stack(weights(t)), list(zip(*ends, *offsets, strict=True)))
        params = put(a, moving, leaves)
        if statistic_indices(params):
            params = as_in_training(metrics, update_fn, params, batch)
        return next(iter(metrics(params, batch).values()))

    def step(offsets: Any, state: Any, t: jax.Array, batch: PyTree) -> Any:
        value_fn = functools.partial(loss, t=t, batch=batch)
        # For a complex leaf, the direction of steepest ascent is the gradient's conjugate.
        grads = jax.tree.map(jnp.conj, jax.grad(value_fn)(offsets))
        updates, state = tx.update(grads, state, offsets, value_fn=value_fn)
        return optax.apply_updates(offsets, updates), state

    dataset = Dataset(data, None, None if data is None else batch_size)
    rng, state = np.random.default_rng(np.asarray(jax.random.key_data(key))), tx.init(offsets)
    traced, consts = trace(step, offsets, state, np.float32(0), dataset.first())
    consts = jax.device_put(consts)
    for batch in itertools.islice(dataset.shuffled(rng), steps):
        offsets, state = _run(traced, consts, offsets, state, np.float32(rng.random()), batch)
    if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(offsets)):
        raise ValueError(
            "The curve's training diverged. Check that the loss and its gradient are finite on "
            "`line(a, b)`, or pass an `optimizer` with a lower rate."
        )
    return dataclasses.replace(
        segment,
        kind="bezier",
        labels=("t",),
        basis=(a, b, *(put(zero_direction(a), moving, offset) for offset in offsets)),
        weights=weights,
        settings=key_settings(key) | {"bends": bends, "steps": steps},
    )


def _bernstein(degree: int, t: Any) -> tuple[Any, ...]:
    inner = (math.comb(degree, k) * t**k * (1 - t) ** (degree - k) for k in range(1, degree))
    return 1 - t, t, *inner


def _relative_adam(ends: list[list[jax.Array]], steps: int) -> optax.GradientTransformation:
    scales = [jnp.sqrt(jnp.mean(jnp.abs(y - x) ** 2)) for x, y in zip(*ends, strict=True)]
    rescale = lambda updates, _: [list(map(jnp.multiply, bend, scales)) for bend in updates]
    # With Adam's usual epsilon, a loss in small units would not move the curve.
    adam = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps), eps=1e-16)
    return optax.chain(adam, optax.stateless(rescale))


@functools.partial(jax.jit, static_argnums=0)
def _run(traced: Traced, *operands: Any) -> Any:
    return traced(*operands)
