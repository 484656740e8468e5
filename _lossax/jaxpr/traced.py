"""Tracing a user's function afresh on every call, while compiling it only once.

A cache keyed by the function would go stale when something that it closes over changes, and would
miss on every new lambda. So the key is the traced computation itself, and the arrays that the
function closes over become ordinary arguments.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from _lossax import jaxpr
from _lossax.jaxpr.program import Equation, Program, Var, as_program
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree


class Traced:
    """A flat program without constants that compares by value, and so suits `static_argnums`.

    Attributes:
        program: Takes the closed-over arrays, and then the leaves of the arguments.
        shapes: The shapes and dtypes of the result, as a tree.
    """

    def __init__(self, program: Program, shapes: PyTree):
        self.program, self.shapes = program, shapes
        self._key = _structure(program), jax.tree.structure(shapes)

    def __call__(self, *args: PyTree) -> PyTree:
        return self.unflatten(jaxpr.run(self.program, jax.tree.leaves(args)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def unflatten(self, results: Sequence[Any]) -> PyTree:
        """Arranges the program's flat results as the function returned them."""
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def describe(self) -> str:
        """Returns a text that identifies the computation, in any process."""
        return re.sub(r" at 0x[0-9a-f]+", "", repr(self._key))


def trace(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Traced, list[Any]]:
    """Returns `traced` and `consts` such that `traced(consts, *args)` is `fn(*args)`.

    Inner calls are inlined, which drops custom derivatives: differentiate before tracing.
    """
    nested, shapes = jaxpr.trace(fn, *args)
    flat, _ = jaxpr.trace(lambda *xs: jaxpr.run(nested, xs, jaxpr.inline), *jax.tree.leaves(args))
    eqns = jaxpr.needed_for(flat.outvars, flat.eqns)
    program = Program([*flat.consts, *flat.invars], eqns, flat.outvars, {})
    return Traced(program, shapes), list(flat.consts.values())


def digest(tree: PyTree) -> str:
    """Returns a hash of the values of a tree of arrays."""
    hasher = hashlib.sha256()
    for array in map(to_numpy, jax.tree.leaves(tree)):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def _structure(program: Program) -> tuple[Any, ...]:
    """Returns a hashable value that two programs share only if they compute the same."""
    numbers: dict[Var, int] = {}

    def name(atom: Any) -> tuple[Any, ...]:
        if jaxpr.is_literal(atom):
            return digest(atom.val), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    def describe(eqn: Equation) -> tuple[Any, ...]:
        # A custom derivative's rule is a new object in each trace, and never runs here.
        body = jaxpr.call_body(eqn)
        params = _parameter(sorted(eqn.params.items())) if body is None else _structure(body)
        return eqn.primitive, params, *map(name, (*eqn.invars, *eqn.outvars))

    return (
        digest(list(program.consts.values())),
        tuple(map(name, (*program.consts, *program.invars))),
        tuple(map(describe, program.eqns)),
        tuple(map(name, program.outvars)),
    )


def _parameter(value: Any) -> Any:
    if hasattr(value, "eqns"):
        return _structure(as_program(value))
    return tuple(map(_parameter, value)) if isinstance(value, tuple | list) else value
