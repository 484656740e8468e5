"""Finding the span at which a picture shows the basin around its centre."""

import math

import numpy as np

from landscape_jax._src.evaluation.objective import Evaluator
from landscape_jax._src.projections.directions import ValueFn
from landscape_jax._src.projections.projection import Projection

_OCTAVES = 16  # Below 2⁻¹⁶ of a filter's norm, a step is lost in float32's rounding.
_BISECTIONS = 5  # They leave half an octave, whose middle is within a fifth of the radius.


def basin_span(value_fn: ValueFn, plane: Projection) -> float:
    """Returns the radius, up to 1, at which the loss has clearly risen from L₀ on all four sides.

    That is a rise of max(|L₀|, 1): the loss doubles, or gains a nat. If half of the rise at radius
    1 is less, that counts instead, so that a loss in small units leaves its plateau out too.
    """
    evaluator = Evaluator(value_fn, plane, None, {})
    losses = lambda points: evaluator(points)[evaluator.names[0]]
    if not math.isfinite(centre := losses(np.zeros((1, 2))).item()):
        raise ValueError(f"`value_fn(params)` is {centre}, so there is no basin to find.")

    def rise(radius: float) -> float:
        sides = losses(radius * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]))
        return np.where(np.isfinite(sides), sides, np.inf).min() - centre

    if (target := min(max(abs(centre), 1), rise(1) / 2)) <= 0:
        return 1.0
    low, high = -float(_OCTAVES), 0.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if rise(2**middle) < target else (low, middle)
    return float(f"{2 ** ((low + high) / 2):.2g}")
