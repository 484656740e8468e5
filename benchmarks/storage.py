"""What a run keeps on disk in order to resume: finished results, and training checkpoints."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from _lossax.files import atomic_write

from .errors import UsageError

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
        self._folder = folder.resolve()
        self._saved_at = time.monotonic()

    def save_if_due(self, state: Any, history: list[dict[str, Any]]) -> None:
        """Saves the state after the last epoch of ``history``."""
        if jax.process_index() or time.monotonic() - self._saved_at < CHECKPOINT_SECONDS:
            return
        import orbax.checkpoint as ocp

        # The history goes first, so that it always reaches at least as far as the checkpoint.
        write(self._folder / "history.msgpack", history)
        with self._manager() as manager:
            leaves = [np.asarray(_key_data(leaf)) for leaf in jax.tree.leaves(state)]
            manager.save(history[-1]["epoch"], args=ocp.args.StandardSave(leaves))
        self._saved_at = time.monotonic()

    def restore(self, like: Any) -> tuple[Any, list[dict[str, Any]]] | None:
        """Returns the saved state, shaped as ``like``, and the history up to it."""
        if not (self._folder / "history.msgpack").exists():
            return None
        import orbax.checkpoint as ocp

        targets, structure = jax.tree.flatten(like)
        with self._manager() as manager:
            if (epoch := manager.latest_step()) is None:
                return None
            arrays = [np.asarray(_key_data(target)) for target in targets]
            arrays = manager.restore(epoch, args=ocp.args.StandardRestore(arrays))
        leaves = [
            jax.random.wrap_key_data(array, impl=jax.random.key_impl(target))
            if _is_key(target)
            else array
            for array, target in zip(arrays, targets, strict=True)
        ]
        history = read(self._folder / "history.msgpack")
        return structure.unflatten(leaves), [row for row in history if row["epoch"] <= epoch]

    def _manager(self) -> Any:
        import orbax.checkpoint as ocp

        # The state is replicated, so each process works alone, with no barrier to wait at.
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=str(me))
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            enable_async_checkpointing=False,
            multiprocessing_options=alone,
        )
        return ocp.CheckpointManager(self._folder, options=options)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
