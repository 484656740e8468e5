"""The optax transformation and its ready-made forms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from _lossax.checks import check_number, check_rate, require_params
from _lossax.trees import Mask, PyTree, wide_dtype
from lab_jax._src.curvature import Curvature, constant, second_moment
from lab_jax._src.leaves import Name, by_name, label, mirror, replace
from lab_jax._src.quantizers.grids import Grid, project
from lab_jax._src.quantizers.rules import Quantizer, binary
from lab_jax._src.selection import Quantizers, assign, select
from lab_jax._src.state import LossAwareState, blend, is_grid

_SECOND_MOMENT = second_moment()


def _widen(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(leaf)), tree)


def _clipped(w: jax.Array, bound: ArrayLike | None) -> jax.Array:
    # After `jnp.clip`, XLA on a CPU computes w again for each use, which doubles a step's time.
    return w if bound is None else jnp.where(jnp.abs(w) > bound, jnp.sign(w) * bound, w)


# Compiled, so that eager callers pay for one program a shape rather than for each operation.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _fit(rule: Quantizer, dtype: DTypeLike, w: jax.Array, d: ArrayLike, grid: Grid | None) -> Grid:
    return rule.fit(w, d, dtype, grid)


def _seen_from_latent(
    value_fn: Callable[..., jax.Array], params: PyTree, latent: dict[Name, jax.Array]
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
) -> optax.GradientTransformationExtraArgs:
    """Trains quantized weights with any optax optimizer.

    The parameters hold the quantized weights q, so the model needs no change, and the state holds
    latent float weights w. In a step, `optimizer` moves w by the gradient taken at q; then
    q = `quantizer(w, d)` for the curvature d, and the update is q minus the old parameters.

    **This goes last in a chain**: anything after it moves the parameters off the grid. The learning
    rate and weight decay belong inside `optimizer`, which sees w as its parameters. Updates of
    quantized leaves are float32 even for bfloat16 parameters, since a narrower one would miss q.

    Args:
        optimizer: Steps the latent weights and the leaves that stay float. It receives all extra
            arguments; `value_fn` is shifted so that its value at w is the loss at q.
        quantizer: One rule, a tree of rules (a prefix of the parameters will do), or a function
            from the parameters to such a tree. The default is `binary()`.
        curvature: `second_moment`, `constant`, `hutchinson` or your own
            `Curvature`.
        mask: Which leaves to quantize: a tree of booleans or a function from the parameters to one.
            The default is `default_mask`. Selecting nothing is an error.
        clip: Keep the latent weights in [-clip, clip]. The papers' experiments use 1.
        anneal_steps: Move the parameters linearly from w to q over this many steps, for
            fine-tuning a float model. By default they are q from the start.

    Returns:
        A transformation whose state adds one float32 copy of the quantized leaves, and whatever
        `curvature` keeps, to that of `optimizer`. Under `optax.inject_hyperparams`, list any
        of `quantizer` and `mask` that you pass in `static_args`.

    Examples:
        >>> import lab_jax
        >>> tx = loss_aware(optax.sgd(0.25), quantizer=lab_jax.ternary(), curvature=constant())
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

    def init(params: optax.Params) -> LossAwareState:
        leaves, weights, grids = by_name(params), {}, {}
        for name, rule in assign(rules, params, select(mask, params)).items():
            leaf = leaves[name]
            if isinstance(leaf, jax.ShapeDtypeStruct):
                leaf = jnp.zeros_like(leaf)
            weights[name] = jnp.array(leaf, wide_dtype(leaf))  # A copy, so both can be donated.
            try:
                grids[name] = _fit(rule, jnp.result_type(leaf), weights[name], 1.0, None)
            except ValueError as error:
                raise ValueError(f"Cannot quantize the leaf {label(name)}: {error}") from error
        latent = mirror(params, weights)
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves.values())
        inner_state = inner.init(_widen(optax.tree.zeros_like(params) if abstract else params))
        return LossAwareState(
            count=jnp.zeros((), jnp.int32),
            hardness=jnp.array(anneal_steps is None, jnp.float32),
            latent=latent,
            grids=mirror(params, grids, keep_boxes=False),
            curvature=curvature.init(latent, inner_state),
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
        if callable(value_fn := extra_args.get("value_fn")):
            extra_args["value_fn"] = _seen_from_latent(value_fn, params, weights)
        inner_params = replace(_widen(params), weights)
        steps, inner_state = inner.update(grads, state.inner_state, inner_params, **extra_args)

        for name, step in by_name(steps).items():
            if name in weights:
                weights[name] = _clipped(weights[name] + step, clip).astype(weights[name].dtype)
        latent = replace(state.latent, weights)
        d = by_name(curvature.estimate(curvature_state, latent, inner_state, count))
        hardness = state.hardness
        if anneal_steps is not None:
            hardness = jnp.minimum(count / anneal_steps, 1).astype(hardness.dtype)

        grids, moves = by_name(state.grids, is_grid), {}
        for name, rule in assign(rules, params, weights).items():
            w, dtype = weights[name], jnp.result_type(leaves[name])
            grids[name] = _fit(rule, dtype, w, d[name], grids[name])
            target = project(grids[name], w, dtype)
            if anneal_steps is not None:
                target = blend(w, target, hardness)
            # Subtracting the real parameters repairs whatever took them off the grid.
            moves[name] = target.astype(w.dtype) - leaves[name]

        new_grids = replace(state.grids, grids, is_grid)
        new_state = LossAwareState(count, hardness, latent, new_grids, curvature_state, inner_state)
        return replace(optax.tree.cast_like(steps, updates), moves), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _adam(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: ArrayLike,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
) -> optax.GradientTransformation:
    for name, value in {"learning_rate": learning_rate, "weight_decay": weight_decay}.items():
        check_rate(name, value)
    for name, value in {"b1": b1, "b2": b2}.items():
        check_number(name, value, lambda number: 0 <= number < 1, "in [0, 1)")
    check_number("eps", eps, lambda number: number > 0, "positive")
    return optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay)


def lab(
    learning_rate: optax.ScalarOrSchedule,
    *,
    quantizer: Quantizers | None = None,
    mask: Mask | None = None,
    weight_decay: ArrayLike = 0.0,
    clip: ArrayLike | None = None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    anneal_steps: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Loss-aware binarization: Adam on latent weights, quantized under Adam's own curvature.

    With Adam's corrected moments m̂ and v̂ of the gradient at the quantized weights q:

        d = eps + sqrt(v̂)
        w = w - learning_rate * (m̂ / d + weight_decay * w)
        q = sign(w) * Σ d|w| / Σ d

    It costs no extra gradient, and one float32 copy of the quantized leaves beyond Adam's state.
    It goes last in a chain. The paper's equation 7 steps from q; like the authors' code this keeps
    w, without which small steps would be lost and signs would hardly flip.

    Args:
        learning_rate: A number or a schedule.
        quantizer: `binary` by default; `ternary` gives LAT and `multibit` LAQ.
            See `loss_aware` for a rule per leaf.
        mask: Which leaves to quantize; see `loss_aware`. The rest get plain AdamW.
        weight_decay: Decoupled decay of the latent weights and of the float leaves.
        clip: Keep the latent weights in [-clip, clip]. The papers' experiments use 1.
        b1: The decay of Adam's first moment.
        b2: The decay of Adam's second moment.
        eps: Added to the root of the second moment.
        anneal_steps: Move from the float weights onto the grid over this many steps.

    Examples:
        >>> import lab_jax
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), lab(1e-3))
        >>> params, state = lab_jax.init(tx, {"kernel": jnp.array([[0.3, -0.1], [0.2, 0.4]])})
        >>> updates, state = tx.update({"kernel": jnp.ones((2, 2))}, state, params)
        >>> len(jnp.unique(optax.apply_updates(params, updates)["kernel"]))
        2

    References:
        Hou, Yao and Kwok, Loss-aware Binarization of Deep Networks, ICLR 2017.
    """
    return loss_aware(
        _adam(learning_rate, weight_decay, b1, b2, eps),
        quantizer=quantizer,
        curvature=second_moment(b2, eps),
        mask=mask,
        clip=clip,
        anneal_steps=anneal_steps,
    )


def bwn(
    learning_rate: optax.ScalarOrSchedule,
    *,
    quantizer: Quantizers | None = None,
    mask: Mask | None = None,
    weight_decay: ArrayLike = 0.0,
    clip: ArrayLike | None = None,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    anneal_steps: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Binary weight networks, q = mean|w| sign(w): `lab` with constant curvature.

    The arguments are those of `lab`. With `quantizer=twn()` it trains ternary weight
    networks.
    """
    return loss_aware(
        _adam(learning_rate, weight_decay, b1, b2, eps),
        quantizer=quantizer,
        curvature=constant(),
        mask=mask,
        clip=clip,
        anneal_steps=anneal_steps,
    )


def binary_connect(
    learning_rate: optax.ScalarOrSchedule,
    *,
    mask: Mask | None = None,
    weight_decay: ArrayLike = 0.0,
    clip: ArrayLike | None = 1.0,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """BinaryConnect, q = sign(w): `lab` without a scale, and with clipping by default.

    Weights of ±1 are far larger than a layer's usual ones, so the model needs normalization after
    each, and recurrent networks get exploding gradients.
    """
    return loss_aware(
        _adam(learning_rate, weight_decay, b1, b2, eps),
        quantizer=binary(scaled=False),
        curvature=constant(),
        mask=mask,
        clip=clip,
    )
