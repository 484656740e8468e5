import html
import json
import re

import numpy as np
import pytest

from benchmarks.harness.report import Report, spread

AWKWARD = '<script>alert("x")</script> [bold] & {{ 1 + 1 }}'


@pytest.fixture
def report():
    report = Report("name", AWKWARD, {"dataset": AWKWARD})
    report.table(AWKWARD, [{"arm": AWKWARD, "loss": np.float32(0.5)}, {"loss": float("nan")}])
    with report.figure("line", AWKWARD) as ax:
        ax.plot([0, 1])
    return report


def test_page_is_self_contained_and_keeps_text_as_text(report, tmp_path):
    report.write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert html.unescape(page).count(AWKWARD) == 6
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"]


def test_a_figure_named_after_a_path_stays_in_the_folder(tmp_path):
    with (report := Report("name", "", {})).figure("curves-/../../data/set", ""):
        pass
    report.write(tmp_path / "out")
    assert [path.parent.name for path in tmp_path.rglob("*.png")] == ["out"]


def test_results_are_strict_json(report, tmp_path):
    report.write(tmp_path)
    results = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert results["figures"][AWKWARD] == [{"arm": AWKWARD, "loss": 0.5}, {"loss": None}]
    assert results["format_version"] == 1
    assert "jax" in results["versions"]


def test_terminal_keeps_text_as_text(report, capsys):
    report.show()
    assert capsys.readouterr().out.count(AWKWARD) == 2


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1.5], "1.5"),
        ([1, 2, 3], "2 ± 1"),
        ([1, 3, np.nan], "2 ± 1.4 (1 of 3 diverged)"),
        ([np.nan], "diverged"),
    ],
)
def test_spread(values, text):
    assert str(spread(values)) == text
