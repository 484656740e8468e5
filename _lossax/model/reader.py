"""Each leaf's role and axes, from how a traced function uses it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from _lossax.model import conventions, layers, views
from _lossax.model.calls import KernelUse
from _lossax.model.leaf import Leaf, Role, Shape
from _lossax.model.products import Lookup
from _lossax.model.tracing import Trace
from _lossax.trees import PyTree


def read(params: PyTree, value_fn: Callable[[PyTree], Any] | None = None) -> list[Leaf]:
    """Returns what each leaf of `params` is, in flattening order. It computes nothing.

    Args:
        params: Any tree of arrays, or of their shapes and dtypes.
        value_fn: The loss, or any function of `params` that runs the model. Names and shapes
            then decide only for running statistics, and for leaves whose use cannot be followed.

    Examples:
        >>> params = {"c_proj.weight": np.ones((4, 4), "float32")}
        >>> read(params)[0].layouts[0].output_axes  # As PyTorch stores a linear layer.
        (0,)
        >>> leaf = read(params, lambda p: np.ones((2, 4)) @ p["c_proj.weight"])[0]
        >>> leaf.role.value, leaf.layouts[0].output_axes
        ('kernel', (1,))
    """
    found = conventions.guess(params)
    if value_fn is None:
        return found
    leaves, structure = jax.tree.flatten(params)
    arrays = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype")]

    def run(values: list[jax.Array]) -> Any:
        traced = dict(zip(arrays, values, strict=True))
        return value_fn(jax.tree.unflatten(structure, map(traced.get, itertools.count(), leaves)))

    trace = Trace(run, [leaves[i] for i in arrays])
    for number, i in enumerate(arrays):
        if found[i].role != Role.STATISTIC and number not in trace.hidden:
            found[i] = _as_kernel(found[i], trace.uses[number])
    stacks = {
        bias: math.prod(found[i].shape[axis] for axis in found[i].stack_axes)
        for number, i in enumerate(arrays)
        for use in trace.uses[number]
        for bias in use.call.biases
    }
    for number, i in enumerate(arrays):
        if found[i].role != Role.STATISTIC and trace.entrywise[number] and not trace.uses[number]:
            found[i] = _as_vector(found[i], trace.entrywise[number], stacks.get(number))
    return found


def _as_kernel(leaf: Leaf, uses: Sequence[KernelUse]) -> Leaf:
    looked_up = lambda use: isinstance(use.call.product, Lookup)
    # Where uses disagree, as for a tied embedding, the lookup counts, or else the largest.
    main = sorted(uses, key=lambda use: (not looked_up(use), -use.call.rows))[:1]
    layout = layers.natural_layout(uses, leaf.shape) or layers.natural_layout(main, leaf.shape)
    if layout is None:
        return leaf
    role = Role.EMBEDDING if looked_up(main[0]) else Role.KERNEL
    stack = layout.stack_axes(len(leaf.shape))
    return Leaf(leaf.path, leaf.shape, role, stack, (layout,), (layout,), leaf.biased)


def _as_vector(leaf: Leaf, reads: Sequence[tuple[str, views.View]], stack: int | None) -> Leaf:
    """Reads a leaf that is added to activations or multiplies them.

    `stack` is the number of layers in the kernel to whose outputs the leaf is added, if it is.
    """
    moving = set().union(*(_feature_axes(view, leaf.shape) for _, view in reads))
    # A class token is joined to the activations, and only then added to.
    whole = not any(np.isnan(offsets).any() for _, view in reads for offsets in view.axes)
    scales = any(name == "mul" for name, _ in reads)
    if len(moving) <= 1 and whole:
        others = tuple(a for a, size in enumerate(leaf.shape) if size > 1 and a not in moving)
        return Leaf(leaf.path, leaf.shape, Role.SCALE if scales else Role.BIAS, others)
    if stack is not None and not scales:
        sizes = itertools.accumulate(leaf.shape, lambda a, b: a * b, initial=1)
        depth = next((depth for depth, size in enumerate(sizes) if size == stack), 0)
        return Leaf(leaf.path, leaf.shape, Role.BIAS, tuple(range(depth)))
    return Leaf(leaf.path, leaf.shape, Role.OTHER) if leaf.role == Role.KERNEL else leaf


def _feature_axes(view: views.View, shape: Shape) -> set[int]:
    """Returns the axes of a leaf along which one operation reads it."""
    corner = view.origin + sum(map(views.first, view.loops + view.axes))
    lines = (corner - views.first(offsets) + offsets for offsets in view.axes)
    return set().union(*(layers.moving_axes(line, shape) for line in lines))
