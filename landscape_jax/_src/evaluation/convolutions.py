"""An equivalent form of narrow convolutions that a CPU runs faster."""

from typing import Any

import jax
import jax.numpy as jnp

from _lossax import jaxpr
from _lossax.jaxpr import Equation

_CHANNELS_LAST = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)
_WIDE = 32  # With fewer output channels, XLA's kernels fill their vector registers poorly.


def bind_for_cpu(eqn: Equation, operands: list[Any]) -> list[jax.Array]:
    """Applies an equation; a narrow convolution treats neighbouring pixels as more channels."""
    if eqn.primitive.name != "conv_general_dilated" or (pixels := _pixels_at_once(eqn)) == 1:
        return jaxpr.bind(eqn, operands)
    image, kernel = operands
    down, across = eqn.params["window_strides"]
    # Each copy of the kernel lies one stride further right within a wider window.
    margins = [(i * across, (pixels - 1 - i) * across) for i in range(pixels)]
    wide = jnp.concatenate([jnp.pad(kernel, ((0, 0), m, (0, 0), (0, 0))) for m in margins], axis=3)
    (result,) = jaxpr.bind(eqn, [image, wide], window_strides=(down, pixels * across))
    return [result.reshape(*result.shape[:2], -1, kernel.shape[3])]


def _pixels_at_once(eqn: Equation) -> int:
    params = eqn.params
    plain = (
        tuple(params["dimension_numbers"]) == _CHANNELS_LAST
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and params["lhs_dilation"] == params["rhs_dilation"] == (1, 1)
    )
    if not plain:
        return 1
    result: Any = eqn.outvars[0].aval
    width, channels = result.shape[2:]
    return next((n for n in (4, 2) if 0 < n * channels <= _WIDE and width and width % n == 0), 1)
