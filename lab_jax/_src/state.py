"""The transformation's state, and the public ways to read it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from _lossax.trees import Path, PyTree, leaf_name
from lab_jax._src.leaves import by_name, find, replace, unbox
from lab_jax._src.quantizers.grids import Grid, from_state, is_grid, project
from lab_jax._src.quantizers.groups import Groups


class LossAwareState(NamedTuple):
    """The state of `loss_aware`. Its trees hold `optax.MaskedNode` for float leaves."""

    count: jax.Array  # type: ignore[assignment]  # Steps taken; an int32 scalar.
    hardness: jax.Array  # How far params have moved from latent to quantized; float32 in [0, 1].
    latent: optax.Params  # The weights before quantization; float32 or wider.
    grids: PyTree  # For each leaf a named tuple of small arrays, among them `scale`.
    curvature: PyTree  # The curvature plug-in's state.
    inner_state: optax.OptState  # The inner optimizer's state, for all leaves.


@jax.jit
def blend(latent: jax.Array, quantized: jax.Array, hardness: jax.Array) -> jax.Array:
    """Returns the point part of the way from the latent weights to the quantized ones."""
    between = (latent + hardness * (quantized - latent)).astype(quantized.dtype)
    return jnp.where(hardness < 1, between, quantized)


@dataclasses.dataclass(frozen=True)
class QuantizedLeaf:
    """What the state knows about one leaf."""

    latent: jax.Array
    grid: Grid
    groups: Groups
    hardness: jax.Array
    dtype: DTypeLike  # The parameter's.

    def quantized(self) -> jax.Array:
        return project(self.grid, self.groups, self.latent, self.dtype)


def find_states(state: optax.OptState) -> list[LossAwareState]:
    """Returns our states within that of a chain, a partition or any other wrapper."""
    if not (states := find(state, LossAwareState)):
        raise ValueError(
            "`state` holds no `LossAwareState`. Pass the state of an optimizer that contains "
            "`lab_jax.lab` or `lab_jax.loss_aware`; restore a checkpoint with a target, so that "
            "its named tuples come back."
        )
    return states


def locate(params: PyTree, state: LossAwareState) -> Path:
    """Returns where in `params` the trained tree lies, such as under a Flax collection."""
    shapes = {name: jnp.shape(leaf) for name, leaf in by_name(params).items()}
    wanted = {name: w.shape for name, w in by_name(state.latent).items()}

    def missing(prefix: Path) -> list[Path]:
        return [name for name in wanted if shapes.get(prefix + name) != wanted[name]]

    if not missing(()):
        return ()
    first = next(iter(wanted))
    prefixes = {name[: len(name) - len(first)] for name in shapes}
    matches = [prefix for prefix in prefixes if not missing(prefix)]
    if len(matches) != 1:
        name = missing(())[0]
        raise ValueError(
            f"`state` has the leaf {leaf_name(name)} of shape {wanted[name]}, but `params` "
            "does not. Pass the parameters that this state trains."
        )
    return matches[0]


def quantized_leaves(params: PyTree, state: optax.OptState) -> dict[Path, QuantizedLeaf]:
    """Returns each quantized leaf of `params` under its name there."""
    leaves, found = by_name(params), {}
    for own in find_states(state):
        prefix, latent = locate(params, own), by_name(own.latent)
        for name, grid in by_name(own.grids, is_grid).items():
            found[prefix + name] = QuantizedLeaf(
                latent[name],
                *from_state(unbox(grid), latent[name].shape),
                unbox(own.hardness),
                jnp.result_type(leaves[prefix + name]),
            )
    return found


def latent_params(params: optax.Params, state: optax.OptState) -> optax.Params:
    """Returns `params` with the latent weights, float32 or wider, in place of quantized ones."""
    leaves = quantized_leaves(params, state)
    return replace(params, {name: leaf.latent for name, leaf in leaves.items()})


def quantized_params(params: optax.Params, state: optax.OptState) -> optax.Params:
    """Returns `params` with each selected leaf exactly on its grid.

    Training keeps them there anyway. Use this where the state was made without `init`, as by
    `nnx.Optimizer`, or to see the quantized network before annealing has ended.
    """
    leaves = quantized_leaves(params, state)
    return replace(params, {name: leaf.quantized() for name, leaf in leaves.items()})
