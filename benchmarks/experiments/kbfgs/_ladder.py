"""How many steps an optimizer needs to reach a loss, when its schedule must know its length."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

# Maps a length and some seeds to each run's final training and test loss: (seeds, 2).
Losses: TypeAlias = Callable[[int, range], np.ndarray]

_RUNG = 2**0.5  # Each length over the one before.
_SHORTER_RUNGS = 4
_FAR_BEHIND = 1.03  # Times the target.


class Ladder(NamedTuple):
    """Mean final losses by length of training."""

    steps: list[int]
    train: np.ndarray
    test: np.ndarray

    def steps_to_reach(self, target: float) -> float:
        """Interpolates, in the logarithm of the steps, where the loss first falls to the target.

        It is infinite if no run got there, and the shortest run's length if that one already did.
        """
        steps, losses = self.steps, self.train
        reached = np.flatnonzero(losses <= target)
        if not len(reached):
            return math.inf
        first = reached[0]
        if first == 0 or not np.isfinite(losses[first - 1]):
            return steps[first]
        share = (losses[first - 1] - target) / (losses[first - 1] - losses[first])
        return steps[first - 1] * (steps[first] / steps[first - 1]) ** share

    def test_loss_after(self, steps: float) -> float:
        """Interpolates the test loss in the same way."""
        return np.interp(np.log(steps), np.log(self.steps), self.test)


def climb(losses: Losses, usual: int, seeds: range, target: float, longer_rungs: int) -> Ladder:
    """Walks from the usual length towards the target, until it lies between two rungs.

    An optimizer far behind first tries the longest run, on one seed, and stops if that fails.
    """
    rungs: dict[int, np.ndarray] = {}

    def loss(rung: int, seeds: range) -> float:
        steps = max(1, round(usual * _RUNG**rung))
        rungs[steps] = losses(steps, seeds).mean(axis=0)
        return rungs[steps][0]

    first = loss(0, seeds)
    ahead, near = first <= target, first <= _FAR_BEHIND * target
    # The optimizer that set the target is on it already.
    if first != target and (near or (longer_rungs and loss(longer_rungs, seeds[:1]) <= target)):
        for rung in range(-1, -_SHORTER_RUNGS - 1, -1) if ahead else range(1, longer_rungs + 1):
            if (loss(rung, seeds) <= target) != ahead:
                break
    lengths = sorted(rungs)
    return Ladder(lengths, *np.array([rungs[steps] for steps in lengths]).T)
