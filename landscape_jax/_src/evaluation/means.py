"""Proving that a loss is a mean of independent terms, so that splitting its batch changes nothing.

A sum, a masked mean, a contrastive loss or batch normalization in training mode would all change.
Two things must hold. No operation may care about the order of the examples. And whatever sums over
them must be divided by their number, and then only scaled and added: two traces at different batch
sizes show which arrays have a row for each example, and which constants are counts.
"""

import enum
import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait
from _lossax.sharding import to_numpy
from landscape_jax._src.axes.labels import Axis, fix, fresh
from landscape_jax._src.axes.rules import follow


class Pass(NamedTuple):
    """A flat trace of a function on some number of examples."""

    program: Program  # It takes `consts`, then the arrays of the batch, then anything else.
    consts: list[Any]
    examples: int


class _Kind(enum.Enum):
    CONSTANT = enum.auto()  # The same for every batch.
    ROWS = enum.auto()  # One of its axes runs over the examples.
    COUNT = enum.auto()  # A number proportional to the batch size.
    SUM = enum.auto()
    MEAN = enum.auto()
    OTHER = enum.auto()


def is_mean_over_examples(whole: Pass, part: Pass, num_arrays: int) -> bool:
    """Whether each result of a function of a batch of `num_arrays` arrays is such a mean."""
    if (start := len(whole.consts)) != len(part.consts):
        return False
    ratio, examples = whole.examples / part.examples, Axis(whole.examples)
    labels = [fresh(var) for var in whole.program.invars]
    for axes in labels[start : start + num_arrays]:
        axes[0].join(examples)
    fix([axis for axes in labels for axis in axes if axis.root() is not examples.root()])
    follow(whole.program, labels)
    if examples.root().fixed or examples.root().parts:
        return False
    inputs = [_by_value(a, b, ratio) for a, b in zip(whole.consts, part.consts, strict=True)]
    inputs += [_Kind.ROWS] * num_arrays + [_Kind.CONSTANT] * (len(labels) - start - num_arrays)
    return set(_kinds(whole.program, part.program, inputs, ratio)) <= {_Kind.MEAN, _Kind.CONSTANT}


def _kinds(ours: Program, theirs: Program, inputs: list[_Kind], ratio: float) -> list[_Kind]:
    """Returns the kinds of the results of a program, given its twin on `1 / ratio` of the batch."""
    steps = lambda p: [len(p.invars), *((e.primitive, len(e.invars)) for e in p.eqns)]
    items = lambda p: [*p.eqns, *(atom for eqn in p.eqns for atom in eqn.invars), *p.outvars]
    if steps(ours) != steps(theirs):
        return [_Kind.OTHER] * len(ours.outvars)
    twins = dict(zip(map(id, items(ours)), items(theirs), strict=True))

    def lift(atom: Any) -> _Kind:
        values = jaxpr.read(ours.consts, atom), jaxpr.read(theirs.consts, twins[id(atom)])
        return _by_value(*values, ratio)

    def rule(eqn: Equation, operands: list[_Kind]) -> list[_Kind]:
        twin = twins[id(eqn)]
        if (body := jaxpr.call_body(eqn)) and (other := jaxpr.call_body(twin)):
            return _kinds(body, other, operands, ratio)
        if eqn.primitive.name == "scan":
            return _scan(eqn, twin, operands, ratio)
        shapes = (_by_shape(a, b, ratio) for a, b in zip(eqn.outvars, twin.outvars, strict=True))
        return [_result(eqn, operands, shape) for shape in shapes]

    return jaxpr.run(ours, inputs, rule, lift)


def _scan(eqn: Equation, twin: Equation, operands: list[_Kind], ratio: float) -> list[_Kind]:
    body, num_consts, num_carry = jaxpr.scan_body(eqn)
    carry = slice(num_consts, num_consts + num_carry)
    # A carry may start as a constant and gather means, so its kind is known after one step.
    for _ in range(2 if eqn.params["length"] == twin.params["length"] else 0):
        results = _kinds(body, jaxpr.scan_body(twin)[0], operands, ratio)
        if results[:num_carry] == operands[carry]:
            return results
        if not set(operands[carry]) <= {_Kind.CONSTANT, _Kind.ROWS, _Kind.MEAN}:
            break
        operands[carry] = results[:num_carry]
    return [_Kind.OTHER] * len(eqn.outvars)


def _result(eqn: Equation, operands: list[_Kind], shape: _Kind) -> _Kind:
    name, varying = eqn.primitive.name, [kind for kind in operands if kind != _Kind.CONSTANT]
    if shape == _Kind.ROWS:
        # Rows that come from no example must be copies: noise would repeat in each batch.
        apart = set(varying) == {_Kind.ROWS} if varying else name == "broadcast_in_dim"
        return _Kind.ROWS if apart else _Kind.OTHER
    if shape == _Kind.OTHER or not varying:
        return shape
    if (name, operands) == ("reduce_sum", [_Kind.ROWS]):
        return _Kind.SUM
    if (name, operands) == ("div", [_Kind.SUM, _Kind.COUNT]):
        return _Kind.MEAN
    copied = jaxpr.has(eqn, Trait.COPY) and jnp.issubdtype(
        jaxpr.aval(eqn.outvars[0]).dtype, jnp.inexact
    )
    scaled = len(varying) == 1 and (name == "mul" or (name == "div" and operands[:1] == varying))
    if len(set(varying)) > 1 or not (copied or scaled or jaxpr.has(eqn, Trait.LINEAR)):
        return _Kind.OTHER
    # Adding a constant keeps a mean a mean, but not a sum a sum.
    kept = varying[0] == _Kind.MEAN or scaled or varying == operands
    return varying[0] if kept and varying[0] != _Kind.ROWS else _Kind.OTHER


def _by_shape(ours: Any, theirs: Any, ratio: float) -> _Kind:
    shapes = (getattr(jaxpr.aval(var), "shape", ()) for var in (ours, theirs))
    grown = [math.isclose(a, b * ratio) for a, b in zip(*shapes, strict=False) if a != b]
    return _Kind.CONSTANT if not grown else _Kind.ROWS if grown == [True] else _Kind.OTHER


def _by_value(ours: Any, theirs: Any, ratio: float) -> _Kind:
    if ours is theirs or (a := to_numpy(ours)).tobytes() == (b := to_numpy(theirs)).tobytes():
        return _Kind.CONSTANT
    counts = a.ndim == b.ndim == 0 and math.isclose(abs(a), abs(b) * ratio, rel_tol=1e-6)
    return _Kind.COUNT if counts else _Kind.OTHER
