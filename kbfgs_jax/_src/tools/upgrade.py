"""Reading the optimizer states that version 0.1 saved."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.trees import Path, leaf_name
from kbfgs_jax._src.state import states_in

# Where 0.1 kept each field of a state. In `kbfgs_2020`, `history` was the momentum itself.
_MOVED: dict[str, list[Path]] = {
    "counters": [()],
    "momentum": [("history", "momentum"), ("history",)],
    "previous": [("history", "previous")],
}


def _flatten(tree: Any) -> dict[Path, Any]:
    """Names leaves alike in named tuples and in the dictionaries that Orbax makes of them."""
    names = lambda path: tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
    return {names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _below(leaves: dict[Path, Any], root: Path) -> dict[Path, Any]:
    return {path[len(root) :]: x for path, x in leaves.items() if path[: len(root)] == root}


def _released(old: dict[Path, Any], path: Path) -> Any:
    """Returns the value for a path in a present state, or `None` if `old` has none."""
    if path[:1] == ("1",):  # The schedule that `kbfgs` now chains after its core.
        return old["count",]
    path = path[1:] if path[:1] == ("0",) else path
    budget = lambda name: old["history", "budget", name]
    if path == ("step_size", "cap"):
        return budget("rate")
    if path in (("step_size", "decrease"), ("step_size", "best_decrease")):
        return budget("highest") - abs(budget("loss"))
    if path[0] == "curvature" and path[-1] == "top_vectors":
        return old.get((*path[:-1], "peaks"))
    places = (place + path[1:] for place in _MOVED.get(path[0], [path[:1]]))
    return next((old[place] for place in places if place in old), None)


def upgrade_state(stored: Any, like: optax.OptState) -> optax.OptState:
    """Returns a stored optimizer state in the form of `like`, so that training can go on.

    A state from version 0.1 keeps its momentum, factors and counters, and `kbfgs` starts its cap
    from the limit that was stored. A state of the present version comes back unchanged.

    Args:
        stored: What Orbax restores without a target, for the optimizer's whole state.
        like: `tx.init(params)`, for the same optimizer. It may be any chain that holds K-BFGS.

    Examples:
        >>> from kbfgs_jax import kbfgs
        >>> like = kbfgs().init({"kernel": jnp.ones((3, 2))})
        >>> int(optax.tree.get(upgrade_state(jax.device_get(like), like), "capped_steps"))
        0
    """
    states_in(like)
    found, wanted = _flatten(stored), _flatten(like)
    roots = [x[:-1] for x in found if x[-1:] == ("skipped_updates",) and x[-2:-1] != ("counters",)]
    fresh = set()
    for root in roots:
        old = _below(found, root)
        for path, leaf in _below(wanted, root).items():
            value = _released(old, path)
            kind = path[1:] if path[0] == "0" else path
            if kind[0] in ("curvature", "started") and np.shape(value) != leaf.shape:
                fresh.add((root, kind[1]))
            is_new = value is None and kind[0] in ("step_size", "second_moments")
            found[root + path] = leaf if is_new else value

    def upgrade(path: Path, leaf: jax.Array) -> jax.Array:
        if any(path[: len(root)] == root and stack in path for root, stack in fresh):
            return leaf
        if (value := found.get(path)) is None or np.shape(value) != leaf.shape:
            raise ValueError(
                f"`stored` has nothing of shape {leaf.shape} for {leaf_name(path)}. Pass as `like` "
                "the state of the optimizer that was saved, for the same parameters."
            )
        value = value if value.dtype == leaf.dtype else jnp.asarray(value, leaf.dtype)
        return jax.device_put(value, leaf.sharding if leaf.committed else None)

    leaves = [upgrade(path, leaf) for path, leaf in wanted.items()]
    if fresh:
        stacks = ", ".join(sorted(stack for _, stack in fresh))
        warnings.warn(
            f"The factors {stacks} now have another form, and start afresh.", stacklevel=2
        )
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
