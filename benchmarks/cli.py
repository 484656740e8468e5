"""The `lossax` command. JAX loads inside each subcommand, so that `--help` is quick."""

import dataclasses
import enum
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import experiments
from .errors import UsageError
from .harness.settings import override

if TYPE_CHECKING:
    from .harness.report import Report

app = typer.Typer(
    help="Demonstrate, check and time lossax.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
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

    out = _writable(out or Path("runs/demo"))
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
) -> None:
    """Run an experiment on all devices. The same command resumes it."""
    if distributed:
        _join_hosts()
    from .harness.report import Report
    from .harness.run import Run, TraceRun

    module = experiments.load(name)
    settings = _settings(module, scale, dataset, assignments or [])
    facts = {"scale": str(scale), "seed": seed} | dataclasses.asdict(settings)
    report = Report(name, experiments.summary(module), facts)
    out = out or Path("runs", f"{name}-{scale}")
    if trace:
        getattr(module, "trace", module.main)(TraceRun(report, out, seed=seed), settings)
        print(f"{name} traces with", *(f"{key} = {facts[key]}" for key in facts), sep="\n  ")
        return
    module.main(Run(report, _writable(out), seed=seed, data_dir=data_dir), settings)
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
    out = _writable(out or Path("runs/speed"))
    report = Report("speed", "Median times, side by side in one run.", {"size": str(size)})
    for name, case in select(cases or ()).items():
        print(f"timing {name}", file=sys.stderr, flush=True)
        case(bench := Bench(size, data_dir))
        report.table(name, bench.rows)
        report.write(out)  # An interrupted run keeps the cases that it finished.
    _finish(report, out)


@app.command()
def download(name: str) -> None:
    """Fetch and decode a data set through tensorflow-datasets."""
    from .data import tfds

    tfds.download(name)
    print(f"{name} is in {tfds.cache_dir()}")


def main() -> None:
    """Runs the command line, and reports a fault of the user's in one line."""
    try:
        app(prog_name="lossax")
    except (UsageError, ModuleNotFoundError) as error:
        sys.exit(f"lossax: {' '.join(str(error).split())}")


def _settings(module: ModuleType, scale: str, dataset: str | None, assignments: list[str]) -> Any:
    settings = module.SCALES[scale]
    if dataset is not None:
        field = "datasets" if hasattr(settings, "datasets") else "dataset"
        assignments = [f"{field}={dataset}", *assignments]
    return override(settings, assignments)


def _writable(out: Path) -> Path:
    """Fails before the work, rather than after it, if the results cannot be kept."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK):
            raise PermissionError("permission denied")
    except OSError as error:
        raise UsageError(f"Cannot write to {out} ({error}): choose another --out.") from None
    return out


def _join_hosts() -> None:
    """Starts JAX's distributed runtime, which finds Slurm, MPI, Kubernetes and TPU jobs itself."""
    import jax

    count, rank = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None, process_id=int(rank) if rank else None
        )
    except ValueError as error:
        raise UsageError(
            f"Cannot join a job ({error}): start under Slurm or MPI, or set "
            "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from None


def _finish(report: "Report", out: Path) -> None:
    import jax

    if jax.process_index() == 0:
        report.write(out)
        report.show()
        print(f"Wrote {out / 'report.html'} and {out / 'results.json'}")
