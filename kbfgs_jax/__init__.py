"""Kronecker-factored BFGS for any model, as optax transformations."""

from _lossax.model import Layout
from kbfgs_jax._src.alias import kbfgs, scale_by_kbfgs
from kbfgs_jax._src.full_batch.transform import FullBatchState, full_batch
from kbfgs_jax._src.papers.goldfarb_2020 import kbfgs_2020
from kbfgs_jax._src.papers.ren_2021 import kbfgs_2021
from kbfgs_jax._src.state import KBFGSState
from kbfgs_jax._src.statistics.passes import differentiate
from kbfgs_jax._src.tools.describe import Description, Treatment, describe, find_layouts
from kbfgs_jax._src.tools.factor_shardings import factor_shardings
from kbfgs_jax._src.tools.tuning import Trial, Tuning, tune
from kbfgs_jax._src.tools.upgrade import upgrade_state
from kbfgs_jax._src.tools.warm_start import warm_start

__all__ = [
    "Description",
    "FullBatchState",
    "KBFGSState",
    "Layout",
    "Treatment",
    "Trial",
    "Tuning",
    "describe",
    "differentiate",
    "factor_shardings",
    "find_layouts",
    "full_batch",
    "kbfgs",
    "kbfgs_2020",
    "kbfgs_2021",
    "scale_by_kbfgs",
    "tune",
    "upgrade_state",
    "warm_start",
]
