"""Kronecker-factored BFGS for any model, as optax transformations."""

from kbfgs_jax._default import kbfgs, scale_by_kbfgs
from kbfgs_jax._driver import KBFGSState, warm_start
from kbfgs_jax._layouts import Layout
from kbfgs_jax._paper import kbfgs_2020

__all__ = ["KBFGSState", "Layout", "kbfgs", "kbfgs_2020", "scale_by_kbfgs", "warm_start"]
