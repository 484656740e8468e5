"""Reading and re-running jaxprs, alike on every supported version of JAX.

`jax.extend.core` changes between releases. Whatever depends on the release is in this module.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core

from _lossax.trees import PyTree

Var: TypeAlias = core.Var
Equation: TypeAlias = core.JaxprEqn
Atom: TypeAlias = core.Var | core.Literal

# Primitives whose value is that of one inner jaxpr on the same operands, and where they keep it.
_CUSTOM_DERIVATIVES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr"} | _CUSTOM_DERIVATIVES


class Program(NamedTuple):
    """A jaxpr with the values of its constants."""

    invars: Sequence[Var]
    eqns: Sequence[Equation]
    outvars: Sequence[Atom]
    consts: dict[Var, Any]


def as_program(jaxpr: Any) -> Program:
    """Returns the program of an open or closed jaxpr."""
    # Before JAX 0.11 an open jaxpr has no `consts`, and a closed one has no `outvars`.
    bare = getattr(jaxpr, "jaxpr", jaxpr)
    consts = dict(zip(bare.constvars, getattr(jaxpr, "consts", ()), strict=True))
    return Program(bare.invars, bare.eqns, bare.outvars, consts)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Program, PyTree]:
    """Returns the program of `fn` on the leaves of `args`, and the shapes of its result.

    Arrays and tracers that `fn` closes over become the program's constants.
    """
    # A fresh function object, so that no cached trace hides a change in what `fn` closes over.
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    return as_program(jaxpr), shapes


def is_literal(atom: Atom) -> bool:
    """Whether an operand is an inline constant. Those cannot be dictionary keys."""
    return isinstance(atom, core.Literal)


def aval(atom: Atom) -> Any:
    """Returns an operand's type, which for an array has its shape, dtype and sharding."""
    return atom.aval


def read(values: dict[Var, Any], atom: Atom) -> Any:
    """Returns the value of an operand."""
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def bind(eqn: Equation, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation to new operands, with `changes` to its parameters."""
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def run(
    program: Program,
    operands: Sequence[Any],
    apply: Callable[[Equation, list[Any]], list[Any]] = bind,
) -> list[Any]:
    """Evaluates a program, giving each equation and its operands to `apply`."""
    values = program.consts | dict(zip(program.invars, operands, strict=True))
    for eqn in program.eqns:
        results = apply(eqn, [read(values, atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(values, atom) for atom in program.outvars]


def call_body(eqn: Equation) -> Program | None:
    """Returns the body of a `jit`, `remat` or custom-derivative call, and otherwise `None`.

    The body takes the equation's operands and gives its results. Running it in the equation's
    place keeps the value, but drops a custom derivative rule or a `remat`.
    """
    key = _CALLS.get(eqn.primitive.name)
    return None if key is None else as_program(eqn.params[key])


def has_custom_derivative(eqn: Equation) -> bool:
    """Whether an equation is a call of a `custom_jvp` or `custom_vjp` function."""
    return eqn.primitive.name in _CUSTOM_DERIVATIVES


def call_like(eqn: Equation, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns `fn`, rematerialized with the same options if the equation is a `remat`."""
    if eqn.primitive.name != "remat2":
        return fn
    prevent_cse = eqn.params["prevent_cse"]  # May be one flag for each of the old operands.
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=eqn.params["policy"])


def scan_body(eqn: Equation) -> tuple[Program, int, int]:
    """Returns the body of a `scan`, and how many of its operands are constants and carries."""
    body = as_program(eqn.params["jaxpr"])
    if "num_consts" in eqn.params:
        return body, eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return body, len(list(consts)), len(list(carry))


def has_body(eqn: Equation) -> bool:
    """Whether an equation holds a jaxpr of any kind, as `cond` and `while` do."""
    return any(True for _ in core.jaxprs_in_params(eqn.params))


def primitive_names(program: Program) -> set[str]:
    """Returns the names of the primitives in a program, at any depth."""

    def names(eqns: Sequence[Equation]) -> set[str]:
        bodies = (body for eqn in eqns for body in core.jaxprs_in_params(eqn.params))
        return {eqn.primitive.name for eqn in eqns}.union(*(names(body.eqns) for body in bodies))

    return names(program.eqns)
