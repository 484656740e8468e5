"""`full_batch`: chooses between Gauss-Newton and quasi-Newton steps, and keeps their state."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

from _lossax import checks, jaxpr
from _lossax.replicas import AxisName, Replicas, replicas_for_gradient
from _lossax.trees import PyTree, is_floating, named_leaves
from kbfgs_jax._src.full_batch import gauss_newton, quasi_newton
from kbfgs_jax._src.full_batch.gram import Jacobian
from kbfgs_jax._src.full_batch.inverses import Dense, Limited
from kbfgs_jax._src.full_batch.squares import Squares, UnsuitedLoss, find_squares
from kbfgs_jax._src.full_batch.vectors import ravel, unravel, vector_dtype

_LARGEST_DENSE = 4096  # 134 MB in float64. Updating more takes longer than a usual gradient.
_REFRESH_PERIOD = 20  # Steps between measurements of the factors, each of about two gradients.

Loss: TypeAlias = Callable[[Sequence[jax.Array]], jax.Array]


class FullBatchState(NamedTuple):
    """The state of `full_batch`. Counters are int32, and other numbers float32 or wider.

    Attributes:
        count: Steps so far.
        value: The loss at the new parameters; infinite before the first step.
        grad: Its gradient, shaped like the parameters.
        evaluations: How often the steps have evaluated the loss. A Jacobian counts as one.
        failures: How many steps in a row have found no lower loss and moved nothing.
        damping: The Gauss-Newton damping λ. It stays zero under quasi-Newton steps.
        inverse: The quasi-Newton inverse Hessian, which is not shaped like the parameters.
        fresh: Whether `inverse` is yet to learn anything.
    """

    count: jax.Array  # type: ignore[assignment]
    value: jax.Array
    grad: optax.Updates
    evaluations: jax.Array
    failures: jax.Array
    damping: jax.Array
    inverse: Dense | Limited
    fresh: jax.Array


def full_batch(
    *, gauss_newton: bool | None = None, memory_size: int | None = None, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    r"""Minimizes a deterministic loss to high precision. Call it as you would `optax.lbfgs`.

    It traces ``value_fn``. If the loss is a weighted sum of squares :math:`\|r\|^2`, with at most
    8,192 residuals or at most 8,192 parameters, each update is a damped Gauss-Newton step that
    solves :math:`J^T r(x + \delta) + \lambda \delta = 0`. That costs one Gram matrix of the
    Jacobian :math:`J`, one Cholesky factor and about ten gradients. Any other loss gets
    quasi-Newton steps with a strong Wolfe search: dense self-scaled Broyden up to 4,096 parameters,
    and beyond that limited-memory BFGS that starts from each dense layer's Kronecker factors.

    ``update`` takes ``value_fn``, and passes on the keyword arguments that it names. ``value`` and
    ``grad`` save an evaluation. The updates are the whole step, so chain nothing after it, and put
    penalties in the loss. A leaf whose incoming update is all zeros does not move.

    Args:
        gauss_newton: ``None`` takes Gauss-Newton steps where they suit the loss, and ``False``
            never. ``True`` raises an error that says why, if they do not.
        memory_size: Makes the quasi-Newton steps limited-memory at any size, with this many pairs.
            By default they keep 50, or down to 10 for millions of parameters.
        axis_name: The axes of a `shard_map` or `pmap` whose devices split the points. By default
            they are read from the types and the loss, or asked for. Such devices take quasi-Newton
            steps; arrays that are sharded under `jit` get either kind.

    Returns:
        A transformation whose state works with `optax.value_and_grad_from_state`.

    Examples:
        >>> loss = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
        >>> tx, x = full_batch(), jnp.array([-1.2, 1.0])
        >>> @jax.jit
        ... def step(x, state):
        ...     value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
        ...     updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        ...     return optax.apply_updates(x, updates), state
        >>> state = tx.init(x)
        >>> for _ in range(20):
        ...     x, state = step(x, state)
        >>> x.round(4).tolist()
        [1.0, 1.0]

    References:
        Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm for nonlinear
        least-squares minimization, arXiv 1201.5885. Urbán, Stefanou and Pons, Unveiling the
        optimization process of physics informed neural networks, arXiv 2405.04230.
    """
    if not (gauss_newton is None or isinstance(gauss_newton, bool)):
        raise ValueError(f"`gauss_newton` must be True, False or None; got {gauss_newton!r}.")
    if memory_size is not None:
        checks.check_count("memory_size", memory_size)

    def init(params: optax.Params) -> FullBatchState:
        leaves = _trained(params, params)
        dtype, size = vector_dtype(leaves), sum(leaf.size for leaf in leaves)
        if not leaves:  # `optax.tree.map_params` needs a prefix of every other state.
            inverse: Any = jnp.zeros((), dtype)
        elif memory_size is None and size <= _LARGEST_DENSE:
            inverse = Dense(jnp.eye(size, dtype=dtype))
        else:
            # The pairs take at most half a gigabyte, until that leaves fewer than optax keeps.
            memory = memory_size or max(10, min(50, 2**25 // size))
            inverse = Limited.empty(leaves, memory, dtype)
        return FullBatchState(
            count=jnp.zeros((), jnp.int32),
            value=jnp.full((), jnp.inf, dtype),
            grad=jax.tree.map(_zeros_like, params),
            evaluations=jnp.zeros((), jnp.int32),
            failures=jnp.zeros((), jnp.int32),
            damping=jnp.zeros((), dtype),
            inverse=inverse,
            fresh=jnp.ones((), bool),
        )

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        value: Any = None,
        grad: optax.Updates | None = None,
        value_fn: Callable[..., jax.Array] | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, FullBatchState]:
        params = checks.require_params(params, "`full_batch`")
        value_fn = checks.require_value_fn(value_fn, "`full_batch`")
        leaves = [jnp.asarray(leaf) for leaf in _trained(params, params)]
        zeros = jax.tree.map(_zeros_like, params)
        if not leaves:
            return zeros, state._replace(count=optax.safe_increment(state.count))
        loss = _trace_loss(value_fn, params, leaves, extra_args, state.value.dtype)
        incoming = _trained(updates, params)
        replicas = replicas_for_gradient(axis_name, loss, leaves, incoming).whole("`full_batch`")
        live = [replicas.average(jnp.any(x != 0).astype(jnp.float32)) > 0 for x in incoming]
        known = None if value is None or grad is None else (value, _trained(grad, params))
        if replicas.axes:
            # The caller's value may be one device's, and its parameters may be typed as varying.
            known, leaves = None, list(map(replicas.average, leaves))
            loss = _trace_loss(value_fn, params, leaves, extra_args, state.value.dtype)

        if least_squares := _read_least_squares(loss, leaves, replicas, gauss_newton):
            change, gradient, state = _gauss_newton(*least_squares, leaves, live, state)
        else:
            change, gradient, state = _quasi_newton(loss, known, leaves, live, replicas, state)
        grad = _with_trained(zeros, unravel(gradient, leaves))
        return _with_trained(zeros, unravel(change, leaves)), state._replace(grad=grad)

    return optax.GradientTransformationExtraArgs(init, update)


def _read_least_squares(
    loss: Loss, leaves: list[jax.Array], replicas: Replicas, wanted: bool | None
) -> tuple[Squares, Jacobian] | None:
    """Returns what a Gauss-Newton step needs, if it is to be one."""
    if wanted is False:
        return None
    try:
        if replicas.axes:
            raise UnsuitedLoss("its points are split over a mapped axis; shard them under `jit`")
        squares = find_squares(loss, leaves)
        return squares, Jacobian(squares.residuals, leaves)
    except UnsuitedLoss as reason:
        if wanted:
            raise ValueError(
                f"Gauss-Newton steps do not suit this loss: {reason}. Leave out "
                "`gauss_newton=True` to take quasi-Newton steps."
            ) from None
        return None


def _gauss_newton(
    squares: Squares,
    jacobian: Jacobian,
    leaves: list[jax.Array],
    live: list[jax.Array],
    state: FullBatchState,
) -> tuple[jax.Array, jax.Array, FullBatchState]:
    dtype = state.value.dtype
    x, weights = ravel(leaves, dtype), ravel(squares.weights(leaves), dtype)
    scales = jnp.sqrt(jnp.abs(weights))

    def residuals(x: jax.Array) -> jax.Array:
        raw = ravel(jaxpr.run(squares.residuals, unravel(x, leaves)), dtype)
        return jnp.where(weights == 0, 0, scales * raw)

    stored = lambda x: ravel(unravel(x, leaves), dtype)
    gram, mask = jacobian.gram(scales, live), _spread(live, leaves)
    step = gauss_newton.step(
        residuals, jnp.sign(weights), gram, jacobian.wide, x, mask, stored, state.damping
    )
    loss = lambda x: jaxpr.run(squares.loss, unravel(x, leaves))[0]
    value, gradient = jax.value_and_grad(loss)(x + step.change)
    state = _count(state, step.evaluations + 1, step.accepted)
    return step.change, gradient, state._replace(value=value, damping=step.damping)


def _quasi_newton(
    own_loss: Loss,
    known: tuple[Any, list[jax.Array]] | None,
    leaves: list[jax.Array],
    live: list[jax.Array],
    replicas: Replicas,
    state: FullBatchState,
) -> tuple[jax.Array, jax.Array, FullBatchState]:
    dtype, inverse = state.value.dtype, state.inverse
    # Averaging equal parameters changes nothing but averages their gradients.
    loss = lambda xs: replicas.mean_loss(own_loss(list(map(replicas.average, xs))))
    value, grads = known or jax.value_and_grad(loss)(leaves)
    evaluations: Any = int(known is None)
    if isinstance(old := inverse, Limited) and any(old.factors):
        due = state.count % _REFRESH_PERIOD == 0
        measure = lambda: old.refresh(own_loss, leaves, replicas).factors
        factors = lax.cond(due, measure, lambda: old.factors)
        inverse, evaluations = old._replace(factors=factors), evaluations + due.astype(jnp.int32)
    step = quasi_newton.step(
        lambda x: loss(unravel(x, leaves)),
        ravel(leaves, dtype),
        jnp.asarray(value, dtype),
        ravel(grads, dtype),
        _spread(live, leaves),
        leaves,
        inverse,
        state.fresh,
        state.failures,
    )
    state = _count(state, evaluations + step.evaluations, step.accepted)
    state = state._replace(value=step.value, inverse=step.inverse, fresh=step.fresh)
    return step.change, step.gradient, state


def _count(state: FullBatchState, evaluations: jax.Array, accepted: jax.Array) -> FullBatchState:
    room = jnp.iinfo(jnp.int32).max - state.evaluations
    return state._replace(
        count=optax.safe_increment(state.count),
        evaluations=state.evaluations + jnp.minimum(evaluations, room),
        failures=jnp.where(accepted, 0, optax.safe_increment(state.failures)),
    )


def _trace_loss(
    value_fn: Callable[..., jax.Array],
    params: PyTree,
    leaves: list[jax.Array],
    extra_args: dict[str, Any],
    dtype: jnp.dtype,
) -> Loss:
    """Returns the loss as a function of the trained leaves, which runs the user's Python once."""
    named = inspect.signature(value_fn).parameters
    options = {name: value for name, value in extra_args.items() if name in named}
    with checks.calling_value_fn(params, "Let `value_fn` put the hidden leaves back."):
        program, result = jaxpr.trace(
            lambda xs: value_fn(_with_trained(params, xs), **options), leaves
        )
    if getattr(result, "shape", None) != () or not is_floating(result):
        raise TypeError(
            f"`value_fn` must return a floating scalar; got {result}. If the loss comes with other "
            "results, pass `value_fn=lambda p: loss(p)[0]`."
        )
    return lambda xs: jnp.asarray(jaxpr.run(program, xs)[0]).astype(dtype)


def _is_trained(leaf: Any) -> bool:
    return is_floating(leaf) and getattr(leaf, "size", 1) > 0


def _trained(tree: PyTree, params: PyTree) -> list[Any]:
    """Returns the leaves of `tree` at the places of the floating parameters."""
    named = named_leaves(params)
    for name, leaf in named:
        if jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.complexfloating):
            raise TypeError(
                f"`full_batch` needs real parameters, but the leaf {name} is complex. Store its "
                "real and imaginary parts as two leaves."
            )
    pairs = zip(jax.tree.leaves(tree), named, strict=True)
    return [x if hasattr(x, "shape") else jnp.asarray(x) for x, (_, p) in pairs if _is_trained(p)]


def _with_trained(tree: PyTree, leaves: Sequence[jax.Array]) -> PyTree:
    new = iter(leaves)
    return jax.tree.map(lambda leaf: next(new) if _is_trained(leaf) else leaf, tree)


def _zeros_like(leaf: Any) -> jax.Array:
    return jnp.zeros_like(leaf, jnp.result_type(leaf))  # Naming the dtype drops a weak type.


def _spread(flags: Sequence[jax.Array], leaves: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.full(x.size, flag) for flag, x in zip(flags, leaves, strict=True)])
