"""Captures each layer call's inputs and output gradients, by re-running a traced loss.

A perturbation of zero is added to each call's result z, so the gradient by it is ∂loss/∂z.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax

from _lossax import jaxpr
from _lossax.jaxpr import Equation
from _lossax.model import products
from _lossax.model.calls import LayerCall
from _lossax.model.tracing import Body, Trace
from _lossax.replicas import zeros_over
from _lossax.trees import PyTree, is_floating, wide_dtype

ByCall: TypeAlias = dict[int, Any]  # Keyed by the call's number, so that JAX can sort it.


class Activations(NamedTuple):
    """What one pass showed at a layer call. Each array leads with the call's loops."""

    data: jax.Array  # The input; `call.product.rows` lays it out as rows.
    result_sum: jax.Array  # The result, summed over its rows.
    gradient: jax.Array  # Of the loss by the result.


def capture(
    trace: Trace, leaves: Sequence[jax.Array], calls: Sequence[LayerCall], by_leaves: bool = False
) -> tuple[PyTree, list[Activations], list[jax.Array]]:
    """Runs a traced function forward and backward. Its first result must be the scalar loss.

    Returns:
        The function's results, the activations of each of `calls`, and the gradient by each leaf
        if `by_leaves`.
    """

    def loss(perturbations: list[jax.Array], varied: Sequence[jax.Array]) -> tuple[jax.Array, Any]:
        numbered = {call.number: zero for call, zero in zip(calls, perturbations, strict=True)}
        results, seen = _run(trace.body, varied or leaves, numbered)
        return results[0], (results, [seen[call.number] for call in calls])

    zeros = [zeros_over(call.loops, call.result) for call in calls]
    both = jax.grad(loss, argnums=(0, 1), has_aux=True)
    (by_results, gradients), (results, seen) = both(zeros, leaves if by_leaves else [])
    activations = [Activations(x, z, g) for (x, z), g in zip(seen, by_results, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(trace.shapes), results), activations, gradients


@jax.custom_jvp
def _perturb(result: jax.Array, zero: jax.Array) -> jax.Array:
    """Adds zero for derivatives only. A real sum would keep XLA from merging the passes."""
    return result


_perturb.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _apart(data: jax.Array, call: LayerCall) -> jax.Array:
    """Copies a lookup's indices from before their reshape, so that the two passes still merge.

    XLA simplifies before it merges. It would move the user's reshape, but not one that is also
    captured, and from there on the passes would differ.
    """
    if isinstance(call.product, products.Lookup) and data.shape[-1] == 1:
        return lax.expand_dims(lax.optimization_barrier(lax.squeeze(data, [-1])), [-1])
    return data


def _numbers(step: LayerCall | Body) -> list[int]:
    if isinstance(step, LayerCall):
        return [step.number]
    return [number for inner in step.steps.values() for number in _numbers(inner)]


def _run(body: Body, operands: Sequence[Any], perturbations: ByCall) -> tuple[list[Any], ByCall]:
    """Returns a body's results, and each perturbed call's input and summed result."""
    seen: ByCall = {}

    def rule(eqn: Equation, operands: list[Any]) -> list[Any]:
        step = body.steps.get(id(eqn))
        inner = {n: perturbations[n] for n in _numbers(step) if n in perturbations} if step else {}
        if step is None or not inner:
            return jaxpr.bind(eqn, operands)
        if isinstance(step, LayerCall):
            (result,) = jaxpr.bind(eqn, operands)
            total = result.sum(step.row_axes, dtype=wide_dtype(result))
            seen[step.number] = _apart(operands[step.data_operand], step), total
            return [_perturb(result, inner[step.number])]
        enter = _run_scan if eqn.primitive.name == "scan" else _run_call
        results, found = enter(eqn, step, operands, inner)
        seen.update(found)
        return results

    return jaxpr.run(body.program, operands, rule), seen


def _run_scan(
    eqn: Equation, body: Body, operands: list[Any], perturbations: ByCall
) -> tuple[list[Any], ByCall]:
    _, constants, carries = jaxpr.scan_body(eqn)

    def step(carry: list[Any], sliced: Any) -> Any:
        results, seen = _run(body, [*operands[:constants], *carry, *sliced[0]], sliced[1])
        return results[:carries], (results[carries:], seen)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, scanned = operands[constants : constants + carries], operands[constants + carries :]
    carry, (stacked, seen) = lax.scan(step, carry, (scanned, perturbations), **options)
    return [*carry, *stacked], seen


def _run_call(
    eqn: Equation, body: Body, operands: list[Any], perturbations: ByCall
) -> tuple[list[Any], ByCall]:
    if not jaxpr.has_custom_derivative(eqn):
        return jaxpr.call_like(eqn, lambda *args: _run(body, *args))(operands, perturbations)
    # Earlier layers must get their gradient from the custom rule, so the call stays. The opened
    # body adds zero to its results, and carries the gradient to the layers inside.
    opened, seen = _run(body, lax.stop_gradient(operands), perturbations)
    results = [
        kept + (ours - lax.stop_gradient(ours)) if is_floating(kept) else kept
        for kept, ours in zip(jaxpr.bind(eqn, operands), opened, strict=True)
    ]
    return results, seen
