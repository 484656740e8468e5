"""Running statistics: leaves that a model updates itself, and that no optimizer should move.

A loss cannot tell them from trained parameters called `mean` and `var`, which it would use in the
same way. Only the framework's container or name can.
"""

from collections.abc import Iterator
from typing import Any

import jax

from _lossax.trees import Path, PyTree, owners, paths

_VARIANCES = {"mean": "var", "running_mean": "running_var"}


def pieces(path: Path) -> Path:
    """Splits the names that PyTorch joins by dots and Haiku by slashes."""
    return tuple(piece for part in path for piece in part.replace("/", ".").split("."))


def _is_equinox_state(node: Any) -> bool:
    return type(node).__name__ == "State" and type(node).__module__.startswith("equinox")


def _is_container(node: Any) -> bool:
    return _is_equinox_state(node) or type(node).__name__ == "BatchStat"


def _declared(tree: PyTree) -> Iterator[bool]:
    """Whether each leaf lies where Linen, NNX, Equinox or Haiku keeps a model's state."""
    for path, owner in zip(map(pieces, paths(tree)), owners(tree, _is_container), strict=True):
        haiku = path[-2:-1] in (("mean_ema",), ("var_ema",))
        yield owner is not None or "batch_stats" in path or haiku


def _equinox_pairs(tree: PyTree) -> Iterator[tuple[int, int]]:
    start = 0
    for node in jax.tree.leaves(tree, _is_equinox_state):
        # A `State`'s keys are the paths of the fields that index it.
        entries = (
            zip(*node.tree_flatten(), strict=True) if _is_equinox_state(node) else [(node, "")]
        )
        for value, key in entries:
            if str(key).endswith(("ema_state_index", "batch_state_index")):
                yield start, start + 1
            start += len(jax.tree.leaves(value))


def statistic_pairs(tree: PyTree) -> list[tuple[int, int]]:
    """Returns the leaf indices of each batch-norm layer's running mean and variance."""
    index = {pieces(path): i for i, path in enumerate(paths(tree))}
    declared, pairs = list(_declared(tree)), list(_equinox_pairs(tree))
    for path, i in index.items():
        layer, name = path[:-1], path[-1] if path else ""
        if path[-2:] == ("mean_ema", "average"):
            variance = (*layer[:-1], "var_ema", name)
        else:
            variance = (*layer, _VARIANCES.get(name, ""))
        affine = (*layer, "scale") in index or (*layer, "bias") in index
        if variance in index and (declared[i] or affine or name == "running_mean"):
            pairs.append((i, index[variance]))
    return sorted(pairs)


def state_indices(tree: PyTree) -> set[int]:
    """Returns the indices of all running statistics, with their counters and other such state."""
    paired = {i for pair in statistic_pairs(tree) for i in pair}
    return paired | {i for i, declared in enumerate(_declared(tree)) if declared}
