"""The start of training: from float parameters, from packed ones, or from an older checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.trees import Path, PyTree, leaf_name, map_with_paths, paths
from lab_jax._src.export.packed import PackedArray, is_packed, unpack
from lab_jax._src.export.words import bits_for
from lab_jax._src.leaves import by_name, replace, unbox
from lab_jax._src.quantizers import grids, rules
from lab_jax._src.quantizers.sharing import Sharing
from lab_jax._src.state import LossAwareState, blend, find_states, locate, quantized_leaves


def _is_own(node: Any) -> bool:
    return isinstance(node, LossAwareState)


def _adopt_scales(state: LossAwareState, params: PyTree, packed: dict[Path, Any]) -> LossAwareState:
    """Gives each leaf that was packed on its rule's grid the scales that it was packed with."""
    prefix, entries = locate(params, state), by_name(state.grids, grids.is_grid)
    for name, entry in entries.items():
        if isinstance(leaf := packed[prefix + name], PackedArray):
            grid, groups = grids.from_state(entry, leaf.shape)
            form = jax.tree.map(lambda x: (x.shape, x.dtype), grids.Scales.of(grid))
            theirs = jax.tree.map(lambda x: (x.shape, x.dtype), leaf.group_scales())
            if (grid.alphabet(), groups, form) == (leaf.alphabet, leaf.groups, theirs):
                copied = jax.tree.map(jnp.copy, grids.with_scales(grid, leaf.group_scales()))
                entries[name] = grids.to_state(copied, groups)
    return state._replace(grids=replace(state.grids, entries, grids.is_grid))


def init(
    tx: optax.GradientTransformation, params: optax.Params
) -> tuple[optax.Params, optax.OptState]:
    """Returns quantized parameters and the optimizer's state, to start training from.

    Plain `tx.init` works too, but it cannot change the parameters: the first gradient is then
    taken at the float weights.

    Args:
        tx: Any optimizer that contains `lab` or `loss_aware`.
        params: Fresh or pretrained float parameters, which become the latent weights unchanged.
            Or the result of `quantize`: under the same rule, training starts from that very model.

    Examples:
        >>> import lab_jax
        >>> params, state = init(lab_jax.lab(1e-3), {"kernel": jnp.array([[0.75, -0.25]])})
        >>> params["kernel"].tolist(), lab_jax.latent_params(params, state)["kernel"].tolist()
        ([[0.5, -0.5]], [[0.75, -0.25]])
    """
    packed, params = by_name(params, is_packed), unpack(params)
    state = tx.init(params)
    if any(map(is_packed, packed.values())):
        adopt = lambda node: _adopt_scales(node, params, packed) if _is_own(node) else node
        state = jax.tree.map(adopt, state, is_leaf=_is_own)
    start = {
        name: blend(leaf.latent, leaf.quantized(), leaf.hardness)
        for name, leaf in quantized_leaves(params, state).items()
    }
    return replace(params, start), state


def _refit(entry: Any, w: jax.Array, old_scale: Any) -> Any:
    """Returns a grid of the same form as `entry`, fitted to the latent weights."""
    grid, groups = grids.from_state(unbox(entry), w.shape)
    narrow = grid.scale.dtype if grid.scale.dtype.itemsize < 4 else None
    sharing, bits = Sharing.of(scale_dtype=narrow), bits_for(grid.alphabet())
    rule: rules.Quantizer
    match grid:
        case grids.BinaryGrid():
            rule = rules.Binary(sharing, scaled=not np.all(np.equal(old_scale, 1)))
        case grids.LinearGrid():
            rule = rules.Multibit(sharing, bits, type(grid), 1)
        case grids.OffsetGrid():
            rule = rules.ZeroPoint(sharing, bits, 1)
        case _:
            rule = rules.Ternary(sharing, None, isinstance(grid, grids.TwoScaleGrid), 1)
    fitted = grids.to_state(rules.fit(rule, groups, w.dtype, w, 1.0, None), groups)
    return jax.tree.unflatten(jax.tree.structure(entry), jax.tree.leaves(fitted))


def upgrade_state(stored: PyTree, like: optax.OptState) -> optax.OptState:
    """Turns a checkpoint of an earlier release into a state from which training goes on.

    Latent weights, moments and counts come back unchanged. Where a rule now has other groups or
    levels, their scales are fitted anew, and the next step moves the parameters onto them.

    Args:
        stored: The optimizer's state, as Orbax restores it without a target.
        like: `tx.init(params)`, for the optimizer that is to go on.

    Raises:
        ValueError: If `stored` is that of another model, optimizer or `mask`.
    """
    find_states(like)
    found, owners = by_name(stored), {n: x for n, x in by_name(like, _is_own).items() if _is_own(x)}
    within = lambda path, field: any(path[: len(n) + 1] == (*n, field) for n in owners)
    advice = "Pass the same model and optimizer, with a `mask` that selects the same leaves."
    reshaped: dict[Path, Any] = {}

    def restore(path: Path, leaf: jax.Array) -> jax.Array:
        # Without a target, Orbax keeps the name of a Flax box's field.
        old = found.pop(path, found.pop((*path, "value"), None))
        if old is not None and np.shape(old) == leaf.shape:
            return jnp.zeros_like(leaf) + jnp.asarray(old, leaf.dtype)  # Sharded as `leaf` is.
        if within(path, "grids"):
            reshaped[path] = old
        elif old is not None or not within(path, "curvature"):  # Under Adamax, an average starts.
            raise ValueError(f"`stored` has no {leaf_name(path)} of shape {leaf.shape}. {advice}")
        return leaf

    def refit(prefix: Path, own: Any) -> Any:
        if prefix not in owners:
            return own
        latent, entries = by_name(own.latent), by_name(own.grids, grids.is_grid)
        for name, entry in entries.items():
            at = (*prefix, "grids", *name)
            if any((*at, *path) in reshaped for path in paths(entry)):
                entries[name] = _refit(entry, latent[name], reshaped.get((*at, "scale")))
        return own._replace(grids=replace(own.grids, entries, grids.is_grid))

    state = map_with_paths(restore, like)
    if extra := [path for path in found if not within(path, "grids")]:
        raise ValueError(f"`stored` has {leaf_name(extra[0])}, and `like` does not. {advice}")
    return map_with_paths(refit, state, is_leaf=_is_own)
