"""A categorical RBM on a protein family, raced against the rbms package. Run it when idle."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import rbm_jax

from ... import peers
from ...errors import UsageError
from ...harness.run import MISSING, Run
from . import _alignment, _common

Score = Callable[[rbm_jax.RBM], dict[str, float]]

_TOY = "toy"
_HELD_OUT = 0.1


@dataclasses.dataclass(frozen=True)
class Settings:
    alignment: str = "kunitz"  # NAME.fasta in the data folder.
    hidden: int = 100
    epochs: tuple[int, ...] = (2, 5, 10, 30, 100)  # Each is a whole run. The last is sampled.
    samples: int = 20_000
    sweeps: int = 1000
    temperatures: int = 10_000
    # rbms gets the best of these optimizers and rates, with our batches, chains and one sweep.
    rivals: tuple[str, ...] = ("sgd 0.03", "sgd 0.1", "sgd 0.3", "adam 0.001", "adam 0.003")
    rival_steps: int = 10_000
    measurements: int = 5


SCALES = {
    "smoke": Settings(_TOY, 4, (1,), 100, 2, 50, (), 2, 1),
    "small": Settings(
        epochs=(10,),
        samples=5000,
        sweeps=40,
        temperatures=500,
        rivals=("sgd 0.1", "sgd 0.3"),
        rival_steps=1070,
        measurements=1,
    ),
    "paper": Settings(),
}


def main(run: Run, settings: Settings) -> None:
    sequences = np.random.default_rng(run.seed).permutation(_read(run, settings.alignment))
    valid, train = np.split(sequences, [max(1, int(_HELD_OUT * len(sequences)))])

    def score(rbm: rbm_jax.RBM) -> dict[str, float]:
        key = jax.random.key(run.seed)
        estimate = rbm_jax.ais(rbm, key, temperatures=settings.temperatures, data=train)
        likelihood = float(rbm_jax.log_likelihood(rbm, valid, estimate.log_z).mean())
        return {"log-likelihood": likelihood, "its error": estimate.stderr}

    arguments = settings, train, score, run.seed
    ours = [
        run.arm(f"fit, {epochs} epochs", functools.partial(_ours, *arguments, epochs))
        for epochs in settings.epochs
    ]
    rows = [result["row"] for result in ours]
    for rival in settings.rivals:
        rows += run.arm(f"rbms, {rival}", functools.partial(_theirs, *arguments, rival)) or []
    if theirs := [row for row in rows[len(ours) :] if np.isfinite(row["its error"])]:
        best = max(theirs, key=lambda row: row["log-likelihood"])
        for row in rows[: len(ours)]:
            if row["log-likelihood"] >= best["log-likelihood"]:
                row["times sooner than its best"] = best["seconds"] / row["seconds"]
    run.report.table("Held-out log-likelihood by AIS, nats", rows)

    data = _alignment.connected_correlations(train)
    sets = {"fresh samples": ours[-1]["samples"], "held-out sequences": valid}
    found = {name: _alignment.connected_correlations(x) for name, x in sets.items()}
    table = [
        {"sequences": name, "count": len(sets[name]), "Pearson r": np.corrcoef(data, c)[0, 1]}
        for name, c in found.items()
    ]
    table[0] |= ours[-1]["mixing"]
    run.report.table("Two-site connected correlations, against the training set's", table)
    with run.report.figure("correlations", "Each pair of sites and of symbols is a point.") as ax:
        ax.plot(data, found["fresh samples"], ".", markersize=2, rasterized=True)
        ax.axline((0, 0), slope=1, color="grey", linewidth=1)
        ax.set(xlabel="connected correlation in the data", ylabel="in fresh samples")


def trace(run: Run, settings: Settings) -> None:
    for rival in settings.rivals:
        _parse(rival)
    sites = _read(run, settings.alignment).shape[1]
    _common.trace_loss(functools.partial(_model, sites, settings.hidden, 0), (sites,))


def _read(run: Run, name: str) -> np.ndarray:
    if name == _TOY or (path := run.file(name, ".fasta")) is None:
        return _alignment.toy_alignment()
    sequences = _alignment.read_fasta(path)
    if len(sequences) < 2 or sequences.shape[1] < 2:
        raise UsageError(f"{path} must hold at least two sequences of two sites.")
    return sequences


def _parse(rival: str) -> tuple[str, float]:
    optimizer, _, rate = rival.partition(" ")
    try:
        if optimizer in ("sgd", "adam", "cossim"):
            return optimizer, float(rate)
    except ValueError:
        pass
    raise UsageError(f"{rival!r} in rivals must be sgd, adam or cossim, a space, and a rate.")


def _model(sites: int, hidden: int, seed: int) -> rbm_jax.RBM:
    unit = rbm_jax.Categorical(len(_alignment.SYMBOLS))
    return rbm_jax.RBM(sites, hidden, visible=unit, rngs=nnx.Rngs(seed))


def _ours(
    settings: Settings, train: np.ndarray, score: Score, seed: int, epochs: int, _: Path
) -> dict[str, Any]:
    """`fit`'s defaults, timed after one epoch that compiles."""
    for count in (1, epochs):
        rbm, started = _model(train.shape[1], settings.hidden, seed), time.perf_counter()
        history = rbm_jax.fit(rbm, train, key=jax.random.key(seed), epochs=count, progress=False)
    row = {"trainer": "fit", "steps": history["step"][-1], "seconds": time.perf_counter() - started}
    result: dict[str, Any] = {"row": row | score(rbm)}
    if epochs == settings.epochs[-1]:
        options: Any = {"sweeps": settings.sweeps, "return_mixing": True}
        result["samples"], mixing = rbm.sample(
            jax.random.key(seed + 1), settings.samples, **options
        )
        result["mixing"] = {
            "effective share": float(mixing.effective_share),
            "autocorrelation": float(mixing.autocorrelation),
        }
    return result


def _theirs(
    settings: Settings, train: np.ndarray, score: Score, seed: int, rival: str, folder: Path
) -> Any:
    optimizer, rate = _parse(rival)
    stops = np.linspace(0, settings.rival_steps, settings.measurements + 1)[1:].round().astype(int)
    options = {"hidden": settings.hidden, "optimizer": optimizer, "rate": rate, "seed": seed}
    folder.mkdir(parents=True, exist_ok=True)
    np.save(path := folder / "sequences.npy", train)
    snapshots = peers.call(
        "torch",
        "rbm.rbms_potts",
        path=str(path),
        symbols=len(_alignment.SYMBOLS),
        stops=stops.tolist(),
        **options,
    )
    if snapshots is None:
        return MISSING
    rbm, rows = _model(train.shape[1], settings.hidden, seed), []
    for snapshot in snapshots:
        params = snapshot.pop("params")
        nnx.update(rbm, {name: jax.device_put(np.float32(p)) for name, p in params.items()})
        rows.append({"trainer": f"rbms, {rival}"} | snapshot | score(rbm))
    return rows
