"""A dense kernel's gradient as a sum of outer products, ∇W = UᵀV.

The rows of U and V are the inputs and output gradients of the layer's calls, or the reverse where
a call uses the kernel transposed, as a derivative in reverse mode does.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import model
from _lossax.model.products import Dense
from kbfgs_jax._src.full_batch.vectors import replicate


def _is_transposed(use: model.KernelUse, shape: tuple[int, ...]) -> bool | None:
    """Whether a call's inputs meet the kernel's columns; `None` unless it uses the whole matrix."""
    if len(shape) != 2 or use.call.loops or not isinstance(use.call.product, Dense):
        return None
    down, across = np.arange(shape[0])[None] * shape[1], np.arange(shape[1])[None]
    for transposed, (inputs, outputs) in enumerate([(down, across), (across, down)]):
        if np.array_equal(use.inputs, inputs) and np.array_equal(use.outputs, outputs):
            return bool(transposed)
    return None


def dense_kernels(trace: model.Trace, leaves: Sequence[jax.Array]) -> list[int]:
    """Returns the places of the matrices that are used whole in every product."""
    return [
        place
        for place, (leaf, uses) in enumerate(zip(leaves, trace.uses, strict=True))
        if uses and all(_is_transposed(use, leaf.shape) is not None for use in uses)
    ]


def outer_factors(
    trace: model.Trace, leaves: Sequence[jax.Array], places: Sequence[int]
) -> tuple[dict[int, tuple[jax.Array, jax.Array]], list[jax.Array]]:
    """Returns U and V for each of some dense kernels, and the gradient by every leaf."""
    calls = list(dict.fromkeys(use.call for place in places for use in trace.uses[place]))
    _, activations, gradients = model.capture(trace, leaves, calls, by_leaves=True)
    seen = dict(zip(calls, activations, strict=True))

    def rows(use: model.KernelUse, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        call = use.call
        inputs = call.product.rows(replicate(seen[call].data))[0]
        outputs = replicate(seen[call].gradient).transpose(call.row_axes + call.kept_axes)
        outputs = outputs.reshape(call.rows, -1)
        return (outputs, inputs) if _is_transposed(use, shape) else (inputs, outputs)

    factors = {}
    for place in places:
        left, right = zip(*(rows(u, leaves[place].shape) for u in trace.uses[place]), strict=True)
        factors[place] = jnp.concatenate(left), jnp.concatenate(right)
    return factors, gradients
