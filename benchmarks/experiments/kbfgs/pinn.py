"""How fast does `full_batch` solve four PDEs, beside L-BFGS, SOAP, Broyden and Gauss-Newton?"""

import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import kbfgs_jax

from ...errors import UsageError
from ...harness import plots
from ...harness.run import MISSING, Run
from ...models import pdes
from ...peers import pinn as peers

OURS = "full_batch"
RIVALS = ("L-BFGS", "SOAP", "self-scaled Broyden")
OPTIMIZERS = (OURS, *RIVALS, "Gauss-Newton")
_CHECKPOINTS = 50

Phases: TypeAlias = list[tuple[peers.Solver, float]]  # Each with the share of time at its end.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    problems: tuple[str, ...] = tuple(pdes.PROBLEMS)
    optimizers: tuple[str, ...] = OPTIMIZERS
    widths: tuple[int, ...] = (20, 20, 20, 20)
    points: int = 4000
    seconds: float = 600.0  # For each run, without compiling and without measuring errors.
    trial: float = 0.25  # The share of `seconds` for which each setting of a peer is tried.
    goal: float = 0.0  # A run ends early at this error.
    clock: Literal["wall", "cpu"] = "wall"
    soap_rates: tuple[float, ...] = (3e-3, 1e-2, 3e-2)
    adam_shares: tuple[float, ...] = (0.0, 0.15)  # Of the time, before L-BFGS and Broyden.


SCALES = {
    "smoke": Settings(
        problems=("Burgers",), optimizers=(OURS,), widths=(3,), points=16, seconds=0.02
    ),
    "small": Settings(widths=(16, 16, 16), points=1500, seconds=20.0, trial=0.2),
    "paper": Settings(),
}


def _candidates(name: str, terms: Any, layers: Any, settings: Settings) -> dict[str, Phases]:
    """Returns the settings of an optimizer that are tried, by their description."""

    def after_adam(solver: peers.Solver) -> dict[str, Phases]:
        return {
            f"Adam for {share:.0%}": [(peers.adam(terms), share)] * (share > 0) + [(solver, 1.0)]
            for share in settings.adam_shares
        }

    match name:
        case "full_batch":
            return {"untuned": [(peers.searching(terms, kbfgs_jax.full_batch()), 1.0)]}
        case "L-BFGS":
            return after_adam(peers.searching(terms, optax.lbfgs(memory_size=50)))
        case "SOAP":
            return {f"rate {r:g}": [(peers.soap(terms, r), 1.0)] for r in settings.soap_rates}
        case "self-scaled Broyden":
            installed = importlib.util.find_spec("ssbroyden_optimistix")
            return after_adam(peers.self_scaled_broyden(terms, layers)) if installed else {}
    return {"Nielsen's rule": [(peers.gauss_newton(terms, layers), 1.0)]}


def _solve(phases: Phases, layers: Any, error: Callable, seconds: float, s: Settings) -> dict:
    """Runs the phases in turn, and notes the error at even intervals of the time in steps."""
    clock = time.process_time if s.clock == "cpu" else time.perf_counter
    spent, compiling, steps, history = 0.0, 0.0, 0, [(0.0, float(error(layers)))]
    layers = jax.tree.map(lambda leaf: leaf.copy(), layers)
    for solver, share in phases:
        state, started = solver.init(layers), clock()
        step = jax.jit(solver.step, donate_argnums=(0, 1)).lower(layers, state, 0.0).compile()
        compiling += clock() - started
        while spent < share * seconds and history[-1][1] > s.goal:
            started = clock()
            layers, state = jax.block_until_ready(step(layers, state, spent / seconds))
            spent, steps = spent + clock() - started, steps + 1
            if spent >= min(history[-1][0] + seconds / _CHECKPOINTS, seconds):
                history.append((spent, float(error(layers))))
    times, errors = np.array(history).T
    found = {"seconds": times, "errors": errors, "steps": steps, "compiling": compiling}
    return found | {"parameters": np.asarray(ravel_pytree(layers)[0])}


def _race(run: Run, title: str, settings: Settings) -> dict[str, dict]:
    problem = pdes.PROBLEMS[title]
    terms, layers = (
        problem.terms(settings.points, run.seed),
        problem.init(settings.widths, run.seed),
    )
    error = jax.jit(problem.error)

    def best_run(name: str, _: Any) -> Any:
        if not (candidates := _candidates(name, terms, layers, settings)):
            return MISSING

        solve = lambda key, seconds: _solve(candidates[key], layers, error, seconds, settings)
        tried = list(candidates) if len(candidates) > 1 else []
        trials = {key: solve(key, settings.trial * settings.seconds) for key in tried}
        best = min(
            trials, key=lambda key: np.nanmin(trials[key]["errors"]), default=min(candidates)
        )
        found = solve(best, settings.seconds)
        # After the trials, the step is compiled already.
        compiling = max(arm["compiling"] for arm in (found, *trials.values()))
        return found | {"setting": best, "compiling": compiling}

    arms = {
        n: run.arm(f"{title}, {n}", functools.partial(best_run, n)) for n in settings.optimizers
    }
    return {name: arm for name, arm in arms.items() if arm is not None}


def _time_to(arm: dict, error: float) -> float | None:
    reached = np.asarray(arm["seconds"])[np.asarray(arm["errors"]) <= error]
    return float(reached[0]) if len(reached) else None


def _rows(title: str, arms: dict[str, dict]) -> list[dict[str, Any]]:
    def row(name: str, arm: dict) -> dict[str, Any]:
        lowest = float(np.nanmin(arm["errors"]))
        return {
            "problem": title,
            "optimizer": name,
            "setting": arm["setting"],
            "lowest error": f"{lowest:.1e}",
            "reached at, s": _time_to(arm, lowest),
            f"{OURS} reaches it at, s": _time_to(arms[OURS], lowest) if OURS in arms else None,
            "steps": arm["steps"],
            "compiling, s": arm["compiling"],
        }

    return [row(name, arm) for name, arm in arms.items()]


def _draw_errors(run: Run, races: dict[str, dict[str, dict]], settings: Settings) -> None:
    caption = "Relative L2 error against the reference, by the time spent in steps."
    columns = min(2, len(races))
    with run.report.figure("errors", caption, -(-len(races) // 2), columns, squeeze=False) as axes:
        for ax, (title, arms) in zip(axes.flat, races.items(), strict=False):
            for name, arm in arms.items():
                color = f"C{OPTIMIZERS.index(name)}"
                ax.semilogy(arm["seconds"], arm["errors"], color=color, label=name)
            unit = "CPU seconds" if settings.clock == "cpu" else "seconds"
            ax.set(title=title, xlabel=unit, ylabel="relative L2 error")
        plots.legend_below(axes, 2 * columns + 1)


def _draw_solutions(run: Run, races: dict[str, dict[str, dict]], settings: Settings) -> None:
    caption = f"The solutions that `{OURS}` found (top), and their errors (bottom)."
    options: dict[str, Any] = {"size": (3.6, 2.8), "squeeze": False}
    with run.report.figure("solutions", caption, 2, len(races), **options) as axes:
        for column, (title, arms) in zip(axes.T, races.items(), strict=True):
            problem = pdes.PROBLEMS[title]
            unravel = ravel_pytree(problem.init(settings.widths, run.seed))[1]
            found = jax.jit(problem.predict)(unravel(jax.numpy.asarray(arms[OURS]["parameters"])))
            grid, truth = problem.reference()
            panels = (found, title), (found - truth, "error")
            for ax, (values, name) in zip(column, panels, strict=True):
                peak = np.abs(values).max()
                style = {"cmap": "RdBu_r", "vmin": -peak, "vmax": peak}
                ax.figure.colorbar(ax.pcolormesh(grid[..., 0], grid[..., 1], values, **style))
                ax.set(title=name, xlabel=problem.axes[0], ylabel=problem.axes[1])


def _check(settings: Settings) -> None:
    for name, known in ("problems", tuple(pdes.PROBLEMS)), ("optimizers", OPTIMIZERS):
        if not (chosen := getattr(settings, name)) or not set(chosen) <= set(known):
            raise UsageError(f"Cannot set {name} to {chosen}: choose from {', '.join(known)}.")
    if settings.points < 4 or not settings.seconds * settings.trial > 0:
        raise UsageError("Set points to at least 4, and seconds and trial above 0.")


def main(run: Run, settings: Settings) -> None:
    _check(settings)
    with jax.enable_x64(True):
        races = {title: _race(run, title, settings) for title in settings.problems}
        run.report.table("Errors and times", [r for item in races.items() for r in _rows(*item)])
        if any(len(arms) < len(settings.optimizers) for arms in races.values()):
            run.report.text("Self-scaled Broyden is left out: install `ssbroyden-optimistix`.")
        _draw_errors(run, races, settings)
        if OURS in settings.optimizers:
            _draw_solutions(run, races, settings)


def trace(run: Run, settings: Settings) -> None:
    """Traces our step on each problem."""
    _check(settings)
    with jax.enable_x64(True):
        for problem in map(pdes.PROBLEMS.__getitem__, settings.problems):
            layers = problem.init(settings.widths, run.seed)
            tx = kbfgs_jax.full_batch()
            solver = peers.searching(problem.terms(settings.points, run.seed), tx)
            jax.eval_shape(solver.step, layers, jax.eval_shape(solver.init, layers), 0.0)
