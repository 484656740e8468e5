"""The one interpreter, and walks over a program's equations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from _lossax.jaxpr.program import Atom, Equation, Program, bind, bodies, call_body, is_literal, read

# From an equation and its operands' values to its results' values.
Rule: TypeAlias = Callable[[Equation, list[Any]], Sequence[Any]]


def run(
    program: Program,
    operands: Sequence[Any],
    rule: Rule = bind,
    lift: Callable[[Atom], Any] | None = None,
) -> list[Any]:
    """Applies a rule to each equation in turn, and returns the values of the program's results.

    Args:
        program: What to interpret.
        operands: A value for each of its inputs.
        rule: By default the equations themselves, on arrays.
        lift: For an analysis, whose values are not arrays: the value of a literal or constant.
    """
    values = program.consts | dict(zip(program.invars, operands, strict=True))

    def value(atom: Atom) -> Any:
        lifted = lift is not None and (is_literal(atom) or atom in program.consts)
        return lift(atom) if lift and lifted else read(values, atom)

    for eqn in program.eqns:
        values.update(zip(eqn.outvars, rule(eqn, [*map(value, eqn.invars)]), strict=True))
    return [*map(value, program.outvars)]


def inline(eqn: Equation, operands: list[Any]) -> list[Any]:
    """The rule that replaces each call by its body. It drops custom derivatives and `remat`."""
    body = call_body(eqn)
    return bind(eqn, operands) if body is None else run(body, operands, inline)


def variables(atoms: Iterable[Atom]) -> list[Any]:
    """Returns the operands that are not literals."""
    return [atom for atom in atoms if not is_literal(atom)]


def needed_for(results: Iterable[Atom], eqns: Sequence[Equation]) -> list[Equation]:
    """Returns, in order, the equations that have an effect or contribute to `results`."""
    live, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if eqn.effects or live.intersection(eqn.outvars):
            live.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def all_equations(eqns: Iterable[Equation]) -> Iterator[Equation]:
    """Yields each equation, and those inside calls, loops and branches."""
    for eqn in eqns:
        yield eqn
        for body in bodies(eqn):
            yield from all_equations(body)
