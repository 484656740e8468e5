"""Estimates of the loss's diagonal curvature `d`, which weighs each quantization error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import jaxpr
from _lossax.checks import check_count, check_number, require_value_fn
from _lossax.trees import Path, PyTree
from lab_jax._src.leaves import by_name, find, mirror, replace, unbox

_STATES_WITH_MOMENT = (optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByRmsState)


class Curvature(NamedTuple):
    """A plug-in for `loss_aware`: three pure functions.

    `latent` is shaped like the parameters, with `optax.MaskedNode` for leaves that stay float.
    `inner_state` is the inner optimizer's, and `count` the number of steps, this one included.

    Attributes:
        init: `(latent, inner_state) -> state`.
        update: `(grads, state, params, count, **extra_args) -> state`, at the quantized
            parameters.
        estimate: `(state, latent, inner_state, count) -> d`, a tree like `latent` of positive
            values that broadcast to its leaves. A factor common to a leaf changes nothing.
    """

    init: Callable[[PyTree, optax.OptState], PyTree]
    update: Callable[..., PyTree]
    estimate: Callable[[PyTree, PyTree, optax.OptState, jax.Array], PyTree]


class SecondMomentState(NamedTuple):
    """The state of `second_moment`."""

    moment: PyTree  # Average squared gradients of the leaves for which the optimizer has none.


class HutchinsonState(NamedTuple):
    """The state of `hutchinson`."""

    diagonal: PyTree  # The average estimate for each quantized leaf, before bias correction.


def constant() -> Curvature:
    """Returns d = 1, which turns the loss-aware rules into plain least squares."""
    return Curvature(
        init=lambda latent, inner_state: optax.EmptyState(),
        update=lambda grads, state, params, count, **extra_args: state,
        estimate=lambda state, latent, inner_state, count: jax.tree.map(lambda _: 1.0, latent),
    )


def _check_averaging(b2: ArrayLike, eps: ArrayLike) -> None:
    check_number("b2", b2, lambda value: 0 <= value < 1, "in [0, 1)")
    check_number("eps", eps, lambda value: value > 0, "positive")


def _average(state: PyTree, samples: dict[Path, jax.Array], decay: ArrayLike) -> PyTree:
    averages = {
        name: (decay * old + (1 - decay) * samples[name]).astype(old.dtype)
        for name, old in by_name(state).items()
    }
    return replace(state, averages)


def _debias(average: jax.Array, decay: ArrayLike, count: jax.Array) -> jax.Array:
    return optax.tree.bias_correction(average, decay, jnp.maximum(count, 1))


def _inner_moments(latent: PyTree, inner_state: optax.OptState) -> dict[Path, jax.Array]:
    weights = by_name(latent)
    return {
        name: moment
        for state in find(inner_state, _STATES_WITH_MOMENT)
        for name, moment in by_name(state.nu).items()
        if name in weights and moment.shape == weights[name].shape
    }


class Adam(optax.GradientTransformationExtraArgs):
    """An optimizer that is known to keep Adam's average of squared gradients."""


def without_maxima(
    optimizer: optax.GradientTransformationExtraArgs, state: optax.OptState, params: PyTree
) -> optax.OptState:
    """Returns the optimizer's state, less the `nu` of Adam's states if that may be no average.

    Adamax keeps max(b2 nu, |g|) in a state of Adam's type. Only its step tells it from Adam, by a
    maximum of two arrays.
    """
    if isinstance(optimizer, Adam) or not find(state, optax.ScaleByAdamState):
        return state

    def step(state: optax.OptState, params: PyTree) -> Any:
        loss = lambda params, **_: optax.tree.norm(params, squared=True)
        return optimizer.update(
            params, state, params, value=loss(params), grad=params, value_fn=loss
        )

    try:
        equations = jaxpr.all_equations(jaxpr.trace(step, *unbox((state, params)))[0].eqns)
        maxima = (eqn.invars for eqn in equations if eqn.primitive.name == "max")
        if not any(all(jaxpr.aval(x).size > 1 for x in operands) for operands in maxima):
            return state
    except (TypeError, ValueError):
        pass  # It needs arguments of the user's own. An average of ours is always right.
    is_adam = lambda node: isinstance(node, optax.ScaleByAdamState)
    return jax.tree.map(lambda x: x._replace(nu=None) if is_adam(x) else x, state, is_leaf=is_adam)


def second_moment(b2: ArrayLike = 0.999, eps: ArrayLike = 1e-8) -> Curvature:
    """Returns the paper's d = eps + sqrt(v̂), from Adam's average v of squared gradients.

    Where the inner optimizer keeps such an average of a leaf (Adam and its variants, RMSProp), that
    one is used and costs no memory; `b2` then only corrects its bias. Other leaves, and those
    under Adamax, get their own. The paper also divides by the learning rate, which changes no rule.
    """
    _check_averaging(b2, eps)

    def init(latent: PyTree, inner_state: optax.OptState) -> PyTree:
        shared = _inner_moments(latent, inner_state)
        own = {name: jnp.zeros_like(w) for name, w in by_name(latent).items() if name not in shared}
        return SecondMomentState(mirror(latent, own))

    def update(grads: PyTree, state: PyTree, params: PyTree, count: jax.Array, **_: Any) -> PyTree:
        named = by_name(grads)
        squares = {name: named[name] ** 2 for name in by_name(state.moment)}
        return SecondMomentState(_average(state.moment, squares, b2))

    def estimate(
        state: PyTree, latent: PyTree, inner_state: optax.OptState, count: jax.Array
    ) -> PyTree:
        moments = _inner_moments(latent, inner_state) | by_name(state.moment)
        d = {name: eps + jnp.sqrt(_debias(v, b2, count)) for name, v in moments.items()}
        return mirror(latent, d)

    return Curvature(init, update, estimate)


def hessian_product(
    value_fn: Callable[[PyTree], jax.Array], params: PyTree, vector: dict[Path, jax.Array]
) -> dict[Path, jax.Array]:
    """Multiplies a vector by the loss's Hessian with respect to the named leaves."""
    leaves = by_name(params)
    point = {name: leaves[name] for name in vector}
    tangent = {name: v.astype(point[name].dtype) for name, v in vector.items()}
    gradient = jax.grad(lambda values: value_fn(replace(params, values)))
    product = jax.jvp(gradient, (point,), (tangent,))[1]
    return {name: product[name].astype(v.dtype) for name, v in vector.items()}


def random_signs(key: jax.Array, like: dict[Path, jax.Array]) -> dict[Path, jax.Array]:
    """Draws ±1 for each entry of the arrays, with their dtypes and shardings."""
    keys = jax.random.split(key, len(like))
    return {
        name: jnp.zeros_like(x) + jax.random.rademacher(keys[index], x.shape, x.dtype)
        for index, (name, x) in enumerate(like.items())
    }


def hutchinson(
    key: jax.Array, *, b2: ArrayLike = 0.99, eps: ArrayLike = 1e-8, every: int = 1
) -> Curvature:
    """Returns d = eps + |h|, with h an average of Hutchinson's estimates of the Hessian's diagonal.

    Each estimate is z ⊙ Hz for random signs z. It costs a Hessian-vector product, about two more
    gradients, and `update` needs `value_fn`. The average is one copy of the quantized leaves.

    Args:
        key: The source of the signs; it is folded with the step count.
        b2: The decay of the average, per estimate.
        eps: Keeps `d` positive.
        every: Take an estimate at the first step and then once in this many.
    """
    _check_averaging(b2, eps)
    check_count("every", every)

    def init(latent: PyTree, inner_state: optax.OptState) -> PyTree:
        return HutchinsonState(optax.tree.zeros_like(latent))

    def update(
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        count: jax.Array,
        *,
        value_fn: Callable[[PyTree], jax.Array] | None = None,
        **_: Any,
    ) -> PyTree:
        loss = require_value_fn(value_fn, "The `hutchinson` curvature")

        def sample() -> PyTree:
            signs = random_signs(jax.random.fold_in(key, count), by_name(state.diagonal))
            product = hessian_product(loss, params, signs)
            samples = {name: z * product[name] for name, z in signs.items()}
            return HutchinsonState(_average(state.diagonal, samples, b2))

        return sample() if every == 1 else jax.lax.cond((count - 1) % every, lambda: state, sample)

    def estimate(
        state: PyTree, latent: PyTree, inner_state: optax.OptState, count: jax.Array
    ) -> PyTree:
        samples = (count - 1) // every + 1
        return jax.tree.map(lambda h: eps + jnp.abs(_debias(h, b2, samples)), state.diagonal)

    return Curvature(init, update, estimate)
