"""Running one function at many points: in chunks, over devices, and sharing what it can."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from _lossax import jaxpr
from _lossax.jaxpr.traced import Traced, trace
from _lossax.sharding import gather, place
from _lossax.trees import PyTree, wide_dtype
from landscape_jax._src.evaluation import cpu, sizing
from landscape_jax._src.evaluation.data import Dataset, signature
from landscape_jax._src.evaluation.hoisting import Hoisted, hoist
from landscape_jax._src.projections.projection import blend

# Chunks in one call on each device. The loop's length is an argument, so fewer cost less, and
# grids of every size use the same compiled program.
_STEPS = 64


class Inputs(NamedTuple):
    """The arguments of a traced function that are the same at every point."""

    consts: list[Any]
    batch: PyTree
    basis: list[tuple[jax.Array, ...]]


class Parallelism(NamedTuple):
    """How many points run side by side on each device, and the devices if there are several."""

    chunk_size: int
    mesh: Mesh | None


class Sweep:
    """Evaluates `fn(batch, leaves, extras)` at many points, one batch of data at a time.

    Args:
        fn: Gets the blended `basis` as `leaves`, and one row of each array in `extras`.
        basis: For each moving leaf, its value in each basis tree.
        extras: The shapes and dtypes of such rows.
        dataset: The data.
        split: Sets the data's batch size, given a way to trace `fn` on a batch.
        chunk_size: Points in one `vmap`; `None` chooses by the device and the model.
        devices: Those to split the points over. `None` means all local ones, unless the inputs
            are sharded or a mesh is set: then the compiler splits the work at each point instead.
    """

    def __init__(
        self,
        fn: Callable[[PyTree, list[jax.Array], list[jax.Array]], PyTree],
        basis: list[tuple[Any, ...]],
        extras: list[jax.ShapeDtypeStruct],
        dataset: Dataset,
        split: Callable[[Dataset, sizing.TraceOn], None],
        *,
        chunk_size: int | None,
        devices: Sequence[Any] | None,
    ):
        self._fn, self.dataset = fn, dataset
        self._types = [_wide_type(arrays[0]) for arrays in basis], extras
        self._traces: dict[Any, tuple[Traced, list[Any]]] = {}
        self._kept: tuple[Traced, Inputs, Any, int] | None = None
        split(dataset, self._trace)
        self.traced, self.consts = self._trace(first := dataset.first())
        self._devices = _choose_devices(devices, (self.consts, first, basis))
        on_cpu = (self._devices or jax.devices())[0].platform == "cpu"

        program, mesh = _hoisted(self.traced, len(basis), len(extras)).point, None
        if len(self._devices) > 1:
            mesh = Mesh(np.array(self._devices), ("points",), axis_types=(AxisType.Auto,))
        chunk_size = chunk_size or sizing.chunk_size(program, on_cpu)
        self._parallelism = Parallelism(chunk_size, mesh)
        self._threads = cpu.threads(program) if on_cpu and len(self._devices) == 1 else 1
        self._width = chunk_size * max(len(self._devices), 1)
        self.workers = self._threads * max(len(self._devices), 1)
        self.capacity = _STEPS * self._width * self._threads
        self._basis = self._place(basis)

    def __call__(
        self, weights: np.ndarray, extras: Sequence[np.ndarray] = ()
    ) -> Iterator[tuple[PyTree, int]]:
        """Yields, for each batch, the results at up to `capacity` points, and its size."""
        parts = np.array_split(np.arange(len(weights)), min(self._threads, len(weights)))
        with np.errstate(over="ignore"):
            extras = [x.astype(like.dtype) for x, like in zip(extras, self._types[1], strict=True)]
        tasks = [self._task(part, (weights, extras)) for part in parts]

        def join(*results: np.ndarray) -> np.ndarray:
            rows = [x.reshape(_STEPS * self._width, *x.shape[2:]) for x in results]
            return np.concatenate(
                [x[: len(p)] for x, p in zip(rows, parts, strict=True)], dtype=float
            )

        with ThreadPoolExecutor(len(tasks)) as pool:
            for traced, inputs, shared, size in self._prepared():
                # Compiled here, since JAX's settings, such as x64, belong to the calling thread.
                compiled = _run.lower(
                    traced, self._parallelism, inputs, shared, *tasks[0]
                ).compile()
                call = functools.partial(_fetch, compiled, (inputs, shared))
                results = pool.map(call, tasks) if len(tasks) > 1 else map(call, tasks)
                yield jax.tree.map(join, *results), size

    def _trace(self, batch: PyTree) -> tuple[Traced, list[Any]]:
        if (key := signature(batch)) not in self._traces:
            self._traces[key] = trace(self._fn, batch, *self._types)
        return self._traces[key]

    def _prepared(self) -> Iterator[tuple[Traced, Inputs, Any, int]]:
        if self._kept is not None:
            yield self._kept
            return
        for batch, size in self.dataset:
            traced, consts = self._trace(batch)
            self._traces[signature(batch)] = traced, (consts := self._place(consts))
            inputs = Inputs(consts, self._place(batch), self._basis)
            shared = _share(traced, len(self._types[1]), self._parallelism.mesh, inputs)
            if self.dataset.num_batches == 1:
                self._kept = traced, inputs, shared, size
            yield traced, inputs, shared, size

    def _task(self, points: np.ndarray, rows: PyTree) -> PyTree:
        """Returns those rows, padded by repeating the last, and the number of steps they fill."""
        padded = points[np.minimum(np.arange(_STEPS * self._width), len(points) - 1)]
        chunks = jax.tree.map(lambda x: x[padded.reshape(_STEPS, self._width)], rows)
        return self._place((chunks, np.int32(math.ceil(len(points) / self._width))))

    def _place(self, tree: PyTree) -> PyTree:
        """Copies arrays to each device that takes points."""
        if not self._devices:
            return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), tree)
        if (mesh := self._parallelism.mesh) is None:
            return jax.device_put(gather(tree), self._devices[0])
        return place(gather(tree), NamedSharding(mesh, PartitionSpec()))


def _fetch(compiled: Any, constant: tuple[Any, ...], task: tuple[Any, ...]) -> PyTree:
    return jax.device_get(compiled(*constant, *task))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _share(traced: Traced, num_extras: int, mesh: Mesh | None, inputs: Inputs) -> Any:
    """Returns the fixed results, and each linear result's value at each basis tree."""
    hoisted = _hoisted(traced, len(inputs.basis), num_extras)

    def share(inputs: Inputs) -> Any:
        def at(part: jaxpr.Program, leaves: Sequence[Any]) -> list[jax.Array]:
            constant = jax.tree.leaves((inputs.consts, inputs.batch))
            return jaxpr.run(part, [*constant, *leaves, *[None] * num_extras])

        wide = [[x.astype(wide_dtype(arrays[0])) for x in arrays] for arrays in inputs.basis]
        linear = [at(hoisted.linear, leaves) for leaves in zip(*wide, strict=True)]
        return at(hoisted.fixed, [None] * len(wide)), list(zip(*linear, strict=True))

    return _on_each_device(share, mesh, PartitionSpec(), PartitionSpec())(inputs)


def _at_points(
    traced: Traced,
    parallelism: Parallelism,
    inputs: Inputs,
    shared: Any,
    rows: Any,
    steps: jax.Array,
) -> PyTree:
    """Returns the results at the first `steps` chunks of `rows`."""
    hoisted = _hoisted(traced, len(inputs.basis), len(rows[1]))
    chunk_size, mesh = parallelism

    def loop(inputs: Inputs, shared: Any, rows: Any, steps: jax.Array) -> list[jax.Array]:
        def point(weights: jax.Array, extras: list[jax.Array]) -> list[jax.Array]:
            leaves, linear = blend(weights, inputs.basis), blend(weights, shared[1])
            operands = inputs.consts, inputs.batch, leaves, extras, shared[0], linear
            return list(map(jnp.asarray, jaxpr.run(hoisted.point, jax.tree.leaves(operands))))

        def step(i: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
            if chunk_size == 1:  # Even a `vmap` of one turns convolutions into slower forms.
                new = [x[None] for x in point(*jax.tree.map(lambda x: x[i, 0], rows))]
            else:
                new = jax.vmap(point)(*jax.tree.map(lambda x: x[i], rows))
            return [result.at[i].set(x) for result, x in zip(results, new, strict=True)]

        shapes = jax.tree.leaves(traced.shapes)
        empty = [jnp.zeros((_STEPS, chunk_size, *like.shape), like.dtype) for like in shapes]
        results = jax.lax.fori_loop(0, steps, step, empty)
        return (
            results if mesh is None else jax.lax.all_gather(results, "points", axis=1, tiled=True)
        )

    whole, split = PartitionSpec(), PartitionSpec(None, "points")
    spread = _on_each_device(loop, mesh, (whole, whole, split, whole), whole)
    return traced.unflatten(spread(inputs, shared, rows, steps))


_run = jax.jit(_at_points, static_argnums=(0, 1))


def _on_each_device(fn: Callable[..., Any], mesh: Mesh | None, inputs: Any, outputs: Any) -> Any:
    if mesh is None:
        return fn
    return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _hoisted(traced: Traced, num_moving: int, num_extras: int) -> Hoisted:
    inputs = traced.program.invars
    end = len(inputs) - num_extras
    return hoist(traced.program, inputs[end - num_moving : end], inputs[end:])


def _choose_devices(devices: Sequence[Any] | None, inputs: PyTree) -> Sequence[Any]:
    """Returns the devices that take points, or none if the inputs' own sharding decides."""
    if devices is not None and not len(devices):
        raise ValueError("`devices` is empty; pass some of `jax.devices()`, or leave it out.")
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)]
    if jax.sharding.get_abstract_mesh().empty and all(x.is_fully_replicated for x in arrays):
        return jax.local_devices() if devices is None else list(devices)
    if devices is not None:
        raise ValueError(
            "With sharded inputs or under `jax.set_mesh`, the work follows that mesh. Leave out "
            "`devices`, or pass unsharded inputs outside the mesh."
        )
    return []


def _wide_type(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = jax.typeof(leaf).sharding
    explicit = sharding if any(sharding.spec) else None
    return jax.ShapeDtypeStruct(np.shape(leaf), wide_dtype(leaf), sharding=explicit)
