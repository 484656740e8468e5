"""Choosing batches, chunks and threads from the shapes in a program."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

from _lossax.jaxpr import Program, all_equations
from landscape_jax._src.evaluation.means import is_mean_over_examples

_PASS_BYTES = 2**31  # All the intermediates of one pass together. Few are alive at once.
_CACHE_BYTES = 2**21  # One intermediate on a CPU.
_ACCELERATOR_BYTES = 2**30  # A chunk's intermediates, which must be large to fill the device.
_ROWS = 1000  # The fewest examples in a part of a batch without convolutions.
_MAX_CHUNK = 64
_MAX_THREADS = 16


def batch_for_memory(program: Program, count: int) -> int | None:
    """Returns a batch size if one pass over all `count` examples would need much memory."""
    return _even_batch(count, sum(_intermediates(program, count)) / _PASS_BYTES)


def batch_for_cache(
    program: Program, count: int, weight_bytes: int, trace_head: Callable[[int], Program]
) -> int | None:
    """Returns a batch size at which a CPU works within its cache, if that changes no result.

    Args:
        program: A pass over all examples.
        count: Their number.
        weight_bytes: The size of the weights, which are blended anew for each batch.
        trace_head: Returns the pass over the first so many examples.
    """
    sizes = _intermediates(program, count)
    parts, work = max(sizes, default=0) / _CACHE_BYTES, sum(sizes) / (weight_bytes + 1)
    # Each part must outweigh blending the weights, and a dense product needs many rows.
    parts = min(parts, work / 50) if _convolves(program) else min(parts, work / 4, count // _ROWS)
    if (size := _even_batch(count, parts)) is None:
        return None
    try:
        head = trace_head(size)
    except (AssertionError, TypeError, ValueError):  # It takes exactly this many examples.
        return None
    return size if is_mean_over_examples(program, count, head, size) else None


def chunk_size(program: Program, on_cpu: bool) -> int:
    """Returns how many points to run in one `vmap`."""
    # Over kernels, `vmap` makes a grouped convolution, which is slower than a loop.
    if _convolves(program):
        return 1
    budget = _CACHE_BYTES if on_cpu else _ACCELERATOR_BYTES
    return min(max(budget // _footprint(program), 1), _MAX_CHUNK)


def threads(program: Program) -> int:
    """Returns how many points to run at once on one CPU, where a convolution uses a single core."""
    if not _convolves(program) or any(eqn.effects for eqn in program.eqns):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(cores or 1, _MAX_THREADS, 2 * _PASS_BYTES // _footprint(program)), 1)


def _even_batch(count: int, parts: float) -> int | None:
    if (least := math.ceil(parts)) < 2:
        return None
    # Equal batches need one compilation rather than two.
    return math.ceil(count / next((n for n in range(least, 2 * least) if count % n == 0), least))


def _convolves(program: Program) -> bool:
    return any(eqn.primitive.name == "conv_general_dilated" for eqn in all_equations(program.eqns))


def _footprint(program: Program) -> int:
    return sum(_intermediates(program)) + sum(_bytes(program.invars)) + 1


def _intermediates(program: Program, count: int = 1) -> list[int]:
    return _bytes((var for eqn in all_equations(program.eqns) for var in eqn.outvars), count)


def _bytes(variables: Iterable[Any], count: int = 1) -> list[int]:
    """Returns the sizes of the arrays that could hold something for each of `count` examples."""
    avals = [var.aval for var in variables if hasattr(var.aval, "dtype")]
    return [aval.size * aval.dtype.itemsize for aval in avals if aval.size % count == 0]
