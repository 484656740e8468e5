"""Spending a budget of bits where the curvature is."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from _lossax.checks import check_number
from _lossax.trees import Mask, Path, PyTree, map_with_paths
from lab_jax._src.calibration.moments import Calibration, LossFn, Moments, layout_of, read_batches
from lab_jax._src.calibration.quantize import finite_weights
from lab_jax._src.export.words import bits_for
from lab_jax._src.leaves import by_name
from lab_jax._src.quantizers import grids
from lab_jax._src.quantizers.rules import Quantizer, fit
from lab_jax._src.selection import plan


def _diagonal(moments: Moments) -> jax.Array:
    """Returns the diagonal of A ⊗ G, scaled to the curvature's trace so that layers compare."""
    inputs, outputs = (grids.divide(x, x.sum()) for x in (moments.inputs, moments.outputs))
    return moments.trace * jnp.outer(inputs, outputs)


def allocate_bits(
    params: PyTree,
    quantizers: Sequence[Quantizer],
    bits: float,
    *,
    loss_fn: LossFn,
    batches: Iterable[Any],
    mask: Mask | None = None,
) -> PyTree:
    """Returns a tree of rules for `quantize` or `lab`, which take `bits` a weight on average.

    Each leaf starts with its smallest rule. The budget then goes, one change at a time, to the leaf
    whose Σ d (q - w)² falls most for each bit, with d the diagonal of `quantize`'s curvature. It
    costs one pass over the batches. Layers that are stacked in one leaf get the same rule.

    Args:
        params: As for `quantize`, like `loss_fn`, `batches` and `mask`.
        quantizers: The rules to choose from, such as `multibit` with 2, 3, 4 and 8 bits.
        bits: The most that the quantized leaves may take for each weight, scales included.
        loss_fn: `loss_fn(params, batch)`.
        batches: Calibration data.
        mask: Which leaves will be quantized.
    """
    check_number("bits", bits, lambda number: number > 0, "positive")
    if not isinstance(quantizers, Sequence) or not quantizers:
        raise ValueError(f"`quantizers` must be a list of rules; got {quantizers!r}.")
    data, leaves = read_batches(loss_fn, batches), by_name(params)
    plans = [plan(params, rule, mask, lambda p: loss_fn(p, data[0])) for rule in quantizers]
    calibration = Calibration(params, loss_fn, data, plans[0])
    wanted = [(path, m) for path, sizes in calibration.sizes.items() for m in range(sizes[0])]
    moments = calibration.moments(wanted, (0, 0), lambda: None)

    sizes, errors = dict[tuple[Path, int], int](), dict[tuple[Path, int], float]()
    for path, choice in plans[0].items():
        w = finite_weights(choice, leaves[path])
        d = jnp.ones_like(w)
        if path in calibration.sizes:
            matrices = [_diagonal(moments[path, m]) for m in range(calibration.sizes[path][0])]
            d = layout_of(choice.leaf).from_matrices(jnp.stack(matrices), w.shape)
        for option, (rule, groups, _) in enumerate(each[path] for each in plans):
            grid = fit(rule, groups, w.dtype, w, d, None)
            scale_bytes = sum(x.nbytes for x in jax.tree.leaves(grids.Scales.of(grid)))
            sizes[path, option] = bits_for(grid.alphabet()) * w.size + 8 * scale_bytes
            errors[path, option] = float(
                jnp.sum(d * (grids.project(grid, groups, w, w.dtype) - w) ** 2)
            )

    options = range(len(quantizers))
    chosen = {
        path: min(options, key=lambda i: (sizes[path, i], errors[path, i])) for path in plans[0]
    }
    count = sum(math.prod(choice.leaf.shape) for choice in plans[0].values())
    spare = bits * count - sum(sizes[pair] for pair in chosen.items())
    if spare < 0:
        raise ValueError(
            f"`bits` must be at least {bits - spare / count:.4g}, for the smallest rules."
        )
    while True:
        changes = [
            ((errors[path, chosen[path]] - errors[path, option]) / extra, extra, path, option)
            for path, option in itertools.product(chosen, options)
            if 0 < (extra := sizes[path, option] - sizes[path, chosen[path]]) <= spare
        ]
        if not changes or max(changes)[0] <= 0:
            return map_with_paths(lambda path, _: quantizers[chosen.get(path, 0)], params)
        _, extra, path, chosen_option = max(changes)
        chosen[path], spare = chosen_option, spare - extra
