"""Programs that follow the released manual keep running. A page's examples form one program."""

import runpy
import zipfile
from pathlib import Path

import pytest

with zipfile.ZipFile(Path(__file__).with_name("9bce9a9.zip")) as archive:
    PAGES = [name for name in archive.namelist() if name.endswith(".py")]


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PAGES))
def test_examples_run(page):
    runpy.run_path(page, run_name="example")
