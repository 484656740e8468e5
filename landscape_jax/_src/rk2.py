"""Second-order Runge-Kutta gradients, to put before any optimizer."""

import math
from collections.abc import Callable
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
from _lossax.replicas import AxisName, Replicas, replicas_for_gradient
from _lossax.trees import Mask, PyTree, is_floating, resolve_mask, wide_dtype

_FRACTIONS = {"midpoint": 1 / 2, "ralston": 2 / 3, "heun": 1.0}


class RK2State(NamedTuple):
    """The state of `rk2`.

    Attributes:
        count: An int32 scalar: the steps so far, for a schedule.
        skipped: An int32 scalar: the steps whose probe was not finite, and that went uncorrected.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array


def rk2(
    step_size: optax.ScalarOrSchedule,
    method: str | ArrayLike = "heun",
    *,
    mask: Mask | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Corrects the gradient to a second-order Runge-Kutta estimate, before any optimizer.

    With h = `step_size` and the incoming gradient g, it passes on

        g + (∇L(θ - q h g) - ∇L(θ)) / (2 q).

    `update` needs `params` and `value_fn=`, this step's loss L: the same batch, keys and mode.
    The result is of second order only before plain SGD whose learning rate is `step_size`. If the
    correction is not finite, g is passed on and `state.skipped` counts it.

    g need not be ∇L(θ): `optax.MultiSteps` may have accumulated it, or an earlier transformation
    added weight decay. What an earlier transformation froze stays zero. Where g is ∇L(θ), `jit`
    usually computes it once, so that a step costs one more gradient; pass `grad=`, as to optax's
    line searches, to be sure of that. Keep it outside `optax.masked` and `optax.partition`, which
    hide leaves that the loss needs.

    Args:
        step_size: The probe's step, a number or a schedule; usually the learning rate.
        method: `"midpoint"` (q = 1/2), `"ralston"` (2/3), `"heun"` (1), or q itself.
        mask: The leaves that are trained, as in optax. The probe leaves the others where they are,
            and their updates pass through. Under `optax.inject_hyperparams`, a function needs
            `static_args="mask"`.
        axis_name: The mapped axes whose devices split the batch, or `()` for separate models.
            By default they are read from the types and the loss, or asked for.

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
        grad: optax.Updates | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, RK2State]:
        params = require_params(params, "rk2")
        loss = require_value_fn(value_fn, "rk2")
        step = step_size(state.count) if callable(step_size) else step_size

        with calling_value_fn(params, if_hidden="Chain rk2 before them, with its own `mask`."):
            replicas = replicas_for_gradient(axis_name, loss, params, updates)
            gradient = lambda at: _value_and_grad(loss, at, False, replicas)[1]
            base = gradient(params) if grad is None else grad
        correction = _correction(updates, base, params, gradient, step, fraction, mask)
        correction = jax.tree.map(_spare_frozen, correction, updates, base, is_leaf=_is_none)
        updates, finite = _corrected(updates, correction, params, replicas)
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
    axis_name: AxisName = None,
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
        loss = lambda at: fn(at, *args, **kwargs)
        replicas = replicas_for_gradient(axis_name, loss, params)
        gradient = lambda at: _value_and_grad(loss, at, has_aux, replicas)[1]
        value, grads = _value_and_grad(loss, params, has_aux, replicas)
        correction = _correction(grads, grads, params, gradient, step, fraction, mask)
        return value, _corrected(grads, correction, params, replicas)[0]

    return value_and_grad


def _fraction(step_size: optax.ScalarOrSchedule, method: str | ArrayLike) -> Any:
    """Checks the options and returns q."""
    check_rate("step_size", step_size)
    if isinstance(method, str) and method in _FRACTIONS:
        return _FRACTIONS[method]
    expected = f"one of {', '.join(map(repr, _FRACTIONS))} or a positive number"
    check_number("method", method, lambda q: 0 < q < math.inf, expected)
    return method


def _is_none(node: Any) -> bool:
    return node is None


def _correction(
    direction: PyTree,
    base: PyTree,
    params: PyTree,
    gradient: Callable[[PyTree], PyTree],
    step: Any,
    fraction: Any,
    mask: Mask | None,
) -> PyTree:
    """Returns (gradient(θ - q h direction) - base) / (2 q), and `None` for untrained leaves."""
    chosen = resolve_mask(True if mask is None else mask, params)
    trained = jax.tree.map(lambda flag, p: flag and is_floating(p), chosen, params)

    def probe(moves: bool, p: jax.Array, g: jax.Array) -> jax.Array:
        if not moves:
            return p
        return (p - jnp.asarray(fraction * step, wide_dtype(p)) * g).astype(jnp.result_type(p))

    def difference(moves: bool, probed: jax.Array, g: jax.Array) -> jax.Array | None:
        if not moves:
            return None
        dtype = wide_dtype(g)
        return jnp.asarray(0.5 / fraction, dtype) * (jnp.asarray(probed, dtype) - g)

    probed = gradient(jax.tree.map(probe, trained, params, direction))
    return jax.tree.map(difference, trained, probed, base)


def _spare_frozen(change: jax.Array | None, update: jax.Array, base: jax.Array) -> Any:
    """Keeps the zeros of a leaf that an earlier transformation froze, wholly or in part."""
    if change is None:
        return None
    zero = update == 0
    # The zeros of a true gradient, such as an idle unit's, may well differ at the probe.
    frozen = jnp.all(zero) | jnp.any(zero & (base != 0))
    return jnp.where(zero & frozen, 0, change)


def _corrected(
    grads: PyTree, correction: PyTree, params: PyTree, replicas: Replicas
) -> tuple[PyTree, jax.Array]:
    """Adds the correction if all of it is finite, and says whether it was."""
    faults = sum((~jnp.isfinite(x).all() for x in jax.tree.leaves(correction)), jnp.float32(0))
    finite = Replicas(replicas.parts).average(faults) == 0

    def add(change: jax.Array | None, g: jax.Array, p: jax.Array) -> Any:
        if change is None:
            return g if p is None or is_floating(p) else jnp.zeros_like(p)
        return jnp.where(finite, (g + change).astype(jnp.result_type(g)), g)

    return jax.tree.map(add, correction, grads, params, is_leaf=_is_none), finite


def _value_and_grad(
    fn: Callable[[PyTree], Any], params: PyTree, has_aux: bool, replicas: Replicas
) -> tuple[Any, PyTree]:
    """`jax.value_and_grad` of the mean over the replicas."""

    def mean_loss(at: PyTree) -> Any:
        loss, aux = fn(at) if has_aux else (fn(at), None)
        return replicas.mean_loss(loss), aux

    (loss, aux), grads = jax.value_and_grad(mean_loss, has_aux=True, allow_int=True)(params)
    mean = lambda g, p: replicas.mean_gradient(g, p) if is_floating(p) else g
    return ((loss, aux) if has_aux else loss), jax.tree.map(mean, grads, params)
