import json
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGES = {"lab_jax", "kbfgs_jax", "rbm_jax", "landscape_jax"}
HEAVY = {"benchmarks", "matplotlib", "plotly", "sklearn", "tensorflow", "tensorflow_datasets"}
PROGRAM = """
import json, sys, jax, optax
settings = dict(jax.config.values)
import {package}
changed = [name for name, value in settings.items() if jax.config.values[name] != value]
print(json.dumps([[name.split(".")[0] for name in sys.modules], changed, len(jax.live_arrays())]))
"""


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_importing_a_package_is_light_and_changes_nothing(package):
    command = [sys.executable, "-c", PROGRAM.format(package=package)]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    loaded, changed, arrays = json.loads(output)
    unwanted = HEAVY | PACKAGES - {package} | (set() if package == "rbm_jax" else {"flax"})
    assert not unwanted & set(loaded)
    assert (changed, arrays) == ([], 0)
