"""Other libraries' versions of our workloads, each run in an interpreter of its own.

A module here imports its peer inside its functions, which take and return JSON data.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..errors import UsageError

_MISSING = 3  # The exit status of a child whose interpreter lacks the peer.
_CHILD = f"""
import importlib, json, pathlib, sys
module, function, arguments, answer = sys.argv[1:]
try:
    module = importlib.import_module("lossax_benchmarks.peers." + module)
    result = getattr(module, function)(**json.loads(arguments))
except ModuleNotFoundError as error:
    print("no module named", error.name, file=sys.stderr)
    sys.exit({_MISSING})
pathlib.Path(answer).write_text(json.dumps(result))
"""


def call(environment: str, target: str, **arguments: Any) -> Any:
    """Returns ``module.function(**arguments)``, or ``None`` if the peer is not installed.

    Args:
        environment: ``"torch"`` or ``"kfac"``. Its interpreter is the one that the variable
            ``LOSSAX_TORCH_PYTHON`` or ``LOSSAX_KFAC_PYTHON`` names, or else ours.
        target: ``"module.function"`` within this package.
        **arguments: JSON data.
    """
    variable = f"LOSSAX_{environment.upper()}_PYTHON"
    python = shutil.which(os.environ.get(variable, sys.executable))
    if python is None:
        raise UsageError(f"{variable} is not a program: set it to a Python interpreter.")
    package = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as scratch:
        # Copies, because putting our site-packages on the peer's path would replace its libraries.
        shutil.copytree(package, Path(scratch, "lossax_benchmarks"))
        shutil.copytree(package.with_name("_lossax"), Path(scratch, "_lossax"))
        path = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
        answer = Path(scratch, "answer.json")
        child = subprocess.run(
            [python, "-c", _CHILD, *target.split("."), json.dumps(arguments), answer],
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        if child.returncode == _MISSING:
            cause = child.stderr.splitlines()[-1]
            print(f"{target} is left out ({cause}): set {variable}.", file=sys.stderr)
            return None
        if child.returncode:
            raise RuntimeError(f"The peer {target} failed:\n{child.stderr}")
        return json.loads(answer.read_text())
