"""Finding the batch-norm layers in a loss, and measuring the moments of their inputs.

All layers' channels lie side by side in one array. Statistics have the rows (mean, variance).
Moments have a third, the gain: the factor by which a layer multiplies what it has stored, which is
1 unless it corrects the bias of a moving average, as Equinox's `mode="batch"` does.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import jaxpr, model
from _lossax.jaxpr import Equation, Program, Trait, Var
from _lossax.jaxpr.traced import trace
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, named_leaves, wide_dtype
from landscape_jax._src.leaves import put, take

BatchFn: TypeAlias = Callable[[PyTree, PyTree], Any]
# From a layer's channels and the moments of its input to the statistics that it shall use.
Choice: TypeAlias = Callable[[slice, jax.Array], jax.Array]


def statistic_indices(tree: PyTree) -> list[int]:
    """Returns the leaf indices of the first layer's mean and variance, the second's, and so on."""
    return [i for pair in model.statistic_pairs(tree) for i in pair]


def stored_statistics(params: PyTree) -> np.ndarray:
    """Returns a network's running statistics, in float64."""
    rows = [
        to_numpy(leaf).ravel().astype(float) for leaf in take(params, statistic_indices(params))
    ]
    return np.stack([np.concatenate(rows[0::2]), np.concatenate(rows[1::2])])


def with_statistics(params: PyTree, statistics: Any) -> PyTree:
    """Returns a network with other running statistics, in float32 or wider."""
    stored = take(params, indices := statistic_indices(params))
    rows = (statistics[row, channels] for channels in layer_channels(params) for row in (0, 1))
    pairs = zip(rows, stored, strict=True)
    return put(params, indices, [x.reshape(np.shape(y)).astype(wide_dtype(y)) for x, y in pairs])


def layer_channels(params: PyTree) -> list[slice]:
    """Returns where each layer's channels lie."""
    sizes = map(np.size, take(params, statistic_indices(params)[::2]))
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def as_in_training(
    loss_fn: BatchFn, update_fn: BatchFn | None, params: PyTree, batch: PyTree
) -> PyTree:
    """Returns a network whose statistics are those of one batch."""
    if update_fn is None:
        moments = moments_from_loss(loss_fn, params, batch, lambda _, m: m[:2] / m[2:])
    else:
        moments = moments_from_update(update_fn, params, batch)
    return with_statistics(params, moments[:2] / moments[2:])


def moments_from_loss(loss_fn: BatchFn, params: PyTree, batch: PyTree, choose: Choice) -> jax.Array:
    """Returns the moments of each layer's input, in a loss that runs in inference mode.

    A layer is where the loss subtracts a running mean from some activations. Dropout stays off,
    as it will be in the evaluation.
    """
    indices, channels = statistic_indices(params), layer_channels(params)
    ones = [jnp.ones(np.shape(leaf), wide_dtype(leaf)) for leaf in take(params, indices)]
    traced, consts = trace(lambda values: loss_fn(put(params, indices, values), batch), ones)
    program, inputs = traced.program, traced.program.invars[len(consts) :]
    values = dict(zip(program.invars, [*consts, *ones], strict=True))

    def compute(var: Any, known: dict[Var, Any]) -> jax.Array:
        """Adds to `known` only what `var` needs, since later layers' statistics may not be set."""
        unknown = [e for e in program.eqns if not e.effects and e.outvars[0] not in known]
        steps = jaxpr.needed_for([var], unknown)
        results = [result for eqn in steps for result in eqn.outvars]
        arrays = jaxpr.run(Program(list(known), steps, results, {}), list(known.values()))
        known.update(zip(results, arrays, strict=True))
        return known[var]

    layers = {}
    names = [name for name, _ in named_leaves(params)]
    for layer, eqn in _find_centrings(program, inputs[::2], [names[i] for i in indices[::2]]):
        x, gain = compute(eqn.invars[0], values), compute(eqn.invars[1], dict(values))
        axes = [axis for axis in range(x.ndim) if not gain.ndim or gain.shape[axis] == 1]
        x = x.astype(wide_dtype(x))
        layers[layer] = jnp.stack([row.ravel() for row in (x.mean(axes), x.var(axes), gain)])
        for var, row in zip(
            inputs[2 * layer :], choose(channels[layer], layers[layer]), strict=False
        ):
            values[var] = row.reshape(values[var].shape).astype(values[var].dtype)
    for layer in set(range(len(channels))) - set(layers):  # The loss does not use these.
        mean, variance = map(jnp.ravel, take(params, indices[2 * layer : 2 * layer + 2]))
        layers[layer] = jnp.stack([mean, variance, ones[2 * layer].ravel()])
    return jnp.concatenate([layers[layer] for layer in sorted(layers)], axis=1)


def moments_from_update(update_fn: BatchFn, params: PyTree, batch: PyTree) -> jax.Array:
    """Reads a batch's moments off a training-mode pass, whatever its momentum.

    A layer stores `m * old + (1 - m) * batch`, so passes from zeros and from ones differ by m.
    """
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
        return [leaf.ravel() for leaf in take(updated, indices)]

    zeros, ones, layers = after(0), after(1), []
    for i in range(0, len(zeros), 2):
        low, high = jnp.stack(zeros[i : i + 2]), jnp.stack(ones[i : i + 2])
        # Rounding hides m where a statistic is large, so read it at the layer's smallest.
        momentum = (high - low).ravel()[jnp.argmin(jnp.abs(low))]
        layers.append(jnp.concatenate([low / (1 - momentum), jnp.ones_like(low[:1])]))
    return jnp.concatenate(layers, axis=1)


def _find_centrings(
    program: Program, means: Sequence[Var], names: list[str]
) -> list[tuple[int, Equation]]:
    """Returns each layer's number with the equation that subtracts its running mean, in order."""
    centrings: dict[int, Equation] = {}

    def rule(eqn: Equation, layers: list[int | None]) -> list[int | None]:
        if (layer := next((layer for layer in layers if layer is not None), None)) is None:
            return [None] * len(eqn.outvars)
        name, sizes = eqn.primitive.name, [_size(atom) for atom in (*eqn.invars, *eqn.outvars)]
        reshaped = jaxpr.has(eqn, Trait.RESHAPE | Trait.COPY) and sizes == sizes[:1] * 2
        if reshaped or (name == "div" and layers[1] is None and sizes[1] == 1):
            return [layer]
        if name == "sub" and layers[0] is None and centrings.setdefault(layer, eqn) is eqn:
            return [None]
        raise ValueError(
            f"The loss does not use {names[layer]} as one plain batch-norm layer would (is it used "
            "twice, or inside a `scan`?), so its statistics cannot be measured from the loss. Pass "
            "`update_fn`, a training-mode pass, or `batch_norm='interpolate'`."
        )

    numbers = {var: layer for layer, var in enumerate(means)}
    jaxpr.run(program, list(map(numbers.get, program.invars)), rule, lift=lambda _: None)
    return list(centrings.items())


class _Flow(enum.Flag):
    """What has gone into an array. A constant has none of these."""

    DATA = enum.auto()
    MOVING = enum.auto()
    CENTRED = enum.auto()  # It is something moving, less a constant for each channel.
    DEVIATION = enum.auto()  # It is the root of a constant for each channel, perhaps scaled.
    NORMALIZED = enum.auto()


def closes_over_statistics(program: Program, num_consts: int, num_arrays: int) -> bool:
    """Whether a loss computes (h − μ) / √σ² with constant μ and σ², where h moves.

    The program takes constants, then the arrays of a batch, and then leaves that move.
    """
    constant, lasting = _Flow(0), _Flow.DATA | _Flow.MOVING | _Flow.NORMALIZED

    def rule(eqn: Equation, operands: list[_Flow]) -> list[_Flow]:
        name, seen = eqn.primitive.name, functools.reduce(operator.or_, operands, constant)
        if body := jaxpr.scan_body(eqn)[0] if name == "scan" else jaxpr.call_body(eqn):
            return jaxpr.run(body, operands, rule, lift=lambda _: constant)
        result = seen & lasting
        if name in ("sqrt", "rsqrt") and not seen and _size(eqn.invars[0]) > 1:
            result = _Flow.DEVIATION
        elif name == "sub" and _Flow.MOVING in operands[0] and not operands[1]:
            per_channel = _size(mean := eqn.invars[1]) > 1 and jaxpr.aval(mean).shape[0] == 1
            result |= _Flow.CENTRED if per_channel else constant
        elif name in ("mul", "div") or jaxpr.has(eqn, Trait.RESHAPE | Trait.COPY):
            result = seen | (_Flow.NORMALIZED if _Flow.CENTRED | _Flow.DEVIATION in seen else seen)
        return [result] * len(eqn.outvars)

    inputs = [constant] * num_consts + [_Flow.DATA] * num_arrays
    inputs += [_Flow.MOVING] * (len(program.invars) - len(inputs))
    results = jaxpr.run(program, inputs, rule, lift=lambda _: constant)
    return any(_Flow.NORMALIZED in result for result in results)


def _size(atom: Any) -> int:
    return jaxpr.aval(atom).size
