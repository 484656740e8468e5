"""Jaxprs in one form. Whatever depends on the release of `jax.extend.core` is in this module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.extend import core

from _lossax.trees import PyTree

Var: TypeAlias = core.Var
Equation: TypeAlias = core.JaxprEqn
Atom: TypeAlias = core.Var | core.Literal

# Primitives whose value is that of one inner jaxpr on the same operands, and where they keep it.
_CUSTOM_DERIVATIVES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "eval_jaxpr": "call_jaxpr"} | _CUSTOM_DERIVATIVES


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


def _high_level(eqn: Equation) -> Any:
    """Returns the object that stands for a call under `jax_remat3` or `jax_custom_vjp3`, if any."""
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def _stack(*arrays: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([lax.expand_dims(array, [axis]) for array in arrays], axis)


def _unstack(array: jax.Array, axis: int) -> list[jax.Array]:
    return [lax.squeeze(part, [axis]) for part in lax.split(array, [1] * array.shape[axis], axis)]


# Primitives that stand for a few older ones. Opening them like calls spares each pass a rule.
_EXPANSIONS: dict[str, Callable[..., Any]] = {"stack": _stack, "unstack": _unstack}


def call_body(eqn: Equation) -> Program | None:
    """Returns the program that a call or a composite primitive stands for, and otherwise `None`.

    The body takes the equation's operands and gives its results. Running it in the equation's
    place keeps the value, but drops a custom derivative rule or a `remat`. It may be traced anew
    on each call, so keep it if the identity of its equations matters.
    """
    if key := _CALLS.get(eqn.primitive.name):
        return as_program(eqn.params[key])
    expand = eqn.primitive.to_lojax if _high_level(eqn) else _EXPANSIONS.get(eqn.primitive.name)
    if expand is None:
        return None
    with eqn.ctx.manager:
        return trace(functools.partial(expand, **eqn.params), *map(aval, eqn.invars))[0]


def _remat_options(eqn: Equation) -> dict[str, Any] | None:
    if type(call := _high_level(eqn)).__name__ == "RematTraced":
        return call.params
    return eqn.params if eqn.primitive.name == "remat2" else None


def is_remat(eqn: Equation) -> bool:
    """Whether the equation is a call whose intermediate values the backward pass recomputes."""
    return _remat_options(eqn) is not None


def has_custom_derivative(eqn: Equation) -> bool:
    """Whether an equation is a call whose derivative need not be that of its body."""
    if _high_level(eqn):
        return _remat_options(eqn) is None
    return eqn.primitive.name in _CUSTOM_DERIVATIVES


def call_like(eqn: Equation, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns `fn`, rematerialized with the same options if the equation is a `remat`."""
    if (options := _remat_options(eqn)) is None:
        return fn
    prevent_cse = options.get("prevent_cse", True)  # May be one flag for each old operand.
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=options["policy"])


def scan_body(eqn: Equation) -> tuple[Program, int, int]:
    """Returns the body of a `scan`, and how many of its operands are constants and carries."""
    body = as_program(eqn.params["jaxpr"])
    if "num_consts" in eqn.params:
        return body, eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return body, len(list(consts)), len(list(carry))


def bodies(eqn: Equation) -> list[Sequence[Equation]]:
    """Returns the equations of each jaxpr that a call, a loop or a branch holds."""
    if _high_level(eqn) and (body := call_body(eqn)):
        return [body.eqns]
    return [body.eqns for body in core.jaxprs_in_params(eqn.params)]
