"""The `lossax` command. JAX loads inside each subcommand, so that `--help` is quick."""

import contextlib
import dataclasses
import enum
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import experiments
from .errors import Terminated, UsageError
from .harness.settings import override

if TYPE_CHECKING:
    from .harness.report import Report

app = typer.Typer(
    help="Demonstrate, check and time lossax.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # A mistyped option then ends in one line, not in a box.
)

Scale = enum.StrEnum("Scale", ["smoke", "small", "paper"])
Size = enum.StrEnum("Size", ["smoke", "usual", "large"])

Out = Annotated[Path | None, typer.Option(help="Folder for results. [default: under runs/]")]
DataDir = Annotated[Path | None, typer.Option(help="Folder that holds NAME.npz or NAME.txt.")]
Dataset = Annotated[str | None, typer.Option(metavar="NAME", help="The data set to use.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The first seed.")]


@app.command()
def demo(
    out: Out = None, data_dir: DataDir = None, dataset: Dataset = None, seed: Seed = 0
) -> None:
    """Run all four methods, on embedded digits by default."""
    from .demo import run_demo

    with _own(out or Path("runs/demo")) as out:
        _finish(run_demo(dataset or "digits", data_dir, seed), out)


@app.command("list")
def list_experiments() -> None:
    """Name the experiments."""
    for name in experiments.names():
        print(f"{name:24}{experiments.summary(experiments.load(name))}")


@app.command()
def run(
    name: Annotated[str, typer.Argument(help="One of `lossax list`.")],
    scale: Annotated[Scale, typer.Option(help="Seconds, minutes, or as published.")] = Scale.small,
    out: Out = None,
    data_dir: DataDir = None,
    dataset: Dataset = None,
    seed: Seed = 0,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Override a setting.")
    ] = None,
    trace: Annotated[
        bool, typer.Option("--trace", help="Only trace it, with no data, and show its settings.")
    ] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join a multi-host job; see docs/scaling.md.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show the traceback of a failure with your settings.")
    ] = False,
) -> None:
    """Run an experiment on all devices. The same command resumes it."""
    if distributed:  # Before anything touches a device.
        from .harness import cluster

        cluster.join()
    module = experiments.load(name)
    changes = _assignments(module.SCALES[scale], dataset, assignments or [])
    settings = override(module.SCALES[scale], changes)
    from .harness.report import Report
    from .harness.run import Run, TraceRun

    facts = {"scale": str(scale), "seed": seed} | dataclasses.asdict(settings)
    folder = out or Path("runs", f"{name}-{scale}")

    def rehearse(real: Run | None) -> None:
        tracing = TraceRun(Report(name, "", facts), folder, seed=seed, real=real)
        getattr(module, "trace", module.main)(tracing, settings)

    with _blaming(name, [] if debug else changes):
        if trace:
            rehearse(None)
            print(f"{name} traces with", *(f"{key} = {facts[key]}" for key in facts), sep="\n  ")
            return
        with _own(folder) as out:
            report = Report(name, experiments.summary(module), facts)
            real = Run(report, out, seed=seed, data_dir=data_dir)
            rehearse(real)  # The last arm's missing data or unfit size is found before the first.
            module.main(real, settings)
            if not any(report.tables.values()):
                raise UsageError(f"{name} has nothing to run with {' '.join(changes)}.")
            _finish(report, out)


@app.command()
def speed(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Prefixes such as lab or rbm/epoch. [default: all]")
    ] = None,
    size: Annotated[Size, typer.Option(help="Large is ten times the usual work.")] = Size.usual,
    out: Out = None,
    data_dir: DataDir = None,
) -> None:
    """Time lossax beside its peers. Leave the machine otherwise idle."""
    # JAX would take most of a GPU's memory, leaving none for the peers' processes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from .harness.report import Report
    from .speed import Bench, select

    # A persistent cache would hide compilation from the first call's time.
    jax.config.update("jax_enable_compilation_cache", size == Size.smoke)
    report = Report("speed", "Median times, side by side in one run.", {"size": str(size)})
    chosen = select(cases or ())
    with _own(out or Path("runs/speed")) as out:
        for name, case in chosen.items():
            print(f"timing {name}", file=sys.stderr, flush=True)
            case(bench := Bench(size, data_dir))
            report.table(name, bench.rows)
            report.write(out)  # An interrupted run keeps the cases that it finished.
        _finish(report, out)


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(help="A Llama: its folder, or its name on the hub.")],
    text: Annotated[Path, typer.Option(help="UTF-8 text like that which the model will read.")],
    out: Annotated[Path, typer.Option(help="The GGUF file to write.")],
    kind: Annotated[
        str, typer.Option("--type", help="Q8_0, Q4_0, Q4_1, TQ2_0, TQ1_0 or Q1_0.")
    ] = "Q4_0",
    tokens: Annotated[int, typer.Option(min=8, help="How many tokens calibrate it.")] = 8192,
) -> None:
    """Quantize a pretrained model under its loss's curvature, for llama.cpp."""
    from .quantize import run_quantize

    print(run_quantize(model, kind, text, out, tokens))


@app.command()
def download(name: str) -> None:
    """Fetch a data set through tensorflow-datasets, or OWNER/MODEL from the Hugging Face hub."""
    from .data import features, tfds
    from .models import pretrained

    if name.startswith("timm/"):
        features.extractor(name.removeprefix("timm/"))
        print(f"{name} is in the hub's cache")
    elif "/" in name:
        print(f"{name} is in {pretrained.folder(name)}")
    else:
        tfds.download(name)
        print(f"{name} is in {tfds.cache_dir()}")


def main() -> None:
    """Runs the command line, and reports a fault of the user's in one line."""
    if sys.argv[1:2] in (["demo"], ["run"], ["speed"]):
        # A cluster's nodes often have no network, and would wait for the hub until it times out.
        os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        app(prog_name="lossax")
    except Terminated as stop:
        print(f"lossax: {stop}. The same command resumes it.", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except Exception as error:
        if (line := _explanation(error)) is None:
            raise
        sys.exit(f"lossax: {' '.join(line.split())}")


def _explanation(error: Exception) -> str | None:
    """Returns what to tell the user, or `None` if the fault may be ours."""
    if isinstance(error, UsageError | ModuleNotFoundError):
        return str(error)
    # XLA and TensorStore report a lack of memory and of disk space under this one name.
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        cause = str(error).partition("\n")[0][:200]
        return f"Out of memory or disk space ({cause}): free some, or choose smaller sizes."
    if isinstance(error, OSError):
        return f"Cannot read or write a file ({error}): mend that, and repeat the command."
    return None


@contextlib.contextmanager
def _blaming(name: str, changes: list[str]) -> Iterator[None]:
    """Puts a failure down to the user's changes, if there are any: the scales are tested."""
    try:
        yield
    except Exception as error:
        if not changes or _explanation(error):
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UsageError(
            f"{name} fails with {' '.join(changes)} ({cause}). Change that, or add --debug to "
            "see where."
        ) from None


def _assignments(settings: Any, dataset: str | None, assignments: list[str]) -> list[str]:
    if dataset is None:
        return assignments
    return [f"{'datasets' if hasattr(settings, 'datasets') else 'dataset'}={dataset}", *assignments]


@contextlib.contextmanager
def _own(out: Path) -> Iterator[Path]:
    """Locks the folder, and so fails before the work if the results cannot be kept there."""
    from _lossax.io.files import lock

    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(lock(out, "--out", folder=True))
        except ValueError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {out} ({error}): choose another --out.") from None
        yield folder


def _finish(report: "Report", out: Path) -> None:
    import jax

    if jax.process_index() == 0:
        report.write(out)
        report.show()
        print(f"Wrote {out / 'report.html'} and {out / 'results.json'}")
