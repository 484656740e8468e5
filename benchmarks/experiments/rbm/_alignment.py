"""Aligned protein sequences as integers, and the statistics by which models of them are judged."""

from pathlib import Path

import numpy as np

from _lossax.checks import import_extra

from ...errors import UsageError

SYMBOLS = "-ACDEFGHIKLMNPQRSTVWY"

_GAPS = ".BJOUXZ*"  # By convention, unknown and rare residues count as gaps.


def read_fasta(path: Path) -> np.ndarray:
    """Returns an alignment as indices into `SYMBOLS`, a row for each sequence."""
    parse = import_extra("Bio.SeqIO.FastaIO", "sequences").SimpleFastaParser
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        records = [(title, letters.upper()) for title, letters in parse(file)]
    if not records or not records[0][1]:
        raise UsageError(f"{path} holds no sequences: each must follow a line that starts with >.")
    index, sites = (
        {s: i for i, s in enumerate(SYMBOLS)} | dict.fromkeys(_GAPS, 0),
        len(records[0][1]),
    )
    for title, letters in records:
        if len(letters) != sites:
            raise UsageError(
                f"{path} is not aligned: {title!r} has {len(letters)} sites, and the first has "
                f"{sites}. Align the sequences, and drop insertions."
            )
        if unknown := set(letters) - set(index):
            raise UsageError(f"{title!r} in {path} holds {min(unknown)!r}, which is no amino acid.")
    return np.array([[index[s] for s in letters] for _, letters in records], np.uint8)


def toy_alignment() -> np.ndarray:
    """200 mutated copies of two ancestors with 6 sites, which need no file."""
    rng = np.random.default_rng(0)
    copies = rng.integers(len(SYMBOLS), size=(2, 6))[rng.integers(2, size=200)]
    mutations = rng.integers(len(SYMBOLS), size=copies.shape)
    return np.where(rng.random(copies.shape) < 0.2, mutations, copies).astype(np.uint8)


def connected_correlations(sequences: np.ndarray) -> np.ndarray:
    """f(i, a, j, b) - f(i, a) f(j, b), for all symbols a and b of all sites i < j."""
    one_hot = np.eye(len(SYMBOLS), dtype=np.float32)[sequences].reshape(len(sequences), -1)
    one_hot -= one_hot.mean(0)
    site = np.arange(one_hot.shape[1]) // len(SYMBOLS)
    return (one_hot.T @ one_hot / len(sequences))[site[:, None] < site]
