"""Settings shared by the tests and the doctests."""

import importlib.metadata
import os
from pathlib import Path

import hypothesis
import jax
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# The tests spend their time compiling tiny programs, which these make several times quicker. XLA's
# own passes still run. Later releases lack the second flag, and abort on it.
QUICK = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets; tests that need it are skipped without it."""
    folder = Path(os.environ.get("LOSSAX_DATA_DIR", Path(__file__).parent / "../shared/data"))
    if not (folder / "mnist.npz").exists():
        pytest.skip("set LOSSAX_DATA_DIR to a folder with mnist.npz")
    return folder
