"""Finds the layer calls in a function of the parameters.

`Trace` follows each leaf through the traced function, to the products that use it as a kernel
and the sums that use it as a bias.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait
from _lossax.model import views
from _lossax.model.calls import KernelUse, LayerCall, Origins, find_call, is_kernel
from _lossax.model.views import View
from _lossax.trees import PyTree, is_floating

_MOST_TERMS = 8  # Of a sum that a bias may end. A residual stream would otherwise collect them all.


class Body(NamedTuple):
    """A program, with its layer calls and the inner bodies that have some, by equation `id`."""

    program: Program
    steps: dict[int, "LayerCall | Body"]


class _Source(enum.IntEnum):
    CONSTANT = enum.auto()  # No gradient links it to the leaves.
    WEIGHTS = enum.auto()  # Computed from leaves, but by no layer: a kernel's norm, or LoRA's A B.
    ACTIVATIONS = enum.auto()


class _Value(NamedTuple):
    """What is known of a variable."""

    source: _Source
    origins: Origins


_CONSTANT = _Value(_Source.CONSTANT, [])


class Trace:
    """A function of a list of leaves, traced. Leaves go by their place in that list.

    Attributes:
        uses: For each leaf, the products that use it as a kernel.
        entrywise: For each leaf, the sums and products that apply it to another array's entries.
        readers: For each leaf, the names of the operations that read it, other than as a kernel.
        hidden: For each leaf that enters control flow which cannot be opened, that flow's name.
        merges: Whether XLA can merge an evaluation with the user's own at the same parameters.
        rematerializes: Whether a layer call lies under `remat`.
        body: The program.
        shapes: The shapes and dtypes of the function's results, as a tree.
    """

    def __init__(self, fn: Callable[[list[jax.Array]], PyTree], leaves: Sequence[Any]):
        program, self.shapes = jaxpr.trace(fn, list(leaves))
        self.uses: list[list[KernelUse]] = [[] for _ in leaves]
        self.entrywise: list[list[tuple[str, View]]] = [[] for _ in leaves]
        self.readers: list[set[str]] = [set() for _ in leaves]
        self.hidden: dict[int, str] = {}
        self.merges, self.rematerializes = True, False
        self._numbers = itertools.count()
        values = [
            _Value(_Source.WEIGHTS, [(number, views.whole(leaf.shape))])
            if leaf.size and is_floating(leaf)
            else _CONSTANT
            for number, leaf in enumerate(leaves)
        ]
        self.body, _ = self._walk(program, values, loops=())

    @property
    def loss_type(self) -> Any:
        """The first result's shape, dtype and sharding."""
        return jaxpr.aval(self.body.program.outvars[0])

    @property
    def mesh(self) -> jax.sharding.AbstractMesh:
        """The mesh of the first result, which may be empty."""
        return self.loss_type.sharding.mesh

    def _walk(
        self, program: Program, operands: Sequence[_Value], loops: tuple[int, ...]
    ) -> tuple[Body, list[_Value]]:
        body = Body(program, {})

        def rule(eqn: Equation, values: list[_Value]) -> list[_Value]:
            source = max((value.source for value in values), default=_Source.CONSTANT)
            if eqn.primitive.name == "stop_gradient":
                return [_CONSTANT]
            step, results = None, None
            if any(value.origins for value in values):
                step, results = self._step(eqn, values, source, loops)
            if isinstance(step, LayerCall) or (step is not None and step.steps):
                body.steps[id(eqn)] = step
            return results or [_Value(source, [])] * len(eqn.outvars)

        return body, jaxpr.run(program, operands, rule, lambda _: _CONSTANT)

    def _step(
        self, eqn: Equation, values: list[_Value], source: _Source, loops: tuple[int, ...]
    ) -> tuple[LayerCall | Body | None, list[_Value] | None]:
        """Returns what `capture` must enter at an equation, and what is known of its results."""
        name, origins = eqn.primitive.name, [value.origins for value in values]
        if name == "scan":
            unknown = _Value(_Source.ACTIVATIONS, [])
            return self._open_scan(eqn, values, loops), [unknown] * len(eqn.outvars)
        if (program := jaxpr.call_body(eqn)) is not None and _can_open(eqn, program):
            body, results = self._walk(program, values, loops)
            self.merges &= not body.steps or name == "jit"
            self.rematerializes |= bool(body.steps) and jaxpr.is_remat(eqn)
            return body, results
        if name in ("add", "sub", "mul", "div"):
            return None, [_Value(source, self._arithmetic(eqn, values))]
        if (moved := _rearrange(eqn, origins)) is not None:
            return None, [_Value(source, found) for found in moved]
        kernels = [_leaves(found) for found in origins]
        call, uses = find_call(eqn, kernels, loops, next(self._numbers)) or (None, [])
        for leaf, use in uses:
            self.uses[leaf].append(use)
        for leaf, _ in kernels[call.data_operand] if call else itertools.chain(*kernels):
            self.readers[leaf].add(name)
            if jaxpr.bodies(eqn):
                self.hidden[leaf] = "a custom derivative" if program else f"`{name}`"
        if call is None:
            return None, None
        result = views.whole(call.kept_shape, len(loops))
        result = views.broadcast(result, call.result.shape, call.kept_axes)
        source = source if is_kernel(origins[call.data_operand]) else _Source.ACTIVATIONS
        return call, [_Value(source, [(call, result)])]

    def _open_scan(self, eqn: Equation, values: list[_Value], loops: tuple[int, ...]) -> Body:
        program, constants, carries = jaxpr.scan_body(eqn)
        inside = []
        for position, (source, found) in enumerate(values):
            if constants <= position < constants + carries:
                # A carry changes as the loop runs, so from here on it is no view of anything.
                self.hidden |= {leaf: "a scan's carry" for leaf, _ in _leaves(found)}
                source, found = _Source.ACTIVATIONS, []
            scanned = position >= constants
            inside.append(_Value(source, [(o, views.enter_loop(v, scanned)) for o, v in found]))
        body, _ = self._walk(program, inside, (*loops, eqn.params["length"]))
        self.merges &= not body.steps
        return body

    def _arithmetic(self, eqn: Equation, values: list[_Value]) -> Origins:
        """Notes biases and scales, and passes on kernels and the results that still lack a bias."""
        name, shape = eqn.primitive.name, jaxpr.aval(eqn.outvars[0]).shape
        left, right = operands = [
            [(o, views.broadcast(view, shape, range(len(view.axes)))) for o, view in value.origins]
            for value in values
        ]
        if name == "add":
            _note_biases(left, right)
        square = eqn.invars[0] is eqn.invars[1]
        kernels: Origins = []
        for side, found in enumerate(operands):
            if not square and _stays_kernel(eqn, values, side):
                # In `w - mean * w` the leaf counts once, or a chain of such steps would double it.
                kernels += [(o, view) for o, view in found if o not in dict(kernels)]
                continue
            for leaf, view in _leaves(found):
                self.readers[leaf].add(name)
                if not square and name != "div":
                    self.entrywise[leaf].append((name, view))
        if kernels or name != "add":
            return kernels
        waiting = [(o, v) for o, v in left + right if isinstance(o, LayerCall) and not o.biases]
        return [*sorted(waiting, key=lambda found: found[0].number)[-_MOST_TERMS:]]


def _leaves(found: Origins) -> list[tuple[int, View]]:
    return [(origin, view) for origin, view in found if isinstance(origin, int)]


def _stays_kernel(eqn: Equation, values: list[_Value], side: int) -> bool:
    """A kernel that is shifted, scaled or masked is still that kernel.

    This covers a straight-through estimator, weight normalization and merged LoRA.
    """
    ours, other = (jaxpr.aval(eqn.invars[i]).shape for i in (side, 1 - side))
    whole = ours == jaxpr.aval(eqn.outvars[0]).shape and is_kernel(values[side].origins)
    # A scalar that a layer computed may be the kernel's spectral norm.
    apart = values[1 - side].source != _Source.ACTIVATIONS or math.prod(other) == 1 < math.prod(
        ours
    )
    return whole and apart and (eqn.primitive.name, side) != ("div", 1)


def _note_biases(left: Origins, right: Origins) -> None:
    """Records on each call the leaves that are added to its result, one entry for each output."""
    for (call, result), (leaf, bias) in [
        *itertools.product(left, right), *itertools.product(right, left)
    ]:  # fmt: skip
        if isinstance(call, LayerCall) and isinstance(leaf, int):
            indices = views.pair_up(result, bias, math.prod(call.kept_shape))
            if indices is not None:
                call.biases[leaf] = indices


def _can_open(eqn: Equation, body: Program) -> bool:
    """A custom derivative may exist because its body has none, as in a fixed-point loop."""
    inside = jaxpr.all_equations(body.eqns) if jaxpr.has_custom_derivative(eqn) else ()
    return not any(jaxpr.has(inner, Trait.OPAQUE) for inner in inside)


def _rearrange(eqn: Equation, origins: list[Origins]) -> list[Origins] | None:
    """Returns the origins of each result if the equation only moves entries, else `None`."""
    name, options = eqn.primitive.name, eqn.params
    shapes = [jaxpr.aval(var).shape for var in eqn.outvars if is_floating(jaxpr.aval(var))]
    if len(shapes) < len(eqn.outvars) or any(0 in shape for shape in shapes):
        return None

    def moved(move: Callable[..., View | None], *args: Any, operand: int = 0) -> Origins:
        return [(o, new) for o, view in origins[operand] if (new := move(view, *args)) is not None]

    def spans(atoms: Sequence[Any], axis: int) -> list[tuple[int, int]]:
        sizes = (jaxpr.aval(atom).shape[axis] for atom in atoms)
        return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))

    match name:
        case _ if jaxpr.has(eqn, Trait.COPY):
            return origins
        case "transpose":
            return [moved(views.transpose, options["permutation"])]
        case "reshape" | "squeeze" if options.get("dimensions") is None or name == "squeeze":
            kept = moved(views.reshape, shapes[0])
            return [kept] if len(kept) == len(origins[0]) else None
        case "broadcast_in_dim":
            return [moved(views.broadcast, shapes[0], options["broadcast_dimensions"])]
        case "rev":
            return [moved(views.index, dict.fromkeys(options["dimensions"], np.s_[::-1]))]
        case "slice":
            strides = options["strides"] or [1] * len(shapes[0])
            slices = map(slice, options["start_indices"], options["limit_indices"], strides)
            return [moved(views.index, dict(enumerate(slices)))]
        case "split":
            axis = options["axis"]
            return [moved(views.index, {axis: slice(*span)}) for span in spans(eqn.outvars, axis)]
        case "concatenate":
            axis = options["dimension"]
            pieces = (
                moved(views.embed, axis, start, shapes[0][axis], operand=operand)
                for operand, (start, _) in enumerate(spans(eqn.invars, axis))
            )
            return [list(itertools.chain(*pieces))]
    return None
