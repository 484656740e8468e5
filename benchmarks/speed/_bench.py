"""What a speed case works with: sizes, the stopwatch, the peers and a table."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import psutil

from .. import peers
from ..harness.timing import Timing, measure

T = TypeVar("T")


class Bench:
    """Times one case at one size.

    Attributes:
        size: ``"smoke"`` (only shows that the case runs), ``"usual"`` or ``"large"`` (about ten
            times the usual work).
        data_dir: Where a case that needs real data looks first.
        rows: The table so far.
    """

    def __init__(self, size: str, data_dir: Path | None = None) -> None:
        self.size, self.data_dir = size, data_dir
        self.rows: list[dict[str, Any]] = []

    def pick(self, smoke: T, usual: T, large: T) -> T:
        """Returns the value for this size."""
        return {"smoke": smoke, "usual": usual, "large": large}[self.size]

    def time(self, function: Callable[..., Any], *args: Any, seconds: float = 1.0) -> Timing:
        """Times ``function(*args)``, waiting for its whole result."""
        call = lambda: jax.block_until_ready(function(*args))
        return measure(call, self.pick(0.0, seconds, seconds), _bytes_in_use)

    def time_steps(
        self, step: Callable[..., T], state: T, *args: Any, seconds: float = 1.0
    ) -> Timing:
        """Times ``state = step(state, *args)``; the step may donate its state."""

        def advance() -> T:
            nonlocal state
            state = step(state, *args)
            return state

        return self.time(advance, seconds=seconds)

    def peer(self, environment: str, target: str, **arguments: Any) -> Timing | None:
        """Runs a function in `peers` that returns a `Timing`; see `peers.call`.

        The function is also given ``device``, as PyTorch names the one that JAX is using.
        """
        if self.size == "smoke":
            return None
        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        answer = peers.call(environment, target, device=device, **arguments)
        return None if answer is None else Timing(*answer)

    def row(
        self, work: str, ours: Timing, others: Mapping[str, Timing | None] = {}, **columns: Any
    ) -> None:
        """Adds our timing, beside each of ``others`` that could be run."""
        base = {
            "work": work,
            "ms": 1e3 * ours.median,
            "range, ms": f"{1e3 * ours.lowest:.4g} to {1e3 * ours.highest:.4g}",
            "first call, s": ours.first,
            "peak MB": None if ours.peak_bytes is None else round(ours.peak_bytes / 1e6),
        }
        beside = [
            {"beside": name, "its ms": 1e3 * other.median, "speed-up": other.median / ours.median}
            if other
            else {"beside": f"{name} (not run)"}
            for name, other in others.items()
        ]
        self.rows += [base | other | columns for other in beside or [{}]]


def _bytes_in_use() -> int:
    """An accelerator reports its own memory; on a CPU the process's resident size stands in."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_in_use"] if stats else psutil.Process().memory_info().rss
