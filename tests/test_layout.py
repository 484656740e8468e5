"""The rules of the source tree that `docs/development.md` states."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOPS = "_lossax", "lab_jax", "kbfgs_jax", "rbm_jax", "landscape_jax", "benchmarks"
FILES = [file.relative_to(ROOT) for top in TOPS for file in (ROOT / top).rglob("*.py")]
FOLDERS = {file.parent for file in FILES}


def test_every_folder_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {name.removeprefix("lossax_") for name in listed} == {".".join(x.parts) for x in FOLDERS}


def test_no_folder_holds_more_than_twelve_modules():
    modules = [file.parent for file in FILES if file.name != "__init__.py"]
    assert [folder for folder in FOLDERS if modules.count(folder) > 12] == []


def test_only_the_jaxpr_package_touches_jaxs_internals():
    internal = lambda text: "jax.extend" in text or "from jax._src" in text
    users = {file.parent for file in FILES if internal((ROOT / file).read_text("utf-8"))}
    assert users == {Path("_lossax/jaxpr")}
