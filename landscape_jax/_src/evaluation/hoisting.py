"""Finding the work that all points of a surface can share.

The parameters at a point are Σ w_k B_k. A product of something fixed with something
linear in them, such as the first layer, is therefore the same sum of its values at each
B_k. A product of fixed operands, such as a frozen layer, is the same at every point. Both
are computed once for each batch. Only operations known to be linear are followed, so weight
normalization, quantization or a narrowing cast ends the sharing.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from _lossax.jaxpr import Equation, Program, Trait, Var, has, needed_for, variables


class Plan(NamedTuple):
    """A program in three parts, whose inputs are those of the whole unless said otherwise."""

    fixed: Program  # Run once.
    linear: Program  # Run once for each basis tree, and blended like the parameters.
    point: Program  # Run at each point. It also takes the results of the other two.


def split_program(program: Program, moving: Sequence[Var], other: Sequence[Var]) -> Plan:
    """Splits a flat program whose `moving` inputs are blended, and whose `other` ones vary."""
    linear, varying = set(moving), {*moving, *other}
    fixed_products, linear_products = [], []
    for eqn in program.eqns:
        if not eqn.effects and varying.isdisjoint(variables(eqn.invars)):
            if has(eqn, Trait.PRODUCT) or eqn.primitive.name == "scan":
                fixed_products += eqn.outvars
            continue
        kinds = [_kind(variables([atom]), linear, varying) for atom in eqn.invars]
        varying.update(eqn.outvars)
        if _is_linear(eqn, kinds):
            linear.update(eqn.outvars)
            if has(eqn, Trait.PRODUCT) and _is_worth_sharing(eqn):
                linear_products += eqn.outvars

    shared = {*fixed_products, *linear_products}
    rest = needed_for(program.outvars, [e for e in program.eqns if shared.isdisjoint(e.outvars)])
    used = {*variables(program.outvars), *(var for eqn in rest for var in variables(eqn.invars))}
    pure = [eqn for eqn in program.eqns if not eqn.effects]

    def part(products: list[Var]) -> Program:
        results = [var for var in products if var in used]
        return Program(program.invars, needed_for(results, pure), results, {})

    fixed, blended = part(fixed_products), part(linear_products)
    inputs = [*program.invars, *variables(fixed.outvars), *variables(blended.outvars)]
    return Plan(fixed, blended, Program(inputs, rest, program.outvars, {}))


def _kind(operand: list[Var], linear: set[Var], varying: set[Var]) -> str:
    if varying.isdisjoint(operand):
        return "fixed"
    return "linear" if linear.issuperset(operand) else "other"


def _is_linear(eqn: Equation, kinds: list[str]) -> bool:
    name = eqn.primitive.name
    avals: list[Any] = [var.aval for var in eqn.outvars]
    if not has(eqn, Trait.LINEAR | Trait.PRODUCT) and name not in (
        "mul",
        "div",
        "convert_element_type",
    ):
        return False
    # Rounding to bfloat16 or to integers is not linear.
    if any(aval.dtype not in (jnp.float32, jnp.float64) for aval in avals):
        return False
    if has(eqn, Trait.PRODUCT) or name == "mul":
        return sorted(kinds) == ["fixed", "linear"]
    if name == "div":
        return kinds == ["linear", "fixed"]
    if name == "convert_element_type":
        source: Any = eqn.invars[0].aval
        return kinds == ["linear"] and avals[0].dtype.itemsize >= source.dtype.itemsize
    return set(kinds) == {"linear"}


def _is_worth_sharing(eqn: Equation) -> bool:
    """Whether a product sums enough terms to cost more than reading its result from memory."""
    kernel: Any = eqn.invars[1].aval
    numbers = eqn.params["dimension_numbers"]
    axes = numbers[0][1] if eqn.primitive.name == "dot_general" else numbers.rhs_spec[1:]
    return math.prod(kernel.shape[axis] for axis in axes) >= 8
