"""Finds the layers in a loss function and listens in on them. All that reads a jaxpr is here.

`Trace` follows each parameter through the traced loss, to the products that use it as a kernel
and the sums that use it as a bias. `Trace.run` then evaluates the loss with a zero added to
the result of each such product, so that the gradient by that zero is the layer's own.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax

from _lossax import jaxprs
from _lossax.jaxprs import Equation, Program
from _lossax.trees import is_floating, wide_dtype
from kbfgs_jax import _products, _views
from kbfgs_jax._views import View

_KEEP_ENTRIES = {
    "convert_element_type", "copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"
}  # fmt: skip
_MOST_TERMS = 8  # Of a sum that a bias may end. A residual stream would otherwise collect them all.
_CONVOLUTION_OPTIONS = (
    "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers",
    "feature_group_count",
)  # fmt: skip


@dataclasses.dataclass(eq=False)
class Site:
    """One product with a kernel. Its result has the axes (groups, outputs), and rows."""

    number: int  # Sites count up in the order of evaluation.
    product: _products.Product
    data_operand: int
    kept_axes: tuple[int, ...]  # The result's axes for groups and outputs; the others hold rows.
    result: Any  # Its type: shape, dtype and sharding.
    loops: tuple[int, ...]  # Lengths of the enclosing scans, outermost first.
    # For each leaf added to the result, its flat index at each of (*loops, groups, outputs).
    biases: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return (*self.loops, *(self.result.shape[axis] for axis in self.kept_axes))

    @property
    def row_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.result.ndim) if axis not in self.kept_axes)

    @property
    def rows(self) -> int:
        return math.prod(self.result.shape[axis] for axis in self.row_axes)

    @property
    def positions(self) -> int:
        """The rows for each example, taking the first row axis to count the examples."""
        return math.prod(self.result.shape[axis] for axis in self.row_axes[1:])


class Use(NamedTuple):
    """The flat indices of a leaf's entries in the kernel at one site; NaN for other entries."""

    site: Site
    inputs: np.ndarray  # (*loops, groups, inputs), along one output. Shared loops have length 1.
    outputs: np.ndarray  # (*loops, groups, outputs), along one input.


class Tap(NamedTuple):
    """What one evaluation showed at a site. Each array leads with the site's loops."""

    data: jax.Array
    result_sum: jax.Array  # Over the rows.


# What a variable is a view of: leaves by their number, and the results of sites.
_Origins: TypeAlias = list[tuple[int | Site, View]]
# The origins of a variable that no gradient links to the parameters, told apart by identity.
_FIXED: _Origins = []
# The equations to listen in on, by identity: a site, or the plan for a body with sites inside.
_Plan: TypeAlias = dict[int, "Site | _Plan"]


class Trace:
    """A function from a list of floating leaves to the loss and other results, traced.

    Attributes:
        uses: For each leaf, the products that use it as a kernel.
        readers: For each leaf, the names of the other operations that read it.
        hidden: For each leaf that enters control flow which cannot be opened, that flow's name.
        merges: Whether XLA can merge an evaluation with the user's own at the same parameters.
        loss_type: The loss's shape, dtype and sharding.
        mesh: The abstract mesh of the loss, which may be empty.
    """

    def __init__(self, fn: Callable[[list[jax.Array]], tuple], leaves: Sequence[jax.Array]):
        self._program, results = jaxprs.trace(fn, list(leaves))
        self._results: Any = jax.tree.structure(results)
        value = results[0] if isinstance(results, tuple | list) and len(results) == 2 else None
        if getattr(value, "shape", None) != () or not is_floating(value):
            raise TypeError(
                f"The loss must be a floating scalar; got {value}. If it comes with other results, "
                "pass `value_fn=lambda p: loss(p)[0]`, or `has_aux=True` to `differentiate`."
            )
        self.uses: list[list[Use]] = [[] for _ in leaves]
        self.readers: list[set[str]] = [set() for _ in leaves]
        self.hidden: dict[int, str] = {}
        self.merges = True
        self._numbers = itertools.count()
        self.loss_type = jaxprs.aval(self._program.outvars[0])
        self.mesh = self.loss_type.sharding.mesh
        origins: list[_Origins] = [
            [(number, _views.whole(leaf.shape))] if leaf.size else []
            for number, leaf in enumerate(leaves)
        ]
        self._plan, _ = self._walk(self._program, origins, loops=())

    def run(
        self, leaves: Sequence[jax.Array], nudges: dict[Site, jax.Array]
    ) -> tuple[tuple, dict[Site, Tap]]:
        """Returns the results and the taps. A nudge is zeros for every turn of a site's loops."""
        numbered = {site.number: nudge for site, nudge in nudges.items()}
        results, taps = _listen(self._program, self._plan, leaves, numbered)
        return self._results.unflatten(results), {site: taps[site.number] for site in nudges}

    def _walk(
        self, program: Program, operands: Sequence[_Origins], loops: tuple[int, ...]
    ) -> tuple[_Plan, list[_Origins]]:
        known = dict(zip(program.invars, operands, strict=True))
        look_up = lambda atom: _FIXED if jaxprs.is_literal(atom) else known.get(atom, _FIXED)
        plan: _Plan = {}
        for eqn in program.eqns:
            origins = [look_up(atom) for atom in eqn.invars]
            if eqn.primitive.name == "stop_gradient" or all(found is _FIXED for found in origins):
                continue
            step, results = self._step(eqn, origins, loops) if any(origins) else (None, [])
            known.update(
                {var: [] for var in eqn.outvars} | dict(zip(eqn.outvars, results, strict=False))
            )
            if step:
                plan[id(eqn)] = step
        return plan, [look_up(atom) for atom in program.outvars]

    def _step(
        self, eqn: Equation, origins: list[_Origins], loops: tuple[int, ...]
    ) -> tuple[Site | _Plan | None, list[_Origins]]:
        """Returns how to listen in on an equation, and the origins of its results."""
        name = eqn.primitive.name
        if name == "scan":
            return self._open_scan(eqn, origins, loops), []
        if (body := jaxprs.call_body(eqn)) is not None and _can_open(eqn, body):
            plan, results = self._walk(body, origins, loops)
            self.merges &= not plan or name == "jit"
            return plan, results
        if name == "add" and (shifted := _shifted(eqn, origins)):
            return None, [shifted]
        if name == "add":
            return None, [self._add(eqn, origins)]
        if (moved := _rearrange(eqn, origins)) is not None:
            return None, moved
        kernels = [[(o, view) for o, view in found if isinstance(o, int)] for found in origins]
        site, uses = _find_site(eqn, kernels, loops, next(self._numbers)) or (None, [])
        for leaf, use in uses:
            self.uses[leaf].append(use)
        for leaf, _ in kernels[site.data_operand] if site else itertools.chain(*kernels):
            self.readers[leaf].add(name)
            if jaxprs.has_body(eqn):
                self.hidden[leaf] = f"`{name}`"
        if site:
            result = _views.whole(site.kept_shape, len(loops))
            return site, [[(site, _views.broadcast(result, site.result.shape, site.kept_axes))]]
        return None, []

    def _open_scan(self, eqn: Equation, origins: list[_Origins], loops: tuple[int, ...]) -> _Plan:
        body, constants, carries = jaxprs.scan_body(eqn)
        inside: list[_Origins] = []
        for position, found in enumerate(origins):
            if constants <= position < constants + carries:
                # A carry changes as the loop runs, so from here on it is no view of anything.
                self.hidden |= {o: "a scan's carry" for o, _ in found if isinstance(o, int)}
                found = []
            inside.append([(o, _views.enter_loop(v, position >= constants)) for o, v in found])
        plan, _ = self._walk(body, inside, (*loops, eqn.params["length"]))
        self.merges &= not plan
        return plan

    def _add(self, eqn: Equation, origins: list[_Origins]) -> _Origins:
        """Notes each leaf that is added to a site's result, and passes on results that lack one."""
        shape = jaxprs.aval(eqn.outvars[0]).shape
        left, right = (
            [(o, _views.broadcast(view, shape, range(len(view.axes)))) for o, view in found]
            for found in origins
        )
        for (site, result), (leaf, bias) in [
            *itertools.product(left, right), *itertools.product(right, left)
        ]:  # fmt: skip
            if isinstance(site, Site) and isinstance(leaf, int):
                indices = _views.pair_up(result, bias, math.prod(site.kept_shape))
                if indices is not None:
                    site.biases[leaf] = indices
        for leaf, _ in left + right:
            if isinstance(leaf, int):
                self.readers[leaf].add("add")
        waiting = [(o, view) for o, view in left + right if isinstance(o, Site) and not o.biases]
        return [*sorted(waiting, key=lambda found: found[0].number)[-_MOST_TERMS:]]


def _is_kernel(found: _Origins) -> bool:
    """Whether an array holds just parameters, each once, unlike data that they were joined to."""
    if not found or not all(isinstance(origin, int) for origin, _ in found):
        return False
    size = math.prod(map(len, found[0][1].axes))
    return sum(_views.count_distinct(view) for _, view in found) == size


def _shifted(eqn: Equation, origins: list[_Origins]) -> _Origins:
    """A kernel plus a constant is still that kernel, as in a straight-through estimator."""
    for ours, other in itertools.permutations((0, 1)):
        whole = jaxprs.aval(eqn.invars[ours]).shape == jaxprs.aval(eqn.outvars[0]).shape
        if origins[other] is _FIXED and whole and _is_kernel(origins[ours]):
            return origins[ours]
    return []


def _can_open(eqn: Equation, body: Program) -> bool:
    """A custom derivative may exist because its body has none, as in a fixed-point loop."""
    if not jaxprs.has_custom_derivative(eqn):
        return True
    opaque = ("while", "pallas_call", "pure_callback", "ffi_call")
    return not any(name in opaque for name in jaxprs.primitive_names(body))


def _rearrange(eqn: Equation, origins: list[_Origins]) -> list[_Origins] | None:
    """Returns the origins of each result if the equation only moves entries, else `None`."""
    name, options = eqn.primitive.name, eqn.params
    shapes = [jaxprs.aval(var).shape for var in eqn.outvars if is_floating(jaxprs.aval(var))]
    if len(shapes) < len(eqn.outvars) or any(0 in shape for shape in shapes):
        return None

    def moved(move: Callable[..., View | None], *args: Any, operand: int = 0) -> _Origins:
        return [(o, new) for o, view in origins[operand] if (new := move(view, *args)) is not None]

    def spans(atoms: Sequence[Any], axis: int) -> list[tuple[int, int]]:
        sizes = (jaxprs.aval(atom).shape[axis] for atom in atoms)
        return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))

    match name:
        case _ if name in _KEEP_ENTRIES:
            return origins
        case "transpose":
            return [moved(_views.transpose, options["permutation"])]
        case "reshape" | "squeeze" if options.get("dimensions") is None or name == "squeeze":
            kept = moved(_views.reshape, shapes[0])
            return [kept] if len(kept) == len(origins[0]) else None
        case "broadcast_in_dim":
            return [moved(_views.broadcast, shapes[0], options["broadcast_dimensions"])]
        case "rev":
            return [moved(_views.index, dict.fromkeys(options["dimensions"], np.s_[::-1]))]
        case "slice":
            strides = options["strides"] or [1] * len(shapes[0])
            slices = map(slice, options["start_indices"], options["limit_indices"], strides)
            return [moved(_views.index, dict(enumerate(slices)))]
        case "split":
            axis = options["axis"]
            return [moved(_views.index, {axis: slice(*span)}) for span in spans(eqn.outvars, axis)]
        case "concatenate":
            axis = options["dimension"]
            pieces = (
                moved(_views.embed, axis, start, shapes[0][axis], operand=operand)
                for operand, (start, _) in enumerate(spans(eqn.invars, axis))
            )
            return [list(itertools.chain(*pieces))]
    return None


class _Form(NamedTuple):
    """How a product reads its kernel: axes of the kernel, and the result's `kept_axes`."""

    product: _products.Product
    group_axes: Sequence[int]
    input_axes: Sequence[int]
    output_axes: Sequence[int]
    kept_axes: Sequence[int]
    split: int = 1  # The output axes hold this many groups, one after another.


def _other_axes(atom: Any, *taken: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        axis for axis in range(jaxprs.aval(atom).ndim) if axis not in itertools.chain(*taken)
    )


def _dense_form(eqn: Equation, kernel: int) -> _Form:
    summed, grouped = eqn.params["dimension_numbers"]
    free = [_other_axes(eqn.invars[side], summed[side], grouped[side]) for side in (0, 1)]
    # The result has the group axes, then the left operand's free axes, then the right one's.
    start = len(grouped[0]) + (len(free[0]) if kernel else 0)
    kept = (*range(len(grouped[0])), *range(start, start + len(free[kernel])))
    data = 1 - kernel
    product = _products.Dense(tuple(grouped[data]), free[data], tuple(summed[data]))
    return _Form(product, grouped[kernel], summed[kernel], free[kernel], kept)


def _convolution_form(eqn: Equation, kernel: int) -> _Form | None:
    if kernel != 1 or eqn.params["batch_group_count"] != 1:
        return None
    numbers = eqn.params["dimension_numbers"]
    output, channel, *spatial = numbers.rhs_spec
    window = tuple(jaxprs.aval(eqn.invars[1]).shape[axis] for axis in spatial)
    product = _products.Convolution(window, {key: eqn.params[key] for key in _CONVOLUTION_OPTIONS})
    groups = eqn.params["feature_group_count"]
    return _Form(product, (), (*spatial, channel), (output,), (numbers.out_spec[1],), groups)


def _lookup_form(eqn: Equation, kernel: int) -> _Form | None:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape = jaxprs.aval(eqn.invars[0]).shape
    inputs = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
    if numbers.operand_batching_dims or not inputs or any(sizes[axis] > 1 for axis in inputs):
        return None
    table_shape = tuple(size if axis in inputs else 1 for axis, size in enumerate(shape))
    options = {"dimension_numbers": numbers, "mode": eqn.params["mode"]}
    outputs = _other_axes(eqn.invars[0], inputs)
    return _Form(_products.Lookup(table_shape, options), (), inputs, outputs, numbers.offset_dims)


_FORMS: dict[str, Callable[[Equation, int], _Form | None]] = {
    "dot_general": _dense_form,
    "conv_general_dilated": _convolution_form,
    "gather": _lookup_form,
}


def _find_site(
    eqn: Equation, kernels: Sequence[list[Any]], loops: tuple[int, ...], number: int
) -> tuple[Site, list[tuple[int, Use]]] | None:
    """Returns the site and its uses, if the equation is a product of a kernel and data."""
    operands = [operand for operand, found in enumerate(kernels) if found]
    if eqn.primitive.name == "dot_general" and len(operands) == 2:
        # A learned state, token or query is part of the data. In doubt, the kernel is on the right.
        merit = lambda side: (
            _is_kernel(kernels[side]),
            jaxprs.aval(eqn.invars[side]).ndim > 1,
            side,
        )
        operands = [max(operands, key=merit)]
    if eqn.primitive.name not in _FORMS or len(operands) != 1:
        return None
    (kernel,), result = operands, jaxprs.aval(eqn.outvars[0])
    form = _FORMS[eqn.primitive.name](eqn, kernel)
    if form is None or not is_floating(result) or 0 in (*loops, *result.shape):
        return None
    site = Site(number, form.product, 1 - kernel, tuple(form.kept_axes), result, loops)
    uses = [(leaf, _use(site, form, view)) for leaf, view in kernels[kernel]]
    found = [(leaf, use) for leaf, use in uses if use is not None]
    return (site, found) if len(found) == len(uses) else None


def _use(site: Site, form: _Form, view: View) -> Use | None:
    groups, inputs, outputs = map(view.select, (form.group_axes, form.input_axes, form.output_axes))
    shape = len(groups) * form.split, len(outputs) // form.split
    if (split := _views.reshape(view._replace(axes=(groups, outputs)), shape)) is None:
        return None
    groups, outputs = split.axes
    along = lambda offsets: split.origin + _views.outer_sum([*view.loops, groups, offsets])
    return Use(site, along(inputs) + _views.first(outputs), along(outputs) + _views.first(inputs))


@jax.custom_jvp
def _nudge(result: jax.Array, zero: jax.Array) -> jax.Array:
    """Adds zero for derivatives only. A real sum would keep XLA from merging the passes."""
    return result


_nudge.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _apart(data: jax.Array, site: Site) -> jax.Array:
    """Copies a lookup's indices from before their reshape, so that the two passes still merge.

    XLA simplifies before it merges. It would move the user's reshape, but not one that is also
    tapped, and from there on the passes would differ.
    """
    if isinstance(site.product, _products.Lookup) and data.shape[-1] == 1:
        return lax.expand_dims(lax.optimization_barrier(lax.squeeze(data, [-1])), [-1])
    return data


def _sites(plan: Site | _Plan) -> list[Site]:
    return [plan] if isinstance(plan, Site) else [s for step in plan.values() for s in _sites(step)]


def _listen(
    program: Program,
    plan: _Plan,
    operands: Sequence[Any],
    nudges: dict[int, jax.Array],
) -> tuple[list[Any], dict[int, Tap]]:
    """Runs a program, and returns its results and a tap for each nudged site, by number."""
    taps: dict[int, Tap] = {}

    def apply(eqn: Equation, operands: list[Any]) -> list[Any]:
        step = plan.get(id(eqn), {})
        inner = {site.number: nudges[site.number] for site in _sites(step) if site.number in nudges}
        if not inner:
            return jaxprs.bind(eqn, operands)
        if isinstance(step, Site):
            (result,) = jaxprs.bind(eqn, operands)
            total = result.sum(step.row_axes, dtype=wide_dtype(result))
            taps[step.number] = Tap(_apart(operands[step.data_operand], step), total)
            return [_nudge(result, inner[step.number])]
        listen = lambda body, operands, nudges: _listen(body, step, operands, nudges)
        enter = _listen_in_scan if eqn.primitive.name == "scan" else _listen_in_call
        results, found = enter(eqn, operands, inner, listen)
        taps.update(found)
        return results

    return jaxprs.run(program, operands, apply), taps


def _listen_in_scan(
    eqn: Equation, operands: list[Any], nudges: dict[int, jax.Array], listen: Callable[..., Any]
) -> tuple[list[Any], dict[int, Tap]]:
    body, constants, carries = jaxprs.scan_body(eqn)

    def step(carry: list[Any], sliced: Any) -> Any:
        results, taps = listen(body, [*operands[:constants], *carry, *sliced[0]], sliced[1])
        return results[:carries], (results[carries:], taps)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, scanned = operands[constants : constants + carries], operands[constants + carries :]
    carry, (stacked, taps) = lax.scan(step, carry, (scanned, nudges), **options)
    return [*carry, *stacked], taps


def _listen_in_call(
    eqn: Equation, operands: list[Any], nudges: dict[int, jax.Array], listen: Callable[..., Any]
) -> tuple[list[Any], dict[int, Tap]]:
    body = jaxprs.call_body(eqn)
    if not jaxprs.has_custom_derivative(eqn):
        return jaxprs.call_like(eqn, lambda *args: listen(body, *args))(operands, nudges)
    # Earlier layers must get their gradient from the custom rule, so the call stays. The opened
    # body adds zero to its results, and carries the gradient to the layers inside.
    opened, taps = listen(body, lax.stop_gradient(operands), nudges)
    results = [
        kept + (ours - lax.stop_gradient(ours)) if is_floating(kept) else kept
        for kept, ours in zip(jaxprs.bind(eqn, operands), opened, strict=True)
    ]
    return results, taps
