"""The host's side of `fit`: epochs, their history, and handing the parameters back."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

from _lossax.io.fingerprints import fingerprint, optimizer_fingerprint
from _lossax.sharding import fetch
from _lossax.trees import wide_dtype
from rbm_jax._src.io import describe
from rbm_jax._src.model.base import Layer, params_of
from rbm_jax._src.sampling.samplers import TemperingState
from rbm_jax._src.training.batches import Batches
from rbm_jax._src.training.checkpoints import Checkpoints, Row
from rbm_jax._src.training.devices import distribute, place_like, replicate
from rbm_jax._src.training.step import AllParams, Trainer, TrainState

History: TypeAlias = dict[str, list[Any]]


class Log:
    """The history of all stages, and those who watch it."""

    def __init__(self, bar: tqdm, callback: Callable[[History], bool | None] | None):
        self.bar, self.callback = bar, callback
        self.history: History = {}
        self.users_mesh = jax.sharding.get_mesh()

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            for name, value in row.items():
                self.history.setdefault(name, []).append(value)
            self.bar.set_postfix(reconstruction_error=row["reconstruction_error"], refresh=False)
            self.bar.update()

    def latest(self, name: str) -> Any:
        return self.history[name][-1] if self.history else 0

    def wants_to_stop(self) -> bool:
        with jax.set_mesh(self.users_mesh):
            return bool(self.callback and self.callback(self.history))


@dataclasses.dataclass(frozen=True)
class Stage:
    """Trains `layers` together, on the codes of the frozen layers `below` them."""

    trainer: Trainer
    below: tuple[Layer, ...]
    layers: tuple[Layer, ...]
    batches: Batches
    epochs: int
    rates: list[float] | None  # Each layer's first rate, if the default optimizer is in use.
    key: jax.Array

    def train(self, sample: Any, checkpoints: Checkpoints | None, log: Log) -> bool:
        """Logs each epoch, restored or fresh, and returns whether the last was reached."""
        below, params = replicate((self.below, self._params()))
        watched = sample[: self.batches.batch_size]
        state, rows = self.trainer.init(params, below, sample, len(watched), self.key), list[Row]()
        if checkpoints:
            state, rows = checkpoints.restore(
                state, fingerprint(params), self.trainer, self.batches
            )
            if len(rows) > self.epochs:
                raise ValueError(
                    f"`epochs` is {self.epochs}, but {checkpoints.folder} is at epoch {len(rows)}."
                )
        if rows:
            self._publish(self._cast(state))
        earlier_steps = log.latest("step")
        log.add(rows)
        try:
            for epoch in range(len(rows), self.epochs):
                started = time.perf_counter() - log.latest("seconds")
                state, row = self._epoch(state, below, watched, epoch)
                params, seconds = self._cast(state), time.perf_counter() - started
                rows.append(row | {"step": earlier_steps + row["step"], "seconds": seconds})
                if checkpoints:
                    checkpoints.record(state, rows, fingerprint(params))
                self._publish(params)
                log.add(rows[-1:])
                if log.wants_to_stop():
                    return False
        finally:
            if checkpoints:
                checkpoints.flush()
        return True

    def settings(self, last: bool) -> dict[str, Any]:
        """What the result depends on, apart from the examples and the first parameters."""
        trainer, shares = self.trainer, getattr(self.batches, "shares", None)
        optimizer = f"Adam from {self.rates} down to 0 in {self.epochs} epochs"
        if trainer.optimizer:
            wide = jax.tree.map(
                lambda p: jax.ShapeDtypeStruct(p.shape, wide_dtype(p)), self._params()
            )
            optimizer = optimizer_fingerprint(trainer.optimizer, wide)
        return {
            "model": [describe(layer) for layer in (*self.below, *self.layers)],
            "lower layers' state": fingerprint(list(map(params_of, self.below))),
            "`coupling`": trainer.coupling,
            "`optimizer`": optimizer,
            "`epochs`": None if last else self.epochs,  # The stages above depend on it.
            "`sampler`": repr(trainer.samplers),
            "`centering`": trainer.centering,
            "`sparsity`": trainer.sparsity and list(map(float, trainer.sparsity)),
            "`key`": fetch(jax.random.key_data(self.key)).tolist(),
            "`batch_size`": int(self.batches.batch_size),
            "`weights`": None if shares is None else fingerprint(shares),
        }

    def _epoch(
        self, state: TrainState, below: tuple[Layer, ...], watched: Any, epoch: int
    ) -> tuple[TrainState, Row]:
        steps, total = 0, 0.0
        pending: Any = 0.0
        # An accelerator would stop at every step to ask the host about a traced trip count. A CPU
        # need not, and so compiles one program for whole and padded chunks alike.
        traced = jax.default_backend() == "cpu"
        for padded, count in self.batches.chunks(epoch):
            chunk = distribute(padded if traced or count == len(padded) else padded[:count], 1)
            rates = self._rates(epoch, steps + np.arange(len(chunk)))
            arguments = below, chunk, rates, count if traced else None, self.key
            if epoch == steps == 0 and self.trainer.optimizer:
                state, loss = self._first_chunk(state, arguments)
            else:
                state, loss = self.trainer.run(state, *arguments)
            # Waiting for the chunk before this one keeps the device busy and the queue short.
            steps, total, pending = steps + count, total + float(pending), loss
            if not math.isfinite(total):
                break
        if not steps:
            raise ValueError(f"`data` gave no batches in epoch {epoch + 1}; it must start afresh.")
        row = self.trainer.measure(state.params, below, watched, self.key) | {"step": state.step}
        if swaps := [c.swap_rate for c in state.chains if isinstance(c, TemperingState)]:
            row["swap_rates"] = swaps
        row = jax.tree.map(np.ndarray.tolist, fetch(row))
        row["loss"] = (total + float(pending)) / steps
        if not (row.pop("finite") and math.isfinite(row["loss"])):
            raise FloatingPointError(
                f"Training diverged at step {row['step']}, in epoch {epoch + 1}. The model keeps "
                "its parameters from before that epoch. Lower the learning rate, and standardize "
                "the data of Gaussian units."
            )
        return state, row

    def _rates(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        if self.rates is None:
            return np.ones((len(steps), len(self.layers)), np.float32)
        # Without a length, the rate can fall only between epochs.
        within = steps / self.batches.steps if self.batches.steps else np.full(len(steps), 0.5)
        share = np.minimum((epoch + within) / self.epochs, 1)
        return np.outer((1 + np.cos(np.pi * share)) / 2, self.rates).astype(np.float32)

    def _first_chunk(self, state: TrainState, arguments: tuple) -> tuple[TrainState, jax.Array]:
        """Runs it again if it shows the optimizer to freeze a bias that was set from the data."""
        after, loss = self.trainer.run(jax.tree.map(jnp.copy, state), *arguments)
        given, started, moves = fetch((self._params(), state.params, after.moves))
        restored: Any = tuple(
            new
            | {
                name: np.where(m < 0, old[name].astype(new[name].dtype), new[name])
                for name, m in own.items()
            }
            for old, new, own in zip(given, started, moves or (), strict=True)
        )
        if all(jax.tree.leaves(jax.tree.map(np.array_equal, restored, started))):
            return after, loss
        return self.trainer.run(state._replace(params=replicate(restored)), *arguments)

    def _params(self) -> AllParams:
        return tuple(map(params_of, self.layers))

    def _cast(self, state: TrainState) -> AllParams:
        """The state's parameters on the host, in the model's own types."""
        return jax.tree.map(
            lambda new, old: new.astype(old.dtype), fetch(state.params), self._params()
        )

    def _publish(self, params: AllParams) -> None:
        for layer, own in zip(self.layers, params, strict=True):
            nnx.update(layer, jax.tree.map(place_like, own, params_of(layer)))
