"""A forward and backward pass that also records what each layer saw."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from _lossax.checks import calling_value_fn
from _lossax.model import Activations, LayerCall, Trace, capture
from _lossax.trees import PyTree, fill, floating, is_floating

ValueFn: TypeAlias = Callable[[PyTree], jax.Array]


def trace_loss(fn: Callable[[PyTree], tuple[jax.Array, PyTree]], params: PyTree) -> Trace:
    """Traces a function that returns the loss and other results, on the floating leaves."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(floating(params, params))]
    remedy = "Fill in each `optax.MaskedNode` in it, or use K-BFGS's own `mask` argument."
    with calling_value_fn(params, if_hidden=remedy):
        trace = Trace(lambda leaves: fn(fill(leaves, params, lambda p: p)), leaves)
    results = trace.shapes
    value = results[0] if isinstance(results, tuple | list) and len(results) == 2 else None
    if getattr(value, "shape", None) != () or not is_floating(value):
        raise TypeError(
            f"The loss must be a floating scalar; got {value}. If it comes with other results, "
            "pass `value_fn=lambda p: loss(p)[0]`, or `has_aux=True` to `differentiate`."
        )
    return trace


@dataclasses.dataclass(frozen=True, eq=False)
class RecordedLoss:
    """A `value_fn` that carries its own trace, and a finished pass at some parameters."""

    fn: ValueFn
    leaves: list[Any]
    trace: Trace
    value: jax.Array
    captured: dict[LayerCall, Activations]

    def __call__(self, params: PyTree) -> jax.Array:
        return self.fn(params)

    def is_at(self, params: PyTree) -> bool:
        return list(map(id, jax.tree.leaves(params))) == list(map(id, self.leaves))


@dataclasses.dataclass(frozen=True, eq=False)
class DescribedLoss:
    """A `value_fn` that keeps the networks which are found in it, for `describe` to read."""

    fn: ValueFn
    networks: list[Any] = dataclasses.field(default_factory=list)

    def __call__(self, params: PyTree) -> jax.Array:
        return self.fn(params)


def differentiate(
    loss_fn: Callable[[PyTree], Any], params: optax.Params, *, has_aux: bool = False
) -> tuple[Any, optax.Updates, ValueFn]:
    """Returns the loss, its gradient, and a `value_fn` that spares K-BFGS its own first pass.

    With a plain `value_fn`, K-BFGS repeats the user's pass and relies on XLA to merge the two.
    XLA cannot do so outside `jit` or for layers under `scan`, and on a CPU it often
    does not when the step is the body of a loop. With this function there is only one pass.

    Args:
        loss_fn: The batch-mean loss as a function of the parameters.
        params: The parameters. Give the very same arrays to `update`.
        has_aux: Whether `loss_fn` returns a pair of the loss and a tree of other arrays.

    Returns:
        What `loss_fn` returns, the gradient as `jax.grad` gives it, and the `value_fn`.

    Examples:
        >>> from kbfgs_jax import kbfgs
        >>> params, tx = {"kernel": jnp.ones((3, 1))}, kbfgs()
        >>> @jax.jit
        ... def step(params, state, x):
        ...     loss, grads, value_fn = differentiate(lambda p: (x @ p["kernel"]).mean(), params)
        ...     updates, state = tx.update(grads, state, params, value_fn=value_fn)
        ...     return optax.apply_updates(params, updates), state, loss
        >>> float(step(params, tx.init(params), jnp.ones((8, 3)))[2])
        3.0
    """
    paired = loss_fn if has_aux else lambda p: (loss_fn(p), None)
    trace = trace_loss(paired, params)
    calls = list(dict.fromkeys(use.call for uses in trace.uses for use in uses))
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(floating(params, params))]
    (value, others), captured, gradients = capture(trace, leaves, calls, by_leaves=True)
    by_call = dict(zip(calls, captured, strict=True))
    value_fn = RecordedLoss(lambda p: paired(p)[0], jax.tree.leaves(params), trace, value, by_call)
    return (value, others) if has_aux else value, fill(gradients, params, jnp.zeros_like), value_fn
