"""Many short runs of one optimizer at once, for final losses alone.

A race takes hundreds of runs of networks too small to fill an accelerator, so there they are
mapped with `jax.vmap`. Steps are as in the README: one jitted call, with a plain `value_fn`.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ....harness.batches import shuffled_rows
from ....models.tasks import Batch, Loss, PyTree, Task

Optimizer: TypeAlias = Callable[..., optax.GradientTransformation]
Hyper: TypeAlias = dict[str, jax.Array]

_MEASURE_BATCH = 250


class _Progress(NamedTuple):
    """One run's progress."""

    params: PyTree
    stats: PyTree
    opt_state: optax.OptState
    start: jax.Array  # The first batch's loss.
    peak: jax.Array  # The highest loss of any batch.


def runs_at_once() -> bool:
    """Whether a sweep's trials share one mapped program. A CPU takes them one by one."""
    return jax.default_backend() != "cpu"


def sweep(
    task: Task,
    optimizer: Optimizer,
    trials: Sequence[Mapping[str, float]],
    batch_size: int,
    *,
    measured: int = 10_000,
    trace: bool = False,
) -> dict[str, np.ndarray]:
    """Trains once for each trial, on the batches that the shared loop would use.

    Args:
        task: What to train.
        optimizer: A function from a trial's numbers to a transformation.
        trials: Each has ``steps`` and the optimizer's other arguments. It may also have ``seed``,
            and ``loss_scale``, which multiplies the loss that the optimizer sees.
        batch_size: Examples in a step.
        measured: The examples of each split on which the final loss is taken.
        trace: Only trace the step, and return NaNs.

    Returns:
        For each trial the ``start`` loss, the ``peak`` loss of any batch, and the final ``train``
        and ``test`` losses, which are NaN after divergence. ``seconds`` is the mean time of a
        step after the first, which compiles.
    """
    task.steps_per_epoch(batch_size)
    trials = [{"seed": 0, "loss_scale": 1.0, **trial} for trial in trials]
    hyper = {name: np.array([trial[name] for trial in trials], np.float32) for name in trials[0]}
    mapped = runs_at_once() and len(trials) > 1 and not trace
    start, step, measure = _programs(task.init, task.loss, optimizer, mapped, measured)
    if trace:
        first = {name: values[0] for name, values in hyper.items()}
        rows = np.zeros(batch_size, np.int32)
        step.trace(jax.eval_shape(start, first), first, rows, task.splits["train"], 0)
        return dict.fromkeys(
            ("start", "peak", "train", "test", "seconds"), np.full(len(trials), np.nan)
        )
    data = jax.device_put({name: task.splits[name] for name in ("train", "test")})

    def train(hyper: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        steps, count = int(hyper["steps"].max()), len(data["train"][0])
        orders = [shuffled_rows(int(s), count, batch_size, 0, steps) for s in hyper["seed"].flat]
        numbers = jax.device_put(hyper)
        run = start(numbers)
        # A loop on the host keeps convolutions fast on a CPU, and never waits for an accelerator.
        for index, rows in enumerate(np.stack(orders, axis=1) if mapped else orders[0]):
            run = step(run, numbers, rows, data["train"], index)
            if index == 0:
                jax.block_until_ready(run)
                started = time.perf_counter()
        jax.block_until_ready(run)
        seconds = np.full(hyper["steps"].shape, (time.perf_counter() - started) / max(steps - 1, 1))
        finals = {name: measure(run, split) for name, split in data.items()}
        return jax.device_get(finals | {"start": run.start, "peak": run.peak, "seconds": seconds})

    if mapped:
        return train(hyper)
    results = [train(jax.tree.map(lambda x, i=i: x[i, ...], hyper)) for i in range(len(trials))]
    return jax.tree.map(lambda *values: np.stack(values), *results)


@functools.lru_cache(maxsize=32)
def _programs(
    init: Any, loss: Loss, optimizer: Optimizer, mapped: bool, measured: int
) -> tuple[Any, Any, Any]:
    """Returns the jitted functions that start, advance and measure one run or, mapped, several."""

    def build(hyper: Hyper) -> tuple[optax.GradientTransformationExtraArgs, jax.Array]:
        own = {name: value for name, value in hyper.items() if name not in ("seed", "loss_scale")}
        key = jax.random.key(hyper["seed"].astype(jnp.uint32))
        return optax.with_extra_args_support(optimizer(**own)), key

    def start(hyper: Hyper) -> _Progress:
        tx, key = build(hyper)
        params, stats = init(key)
        return _Progress(params, stats, tx.init(params), jnp.zeros(()), jnp.zeros(()))

    def step(
        run: _Progress, hyper: Hyper, rows: jax.Array, data: Batch, index: jax.Array
    ) -> _Progress:
        tx, key = build(hyper)
        key = jax.random.fold_in(jax.random.fold_in(key, 2**31), index)
        batch = tuple(array[rows] for array in data)

        def objective(params: PyTree) -> tuple[jax.Array, Any]:
            metrics, stats = loss(params, run.stats, batch, key)
            return hyper["loss_scale"] * metrics["loss"], (metrics["loss"], stats)

        (_, (value, stats)), grads = jax.value_and_grad(objective, has_aux=True)(run.params)
        value_fn = lambda params: objective(params)[0]
        updates, opt_state = tx.update(grads, run.opt_state, run.params, value_fn=value_fn)
        after = optax.apply_updates(run.params, updates), stats, jnp.maximum(run.peak, value)
        # Mapped runs all go on until the longest ends; one that is over stays as it is.
        before = run.params, run.stats, run.peak
        params, stats, peak = optax.tree.where(index < hyper["steps"], after, before)
        return _Progress(params, stats, opt_state, jnp.where(index == 0, value, run.start), peak)

    def measure(run: _Progress, split: Batch) -> jax.Array:
        # Evenly spaced examples, so that all of a text is represented.
        total = len(split[0])
        size = min(total, measured, _MEASURE_BATCH)
        rows = np.linspace(0, total - 1, min(total, measured) // size * size).round().astype(int)
        on = lambda rows: loss(run.params, run.stats, tuple(x[rows] for x in split), None)
        return jax.lax.map(lambda rows: on(rows)[0]["loss"], rows.reshape(-1, size)).mean()

    if not mapped:
        return jax.jit(start), jax.jit(step, donate_argnums=0), jax.jit(measure)
    return (
        jax.jit(jax.vmap(start)),
        jax.jit(jax.vmap(step, (0, 0, 0, None, None)), donate_argnums=0),
        jax.jit(jax.vmap(measure, (0, None))),
    )
