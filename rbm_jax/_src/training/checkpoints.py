"""Saving a training run, and refusing to resume another."""

import json
import math
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.io.checkpoints import restore_notes, restore_state, save_checkpoint
from _lossax.io.fingerprints import check_same_run, examples_fingerprint, fingerprint
from _lossax.sharding import fetch
from rbm_jax._src.training.batches import ArrayBatches, Batches
from rbm_jax._src.training.devices import replicate
from rbm_jax._src.training.step import Trainer, TrainState

Row = dict[str, Any]

FORMAT_VERSION = 2

_SECONDS = 30.0  # Saving after each of many short epochs would take longer than training.
_REMEDY = "Repeat that run's arguments, or choose another `checkpoint_dir`."
_RANDOM = "random"
_MOMENTS = 16  # Of data that differ in each pass, the means of this many groups of units are kept,
_MAX_DEVIATIONS = 6  # and two passes agree within this many standard errors.


def stage_folder(root: Path, layer: int) -> Path:
    """Where the stage that trains from this layer up is kept."""
    return root / f"from_layer_{layer}"


def first_version(root: Path | None) -> int:
    """The format in which the run in `root` began, and whose defaults it keeps."""
    notes = restore_notes(stage_folder(root, 0)) if root else None
    return notes.get("first version", 1) if notes else FORMAT_VERSION


class Checkpoints:
    """The newest state of one stage, with its history and the settings that it depends on."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], data: dict[str, Any], version: int
    ) -> None:
        self.folder, self.saved_at = folder, time.monotonic()
        self.unsaved: tuple[TrainState, list[Row]] | None = None
        self.notes = json.loads(json.dumps({"settings": settings, "data": data}))
        self.notes |= {"version": FORMAT_VERSION, "first version": version, "models": []}

    def restore(
        self, like: TrainState, model: str, trainer: Trainer, batches: Batches
    ) -> tuple[TrainState, list[Row]]:
        """Returns the saved state and history, or `like` and no history if there is none.

        `model` is the fingerprint of the parameters at hand: those that the run began with, or
        those that it left in the model after some epoch.
        """
        stored, settings = restore_notes(self.folder), self.notes["settings"]
        self.notes["models"] = (stored or {}).get("models", [model])
        if stored is None:
            return like, []
        version = stored.get("version", 1)
        if version > FORMAT_VERSION:
            raise ValueError(f"{self.folder} has format version {version}: upgrade lossax.")
        if version == 1:
            settings = _version_1_settings(settings, stored["settings"], like, trainer, batches)
        check_same_run(stored["settings"], settings, self.folder, _REMEDY)
        if not _same_data(stored.get("data", self.notes["data"]), self.notes["data"]):
            raise ValueError(
                f"{self.folder} holds a run whose `data`, `prepare` or `known` differs. {_REMEDY}"
            )
        if model not in self.notes["models"]:
            raise ValueError(f"{self.folder} holds a run from other first parameters. {_REMEDY}")
        if version == 1:  # It had no `moves`, and centered every bias.
            state = restore_state(self.folder, fetch(like._replace(moves=None)))
            state = state._replace(moves=jax.tree.map(np.ones_like, fetch(like.moves)))
        else:
            state = restore_state(self.folder, fetch(like))
        return replicate(state), stored["history"]

    def record(self, state: TrainState, rows: list[Row], model: str) -> None:
        """Keeps a finished epoch on the host, and writes it if the last write is old."""
        self.notes["models"].append(model)
        self.unsaved = fetch(state), list(rows)
        if time.monotonic() - self.saved_at > _SECONDS:
            self.flush()

    def flush(self) -> None:
        """Writes the last finished epoch, if it is not written yet."""
        if self.unsaved:
            state, rows = self.unsaved
            save_checkpoint(self.folder, len(rows), state, self.notes | {"history": rows})
            self.saved_at, self.unsaved = time.monotonic(), None


def describe_data(batches: Batches) -> dict[str, Any]:
    """Tells the model's inputs from others, whatever their number type.

    A loader may shuffle, so its order does not count. If two passes differ even so, as under random
    augmentation, only statistics can be compared.
    """
    ordered = isinstance(batches, ArrayBatches) or isinstance(batches.data, Sequence)
    inputs = lambda: (np.asarray(x, np.float32).reshape(len(x), -1) for x in batches.one_pass())
    digest = lambda: fingerprint(inputs()) if ordered else examples_fingerprint(inputs())
    found, fixed = digest(), isinstance(batches, ArrayBatches) and batches.prepare is None
    if fixed or found == digest():
        return {"fingerprint": found}
    groups = lambda x: np.array_split(np.nan_to_num(x), min(_MOMENTS, x.shape[1]), 1)
    means = np.concatenate([np.stack([g.mean(1) for g in groups(x)], 1) for x in inputs()])
    errors = means.std(0, float) / math.sqrt(len(means))
    return {
        "fingerprint": _RANDOM,
        "means": means.mean(0, float).tolist(),
        "errors": errors.tolist(),
    }


def _same_data(stored: dict[str, Any], ours: dict[str, Any]) -> bool:
    if not stored["fingerprint"] == ours["fingerprint"] == _RANDOM:
        return bool(stored["fingerprint"] == ours["fingerprint"])
    margin = _MAX_DEVIATIONS * np.hypot(stored["errors"], ours["errors"])
    return bool(np.all(np.abs(np.subtract(stored["means"], ours["means"])) <= margin))


def _version_1_settings(
    settings: dict[str, Any],
    stored: dict[str, Any],
    like: TrainState,
    trainer: Trainer,
    batches: Batches,
) -> dict[str, Any]:
    """The settings as version 1 described them."""
    if trainer.sparsity or trainer.missing or settings["`weights`"]:
        return {"format version": FORMAT_VERSION}  # It had none of these, so this is another run.
    if isinstance(batches, ArrayBatches):
        checksum, size = 0, max(1, 2**22 // math.prod(batches.data.shape[1:]))
        for start in range(0, batches.count, size):
            checksum = zlib.crc32(fetch(batches.data[start : start + size]).tobytes(), checksum)
        settings = settings | {"`data`": f"{batches.count} examples with checksum {checksum:08x}"}
    else:
        settings = settings | {"`data`": f"an iterable of {batches.steps or 'unknown'} batches"}
    if trainer.optimizer and isinstance(theirs := stored["`optimizer`"], list):
        ours = _first_step_sizes(trainer.optimizer, like.params)
        close = np.allclose(ours, theirs, 1e-3, 0, equal_nan=True)  # Devices round differently.
        settings["`optimizer`"] = theirs if close else ours
    return settings


def _first_step_sizes(optimizer: optax.GradientTransformationExtraArgs, params: Any) -> list[float]:
    @jax.jit
    def sizes(params: Any) -> jax.Array:
        params = jax.tree.map(lambda p: jnp.ones_like(p, jnp.float32), params)

        def step(state: optax.OptState, size: jax.Array) -> tuple[optax.OptState, jax.Array]:
            value_fn = lambda p: size * optax.tree.norm(p, squared=True)
            grads = jax.grad(value_fn)(params)
            updates, state = optimizer.update(grads, state, params, value_fn=value_fn)
            return state, optax.tree.norm(updates)

        return jax.lax.scan(step, optimizer.init(params), 0.7 ** jnp.arange(4.0))[1]

    return fetch(sizes(params)).tolist()
