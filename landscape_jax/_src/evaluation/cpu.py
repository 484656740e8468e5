"""Running several points at once on one CPU device. No other device comes here.

XLA runs a convolution inside a loop on a single core, so each core gets points of its own.
"""

import os

from _lossax.jaxpr import Program
from landscape_jax._src.evaluation import sizing

_MAX_THREADS = 16  # Each pads a chunk of its own, and a line has only 25 points.


def threads(program: Program) -> int:
    """Returns how many points to run at once."""
    if not sizing.convolves(program) or any(eqn.effects for eqn in program.eqns):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    weights = sizing.nbytes(program.invars)
    room = sizing.device_bytes() // 2 // (sizing.peak_bytes(program) + weights + 1)
    return max(min(cores or 1, _MAX_THREADS, room), 1)
