"""`lossax speed`. Each public module here has ``CASES``, a dict of functions of a `Bench`."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence

from ..errors import UsageError
from ._bench import Bench

__all__ = ["Bench", "select"]


def select(prefixes: Sequence[str] = ()) -> dict[str, Callable[[Bench], None]]:
    """Returns the cases, named ``module/case``, that start with any of the prefixes."""
    modules = [m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")]
    cases = {
        f"{module}/{name}": case
        for module in modules
        for name, case in importlib.import_module(f".{module}", __name__).CASES.items()
    }
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in cases):
            raise UsageError(f"No case starts with {prefix!r}: choose from {', '.join(cases)}.")
    return {name: case for name, case in cases.items() if name.startswith(tuple(prefixes) or "")}
