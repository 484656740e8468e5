"""Turns a recipe into an optax transformation: the state, the start, and the optax contract."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from _lossax import checks
from _lossax.trees import PyTree, fill, floating, wide_dtype
from kbfgs_jax._src.linalg.factors import all_finite, choose
from kbfgs_jax._src.statistics import sharding
from kbfgs_jax._src.statistics.moments import Probe
from kbfgs_jax._src.statistics.network import Network, Reservation, Scope
from kbfgs_jax._src.statistics.passes import ValueFn
from kbfgs_jax._src.statistics.slots import BlockShape
from kbfgs_jax._src.tools import treatments

T = TypeVar("T")


class KBFGSState(NamedTuple):
    """The state of every K-BFGS transformation.

    Layers of one padded shape are stacked, under a name such as `"800x1008"`, so that a deep
    network compiles and runs as a few batched operations. Read a counter from inside any chain
    with `optax.tree.get(state, "capped_steps")`.
    """

    count: jax.Array  # type: ignore[assignment]  # Steps taken; int32, like the next two.
    skipped_updates: jax.Array  # Factor updates left out as undefined or not finite.
    capped_steps: jax.Array  # Steps that the safeguard shortened.
    started: dict[str, jax.Array]  # Whether each layer of a stack has its first factors.
    curvature: dict[str, Any]  # Each stack's factors; float32 or wider, not parameter-shaped.
    history: Any  # Momentum, and whatever else the recipe carries between steps.


class Moments(NamedTuple):
    """What the first factors of a stack are made from, averaged over a warm start's batches."""

    inputs: jax.Array  # A: (stack, inputs, inputs), or its diagonal (stack, inputs).
    positions: jax.Array  # P: (stack, 1).


class Recipe(NamedTuple):
    """One variant of K-BFGS. It sees floating leaves only, and gradients in float32 or wider.

    Attributes:
        name: The public function's name, for messages.
        dense_inputs: Whether a stack starts from the whole of A, or else from its diagonal.
        start: Returns a stack's `curvature`: any tree of arrays that lead with the stack.
        init: Returns the first `history`, given the parameters.
        update: Returns the updates and the state, given gradients, state, parameters and
            network. The state holds just this network's layers, all started unless the batch
            was not finite. The driver advances `count`.
        blank: If given, the `curvature` to begin with, from the block shape, the size of the
            stack and the dtype. Then only `warm_start` calls `start`.
    """

    name: str
    dense_inputs: Callable[[BlockShape], bool]
    start: Callable[[BlockShape, Moments], Any]
    init: Callable[[PyTree], Any]
    update: Callable[[PyTree, KBFGSState, PyTree, Network], tuple[PyTree, KBFGSState]]
    blank: Callable[[BlockShape, int, jnp.dtype], Any] | None = None


Visitor: TypeAlias = Callable[[Recipe, Scope, KBFGSState, PyTree], KBFGSState]


def when(condition: jax.Array | bool, change: Callable[[T], T], value: T) -> T:
    """Returns `change(value)` if the condition holds, and else `value`."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, lambda x: optax.tree.cast_like(change(x), x), lambda x: x, value)
    # Outside `jit`, `lax.cond` would compile the new closure at every step.
    return change(value) if condition else value


def tally(counter: jax.Array, *events: jax.Array) -> jax.Array:
    """Adds the number of set flags to a counter, which stops at its largest value."""
    total = counter + sum(jnp.sum(flags, dtype=counter.dtype) for flags in events)
    return jnp.where(total < counter, jnp.iinfo(counter.dtype).max, total)


def _blank(recipe: Recipe, block: BlockShape, count: int, dtype: jnp.dtype) -> Any:
    if recipe.blank is not None:
        return jax.tree.map(jnp.copy, recipe.blank(block, count, dtype))  # No shared buffers.
    sides = (block.inputs,) * (2 if recipe.dense_inputs(block) else 1)
    zeros = lambda *shape: jnp.zeros((count, *shape), dtype)
    shapes = jax.eval_shape(lambda: recipe.start(block, Moments(zeros(*sides), zeros(1))))
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def _empty_state(recipe: Recipe, params: PyTree, scope: Scope) -> KBFGSState:
    room = Reservation(params, scope)
    started = {str(block): jnp.zeros(count, bool) for block, count in room.counts.items()}
    curvature = {
        str(block): _blank(recipe, block, n, room.dtype) for block, n in room.counts.items()
    }
    zero: Any = lambda: jnp.zeros((), jnp.int32)
    if not jax.tree.leaves(params):
        # `optax.tree_map_params` calls `init` on no leaves. A leaf where the stacks would be tells
        # it that they are not parameter-shaped.
        started, curvature = zero(), zero()
    history = recipe.init(floating(params, params))
    return KBFGSState(zero(), zero(), zero(), started, curvature, history)


def narrow(state: KBFGSState, network: Network) -> KBFGSState:
    """Keeps the slots that the network's layers use."""

    def pick(stacks: dict[str, PyTree]) -> dict[str, PyTree]:
        used = lambda slots: lambda x: x if len(x) == len(slots) else x[slots]
        return {
            name: jax.tree.map(used(network.slots(name)), stacks[name]) for name in network.blocks
        }

    return state._replace(started=pick(state.started), curvature=pick(state.curvature))


def widen(used: KBFGSState, state: KBFGSState, network: Network) -> KBFGSState:
    """Undoes `narrow`, taking the other slots and all dtypes from `state`."""

    def put(stacks: dict[str, PyTree], new: dict[str, PyTree]) -> dict[str, PyTree]:
        def merge(name: str) -> PyTree:
            slots = network.slots(name)
            place = lambda x, y: y if len(x) == len(slots) else x.at[slots].set(y.astype(x.dtype))
            return jax.tree.map(place, stacks[name], new[name])

        return stacks | {name: merge(name) for name in new} if new else stacks

    started, curvature = put(state.started, used.started), put(state.curvature, used.curvature)
    return optax.tree.cast_like(used._replace(started=started, curvature=curvature), state)


def measure_moments(recipe: Recipe, network: Network) -> dict[str, Moments]:
    def measure(block: BlockShape, probe: Probe) -> Moments:
        inputs = probe.gram() if recipe.dense_inputs(block) else probe.diagonal()
        return Moments(inputs, jnp.asarray(probe.positions))

    return {name: measure(network.blocks[name], p) for name, p in network.first_pass().items()}


def start_layers(
    recipe: Recipe, network: Network, moments: dict[str, Moments], state: KBFGSState
) -> KBFGSState:
    """Starts each layer that has not started, unless its first factors are not finite."""
    started, curvature = dict(state.started), dict(state.curvature)
    for name, block in network.blocks.items():
        fresh = recipe.start(block, moments[name])
        usable = ~started[name] & all_finite(fresh)
        curvature[name] = choose(usable, fresh, curvature[name])
        started[name] = started[name] | usable
    return state._replace(started=started, curvature=curvature)


def _step(
    recipe: Recipe, network: Network, gradients: PyTree, state: KBFGSState, params: PyTree
) -> tuple[PyTree, KBFGSState]:
    network.begin(params)
    used = narrow(state, network)
    if network.blocks and recipe.blank is None:
        start = lambda x: start_layers(recipe, network, measure_moments(recipe, network), x)
        due = ~jnp.concatenate(list(used.started.values())).all()
        used = when(due, start, used._replace(history=None))._replace(history=state.history)
    wide = jax.tree.map(lambda g, p: g.astype(wide_dtype(p)), gradients, params)
    updates, used = recipe.update(wide, used, params, network)
    used = used._replace(count=optax.safe_increment(state.count))
    return optax.tree.cast_like(updates, gradients), widen(used, state, network)


def transformation(recipe: Recipe, scope: Scope) -> optax.GradientTransformationExtraArgs:
    """Returns the optax transformation that follows a recipe."""

    def init(params: optax.Params) -> KBFGSState:
        return _empty_state(recipe, params, scope)

    def update(
        updates: optax.Updates,
        state: KBFGSState,
        params: optax.Params | None = None,
        *,
        value_fn: ValueFn | None = None,
        kbfgs_visitor: Visitor | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, KBFGSState]:
        params = checks.require_params(params, recipe.name)
        if kbfgs_visitor is not None:
            return updates, kbfgs_visitor(recipe, scope, state, params)
        network = Network(checks.require_value_fn(value_fn, recipe.name), params, scope)
        treatments.warn_of_surprises(network)
        gradients = floating(updates, params)
        work = functools.partial(_step, recipe, network)
        step = sharding.untyped(work, network.trace.mesh, like=(gradients, state))
        steps, state = step(gradients, state, floating(params, params))
        return fill(steps, params, jnp.zeros_like), state

    return optax.GradientTransformationExtraArgs(init, update)


def is_state(node: Any) -> bool:
    return isinstance(node, KBFGSState)


def states_in(state: optax.OptState) -> list[KBFGSState]:
    """Returns the K-BFGS states inside any optimizer's, of which there must be at least one."""
    found = [node for node in jax.tree.leaves(state, is_leaf=is_state) if is_state(node)]
    if not found:
        raise ValueError(
            "The optimizer holds no K-BFGS transformation. Pass one, or a chain with one."
        )
    return found


def visit(
    tx: optax.GradientTransformationExtraArgs, params: PyTree, value_fn: ValueFn, visitor: Visitor
) -> optax.OptState:
    """Returns `tx.init(params)`, with each K-BFGS state in it as the visitor returned it."""
    state = tx.init(params)
    states_in(state)
    # An extra argument is the one message that reaches a transformation inside any chain.
    _, visited = tx.update(
        optax.tree.zeros_like(params), state, params, value_fn=value_fn, kbfgs_visitor=visitor
    )
    return jax.tree.map(lambda a, b: b if is_state(a) else a, state, visited, is_leaf=is_state)
