"""Labels for axes, in a union-find forest: axes whose entries are paired share a label."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from _lossax import jaxpr


class Axis:
    """A label. One without parts is an atom, whose entries may be permuted unless it is fixed.

    Attributes:
        size: The number of entries.
        parts: The factors of a flattened axis, in row-major order, or the segments of a
            concatenated one.
        concatenated: Which of the two they are.
        fixed: Whether an atom must keep its order, as an input's or an output's axis must.
        mixed: Whether, besides, some operation combines entries at different places along it.
    """

    def __init__(self, size: int, parts: Sequence["Axis"] = (), concatenated: bool = False):
        self.size, self.parts, self.concatenated = size, parts, concatenated
        self.fixed, self.mixed = size <= 1, False
        self._parent = self

    def root(self) -> "Axis":
        """Returns the label that stands for all those joined with this one."""
        while self._parent is not self._parent._parent:
            self._parent = self._parent._parent
        return self._parent

    def atoms(self) -> list["Axis"]:
        """Returns the atoms that make it up."""
        root = self.root()
        return [atom for part in root.parts for atom in part.atoms()] or [root]

    def pieces(self, concatenated: bool) -> list["Axis"]:
        """Returns its finest segments, or its finest factors."""
        root = self.root()
        parts = root.parts if root.concatenated == concatenated else ()
        return [piece for part in parts for piece in part.pieces(concatenated)] or [root]

    def join(self, other: "Axis") -> None:
        """Records that two axes of one size must be permuted alike."""
        ours, theirs = sorted((self.root(), other.root()), key=lambda axis: bool(axis.parts))
        if ours is theirs:
            return
        if ours.parts and ours.concatenated == theirs.concatenated:
            _join_pieces(ours, theirs)
        # Cutting up a fixed axis gains nothing, and a loop over time would cut it at every step.
        elif ours.parts or (ours.fixed and theirs.concatenated):
            mix([ours, theirs])
        else:
            for atom in theirs.atoms():
                atom.fixed, atom.mixed = atom.fixed or ours.fixed, atom.mixed or ours.mixed
            ours._parent = theirs


Axes: TypeAlias = list[Axis]


def product(factors: Iterable[Axis]) -> Axis:
    """Returns the label of axes flattened into one."""
    parts = [axis for axis in factors if axis.size != 1]
    return parts[0] if len(parts) == 1 else Axis(math.prod(x.size for x in parts), parts)


def concatenation(segments: Iterable[Axis]) -> Axis:
    """Returns the label of axes laid end to end."""
    parts = [axis for axis in segments if axis.size]
    return parts[0] if len(parts) == 1 else Axis(sum(x.size for x in parts), parts, bool(parts))


def fresh(atom: Any) -> Axes:
    """Returns a new label for each axis of an operand."""
    return [Axis(size) for size in getattr(jaxpr.aval(atom), "shape", ())]


def fix(axes: Axes) -> Axes:
    """Marks axes as fixed, and returns them."""
    for atom in (atom for axis in axes for atom in axis.atoms()):
        atom.fixed = True
    return axes


def mix(axes: Iterable[Axis]) -> None:
    """Marks axes as fixed and mixed."""
    for atom in (atom for axis in axes for atom in axis.atoms()):
        atom.fixed = atom.mixed = True


def _join_pieces(first: Axis, second: Axis) -> None:
    """Joins two products or two concatenations, cutting the larger piece where sizes differ."""
    concatenated = first.concatenated
    queues = [first.pieces(concatenated), second.pieces(concatenated)]
    while queues[0]:
        for queue in queues:  # The joins so far may have cut a piece that comes later.
            queue[:1] = queue[0].pieces(concatenated)
        queues.sort(key=lambda queue: queue[0].size)
        small, large = (queue.pop(0) for queue in queues)
        if small.size == large.size:
            large.join(small)
        elif large.parts or (not concatenated and large.size % small.size):
            return mix([first, second])
        else:
            rest = Axis(large.size - small.size if concatenated else large.size // small.size)
            large.join((concatenation if concatenated else product)([small, rest]))
            queues[1].insert(0, rest)
