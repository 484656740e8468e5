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
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from _lossax.checks import check_count, check_number
from _lossax.files import PathLike
from rbm_jax._batches import ArrayBatches, Batches, IterableBatches
from rbm_jax._layer import Layer
from rbm_jax._samplers import ContrastiveDivergence, PersistentChains, Sampler, TemperingState
from rbm_jax._stack import Model, coupling_of, inputs_of, layers_of
from rbm_jax._training import Trainer, TrainState, params_of

History: TypeAlias = dict[str, list[Any]]

_ADAM = optax.adam(1.0)  # One object for all runs, so that they share their compiled programs.


def fit(
    model: Model,
    data: ArrayLike | Iterable[ArrayLike],
    *,
    key: jax.Array,
    epochs: int = 10,
    batch_size: int = 100,
    optimizer: optax.GradientTransformation | None = None,
    learning_rate: float | None = None,
    sampler: Sampler | None = None,
    centering: bool = True,
    callback: Callable[[History], bool | None] | None = None,
    progress: bool = True,
) -> History:
    """Trains a layer or a stack in place."""
    layers = layers_of(model)
    check_count("epochs", epochs)
    seed = np.asarray(jax.random.key_data(key)).tolist()
    batches: Batches = (
        ArrayBatches(layers[0], data, batch_size, seed)
        if hasattr(data, "__array__")
        else IterableBatches(layers[0], data, epochs)
    )
    if sampler is None:
        binary = len(layers) == 1 and layers[0].visible.levels == layers[0].hidden.levels == 2
        sampler = PersistentChains() if binary else ContrastiveDivergence()
    graphs = tuple(map(nnx.graphdef, layers))
    trainer = Trainer(graphs, coupling_of(model), sampler, optimizer or _ADAM, centering)
    sample = layers[0].as_visible(batches.sample())
    v = sample[: batches.batch_size]
    for layer, x in zip(layers, inputs_of(layers, sample), strict=True):
        if not np.any(layer.visible_bias[...]):
            layer.init_from_data(x)
    state = trainer.init(tuple(map(params_of, layers)), (), v, key)
    history: History = {}
    peak = learning_rate or 0.003
    for epoch in tqdm(range(epochs), disable=not progress):
        done, total = 0, 0.0
        for chunk, count in batches.chunks(epoch):
            share = (epoch + (done + np.arange(len(chunk))) / batches.steps) / epochs
            rates = np.ones(len(chunk)) if optimizer else peak * (1 + np.cos(np.pi * share)) / 2
            state, loss = trainer.run(state, (), chunk, rates.astype(np.float32), count, key)
            done, total = done + count, total + float(loss)
        record = jax.device_get(trainer.measure(state.params, (), v)) | {"loss": total / done}
        for name, value in record.items():
            history.setdefault(name, []).append(np.asarray(value).tolist())
    for layer, params in zip(layers, state.params, strict=True):
        nnx.update(layer, params)
    return history
