"""The stopwatch for us and for the peers. It needs no JAX, so peers can import it."""

import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Timing(NamedTuple):
    """How long a call takes, in seconds."""

    median: float
    lowest: float
    highest: float
    first: float  # The first call, which compiles. It is not among the others.
    peak_bytes: int | None = None  # How far memory in use rose during the first call.


def measure(
    call: Callable[[], Any], seconds: float = 1.0, memory: Callable[[], int] | None = None
) -> Timing:
    """Times ``call``, which must wait for its result, for ``seconds`` and at least three times.

    ``memory`` returns the bytes in use, and is polled while the first call runs.
    """
    readings, done = [memory()] if memory else [], threading.Event()

    def poll() -> None:
        while memory and not done.wait(0.002):
            readings.append(memory())

    watcher = threading.Thread(target=poll)
    watcher.start()
    try:
        first = _once(call)
    finally:
        done.set()
        watcher.join()
    peak = max(*readings, memory()) - readings[0] if memory else None
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(_once(call))
    return Timing(statistics.median(times), min(times), max(times), first, peak)


def _once(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
