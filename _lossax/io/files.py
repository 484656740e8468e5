"""Local and remote paths, writes that are whole or absent, and a lock for runs that resume."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import jax

PathLike: TypeAlias = str | os.PathLike[str]

_SCHEMES = ("gs", "s3", "az", "hf")  # Those of `etils.epath`.
# `pathlib` turns "gs://a" into "gs:/a", so one slash counts. One letter is a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.IGNORECASE | re.DOTALL)


def as_path(path: PathLike) -> Any:
    """Returns a `pathlib.Path`, or for a URL such as ``gs://bucket/file`` an `etils.epath.Path`."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path).expanduser()
    if url[1].lower() not in _SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
        raise ValueError(f"{path} cannot be opened: pass a local path, or one on {known}.")
    from etils import epath

    return epath.Path(f"{url[1].lower()}://{url[2]}")


def local_path(path: PathLike, argument: str) -> Path:
    """Returns the path, or raises a ``ValueError`` that names ``argument`` if it is a URL."""
    if _URL.fullmatch(os.fspath(path)):
        raise ValueError(
            f"{argument} must be on a file system, not at the URL {path}. Pass a local path, or "
            "mount the bucket."
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yields a binary file that replaces ``path`` once the block ends without an error."""
    target = as_path(path)
    if local := isinstance(target, Path):
        target = target.resolve()  # Write through a symbolic link rather than replace it.
    # A rename is atomic only within one file system, so the draft lies beside its target.
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        if local:
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        else:
            with tempfile.TemporaryFile() as file:  # An upload cannot seek, as `zipfile` does.
                yield file
                file.seek(0)
                with draft.open("wb") as upload:
                    shutil.copyfileobj(file, upload)
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def lock(path: PathLike, argument: str, *, folder: bool) -> Iterator[Path]:
    """Yields the local path of a run's folder or file, and keeps other runs out of it meanwhile.

    The operating system frees the lock when its process ends, however it ends. In a job of several
    processes only the first writes, so only the first locks.

    Args:
        path: What the run resumes from. A URL is refused, since a bucket has no locks.
        argument: The user's name for it, such as "`checkpoint_dir`".
        folder: Whether it is a folder, which holds its lock file. A file has it alongside.

    Raises:
        ValueError: If another run holds the lock.
    """
    import filelock

    path = local_path(path, argument)
    if jax.process_index():
        yield path
        return
    real = path.resolve()
    marker = real / ".lock" if folder else real.with_name(f".{real.name}.lock")
    marker.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(marker).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(
            f"{path} is in use by another run. Wait for that one to end, or pass another "
            f"{argument}."
        ) from None
    with held:
        yield path
