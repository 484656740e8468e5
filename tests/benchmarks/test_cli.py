import errno
import json
import os
import sys

import pytest

from _lossax.io.files import lock
from benchmarks import cli, experiments
from benchmarks.harness import training

MLP = "run lab-mlp --scale smoke"


@pytest.fixture
def lossax(monkeypatch, tmp_path):
    """Runs the command in an empty folder, and returns what it passed to `sys.exit`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["lossax", *command.split()])
        with pytest.raises(SystemExit) as leaving:
            cli.main()
        return leaving.value.code

    return run


@pytest.mark.slow
def test_demo_shows_each_method_working(lossax, tmp_path):
    assert lossax("demo --out here") == 0
    figures = json.loads((tmp_path / "here/results.json").read_text())["figures"]
    classifiers, (_, kbfgs), (mean_image, rbm) = figures.values()
    assert all(row["test error, %"] < 5 for row in classifiers)
    assert classifiers[1]["values in each kernel"] == [2, 2, 2]
    # The mean image scores 26 nats, and an exact copy 13.8.
    assert kbfgs["training loss"] < 18
    assert rbm["RMS pixel error"] < mean_image["RMS pixel error"] / 2
    assert (tmp_path / "here/report.html").read_text().count("<img") == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo --dataset nonesuch", "Unknown image data set 'nonesuch': choose one of digits"),
        ("demo --dataset mnist --data-dir .", "holds no mnist.npz: give --data-dir"),
        ("demo --dataset broken --data-dir .", "broken.npz cannot be read"),
        ("demo --data-dir absent", "absent is not a folder"),
        ("demo --out broken.npz", "Cannot write to broken.npz"),
        ("run nonesuch", "Unknown experiment 'nonesuch'"),
        ("run lab-mlp --set nonesuch=1", "Cannot set 'nonesuch=1'"),
        (f"{MLP} --set epochs=0", "Cannot set epochs to '0'"),
        (f"{MLP} --set valid=1500", "Cannot hold out 1500"),
        (f"{MLP} --set methods=", "nothing to run with methods="),
        (f"{MLP} --out gs://bucket/run", "--out must be on a file system"),
        (f"{MLP} --out taken", "taken is in use by another run"),
        ("demo --out taken", "taken is in use by another run"),
        ("run lab-vgg --scale smoke --dataset digits,absent", "Unknown image data set 'absent'"),
        ("run lab-transformer --scale smoke --set width=7", "fails with width=7 (Assert"),
        ("speed nonesuch", "No case starts with 'nonesuch'"),
        ("download nonesuch", "Unknown data set 'nonesuch'"),
        ("download mnist", "`tfds` extra"),
    ],
)
def test_a_fault_is_one_line_before_any_training(lossax, tmp_path, monkeypatch, command, message):
    monkeypatch.setattr(training, "train", lambda *_, **__: pytest.fail("trained"))
    (tmp_path / "broken.npz").write_text("<html>Not found</html>")
    with lock("taken", "--out", folder=True):
        line = lossax(command)  # Python prints a string given to `sys.exit`, and exits with 1.
    assert message in line
    assert "\n" not in line
    assert {path.name for path in tmp_path.iterdir()} <= {"broken.npz", "taken", "runs"}


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "write a file"),
        (MemoryError(), "Out of memory"),
        (RuntimeError("RESOURCE_EXHAUSTED: while allocating\n9 GB"), "Out of memory"),
        (KeyError("ours"), None),
    ],
)
def test_a_lack_of_room_is_one_line_and_our_own_fault_is_not(lossax, monkeypatch, error, message):
    def main(run, settings):
        assert os.environ["HF_HUB_OFFLINE"] == "1"
        raise error

    monkeypatch.setattr(experiments.load("lab-mlp"), "main", main)
    if message:
        assert message in lossax(MLP)
        return
    for command in (MLP, f"{MLP} --set epochs=1 --debug"):
        with pytest.raises(KeyError, match="ours"):
            lossax(command)


def test_list_gives_each_experiment_a_summary(lossax, capsys):
    assert lossax("list") == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert [name for name, _ in lines] == experiments.names()
