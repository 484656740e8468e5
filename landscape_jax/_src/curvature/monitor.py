"""Following the Hessian's top eigenvalue, the sharpness, during training."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.replicas import AxisName, Replicas, replicas_for_gradient, varying_like
from _lossax.trees import Mask, PyTree, leaf_name, paths
from landscape_jax._src.curvature import lanczos, vectors
from landscape_jax._src.curvature.eigenpairs import top_eigenpairs
from landscape_jax._src.curvature.products import Weights, hessian_product

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A warm start needs few steps, so a small basis loses little, and training needs the memory.
_BASIS_SIZE = 4


class SharpnessState(NamedTuple):
    """The state of `monitor_sharpness`. Read it with `optax.tree.get(state, "sharpness")`.

    Attributes:
        count: An int32 scalar: the steps so far.
        sharpness: The latest top eigenvalue, a float32 scalar; NaN if the Hessian was not finite.
        residual: A bound on its error.
        eigenvector: Where the next measurement starts. It is shaped like the parameters, with
            `None` for those left out, in float32 or wider.
        inner_state: The optimizer's.
    """

    count: jax.Array  # type: ignore[assignment]
    sharpness: jax.Array
    residual: jax.Array
    eigenvector: PyTree
    inner_state: optax.OptState


def monitor_sharpness(
    optimizer: optax.GradientTransformation,
    period: ArrayLike = 250,
    *,
    preconditioner: Callable[[optax.OptState], PyTree] | None = None,
    tolerance: float = 1e-2,
    max_steps: int = 12,
    mask: Mask | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer, whose updates it leaves as they are, to measure the sharpness.

    On the first step and every `period`-th after it, Lanczos finds the top eigenvalue of the
    Hessian of `value_fn=` at `params`, starting from the last eigenvector. A measurement costs up
    to 2 `max_steps` + 1 gradients, a tenth of training at the defaults. The state holds one more
    copy of the weights, and a measurement needs about eight.

    Args:
        optimizer: Any optax optimizer. It receives all extra arguments.
        period: The steps from one measurement to the next.
        preconditioner: Maps the optimizer's new state to the diagonal P by which it divides its
            step, such as `adam_preconditioner()`. The sharpness is then that of P⁻¹H.
        tolerance: The residual at which a measurement ends, as a share of the sharpness.
        max_steps: The most products in a measurement. `state.residual` says how far it got.
        mask: The leaves that are trained, as in optax.
        axis_name: As for `rk2`.

    Examples:
        >>> tx, theta = monitor_sharpness(optax.sgd(0.1)), jnp.array([1.0, 2.0])
        >>> loss = lambda p: jnp.sum(p**4) / 12
        >>> _, state = tx.update(jax.grad(loss)(theta), tx.init(theta), theta, value_fn=loss)
        >>> round(float(state.sharpness), 3), stability_bound(0.1)
        (4.0, 20.0)
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(f"`optimizer` must be such as `optax.sgd(0.1)`; got {optimizer!r}.")
    checks.check_number("period", period, lambda n: n >= 1 and n % 1 == 0, "a positive integer")
    lanczos.check_stopping(tolerance, max_steps, least=1)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> SharpnessState:
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if hasattr(x, "dtype") else x, params)
        weights = Weights.of(zeros, mask)
        values = dict(zip(weights.indices, weights.values, strict=True))
        leaves, structure = jax.tree.flatten(params)
        zero = lambda: varying_like(jnp.zeros((), jnp.float32), weights.values)
        eigenvector = jax.tree.unflatten(structure, map(values.get, range(len(leaves))))
        return SharpnessState(
            jnp.zeros((), jnp.int32), zero(), zero(), eigenvector, inner.init(params)
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, SharpnessState]:
        params = checks.require_params(params, "monitor_sharpness")
        value_fn = checks.require_value_fn(extra_args.get("value_fn"), "monitor_sharpness")
        steps, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        weights = Weights.of(params, mask)
        start, structure = jax.tree.flatten(state.eigenvector)

        def measure(old: Any) -> Any:
            diagonal = None if preconditioner is None else preconditioner(inner_state)
            product = _product(value_fn, weights, replicas, diagonal)
            key = jax.random.fold_in(jax.random.key(0), state.count)
            limits: Any = {"tolerance": tolerance, "max_steps": max_steps}
            top = top_eigenpairs(
                product, start, key=key, basis_size=_BASIS_SIZE, start=start, **limits
            )
            usable = lambda new, x: jnp.where(jnp.isfinite(top.values[0]), new[0], x)
            new = top.values[0], top.residuals[0], jax.tree.map(usable, top.vectors, start)
            return varying_like(optax.tree.cast_like(new, old), old)

        result = state.sharpness, state.residual, start
        if vectors.size(start):
            with checks.calling_value_fn(params, "Wrap them in the monitor, with its own `mask`."):
                replicas = replicas_for_gradient(axis_name, value_fn, params, updates)
                replicas = replicas.whole("monitor_sharpness")
                result = vectors.branch(state.count % period == 0, measure, lambda old: old, result)
        count, vector = optax.safe_increment(state.count), jax.tree.unflatten(structure, result[2])
        return steps, SharpnessState(count, *result[:2], vector, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def adam_preconditioner(b2: float = 0.999, eps: float = 1e-8) -> Callable[[optax.OptState], PyTree]:
    """Returns the function that reads P = sqrt(v̂) + eps from the state of Adam or AdamW.

    Pass the optimizer's own `b2` and `eps`.
    """
    checks.check_number("b2", b2, lambda decay: 0 <= decay < 1, "in [0, 1)")
    checks.check_number("eps", eps, lambda number: number > 0, "positive")

    def diagonal(state: optax.OptState) -> PyTree:
        is_adam = lambda node: isinstance(node, optax.ScaleByAdamState)
        found = list(filter(is_adam, jax.tree.leaves(state, is_adam)))
        if len(found) != 1:
            raise ValueError(
                f"`adam_preconditioner` needs an optimizer with one Adam; it has {len(found)}. "
                "Pass a function of your own from its state to the diagonal."
            )
        corrected = optax.tree.bias_correction(found[0].nu, b2, jnp.maximum(found[0].count, 1))
        return jax.tree.map(lambda v: jnp.sqrt(v) + eps, corrected)

    return diagonal


def stability_bound(
    learning_rate: ArrayLike,
    optimizer: Literal["sgd", "nesterov", "adam", "rk2"] = "sgd",
    momentum: float | None = None,
) -> Any:
    """Returns the sharpness above which an optimizer diverges on a quadratic.

    | `optimizer` | bound, for the rate η and the momentum β | default β |
    |---|---|---|
    | `"sgd"` | 2 (1 + β) / η | 0 |
    | `"nesterov"` | 2 (1 + β) / ((1 + 2β) η) | 0.9 |
    | `"adam"`, on the preconditioned sharpness | 2 (1 + β) / ((1 - β) η) | 0.9 |
    | `"rk2"`, before plain SGD | 2 / η | none |

    References:
        Cohen et al., *Gradient Descent on Neural Networks Typically Occurs at the Edge of
        Stability*, arXiv:2103.00065, and *Adaptive Gradient Methods at the Edge of Stability*,
        arXiv:2207.14484.
    """
    defaults = {"sgd": 0.0, "nesterov": 0.9, "adam": 0.9, "rk2": 0.0}
    if optimizer not in defaults:
        raise ValueError(f"`optimizer` must be one of {list(defaults)}; got {optimizer!r}.")
    if callable(learning_rate):
        raise ValueError("`learning_rate` must be a number or an array, such as `schedule(steps)`.")
    beta = defaults[optimizer] if momentum is None else momentum
    checks.check_number("momentum", beta, lambda x: 0 <= x < 1, "in [0, 1)")
    if optimizer == "rk2" and beta:
        raise ValueError("The bound for 'rk2' holds only without `momentum`.")
    gain = {"nesterov": 1 + 2 * beta, "adam": 1 - beta}.get(optimizer, 1)
    return 2 * (1 + beta) / (gain * learning_rate)


def plot_sharpness(
    steps: ArrayLike,
    sharpness: ArrayLike,
    bound: ArrayLike | None = None,
    *,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws logged values of the sharpness, with a `stability_bound` dashed; returns the axes."""
    from landscape_jax._src.curvature import plots

    return plots.sharpness(steps, sharpness, bound, ax, style)


def _product(
    value_fn: Callable[[PyTree], jax.Array], weights: Weights, replicas: Replicas, diagonal: PyTree
) -> vectors.Product:
    """Returns the product with H or with P^(-1/2) H P^(-1/2), which has P⁻¹H's eigenvalues."""
    loss = lambda values: replicas.mean_loss(value_fn(weights.params_at(values)))
    local = hessian_product(loss, weights.values)
    product = lambda v: jax.tree.map(replicas.mean_gradient, local(v), weights.values)
    if diagonal is None:
        return product
    entries = dict(zip(paths(diagonal), jax.tree.leaves(diagonal), strict=True))
    names = paths(weights.params)
    if missing := [names[i] for i in weights.indices if names[i] not in entries]:
        raise ValueError(
            f"`preconditioner` gives nothing for the leaf {leaf_name(missing[0])}. If it is not "
            "trained, leave it out with `mask`."
        )

    def scale(index: int, x: jax.Array) -> jax.Array:
        entry = jnp.real(entries[names[index]]).astype(x.dtype)
        # A complex leaf has one more axis, for its two parts.
        return x * jax.lax.rsqrt(jnp.expand_dims(entry, tuple(range(entry.ndim, x.ndim))))

    scaled = lambda v: list(map(scale, weights.indices, v))
    return lambda v: scaled(product(scaled(v)))
