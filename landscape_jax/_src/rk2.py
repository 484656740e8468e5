"""Second-order Runge-Kutta gradients, to put before any optimizer."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax.checks import (
    calling_value_fn,
    check_number,
    check_rate,
    require_params,
    require_value_fn,
)
from _lossax.trees import Mask, PyTree, is_floating, resolve_mask, wide_dtype

_FRACTIONS = {"midpoint": 1 / 2, "ralston": 2 / 3, "heun": 1.0}


class RK2State(NamedTuple):
    """The state of `rk2`.

    Attributes:
        count: An int32 scalar: the steps so far, for a schedule.
        skipped: An int32 scalar: the steps whose probe was not finite, so that g1 was passed on.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array


def rk2(
    step_size: optax.ScalarOrSchedule,
    method: str | ArrayLike = "heun",
    *,
    mask: Mask | None = None,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces the gradient by a second-order Runge-Kutta estimate. Put it first in a chain.

    With h = `step_size` and the incoming gradient g1,

        g2 = ∇L(θ - q h g1),    g = g1 + (g2 - g1) / (2 q).

    `update` needs `params` and `value_fn=`, the loss that gave g1: the same batch,
    keys and mode. A step costs one more gradient. The result is of second order only before plain
    SGD whose learning rate is `step_size`. If g2 is not finite, g1 is passed on
    and `state.skipped` counts it.

    Keep it outside `optax.masked` and `optax.partition`, which hide leaves that the loss needs.
    Inside `optax.MultiSteps`, `value_fn` must cover all the accumulated micro-batches.

    Args:
        step_size: The probe's step, a number or a schedule; usually the learning rate.
        method: `"midpoint"` (q = 1/2), `"ralston"` (2/3), `"heun"` (1), or q itself.
        mask: The leaves that are trained, as in optax. The probe leaves the others where they are,
            and their updates pass through. Under `optax.inject_hyperparams`, a function needs
            `static_args="mask"`.
        axis_name: Inside `shard_map` or `pmap`, the axis over which to average g2.

    Examples:
        >>> tx = optax.chain(rk2(0.1, "heun"), optax.sgd(0.1))
        >>> loss, theta = lambda p: p**4 / 4, jnp.float32(1)
        >>> updates, _ = tx.update(jax.grad(loss)(theta), tx.init(theta), theta, value_fn=loss)
        >>> round(float(theta + updates), 5)
        0.91355

    References:
        Im, Tao and Branson, *An Empirical Analysis of the Optimization of Deep Network Loss
        Surfaces*, arXiv:1612.04010.
    """
    fraction = _fraction(step_size, method)

    def init(params: optax.Params) -> RK2State:
        return RK2State(count=jnp.zeros((), jnp.int32), skipped=jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        value_fn: Callable[[optax.Params], jax.Array] | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, RK2State]:
        params = require_params(params, "rk2")
        loss = require_value_fn(value_fn, "rk2")
        step = step_size(state.count) if callable(step_size) else step_size

        def probe_gradient(probe: PyTree) -> PyTree:
            with calling_value_fn(probe, if_hidden="Chain rk2 before them, with its own `mask`."):
                return _value_and_grad(loss, probe, False, axis_name)[1]

        updates, finite = _corrected(updates, params, probe_gradient, step, fraction, mask)
        skipped = jnp.where(finite, state.skipped, optax.safe_increment(state.skipped))
        return updates, RK2State(optax.safe_increment(state.count), skipped)

    return optax.GradientTransformationExtraArgs(init, update)


def rk2_value_and_grad(
    fn: Callable[..., Any],
    step_size: optax.ScalarOrSchedule,
    method: str | ArrayLike = "heun",
    has_aux: bool = False,
    *,
    mask: Mask | None = None,
    axis_name: Hashable | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but with the gradient of `rk2`.

    Use it where extra arguments cannot reach the optimizer, as with Flax's `TrainState`. The
    value and the auxiliary outputs, such as running statistics, are those of the first pass alone.
    With a schedule, call the result with `count=`, the number of steps so far. With
    `axis_name`, the value and both gradients are averaged over that axis.

    Examples:
        >>> value, grad = rk2_value_and_grad(lambda p: p**4 / 4, 0.1, "midpoint")(1.0)
        >>> float(value), round(float(grad), 5)
        (0.25, 0.85737)
    """
    fraction = _fraction(step_size, method)

    def value_and_grad(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        if callable(step_size) and "count" not in kwargs:
            raise ValueError("`step_size` is a schedule, so pass the step number as `count=`.")
        step = step_size(kwargs.pop("count")) if callable(step_size) else step_size
        at = lambda p: _value_and_grad(lambda q: fn(q, *args, **kwargs), p, has_aux, axis_name)
        value, grads = at(params)
        return value, _corrected(grads, params, lambda p: at(p)[1], step, fraction, mask)[0]

    return value_and_grad


def _fraction(step_size: optax.ScalarOrSchedule, method: str | ArrayLike) -> Any:
    """Checks the options and returns q."""
    check_rate("step_size", step_size)
    if isinstance(method, str) and method in _FRACTIONS:
        return _FRACTIONS[method]
    expected = f"one of {', '.join(map(repr, _FRACTIONS))} or a positive number"
    check_number("method", method, lambda q: 0 < q < math.inf, expected)
    return method


def _corrected(
    grads: PyTree,
    params: PyTree,
    gradient_at: Callable[[PyTree], PyTree],
    step: Any,
    fraction: Any,
    mask: Mask | None,
) -> tuple[PyTree, jax.Array]:
    """Returns the RK2 gradient, and whether it is finite; if not, `grads` stands in for it."""
    chosen = resolve_mask(True if mask is None else mask, params)
    moves = jax.tree.map(lambda flag, p: flag and is_floating(p), chosen, params)

    def advance(move: bool, p: jax.Array, g: jax.Array) -> jax.Array:
        if not move:
            return p
        return (p - jnp.asarray(fraction * step, wide_dtype(p)) * g).astype(jnp.result_type(p))

    def combine(move: bool, first: jax.Array, second: jax.Array) -> jax.Array:
        if not move:
            return first
        weight = jnp.asarray(0.5 / fraction, wide_dtype(first))
        return ((1 - weight) * first + weight * second).astype(jnp.result_type(first))

    probed = gradient_at(jax.tree.map(advance, moves, params, grads))
    blend = jax.tree.map(combine, moves, grads, probed)
    finite = jnp.asarray(True)
    for move, leaf in zip(jax.tree.leaves(moves), jax.tree.leaves(blend), strict=True):
        if move:
            finite &= jnp.isfinite(leaf).all()

    def select(move: bool, p: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
        if not is_floating(p):
            return jnp.zeros_like(p)
        return jnp.where(finite, new, old) if move else old

    return jax.tree.map(select, moves, params, blend, grads), finite


def _value_and_grad(
    fn: Callable[[PyTree], Any], params: PyTree, has_aux: bool, axis_name: Hashable | None
) -> tuple[Any, PyTree]:
    if axis_name is None:
        return jax.value_and_grad(fn, has_aux=has_aux, allow_int=True)(params)

    # `shard_map` sums the gradients of replicated inputs by itself only under `check_vma`.
    # Averaging both the loss and the gradient is right with and without it.
    def mean_fn(p: PyTree) -> Any:
        loss, aux = fn(p) if has_aux else (fn(p), None)
        return jax.lax.pmean(loss, axis_name), aux

    (loss, aux), grads = jax.value_and_grad(mean_fn, has_aux=True, allow_int=True)(params)
    grads = jax.tree.map(lambda g: jax.lax.pmean(g, axis_name) if is_floating(g) else g, grads)
    return ((loss, aux) if has_aux else loss), grads
