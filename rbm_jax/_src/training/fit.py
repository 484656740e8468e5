"""A ready training loop."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tqdm import tqdm

from _lossax.checks import check_count, check_number
from _lossax.io.files import PathLike
from _lossax.sharding import fetch
from rbm_jax._src.io import describe
from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.layers import RBM
from rbm_jax._src.model.stack import Model, coupling_of, layers_of
from rbm_jax._src.sampling.samplers import (
    ContrastiveDivergence,
    PersistentChains,
    Sampler,
    TemperingState,
)
from rbm_jax._src.training.batches import ArrayBatches, Batches, IterableBatches
from rbm_jax._src.training.checkpoints import Checkpoints, signature
from rbm_jax._src.training.devices import data_parallel, distribute, place_like, replicate
from rbm_jax._src.training.step import Trainer, TrainState, params_of

History: TypeAlias = dict[str, list[Any]]
Row: TypeAlias = dict[str, Any]

_ADAM = optax.adam(1.0)  # One object for all runs, so that they share their compiled programs.


def fit(
    model: Model,
    data: ArrayLike | Iterable[ArrayLike],
    *,
    key: jax.Array,
    epochs: int = 10,
    batch_size: int = 100,
    prepare: Callable[[Any], ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    learning_rate: float | None = None,
    sampler: Sampler | None = None,
    centering: bool = True,
    greedy: bool | None = None,
    mesh: Mesh | None = None,
    checkpoint_dir: PathLike | None = None,
    callback: Callable[[History], bool | None] | None = None,
    progress: bool = True,
) -> History:
    """Trains a layer or a stack in place, by minimizing `contrastive_loss`.

    A layer whose visible biases are all zero first gets `Layer.init_from_data`. The data
    stay where they are, and reach the device 16 MB at a time.

    Args:
        model: What to train. It holds the newest parameters after each epoch.
        data: An array of examples, shuffled anew in each epoch; a short last batch is filled
            from the epoch's first examples. Or an iterable of batches, read once in each epoch.
        key: Sets the order of the data and all draws.
        epochs: Passes over the data.
        batch_size: Examples in a step, when `data` is an array.
        prepare: Maps examples from `data`, some at a time, to the model's inputs. With
            `lambda x: x / np.float32(255)`, 8-bit images or a memory map need no float copy.
        optimizer: Any optax transformation; its `update` is given `value_fn`. By default,
            Adam at a rate that falls to zero along a cosine. Each new object is compiled anew.
        learning_rate: The default optimizer's first rate. By default each layer gets
            0.14 / √(the inputs of one hidden unit), and at most 0.03.
        sampler: The source of negative samples. By default `PersistentChains` for a dense layer
            that is binary or tops a stack, and `ContrastiveDivergence` for any other.
        centering: Whether to take steps as if both sides had their means subtracted. The model
            is the same, but it trains better, and equally well on inverted images. In joint
            training, a dense upper layer's biases also follow the drifting mean of its inputs.
        greedy: Whether to train a stack's layers one after another, `epochs` each, rather than
            jointly. That is the default, unless the stack has a `coupling`.
        mesh: Each batch is split over its devices. By default the mesh that the data or the
            model is on, or that of `jax.set_mesh`. Every process passes the same data.
        checkpoint_dir: Where to save the run at the end of an epoch, every 30 seconds or so.
            The same call then resumes it, with the unbroken run's result; one with other
            settings is refused. With your own `optimizer`, `epochs` may be raised.
        callback: Gets the history after each epoch. If it returns true, the run stops.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        Lists with an entry for each epoch: `step`; `seconds` so far, compiling included; the mean
        `loss`, from a dozen examples a step; and, on one fixed batch, the mean squared
        `reconstruction_error` and each layer's `code_variance`. Parallel tempering adds each
        layer's `swap_rates`.

    Raises:
        FloatingPointError: If training diverges. The model keeps its last finite epoch.

    Examples:
        >>> from rbm_jax import RBM, log_likelihood
        >>> rbm, data = RBM(4, 3, rngs=nnx.Rngs(0)), np.eye(4)[[0, 0, 0, 1]]
        >>> history = fit(rbm, data, key=jax.random.key(0), epochs=2, progress=False)
        >>> history["step"]
        [1, 2]
    """
    layers = layers_of(model)
    check_count("epochs", epochs)
    _check_options(key, optimizer, learning_rate, sampler)
    greedy = not coupling_of(model) if greedy is None else greedy
    stages = [(i, i + 1) for i in range(len(layers))] if greedy else [(0, len(layers))]
    seed = fetch(jax.random.key_data(key)).tolist()
    hidden = None if progress and not jax.process_index() else True
    log = _Log(tqdm(total=epochs * len(stages), unit="epoch", disable=hidden), callback)
    with log.bar, data_parallel(mesh, model, data if isinstance(data, jax.Array) else None):
        batches: Batches = (
            ArrayBatches(layers[0], data, batch_size, seed, prepare)
            if hasattr(data, "__array__")
            else IterableBatches(layers[0], data, epochs * len(stages), prepare)
        )
        for start, stop in stages:
            trained = layers[start:stop]
            trainer = Trainer(
                graphs=tuple(map(nnx.graphdef, trained)),
                coupling=coupling_of(model),
                samplers=tuple(sampler or _default_sampler(layers, i) for i in range(start, stop)),
                optimizer=optimizer or _ADAM,
                centering=centering,
            )
            rates = None if optimizer else _first_rates(trained, learning_rate)
            stage = _Stage(trainer, layers[:start], trained, batches, epochs, rates, replicate(key))
            folder = None if checkpoint_dir is None else Path(checkpoint_dir, f"from_layer_{start}")
            if not stage.train(folder, log):
                break
    return log.history


def _default_sampler(layers: tuple[Layer, ...], index: int) -> Sampler:
    # Persistent chains give better likelihoods and samples, and CD better reconstructions.
    layer, top_of_stack = layers[index], 0 < index == len(layers) - 1
    if not (isinstance(layer, RBM) and (layer.binary or top_of_stack)):
        return ContrastiveDivergence()
    # Chains with few hidden units change modes rarely, and their sweeps are cheap. With one sweep,
    # some runs on MNIST ended 2 nats or more below the rest; with four, none of 20 did.
    return PersistentChains(sweeps=4 if layer.binary and layer.n_hidden <= 32 else 1)


def _first_rates(layers: tuple[Layer, ...], learning_rate: float | None) -> list[float]:
    # Adam moves each weight by about its rate, and a unit with more inputs has smaller weights.
    # The factor is the best measured for binary MNIST, where it gives a rate of 0.005.
    inputs = [math.prod(layer.kernel.shape[:-1]) for layer in layers]
    return [float(learning_rate or min(0.14 / math.sqrt(count), 0.03)) for count in inputs]


def _check_options(key: Any, optimizer: Any, learning_rate: Any, sampler: Any) -> None:
    if not isinstance(key, jax.Array):
        raise TypeError(f"`key` must be such as `jax.random.key(0)`; got {key!r}.")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"`optimizer` must be such as `optax.sgd(0.1)`; got {optimizer!r}.")
    if sampler is not None and not isinstance(sampler, Sampler):
        raise TypeError(f"`sampler` must be such as `PersistentChains()`; got {sampler!r}.")
    if learning_rate is None:
        return
    if optimizer is not None or callable(learning_rate):
        raise ValueError(
            "`learning_rate` is a number for the default optimizer. With an optimizer or a "
            "schedule of your own, pass only `optimizer=optax.adam(rate_or_schedule)`."
        )
    check_number("learning_rate", learning_rate, lambda r: 0 < r < math.inf, "a positive number")


class _Log:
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
class _Stage:
    """Trains `layers` together, on the codes of the frozen layers `below` them."""

    trainer: Trainer
    below: tuple[Layer, ...]
    layers: tuple[Layer, ...]
    batches: Batches
    epochs: int
    rates: list[float] | None  # Each layer's first rate, if the default optimizer is in use.
    key: jax.Array

    def train(self, folder: Path | None, log: _Log) -> bool:
        """Logs each epoch, restored or fresh, and returns whether the last was reached."""
        below, params = replicate((self.below, tuple(map(params_of, self.layers))))
        sample = replicate(self.batches.sample())
        watched = sample[: self.batches.batch_size]
        state = self.trainer.init(params, below, sample, len(watched), self.key)
        checkpoints = Checkpoints(folder, self._settings(state)) if folder else None
        state, rows = checkpoints.restore(state) if checkpoints else (state, [])
        if len(rows) > self.epochs:
            raise ValueError(f"`epochs` is {self.epochs}, but {folder} is at epoch {len(rows)}.")
        if rows:
            self._publish(state)
        earlier_steps = log.latest("step")
        log.add(rows)

        for epoch in range(len(rows), self.epochs):
            started = time.perf_counter() - log.latest("seconds")
            state, row = self._epoch(state, below, watched, epoch)
            self._publish(state)
            clock = {"step": earlier_steps + row["step"], "seconds": time.perf_counter() - started}
            rows.append(row | clock)
            log.add(rows[-1:])
            stop = log.wants_to_stop()
            if checkpoints:
                checkpoints.save(state, rows, force=stop or len(rows) == self.epochs)
            if stop:
                return False
        return True

    def _epoch(
        self, state: TrainState, below: tuple[Layer, ...], watched: Any, epoch: int
    ) -> tuple[TrainState, Row]:
        steps, total, pending = 0, 0.0, 0.0
        # An accelerator would stop at every step to ask the host about a traced trip count. A CPU
        # need not, and so compiles one program for whole and padded chunks alike.
        traced = jax.default_backend() == "cpu"
        for padded, count in self.batches.chunks(epoch):
            chunk = padded if traced or count == len(padded) else padded[:count]
            rates = self._rates(epoch, steps + np.arange(len(chunk)))
            state, loss = self.trainer.run(
                state, below, distribute(chunk, 1), rates, count if traced else None, self.key
            )
            # Waiting for the chunk before this one keeps the device busy and the queue short.
            steps, total, pending = steps + count, total + float(pending), loss
            if not math.isfinite(total):
                break
        if not steps:
            raise ValueError(f"`data` gave no batches in epoch {epoch + 1}; it must start afresh.")
        row = self.trainer.measure(state.params, below, watched) | {"step": state.step}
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

    def _publish(self, state: TrainState) -> None:
        for layer, params in zip(self.layers, fetch(state.params), strict=True):
            nnx.update(layer, jax.tree.map(place_like, params, params_of(layer)))

    def _settings(self, state: TrainState) -> dict[str, Any]:
        default = f"Adam from {self.rates} down to 0 in {self.epochs} epochs"
        return {
            "model": [describe(layer) for layer in (*self.below, *self.layers)],
            "`coupling`": self.trainer.coupling,
            "`optimizer`": default
            if self.rates
            else signature(self.trainer.optimizer, state.params),
            "`sampler`": repr(self.trainer.samplers),
            "`centering`": self.trainer.centering,
            "`key`": fetch(jax.random.key_data(self.key)).tolist(),
            "`batch_size`": self.batches.batch_size,
            "`data`": self.batches.fingerprint(),
        }
