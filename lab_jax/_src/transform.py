"""The optax transformation: a step on the latent weights, then the loss-aware projection."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax.checks import check_number, require_params
from _lossax.replicas import AxisName
from _lossax.trees import Mask, Path, PyTree, leaf_name, wide_dtype
from lab_jax._src.curvature import Curvature, second_moment, without_maxima
from lab_jax._src.leaves import by_name, mirror, replace
from lab_jax._src.quantizers import grids
from lab_jax._src.quantizers.alias import binary
from lab_jax._src.quantizers.grids import Grid
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.rules import Quantizer, fit
from lab_jax._src.selection import Quantizers, ValueFn, assign, check_trainable, plan
from lab_jax._src.sharding import across_devices, on_auto_axes
from lab_jax._src.state import LossAwareState, blend

_SECOND_MOMENT = second_moment()


def _widen(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(leaf)), tree)


def _default_bound(
    groups: Groups, w: jax.Array, step: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the bound on a leaf's latent weights, and each group's Σ|step|.

    The straight-through gradient pushes a settled weight outward for ever, until no run of steps
    can bring it back and the scale has followed it. The papers clip at 1. Rounding max|w| up to a
    power of two extends that to larger weights, and needs no state. It gives way to a leaf that
    started too small, which drift does not resemble: it fills half of the bound, most of its step
    points outward, and it has grown at half of that step's speed or more since the start.
    """
    sums = [jnp.abs(step), jnp.where(w < 0, -step, step), jnp.abs(w)]
    lengths, outward, sizes, peaks = groups.reduce(sums=sums, maxima=[jnp.abs(w)])
    fraction, exponent = jnp.frexp(jnp.maximum(peaks.max(), 1))
    bound = jnp.ldexp(jnp.ones_like(fraction), exponent - (fraction == 0.5))
    length, size = lengths.sum(), sizes.sum()
    filled = size > bound * float(w.size * groups.shards) / 2
    growing = filled & (outward.sum() > length / 2) & (size > count * length / 2)
    return jnp.where(growing, jnp.inf, bound), lengths


@functools.partial(jax.jit, static_argnums=0)
def _step_latent(
    groups: Groups, w: jax.Array, step: jax.Array, count: jax.Array, clip: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Returns w + step within its bound, and which groups have no step."""
    default, lengths = on_auto_axes(
        functools.partial(_default_bound, groups), jax.P(), w, step, count
    )
    bound = default if clip is None else clip
    moved = w + step
    # After `jnp.clip`, XLA on a CPU computes w again for each use, which doubles a step's time.
    beyond = (jnp.abs(moved) > bound) & groups.spread(lengths > 0)
    return jnp.where(beyond, jnp.sign(moved) * bound, moved).astype(w.dtype), lengths == 0


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step_quantized(
    rule: Quantizer,
    groups: Groups,
    w: jax.Array,
    d: ArrayLike,
    q: jax.Array,
    grid: Grid,
    frozen: jax.Array,
    hardness: tuple[jax.Array, jax.Array] | None,
) -> tuple[jax.Array, Grid]:
    """Returns the update that takes q to the projection of w, and the new grid."""
    fitted = fit(rule, groups, q.dtype, w, d, grid)
    grid = grids.map_groups(lambda old, new: jnp.where(frozen, old, new), grid, fitted)
    target, stays = grids.project(grid, groups, w, q.dtype), frozen.all()
    if hardness is not None:
        before, after = hardness
        target, stays = blend(w, target, after), stays & (before == after)
    # Subtracting the real parameters repairs whatever took them off the grid.
    return jnp.where(stays, 0, target.astype(w.dtype) - q), grid


def _seen_from_latent(
    value_fn: Callable[..., jax.Array], params: PyTree, latent: dict[Path, jax.Array]
) -> Callable[..., jax.Array]:
    """Shifts the loss so that its gradient at the latent weights is the one taken at `params`."""
    leaves = by_name(params)

    def shifted(point: PyTree, *args: Any, **kwargs: Any) -> jax.Array:
        named = by_name(point)
        moved = replace(
            point, {name: named[name] + (leaves[name] - w) for name, w in latent.items()}
        )
        return value_fn(optax.tree.cast_like(moved, params), *args, **kwargs)

    # Line searches read the signature to learn which extra arguments the loss takes.
    return functools.wraps(value_fn)(shifted)


def loss_aware(
    optimizer: optax.GradientTransformation,
    *,
    quantizer: Quantizers | None = None,
    curvature: Curvature = _SECOND_MOMENT,
    mask: Mask | None = None,
    clip: ArrayLike | None = None,
    anneal_steps: ArrayLike | None = None,
    value_fn: ValueFn | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains quantized weights with any optax optimizer.

    The parameters hold the quantized weights q, so the model needs no change, and the state holds
    latent float weights w. In a step, `optimizer` moves w by the gradient taken at q; then
    q = `quantizer(w, d)` for the curvature d, and the update is q minus the old parameters.

    **This goes last in a chain**: anything after it moves the parameters off the grid. The learning
    rate and weight decay belong inside `optimizer`, which sees w as its parameters. A leaf that
    `optimizer` does not step is frozen: its update is zero, and its scales stay.

    Args:
        optimizer: Steps the latent weights and the leaves that stay float. It receives all extra
            arguments; `value_fn` is shifted so that its value at w is the loss at q.
        quantizer: One rule, a tree of rules (a prefix of the parameters will do), or a function
            from the parameters to such a tree. The default is `binary()`.
        curvature: `second_moment`, `constant`, `hutchinson` or your own
            `Curvature`.
        mask: Which leaves to quantize: a tree of booleans or a function from the parameters to one.
            The default is `default_mask`. Selecting nothing is an error.
        clip: Keep the latent weights in [-clip, clip]. The default is the papers' 1, or the power
            of two above a leaf's largest weight; it gives way while a leaf that started too small
            grows as a whole. Under `math.inf` the scales drift upward in long runs.
        anneal_steps: Move the parameters linearly from w to q over this many steps, for
            fine-tuning a float model. By default they are q from the start.
        value_fn: The loss, or any function of the parameters that runs the model. `init` traces it
            to tell each leaf's role and axes, which names and shapes tell otherwise.
        axis_name: Inside `shard_map`, the axes across which each leaf is split, or `()` if each
            device has a model of its own. Replicas need none.

    Returns:
        A transformation whose state adds one float32 copy of the quantized leaves, and whatever
        `curvature` keeps, to that of `optimizer`. Under `optax.inject_hyperparams`, list any
        of `quantizer`, `mask` and `value_fn` that you pass in `static_args`.

    Examples:
        >>> import lab_jax
        >>> rule, flat = lab_jax.ternary(), lab_jax.constant()
        >>> tx = loss_aware(optax.sgd(0.25), quantizer=rule, curvature=flat)
        >>> params, state = lab_jax.init(tx, jnp.array([[1.0, -0.75, 0.125]]))
        >>> updates, state = tx.update(jnp.array([[1.0, 0.0, 0.0]]), state, params)
        >>> optax.apply_updates(params, updates).tolist()
        [[0.75, -0.75, 0.0]]
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(f"`optimizer` must be such as `optax.adam(1e-3)`; got {optimizer!r}.")
    if not isinstance(curvature, Curvature):
        raise TypeError(
            "`curvature` must be such as `lab_jax.second_moment()` (note the call); "
            f"got {curvature!r}."
        )
    for name, value in {"clip": clip, "anneal_steps": anneal_steps}.items():
        if value is not None:
            check_number(name, value, lambda number: number > 0, "positive or None")
    inner = optax.with_extra_args_support(optimizer)
    # Not the default itself: `optax.inject_hyperparams` would take a callable one for a schedule.
    rules = binary() if quantizer is None else quantizer

    def extend(groups: Groups, rule: Quantizer, name: Path, leaf: jax.Array) -> Groups:
        subject = f"The leaf {leaf_name(name)}"
        return across_devices(groups, leaf, subject, rule.sharing.axis_name, axis_name)

    def init(params: optax.Params) -> LossAwareState:
        check_trainable(params)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
            params = optax.tree.zeros_like(params)
        leaves, weights, entries = by_name(params), {}, {}
        for name, (rule, groups, _) in plan(params, rules, mask, value_fn).items():
            leaf = leaves[name]
            w = weights[name] = jnp.array(leaf, wide_dtype(leaf))  # A copy, so both can be donated.
            groups = extend(groups, rule, name, leaf)
            entries[name] = grids.to_state(
                fit(rule, groups, jnp.result_type(leaf), w, 1.0, None), groups
            )
        latent, wide = mirror(params, weights), _widen(params)
        inner_state = inner.init(wide)
        return LossAwareState(
            count=jnp.zeros((), jnp.int32),
            hardness=jnp.array(anneal_steps is None, jnp.float32),
            latent=latent,
            grids=mirror(params, entries, keep_boxes=False),
            curvature=curvature.init(latent, without_maxima(inner, inner_state, wide)),
            inner_state=inner_state,
        )

    def update(
        updates: optax.Updates,
        state: LossAwareState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, LossAwareState]:
        params = require_params(params, "Loss-aware quantization")
        leaves, weights, grads = by_name(params), by_name(state.latent), _widen(updates)
        count = optax.safe_increment(state.count)
        curvature_state = curvature.update(grads, state.curvature, params, count, **extra_args)
        if callable(loss := extra_args.get("value_fn")):
            extra_args["value_fn"] = _seen_from_latent(loss, params, weights)
        inner_params = replace(_widen(params), weights)
        steps, inner_state = inner.update(grads, state.inner_state, inner_params, **extra_args)

        entries, moves = by_name(state.grids, grids.is_grid), by_name(steps)
        stepped = []
        for name, rule in assign(rules, params, weights).items():
            q = leaves[name]
            grid, groups = grids.from_state(entries[name], jnp.shape(q))
            groups = extend(groups, rule, name, q)
            weights[name], frozen = _step_latent(groups, weights[name], moves[name], count, clip)
            stepped.append((name, rule, groups, grid, frozen))

        latent = replace(state.latent, weights)
        d = by_name(curvature.estimate(curvature_state, latent, inner_state, count))
        hardness, annealing = state.hardness, None
        if anneal_steps is not None:
            hardness = jnp.minimum(count / anneal_steps, 1).astype(hardness.dtype)
            annealing = state.hardness, hardness
        for name, rule, groups, grid, frozen in stepped:
            moves[name], grid = _step_quantized(
                rule, groups, weights[name], d[name], leaves[name], grid, frozen, annealing
            )
            entries[name] = grids.to_state(grid, groups)

        new_grids = replace(state.grids, entries, grids.is_grid)
        new_state = LossAwareState(count, hardness, latent, new_grids, curvature_state, inner_state)
        return optax.tree.cast_like(replace(steps, moves), updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)
