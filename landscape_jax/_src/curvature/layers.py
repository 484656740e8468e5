"""The trace and the top eigenvalue of each layer's block of the Hessian."""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import model
from _lossax.checks import check_count
from _lossax.trees import PyTree, named_leaves
from landscape_jax._src.curvature import eigenpairs, estimators, lanczos, vectors
from landscape_jax._src.curvature.hessian import Hessian, HessianOptions, Vector
from landscape_jax._src.curvature.spectrum import finite, warn_unless_converged
from landscape_jax._src.evaluation.data import LossFn

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LayerCurvature(NamedTuple):
    """Measures of the Hessian's diagonal blocks, each with an entry for every layer."""

    names: list[str]
    sizes: np.ndarray  # The number of weights.
    traces: np.ndarray
    stderrs: np.ndarray  # Of the traces.
    top_eigenvalues: np.ndarray
    residuals: np.ndarray  # They bound the eigenvalues' errors.

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draws both measures with their errors, a row for each layer, and returns the axes."""
        from landscape_jax._src.curvature import plots

        top = self.top_eigenvalues, self.residuals
        series = {"trace": (self.traces, self.stderrs), "top eigenvalue": top}
        return plots.layers(self.names, series, ax)


class _Block(NamedTuple):
    """The weights of one layer."""

    leaves: tuple[int, ...]  # Positions in the Hessian's vector.
    depth: int | None  # Its index along their first axis, if they stack layers.

    def take(self, vector: Vector) -> Vector:
        return [vector[i] if self.depth is None else vector[i][self.depth] for i in self.leaves]

    def put(self, vector: Vector, parts: Vector) -> Vector:
        place = lambda x, part: part if self.depth is None else x.at[self.depth].set(part)
        new = {i: place(vector[i], part) for i, part in zip(self.leaves, parts, strict=True)}
        return [new.get(i, x) for i, x in enumerate(vector)]


def layer_curvature(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    samples: int = 100,
    tolerance: float = 1e-2,
    max_steps: int = 300,
    layer_of: Callable[[str], str] | None = None,
    **options: Unpack[HessianOptions],
) -> LayerCurvature:
    """Returns the trace and the top eigenvalue of each layer's own block of the Hessian.

    All the traces come from the same `samples` passes over the data, and each eigenvalue takes
    about ten more. A layer is the leaves whose names differ only in the last part, such as a kernel
    and its bias; layers stacked for `scan` count one by one. For other groups, `layer_of` maps a
    leaf's name, such as `"blocks/0/mlp/kernel"`, to its layer's.

    Examples:
        >>> loss_fn = lambda p: jnp.sum(p["a"] ** 2) + 3 * jnp.sum(p["b"] ** 2)
        >>> params = {"a": jnp.zeros(2), "b": jnp.zeros(4)}
        >>> layers = layer_curvature(loss_fn, params, key=jax.random.key(0))
        >>> layers.names, layers.traces.tolist(), layers.top_eigenvalues.round(3).tolist()
        (['a', 'b'], [4.0, 24.0], [2.0, 6.0])
    """
    check_count("samples", samples, minimum=2)
    lanczos.check_stopping(tolerance, max_steps, least=1)
    hessian = Hessian(loss_fn, params, data, options)
    like, blocks = hessian.weights.values, _blocks(hessian, layer_of or _parent)
    shapes = jax.eval_shape(lambda x: [block.take(x) for block in blocks.values()], like)
    sizes = np.array(list(map(vectors.size, shapes)))
    copies = np.array([eigenpairs.num_copies(part, 1, None) for part in shapes])
    hessian.check_memory(3 + int((copies * sizes).max()) // vectors.size(like) + 1)
    whole, flat, unpack = vectors.packed(hessian, like)
    sample = lambda *pair: _block_sums(tuple(blocks.values()), *map(unpack, pair))
    traces, stderrs = finite(estimators.hutchinson(whole, flat, key, samples, sample))
    zeros = list(map(jnp.zeros_like, like))

    def top(block: _Block) -> Any:
        product = lambda parts: block.take(hessian(block.put(zeros, parts)))
        return eigenpairs.top_eigenpairs(
            product, block.take(like), key=key, tolerance=tolerance, max_steps=max_steps
        )[:3]

    values, residuals, converged = map(np.hstack, zip(*map(top, blocks.values()), strict=True))
    warn_unless_converged(converged, values, residuals)
    return LayerCurvature(list(blocks), sizes, traces, stderrs, *finite((values, residuals)))


def _parent(name: str) -> str:
    return re.sub(r"[/.][^/.]*$", "", name)


def _blocks(hessian: Hessian, layer_of: Callable[[str], str]) -> dict[str, _Block]:
    weights, batch = hessian.weights, hessian.dataset.first()
    names = [name for name, _ in named_leaves(weights.params)]
    read = model.read(weights.values, functools.partial(hessian.loss, batch))
    groups: dict[str, list[int]] = {}
    for position, index in enumerate(weights.indices):
        if weights.values[position].size:
            groups.setdefault(layer_of(names[index]), []).append(position)
    blocks: dict[str, _Block] = {}
    by_number = lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
    for name in sorted(groups, key=by_number):
        leaves = tuple(groups[name])
        depths = {read[i].shape[:1] for i in leaves}
        if len(depths) == 1 and any(0 in read[i].stack_axes for i in leaves):
            blocks |= {f"{name}[{i}]": _Block(leaves, i) for i in range(*depths.pop())}
        else:
            blocks[name] = _Block(leaves, None)
    return blocks


@functools.partial(jax.jit, static_argnums=0)
def _block_sums(blocks: tuple[_Block, ...], signs: Vector, image: Vector) -> jax.Array:
    """Returns each layer's ωᵀHω. The other layers' signs add noise to it, but no bias."""
    return jnp.stack([vectors.dot(block.take(signs), block.take(image)) for block in blocks])
