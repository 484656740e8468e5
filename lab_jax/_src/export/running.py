"""Running an unchanged model on packed weights: a few rules for the shared interpreter.

A `PackedArray` stands in for its array while the traced model runs. A rule returns `None` where it
does not apply; the leaf is then unpacked for that one operation.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program
from _lossax.jaxpr.program import as_program
from _lossax.trees import PyTree, is_floating
from lab_jax._src.export.matrix import Matrix
from lab_jax._src.export.packed import PackedArray, decode, is_packed, unpack
from lab_jax._src.export.products import multiply
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.sharing import Axes

Results = Sequence[Any] | None


def _result(eqn: Equation) -> Any:
    return jaxpr.aval(eqn.outvars[0])


def _transpose(eqn: Equation, kernel: PackedArray) -> Results:
    return [kernel.transpose(eqn.params["permutation"])]


def _convert(eqn: Equation, kernel: PackedArray) -> Results:
    dtype = _result(eqn).dtype
    return [dataclasses.replace(kernel, dtype=dtype)] if is_floating(_result(eqn)) else None


def _product(eqn: Equation, *operands: Any) -> Results:
    side = int(is_packed(operands[1]))
    kernel, x = operands[side], unpack(operands[1 - side])
    summed, batched = eqn.params["dimension_numbers"]
    stack, inputs, outputs = kernel.axes
    if stack or batched[0] or sorted(summed[side]) != sorted(inputs) or not x.size:
        return None
    ours = [summed[1 - side][summed[side].index(axis)] for axis in inputs]
    free = [axis for axis in range(x.ndim) if axis not in ours]
    x = lax.collapse(x.transpose(*free, *ours), len(free))
    y = multiply(x, kernel, dtype=_result(eqn).dtype, precision=eqn.params["precision"])
    y = y.reshape(*y.shape[:-1], *(kernel.shape[axis] for axis in outputs))
    rows, units = range(len(free)), [len(free) + outputs.index(a) for a in sorted(outputs)]
    return [y.transpose([*rows, *units] if side else [*units, *rows])]


def _lookup(eqn: Equation, table: Any, indices: Any) -> Results:
    """Unpacks only the rows that are looked up."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    if table.axes != ((), (1,), (0,)) or sizes != (1, table.shape[1]):
        return None
    if numbers.collapsed_slice_dims != (0,):
        return None
    # The same gather on the rows' numbers keeps its treatment of indices that are out of range.
    counting = jnp.arange(table.shape[0], dtype=jnp.int32)[:, None]
    (rows,) = jaxpr.bind(eqn, [counting, indices], slice_sizes=(1, 1), fill_value=-1)
    matrix = Matrix.of(table).map_columns(lambda x: jnp.take(x, rows.ravel(), -1, mode="clip"))
    (axis,), fill = numbers.offset_dims, eqn.params["fill_value"]
    values = matrix.weights(table.dtype)[: table.shape[1]]
    values = jnp.moveaxis(values.reshape(-1, *rows.squeeze(axis).shape), 0, axis)
    return [jnp.where(rows < 0, jnp.nan if fill is None else fill, values)]


def _layers(kernel: PackedArray, starts: Sequence[Any], sizes: Sequence[int]) -> PackedArray | None:
    """Returns a slice of some stacked layers, if it has the whole of each."""
    stack = kernel.axes.stack
    cut = [axis for axis, size in enumerate(sizes) if size != kernel.shape[axis]]
    if not all(axis in stack and kernel.groups.block[axis] == 1 and sizes[axis] for axis in cut):
        return None
    for axis in cut:
        options: dict[str, Any] = {"slice_size": sizes[axis], "axis": stack.index(axis)}
        kernel = jax.tree.map(
            functools.partial(lax.dynamic_slice_in_dim, start_index=starts[axis], **options), kernel
        )
    return dataclasses.replace(kernel, groups=Groups(tuple(sizes), kernel.groups.block))


def _slice(eqn: Equation, kernel: PackedArray) -> Results:
    if any(stride > 1 for stride in eqn.params["strides"] or ()):
        return None
    part = _layers(kernel, eqn.params["start_indices"], _result(eqn).shape)
    return None if part is None else [part]


def _dynamic_slice(eqn: Equation, kernel: PackedArray, *starts: jax.Array) -> Results:
    part = _layers(kernel, starts, _result(eqn).shape)
    return None if part is None else [part]


def _split(eqn: Equation, kernel: PackedArray) -> Results:
    parts, start = [], 0
    for shape in (jaxpr.aval(var).shape for var in eqn.outvars):
        parts.append(_layers(kernel, [start] * len(shape), shape))
        start += shape[eqn.params["axis"]]
    return parts if all(parts) else None


def _without(kernel: PackedArray, dropped: Sequence[int]) -> PackedArray:
    """Relabels a kernel whose arrays have lost some stack axes."""
    kept = [axis for axis in range(len(kernel.shape)) if axis not in dropped]
    shape, block = (tuple(x[axis] for axis in kept) for x in (kernel.shape, kernel.groups.block))
    axes = Axes(*(tuple(kept.index(a) for a in role if a in kept) for role in kernel.axes))
    return dataclasses.replace(kernel, groups=Groups(shape, block), axes=axes)


def _squeeze(eqn: Equation, kernel: PackedArray) -> Results:
    dropped, stack = eqn.params["dimensions"], kernel.axes.stack
    if not set(dropped) <= set(stack):
        return None
    squeezed = jax.tree.map(lambda x: x.squeeze([stack.index(axis) for axis in dropped]), kernel)
    return [_without(squeezed, dropped)]


def _scan(eqn: Equation, *operands: Any) -> Results:
    body, constants, carries = jaxpr.scan_body(eqn)
    carry = unpack(list(operands[constants : constants + carries]))
    by_layer = lambda x: is_packed(x) and x.axes.stack[:1] == (0,) and x.groups.block[0] == 1
    scanned = [x if by_layer(x) else unpack(x) for x in operands[constants + carries :]]

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        layers = [_without(x, [0]) if is_packed(x) else x for x in sliced]
        results = _run(body, *operands[:constants], *carry, *layers)
        return results[:carries], results[carries:]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, carry, scanned, **options)
    return [*carry, *stacked]


def _while(eqn: Equation, *operands: Any) -> Results:
    test, body = (as_program(eqn.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    first, second = len(test.invars) - len(eqn.outvars), len(operands) - len(eqn.outvars)

    def holds(carry: list[Any]) -> jax.Array:
        return _run(test, *operands[:first], *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        return _run(body, *operands[first:second], *carry)

    return lax.while_loop(holds, step, unpack(list(operands[second:])))


def _cond(eqn: Equation, index: jax.Array, *operands: Any) -> Results:
    if eqn.params.get("branches_platforms"):
        return None
    programs = map(as_program, eqn.params["branches"])
    return lax.switch(index, [functools.partial(_run, program, *operands) for program in programs])


_RULES: dict[str, Callable[..., Results]] = {
    "transpose": _transpose,
    "convert_element_type": _convert,
    "stop_gradient": _convert,
    "dot_general": _product,
    "gather": _lookup,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "squeeze": _squeeze,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}


def _apply(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
    if not any(map(is_packed, operands)):
        return jaxpr.bind(eqn, operands)
    if (body := jaxpr.call_body(eqn)) is not None and not jaxpr.has_custom_derivative(eqn):
        return jaxpr.run(body, operands, _apply)
    rule = _RULES.get(eqn.primitive.name)
    if rule is not None and (results := rule(eqn, *operands)) is not None:
        return results
    return jaxpr.bind(eqn, [decode(x) if is_packed(x) else x for x in operands])


def _run(program: Program, *operands: Any) -> list[Any]:
    return unpack(jaxpr.run(program, operands, _apply))


def with_packed(apply_fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns a function like `apply_fn` that also takes packed leaves in its arguments.

    Products and lookups work on the bits, also inside `scan`, `while_loop` and `cond`, and on
    layers that are stacked or tied. Any other operation, a convolution among them, unpacks its own
    kernel. The result is `apply_fn` of the unpacked arguments, up to rounding. Wrap it in `jit`.

    Examples:
        >>> import lab_jax
        >>> start = lab_jax.init(lab_jax.lab(1e-3), {"kernel": jnp.array([[0.75], [-0.25]])})
        >>> packed = lab_jax.pack(*start)
        >>> jax.jit(with_packed(lambda p, x: x @ p["kernel"]))(packed, jnp.array([3.0, -1.0]))
        Array([2.], dtype=float32)
    """

    @functools.wraps(apply_fn)
    def apply(*args: Any, **kwargs: Any) -> PyTree:
        leaves, structure = jax.tree.flatten((args, kwargs), is_packed)
        packed = [leaf for leaf in leaves if is_packed(leaf)]

        def on_arrays(*arrays: jax.Array) -> PyTree:
            rest = iter(arrays)
            args, kwargs = jax.tree.unflatten(
                structure, [next(rest) if is_packed(x) else x for x in leaves]
            )
            return apply_fn(*args, **kwargs)

        shapes = (jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in packed)
        program, results = jaxpr.trace(on_arrays, *shapes)
        return jax.tree.unflatten(jax.tree.structure(results), _run(program, *packed))

    return apply
