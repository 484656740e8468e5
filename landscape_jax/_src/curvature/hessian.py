"""The Hessian of a loss over a whole data set, as a product that reads it in batches."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypedDict

import jax

from _lossax import jaxpr
from _lossax.jaxpr import Trait
from _lossax.jaxpr.traced import Traced, trace
from _lossax.trees import Mask, PyTree
from landscape_jax._src.curvature import vectors
from landscape_jax._src.curvature.products import Weights, hessian_product
from landscape_jax._src.evaluation import sizing
from landscape_jax._src.evaluation.data import Dataset, LossFn, signature
from landscape_jax._src.evaluation.objective import as_metrics
from landscape_jax._src.leaves import refuse_packed

Vector: TypeAlias = list[jax.Array]
# A batch's program, its inputs, and the results of its forward and backward passes.
_Prepared: TypeAlias = tuple[Traced, Any, list[jax.Array]]

_KEPT_BYTES = 2**30  # Keeping every batch's passes saves a third of each product.


class HessianOptions(TypedDict, total=False):
    """`batches`, `batch_size` and `precision` are as in `evaluate`, and `mask` as in optax."""

    batches: Iterable[PyTree] | None
    batch_size: int | None
    mask: Mask | None
    precision: str | None


class Hessian:
    """Multiplies a vector like `weights.values` by the Hessian, in one pass over the data."""

    def __init__(self, loss_fn: LossFn, params: PyTree, data: PyTree, options: HessianOptions):
        if unknown := options.keys() - (known := HessianOptions.__optional_keys__):
            raise TypeError(f"Unknown options {sorted(unknown)}; choose among {sorted(known)}.")
        self.weights = Weights.of(params, options.get("mask"))
        if not vectors.size(self.weights.values):
            raise ValueError("`params` and `mask` leave no floating leaf to differentiate.")
        refuse_packed(params, self.weights.indices)
        self.dataset = Dataset(data, options.get("batches"), options.get("batch_size"))
        self._metrics, self._precision = as_metrics(loss_fn), options.get("precision", "highest")
        self._traces: dict[Any, tuple[Traced, list[Any]]] = {}
        self._kept: list[tuple[_Prepared, int]] = []
        if self.dataset.unsplit_count is not None:
            loss = lambda batch: trace(self.loss, batch, self.weights.values)
            sizing.split(self.dataset, loss, heaviest=self._first_trace().program)
        first, count = self._first_trace(), self.dataset.num_batches
        passes = sizing.nbytes(_split(first)[0].outvars)
        inputs = sum(x.nbytes for x in jax.tree.leaves(self.dataset.first()))
        self._keeps = count == 1 or count * (passes + inputs) <= _KEPT_BYTES
        self._working_bytes = sizing.peak_bytes(first.program) + self._keeps * count * passes

    def __call__(self, vector: Vector) -> Vector:
        mean, examples = vector, 0
        for prepared, size in self._kept or self._prepare():
            product = _multiply(*prepared, vector)
            examples += size
            mean = _average(mean, product, size / examples) if examples > size else product
            del product
            if not self._keeps:  # Waiting keeps the batches from piling up on the device.
                jax.block_until_ready(mean)
        return mean

    def loss(self, batch: PyTree, values: Vector) -> jax.Array:
        """Returns the metric to differentiate."""
        return next(iter(self._metrics(self.weights.params_at(values), batch).values()))

    def check_memory(self, copies: int, remedy: str = "") -> None:
        """Refuses at once if a solver with so many copies of the weights cannot fit."""
        copies += 1 + (self.dataset.num_batches > 1)  # The weights, and the mean over batches.
        whole = vectors.num_bytes(self.weights.values)
        own = sum(x.addressable_shards[0].data.nbytes for x in self.weights.values)
        needed = (copies * whole + self._working_bytes) * own / whole
        if needed > (room := sizing.device_bytes()):
            remedies = "Choose fewer leaves with `mask`", "pass a smaller `batch_size`", remedy
            raise ValueError(
                f"This needs about {needed / 1e9:.3g} GB, for {copies} copies of the weights and a "
                f"pass over a batch, and there is room for {room / 1e9:.3g} GB. "
                f"{', or '.join(filter(None, remedies))}."
            )

    def _first_trace(self) -> Traced:
        return self._trace(self.dataset.first())[0]

    def _prepare(self) -> Iterator[tuple[_Prepared, int]]:
        kept = []
        for batch, size in self.dataset:
            traced, consts = self._trace(batch)
            inputs = consts, jax.device_put(batch), self.weights.values
            prepared = traced, inputs, _passes(traced, inputs)
            if self._keeps:
                kept.append((prepared, size))
            yield prepared, size
        self._kept = kept

    def _trace(self, batch: PyTree) -> tuple[Traced, list[Any]]:
        def product(batch: PyTree, values: Vector, vector: Vector) -> Vector:
            loss = functools.partial(self.loss, batch)
            return hessian_product(loss, values, precision=self._precision)(vector)

        if (key := signature(batch)) not in self._traces:
            traced, consts = trace(product, batch, self.weights.values, self.weights.values)
            self._traces[key] = traced, jax.device_put(consts)
        return self._traces[key]


def _split(traced: Traced) -> tuple[jaxpr.Program, jaxpr.Program]:
    """Returns the forward and backward passes, which no vector changes, and the rest.

    The rest also takes the passes' results. Those leave out what is cheap to compute again, such
    as a transposed kernel, which would be another copy of the weights.
    """
    program = traced.program
    varying, costly = set(program.invars[-len(traced.shapes) :]), set[jaxpr.Var]()
    for eqn in program.eqns:
        operands = jaxpr.variables(eqn.invars)
        if eqn.effects or varying.intersection(operands):
            varying.update(eqn.outvars)
        elif costly.intersection(operands) or jaxpr.has(eqn, Trait.PRODUCT) or jaxpr.bodies(eqn):
            costly.update(eqn.outvars)
    rest = jaxpr.needed_for(
        program.outvars, [e for e in program.eqns if costly.isdisjoint(e.outvars)]
    )
    used = jaxpr.variables([*(x for eqn in rest for x in eqn.invars), *program.outvars])
    kept = [var for var in dict.fromkeys(used) if var in costly]
    passes = jaxpr.needed_for(kept, [eqn for eqn in program.eqns if not eqn.effects])
    return (
        program._replace(eqns=passes, outvars=kept),
        program._replace(invars=[*program.invars, *kept], eqns=rest),
    )


@functools.partial(jax.jit, static_argnums=0)
def _passes(traced: Traced, inputs: Any) -> list[jax.Array]:
    unused = [None] * len(traced.shapes)
    return jaxpr.run(_split(traced)[0], [*jax.tree.leaves(inputs), *unused])


@functools.partial(jax.jit, static_argnums=0)
def _multiply(traced: Traced, inputs: Any, passes: list[jax.Array], vector: Vector) -> Vector:
    return jaxpr.run(_split(traced)[1], [*jax.tree.leaves(inputs), *vector, *passes])


@functools.partial(jax.jit, donate_argnums=0)
def _average(mean: Vector, new: Vector, share: float) -> Vector:
    return [old + share * (x - old) for old, x in zip(mean, new, strict=True)]
