"""Starting the input factors from many batches."""

from collections.abc import Iterable
from typing import Any

import jax
import optax

from _lossax import checks
from _lossax.trees import PyTree, floating
from kbfgs_jax._src import transform
from kbfgs_jax._src.statistics import sharding
from kbfgs_jax._src.statistics.network import Network, Scope
from kbfgs_jax._src.statistics.passes import ValueFn
from kbfgs_jax._src.transform import KBFGSState, Moments, Recipe


def _measure(recipe: Recipe, network: Network, params: PyTree) -> dict[str, Moments]:
    def measure(params: PyTree) -> dict[str, Moments]:
        network.begin(params)
        return transform.measure_moments(recipe, network)

    return sharding.untyped(measure, network.trace.mesh)(floating(params, params))


def warm_start(
    tx: optax.GradientTransformationExtraArgs, params: optax.Params, value_fns: Iterable[ValueFn]
) -> optax.OptState:
    """Returns `tx.init(params)`, with input factors that come from many batches.

    The 2020 paper starts in this way, from the whole training set. Each batch costs one forward
    and one backward pass.

    Args:
        tx: A K-BFGS transformation, or a chain that holds one.
        params: The initial parameters.
        value_fns: One loss function for each batch, all of one model. The batches count equally.
            An iterator is read once, so it can stream.

    Examples:
        >>> import jax.numpy as jnp
        >>> from kbfgs_jax import kbfgs_2020
        >>> params, batches = {"kernel": jnp.ones((3, 2))}, jnp.arange(24.0).reshape(2, 4, 3)
        >>> loss = lambda p, x: jnp.mean((x @ p["kernel"]) ** 2)
        >>> value_fns = (lambda p, x=x: loss(p, x) for x in batches)
        >>> warm_start(kbfgs_2020(0.3, 0.3), params, value_fns).started["3x2"].tolist()
        [True]
    """
    batches = (checks.require_value_fn(value_fn, "warm_start") for value_fn in value_fns)
    if (first := next(batches, None)) is None:
        raise ValueError("`value_fns` is empty. Pass one loss function for each batch.")

    def warm(recipe: Recipe, scope: Scope, state: KBFGSState, params: PyTree) -> KBFGSState:
        network = Network(first, params, scope)
        mean: Any = _measure(recipe, network, params)
        for count, value_fn in enumerate(batches, start=2):
            moments = _measure(recipe, Network(value_fn, params, scope), params)
            mean = optax.incremental_update(moments, mean, 1 / count)

        def start(state: KBFGSState, mean: dict[str, Moments]) -> KBFGSState:
            used = transform.start_layers(recipe, network, mean, transform.narrow(state, network))
            return transform.widen(used, state, network)

        return sharding.untyped(start, network.trace.mesh, like=state)(state, mean)

    state = transform.visit(tx, params, first, warm)
    flags = jax.tree.leaves([found.started for found in transform.states_in(state)])
    if not any(isinstance(flag, jax.core.Tracer) or flag.any() for flag in flags):
        raise ValueError(
            "`warm_start` started no layer. The losses must be finite and have a layer (see "
            "`describe`), and `tx` must not put off its first update, as `optax.MultiSteps` does."
        )
    return state
