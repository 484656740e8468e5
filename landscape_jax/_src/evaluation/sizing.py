"""Choosing batches and chunks from the shapes in a program."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import psutil

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program
from _lossax.jaxpr.traced import Traced
from _lossax.trees import PyTree
from landscape_jax._src.evaluation.data import Dataset
from landscape_jax._src.evaluation.means import Pass, is_mean_over_examples

# Traces a function whose first argument is the given batch, and returns what `trace` does.
TraceOn: TypeAlias = Callable[[PyTree], tuple[Traced, list[Any]]]

_PASS_BYTES = 2**29  # The live arrays of one pass: enough to fill a device, and little beside it.
_CPU_CHUNK_BYTES = 2**21  # A `vmap` pays on a CPU only while its arrays stay in the cache.
_ACCELERATOR_CHUNK_BYTES = 2**30
_MAX_CHUNK = 64  # A wider one would be mostly padding on a line.


def split(dataset: Dataset, trace_on: TraceOn, heaviest: Program | None = None) -> None:
    """Gives large data a batch size if that changes no value, unless the user has chosen one.

    Args:
        dataset: The data, which stays whole unless the loss is a mean over its examples.
        trace_on: Traces the loss.
        heaviest: The pass over the whole data whose memory counts; by default the loss itself.

    Raises:
        ValueError: If the data can neither be split nor run whole.
    """
    if (count := dataset.unsplit_count) is None:
        return
    traced, consts = trace_on(batch := dataset.first())
    program = heaviest or traced.program
    if (size := batch_size_for(program, count)) is None:
        return
    try:
        part, its_consts = trace_on(dataset.head(few := max(size, 2)))  # One would be broadcast.
        passes = Pass(traced.program, consts, count), Pass(part.program, its_consts, few)
    except (AssertionError, TypeError, ValueError):  # It takes exactly this many examples.
        passes = None
    if passes and is_mean_over_examples(*passes, len(jax.tree.leaves(batch))):
        dataset.batch_size = size
        return
    require_room(
        program,
        "The loss is not plainly a mean over examples, so splitting them could change its value. "
        "Pass fewer examples, or pass `batch_size` to get the mean of its values on batches.",
    )


def batch_size_for(program: Program, count: int) -> int | None:
    """Returns a batch size if one pass over all `count` examples would need much memory."""
    least = min(math.ceil(peak_bytes(program, count) / _PASS_BYTES), count)
    if least < 2:
        return None
    # Equal batches need one compilation rather than two.
    return math.ceil(count / next((n for n in range(least, 2 * least) if count % n == 0), least))


def require_room(program: Program, remedy: str) -> None:
    """Raises a ``ValueError`` if the device's memory cannot hold a pass."""
    if (needed := peak_bytes(program)) > (room := device_bytes()):
        raise ValueError(
            f"One pass over all the data needs about {needed / 1e9:.3g} GB, and there is room for "
            f"{room / 1e9:.3g} GB. {remedy}"
        )


def fits(program: Program) -> bool:
    """Whether a pass is small enough to need no splitting."""
    return peak_bytes(program) <= _PASS_BYTES


def device_bytes() -> int:
    """Returns the memory that a pass may count on: an accelerator's, or half of the host's."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total // 2


def peak_bytes(program: Program, count: int = 1) -> int:
    """Returns the most memory in live arrays at any step, as if nothing were fused.

    With `count`, it takes only arrays that could hold something for each of so many examples.
    """
    rows = [var for var in program.invars if getattr(var.aval, "shape", ())[:1] == (count,)]
    return _peak(program.eqns, count) + (nbytes(rows) if count > 1 else 0)


def chunk_size(program: Program, on_cpu: bool) -> int:
    """Returns how many points to run in one `vmap`."""
    # Over kernels, `vmap` makes a grouped convolution, which is slower than a loop.
    if convolves(program):
        return 1
    results = (var for eqn in jaxpr.all_equations(program.eqns) for var in eqn.outvars)
    budget = _CPU_CHUNK_BYTES if on_cpu else _ACCELERATOR_CHUNK_BYTES
    return min(max(budget // (nbytes([*program.invars, *results]) + 1), 1), _MAX_CHUNK)


def convolves(program: Program) -> bool:
    """Whether a program has a convolution."""
    equations = jaxpr.all_equations(program.eqns)
    return any(eqn.primitive.name == "conv_general_dilated" for eqn in equations)


def _peak(eqns: Sequence[Equation], count: int) -> int:
    made = {var for eqn in eqns for var in eqn.outvars}
    live: set[Any] = set()
    size = peak = 0
    for eqn in reversed(eqns):
        new = {*eqn.outvars, *made.intersection(jaxpr.variables(eqn.invars))} - live
        size += nbytes(new, count)
        peak = max(peak, size + max((_peak(body, count) for body in jaxpr.bodies(eqn)), default=0))
        size -= nbytes(eqn.outvars, count)
        live |= new
    return peak


def nbytes(variables: Iterable[Any], count: int = 1) -> int:
    """Returns the memory in those of some arrays whose size is a multiple of `count`."""
    avals = [var.aval for var in variables if hasattr(var.aval, "dtype")]
    return sum(aval.size * aval.dtype.itemsize for aval in avals if aval.size % count == 0)
