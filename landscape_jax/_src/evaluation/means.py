"""Checking that a loss is a mean of independent terms, so that splitting its batch is harmless.

A sum, a root of a mean, or batch normalization in training mode would all change. Two traces at
different batch sizes show which values have a row for each example, and which constants are counts.
"""

import enum
import math
from typing import Any

import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait, has


class _Kind(enum.Enum):
    CONSTANT = enum.auto()  # The same for every batch.
    ROWS = enum.auto()  # Its first axis runs over the examples.
    COUNT = enum.auto()  # A number proportional to the batch size.
    SUM = enum.auto()
    MEAN = enum.auto()
    OTHER = enum.auto()


def is_mean_over_examples(first: Program, count: int, second: Program, size: int) -> bool:
    """Whether two flat traces of a function, on `count` and on `size` examples, show a mean."""
    outline = lambda program: (len(program.invars), [eqn.primitive for eqn in program.eqns])
    if outline(first) != outline(second):
        return False
    kinds: dict[Any, _Kind] = {}

    def by_shape(ours: Any, theirs: Any) -> _Kind:
        a, b = (list(getattr(var.aval, "shape", [])) for var in (ours, theirs))
        if a == b:
            return _Kind.CONSTANT
        rows = (
            len(a) == len(b)
            and a[1:] == b[1:]
            and a[0] % count == 0
            and a[0] * size == b[0] * count
        )
        return _Kind.ROWS if rows else _Kind.OTHER

    def read(ours: Any, theirs: Any) -> _Kind:
        if not (jaxpr.is_literal(ours) and jaxpr.is_literal(theirs)):
            return _Kind.OTHER if jaxpr.is_literal(ours) else kinds[ours]
        a, b = np.asarray(ours.val), np.asarray(theirs.val)
        if a.tobytes() == b.tobytes():
            return _Kind.CONSTANT
        return (
            _Kind.COUNT
            if not a.ndim and math.isclose(float(a) * size, float(b) * count)
            else _Kind.OTHER
        )

    kinds |= {a: by_shape(a, b) for a, b in zip(first.invars, second.invars, strict=True)}
    for ours, theirs in zip(first.eqns, second.eqns, strict=True):
        operands = list(map(read, ours.invars, theirs.invars))
        for a, b in zip(ours.outvars, theirs.outvars, strict=True):
            kinds[a] = _result(ours, operands, by_shape(a, b))
    return {*map(read, first.outvars, second.outvars)} <= {_Kind.MEAN, _Kind.CONSTANT}


def _result(eqn: Equation, operands: list[_Kind], shape: _Kind) -> _Kind:
    name, varying = eqn.primitive.name, [kind for kind in operands if kind != _Kind.CONSTANT]
    if shape == _Kind.OTHER:
        return _Kind.OTHER
    if shape == _Kind.ROWS:
        independent = set(varying) <= {_Kind.ROWS} and _keeps_rows_apart(eqn, operands)
        return _Kind.ROWS if independent else _Kind.OTHER
    if not varying:
        return _Kind.CONSTANT
    if (name, operands) == ("reduce_sum", [_Kind.ROWS]):
        return _Kind.SUM
    if (name, operands) == ("div", [_Kind.SUM, _Kind.COUNT]):
        return _Kind.MEAN
    scaled = len(varying) == 1 and (name == "mul" or (name == "div" and operands[:1] == varying))
    affine = scaled or name in ("add", "sub", "neg", "reduce_sum")
    return _Kind.MEAN if affine and set(varying) == {_Kind.MEAN} else _Kind.OTHER


def _keeps_rows_apart(eqn: Equation, operands: list[_Kind]) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if has(eqn, Trait.POOL):
        return params["window_dimensions"][0] == 1
    if name in ("iota", "concatenate"):
        return params["dimension"] != 0
    if name == "gather" and operands[0] == _Kind.ROWS:
        numbers = params["dimension_numbers"]
        return 0 in numbers.operand_batching_dims or 0 not in numbers.start_index_map
    known = Trait.ELEMENTWISE | Trait.REDUCTION | Trait.RESHAPE | Trait.PRODUCT
    return has(eqn, known) or name in ("argmax", "argmin", "gather", "slice", "transpose")
