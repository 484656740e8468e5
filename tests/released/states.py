"""Restoring an optimizer's checkpoint as the manual tells users to."""

from pathlib import Path

import jax
import orbax.checkpoint as ocp

from tests.released import problems


def restore(package, name):
    """Returns the transformation, and the parameters and state that the release saved for it."""
    tx, folder = problems.OPTIMIZERS[name](), Path("states", name).resolve()
    params = problems.initial_params()
    like = {"params": params, "state": jax.jit(tx.init)(params)}
    with ocp.StandardCheckpointer() as checkpointer:
        if hasattr(package, "upgrade_state"):
            stored = checkpointer.restore(folder)
            return tx, stored["params"], package.upgrade_state(stored["state"], like["state"])
        stored = checkpointer.restore(folder, like)
        return tx, stored["params"], stored["state"]
