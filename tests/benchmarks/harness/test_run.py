import dataclasses
import os
import signal
import tracemalloc

import numpy as np
import optax
import pytest

from benchmarks.errors import Terminated, UsageError
from benchmarks.harness import storage
from benchmarks.harness.run import MISSING
from tests.benchmarks.helpers import PLAN, losses, new_run, small_task


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fatal", range(8))
def test_a_run_killed_at_any_write_resumes_to_the_unbroken_result(tmp_path, monkeypatch, fatal):
    keep = lambda state: state.params["Dense_0"]["kernel"]
    unbroken = new_run(tmp_path / "unbroken").train("arm", small_task(), PLAN, keep)
    monkeypatch.setattr(storage, "CHECKPOINT_SECONDS", 0)
    renames = []

    def dying(rename):
        # Every write of ours and of Orbax's takes effect by a rename.
        def wrapped(*args, **kwargs):
            renames.append(args)
            if len(renames) > fatal:
                raise Killed
            return rename(*args, **kwargs)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", dying(os.replace))
        patch.setattr(os, "rename", dying(os.rename))
        with pytest.raises(Killed):
            new_run(tmp_path / "broken").train("arm", small_task(), PLAN, keep)
    resumed = new_run(tmp_path / "broken").train("arm", small_task(), PLAN, keep)
    np.testing.assert_array_equal(losses(resumed), losses(unbroken))
    np.testing.assert_array_equal(resumed.kept, unbroken.kept)


def test_an_arm_that_could_not_run_is_tried_again(tmp_path):
    assert new_run(tmp_path).arm("peer", lambda _: MISSING) is None
    assert new_run(tmp_path).arm("peer", lambda _: 3) == 3


def test_resuming_repeats_no_saved_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "CHECKPOINT_SECONDS", 0)
    steps = []

    def probe(state):
        steps.append(int(state.step))
        if len(steps) == 4:
            raise Killed
        return {"seen": np.full(2, len(steps))}

    plan = dataclasses.replace(PLAN, probe=probe)
    with pytest.raises(Killed):
        new_run(tmp_path).train("arm", small_task(), plan)
    for _ in range(2):  # The second time the arm is finished.
        result = new_run(tmp_path).train("arm", small_task(), plan)
    assert steps == [0, 4, 8, 12, 12]
    assert [row["seen"][0] for row in result.history] == [1, 2, 3, 5]


def stopped_after_one_epoch(out, plan):
    def probe(state):
        if state.step:
            signal.raise_signal(signal.SIGTERM)
        return {}

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Terminated, match="after epoch 1"):
        new_run(out).train("arm", small_task(), dataclasses.replace(plan, probe=probe))
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("checkpoint", ["whole", "damaged", "of another state"])
def test_sigterm_saves_and_the_run_ends_as_the_unbroken_one(tmp_path, checkpoint):
    unbroken = new_run(tmp_path / "unbroken").train("arm", small_task(), PLAN)
    older = dataclasses.replace(PLAN, optimizer=optax.adam)
    stopped_after_one_epoch(tmp_path, older if checkpoint == "of another state" else PLAN)
    if checkpoint == "damaged":
        for path in filter(os.path.isfile, tmp_path.glob("state/*/1/state/**/*")):
            path.write_bytes(path.read_bytes()[:-9])
    steps = []
    plan = dataclasses.replace(PLAN, probe=lambda state: steps.append(int(state.step)) or {})
    resumed = new_run(tmp_path).train("arm", small_task(), plan)
    np.testing.assert_array_equal(losses(resumed), losses(unbroken))
    assert steps == ([8, 12] if checkpoint == "whole" else [0, 4, 8, 12])


def test_changed_settings_are_refused_by_name(tmp_path):
    new_run(tmp_path, widths=(1, 2)).arm("arm", lambda _: 1)
    assert new_run(tmp_path, widths=(1, 2)).arm("arm", lambda _: 2) == 1
    with pytest.raises(UsageError, match=r"widths is \[1, 2\], not \[1, 3\]"):
        new_run(tmp_path, widths=(1, 3)).arm("arm", lambda _: 2)


def test_changed_data_is_refused_once_there_is_something_to_resume(tmp_path):
    for content in ("first text", "other text"):
        (tmp_path / "book.txt").write_text(content)
        (run := new_run(tmp_path / "out", tmp_path)).text("book")
    run.arm("arm", lambda _: 1)
    (tmp_path / "book.txt").write_text("third text")
    with pytest.raises(UsageError, match="data of book"):
        new_run(tmp_path / "out", tmp_path).text("book")


@pytest.mark.parametrize("key", ["x_train", "y_train", "x_test", "y_test"])
def test_a_change_in_the_last_example_is_refused(tmp_path, key):
    bits = np.uint8(np.arange(12_000) % 2)
    content = {name: bits.copy() for name in ("y_train", "y_test")}
    content |= {name: bits.reshape(-1, 1, 1).copy() for name in ("x_train", "x_test")}
    np.savez(tmp_path / "set.npz", **content)
    (run := new_run(tmp_path / "out", tmp_path)).images("set")
    run.arm("arm", lambda _: 1)
    content[key][-1] = 0
    np.savez(tmp_path / "set.npz", **content)
    with pytest.raises(UsageError, match="data of set differs"):
        new_run(tmp_path / "out", tmp_path).images("set")


def test_a_file_of_another_kind_is_found_and_pinned(tmp_path):
    with pytest.raises(UsageError, match=r"'genes': give --data-dir .* genes\.fasta"):
        new_run(tmp_path / "out", tmp_path).file("genes", ".fasta")
    (path := tmp_path / "genes.fasta").write_text("ACGT")
    run = new_run(tmp_path / "out", tmp_path)
    assert run.file("genes", ".fasta") == path
    run.arm("arm", lambda _: 1)
    path.write_text("ACGA")
    with pytest.raises(UsageError, match=r"genes\.fasta differs"):
        new_run(tmp_path / "out", tmp_path).file("genes", ".fasta")


def test_one_long_word_does_not_multiply_the_memory_of_a_text(tmp_path):
    (tmp_path / "web.txt").write_text(" ".join(map(str, range(5000))) + " " + "A" * 5000)
    tracemalloc.start()
    new_run(tmp_path / "out", tmp_path).text("web", words=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6  # Padding each word to the longest takes 100 MB.


def test_a_damaged_result_is_named(tmp_path):
    new_run(tmp_path).arm("arm", lambda _: {"values": np.ones(9)})
    [path] = tmp_path.glob("state/*.msgpack")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UsageError, match=f"{path.name} is damaged"):
        new_run(tmp_path).arm("arm", lambda _: 1)


def test_tuning_goes_on_past_a_diverging_arm(tmp_path):
    run = new_run(tmp_path)
    grid = [{"learning_rate": rate} for rate in (1e30, 1e-2, 1e-6)]
    plan, _ = run.tune("arm", small_task(), PLAN, grid, by="batch_loss")
    assert plan.hyper["learning_rate"] == 1e-2
    assert [arm["diverged"] for arm in run.report.arms.values()] == [True, False, False]


def test_tuning_on_the_test_split_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not by 'test_loss'"):
        new_run(tmp_path).tune("arm", small_task(), PLAN, [{}], by="test_loss")
