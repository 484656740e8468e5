import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import cli
from benchmarks.data import datasets
from benchmarks.errors import UsageError
from tests.released.problems import COMMAND


def run(*more):
    cli.app([*COMMAND.split(), "--out", "run", *more], standalone_mode=False)
    return json.loads(Path("run/results.json").read_text())


@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_results_of_the_unbroken_one(capsys):
    with pytest.raises(UsageError, match="epochs is 3, not 4"):
        run("--set", "epochs=4")
    ours, theirs = run(), json.loads(Path("results.json").read_text())
    assert "LAB, seed 0: done before" in capsys.readouterr().err
    assert ours.keys() >= theirs.keys()
    assert ours["format_version"] == theirs["format_version"]
    assert ours["settings"].items() >= theirs["settings"].items()
    for name, arm in theirs["arms"].items():
        for column in ("step", "valid_loss", "test_loss"):
            found = ours["arms"][name]["history"][column]
            np.testing.assert_allclose(found, arm["history"][column], rtol=1e-3)


def test_the_cache_of_decoded_sets_is_read(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    images = datasets.load_images("mnist")
    pixels = np.concatenate([images.train_images, images.test_images])
    assert pixels.shape == (12, 28, 28, 1)
    assert [np.unique(image).item() for image in pixels] == list(range(0, 240, 20))
    assert [*images.train_labels, *images.test_labels] == [0, 1, 2] * 4
