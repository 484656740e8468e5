"""The recommended K-BFGS: its core, and the optimizer that chains a learning rate after it."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from _lossax import checks
from _lossax.replicas import AxisName
from _lossax.trees import Mask, is_floating
from kbfgs_jax._src import layerwise, transform
from kbfgs_jax._src.statistics.slots import Layouts

# Chosen on the tasks that docs/results/race.md names.
LEARNING_RATE = 0.2
DAMPING = 0.2
_MOMENTUM = 0.9
_UPDATE_PERIOD = 2


def scale_by_kbfgs(
    *,
    damping: ArrayLike = DAMPING,
    momentum: ArrayLike = _MOMENTUM,
    memory: int | None = None,
    update_period: int = _UPDATE_PERIOD,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Mask | None = None,
    expected_rate: optax.ScalarOrSchedule = LEARNING_RATE,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The core of `kbfgs`; chain a learning rate after it.

    It returns the direction times min(1, cap / `expected_rate`). The cap follows what the steps
    really do to the loss, so it adapts to whatever rate comes later in the chain. A rate above
    `expected_rate` lengthens the first few steps in proportion. The other arguments are those
    of `kbfgs`, which passes its learning rate as `expected_rate`.
    """
    checks.check_rate("expected_rate", expected_rate)
    checks.check_number("weight_decay", weight_decay, lambda x: 0 <= x < jnp.inf, "at least 0")
    checks.check_number("damping", damping, lambda x: x > 0, "positive")
    checks.check_number("momentum", momentum, lambda x: 0 <= x < 1, "in [0, 1)")
    layerwise.check_options(memory, update_period)
    step = functools.partial(
        transform.step,
        learning_rate=expected_rate,
        damping=damping,
        decay=momentum,
        update_period=update_period,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
    )
    init = functools.partial(transform.init, memory=memory)
    start = functools.partial(transform.start, damping=damping)
    return layerwise.transformation(
        "kbfgs", init, step, start, mask=mask, layouts=layouts, axis_name=axis_name
    )


def kbfgs(
    learning_rate: optax.ScalarOrSchedule = LEARNING_RATE,
    *,
    damping: ArrayLike = DAMPING,
    momentum: ArrayLike = _MOMENTUM,
    memory: int | None = None,
    update_period: int = _UPDATE_PERIOD,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Mask | None = None,
    mask: Mask | None = None,
    layouts: Layouts | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Kronecker-factored BFGS with a step size that adapts, for new and trained models alike.

    Each layer's kernel and bias form one matrix W. With G its gradient, and M the Nesterov
    momentum of gradients that are scaled to a norm of one over the whole model:

        D = clip(H_a M H_g)
        cap ← cap · exp(0.2 (⟨G, D′⟩ / ⟨M′, D′⟩ + τ))
        W ← W − min(learning_rate, cap) (D + weight_decay W)

    `clip` lowers the leading singular values to one level, and scales D so that each unit's
    weights move by about the rate. A leaf in no layer takes Adam's direction. Primes mark the last
    step, so the cap rises while a new batch still slopes down along that step, and falls once the
    step overshoots by more than τ, which is what an average step has gained. It starts at 0.003.
    Neither the loss's level nor its scale matters, and steps shrink by themselves. A batch whose
    gradient is not finite is skipped, and an entry that never had a gradient never moves.

    H_a and H_g follow the damped inverses of the second moments of the layer's inputs and of the
    gradients by its outputs. Unlike the paper's, both take block BFGS updates from 24 actions of
    those moments, so a step needs no second pass. The state holds at most five float32 numbers a
    parameter, plus 4 MB: a side that is too wide for a dense factor gets a limited-memory one.

    Args:
        learning_rate: A number or a schedule: the longest step. It is a length, as in Muon, not a
            multiple of the gradient.
        damping: What is added to the input moment, as a share of its mean eigenvalue. Each layer
            raises or lowers it with how much its examples' gradients agree. Infinity keeps the
            factors at the identity.
        momentum: The decay of the average gradient.
        memory: For K-BFGS(L), the number of pairs that stand for every H_g. Under
            `optax.inject_hyperparams`, name it in `static_args`.
        update_period: The factors are updated once in this many steps.
        weight_decay: Decoupled decay, times the capped rate.
        weight_decay_mask: Which leaves decay; by default kernels and embeddings, going by their
            names and shapes. A tree of booleans, or a function that returns one.
        mask: Which leaves may have factors, in the same form.
        layouts: A tree of `Layout` or `None`, for kernels whose shape and name mislead.
        axis_name: The mapped axes that split one model's batch, where types do not show them.

    Returns:
        A transformation whose `update` takes `params` and `value_fn`, the batch-mean loss.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (32, 3))
        >>> loss = lambda p: jnp.mean((x @ p["kernel"] + p["bias"][None] - x) ** 2)
        >>> tx = kbfgs()
        >>> def step(carry, _):
        ...     params, state = carry
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params, value_fn=loss)
        ...     return (optax.apply_updates(params, updates), state), None
        >>> params = {"kernel": jnp.zeros((3, 3)), "bias": jnp.zeros(3)}
        >>> (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), length=200)
        >>> bool(loss(params) < 1e-3)
        True

    References:
        Goldfarb, Ren and Bahamou, [Practical Quasi-Newton Methods for Training Deep Neural
        Networks](https://arxiv.org/abs/2006.08877), NeurIPS 2020.
    """
    checks.check_rate("learning_rate", learning_rate)
    core = scale_by_kbfgs(
        damping=damping,
        momentum=momentum,
        memory=memory,
        update_period=update_period,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        expected_rate=learning_rate,
        mask=mask,
        layouts=layouts,
        axis_name=axis_name,
    )
    # A rate would turn the zero update of an integer leaf into a float.
    floats = functools.partial(jax.tree.map, is_floating)
    return optax.chain(core, optax.masked(optax.scale_by_learning_rate(learning_rate), floats))
