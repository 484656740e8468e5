"""The experiments. Each public module here is one, named with hyphens for underscores.

A module has a docstring whose first line says what it shows; ``SCALES``, which maps ``"smoke"``,
``"small"`` and ``"paper"`` to a frozen dataclass of settings; and ``main(run, settings)``. One
that computes outside `Run.train` also has ``trace(run, settings)``, to do so on shapes alone.
"""

import importlib
import pkgutil
from types import ModuleType

from ..errors import UsageError


def names() -> list[str]:
    """Every experiment's name."""
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name.replace("_", "-") for name in modules if not name.startswith("_"))


def load(name: str) -> ModuleType:
    """Imports an experiment."""
    if name not in names():
        raise UsageError(f"Unknown experiment {name!r}: choose one of {', '.join(names())}.")
    return importlib.import_module(f".{name.replace('-', '_')}", __name__)


def summary(module: ModuleType) -> str:
    """What an experiment shows, in one line."""
    return (module.__doc__ or "").partition("\n")[0]
