"""Collects a run's tables and figures, and writes `results.json` and `report.html`."""

import base64
import contextlib
import importlib.metadata
import io
import json
import math
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jinja2
import matplotlib
import numpy as np
import rich.box
import rich.console
import rich.table
import rich.text
from matplotlib.figure import Figure

from _lossax.io.files import atomic_write

from .storage import plain

FORMAT_VERSION = 1

_STYLE: dict[Any, Any] = {
    "font.size": 11,
    "axes.titlesize": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 10,
}


class Spread(NamedTuple):
    """A table cell for repeated runs: mean and sample deviation over those that are finite."""

    mean: float
    deviation: float
    runs: int
    diverged: int

    def __str__(self) -> str:
        if self.diverged == self.runs:
            return "diverged"
        deviation = f" ± {self.deviation:.2g}" if math.isfinite(self.deviation) else ""
        lost = f" ({self.diverged} of {self.runs} diverged)" if self.diverged else ""
        return cell_text(self.mean) + deviation + lost


def spread(values: Iterable[float]) -> Spread:
    """Summarizes one figure over seeds."""
    every = np.array(list(values), float)
    finite = every[np.isfinite(every)]
    return Spread(
        float(finite.mean()) if len(finite) else math.nan,
        float(finite.std(ddof=1)) if len(finite) > 1 else math.nan,
        len(every),
        len(every) - len(finite),
    )


def cell_text(value: Any) -> str:
    """How a table shows a value. ``None`` is not applicable, and NaN a run that diverged."""
    value = value if isinstance(value, Spread) else plain(value)
    if value is None:
        return "-"
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "diverged"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


class Report:
    """The results of one command, in the order in which they were added."""

    def __init__(self, title: str, summary: str, settings: Mapping[str, Any]) -> None:
        self.title, self.summary, self.settings = title, summary, dict(settings)
        self.tables: dict[str, list[dict[str, Any]]] = {}
        self.arms: dict[str, Any] = {}
        self._blocks: list[dict[str, Any]] = []

    def text(self, paragraph: str) -> None:
        """Adds a paragraph."""
        self._blocks.append({"kind": "text", "text": paragraph})

    def table(self, title: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Adds a table whose columns are the rows' keys."""
        self.tables[title] = kept = [dict(row) for row in rows]
        columns = list(dict.fromkeys(key for row in kept for key in row))
        cells = [[cell_text(row.get(column)) for column in columns] for row in kept]
        self._blocks.append({"kind": "table", "title": title, "columns": columns, "rows": cells})

    @contextlib.contextmanager
    def figure(
        self,
        name: str,
        caption: str,
        rows: int = 1,
        columns: int = 1,
        *,
        size: tuple[float, float] = (4.8, 3.6),
        **options: Any,
    ) -> Iterator[Any]:
        """Yields axes of ``size`` inches each, as `Figure.subplots` does, and keeps the picture."""
        with matplotlib.rc_context(_STYLE):
            figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
            yield figure.subplots(rows, columns, **options)
            figure.savefig(png := io.BytesIO(), format="png", dpi=110)
        name = re.sub(r"[^\w .,=-]", "_", name)  # It names a file, and may hold a user's path.
        self._blocks.append(
            {"kind": "figure", "name": name, "caption": caption, "png": png.getvalue()}
        )

    def show(self) -> None:
        """Prints the tables and paragraphs."""
        console = rich.console.Console(markup=False, highlight=False)
        if not console.is_terminal:
            console.width = 160  # A log file has no edge to wrap at.
        for block in self._blocks:
            if block["kind"] == "text":
                console.print(block["text"])
            elif block["kind"] == "table":
                table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
                for column in block["columns"]:
                    table.add_column(column, overflow="fold")
                for row in block["rows"]:
                    table.add_row(*row)
                console.print(rich.text.Text(block["title"], "bold"), table)

    def write(self, folder: Path) -> None:
        """Writes `results.json`, a PNG of each figure, and `report.html`, which embeds them."""
        about = {"settings": self.settings, "versions": versions(), "device": device()}
        results = {"format_version": FORMAT_VERSION, "name": self.title, **about}
        results |= {"figures": self.tables, "arms": self.arms}
        pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        pages.filters["base64"] = lambda data: base64.b64encode(data).decode()
        template = pages.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
        page = template.render(
            title=self.title, summary=self.summary, blocks=self._blocks, about=about
        )
        files = {f"{b['name']}.png": b["png"] for b in self._blocks if b["kind"] == "figure"}
        files["results.json"] = json.dumps(_strict_json(plain(results)), indent=1).encode()
        files["report.html"] = page.encode()
        for name, content in files.items():
            with atomic_write(folder / name) as file:
                file.write(content)


def versions() -> dict[str, str]:
    """The versions that results depend on."""
    found = {"python": platform.python_version()}
    for name in ("lossax", "jax", "jaxlib", "flax", "optax", "numpy"):
        # A bare checkout has no installed lossax.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def device() -> dict[str, Any]:
    """The hardware that JAX runs on."""
    return {
        "platform": jax.default_backend(),
        "kind": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cpu_cores": os.cpu_count(),
    }


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
