"""The newest state of a run, with notes in JSON, kept by Orbax in one atomic step.

The state must be readable in each process. Only the first process writes, and none waits.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, is_key


def save_checkpoint(folder: Path, step: int, state: PyTree, notes: Any) -> None:
    """Replaces the checkpoint in `folder` by one with a higher `step`."""
    if jax.process_index():
        return
    import orbax.checkpoint as ocp  # It takes a second to import.

    folder.mkdir(parents=True, exist_ok=True)
    parts = {"state": ocp.args.StandardSave(_arrays(state)), "notes": ocp.args.JsonSave(notes)}
    with _manager(folder) as manager:
        manager.save(step, args=ocp.args.Composite(**parts))


def restore_notes(folder: Path) -> Any:
    """Returns the checkpoint's notes, or `None` if there is no checkpoint.

    Raises:
        ValueError: If it is damaged.
    """
    if not folder.exists():
        return None
    import orbax.checkpoint as ocp

    with _reading(folder) as manager:
        if (step := manager.latest_step()) is None:
            return None
        return manager.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]


def restore_state(folder: Path, like: PyTree) -> PyTree:
    """Returns the checkpoint's state, on the host, in the structure of `like`.

    Raises:
        ValueError: If it is damaged, or its arrays are not those of `like`.
    """
    import orbax.checkpoint as ocp

    blanks = _arrays(like)
    wanted = ocp.args.Composite(state=ocp.args.StandardRestore(blanks))
    with _reading(folder) as manager:
        arrays = manager.restore(manager.latest_step(), args=wanted)["state"]
        # Orbax does not compare the shapes of NumPy arrays.
        if list(map(np.shape, arrays)) != list(map(np.shape, blanks)):
            raise ValueError("its arrays have other shapes")
    targets, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        structure,
        [
            jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            if is_key(leaf)
            else array
            for array, leaf in zip(arrays, targets, strict=True)
        ],
    )


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[Any]:
    try:
        with _manager(folder) as manager:
            yield manager
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Orbax passes on whatever TensorStore or JSON raise, or a bare one.
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(
            f"The checkpoint in {folder} is damaged or holds another state ({cause}). Delete the "
            "folder to train from the start."
        ) from error


def _manager(folder: Path) -> Any:
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=str(me))
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, create=False, enable_async_checkpointing=False, multiprocessing_options=alone
    )
    return ocp.CheckpointManager(folder.resolve(), options=options)


def _arrays(state: PyTree) -> list[np.ndarray]:
    return [to_numpy(leaf) for leaf in jax.tree.leaves(state)]
