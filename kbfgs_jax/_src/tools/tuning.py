"""A short search over the learning rate and damping of the recommended K-BFGS."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import optax

from _lossax import checks
from _lossax.trees import PyTree
from kbfgs_jax._src.alias import DAMPING, LEARNING_RATE, kbfgs
from kbfgs_jax._src.statistics.passes import differentiate

_JUDGING_BATCHES = 8
_FACTORS = {"learning_rate": 2.5, "damping": 4.0}  # Each setting's stride, in the order searched.
_MOST_STRIDES = 4  # In each direction.


class Trial(NamedTuple):
    """One short run, and its final loss on batches set aside; infinite if it was not finite."""

    learning_rate: float
    damping: float
    loss: float


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` found. It prints as a table.

    Attributes:
        trials: Every run, in the order tried. The first has the starting settings.
    """

    trials: tuple[Trial, ...]

    @property
    def best(self) -> Trial:
        """The trial with the lowest loss; of equals, the earliest."""
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def settings(self) -> dict[str, float]:
        """The best trial's settings, as keyword arguments of `kbfgs`."""
        return {name: getattr(self.best, name) for name in _FACTORS}

    def __repr__(self) -> str:
        lines = [
            f"{trial.learning_rate:13.4g}  {trial.damping:9.4g}  {trial.loss:11.6g}"
            + "  best" * (trial is self.best)
            for trial in self.trials
        ]
        return "\n".join([f"{'learning_rate':>13}  {'damping':>9}  {'loss':>11}", *lines])


def _search(score: Callable[..., float], start: dict[str, float]) -> Tuning:
    """Strides along one setting at a time, for as long as the loss falls."""
    found = Tuning((Trial(**start, loss=score(**start)),))
    for name, factor in _FACTORS.items():
        for stride in (1 / factor, factor):
            before = found.best
            for _ in range(_MOST_STRIDES):
                settings = found.settings | {name: found.settings[name] * stride}
                found = Tuning((*found.trials, Trial(**settings, loss=score(**settings))))
                if found.best is not found.trials[-1]:
                    break
            if found.best is not before:
                break  # The other direction leads back to where this one came from.
    return found


def tune(
    loss_fn: Callable[[PyTree, Any], jax.Array],
    params: optax.Params,
    batches: Iterable[Any],
    *,
    steps: int = 100,
    learning_rate: float = LEARNING_RATE,
    damping: float = DAMPING,
    **options: Any,
) -> Tuning:
    """Searches for the learning rate and then the damping of `kbfgs`, in 5 to 11 short runs.

    Every run starts from `params`, sees the same batches, and lets its rate fall to zero along a
    cosine, so that it is judged on progress rather than noise. The step compiles once. Short runs
    favour high rates: for a far longer training, give as many `steps` as you can afford.

    Args:
        loss_fn: Maps parameters and a batch to the batch-mean loss.
        params: The initial parameters. They are left unchanged.
        batches: Training batches of one shape. The first `steps + 8` are held in memory, and are
            repeated if there are fewer. The last 8 of them judge each run.
        steps: The length of each run.
        learning_rate: Where the search starts.
        damping: Where the search starts.
        **options: Other arguments of `kbfgs`, for every run.

    Returns:
        The trials. `kbfgs(**result.settings)` is the optimizer with the best one's settings.

    Examples:
        >>> import jax.numpy as jnp
        >>> batches = jax.random.normal(jax.random.key(0), (4, 32, 3))
        >>> loss = lambda p, x: jnp.mean((x @ p["kernel"] - 20 * x) ** 2)
        >>> result = tune(loss, {"kernel": jnp.zeros((3, 3))}, batches, steps=60)
        >>> result.settings["learning_rate"] > result.trials[0].learning_rate
        True
    """
    checks.check_count("steps", steps)
    start = {"learning_rate": learning_rate, "damping": damping}
    for name, value in start.items():
        checks.check_number(name, value, lambda x: 0 < x < math.inf, "positive")
    decay = optax.cosine_decay_schedule(1.0, steps)
    initial_state = jax.jit(kbfgs(decay, **options).init)(params)
    held = list(itertools.islice(itertools.cycle(batches), steps + _JUDGING_BATCHES))
    if not held:
        raise ValueError("`batches` is empty. Pass a list or an iterator of training batches.")

    @jax.jit
    def step(carry: tuple, batch: Any, learning_rate: jax.Array, damping: jax.Array) -> tuple:
        params, state = carry
        tx = kbfgs(lambda count: learning_rate * decay(count), damping=damping, **options)
        _, gradients, value_fn = differentiate(lambda p: loss_fn(p, batch), params)
        updates, state = tx.update(gradients, state, params, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    judge = jax.jit(loss_fn)

    def score(learning_rate: float, damping: float) -> float:
        carry = params, initial_state
        for batch in held[:steps]:
            carry = step(carry, batch, learning_rate, damping)
        loss = sum(float(judge(carry[0], batch)) for batch in held[steps:]) / _JUDGING_BATCHES
        return loss if math.isfinite(loss) else math.inf

    found = _search(score, {name: float(value) for name, value in start.items()})
    if found.best.loss == math.inf:
        raise ValueError(
            "Every trial ended with a loss that is not finite. Check `loss_fn` at `params`, and "
            "`batches` for NaN."
        )
    return found
