"""A quasi-Newton step, with optax's strong Wolfe search."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from kbfgs_jax._src.full_batch.inverses import Dense, Limited
from kbfgs_jax._src.full_batch.vectors import matmul

_SEARCH_STEPS = 20  # As in `optax.lbfgs`.


class Step(NamedTuple):
    """The outcome of `step`, with the loss and its gradient at `x + change`."""

    change: jax.Array
    value: jax.Array
    gradient: jax.Array
    inverse: Dense | Limited
    fresh: jax.Array
    evaluations: jax.Array
    accepted: jax.Array


def step(
    loss: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
    live: jax.Array,
    leaves: Sequence[Any],
    inverse: Dense | Limited,
    fresh: jax.Array,
    failures: jax.Array,
) -> Step:
    """Searches along −Hg, and updates H with the step that it takes.

    A failed search moves nothing and evaluates the loss again at `x`. If that differs from
    `value`, the loss has changed since `value` was cached, and H is kept. Otherwise H restarts.

    Args:
        loss: A function of the parameters as one vector.
        x: The parameters.
        value: The loss at `x`.
        gradient: Its gradient.
        live: Which parameters may move.
        leaves: The arrays that make up `x`.
        inverse: H.
        fresh: Whether H is yet to learn anything, so that the step follows the gradient.
        failures: How many searches in a row have failed.
    """
    g = jnp.where(live, gradient, 0)
    # A search halves its step at least, so repeated failures go through three ranges of lengths.
    length = jnp.power(jnp.asarray(0.5**_SEARCH_STEPS, x.dtype), jnp.maximum(failures - 1, 0) % 3)
    steepest = g / jnp.max(jnp.abs(g))
    steepest *= length / jnp.linalg.norm(steepest)
    direction = -jnp.where(live, jnp.where(fresh, steepest, inverse.times(g, leaves)), 0)
    downhill = matmul(direction, g) < 0
    direction = jnp.where(downhill, direction, 0)

    search = optax.scale_by_zoom_linesearch(_SEARCH_STEPS, initial_guess_strategy="one")
    s, found = search.update(
        direction, search.init(x), x, value=value, grad=gradient, value_fn=loss
    )
    decreased = (found.value < value) | (found.info.decrease_error <= 0)
    accepted = downhill & decreased & jnp.isfinite(found.value) & jnp.isfinite(found.grad).all()
    new_value, new_gradient = lax.cond(
        accepted, lambda: (found.value, found.grad), lambda: jax.value_and_grad(loss)(x)
    )

    y = jnp.where(live, new_gradient - gradient, 0)
    sy, yy = matmul(s, y), matmul(y, y)
    curved = accepted & (sy > 0) & jnp.isfinite(sy / yy + yy / sy)
    sBs = -found.learning_rate * matmul(s, g)
    inverse = lax.cond(curved, lambda: inverse.update(s, y, sBs, fresh), lambda: inverse)
    # Rounding differs between two compiled copies of one loss.
    stale = jnp.abs(new_value - value) > jnp.sqrt(jnp.finfo(x.dtype).eps) * jnp.abs(value)
    fresh = jnp.where(accepted, fresh & ~curved, fresh | ~stale)
    evaluations = found.info.num_linesearch_steps.astype(jnp.int32) + ~accepted
    change = jnp.where(accepted, s, 0)
    return Step(change, new_value, new_gradient, inverse, fresh, evaluations, accepted)
