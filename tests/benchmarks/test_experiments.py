import ast
import importlib
import inspect
import json
import math

import jax
import pytest
from matplotlib.figure import Figure

from benchmarks import experiments, speed
from benchmarks.harness import storage
from benchmarks.harness.report import Report, cell_text
from benchmarks.harness.run import TraceRun
from tests.benchmarks.helpers import new_run

# Its map of rates and dampings goes on until training fails.
DIVERGES_ON_PURPOSE = {"kbfgs-sensitivity"}


@pytest.fixture(autouse=True)
def as_users_run_it_but_compiled_quickly():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)  # These runs are mostly compiling.
    with jax.numpy_rank_promotion("allow"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
    jax.clear_caches()


def check_measured(rows, *, may_diverge=False):
    """Each row holds a figure, and no cell stands in for one. Peers need not be installed."""
    assert rows
    for row in rows:
        cells = [cell_text(value) for column, value in row.items() if column != "beside"]
        assert not any("not run" in cell for cell in cells), row
        assert may_diverge or not any("diverged" in cell for cell in cells), row
        numbers = jax.tree.leaves(storage.plain(row))
        assert any(isinstance(x, float) and math.isfinite(x) for x in numbers), row


@pytest.mark.slow
@pytest.mark.parametrize("name", experiments.names())
def test_smoke_runs_and_resumes_without_computing(name, tmp_path, monkeypatch):
    module, run = experiments.load(name), new_run(tmp_path)
    settings = module.SCALES["smoke"]
    rehearsal = TraceRun(Report(name, "", {}), tmp_path, real=run)
    getattr(module, "trace", module.main)(rehearsal, settings)
    module.main(run, settings)
    assert run.report.tables
    for rows in run.report.tables.values():
        check_measured(rows, may_diverge=name in DIVERGES_ON_PURPOSE)
    assert [arm for arm, result in run.report.arms.items() if result["diverged"]] == []

    run.report.write(tmp_path)
    monkeypatch.setattr(storage, "write", lambda *_: pytest.fail("an arm was computed again"))
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    module.main(again := new_run(tmp_path), settings)
    again.report.write(tmp_path / "again")
    first, second = (json.loads(path.read_text()) for path in tmp_path.rglob("results.json"))
    assert first == second


@pytest.mark.slow
@pytest.mark.paper
@pytest.mark.parametrize("name", experiments.names())
def test_paper_scale_traces_and_writes_nothing(name, tmp_path):
    module = experiments.load(name)
    assert set(module.SCALES) == {"smoke", "small", "paper"}
    run = TraceRun(Report(name, "", {}), tmp_path)
    getattr(module, "trace", module.main)(run, module.SCALES["paper"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["lab", "kbfgs", "rbm", "landscape"])
def test_every_public_function_has_a_timing(name):
    package = importlib.import_module(f"{name}_jax")
    modules = {case.partition("/")[0] for case in speed.select()}
    source = "".join(inspect.getsource(getattr(speed, module)) for module in modules)
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    # Only the package's own attributes count: `tx.init` is no timing of `lab_jax.init`.
    used = {node.attr for node in attributes if ast.unparse(node.value) in (f"{name}_jax", "lj")}
    assert {function for function in package.__all__ if function.islower()} - used == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", speed.select())
def test_speed_case_runs(name):
    speed.select()[name](bench := speed.Bench("smoke"))
    check_measured(bench.rows)
    assert all("work" in row for row in bench.rows)
