"""A forward and backward pass that also records what each layer saw."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from _lossax.checks import calling_value_fn
from _lossax.model.calls import Site
from _lossax.model.tracing import Trace
from _lossax.trees import PyTree, is_floating
from kbfgs_jax._src.statistics import sharding

ValueFn: TypeAlias = Callable[[PyTree], jax.Array]


class Reading(NamedTuple):
    """What one pass showed at a site. Arrays lead with the site's loops."""

    data: jax.Array
    result_sum: jax.Array  # Over the rows.
    gradient: jax.Array  # Of the batch-mean loss by the result.


def floating(tree: PyTree, like: PyTree) -> PyTree:
    """Replaces by `None` each leaf that is not floating in `like`."""
    return jax.tree.map(lambda p, x: x if is_floating(p) else None, like, tree)


def fill(tree: PyTree, like: PyTree, filler: Callable[[jax.Array], jax.Array]) -> PyTree:
    """Undoes `floating`, with `filler` of the leaf in `like` for each one it removed."""
    leaves = iter(jax.tree.leaves(tree))
    return jax.tree.map(lambda p: next(leaves) if is_floating(p) else filler(p), like)


def trace_loss(fn: Callable[[PyTree], tuple[jax.Array, PyTree]], params: PyTree) -> Trace:
    """Traces a function that returns the loss and other results, on the floating leaves."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(floating(params, params))]
    remedy = "Fill in each `optax.MaskedNode` in it, or use K-BFGS's own `mask` argument."
    with calling_value_fn(params, if_hidden=remedy):
        return Trace(lambda leaves: fn(fill(leaves, params, lambda p: p)), leaves)


def run(
    trace: Trace, leaves: list[jax.Array], sites: Sequence[Site], by_leaves: bool = False
) -> tuple[tuple[jax.Array, PyTree], list[Reading], list[jax.Array]]:
    """Returns the loss with its other results, the readings, and the gradients if `by_leaves`."""

    def loss(nudges: list[jax.Array], varied: list[jax.Array]) -> tuple[jax.Array, Any]:
        (value, others), taps = trace.run(varied or leaves, dict(zip(sites, nudges, strict=True)))
        return value, (others, list(taps.values()))

    zeros = [sharding.zeros_over(site.loops, site.result) for site in sites]
    both = jax.value_and_grad(loss, argnums=(0, 1), has_aux=True)
    (value, (others, taps)), (by_results, gradients) = both(zeros, leaves if by_leaves else [])
    readings = [Reading(x.data, x.result_sum, g) for x, g in zip(taps, by_results, strict=True)]
    return (value, others), readings, gradients


@dataclasses.dataclass(frozen=True, eq=False)
class RecordedLoss:
    """A `value_fn` that carries its own trace, and a finished pass at some parameters."""

    fn: ValueFn
    leaves: list[Any]
    trace: Trace
    value: jax.Array
    readings: dict[Site, Reading]

    def __call__(self, params: PyTree) -> jax.Array:
        return self.fn(params)

    def is_at(self, params: PyTree) -> bool:
        return list(map(id, jax.tree.leaves(params))) == list(map(id, self.leaves))


def differentiate(
    loss_fn: Callable[[PyTree], Any], params: optax.Params, *, has_aux: bool = False
) -> tuple[Any, optax.Updates, ValueFn]:
    """Returns the loss, its gradient, and a `value_fn` that spares K-BFGS its own first pass.

    With a plain `value_fn`, K-BFGS repeats the user's pass and relies on XLA to merge the two.
    XLA cannot do so outside `jit` or for layers under `scan` or `remat`, and on a CPU it often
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
    sites = list(dict.fromkeys(use.site for uses in trace.uses for use in uses))
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(floating(params, params))]
    (value, others), readings, gradients = run(trace, leaves, sites, by_leaves=True)
    by_site = dict(zip(sites, readings, strict=True))
    value_fn = RecordedLoss(lambda p: paired(p)[0], jax.tree.leaves(params), trace, value, by_site)
    return (value, others) if has_aux else value, fill(gradients, params, jnp.zeros_like), value_fn
