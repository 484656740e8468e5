"""Kronecker-factored BFGS for any model, as optax transformations."""

from kbfgs_jax._default import kbfgs, scale_by_kbfgs
from kbfgs_jax._describe import Description, Treatment, describe, find_layouts
from kbfgs_jax._driver import KBFGSState
from kbfgs_jax._factor_shardings import factor_shardings
from kbfgs_jax._layouts import Layout
from kbfgs_jax._paper_2020 import kbfgs_2020
from kbfgs_jax._paper_2021 import kbfgs_2021
from kbfgs_jax._passes import differentiate
from kbfgs_jax._tuning import Trial, Tuning, tune
from kbfgs_jax._warm_start import warm_start

__all__ = [
    "Description",
    "KBFGSState",
    "Layout",
    "Treatment",
    "Trial",
    "Tuning",
    "describe",
    "differentiate",
    "factor_shardings",
    "find_layouts",
    "kbfgs",
    "kbfgs_2020",
    "kbfgs_2021",
    "scale_by_kbfgs",
    "tune",
    "warm_start",
]
