"""The experiments. Each public module below is one: `lab/mlp.py` is ``lab-mlp``.

A module has a docstring whose first line says what it shows; ``SCALES``, which maps ``"smoke"``,
``"small"`` and ``"paper"`` to a frozen dataclass of settings; and ``main(run, settings)``. One
that computes outside `Run.train` also has ``trace(run, settings)``, to do so on shapes alone.
"""

import importlib
import pkgutil
import re
from types import ModuleType

from ..errors import UsageError


def _modules() -> dict[str, str]:
    found = (m.name for m in pkgutil.walk_packages(__path__, f"{__name__}.") if not m.ispkg)
    paths = (module.removeprefix(__name__) for module in found)
    return {re.sub("[._]", "-", path[1:]): path for path in paths if "._" not in path}


def names() -> list[str]:
    """Every experiment's name."""
    return sorted(_modules())


def load(name: str) -> ModuleType:
    """Imports an experiment."""
    if name not in names():
        raise UsageError(f"Unknown experiment {name!r}: choose one of {', '.join(names())}.")
    return importlib.import_module(_modules()[name], __name__)


def summary(module: ModuleType) -> str:
    """What an experiment shows, in one line."""
    return (module.__doc__ or "").partition("\n")[0]
