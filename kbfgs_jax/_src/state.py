"""The states of the transformations. Arrays of statistics are float32 or wider."""

from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax

from kbfgs_jax._src.curvature import Curvature
from kbfgs_jax._src.step_size import StepSizeState

C = TypeVar("C")


class Counters(NamedTuple):
    """Diagnostics that no step depends on; read one with `optax.tree.get(state, name)`."""

    skipped_updates: jax.Array  # Factor updates left out as undefined or not finite; int32.
    capped_steps: jax.Array  # Steps shorter than the learning rate; int32.

    @classmethod
    def zeros(cls) -> Self:
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def add(self, name: str, *events: jax.Array) -> Self:
        """Adds the number of set flags to a counter, which stops at its largest value."""
        counter = getattr(self, name)
        total = counter + sum(jnp.sum(flags, dtype=counter.dtype) for flags in events)
        total = jnp.where(total < counter, jnp.iinfo(counter.dtype).max, total)
        return self._replace(**{name: total})


class KBFGSState(NamedTuple):
    """The state of `scale_by_kbfgs`, which is the first link of `kbfgs`.

    Layers of one padded shape are stacked, under a name such as `"800x1008"`, so that a deep
    network compiles and runs as a few batched operations.
    """

    count: jax.Array  # type: ignore[assignment]  # Steps taken; int32.
    momentum: optax.Updates  # Of gradients scaled to a norm of one.
    curvature: dict[str, Curvature]  # By the name of the stack.
    second_moments: dict[str, jax.Array]  # By name, for each leaf that may have no factors.
    step_size: StepSizeState
    counters: Counters


class PublishedState(NamedTuple, Generic[C]):
    """The state of `kbfgs_2020` and `kbfgs_2021`, each with its own kind of curvature."""

    count: jax.Array  # type: ignore[assignment]  # Steps taken; int32.
    momentum: optax.Updates
    curvature: dict[str, C]  # By the name of the stack.
    started: dict[str, jax.Array]  # Whether each layer of a stack has its first factors.
    previous: optax.Params | None  # In 2021's method, the parameters one step ago.
    counters: Counters


def is_state(node: Any) -> bool:
    return isinstance(node, KBFGSState | PublishedState)


def states_in(state: optax.OptState) -> list[KBFGSState | PublishedState]:
    """Returns the K-BFGS states inside any optimizer's, of which there must be at least one."""
    found = [node for node in jax.tree.leaves(state, is_leaf=is_state) if is_state(node)]
    if not found:
        raise ValueError(
            "The optimizer holds no K-BFGS transformation. Pass one, or a chain with one."
        )
    return found


def not_parameter_shaped(field: dict[str, Any], params: optax.Params) -> Any:
    """Keeps `optax.tree_map_params` away from a field, by giving it a leaf in an empty `init`."""
    return field if jax.tree.leaves(params) else jnp.zeros((), jnp.int32)
