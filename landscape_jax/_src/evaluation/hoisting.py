"""Finding the work that all points of a surface can share.

The parameters at a point are Σ w_k B_k. A product of something fixed with something
linear in them, such as the first layer, is therefore the same sum of its values at each
B_k. A product of fixed operands, such as a frozen layer, is the same at every point. Both
are computed once for each batch. Only operations known to be linear are followed, so weight
normalization, quantization or a narrowing cast ends the sharing.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait, Var, needed_for, variables

_MIN_TERMS = 8  # A product that sums fewer costs less than reading its result from memory.


class Hoisted(NamedTuple):
    """A program in three parts, whose inputs are those of the whole unless said otherwise."""

    fixed: Program  # Run once.
    linear: Program  # Run once for each basis tree, and blended like the parameters.
    point: Program  # Run at each point. It also takes the results of the other two.


class _Degree(enum.IntEnum):
    """How an array depends on the point."""

    FIXED = 0
    LINEAR = 1
    OTHER = 2


def hoist(program: Program, moving: Sequence[Var], other: Sequence[Var]) -> Hoisted:
    """Splits a flat program whose `moving` inputs are blended, and whose `other` ones vary."""
    degrees = dict.fromkeys(moving, _Degree.LINEAR) | dict.fromkeys(other, _Degree.OTHER)
    shared: dict[Var, _Degree] = {}

    def rule(eqn: Equation, operands: list[_Degree]) -> list[_Degree]:
        degree, product = _degree(eqn, operands), jaxpr.has(eqn, Trait.PRODUCT)
        if (degree == _Degree.FIXED and (product or eqn.primitive.name == "scan")) or (
            degree == _Degree.LINEAR and product and _terms(eqn) >= _MIN_TERMS
        ):
            shared.update(dict.fromkeys(eqn.outvars, degree))
        return [degree] * len(eqn.outvars)

    inputs = [degrees.get(var, _Degree.FIXED) for var in program.invars]
    jaxpr.run(program, inputs, rule, lift=lambda _: _Degree.FIXED)
    own = [eqn for eqn in program.eqns if shared.keys().isdisjoint(eqn.outvars)]
    rest, pure = needed_for(program.outvars, own), [e for e in program.eqns if not e.effects]
    used = {*variables(program.outvars), *(var for eqn in rest for var in variables(eqn.invars))}

    def part(degree: _Degree) -> Program:
        results = [var for var in shared if shared[var] == degree and var in used]
        return Program(program.invars, needed_for(results, pure), results, {})

    fixed, linear = part(_Degree.FIXED), part(_Degree.LINEAR)
    operands = [*program.invars, *variables(fixed.outvars), *variables(linear.outvars)]
    return Hoisted(fixed, linear, Program(operands, rest, program.outvars, {}))


def _degree(eqn: Equation, operands: list[_Degree]) -> _Degree:
    if eqn.effects or not any(operands):
        return _Degree.OTHER if eqn.effects else _Degree.FIXED
    name = eqn.primitive.name
    if jaxpr.has(eqn, Trait.PRODUCT) or name == "mul":
        linear = sum(operands) == _Degree.LINEAR
    elif name == "div":
        linear = operands == [_Degree.LINEAR, _Degree.FIXED]
    else:
        linear = jaxpr.has(eqn, Trait.LINEAR | Trait.COPY) and set(operands) == {_Degree.LINEAR}
    # Rounding to integers or to fewer bits is not linear.
    dtypes = [jaxpr.aval(atom).dtype for atom in (*eqn.invars[:1], *eqn.outvars)] if linear else []
    exact = all(
        x in (jnp.float32, jnp.float64) and x.itemsize >= dtypes[0].itemsize for x in dtypes
    )
    return _Degree.LINEAR if linear and exact else _Degree.OTHER


def _terms(product: Equation) -> int:
    numbers = product.params["dimension_numbers"]
    axes = numbers[0][1] if product.primitive.name == "dot_general" else numbers.rhs_spec[1:]
    return math.prod(jaxpr.aval(product.invars[1]).shape[axis] for axis in axes)
