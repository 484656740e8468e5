"""Reading and re-running traced functions, alike on every supported release of JAX.

A pass is a rule given to `run`. It asks `has` what kind of operation an equation is, and
`call_body` or `scan_body` for the program inside one.
"""

from _lossax.jaxpr.interpreter import Rule, all_equations, inline, needed_for, run, variables
from _lossax.jaxpr.primitives import Trait, has
from _lossax.jaxpr.program import (
    Atom,
    Equation,
    Program,
    Var,
    aval,
    bind,
    bodies,
    call_body,
    call_like,
    has_custom_derivative,
    is_literal,
    is_remat,
    read,
    scan_body,
    trace,
)

__all__ = [
    "Atom",
    "Equation",
    "Program",
    "Rule",
    "Trait",
    "Var",
    "all_equations",
    "aval",
    "bind",
    "bodies",
    "call_body",
    "call_like",
    "has",
    "has_custom_derivative",
    "inline",
    "is_literal",
    "is_remat",
    "needed_for",
    "read",
    "run",
    "scan_body",
    "trace",
    "variables",
]
