"""Cuts a traced function down to one entry of its result.

One residual of a physics-informed loss depends on one point. With the other points cut out of
its program, a row of the Jacobian costs a backward pass over that point alone. An operation whose
rows cannot be told apart is run whole and then indexed, which is slower but still exact.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait, has
from kbfgs_jax._src.full_batch.squares import select, varying
from kbfgs_jax._src.full_batch.vectors import replicate


class Row(NamedTuple):
    """The slice of an array at `index + offset` along `axis`, which keeps a length of one."""

    axis: int
    offset: int


def entry_program(program: Program, leaves: Sequence[jax.Array]) -> Program:
    """Returns a program from the leaves and a flat index to that entry of `program`'s result."""
    shape = jaxpr.aval(program.outvars[0]).shape
    index = jax.ShapeDtypeStruct((), jnp.int32)

    def cut(program: Program, axis: int, leaves: list[jax.Array], index: jax.Array) -> jax.Array:
        operands = [*leaves, index][: len(program.invars)]
        along = index // math.prod(shape[axis + 1 :]) % shape[axis]
        return _run_row(program, operands, varying(program, len(leaves)), axis, along)

    # The longest axis is the points'. Once it is gone, any other is cheap to run whole.
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        if shape[axis] > 1:
            program, _ = jaxpr.trace(functools.partial(cut, program, axis), list(leaves), index)
            program = select(program, program.outvars)
    scalar = lambda xs, i: jaxpr.run(program, [*xs, i][: len(program.invars)])[0].reshape(())
    return jaxpr.trace(scalar, list(leaves), index)[0]


def _run_row(
    program: Program, operands: list[Any], moving: set[Any], axis: int, index: jax.Array
) -> jax.Array:
    """Returns one row of a program's result. It traces the whole too; the caller prunes that."""
    (result,) = program.outvars
    wanted: dict[Any, dict[Row, None]] = collections.defaultdict(
        dict, {result: {Row(axis, 0): None}}
    )
    steps = []
    for eqn in reversed(program.eqns):
        for position, var in enumerate(eqn.outvars):
            for row in wanted[var] if var in moving else ():
                if (sources := _sources(eqn, position, row)) is not None:
                    steps.append((eqn, position, row, sources))
                    for atom, source in zip(eqn.invars, sources, strict=True):
                        if source is not None and not jaxpr.is_literal(atom):
                            wanted[atom][source] = None

    whole = program.consts | dict(zip(program.invars, operands, strict=True))
    for eqn in program.eqns:
        values = jaxpr.bind(eqn, [jaxpr.read(whole, atom) for atom in eqn.invars])
        whole.update(zip(eqn.outvars, values, strict=True))
    rows: dict[tuple[int, Row], jax.Array] = {}

    def read(atom: Any, row: Row | None) -> jax.Array:
        if row is not None and (id(atom), row) in rows:
            return rows[id(atom), row]
        value = replicate(jaxpr.read(whole, atom))
        if row is None:
            return value
        at = jnp.clip(index + row.offset, 0, value.shape[row.axis] - 1)
        return lax.dynamic_slice_in_dim(value, at, 1, row.axis)

    for eqn, position, row, sources in reversed(steps):
        values = list(map(read, eqn.invars, sources))
        rows[id(eqn.outvars[position]), row] = _bind(eqn, position, row, sources, values, index)
    return read(result, Row(axis, 0))


def _sources(eqn: Equation, position: int, row: Row) -> list[Row | None] | None:
    """Returns the row of each operand that makes a row of a result; `None` for a whole operand."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [jaxpr.aval(atom).shape for atom in eqn.invars]
    axes = _operand_axes(eqn, row.axis, shapes)
    if axes is None:
        return None
    shifts = [0] * len(shapes)
    if name == "concatenate" and params["dimension"] == row.axis:
        shifts = [-sum(shape[row.axis] for shape in shapes[:k]) for k in range(len(shapes))]
    elif name == "split" and params["axis"] == row.axis:
        shifts = [int(sum(params["sizes"][:position]))]
    elif name == "slice":
        shifts = [params["start_indices"][row.axis]]
    broadcast = lambda shape, axis: not shape or (shape[axis] == 1 and name != "concatenate")
    return [
        None if axis is None or broadcast(shape, axis) else Row(axis, row.offset + shift)
        for axis, shape, shift in zip(axes, shapes, shifts, strict=True)
    ]


def _operand_axes(eqn: Equation, axis: int, shapes: list[Any]) -> Sequence[int | None] | None:
    """Returns each operand's axis that becomes `axis` of the result, or `None` if rows mix."""
    params, result, first = eqn.params, jaxpr.aval(eqn.outvars[0]).shape, shapes[0]
    others = lambda shape, *taken: [a for a in range(len(shape)) if a not in taken]
    only_first = lambda axis: [axis] + [None] * (len(shapes) - 1)
    match eqn.primitive.name:
        case name if has(eqn, Trait.ELEMENTWISE) or name in ("concatenate", "split"):
            return [axis] * len(shapes)
        case _ if has(eqn, Trait.REDUCTION):
            return [others(first, *params["axes"])[axis]]
        case "broadcast_in_dim":
            kept = list(params["broadcast_dimensions"])
            return [kept.index(axis) if axis in kept else None]
        case name if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            place = lambda shape, a: (math.prod(shape[:a]), shape[a])
            same = [a for a in others(first) if place(first, a) == place(result, axis)]
            return same[:1] or None
        case "transpose":
            return [params["permutation"][axis]]
        case "slice" if params["strides"] is None or params["strides"][axis] == 1:
            return [axis]
        case "dynamic_slice" if first[axis] == result[axis]:
            return only_first(axis)
        case "pad" if not any(params["padding_config"][axis]):
            return only_first(axis)
        case "gather" if axis in (numbers := params["dimension_numbers"]).offset_dims:
            kept = others(first, *numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            source = kept[numbers.offset_dims.index(axis)]
            whole = first[source] == result[axis] and source not in numbers.start_index_map
            return only_first(source) if whole else None
        case "dot_general":
            summed, batch = params["dimension_numbers"]
            left, right = (others(shapes[k], *summed[k], *batch[k]) for k in (0, 1))
            pairs = [*zip(*batch, strict=True), *((a, None) for a in left)]
            return [*pairs, *((None, a) for a in right)][axis]
    return None


def _bind(
    eqn: Equation,
    position: int,
    row: Row,
    sources: list[Row | None],
    values: list[Any],
    index: jax.Array,
) -> jax.Array:
    """Applies an equation to rows of its operands."""
    name, params, axis = eqn.primitive.name, eqn.params, row.axis
    put = lambda sizes, size, axis=axis: (*sizes[:axis], size, *sizes[axis + 1 :])
    if name == "concatenate" and params["dimension"] == axis:
        chosen, start = values[0], 0
        for atom, value in zip(eqn.invars, values, strict=True):
            chosen = jnp.where(index + row.offset >= start, value, chosen)
            start += jaxpr.aval(atom).shape[axis]
        return chosen
    if (name == "split" and params["axis"] == axis) or (
        has(eqn, Trait.COPY) and has(eqn, Trait.LINEAR)  # It only places the array on devices.
    ):
        return values[0]
    changes: dict[str, Any] = {key: None for key in ("sharding", "out_sharding") if key in params}
    changes |= {key: put(params[key], 1) for key in ("shape", "new_sizes") if key in params}
    if name == "slice":
        changes["start_indices"] = put(params["start_indices"], 0)
        changes["limit_indices"] = put(params["limit_indices"], 1)
    if "slice_sizes" in params and sources[0] is not None:
        changes["slice_sizes"] = put(params["slice_sizes"], 1, sources[0].axis)
    return jaxpr.bind(eqn, values, **changes)[position]
