"""Optimizers for physics-informed networks, in one form. Only `self_scaled_broyden` needs a peer
library, `ssbroyden-optimistix`, which runs in our own interpreter.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ..models import pdes
from ..models.pdes import Layers, Term
from . import soap as soap_module


class Solver(NamedTuple):
    """`init(layers)` is a state. `step(layers, state, progress)` gives the next of both, where
    `progress` is the share of the time that is spent.
    """

    init: Callable[[Layers], Any]
    step: Callable[[Layers, Any, float], tuple[Layers, Any]]


def searching(terms: list[Term], tx: optax.GradientTransformationExtraArgs) -> Solver:
    """Drives a transformation that is called as `optax.lbfgs` is."""
    loss = functools.partial(pdes.loss, terms)

    def step(layers: Layers, state: Any, _: float) -> tuple[Layers, Any]:
        value, grad = optax.value_and_grad_from_state(loss)(layers, state=state)
        updates, state = tx.update(grad, state, layers, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(layers, updates), state

    # `optax.lbfgs` starts with weak types and shared buffers, which a donating step refuses.
    strong = lambda x: jnp.array(x, x.dtype)
    return Solver(lambda layers: jax.tree.map(strong, tx.init(layers)), step)


def _scheduled(terms: list[Term], tx: Any, rate: float, shape: Callable[[Any], Any]) -> Solver:
    def step(layers: Layers, state: Any, progress: float) -> tuple[Layers, Any]:
        inner, rate = state  # In the state, so that all rates share one compiled step.
        updates, inner = tx.update(jax.grad(pdes.loss, 1)(terms, layers), inner, layers)
        return optax.tree.add_scale(layers, rate * shape(progress), updates), (inner, rate)

    return Solver(lambda layers: (tx.init(layers), jnp.array(rate, float)), step)


def adam(terms: list[Term], rate: float = 1e-2) -> Solver:
    """Adam at a constant rate, as a start for another method."""
    return _scheduled(terms, optax.adam(1.0), rate, lambda _: 1)


def soap(terms: list[Term], rate: float) -> Solver:
    """SOAP with long averages and frequent refreshes, as is usual for a full batch.

    The rate warms up over a twentieth of the time, and falls to zero at the end.
    """
    shape = lambda progress: jnp.minimum(20 * progress, 1) * (1 - progress) ** 2
    return _scheduled(terms, soap_module.soap(1.0, 0.99, 0.999, period=2), rate, shape)


def self_scaled_broyden(terms: list[Term], like: Layers) -> Solver:
    """The library's solver on one flat vector, its fastest form. A step is one evaluation."""
    import ssbroyden_optimistix

    solver, unravel = ssbroyden_optimistix.SSBroyden(rtol=0.0, atol=0.0), ravel_pytree(like)[1]
    fn = lambda x, _: (pdes.loss(terms, unravel(x)), None)

    def init(layers: Layers) -> Any:
        x = ravel_pytree(layers)[0]
        state = solver.init(fn, x, None, {}, jax.ShapeDtypeStruct((), x.dtype), None, frozenset())
        return jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), state)

    def step(layers: Layers, state: Any, _: float) -> tuple[Layers, Any]:
        x, state, _ = solver.step(fn, ravel_pytree(layers)[0], None, {}, state, frozenset())
        return unravel(x), state

    return Solver(init, step)


def gauss_newton(terms: list[Term], like: Layers) -> Solver:
    """Levenberg-Marquardt on hand-written residuals, with one Jacobian row for each point."""
    unravel = ravel_pytree(like)[1]

    def over_points(transform: Callable[..., Any], x: jax.Array) -> jax.Array:
        def rows(term: Term) -> jax.Array:
            one = transform(lambda x, point: term.residual(unravel(x), point))
            return (
                jax.vmap(one, (None, 0))(x, term.points) * (term.weight / len(term.points)) ** 0.5
            )

        return jnp.concatenate([rows(term) for term in terms])

    def step(layers: Layers, damping: jax.Array, _: float) -> tuple[Layers, jax.Array]:
        x = ravel_pytree(layers)[0]
        r, jacobian = over_points(lambda fn: fn, x), over_points(jax.grad, x)
        wide = len(r) < len(x)
        gram = jacobian @ jacobian.T if wide else jacobian.T @ jacobian

        def attempt(carry: tuple) -> tuple:
            damping, _, _, attempts = carry
            lower = jax.scipy.linalg.cho_factor(gram + damping * jnp.eye(len(gram)), lower=True)
            solve = functools.partial(jax.scipy.linalg.cho_solve, lower)
            change = -solve(r) @ jacobian if wide else -solve(r @ jacobian)
            new, linear = over_points(lambda fn: fn, x + change), r + jacobian @ change
            ratio = jnp.where(new @ new < r @ r, (r @ r - new @ new) / (r @ r - linear @ linear), 0)
            factor = jnp.where(
                ratio > 0, jnp.maximum(1 / 3, 1 - (2 * ratio - 1) ** 3), 2 << attempts
            )
            return damping * factor, jnp.where(ratio > 0, change, 0), ratio > 0, attempts + 1

        start: Any = jnp.where(damping > 0, damping, 1e-2 * jnp.trace(gram)), 0 * x, False, 0
        damping, change, *_ = jax.lax.while_loop(lambda c: ~c[2] & (c[3] < 8), attempt, start)
        return unravel(x + change), damping

    return Solver(lambda _: jnp.zeros(()), step)
