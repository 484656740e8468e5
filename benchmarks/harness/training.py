"""The one training loop: an epoch is a compiled scan over steps that donates its state."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from ..errors import Terminated
from ..models.tasks import Batch, Loss, Metrics, PyTree, Task
from .batches import Feed, local, replicate, shuffled_rows, take
from .storage import Checkpoints, plain

Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]


class State(NamedTuple):
    """Everything that a step changes."""

    params: PyTree
    stats: PyTree  # Running statistics of batch normalization.
    opt_state: optax.OptState
    step: jax.Array  # int32 scalar.


Monitor: TypeAlias = Callable[[optax.Updates, State, State], Metrics]


def _differentiate(objective: Callable[..., Any], params: PyTree, *, has_aux: bool) -> Any:
    outputs, grads = jax.value_and_grad(objective, has_aux=has_aux)(params)
    return outputs, grads, lambda point: objective(point)[0]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to train a task.

    Attributes:
        optimizer: A transformation, or a function from ``hyper`` to one. Its ``update`` is given
            ``value_fn`` and ``batch``. Plans that share this object and a task are compiled once.
        epochs: How many times to train and then measure.
        batch_size: Examples in a step, over all devices.
        hyper: Numbers for ``optimizer``, which are traced rather than compiled in.
        seed: Sets the initial weights, the data order and the dropout masks.
        steps_per_epoch: Steps between measurements; one pass over the data by default.
        measure: The splits to measure on after each epoch; those the task lacks are left out.
        measure_limit: Use only this many examples of each.
        start: Parameters and statistics to use in place of the task's initial ones.
        initialize: Maps ``(tx, params)`` to parameters and optimizer state, as `lab_jax.init`.
        differentiate: Gives the outputs, gradient and ``value_fn``, as `kbfgs_jax.differentiate`.
        monitor: Maps ``(grads, before, after)`` to scalars in each step. The history has their
            means over the epoch.
        probe: Maps the state to further history entries, arrays included, outside the clock.
    """

    optimizer: Optimizer
    epochs: int
    batch_size: int
    hyper: Mapping[str, float] = dataclasses.field(default_factory=dict)
    seed: int = 0
    steps_per_epoch: int | None = None
    measure: tuple[str, ...] = ("valid", "test")
    measure_limit: int | None = None
    start: tuple[PyTree, PyTree] | None = None
    initialize: Callable[[Any, PyTree], tuple[PyTree, optax.OptState]] | None = None
    differentiate: Callable[..., Any] = _differentiate
    monitor: Monitor | None = None
    probe: Callable[[State], dict[str, Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """What training gave.

    Attributes:
        history: A row for the start and one for each epoch. It has ``epoch``, ``step``,
            ``seconds`` (of steps alone), ``compile_seconds``, each measured ``SPLIT_METRIC``, and
            from epoch 1 on ``batch_METRIC``, the mean over the epoch's batches.
        diverged: Whether training stopped at a loss or weight that was not finite.
        kept: What the caller asked to keep of the final state; ``None`` after divergence.
    """

    history: list[dict[str, Any]]
    diverged: bool
    kept: Any = None

    def column(self, name: str) -> np.ndarray:
        """One entry of every row; NaN where a row lacks it."""
        return np.array([row.get(name, np.nan) for row in self.history], float)

    def final(self, name: str) -> float:
        """An entry of the last row; NaN after divergence."""
        return math.nan if self.diverged else self.history[-1][name]

    def at_best(self, name: str, by: str) -> float:
        """An entry at the epoch where ``by`` was lowest; NaN after divergence."""
        return math.nan if self.diverged else self.history[np.nanargmin(self.column(by))][name]


def train(
    task: Task,
    plan: Plan,
    *,
    keep: Callable[[State], Any] | None = None,
    label: str = "training",
    checkpoint_dir: Path | None = None,
    devices: Sequence[jax.Device] | None = None,
    must_stop: Callable[[], bool] = lambda: False,
) -> Result:
    """Trains with each batch split over ``devices``, resuming from ``checkpoint_dir``.

    If ``must_stop()`` holds after an epoch, it saves a checkpoint and raises `Terminated`.
    """
    mesh = _mesh(devices)
    one_pass = task.steps_per_epoch(plan.batch_size)
    steps = plan.steps_per_epoch or one_pass
    feed = Feed(task.splits["train"], mesh)
    measured = {
        name: Feed(tuple(array[: plan.measure_limit] for array in task.splits[name]), mesh)
        for name in plan.measure
        if name in task.splits
    }

    def measure(state: State) -> dict[str, Any]:
        row = {
            f"{name}_{metric}": value
            for name, split in measured.items()
            for metric, value in _means(task.loss, state, split, plan.batch_size, mesh).items()
        }
        return row | plain(plan.probe(local(state)) if plan.probe else {})

    state = _initial_state(task, plan)
    history: list[dict[str, Any]] = []
    checkpoints = Checkpoints(checkpoint_dir) if checkpoint_dir else None
    if checkpoints and (saved := checkpoints.restore(state)):
        state, history = saved
    state = replicate(state, mesh)
    inputs = replicate(_step_inputs(plan), mesh)
    if not history:
        history = [{"epoch": 0, "step": 0, "seconds": 0.0, "compile_seconds": 0.0} | measure(state)]

    steps_per_call = 1 if _convolves_on_cpu(task, state, mesh) else None
    remaining = range(len(history), plan.epochs + 1)
    hidden = True if jax.process_index() else None
    for epoch in (bar := tqdm(remaining, label, leave=False, disable=hidden, unit="epoch")):
        row = {key: history[-1][key] for key in ("seconds", "compile_seconds")}
        rows = shuffled_rows(plan.seed, feed.count, plan.batch_size, (epoch - 1) * steps, steps)
        traces = []
        for block in feed.blocks(rows, steps_per_call):
            started = time.perf_counter()
            scan = _scan_steps(task.loss, plan.optimizer, plan.differentiate, plan.monitor, mesh)
            compiled = scan.lower(state, *inputs, *block).compile()
            ready = time.perf_counter()
            state, trace = jax.block_until_ready(compiled(state, *inputs, *block))
            row["compile_seconds"] += ready - started
            row["seconds"] += time.perf_counter() - ready
            traces.append(trace)
        row |= {
            f"batch_{name}": float(np.hstack([t[name] for t in traces]).mean(dtype=float))
            for name in traces[0]
        }
        history.append({"epoch": epoch, "step": epoch * steps} | row)
        if not (math.isfinite(row["batch_loss"]) and _all_finite(state.params)):
            return Result(history, diverged=True)
        history[-1] |= measure(state)
        bar.set_postfix(loss=row["batch_loss"], refresh=False)
        stop = must_stop()
        if checkpoints:
            checkpoints.save_if_due(local(state), history, force=stop)
        if stop:
            raise Terminated(f"{label} was stopped after epoch {epoch}")
    return Result(history, diverged=False, kept=keep(local(state)) if keep else None)


def trace(task: Task, plan: Plan) -> None:
    """Traces a plan's training step and measurement on shapes alone, computing nothing."""
    mesh = _mesh(jax.local_devices()[:1])
    task.steps_per_epoch(plan.batch_size)
    # A user's `initialize` may read real data, so the plain one stands in for it.
    state = jax.eval_shape(lambda: _initial_state(task, dataclasses.replace(plan, initialize=None)))
    data = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in task.splits["train"])
    rows = jax.ShapeDtypeStruct((1, plan.batch_size), jnp.int32)
    scan = _scan_steps(task.loss, plan.optimizer, plan.differentiate, plan.monitor, mesh)
    scan.trace(state, *_step_inputs(plan), data, rows)
    _measure_batches.trace(task.loss, mesh, state.params, state.stats, data, rows)


def _mesh(devices: Sequence[jax.Device] | None) -> Mesh:
    return Mesh(np.array(devices or jax.devices()), ("batch",), (jax.sharding.AxisType.Auto,))


def _convolves_on_cpu(task: Task, state: State, mesh: Mesh) -> bool:
    """Inside a loop, XLA's CPU backend takes a convolution's kernel gradient many times slower."""
    if mesh.devices.flat[0].platform != "cpu":
        return False
    batch = tuple(np.asarray(array[:2]) for array in task.splits["train"])
    program = jax.make_jaxpr(task.loss)(state.params, state.stats, batch, None)
    return "conv_general_dilated" in str(program)


def _build(optimizer: Optimizer, hyper: Mapping[str, Any]) -> optax.GradientTransformationExtraArgs:
    return optax.with_extra_args_support(optimizer(**hyper) if callable(optimizer) else optimizer)


def _step_inputs(plan: Plan) -> tuple[dict[str, np.float32], np.uint32]:
    return {name: np.float32(value) for name, value in plan.hyper.items()}, np.uint32(plan.seed)


def _initial_state(task: Task, plan: Plan) -> State:
    params, stats = plan.start or jax.jit(task.init)(jax.random.key(plan.seed))
    hyper, _ = _step_inputs(plan)
    return _fresh_state(plan.optimizer, plan.initialize, hyper, params, stats)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fresh_state(
    optimizer: Optimizer, initialize: Any, hyper: Mapping[str, Any], params: PyTree, stats: PyTree
) -> State:
    tx = _build(optimizer, hyper)
    params, opt_state = initialize(tx, params) if initialize else (params, tx.init(params))
    # Copies, so that donating the state spares the caller's arrays.
    return jax.tree.map(jnp.copy, State(params, stats, opt_state, jnp.zeros((), jnp.int32)))


@functools.lru_cache(maxsize=32)
def _scan_steps(
    loss: Loss,
    optimizer: Optimizer,
    differentiate: Callable[..., Any],
    monitor: Monitor | None,
    mesh: Mesh,
) -> Any:
    """Returns the jitted function that takes one step for each row of ``rows``."""

    def scan(
        state: State, hyper: Mapping[str, Any], seed: jax.Array, data: Batch, rows: jax.Array
    ) -> tuple[State, Metrics]:
        tx, key = _build(optimizer, hyper), jax.random.fold_in(jax.random.key(seed), 2**31)

        def step(state: State, rows: jax.Array) -> tuple[State, Metrics]:
            batch, step_key = take(data, rows, mesh), jax.random.fold_in(key, state.step)

            def objective(params: PyTree) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
                metrics, stats = loss(params, state.stats, batch, step_key)
                return metrics["loss"], (metrics, stats)

            (_, (metrics, stats)), grads, value_fn = differentiate(
                objective, state.params, has_aux=True
            )
            updates, opt_state = tx.update(
                grads, state.opt_state, state.params, value_fn=value_fn, batch=batch
            )
            after = State(
                optax.apply_updates(state.params, updates), stats, opt_state, state.step + 1
            )
            return after, metrics | (monitor(grads, state, after) if monitor else {})

        # A scan of one step would still be a loop; see `_convolves_on_cpu`.
        return step(state, rows[0]) if len(rows) == 1 else jax.lax.scan(step, state, rows)

    return jax.jit(scan, donate_argnums=0, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure_batches(
    loss: Loss, mesh: Mesh, params: PyTree, stats: PyTree, data: Batch, rows: jax.Array
) -> Metrics:
    means = jax.lax.map(lambda row: loss(params, stats, take(data, row, mesh), None)[0], rows)
    return jax.tree.map(jnp.sum, means)


def _means(loss: Loss, state: State, feed: Feed, batch_size: int, mesh: Mesh) -> dict[str, float]:
    """Averages the metrics over every example of a split, a short last batch included."""
    rows = np.arange(feed.count, dtype=np.int32)
    # Equal batches compile once, so take the size nearest the limit that divides the split.
    limit = min(feed.count, max(batch_size, 500))
    size = next((n for n in range(limit, limit // 4, -1) if feed.count % n == 0), limit)
    whole = feed.count // size * size
    totals: dict[str, float] = {}
    for part in (rows[:whole].reshape(-1, size), rows[None, whole:]):
        for block in feed.blocks(part) if part.size else ():
            sums = _measure_batches(loss, mesh, state.params, state.stats, *block)
            for name, value in sums.items():
                totals[name] = totals.get(name, 0.0) + float(value) * part.shape[1] / feed.count
    return totals


@jax.jit
def _all_finite(params: PyTree) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]))
