"""The Kronecker factors of each layer's curvature, from its inputs a and output gradients g.

A = Σ a aᵀ and G = Σ g gᵀ, over the rows of all batches.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _lossax import model
from _lossax.trees import Path, PyTree, is_floating, leaf_name, paths
from lab_jax._src.quantizers.sharing import Axes
from lab_jax._src.selection import Choice

LossFn: TypeAlias = Callable[[PyTree, Any], jax.Array]
MatrixId: TypeAlias = tuple[Path, int]  # A leaf, and one of its stacked layers or groups.


class Moments(NamedTuple):
    """Sums over rows, for one matrix. A factor that is too wide is only its diagonal."""

    inputs: jax.Array  # A
    outputs: jax.Array  # G
    trace: jax.Array  # Σ ‖a‖² ‖g‖², the trace of the curvature that A ⊗ G stands for.
    rows: jax.Array


def layout_of(leaf: model.Leaf) -> model.Layout:
    """Returns how a kernel forms matrices; an embedding does as the head tied to it would."""
    axes = Axes.of(leaf)
    return model.Layout(axes.inputs, axes.outputs, leaf.layouts[0].groups)


@functools.partial(jax.jit, donate_argnums=0)
def _add(moments: Moments, a: jax.Array, g: jax.Array) -> Moments:
    def square(x: jax.Array, like: jax.Array) -> jax.Array:
        if like.ndim == 1:
            return jnp.square(x).sum(0)
        return jnp.matmul(x.T, x, precision=lax.Precision.HIGHEST)

    traces = jnp.square(a).sum(1) * jnp.square(g).sum(1)
    return Moments(
        moments.inputs + square(a, moments.inputs),
        moments.outputs + square(g, moments.outputs),
        moments.trace + jnp.sum(traces),
        moments.rows + jnp.sum(traces != 0),
    )


def _widen(rows: jax.Array, indices: np.ndarray, matrix: int, width: int) -> jax.Array:
    """Puts the columns that one call has in their places among the matrix's."""
    places = np.where(indices < 0, width, indices - matrix * width)
    rows = rows.astype(jnp.float32)
    if np.array_equal(places, np.arange(width)):
        return rows
    return jnp.zeros_like(rows, shape=(len(rows), width)).at[:, places].set(rows, mode="drop")


class _Use(NamedTuple):
    path: Path
    block: model.BlockIndex
    transposed: bool  # Whether the call's inputs are the matrix's outputs, as in a lookup.

    def rows(
        self, seen: model.Activations, wanted: Collection[MatrixId], widths: tuple[int, ...]
    ) -> Iterator[tuple[int, jax.Array, jax.Array]]:
        """Yields each wanted matrix that the call uses, with its rows a and g."""
        call, *indices = self.block
        matrices, inputs, outputs = (
            np.broadcast_to(x, call.loops + x.shape[len(call.loops) :]) for x in indices
        )
        n, m = widths[::-1] if self.transposed else widths
        for turn in np.ndindex(call.loops):
            found = [(i, int(k)) for i, k in enumerate(matrices[turn]) if (self.path, k) in wanted]
            if not found:
                continue
            data = call.product.rows(seen.data[turn])
            gradient = seen.gradient[turn].transpose(call.row_axes + call.kept_axes)
            gradient = gradient.reshape(call.rows, len(data), -1)
            for group, matrix in found:
                a = _widen(data[group], inputs[turn][group], matrix, n)
                g = _widen(gradient[:, group], outputs[turn][group], matrix, m)
                yield (matrix, g, a) if self.transposed else (matrix, a, g)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype")


class Calibration:
    """A loss and its batches. It compiles one pass for each shape of batch."""

    def __init__(
        self, params: PyTree, loss_fn: LossFn, batches: list[Any], choices: dict[Path, Choice]
    ):
        self._params = jax.tree.map(lambda x: jnp.asarray(x) if is_floating(x) else x, params)
        self._loss_fn, self._batches = loss_fn, batches
        self._leaves = {
            path: choice.leaf for path, choice in choices.items() if choice.leaf.layouts
        }
        self._passes: dict[Any, tuple[list[_Use], Callable[..., Any]]] = {}
        reached = {use.path for batch in batches for use in self._pass(batch)[0]}
        # Of the leaves that the loss multiplies or looks up: (matrices, inputs, outputs).
        self.sizes = {
            path: layout_of(leaf).sizes(leaf.shape)
            for path, leaf in self._leaves.items()
            if path in reached
        }

    def _pass(self, batch: Any) -> tuple[list[_Use], Callable[..., Any]]:
        """Returns the uses of the leaves, and a function from the arrays to their activations."""
        leaves, structure = jax.tree.flatten((self._params, batch))
        form = jax.tree.map(
            lambda x: (x.shape, x.dtype) if _is_array(x) else x, jax.tree.leaves(batch)
        )
        if (key := (structure, tuple(form))) in self._passes:
            return self._passes[key]

        def loss(arrays: list[jax.Array]) -> tuple[jax.Array]:
            rest = iter(arrays)
            params, data = jax.tree.unflatten(
                structure, [next(rest) if _is_array(x) else x for x in leaves]
            )
            # Without a gradient, the reader cannot take the data for a kernel.
            data = jax.tree.map(lambda x: lax.stop_gradient(x) if _is_array(x) else x, data)
            value = self._loss_fn(params, data)
            if not is_floating(value) or jnp.ndim(value):
                raise TypeError(f"`loss_fn` must return a floating scalar; got {value}.")
            return (value,)

        trace, uses = model.Trace(loss, [*filter(_is_array, leaves)]), []
        names = [path for path, x in zip(paths(self._params), leaves, strict=False) if _is_array(x)]
        for path, found in zip(names, trace.uses, strict=False):
            if (leaf := self._leaves.get(path)) is None:
                continue
            layout = layout_of(leaf)
            sides = layout, model.Layout(layout.output_axes, layout.input_axes)
            for use in found:
                indices = (model.block_index(use, side, leaf.shape) for side in sides)
                uses += [_Use(path, x, bool(i)) for i, x in enumerate(indices) if x is not None][:1]
        calls = list(dict.fromkeys(use.block.call for use in uses))

        def run(arrays: list[jax.Array]) -> dict[int, model.Activations]:
            seen = model.capture(trace, arrays, calls)[1]
            return {call.number: x for call, x in zip(calls, seen, strict=True)}

        self._passes[key] = uses, jax.jit(run)
        return self._passes[key]

    def moments(
        self, wanted: Iterable[MatrixId], widest: tuple[int, int], on_batch: Callable[[], Any]
    ) -> dict[MatrixId, Moments]:
        """Runs over the batches once. Factors wider than `widest` are diagonal."""

        def zeros(path: Path) -> Moments:
            sides = zip(self.sizes[path][1:], widest, strict=True)
            shapes = [(n, n) if n <= most else (n,) for n, most in sides]
            return Moments(*(jnp.zeros(shape, jnp.float32) for shape in (*shapes, (), ())))

        sums = {(path, matrix): zeros(path) for path, matrix in wanted}
        for batch in self._batches:
            uses, run = self._pass(batch)
            seen = run([*filter(_is_array, jax.tree.leaves((self._params, batch)))])
            for use in uses:
                rows = use.rows(seen[use.block.call.number], sums, self.sizes[use.path][1:])
                for matrix, a, g in rows:
                    sums[use.path, matrix] = _add(sums[use.path, matrix], a, g)
            del seen
            jax.block_until_ready(sums)  # Or several batches' activations would wait in memory.
            on_batch()
        for (path, _), moments in sums.items():
            if not np.isfinite(moments.trace):
                raise ValueError(
                    f"The inputs or gradients of {leaf_name(path)} are not finite. Check that "
                    "`loss_fn` is finite on every one of `batches`."
                )
        return sums


def read_batches(loss_fn: LossFn | None, batches: Iterable[Any] | None) -> list[Any]:
    """Returns the batches as a list, since they are read more than once."""
    if loss_fn is None and batches is None:
        return []
    if not callable(loss_fn) or batches is None:
        raise ValueError("Pass both `loss_fn(params, batch)` and `batches`, or neither.")
    if isinstance(batches, dict) or not (listed := list(batches)):
        raise ValueError(
            "`batches` must yield one batch or more; for a single one, pass `[batch]`."
        )
    return listed
