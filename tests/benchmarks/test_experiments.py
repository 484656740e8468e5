import ast
import importlib
import inspect
import json

import jax
import pytest

from benchmarks import experiments, speed
from benchmarks.harness import training
from benchmarks.harness.report import Report
from benchmarks.harness.run import TraceRun
from tests.benchmarks.helpers import new_run


@pytest.fixture(autouse=True)
def as_users_run_it():
    with jax.numpy_rank_promotion("allow"):
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", experiments.names())
def test_smoke_runs_and_resumes_without_training(name, tmp_path, monkeypatch):
    module, figures = experiments.load(name), []
    for _ in range(2):
        run = new_run(tmp_path)
        module.main(run, module.SCALES["smoke"])
        run.report.write(tmp_path)
        figures.append(json.loads((tmp_path / "results.json").read_text())["figures"])
        monkeypatch.setattr(training, "train", lambda *_, **__: pytest.fail("trained again"))
    assert figures[0] == figures[1]
    assert figures[0]
    assert all(figures[0].values())
    assert not run.report.arms or not all(arm["diverged"] for arm in run.report.arms.values())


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
    source = inspect.getsource(importlib.import_module(f"benchmarks.speed.{name}"))
    used = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    assert {function for function in package.__all__ if function.islower()} <= used


@pytest.mark.parametrize("name", speed.select())
def test_speed_case_runs(name):
    speed.select()[name](bench := speed.Bench("smoke"))
    assert bench.rows
    assert all("work" in row for row in bench.rows)
