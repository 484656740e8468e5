"""Reads a traced loss as a weighted sum of squares, L = c + Σ wᵢ rᵢ², where it is one.

The weights may be any values that carry no gradient, such as those behind `stop_gradient`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait, Var, has
from _lossax.trees import is_floating, is_key

_LARGEST_COMPARED = 16  # Constants are compared by value up to the size of a point's coordinates.


class UnsuitedLoss(ValueError):
    """Gauss-Newton steps do not suit this loss. The message says why."""


class Squares(NamedTuple):
    """A loss, and its parts.

    Attributes:
        loss: From the leaves to the loss.
        residuals: From the leaves to each array r that is squared.
        coefficients: From the leaves to the other values that `total` reads.
        total: From the residuals and the coefficients to the loss.
    """

    loss: Program
    residuals: Program
    coefficients: Program
    total: Program

    def weights(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns w, which is half the gradient of the total at r = 1."""
        coefficients = jaxpr.run(self.coefficients, leaves)
        ones = [jnp.ones_like(r) for r in jaxpr.run(self.residuals, leaves)]
        return jax.grad(lambda r: jaxpr.run(self.total, [*r, *coefficients])[0] / 2)(ones)


def select(program: Program, results: Sequence[Any]) -> Program:
    """Returns the part of a program that computes `results`."""
    return program._replace(eqns=jaxpr.needed_for(results, program.eqns), outvars=results)


def flatten(fn: Callable[..., Any], leaves: Sequence[Any], keep_custom: bool) -> Program:
    """Traces `fn(leaves)` with its calls inlined, and with repeated operations done once.

    Nested derivatives repeat a network's forward pass. XLA merges the repeats, but not their
    backward passes, so they are merged here.
    """
    nested, _ = jaxpr.trace(fn, list(leaves))
    done: dict[Any, tuple[list[Any], list[Any]]] = {}

    def identify(value: Any) -> Any:
        if (
            isinstance(value, jax.core.Tracer)
            or is_key(value)
            or np.size(value) > _LARGEST_COMPARED
        ):
            return id(value)
        return jax.typeof(value), np.asarray(value).tobytes()

    def rule(eqn: Equation, operands: list[Any]) -> list[Any]:
        if not eqn.outvars:  # Such as `jax.debug.print`.
            return []
        body = jaxpr.call_body(eqn)
        if body is not None and not (keep_custom and jaxpr.has_custom_derivative(eqn)):
            return jaxpr.run(body, operands, rule)
        if not has(eqn, ~Trait.OPAQUE):
            return jaxpr.bind(eqn, operands)
        key = eqn.primitive, repr(eqn.params), *map(identify, operands)
        if key not in done:  # The operands are kept so that their ids stay theirs.
            done[key] = jaxpr.bind(eqn, operands), operands
        return done[key][0]

    flat, _ = jaxpr.trace(lambda xs: jaxpr.run(nested, xs, rule), list(leaves))
    return select(flat, flat.outvars)


def varying(program: Program, count: int | None = None) -> set[Var]:
    """Returns the variables that depend on the first `count` inputs, short of `stop_gradient`."""
    found = set(program.invars[:count])
    for eqn in program.eqns:
        if eqn.primitive.name != "stop_gradient" and found & {*jaxpr.variables(eqn.invars)}:
            found.update(eqn.outvars)
    return found


def find_squares(loss: Callable[..., jax.Array], leaves: Sequence[jax.Array]) -> Squares:
    """Follows the loss back through affine operations, to a square on every path."""
    program = flatten(loss, leaves, keep_custom=True)
    reader = _Reader(program)
    pending, residuals = {*reader.moving(program.outvars)}, []
    for eqn in reversed(program.eqns):
        if pending.isdisjoint(eqn.outvars):
            continue
        pending -= {*eqn.outvars}
        reader.kept.add(id(eqn))
        squared = reader.squared(eqn)
        if squared is None and not reader.is_affine(eqn):
            raise UnsuitedLoss(f"it ends in `{eqn.primitive.name}`, not in a sum of squares")
        if squared is None:
            pending.update(reader.moving(eqn.invars))
        elif (summed := reader.undo(squared, "sqrt")) is not squared:  # A norm, squared.
            pending.add(summed)
        else:
            residuals.append(reader.undo(squared, "abs"))

    residuals = list(dict.fromkeys(reversed(residuals)))
    eqns = [eqn for eqn in program.eqns if id(eqn) in reader.kept]
    inner = {var for eqn in eqns for var in eqn.outvars}
    if pending or not residuals or inner.intersection(residuals):
        raise UnsuitedLoss("one of its terms is not a square")
    if not all(is_floating(jaxpr.aval(r)) for r in residuals):
        raise UnsuitedLoss("its residuals are not real")
    read = jaxpr.variables(atom for eqn in eqns for atom in eqn.invars)
    coefficients = [var for var in dict.fromkeys(read) if var not in reader.varying]
    total = Program([*residuals, *coefficients], eqns, program.outvars, {})
    return Squares(program, select(program, residuals), select(program, coefficients), total)


class _Reader:
    """Recognizes squares, and notes in `kept` the equations between them and the loss."""

    def __init__(self, program: Program):
        self.varying = varying(program)
        self.makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
        self.kept: set[int] = set()

    def moving(self, atoms: Sequence[Any]) -> list[Var]:
        return [var for var in jaxpr.variables(atoms) if var in self.varying]

    def is_affine(self, eqn: Equation) -> bool:
        name, moving = eqn.primitive.name, self.moving(eqn.invars)
        if name == "select_n":
            return not self.moving(eqn.invars[:1])
        if name == "div":
            return not self.moving(eqn.invars[1:])
        if name == "mul" or has(eqn, Trait.PRODUCT):
            return len(moving) == 1
        return has(eqn, Trait.LINEAR | Trait.COPY) and is_floating(jaxpr.aval(eqn.outvars[0]))

    def squared(self, eqn: Equation) -> Any:
        """Returns r if the equation is r², r · r or (w r) · r, and else `None`."""
        name, first, last = eqn.primitive.name, eqn.invars[0], eqn.invars[-1]
        exponent = getattr(last, "val", None) if name == "pow" else eqn.params.get("y")
        if name == "square" or (name in ("pow", "integer_pow") and exponent == 2):
            return first
        if name == "dot_general":
            (left, right), batch = eqn.params["dimension_numbers"]
            paired = left == right and batch[0] == batch[1]
            if not paired or len(left) + len(batch[0]) < jaxpr.aval(first).ndim:
                return None
        elif name != "mul":
            return None
        if len(self.moving(eqn.invars)) < 2:
            return None
        if first is last:
            return first
        first, last = self._unscaled(first), self._unscaled(last)
        return first if first is last else None

    def undo(self, var: Var, name: str) -> Any:
        """Returns the operand of the primitive `name` if that made `var`, and else `var`."""
        eqn = self.makers.get(var)
        if eqn is None or eqn.primitive.name != name:
            return var
        self.kept.add(id(eqn))
        return eqn.invars[0]

    def _unscaled(self, var: Any) -> Var:
        while (eqn := self.makers.get(var)) and eqn.primitive.name in ("mul", "div", "neg"):
            if not self.is_affine(eqn):
                break
            self.kept.add(id(eqn))
            (var,) = self.moving(eqn.invars)
        return var
