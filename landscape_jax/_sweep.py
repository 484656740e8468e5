"""Running one function at many points: in chunks, over devices, and sharing what it can."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from _lossax import jaxprs
from _lossax.trees import PyTree, wide_dtype
from landscape_jax._data import Dataset, signature
from landscape_jax._projection import blend
from landscape_jax._sharing import Plan, split_program
from landscape_jax._tracing import Traced, all_equations, intermediate_bytes, trace

# Chunks in one call on each device. The loop's length is an argument, so fewer cost less, and
# grids of every size use the same compiled program.
_STEPS = 64
_MAX_CHUNK = 64
# A chunk's intermediates should stay in a CPU's cache, but must be large to fill an accelerator.
_CHUNK_BYTES = {"cpu": 2**20, "accelerator": 2**30}


class Inputs(NamedTuple):
    """The arguments of a traced function that are the same at every point."""

    consts: list[Any]
    batch: PyTree
    basis: list[tuple[jax.Array, ...]]


class Sweep:
    """Evaluates `fn(batch, leaves, extras)` at many points, one batch of data at a time.

    Args:
        fn: Gets the blended `basis` as `leaves`, and one row of each array in `extras`.
        basis: For each moving leaf, its value in each basis tree.
        extras: The shapes and dtypes of such rows.
        dataset: The data.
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
        chunk_size: int | None,
        devices: Sequence[Any] | None,
    ):
        self._fn, self._extras, self._dataset = fn, extras, dataset
        self._leaves = [_wide_type(arrays[0]) for arrays in basis]
        self._traces: dict[Any, tuple[Traced, list[Any]]] = {}
        self._kept: tuple[Traced, Inputs, Any, int] | None = None
        dataset.fit_memory(lambda batch: fn(batch, *_zeros((self._leaves, extras))))
        batch, _ = next(iter(dataset))
        self.traced, self.consts = trace(fn, batch, self._leaves, extras)
        self._mesh = _points_mesh(devices, (self.consts, batch, basis))
        self._basis = self._place(basis)
        self._traces[signature(batch)] = self.traced, self._place(self.consts)
        platform = jax.default_backend() if devices is None else devices[0].platform
        plan = _plan(self.traced, len(basis), len(extras))
        self.chunk_size = chunk_size or _choose_chunk(plan, platform)
        self._width = self.chunk_size * (1 if self._mesh is None else self._mesh.size)
        self.capacity = _STEPS * self._width

    def __call__(
        self, weights: np.ndarray, extras: Sequence[np.ndarray] = ()
    ) -> Iterator[tuple[PyTree, int]]:
        """Yields, for each batch, the results at up to `capacity` points, and its size."""
        count = len(weights)
        rows = self._place(jax.tree.map(self._pad, (weights, list(extras))))
        for traced, inputs, shared, size in self._prepared():
            steps = math.ceil(count / self._width)
            results = _run(traced, self.chunk_size, self._mesh, inputs, shared, rows, steps)
            unpad = lambda x: (
                np.asarray(x).reshape(self.capacity, *x.shape[2:])[:count].astype(float)
            )
            yield jax.tree.map(unpad, results), size

    def _prepared(self) -> Iterator[tuple[Traced, Inputs, Any, int]]:
        if self._kept is not None:
            yield self._kept
            return
        for batch, size in self._dataset:
            if (key := signature(batch)) not in self._traces:
                traced, consts = trace(self._fn, batch, self._leaves, self._extras)
                self._traces[key] = traced, self._place(consts)
            traced, consts = self._traces[key]
            inputs = Inputs(consts, self._place(batch), self._basis)
            prepared = traced, inputs, _share(traced, len(self._extras), self._mesh, inputs), size
            if self._dataset.num_batches == 1:
                self._kept = prepared
            yield prepared

    def _pad(self, rows: np.ndarray) -> np.ndarray:
        padded = rows[np.minimum(np.arange(self.capacity), len(rows) - 1)]
        return padded.reshape(_STEPS, self._width, *rows.shape[1:])

    def _place(self, tree: PyTree) -> PyTree:
        if self._mesh is None:
            return jax.tree.map(
                lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree
            )
        everywhere = NamedSharding(self._mesh, PartitionSpec())
        if self._mesh.is_multi_process:
            return jax.make_array_from_process_local_data(everywhere, jax.device_get(tree))
        return jax.device_put(tree, everywhere)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _share(traced: Traced, num_extras: int, mesh: Mesh | None, inputs: Inputs) -> Any:
    """Returns the fixed results, and each linear result's value at each basis tree."""
    plan = _plan(traced, len(inputs.basis), num_extras)

    def share(inputs: Inputs) -> Any:
        def at(part: jaxprs.Program, trees: Sequence[Any]) -> list[jax.Array]:
            constant = jax.tree.leaves((inputs.consts, inputs.batch))
            return jaxprs.run(part, [*constant, *trees, *[None] * num_extras])

        wide = [[x.astype(wide_dtype(arrays[0])) for x in arrays] for arrays in inputs.basis]
        linear = [at(plan.linear, tree) for tree in zip(*wide, strict=True)]
        return at(plan.fixed, [None] * len(wide)), list(zip(*linear, strict=True))

    return _on_each_device(share, mesh, PartitionSpec(), PartitionSpec())(inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    traced: Traced,
    chunk_size: int,
    mesh: Mesh | None,
    inputs: Inputs,
    shared: Any,
    rows: Any,
    steps: int,
) -> PyTree:
    """Returns the results at the first `steps` chunks of `rows`."""
    plan = _plan(traced, len(inputs.basis), len(rows[1]))

    def loop(inputs: Inputs, shared: Any, rows: Any, steps: jax.Array) -> list[jax.Array]:
        def point(weights: jax.Array, extras: list[jax.Array]) -> list[jax.Array]:
            leaves, fixed, linear = (
                blend(weights, inputs.basis),
                shared[0],
                blend(weights, shared[1]),
            )
            operands = jax.tree.leaves((inputs.consts, inputs.batch, leaves, extras, fixed, linear))
            return [jnp.asarray(result) for result in jaxprs.run(plan.point, operands)]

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
    loop = _on_each_device(loop, mesh, (whole, whole, split, whole), whole)
    return traced.unflatten(loop(inputs, shared, rows, steps))


def _on_each_device(fn: Callable[..., Any], mesh: Mesh | None, inputs: Any, outputs: Any) -> Any:
    if mesh is None:
        return fn
    return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _plan(traced: Traced, num_moving: int, num_extras: int) -> Plan:
    inputs = traced.program.invars
    end = len(inputs) - num_extras
    return split_program(traced.program, inputs[end - num_moving : end], inputs[end:])


def _choose_chunk(plan: Plan, platform: str) -> int:
    # Over kernels, `vmap` makes a grouped convolution, which is slower than a loop.
    if any(eqn.primitive.name == "conv_general_dilated" for eqn in all_equations(plan.point.eqns)):
        return 1
    inputs: list[Any] = [var.aval for var in plan.point.invars]
    size = intermediate_bytes(plan.point) + sum(x.size * x.dtype.itemsize for x in inputs)
    budget = _CHUNK_BYTES["cpu" if platform == "cpu" else "accelerator"]
    return min(max(budget // max(size, 1), 1), _MAX_CHUNK)


def _points_mesh(devices: Sequence[Any] | None, inputs: PyTree) -> Mesh | None:
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)]
    if not jax.sharding.get_abstract_mesh().empty or not all(x.is_fully_replicated for x in arrays):
        if devices is not None:
            raise ValueError(
                "With sharded inputs or under `jax.set_mesh`, the work follows that mesh. Leave "
                "out `devices`, or pass unsharded inputs outside the mesh."
            )
        return None
    if devices is None and jax.local_device_count() == 1:
        return None
    chosen = jax.local_devices() if devices is None else devices
    return Mesh(np.array(chosen), ("points",), axis_types=(AxisType.Auto,))


def _wide_type(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.Array) else None
    explicit = sharding is not None and any(sharding.spec)
    return jax.ShapeDtypeStruct(
        np.shape(leaf), wide_dtype(leaf), sharding=sharding if explicit else None
    )


def _zeros(types: PyTree) -> PyTree:
    return jax.tree.map(
        lambda like: jnp.zeros(like.shape, like.dtype, out_sharding=like.sharding), types
    )
