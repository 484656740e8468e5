"""One run of an experiment: its data, its arms, and the folder that lets it resume."""

import dataclasses
import hashlib
import itertools
import json
import math
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from _lossax.io.files import atomic_write
from _lossax.io.fingerprints import check_same_run, fingerprint

from ..data import datasets
from ..errors import UsageError
from ..models.tasks import Task
from . import cluster, storage, training
from .report import Report
from .training import Plan, Result, State

FORMAT_VERSION = 1
MISSING = object()  # What an arm gives if it cannot run here, as when a peer is not installed.


class Run:
    """What an experiment works with.

    Attributes:
        report: Where its tables and figures go.
        out: Its folder. Arms and checkpoints lie in ``out/state``.
        seed: The first seed.
        devices: Those that each batch is split over; ``None`` means all.
    """

    def __init__(
        self,
        report: Report,
        out: Path,
        *,
        seed: int = 0,
        data_dir: Path | None = None,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        self.report, self.out, self.seed = report, out, seed
        self._data_dir, self.devices = data_dir, devices
        self._state = out / "state"
        self._settings = self._state / "settings.json"
        self._remedy = f"Choose another --out, or delete {self._state} to start again."
        self._names: set[str] = set()

    def images(self, name: str) -> datasets.Images:
        """Loads an image set; see `datasets.load_images`."""
        images = datasets.load_images(name, self._data_dir)
        self._pin_data(f"data of {name}", images)
        return images

    def text(self, name: str, *, words: bool = False) -> datasets.Text:
        """Loads a text; see `datasets.load_text`."""
        text = datasets.load_text(name, self._data_dir, words=words)
        self._pin_data(f"data of {name} by {'word' if words else 'character'}", text)
        return text

    def file(self, name: str, suffix: str) -> Path | None:
        """Finds a data file that the experiment reads itself; ``None`` when tracing on blanks."""
        path = datasets.find_file(name, suffix, self._data_dir)
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(2**24), b"")
            self._pin({f"file {name}{suffix}": fingerprint(blocks)})
        return path

    def seeds(self, count: int) -> range:
        """The seeds of ``count`` repeats."""
        return range(self.seed, self.seed + count)

    def arm(self, name: str, compute: Callable[[Path], Any]) -> Any:
        """Returns ``compute(checkpoint_dir)`` as `storage.plain` data, unless it is stored already.

        A name stands for one computation, so it may be used once in a run. `MISSING` is not
        stored, and comes back as ``None``.
        """
        self._claim(name)
        self._pin({})
        # A hash, because names hold any character and some file systems ignore case.
        folder = self._state / hashlib.sha256(name.encode()).hexdigest()[:16]
        path = folder.with_suffix(".msgpack")
        if path.exists():
            self._say(f"{name}: done before")
            return storage.read(path)
        started = time.perf_counter()
        if (computed := compute(folder)) is MISSING:
            return None
        value = storage.plain(computed)
        storage.write(path, value)
        if jax.process_index() == 0 and folder.exists():
            shutil.rmtree(folder)
        self._say(f"{name}: {time.perf_counter() - started:.1f} s")
        return value

    def train(
        self, name: str, task: Task, plan: Plan, keep: Callable[[State], Any] | None = None
    ) -> Result:
        """Trains as an arm. ``keep`` maps the final state to the result's ``kept``."""

        def compute(folder: Path) -> dict[str, Any]:
            options: dict[str, Any] = {"checkpoint_dir": folder, "devices": self.devices}
            options["must_stop"] = must_stop
            return vars(training.train(task, plan, keep=keep, label=name, **options))

        with cluster.deferred_termination() as must_stop:
            result = Result(**self.arm(name, compute))
        scalars = [key for key, value in result.history[-1].items() if np.isscalar(value)]
        history = {key: result.column(key) for key in scalars}
        self.report.arms[name] = {"diverged": result.diverged, "history": history}
        if result.diverged:
            self._say(f"{name}: diverged in epoch {result.history[-1]['epoch']}")
        return result

    def repeat(self, name: str, task: Task, plan: Plan, count: int, **options: Any) -> list[Result]:
        """Trains one plan with each of ``count`` seeds."""
        plans = [dataclasses.replace(plan, seed=seed) for seed in self.seeds(count)]
        return [self.train(f"{name}, seed {p.seed}", task, p, **options) for p in plans]

    def tune(
        self, name: str, task: Task, plan: Plan, grid: Sequence[dict[str, float]], by: str
    ) -> tuple[Plan, Result]:
        """Returns the plan with the entry of ``grid`` that ends lowest in ``by``, and its run."""
        if by.startswith("test"):
            raise ValueError(f"Tune by a training or validation figure, not by {by!r}.")
        trials = []
        for hyper in grid:
            trial = dataclasses.replace(plan, hyper={**plan.hyper, **hyper}, seed=self.seed)
            setting = ", ".join(f"{key} {value:g}" for key, value in hyper.items())
            trials.append((trial, self.train(f"{name}, {setting}", task, trial)))
        return min(trials, key=lambda trial: np.nan_to_num(trial[1].final(by), nan=math.inf))

    def _claim(self, name: str) -> None:
        if name in self._names:
            raise ValueError(f"The arm name {name!r} is used twice; give each arm its own.")
        self._names.add(name)

    def _pin_data(self, name: str, data: datasets.Images | datasets.Text) -> None:
        facts = {f"whole {name}": fingerprint(data)}
        if name in self._pinned():
            facts[name] = _version_1_digest(data)
        self._pin(facts)

    def _pinned(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._settings.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            raise UsageError(f"{self._settings} is damaged. {self._remedy}") from None

    def _pin(self, facts: dict[str, Any]) -> None:
        """Records the settings and ``facts``, or refuses a folder that holds others."""
        facts = {"format version": FORMAT_VERSION, "experiment": self.report.title} | facts
        facts = json.loads(json.dumps(facts | self.report.settings))
        known = self._pinned()
        try:
            check_same_run(known, facts, self.out, self._remedy)
        except ValueError as error:
            if any(entry != self._settings for entry in self._state.iterdir()):
                raise UsageError(str(error)) from None
            known = {}  # There is no work to lose.
        if jax.process_index() == 0 and known != known | facts:
            with atomic_write(self._settings) as file:
                file.write(json.dumps(known | facts, indent=1).encode())

    def _say(self, message: str) -> None:
        if jax.process_index() == 0:
            print(message, file=sys.stderr, flush=True)


class TraceRun(Run):
    """Traces each training arm, and reports it as diverged. It computes and writes nothing.

    Its data are those of the run ``real``, or without one, blanks of the published sizes.
    """

    def __init__(self, report: Report, out: Path, *, seed: int = 0, real: Run | None = None):
        super().__init__(report, out, seed=seed)
        self._real = real

    def images(self, name: str) -> datasets.Images:
        return self._real.images(name) if self._real else datasets.blank_images(name)

    def text(self, name: str, *, words: bool = False) -> datasets.Text:
        if self._real:
            return self._real.text(name, words=words)
        return datasets.blank_text(words=words)

    def file(self, name: str, suffix: str) -> Path | None:
        return self._real.file(name, suffix) if self._real else None

    def arm(self, name: str, compute: Callable[[Path], Any]) -> Any:
        raise TypeError(f"The arm {name!r} cannot be traced; give its experiment a `trace`.")

    def train(
        self, name: str, task: Task, plan: Plan, keep: Callable[[State], Any] | None = None
    ) -> Result:
        self._claim(name)
        training.trace(task, plan)
        return Result([{"epoch": 0, "step": 0, "seconds": 0.0}], diverged=True)


def _version_1_digest(data: datasets.Images | datasets.Text) -> str:
    """What the first release kept of the data: the CRC-32 of a text, or of the first images."""
    if isinstance(data, datasets.Images):
        parts: Iterable[Any] = vars(data.head(10_000, 1000)).values()
    else:
        padded = f"U{max(map(len, data.vocabulary))}"
        parts = itertools.chain(data[:3], (np.array(word, padded) for word in data.vocabulary))
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(np.ascontiguousarray(part).tobytes(), checksum)
    return f"{checksum:08x}"
