"""`quantize`: from a trained model to a packed one, with no training run."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from _lossax import model
from _lossax.checks import check_count
from _lossax.sharding import gather
from _lossax.trees import Mask, Path, PyTree, wide_dtype
from lab_jax._src.calibration import rounding
from lab_jax._src.calibration.moments import Calibration, LossFn, Moments, layout_of, read_batches
from lab_jax._src.export.packed import PackedArray, encode, from_positions, packing_axes
from lab_jax._src.export.words import to_positions
from lab_jax._src.leaves import by_name, replace
from lab_jax._src.quantizers import grids
from lab_jax._src.quantizers.grids import Alphabet, Scales
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.rules import fit
from lab_jax._src.selection import Choice, Quantizers, ValueFn, plan

# Wider factors are diagonal. The outputs of a vocabulary are far too many for a few batches.
_WIDEST = 16384, 4096
# A factor of width n from N rows is shrunk toward its diagonal by c n / (c n + N), with these c
# for inputs and outputs. They were chosen on one block of SmolLM2, by a held-out text's curvature.
_NOISE = 0.5, 4.0
_LEAST_SHRINKAGE = 0.01  # GPTQ's damping. It bounds the condition number for float32.

Layer = tuple[Path, int]  # A leaf, and the flat index of one of its stacked layers.


def finite_weights(choice: Choice, leaf: Any) -> jax.Array:
    """Returns a leaf on one device, in float32 or wider."""
    host = np.asarray(gather(leaf))
    if not np.isfinite(host).all():
        raise ValueError(f"The leaf {choice.leaf.name} is not finite, so it cannot be quantized.")
    return jnp.asarray(host, wide_dtype(leaf))


def _round_to_nearest(choice: Choice, leaf: Any) -> PackedArray:
    w, groups = finite_weights(choice, leaf), choice.groups
    grid = fit(choice.rule, groups, w.dtype, w, 1.0, None)
    return encode(w.astype(jnp.result_type(leaf)), grid, groups, packing_axes(choice.leaf, groups))


def _shrinkage(factor: jax.Array, rows: jax.Array, noise: float) -> np.float32:
    return np.float32(
        max(noise * len(factor) / (noise * len(factor) + float(rows)), _LEAST_SHRINKAGE)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _round_layer(
    rule: Any, groups: Groups, layout: model.Layout, w: jax.Array, sides: Any
) -> tuple[jax.Array, grids.Grid]:
    """Returns a layer's positions and grid. `sides` has the feedback of each convolution group."""
    inputs, outputs = sides
    grid = fit(rule, groups, w.dtype, w, 1.0, None)
    by_weight = lambda x: layout.to_matrices(jnp.broadcast_to(groups.spread(x), w.shape))

    def one(operands: Any) -> jax.Array:
        matrix, fields, inputs, outputs = operands
        return rounding.round_matrix(matrix, grid._replace(**fields), inputs, outputs)

    fields = grids.map_groups(by_weight, grid)._asdict()
    fields.pop("magnitudes", None)
    codes = jax.lax.map(one, (layout.to_matrices(w), fields, inputs, outputs))
    return to_positions(layout.from_matrices(codes, w.shape), grid.alphabet()), grid


def _feedback(moments: Sequence[Moments]) -> Any:
    sides = [
        (
            rounding.input_feedback(m.inputs, _shrinkage(m.inputs, m.rows, _NOISE[0])),
            rounding.output_feedback(m.outputs, _shrinkage(m.outputs, m.rows, _NOISE[1])),
        )
        for m in moments
    ]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *sides)


class _Result:
    """A leaf's codes and scales on the host, filled in a layer at a time."""

    def __init__(self, choice: Choice, leaf: Any):
        self.choice, self.leaf, self.layout = choice, gather(leaf), layout_of(choice.leaf)
        self.stack = self.layout.stack_axes(leaf.ndim)
        self.layers = math.prod(leaf.shape[axis] for axis in self.stack)
        self.positions = np.empty(leaf.shape, np.uint8)
        self.scales: Any = None
        self.alphabet: Alphabet = ()

    def matrices(self, layer: int) -> range:
        return range(layer * self.layout.groups, (layer + 1) * self.layout.groups)

    def fill(self, layer: int, moments: Sequence[Moments]) -> None:
        at = np.unravel_index(layer, [self.leaf.shape[axis] for axis in self.stack])
        starts = dict(zip(self.stack, map(int, at), strict=True))
        box = tuple(
            np.s_[starts[a] : starts[a] + 1] if a in starts else np.s_[:]
            for a in range(self.leaf.ndim)
        )
        w = finite_weights(self.choice, np.asarray(self.leaf)[box])
        rule, whole, _ = self.choice
        groups = Groups(w.shape, whole.block)
        self.positions[box], grid = _round_layer(rule, groups, self.layout, w, _feedback(moments))
        if self.scales is None:
            self.alphabet = grid.alphabet()
            self.scales = jax.tree.map(lambda x: np.empty(whole.shape, x.dtype), Scales.of(grid))
        jax.tree.map(lambda ours, x: ours.__setitem__(box, x), self.scales, Scales.of(grid))

    def packed(self) -> PackedArray:
        _, groups, leaf = self.choice
        axes, dtype = packing_axes(leaf, groups), jnp.result_type(self.leaf)
        return from_positions(self.positions, self.scales, self.alphabet, groups, axes, dtype)


def _stages(costs: dict[Layer, int], limit: int) -> Iterator[list[Layer]]:
    """Groups layers so that each group's moments fit in `limit` bytes, or are one layer's."""
    stage, used = list[Layer](), 0
    for layer, cost in costs.items():
        if stage and used + cost > limit:
            yield stage
            stage, used = [], 0
        stage.append(layer)
        used += cost
    if stage:
        yield stage


def quantize(
    params: PyTree,
    quantizer: Quantizers,
    *,
    loss_fn: LossFn | None = None,
    batches: Iterable[Any] | None = None,
    mask: Mask | None = None,
    value_fn: ValueFn | None = None,
    moment_bytes: int = 2**29,
    progress: bool = True,
) -> PyTree:
    """Returns a trained model with its kernels packed, as `pack` does, without any training.

    With data, each layer's error E = W - Q is chosen to lower tr(Eᵀ A E G), the change in the
    model's outputs under Kronecker-factored curvature. A comes from the layer's inputs, and G from
    the loss's gradients by its outputs. Each rounding error is made up for by the weights that are
    still to be rounded. No step is taken down the loss, so the model is not fine-tuned on them.

    Without data, or for a leaf that the loss neither multiplies by nor looks up, each weight goes
    to its nearest level.

    Args:
        params: The model's parameters, or all of its variables.
        quantizer: A rule such as `multibit(4)`, a tree of rules, or a function that returns one.
        loss_fn: `loss_fn(params, batch)`, a scalar, with the model in inference mode. It also tells
            each leaf's role and axes.
        batches: Calibration data, such as a few thousand tokens. They are kept in a list, and a
            batch's activations must fit in memory as they would for training.
        mask: Which leaves to quantize; by default the kernels. See `default_mask` for embeddings.
        value_fn: Without data, any function of `params` that runs the model, to read roles and
            axes from where names and shapes leave them open. It is only traced.
        moment_bytes: How much memory the factors may take at once. Each such share of the model
            costs one forward and backward pass over the batches, and the result is the same.
        progress: Show a progress bar, when there is data.

    Examples:
        >>> import lab_jax
        >>> params = {"kernel": jnp.array([[0.75], [-0.25]]), "bias": jnp.zeros(1)}
        >>> lab_jax.unpack(quantize(params, lab_jax.binary()))["kernel"].tolist()
        [[0.5], [-0.5]]

    References:
        Frantar et al., GPTQ, ICLR 2023, which has A alone. Tseng, Sun and De Sa, Model-Preserving
        Adaptive Rounding, 2025, which has both factors.
    """
    check_count("moment_bytes", moment_bytes)
    data, leaves = read_batches(loss_fn, batches), by_name(params)
    if loss_fn is not None:
        value_fn = lambda params: loss_fn(params, data[0])
    choices, packed = plan(params, quantizer, mask, value_fn), dict[Path, PackedArray]()
    if loss_fn is not None:
        calibration = Calibration(params, loss_fn, data, choices)
        results = {path: _Result(choices[path], leaves[path]) for path in calibration.sizes}
        costs = {
            (path, layer): 4
            * result.layout.groups
            * sum(
                n * n if n <= most else n
                for n, most in zip(calibration.sizes[path][1:], _WIDEST, strict=True)
            )
            for path, result in results.items()
            for layer in range(result.layers)
        }
        stages = list(_stages(costs, moment_bytes))
        with tqdm(
            desc="quantize", total=len(stages) * len(data) + len(costs), disable=not progress
        ) as bar:
            for stage in stages:
                wanted = [(path, m) for path, layer in stage for m in results[path].matrices(layer)]
                moments = calibration.moments(wanted, _WIDEST, bar.update)
                for path, layer in stage:
                    result = results[path]
                    result.fill(layer, [moments.pop((path, m)) for m in result.matrices(layer)])
                    bar.update()
        packed = {path: result.packed() for path, result in results.items()}
    for path in (path for path in choices if path not in packed):
        packed[path] = _round_to_nearest(choices[path], leaves[path])
    return replace(params, packed)
