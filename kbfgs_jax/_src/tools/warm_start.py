"""Starting the input factors from many batches."""

import itertools
from collections.abc import Iterable

import jax
import optax

from _lossax import checks
from kbfgs_jax._src.state import is_state, states_in
from kbfgs_jax._src.statistics.passes import ValueFn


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

    states_in(state := tx.init(params))
    # An extra argument reaches a transformation inside any chain.
    zeros, losses = optax.tree.zeros_like(params), itertools.chain([first], batches)
    _, warmed = tx.update(zeros, state, params, value_fn=first, warm_start=losses)
    before, after = (jax.tree.leaves([x.curvature for x in states_in(s)]) for s in (state, warmed))
    changed = ((old != new).any() for old, new in zip(before, after, strict=True))
    if not any(isinstance(flag, jax.core.Tracer) or flag for flag in changed):
        raise ValueError(
            "`warm_start` started no layer. The losses must be finite and have a layer (see "
            "`describe`), and `tx` must not put off its first update, as `optax.MultiSteps` does."
        )
    return jax.tree.map(
        lambda old, new: new if is_state(old) else old, state, warmed, is_leaf=is_state
    )
