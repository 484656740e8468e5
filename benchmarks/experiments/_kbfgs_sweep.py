"""Many short runs of one optimizer at once, for final losses alone.

A race takes hundreds of runs of networks too small to fill an accelerator, so there they are
mapped with `jax.vmap`. Times come from the shared loop, never from here.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kbfgs_jax

from ..batches import shuffled_rows
from ..tasks import Batch, Loss, PyTree, Task

MEASURED = 10_000  # Examples of each split on which the final loss is taken.
_MEASURE_BATCH = 250


def sweep(
    task: Task,
    optimizer: Callable[..., optax.GradientTransformation],
    trials: Sequence[Mapping[str, float]],
    batch_size: int,
    max_steps: int,
    *,
    trace: bool = False,
) -> dict[str, np.ndarray]:
    """Trains once for each trial, with the data order that the shared loop would use.

    Args:
        task: What to train.
        optimizer: A function from a trial's numbers to a transformation.
        trials: Each has ``steps`` and the optimizer's other arguments. It may also have ``seed``,
            and ``loss_scale``, which multiplies the loss that the optimizer sees.
        batch_size: Examples in a step.
        max_steps: A bound on ``steps``. Sweeps that share it and the count of trials compile once.
        trace: Only trace the program, and return NaNs.

    Returns:
        For each trial the ``start`` loss, the ``peak`` loss of any batch, and the final ``train``
        and ``test`` losses, which are NaN after divergence.
    """
    task.steps_per_epoch(batch_size)
    trials = [{"seed": 0, "loss_scale": 1.0, **trial} for trial in trials]
    hyper = {name: np.array([trial[name] for trial in trials], np.float32) for name in trials[0]}
    seeds = hyper.pop("seed").astype(np.uint32)
    count = len(task.splits["train"][0])
    orders = {seed: shuffled_rows(int(seed), count, batch_size, 0, max_steps) for seed in {*seeds}}
    rows = np.stack([orders[seed] for seed in seeds])
    splits = {name: task.splits[name] for name in ("train", "test")}
    arguments = (task.init, task.loss, optimizer, hyper, seeds, rows, splits)
    if trace:
        _train_all.trace(*arguments)
        return dict.fromkeys(("start", "peak", "train", "test"), np.full(len(trials), np.nan))
    return jax.device_get(_train_all(*arguments))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _train_all(
    init: Callable[[jax.Array], tuple[PyTree, PyTree]],
    loss: Loss,
    optimizer: Callable[..., optax.GradientTransformation],
    hyper: dict[str, jax.Array],
    seeds: jax.Array,
    rows: jax.Array,
    splits: dict[str, Batch],
) -> dict[str, jax.Array]:
    on_cpu = jax.default_backend() == "cpu"
    longest = hyper["steps"].max()

    def train(trial: tuple[dict[str, jax.Array], jax.Array, jax.Array]) -> dict[str, jax.Array]:
        hyper, seed, rows = dict(trial[0]), *trial[1:]
        scale = hyper.pop("loss_scale")
        tx = optax.with_extra_args_support(optimizer(**hyper))
        key = jax.random.fold_in(jax.random.key(seed), 2**31)

        def step(index: jax.Array, carry: Any) -> Any:
            params, stats, state, losses = carry
            batch = tuple(array[rows[index]] for array in splits["train"])

            def objective(params: PyTree) -> tuple[jax.Array, Any]:
                metrics, moved = loss(params, stats, batch, jax.random.fold_in(key, index))
                return scale * metrics["loss"], (metrics["loss"], moved)

            # The gradient is the usual one, and other optimizers ignore `value_fn`.
            (_, (value, moved)), grads, value_fn = kbfgs_jax.differentiate(
                objective, params, has_aux=True
            )
            updates, state = tx.update(grads, state, params, value_fn=value_fn)
            # Mapped runs all go on until the longest ends; one that is over stays as it is.
            after = optax.apply_updates(params, updates), moved, losses.at[index].set(value)
            running = index < hyper["steps"]
            params, stats, losses = optax.tree.where(running, after, (params, stats, losses))
            return params, stats, state, losses

        params, stats = init(jax.random.key(seed))
        steps = (hyper["steps"] if on_cpu else longest).astype(jnp.int32)
        carry = params, stats, tx.init(params), jnp.zeros(len(rows))
        params, stats, _, losses = jax.lax.fori_loop(0, steps, step, carry)
        finals = {name: _mean_loss(loss, params, stats, split) for name, split in splits.items()}
        return finals | {"start": losses[0], "peak": losses.max()}

    trials = hyper, seeds, rows
    return jax.lax.map(train, trials) if on_cpu else jax.vmap(train)(trials)


def _mean_loss(loss: Loss, params: PyTree, stats: PyTree, split: Batch) -> jax.Array:
    """Averages over evenly spaced examples, so that all of a text is represented."""
    total = len(split[0])
    size = min(total, _MEASURE_BATCH)
    rows = np.linspace(0, total - 1, min(total, MEASURED) // size * size).round().astype(np.int32)

    def on_batch(rows: jax.Array) -> jax.Array:
        return loss(params, stats, tuple(array[rows] for array in split), None)[0]["loss"]

    return jax.lax.map(on_batch, rows.reshape(-1, size)).mean()
