"""What commit 9bce9a9 stored must keep opening, whole. `write_fixtures.py` wrote the archive."""

import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

collect_ignore = ["write_fixtures.py"]  # It runs only with that commit's code.


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """Unpacks the files into the working folder, and returns what the release made of them."""
    with zipfile.ZipFile(Path(__file__).with_name("9bce9a9.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"), np.load("expected.npz") as arrays:
        yield arrays
