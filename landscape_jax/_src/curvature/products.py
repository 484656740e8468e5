"""Products with a loss's Hessian, and losses whose Hessians are the other curvature matrices."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from _lossax import jaxpr
from _lossax.trees import Mask, PyTree, is_inexact, resolve_mask, wide_dtype
from landscape_jax._src.curvature import vectors
from landscape_jax._src.curvature.vectors import Product
from landscape_jax._src.leaves import put, take, weight_indices, zero_direction

Likelihood: TypeAlias = Literal["categorical", "bernoulli", "gaussian"]

# The log-partition function of each family, in its natural parameters. Its Hessian is the Fisher
# information of one prediction.
_LOG_PARTITIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "categorical": lambda logits: jax.nn.logsumexp(logits, axis=-1),
    "bernoulli": lambda logits: jax.nn.softplus(logits).sum(axis=-1),
    "gaussian": lambda means: jnp.square(means).sum(axis=-1) / 2,
}


class Weights(NamedTuple):
    """The leaves that a Hessian is taken by: floating or complex, and no running statistics.

    Attributes:
        params: The whole tree.
        indices: The positions of those leaves in it.
        values: Them, in float32 or wider. A complex one gains a last axis for its two parts.
    """

    params: PyTree
    indices: list[int]
    values: list[jax.Array]

    @classmethod
    def of(cls, params: PyTree, mask: Mask | None) -> Self:
        flags = jax.tree.leaves(resolve_mask(True if mask is None else mask, params))
        indices = [i for i in weight_indices(params) if flags[i]]
        leaves = jax.tree.leaves(params)
        wide = [jnp.asarray(leaves[i], wide_dtype(leaves[i])) for i in indices]
        real = lambda x: jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
        return cls(params, indices, list(map(real, wide)))

    def params_at(self, values: list[jax.Array], others: PyTree = None) -> PyTree:
        """Returns the tree with these values; its other leaves are those of `others`, if given."""
        old = take(self.params, self.indices)
        leaf = lambda x, like: (
            jax.lax.complex(x[..., 0], x[..., 1]) if jnp.iscomplexobj(like) else x
        )
        return put(
            self.params if others is None else others, self.indices, [*map(leaf, values, old)]
        )

    def direction(self, values: list[jax.Array]) -> PyTree:
        """Returns a vector shaped like the parameters, with zeros for the other leaves."""
        scalars = put(self.params, self.indices, [0.0] * len(values))
        return self.params_at(values, zero_direction(scalars))


def hessian_product(
    value_fn: Callable[[PyTree], jax.Array], params: PyTree, *, precision: str | None = "highest"
) -> Product:
    """Returns the function v ↦ Hv for the Hessian of `value_fn` at `params`, for the solvers.

    The forward and backward passes run once, here; each product then costs about two gradients.
    Weights narrower than float32 are widened.

    Args:
        value_fn: A scalar function of a tree of floating arrays.
        params: Where to take its Hessian.
        precision: Of matrix products, as in `jax.default_matmul_precision`. An accelerator's
            default would make H asymmetric at the third digit.

    Examples:
        >>> product = hessian_product(lambda p: jnp.sum(p**3), jnp.array([1.0, 2.0]))
        >>> product(jnp.ones(2)).tolist()
        [6.0, 12.0]
    """
    vectors.check_real(params)
    params = jax.tree.map(lambda x: jnp.asarray(x, wide_dtype(x)), params)
    gradient = jax.grad(value_fn)
    with jax.default_matmul_precision(precision):
        # H is symmetric, so either mode gives it. Forward mode is the cheaper, but cannot enter a
        # `custom_vjp` that calls itself, as `odeint` does.
        linear = jax.linearize(gradient, params)[1]
        equations = jaxpr.all_equations(jaxpr.trace(linear, params)[0].eqns)
        if any(jaxpr.has(eqn, jaxpr.Trait.TRANSPOSE_ONLY) for eqn in equations):
            transposed = jax.vjp(gradient, params)[1]
            return jax.default_matmul_precision(precision)(lambda vector: transposed(vector)[0])
    return jax.default_matmul_precision(precision)(linear)


def gauss_newton(
    outputs_fn: Callable[..., PyTree], loss_fn: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """Returns a loss whose Hessian is the generalized Gauss-Newton matrix JᵀH J.

    J is the Jacobian of `outputs_fn(params, batch)`, and H the Hessian of `loss_fn(outputs, batch)`
    by the outputs. The result has the value and the gradient of the two together. Pass it in place
    of the loss to any `hessian_*` function, to `layer_curvature`, or to the sharpness monitor.

    Examples:
        >>> loss = gauss_newton(lambda p: p**2, lambda outputs: (outputs - 3) ** 2 / 2)
        >>> [float(x) for x in (loss(1.0), jax.grad(loss)(1.0), jax.grad(jax.grad(loss))(1.0))]
        [2.0, -4.0, 4.0]
    """

    def loss(params: PyTree, *batch: PyTree) -> jax.Array:
        indices = [i for i, leaf in enumerate(jax.tree.leaves(params)) if is_inexact(leaf)]
        rest = put(params, indices, [0.0] * len(indices))
        outputs = lambda weights: outputs_fn(put(rest, indices, weights), *batch)
        return loss_fn(_with_constant_jacobian(outputs, take(params, indices)), *batch)

    # `loss_fn` takes a batch exactly if `outputs_fn` does.
    return functools.wraps(outputs_fn, assigned=(), updated=())(loss)


def fisher(
    outputs_fn: Callable[..., jax.Array], likelihood: Likelihood = "categorical"
) -> Callable[..., jax.Array]:
    """Returns a function whose Hessian is the Fisher information matrix, exactly.

    That is the mean of E[∇log p(y) ∇log p(y)ᵀ] for y drawn from the model's own prediction, so it
    needs no labels. It equals `gauss_newton` for the negative log-likelihood, which also serves
    padded sequences. Only the result's Hessian has a meaning, not its value.

    Args:
        outputs_fn: Maps `(params, batch)` to predictions. The last axis holds one prediction,
            and the matrix is the mean over all other axes.
        likelihood: `"categorical"` for a softmax's logits, `"bernoulli"` for independent logits,
            or `"gaussian"` for means with unit variance.
    """
    if likelihood not in _LOG_PARTITIONS:
        raise ValueError(
            f"`likelihood` must be one of {list(_LOG_PARTITIONS)}; got {likelihood!r}."
        )

    def mean_log_partition(outputs: jax.Array, *_: PyTree) -> jax.Array:
        if outputs.ndim < 2 or (likelihood == "categorical" and outputs.shape[-1] < 2):
            raise ValueError(
                f"`outputs_fn` must return (examples, ..., outputs); got shape {outputs.shape}. "
                "For one logit an example, keep an axis of 1 and pass `likelihood='bernoulli'`."
            )
        return _LOG_PARTITIONS[likelihood](outputs.astype(wide_dtype(outputs))).mean()

    return gauss_newton(outputs_fn, mean_log_partition)


def empirical_fisher(losses_fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns a loss whose Hessian is the mean of g gᵀ over the examples' gradients g.

    `losses_fn(params, batch)` gives one loss for each example. The result has their mean's value
    and gradient.
    """

    def mean_with_unit_curvature(losses: jax.Array, *_: PyTree) -> jax.Array:
        if jnp.ndim(losses) != 1:
            raise ValueError(
                f"`losses_fn` must return one loss for each example; got shape {jnp.shape(losses)}."
            )
        return jnp.mean(losses + jnp.square(losses - jax.lax.stop_gradient(losses)) / 2)

    return gauss_newton(losses_fn, mean_with_unit_curvature)


def _with_constant_jacobian(fn: Callable[[Any], PyTree], weights: list[Any]) -> PyTree:
    """Returns `fn(weights)`, whose second derivative counts as zero."""
    forward = lambda at: (fn(at), jax.vjp(fn, jax.lax.stop_gradient(at))[1])
    constant = jax.custom_vjp(fn)
    constant.defvjp(forward, lambda pullback, cotangent: pullback(cotangent))
    return constant(weights)
