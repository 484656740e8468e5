"""Turns a recipe into an optax transformation: the state, the start, and the optax contract."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from _lossax import checks
from _lossax.trees import PyTree, wide_dtype
from kbfgs_jax import _sharding
from kbfgs_jax._factors import all_finite, choose
from kbfgs_jax._layouts import BlockShape
from kbfgs_jax._network import Network, Reservation, Scope, ValueFn, fill, floating
from kbfgs_jax._statistics import Probe

T = TypeVar("T")


class KBFGSState(NamedTuple):
    """The state of every K-BFGS transformation.

    Layers of one padded shape are stacked, under a name such as ``"800x1008"``, so that a deep
    network compiles and runs as a few batched operations. Read a counter from inside any chain
    with ``optax.tree.get(state, "capped_steps")``.
    """

    count: jax.Array  # Steps taken; int32, like the next two.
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
        start: Returns a stack's ``curvature``: any tree of arrays that lead with the stack.
        init: Returns the first ``history``, given the parameters.
        update: Returns the updates and the state, given gradients, state, parameters and
            network. The state holds just this network's layers, all started unless the batch
            was not finite. The driver advances ``count``.
        blank: If given, the ``curvature`` to begin with, from the block shape, the size of the
            stack and the dtype. Then only ``warm_start`` calls ``start``.
    """

    name: str
    dense_inputs: Callable[[BlockShape], bool]
    start: Callable[[BlockShape, Moments], Any]
    init: Callable[[PyTree], Any]
    update: Callable[[PyTree, KBFGSState, PyTree, Network], tuple[PyTree, KBFGSState]]
    blank: Callable[[BlockShape, int, jnp.dtype], Any] | None = None


def when(condition: jax.Array | bool, change: Callable[[T], T], value: T) -> T:
    """Returns ``change(value)`` if the condition holds, and else ``value``."""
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
    moments = Moments(*(jax.ShapeDtypeStruct((count, *shape), dtype) for shape in (sides, (1,))))
    shapes = jax.eval_shape(lambda moments: recipe.start(block, moments), moments)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def _empty_state(recipe: Recipe, params: PyTree, scope: Scope) -> KBFGSState:
    room = Reservation(params, scope)
    started = {str(block): jnp.zeros(count, bool) for block, count in room.counts.items()}
    curvature = {
        str(block): _blank(recipe, block, n, room.dtype) for block, n in room.counts.items()
    }
    zero = lambda: jnp.zeros((), jnp.int32)
    # `optax.tree_map_params` calls `init` on no leaves. A leaf where the stacks would be tells it
    # that they are not parameter-shaped.
    stacks: Any = (started, curvature) if jax.tree.leaves(params) else (zero(), zero())
    return KBFGSState(zero(), zero(), zero(), *stacks, recipe.init(floating(params, params)))


def _narrow(stacks: dict[str, PyTree], network: Network) -> dict[str, PyTree]:
    """Picks the slots that the network's layers use."""

    def pick(name: str) -> PyTree:
        slots = network.slots(name)
        return jax.tree.map(lambda x: x if len(x) == len(slots) else x[slots], stacks[name])

    return {name: pick(name) for name in network.blocks}


def _widen(
    stacks: dict[str, PyTree], used: dict[str, PyTree], network: Network
) -> dict[str, PyTree]:
    """Undoes ``_narrow``."""

    def put(name: str) -> PyTree:
        slots = network.slots(name)
        merge = lambda x, new: new if len(x) == len(slots) else x.at[slots].set(new.astype(x.dtype))
        return jax.tree.map(merge, stacks[name], used[name])

    return stacks | {name: put(name) for name in used} if used else stacks


def _moments(recipe: Recipe, network: Network) -> dict[str, Moments]:
    def measure(block: BlockShape, probe: Probe) -> Moments:
        inputs = probe.gram() if recipe.dense_inputs(block) else probe.diagonal()
        return Moments(inputs, jnp.asarray(probe.positions))

    return {name: measure(network.blocks[name], p) for name, p in network.first_pass().items()}


def _start(recipe: Recipe, network: Network, moments: dict[str, Moments], stacks: Any) -> Any:
    """Starts each layer that has not started, unless its first factors are not finite."""
    started, curvature = map(dict, stacks)
    for name, block in network.blocks.items():
        fresh = recipe.start(block, moments[name])
        usable = ~started[name] & all_finite(fresh)
        curvature[name] = choose(usable, fresh, curvature[name])
        started[name] = started[name] | usable
    return started, curvature


def _step(
    recipe: Recipe, network: Network, gradients: PyTree, state: KBFGSState, params: PyTree
) -> tuple[PyTree, KBFGSState]:
    network.begin(params, share=network.trace.merges)
    stacks = _narrow(state.started, network), _narrow(state.curvature, network)
    if network.blocks and recipe.blank is None:
        start = lambda stacks: _start(recipe, network, _moments(recipe, network), stacks)
        stacks = when(~jnp.concatenate(list(stacks[0].values())).all(), start, stacks)
    used = state._replace(started=stacks[0], curvature=stacks[1])
    gradients = jax.tree.map(lambda g, p: g.astype(wide_dtype(p)), gradients, params)
    updates, used = recipe.update(gradients, used, params, network)
    new_state = used._replace(
        count=optax.safe_increment(state.count),
        started=_widen(state.started, used.started, network),
        curvature=_widen(state.curvature, used.curvature, network),
    )
    return updates, optax.tree.cast_like(new_state, state)


def _warm_state(
    recipe: Recipe, state: KBFGSState, params: PyTree, value_fns: Iterable[ValueFn], scope: Scope
) -> KBFGSState:
    mean: Any = None
    for count, value_fn in enumerate(value_fns, start=1):
        network = Network(checks.require_value_fn(value_fn, "warm_start"), params, scope)
        moments = _moments(recipe, network)
        mean = moments if mean is None else optax.incremental_update(moments, mean, 1 / count)
    if mean is None:
        raise ValueError("`value_fns` is empty. Pass one loss function for each batch.")
    stacks = _narrow(state.started, network), _narrow(state.curvature, network)
    started, curvature = _start(recipe, network, mean, stacks)
    return state._replace(
        started=_widen(state.started, started, network),
        curvature=_widen(state.curvature, curvature, network),
    )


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
        kbfgs_warm_start: Iterable[ValueFn] | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, KBFGSState]:
        params = checks.require_params(params, recipe.name)
        if kbfgs_warm_start is not None:
            return updates, _warm_state(recipe, state, params, kbfgs_warm_start, scope)
        network = Network(checks.require_value_fn(value_fn, recipe.name), params, scope)
        gradients = floating(updates, params)
        step = _sharding.untyped(
            functools.partial(_step, recipe, network), network.trace.mesh, (gradients, state)
        )
        steps, state = step(gradients, state, floating(params, params))
        return fill(optax.tree.cast_like(steps, gradients), params, jnp.zeros_like), state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def warm_start(
    tx: optax.GradientTransformationExtraArgs, params: optax.Params, value_fns: Iterable[ValueFn]
) -> optax.OptState:
    """Returns ``tx.init(params)``, with input factors that come from many batches.

    Without it, they come from the first batch. The 2020 paper uses the whole training set.

    Args:
        tx: A K-BFGS transformation, or a chain that holds one.
        params: The initial parameters.
        value_fns: One loss function for each batch. The batches count equally. An iterator is
            read once, so it can stream.

    Examples:
        >>> from kbfgs_jax import kbfgs_2020
        >>> params, batches = {"kernel": jnp.ones((3, 2))}, jnp.arange(24.0).reshape(2, 4, 3)
        >>> loss = lambda p, x: jnp.mean((x @ p["kernel"]) ** 2)
        >>> value_fns = (lambda p, x=x: loss(p, x) for x in batches)
        >>> warm_start(kbfgs_2020(0.3, 0.3), params, value_fns).started["3x2"].tolist()
        [True]
    """
    state = tx.init(params)
    is_ours = lambda node: isinstance(node, KBFGSState)
    # An extra argument is the one message that reaches a transformation inside any chain.
    _, warmed = optax.with_extra_args_support(tx).update(
        optax.tree.zeros_like(params), state, params, kbfgs_warm_start=value_fns
    )
    ours = filter(is_ours, jax.tree.leaves(warmed, is_leaf=is_ours))
    if not any(flags.any() for found in ours for flags in jax.tree.leaves(found.started)):
        raise ValueError(
            "`warm_start` started no layer. `tx` must hold a K-BFGS transformation that acts on "
            "its first update, and the losses must be finite and have a layer: see `describe`."
        )
    return jax.tree.map(
        lambda old, new: new if is_ours(old) else old, state, warmed, is_leaf=is_ours
    )
