"""The optimizers that race K-BFGS, each with one schedule shape and nine tuning trials."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import kbfgs_jax
from _lossax import model

from ....peers.soap import soap

DEFAULTS = {
    name: inspect.signature(kbfgs_jax.kbfgs).parameters[name].default
    for name in ("learning_rate", "damping")
}


def schedule(learning_rate: Any, steps: Any) -> optax.Schedule:
    """A linear warm-up over a twentieth of ``steps``, and a cosine decay to zero.

    Unlike optax's schedules, it takes a traced length, so runs of any length share one program.
    """

    def rate(count: Any) -> jax.Array:
        warm_up = jnp.minimum(20 * (count + 1) / steps, 1)
        return learning_rate * warm_up * (1 + jnp.cos(jnp.pi * jnp.minimum(count / steps, 1))) / 2

    return rate


@dataclasses.dataclass(frozen=True)
class TunedOptimizer:
    """An optimizer for `Plan`, whose ``hyper`` is an entry of ``grid`` and the run's ``steps``.

    ``options`` are further arguments with the values to try, the usual one first. Optimizers that
    differ only in their grids are equal, and so share one compiled program.
    """

    build: Callable[..., optax.GradientTransformation]
    grid: tuple[dict[str, float], ...] = dataclasses.field(compare=False)
    options: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict, compare=False)

    def __call__(self, learning_rate: Any, steps: Any, **others: Any) -> Any:
        return self.build(schedule(learning_rate, steps), **others)


def rates(middle: float, factor: float) -> tuple[dict[str, float], ...]:
    """Nine learning rates, each ``factor`` times the last."""
    return tuple({"learning_rate": float(f"{middle * factor**i:.2g}")} for i in range(-4, 5))


def muon(
    learning_rate: optax.ScalarOrSchedule, momentum: Any = 0.95, weight_decay: Any = 0.0
) -> optax.GradientTransformation:
    """Muon on every kernel, convolutions and attention included, and Adam on the rest.

    As its authors advise, a language model's output layer goes to Adam too.
    """

    def layouts(params: optax.Params) -> Any:
        leaves = model.read(params)
        vocabulary = next((x.shape[0] for x in leaves if x.role == model.Role.EMBEDDING), None)

        def axes(leaf: model.Leaf) -> Any:
            if leaf.role != model.Role.KERNEL or leaf.shape[-1] == vocabulary:
                return None
            layout = leaf.layouts[0]
            return optax.contrib.MuonDimensionNumbers(layout.input_axes, layout.output_axes)

        return jax.tree.unflatten(jax.tree.structure(params), map(axes, leaves))

    return optax.contrib.muon(
        learning_rate,
        beta=momentum,
        weight_decay=weight_decay,
        muon_weight_dimension_numbers=layouts,
    )


def _matrices(path: jax.tree_util.KeyPath, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Splits a kernel between its input and output axes, whichever come first."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    (leaf,) = model.read({name: jax.ShapeDtypeStruct(shape, jnp.float32)})
    if not leaf.layouts:
        return None
    stack, inputs, outputs = (layout := leaf.layouts[0]).sizes(shape)
    return (
        stack,
        *((inputs, outputs) if layout.input_axes < layout.output_axes else (outputs, inputs)),
    )


def _soap(kl: bool) -> TunedOptimizer:
    build = functools.partial(soap, kl=kl, matrices=_matrices)
    return TunedOptimizer(build, rates(0.008, 1.7), {"b1": (0.95, 0.9), "b2": (0.95, 0.99)})


BY_NAME = {
    "SGD with momentum": TunedOptimizer(lambda rate: optax.sgd(rate, 0.9), rates(0.05, 2.5)),
    "Adam": TunedOptimizer(optax.adam, rates(0.004, 1.7)),
    "Muon": TunedOptimizer(muon, rates(0.03, 1.5)),
    "SOAP": _soap(kl=False),
    "KL-SOAP": _soap(kl=True),
    "K-BFGS 2020": TunedOptimizer(
        lambda rate, damping: kbfgs_jax.kbfgs_2020(rate, damping),
        tuple(
            {"learning_rate": ratio * damping, "damping": damping}
            for damping in (0.03, 0.1, 0.3)
            for ratio in (0.3, 1, 3)
        ),
    ),
    "K-BFGS": TunedOptimizer(kbfgs_jax.kbfgs, rates(DEFAULTS["learning_rate"], 1.5)),
}
