"""Finds the layers in a loss function.

`Trace` follows each parameter through the traced loss, to the products that use it as a kernel
and the sums that use it as a bias.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program
from _lossax.model import views
from _lossax.model.calls import Origins, Site, Use, find_site, is_kernel
from _lossax.model.capture import Plan, Tap, listen_in
from _lossax.model.views import View
from _lossax.trees import is_floating

_KEEP_ENTRIES = {
    "convert_element_type", "copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"
}  # fmt: skip
_MOST_TERMS = 8  # Of a sum that a bias may end. A residual stream would otherwise collect them all.
# The origins of a variable that no gradient links to the parameters, told apart by identity.
_FIXED: Origins = []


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
        self._program, results = jaxpr.trace(fn, list(leaves))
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
        self.loss_type = jaxpr.aval(self._program.outvars[0])
        self.mesh = self.loss_type.sharding.mesh
        origins: list[Origins] = [
            [(number, views.whole(leaf.shape))] if leaf.size else []
            for number, leaf in enumerate(leaves)
        ]
        self._plan, _ = self._walk(self._program, origins, loops=())

    def run(
        self, leaves: Sequence[jax.Array], nudges: dict[Site, jax.Array]
    ) -> tuple[tuple, dict[Site, Tap]]:
        """Returns the results and the taps. A nudge is zeros for every turn of a site's loops."""
        numbered = {site.number: nudge for site, nudge in nudges.items()}
        results, taps = listen_in(self._program, self._plan, leaves, numbered)
        return self._results.unflatten(results), {site: taps[site.number] for site in nudges}

    def _walk(
        self, program: Program, operands: Sequence[Origins], loops: tuple[int, ...]
    ) -> tuple[Plan, list[Origins]]:
        known = dict(zip(program.invars, operands, strict=True))
        look_up = lambda atom: _FIXED if jaxpr.is_literal(atom) else known.get(atom, _FIXED)
        plan: Plan = {}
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
        self, eqn: Equation, origins: list[Origins], loops: tuple[int, ...]
    ) -> tuple[Site | Plan | None, list[Origins]]:
        """Returns how to listen in on an equation, and the origins of its results."""
        name = eqn.primitive.name
        if name == "scan":
            return self._open_scan(eqn, origins, loops), []
        if (body := jaxpr.call_body(eqn)) is not None and _can_open(eqn, body):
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
        site, uses = find_site(eqn, kernels, loops, next(self._numbers)) or (None, [])
        for leaf, use in uses:
            self.uses[leaf].append(use)
        for leaf, _ in kernels[site.data_operand] if site else itertools.chain(*kernels):
            self.readers[leaf].add(name)
            if jaxpr.has_body(eqn):
                self.hidden[leaf] = f"`{name}`"
        if site:
            result = views.whole(site.kept_shape, len(loops))
            return site, [[(site, views.broadcast(result, site.result.shape, site.kept_axes))]]
        return None, []

    def _open_scan(self, eqn: Equation, origins: list[Origins], loops: tuple[int, ...]) -> Plan:
        body, constants, carries = jaxpr.scan_body(eqn)
        inside: list[Origins] = []
        for position, found in enumerate(origins):
            if constants <= position < constants + carries:
                # A carry changes as the loop runs, so from here on it is no view of anything.
                self.hidden |= {o: "a scan's carry" for o, _ in found if isinstance(o, int)}
                found = []
            inside.append([(o, views.enter_loop(v, position >= constants)) for o, v in found])
        plan, _ = self._walk(body, inside, (*loops, eqn.params["length"]))
        self.merges &= not plan
        return plan

    def _add(self, eqn: Equation, origins: list[Origins]) -> Origins:
        """Notes each leaf that is added to a site's result, and passes on results that lack one."""
        shape = jaxpr.aval(eqn.outvars[0]).shape
        left, right = (
            [(o, views.broadcast(view, shape, range(len(view.axes)))) for o, view in found]
            for found in origins
        )
        for (site, result), (leaf, bias) in [
            *itertools.product(left, right), *itertools.product(right, left)
        ]:  # fmt: skip
            if isinstance(site, Site) and isinstance(leaf, int):
                indices = views.pair_up(result, bias, math.prod(site.kept_shape))
                if indices is not None:
                    site.biases[leaf] = indices
        for leaf, _ in left + right:
            if isinstance(leaf, int):
                self.readers[leaf].add("add")
        waiting = [(o, view) for o, view in left + right if isinstance(o, Site) and not o.biases]
        return [*sorted(waiting, key=lambda found: found[0].number)[-_MOST_TERMS:]]


def _shifted(eqn: Equation, origins: list[Origins]) -> Origins:
    """A kernel plus a constant is still that kernel, as in a straight-through estimator."""
    for ours, other in itertools.permutations((0, 1)):
        whole = jaxpr.aval(eqn.invars[ours]).shape == jaxpr.aval(eqn.outvars[0]).shape
        if origins[other] is _FIXED and whole and is_kernel(origins[ours]):
            return origins[ours]
    return []


def _can_open(eqn: Equation, body: Program) -> bool:
    """A custom derivative may exist because its body has none, as in a fixed-point loop."""
    if not jaxpr.has_custom_derivative(eqn):
        return True
    opaque = ("while", "pallas_call", "pure_callback", "ffi_call")
    return not any(name in opaque for name in jaxpr.primitive_names(body))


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
        case _ if name in _KEEP_ENTRIES:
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
