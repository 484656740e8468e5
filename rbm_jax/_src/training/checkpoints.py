"""Saving a training run, and refusing to resume it under other settings."""

import json
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

from _lossax.io.checkpoints import restore_notes, restore_state, save_checkpoint
from _lossax.sharding import fetch
from rbm_jax._src.training.devices import replicate
from rbm_jax._src.training.step import TrainState

FORMAT_VERSION = 1

_SECONDS = 30.0  # Saving after each of many short epochs would take longer than training.


class Checkpoints:
    """The newest state of one run, with its history and the settings that it depends on."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self.saved_at = folder, time.monotonic()
        self.settings = json.loads(json.dumps({"format version": FORMAT_VERSION} | settings))

    def restore(self, like: TrainState) -> tuple[TrainState, list[dict[str, Any]]]:
        """Returns the saved state and history, or `like` and no history if there is none."""
        notes = restore_notes(self.folder)
        if notes is None:
            return like, []
        for name, ours in self.settings.items():
            theirs = notes.get("settings", {}).get(name)
            if not _same(ours, theirs):
                raise ValueError(
                    f"`checkpoint_dir` {self.folder} holds a run with another {name}: {theirs}, "
                    f"not {ours}. Repeat that run's arguments, or choose another folder."
                )
        return replicate(restore_state(self.folder, fetch(like))), notes["history"]

    def save(self, state: TrainState, rows: list[dict[str, Any]], *, force: bool) -> None:
        """Saves if `force` is set or the last save is old."""
        due = force or time.monotonic() - self.saved_at > _SECONDS
        if not state.step.is_fully_addressable:  # Fetching is collective, so all must agree.
            with jax.set_mesh(None):
                due = bool(multihost_utils.broadcast_one_to_all(due))
        if due:
            notes = {"settings": self.settings, "history": rows}
            save_checkpoint(self.folder, len(rows), fetch(state), notes)
            self.saved_at = time.monotonic()


def signature(optimizer: optax.GradientTransformation, params: Any) -> list[float]:
    """The sizes of an optimizer's first steps. Its settings hide in closures, but show in these."""
    optimizer = optax.with_extra_args_support(optimizer)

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


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list) and isinstance(ours[0], float):
        # A signature, which another device rounds differently.
        return len(ours) == len(theirs) and np.allclose(ours, theirs, 1e-3, 0, equal_nan=True)
    return bool(ours == theirs)
