"""Re-runs a traced loss, and records what passes through its sites.

A zero is added to the result of each product, so that the gradient by it is the layer's own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program
from _lossax.model import products
from _lossax.model.calls import Site
from _lossax.trees import is_floating, wide_dtype


class Tap(NamedTuple):
    """What one evaluation showed at a site. Each array leads with the site's loops."""

    data: jax.Array
    result_sum: jax.Array  # Over the rows.


# The equations to listen in on, by identity: a site, or the plan for a body with sites inside.
Plan: TypeAlias = dict[int, "Site | Plan"]


@jax.custom_jvp
def _nudge(result: jax.Array, zero: jax.Array) -> jax.Array:
    """Adds zero for derivatives only. A real sum would keep XLA from merging the passes."""
    return result


_nudge.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _apart(data: jax.Array, site: Site) -> jax.Array:
    """Copies a lookup's indices from before their reshape, so that the two passes still merge.

    XLA simplifies before it merges. It would move the user's reshape, but not one that is also
    tapped, and from there on the passes would differ.
    """
    if isinstance(site.product, products.Lookup) and data.shape[-1] == 1:
        return lax.expand_dims(lax.optimization_barrier(lax.squeeze(data, [-1])), [-1])
    return data


def _sites(plan: Site | Plan) -> list[Site]:
    return [plan] if isinstance(plan, Site) else [s for step in plan.values() for s in _sites(step)]


def listen_in(
    program: Program,
    plan: Plan,
    operands: Sequence[Any],
    nudges: dict[int, jax.Array],
) -> tuple[list[Any], dict[int, Tap]]:
    """Runs a program, and returns its results and a tap for each nudged site, by number."""
    taps: dict[int, Tap] = {}

    def apply(eqn: Equation, operands: list[Any]) -> list[Any]:
        step = plan.get(id(eqn), {})
        inner = {site.number: nudges[site.number] for site in _sites(step) if site.number in nudges}
        if not inner:
            return jaxpr.bind(eqn, operands)
        if isinstance(step, Site):
            (result,) = jaxpr.bind(eqn, operands)
            total = result.sum(step.row_axes, dtype=wide_dtype(result))
            taps[step.number] = Tap(_apart(operands[step.data_operand], step), total)
            return [_nudge(result, inner[step.number])]
        listen = lambda body, operands, nudges: listen_in(body, step, operands, nudges)
        enter = _listen_in_scan if eqn.primitive.name == "scan" else _listen_in_call
        results, found = enter(eqn, operands, inner, listen)
        taps.update(found)
        return results

    return jaxpr.run(program, operands, apply), taps


def _listen_in_scan(
    eqn: Equation, operands: list[Any], nudges: dict[int, jax.Array], listen: Callable[..., Any]
) -> tuple[list[Any], dict[int, Tap]]:
    body, constants, carries = jaxpr.scan_body(eqn)

    def step(carry: list[Any], sliced: Any) -> Any:
        results, taps = listen(body, [*operands[:constants], *carry, *sliced[0]], sliced[1])
        return results[:carries], (results[carries:], taps)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, scanned = operands[constants : constants + carries], operands[constants + carries :]
    carry, (stacked, taps) = lax.scan(step, carry, (scanned, nudges), **options)
    return [*carry, *stacked], taps


def _listen_in_call(
    eqn: Equation, operands: list[Any], nudges: dict[int, jax.Array], listen: Callable[..., Any]
) -> tuple[list[Any], dict[int, Tap]]:
    body = jaxpr.call_body(eqn)
    if not jaxpr.has_custom_derivative(eqn):
        return jaxpr.call_like(eqn, lambda *args: listen(body, *args))(operands, nudges)
    # Earlier layers must get their gradient from the custom rule, so the call stays. The opened
    # body adds zero to its results, and carries the gradient to the layers inside.
    opened, taps = listen(body, lax.stop_gradient(operands), nudges)
    results = [
        kept + (ours - lax.stop_gradient(ours)) if is_floating(kept) else kept
        for kept, ours in zip(jaxpr.bind(eqn, operands), opened, strict=True)
    ]
    return results, taps
