import subprocess
import sys
from pathlib import Path

import pytest

from _lossax.io.files import as_path, atomic_write, lock


def write(path, content, error=None):
    with atomic_write(path) as file:
        file.write(content)
        if error:
            raise error


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "new folder" / "file"
    write(path, b"old")
    with pytest.raises(KeyboardInterrupt):
        write(path, b"new", KeyboardInterrupt)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "target").read_bytes() == b"new"


@pytest.mark.parametrize("url", ["gs://b/f", "s3://b/f", "GS://b/f", Path("gs://b/f")], ids=str)
def test_a_url_is_written_whole_or_not_at_all(bucket, url):
    write(url, b"old")
    with pytest.raises(KeyboardInterrupt):
        write(url, b"lost", KeyboardInterrupt)
    assert as_path(url).read_bytes() == b"old"
    write(url, b"new")
    assert as_path(url).read_bytes() == b"new"
    assert list(bucket) == ["/b/f"]


def test_a_url_that_cannot_be_served_is_refused(bucket):
    with pytest.raises(ValueError, match="pass a local path"):
        write("unknown://b/f", b"")
    with pytest.raises(ValueError, match="`resume` must be on a file system"):
        lock("gs://b/f", "`resume`", folder=False).__enter__()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write("~/file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.parametrize("folder", [True, False])
def test_a_lock_keeps_out_a_second_run_under_any_name(tmp_path, folder):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with lock(tmp_path / "run", "`out`", folder=folder):
        for name in ("run", "link"):
            with pytest.raises(ValueError, match=r"in use by another run.*`out`"):
                lock(tmp_path / name, "`out`", folder=folder).__enter__()
        with lock(tmp_path / "other", "`out`", folder=folder):
            pass
    with lock(tmp_path / "run", "`out`", folder=folder) as path:
        assert path == tmp_path / "run"


def test_a_killed_run_leaves_no_lock(tmp_path):
    program = (
        "import filelock, sys; (x := filelock.FileLock(sys.argv[1])).acquire(); print(); input()"
    )
    command = [sys.executable, "-uc", program, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="in use"):
            lock(tmp_path, "`out`", folder=True).__enter__()
        holder.kill()
    with lock(tmp_path, "`out`", folder=True) as path:
        assert path == tmp_path
