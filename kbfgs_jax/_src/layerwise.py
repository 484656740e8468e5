"""The optax contract, for a method that steps on the layers of a loss."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.replicas import AxisName, varying_like
from _lossax.trees import Mask, PyTree, fill, floating, wide_dtype
from kbfgs_jax._src.state import KBFGSState, PublishedState
from kbfgs_jax._src.statistics import sharding
from kbfgs_jax._src.statistics.moments import InputMoment
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.passes import ValueFn
from kbfgs_jax._src.statistics.slots import Layouts, Slots
from kbfgs_jax._src.tools.treatments import warn_of_fallbacks

T = TypeVar("T")
S = TypeVar("S", KBFGSState, PublishedState)


def check_options(memory: int | None, update_period: ArrayLike = 1) -> None:
    checks.check_number(
        "update_period", update_period, lambda x: x >= 1 and x % 1 == 0, "a positive integer"
    )
    if memory is not None:
        checks.check_count("memory", memory)


def when(condition: jax.Array | bool, change: Callable[[T], T], value: T) -> T:
    """Returns `change(value)` if the condition holds, and else `value`."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, lambda x: optax.tree.cast_like(change(x), x), lambda x: x, value)
    # Outside `jit`, `lax.cond` would compile the new closure at every step.
    return change(value) if condition else value


def transformation(
    name: str,
    init: Callable[[PyTree, Slots], S],
    step: Callable[[PyTree, S, PyTree, Network], tuple[PyTree, S]],
    start: Callable[[S, Network, dict[str, InputMoment]], S],
    *,
    mask: Mask | None,
    layouts: Layouts | None,
    axis_name: AxisName,
    published: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation from three functions, which see floating leaves only.

    Args:
        name: The public function's name, for messages.
        init: Returns the first state, given the parameters and the slots for their factors.
        step: Returns the updates and the state, given gradients in float32 or wider, the state,
            the parameters and the network. It need not advance `count` or keep dtypes.
        start: Sets the input factors from measured moments. `update` calls it in place of `step`
            if it is given `warm_start`, the losses to measure on.
        mask: The user's argument.
        layouts: The user's argument.
        axis_name: The user's argument.
        published: Whether the method needs captured statistics for all its factors.
    """
    reserve = functools.partial(Slots, mask=mask, layouts=layouts, compact=not published)

    def init_fn(params: optax.Params) -> S:
        return init(floating(params, params), reserve(params))

    def update_fn(
        updates: optax.Updates,
        state: S,
        params: optax.Params | None = None,
        *,
        value_fn: ValueFn | None = None,
        warm_start: Iterable[ValueFn] | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, S]:
        params = checks.require_params(params, name)
        slots, gradients = reserve(params), floating(updates, params)
        find = lambda fn, by_gradient: Network(fn, params, slots, axis_name, gradients, by_gradient)
        network = find(checks.require_value_fn(value_fn, name), not published)
        if warm_start is not None:
            return updates, _warm(start, state, (find(fn, False) for fn in warm_start))
        if published:
            warn_of_fallbacks(network)

        def work(gradients: PyTree, state: S, params: PyTree) -> tuple[PyTree, S]:
            network.begin(params)
            state = varying_like(state, gradients)  # A new state is typed as equal on all devices.
            wide = jax.tree.map(lambda g, p: g.astype(wide_dtype(p)), gradients, params)
            steps, new = step(wide, state, params, network)
            new = new._replace(count=optax.safe_increment(state.count))
            return optax.tree.cast_like((steps, new), (gradients, state))

        untyped = sharding.untyped(work, network.trace.mesh, like=(gradients, state))
        steps, state = untyped(gradients, state, floating(params, params))
        return fill(steps, params, jnp.zeros_like), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _warm(start: Callable[..., S], state: S, networks: Iterable[Network]) -> S:
    """Starts the factors from the mean of the networks' input moments."""
    mean: Any = None
    network: Network
    for count, network in enumerate(networks, start=1):

        def measure(leaves: PyTree, curvature: dict, network: Network = network) -> PyTree:
            network.begin(leaves)
            return network.input_moments(curvature)

        moments = sharding.untyped(measure, network.trace.mesh)(network.leaves, state.curvature)
        mean = moments if count == 1 else optax.incremental_update(moments, mean, 1 / count)
    if mean is None:
        return state
    started = lambda state, mean: optax.tree.cast_like(start(state, network, mean), state)
    return sharding.untyped(started, network.trace.mesh, like=state)(state, mean)
