"""The papers' methods, as ready-made forms of `loss_aware`."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax.checks import check_number, check_rate
from _lossax.replicas import AxisName
from _lossax.trees import Mask
from lab_jax._src.curvature import Adam, constant, second_moment
from lab_jax._src.quantizers.alias import binary
from lab_jax._src.selection import Quantizers, ValueFn
from lab_jax._src.transform import loss_aware


def _decay_unless_frozen(weight_decay: ArrayLike) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(weight_decay)
    if isinstance(weight_decay, int | float) and not weight_decay:
        return decay

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        decayed, state = decay.update(updates, state, params)
        return jax.tree.map(lambda u, new: jnp.where(u.any(), new, u), updates, decayed), state

    return optax.GradientTransformation(decay.init, update)


def _adam(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: ArrayLike,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
) -> Adam:
    for name, value in {"learning_rate": learning_rate, "weight_decay": weight_decay}.items():
        check_rate(name, value)
    for name, value in {"b1": b1, "b2": b2}.items():
        check_number(name, value, lambda number: 0 <= number < 1, "in [0, 1)")
    check_number("eps", eps, lambda number: number > 0, "positive")
    adamw = optax.chain(
        optax.scale_by_adam(b1, b2, eps),
        _decay_unless_frozen(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    return Adam(*adamw)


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
    value_fn: ValueFn | None = None,
    axis_name: AxisName = None,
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
        weight_decay: Decoupled decay of the latent weights and of the float leaves. It spares
            a leaf that has had no gradient, such as one frozen earlier in a chain.
        clip: Keep the latent weights in [-clip, clip]; see `loss_aware` for the default.
        b1: The decay of Adam's first moment.
        b2: The decay of Adam's second moment.
        eps: Added to the root of the second moment.
        anneal_steps: Move from the float weights onto the grid over this many steps.
        value_fn: The loss as a function of the parameters, to read roles and axes from.
        axis_name: For parameters that are split inside `shard_map`; see `loss_aware`.

    Examples:
        >>> import jax.numpy as jnp, lab_jax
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
        value_fn=value_fn,
        axis_name=axis_name,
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
    value_fn: ValueFn | None = None,
    axis_name: AxisName = None,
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
        value_fn=value_fn,
        axis_name=axis_name,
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
    value_fn: ValueFn | None = None,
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
        value_fn=value_fn,
        axis_name=(),  # There is no scale for devices to share.
    )
