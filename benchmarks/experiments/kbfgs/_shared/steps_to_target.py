"""How many steps an optimizer needs to reach a loss, when its schedule must know its length."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

# Maps a length and some seeds to each run's final training and test loss: (seeds, 2).
Losses: TypeAlias = Callable[[int, range], np.ndarray]

_RATIO = 2**0.5  # Each length over the one before.
_SHORTER_RUNS = 4
_FAR_BEHIND = 1.03  # Times the target.


class FinalLosses(NamedTuple):
    """Mean final losses by length of training."""

    steps: list[int]
    train: np.ndarray
    test: np.ndarray

    def steps_to_reach(self, target: float) -> float:
        """Interpolates, in the logarithm of the steps, where the test loss first meets the target.

        It is infinite if no run got there, and the shortest run's length if that one already did.
        """
        steps, losses = self.steps, self.test
        reached = np.flatnonzero(losses <= target)
        if not len(reached):
            return math.inf
        first = reached[0]
        if first == 0 or not np.isfinite(losses[first - 1]):
            return steps[first]
        share = (losses[first - 1] - target) / (losses[first - 1] - losses[first])
        return steps[first - 1] * (steps[first] / steps[first - 1]) ** share

    def train_loss_after(self, steps: float) -> float:
        """Interpolates the training loss in the same way."""
        return np.interp(np.log(steps), np.log(self.steps), self.train)


def bracket_target(
    losses: Losses, usual: int, seeds: range, target: float, longer_runs: int
) -> FinalLosses:
    """Walks from the usual length towards the target, until it lies between two lengths.

    An optimizer far behind first tries the longest run, on one seed, and stops if that fails.
    """
    runs: dict[int, np.ndarray] = {}

    def loss(power: int, seeds: range) -> float:
        steps = max(1, round(usual * _RATIO**power))
        runs[steps] = losses(steps, seeds).mean(axis=0)
        return runs[steps][1]

    first = loss(0, seeds)
    ahead, near = first <= target, first <= _FAR_BEHIND * target
    # The optimizer that set the target is on it already.
    if first != target and (near or (longer_runs and loss(longer_runs, seeds[:1]) <= target)):
        for power in range(-1, -_SHORTER_RUNS - 1, -1) if ahead else range(1, longer_runs + 1):
            if (loss(power, seeds) <= target) != ahead:
                break
    lengths = sorted(runs)
    return FinalLosses(lengths, *np.array([runs[steps] for steps in lengths]).T)
