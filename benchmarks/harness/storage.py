"""What a run keeps on disk in order to resume: finished results, and training checkpoints."""

import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from _lossax.io.checkpoints import restore_notes, restore_state, save_checkpoint
from _lossax.io.files import atomic_write

from ..errors import UsageError

CHECKPOINT_SECONDS = 30.0


def plain(value: Any) -> Any:
    """Returns nested data as dicts with string keys, lists, NumPy arrays and Python scalars."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        # A copy, because the next step may donate the buffer.
        return np.array(value) if value.ndim else value.item()
    return value


def write(path: Path, value: Any) -> None:
    """Stores `plain` data as MessagePack. Only the first process of a job writes."""
    if jax.process_index() == 0:
        with atomic_write(path) as file:
            file.write(serialization.msgpack_serialize(value))


def read(path: Path) -> Any:
    """Reads what `write` stored."""
    try:
        return serialization.msgpack_restore(path.read_bytes())
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}): delete it to compute it again.") from None


class Checkpoints:
    """The newest state of one training run, saved with Orbax every `CHECKPOINT_SECONDS`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saved_at = time.monotonic()

    def save_if_due(self, state: Any, history: list[dict[str, Any]], force: bool) -> None:
        """Saves the state after the last epoch of ``history``."""
        if not force and time.monotonic() - self._saved_at < CHECKPOINT_SECONDS:
            return
        # The history goes first, so that it always reaches at least as far as the checkpoint.
        write(self._folder / "history.msgpack", history)
        epoch = history[-1]["epoch"]
        save_checkpoint(self._folder, epoch, state, {"epoch": epoch})
        self._saved_at = time.monotonic()

    def restore(self, like: Any) -> tuple[Any, list[dict[str, Any]]] | None:
        """Returns the saved state, shaped as ``like``, and the history up to it."""
        try:
            if (notes := restore_notes(self._folder)) is None:
                return None
            state = restore_state(self._folder, like)
        except ValueError:
            # Training it again gives the unbroken run's result, also when the optimizer is newer.
            if jax.process_index() == 0:
                print(f"{self._folder} cannot be restored; its arm starts again.", file=sys.stderr)
                shutil.rmtree(self._folder)
            return None
        return state, read(self._folder / "history.msgpack")[: notes["epoch"] + 1]
