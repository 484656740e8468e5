"""Measuring a batch's normalization statistics, so that they can replace the running ones."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait, Var, has, variables
from _lossax.jaxpr.traced import trace
from _lossax.model import statistic_pairs
from _lossax.trees import PyTree, named_leaves, wide_dtype
from landscape_jax._src.leaves import put, take

Policy: TypeAlias = Literal["recompute", "interpolate", "fixed", "batch"]
POLICIES = get_args(Policy)

# Maps (model, batch) to the mean and the variance of each layer in turn.
Moments: TypeAlias = Callable[[PyTree, PyTree], list[jax.Array]]


def statistic_indices(tree: PyTree) -> list[int]:
    """Returns the leaf indices of the first layer's mean and variance, the second's, and so on."""
    return [i for pair in statistic_pairs(tree) for i in pair]


def moments_from_loss(loss_fn: Callable[[PyTree, PyTree], Any]) -> Moments:
    """Derives a training-mode pass from a loss that runs in inference mode.

    Where the loss subtracts a running mean from some activations, their own mean and variance take
    the place of that layer's statistics. Dropout stays off, as it will be in the evaluation.
    """

    def moments(params: PyTree, batch: PyTree) -> list[jax.Array]:
        indices = statistic_indices(params)
        stored = take(params, indices)
        traced, consts = trace(lambda values: loss_fn(put(params, indices, values), batch), stored)
        inputs = traced.program.invars[len(consts) :]
        names = [named_leaves(params)[i][0] for i in indices[::2]]
        centrings = _find_centrings(traced.program, inputs, names)
        values = dict(zip(traced.program.invars, [*consts, *stored], strict=True))
        for layer in centrings.values():
            del values[inputs[2 * layer]], values[inputs[2 * layer + 1]]

        # A layer may prepare its variance before its activations exist, so that has to wait.
        waiting: list[Equation] = []
        for eqn in traced.program.eqns:
            ready = [eqn]
            if id(eqn) in centrings:
                layer = centrings[id(eqn)]
                measured = _measure(jaxpr.read(values, eqn.invars[0]), eqn, stored[2 * layer])
                values.update(zip(inputs[2 * layer : 2 * layer + 2], measured, strict=True))
                ready, waiting = [*waiting, eqn], []
            for step in ready:
                if all(var in values for var in variables(step.invars)):
                    results = jaxpr.bind(step, [jaxpr.read(values, x) for x in step.invars])
                    values.update(zip(step.outvars, results, strict=True))
                else:
                    waiting.append(step)
        return [values[var] for var in inputs]

    return moments


def moments_from_update(update_fn: Callable[[PyTree, PyTree], PyTree]) -> Moments:
    """Reads a batch's statistics off a training-mode pass, whatever its momentum.

    A layer stores `m * old + (1 - m) * batch`, so passes from zeros and from ones differ by m.
    """

    def moments(params: PyTree, batch: PyTree) -> list[jax.Array]:
        indices = statistic_indices(params)

        def after(start: float) -> list[jax.Array]:
            filled = [jnp.full_like(x, start, wide_dtype(x)) for x in take(params, indices)]
            updated = update_fn(put(params, indices, filled), batch)
            if list(dict(named_leaves(updated))) != list(dict(named_leaves(params))):
                raise ValueError(
                    "`update_fn` must return the tree that it was given, with new statistics. In "
                    "Linen: `variables | model.apply(variables, x, mutable='batch_stats')[1]`."
                )
            if any(new is old for new, old in zip(take(updated, indices), filled, strict=True)):
                raise ValueError("`update_fn` left statistics as they were. Use training mode.")
            return take(updated, indices)

        zeros, ones, results = after(0), after(1), []
        for i in range(0, len(zeros), 2):
            low, high = jnp.stack(zeros[i : i + 2]), jnp.stack(ones[i : i + 2])
            # Rounding hides m where a statistic is large, so read it at the layer's smallest.
            momentum = (high - low).ravel()[jnp.argmin(jnp.abs(low))]
            results += list(low / (1 - momentum))
        return results

    return moments


def pool(batches: Iterable[tuple[Sequence[np.ndarray], int]]) -> list[np.ndarray]:
    """Returns the means and variances of all examples, from those of each batch and its size."""
    pooled: list[Any] = []
    total = 0
    for moments, size in batches:
        pooled = pooled or [0.0] * len(moments)
        total += size
        share = size / total
        for i in range(0, len(moments), 2):
            shift = moments[i] - pooled[i]
            pooled[i] += share * shift
            earlier = pooled[i + 1] + share * shift**2
            pooled[i + 1] = (1 - share) * earlier + share * moments[i + 1]
    return pooled


def _measure(x: jax.Array, centring: Equation, like: Any) -> list[jax.Array]:
    mean: Any = centring.invars[1].aval
    axes = tuple(axis for axis in range(x.ndim) if not mean.shape or mean.shape[axis] == 1)
    x = x.astype(wide_dtype(x))
    return [m.reshape(like.shape).astype(like.dtype) for m in (x.mean(axes), x.var(axes))]


def _find_centrings(program: Program, inputs: Sequence[Var], names: list[str]) -> dict[int, int]:
    """Maps the `id` of each equation that subtracts a running mean to that layer's number."""
    layers = {var: layer for layer, var in enumerate(inputs[::2])}
    centrings: dict[int, int] = {}
    for eqn in program.eqns:
        for var in layers.keys() & variables(eqn.invars):
            layer = layers[var]
            sizes: list[Any] = [eqn.outvars[0].aval, var.aval]
            if has(eqn, Trait.RESHAPE | Trait.COPY) and sizes[0].size == sizes[1].size:
                layers[eqn.outvars[0]] = layer
            elif (
                eqn.primitive.name == "sub"
                and eqn.invars[1] is var
                and layer not in centrings.values()
            ):
                centrings[id(eqn)] = layer
            else:
                raise ValueError(
                    f"The loss does not use {names[layer]} as one plain batch-norm layer would (is "
                    "it inside a `scan`?), so its statistics cannot be measured from the loss. "
                    "Pass `update_fn`, a training-mode pass, or `batch_norm='interpolate'`."
                )
    return centrings
