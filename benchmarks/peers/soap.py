"""SOAP and KL-SOAP, which optax lacks: Adam in the eigenbasis of a gradient's Kronecker factors.

For a kernel's gradient G of shape (n, k), with moving averages written ⟨·⟩:

    SOAP:     L = ⟨G Gᵀ⟩,          R = ⟨Gᵀ G⟩            (Vyas et al., arXiv 2409.11321)
    KL-SOAP:  L = ⟨G R⁻¹ Gᵀ⟩ / k,  R = ⟨Gᵀ L⁻¹ G⟩ / n    (Lin et al., arXiv 2509.03378)

The bases start as the first batch's eigenvectors, and then take one step of QR iteration in each
period. As in the authors' code, the first batch only sets the bases and moves nothing.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

_WIDEST = 10_000  # The authors leave a longer side, such as a vocabulary, unrotated.
_FIRST_EIGENVALUE = 0.1  # KL-SOAP's, as in its authors' code.

# Maps a leaf's path and shape to the shape (stack, n, k) that it is reshaped to, or to None.
Matrices: TypeAlias = Callable[[jax.tree_util.KeyPath, tuple[int, ...]], tuple[int, ...] | None]


class Side(NamedTuple):
    """L or R, its eigenvectors as columns, and a moving average of its eigenvalues."""

    factor: jax.Array
    basis: jax.Array
    eigenvalues: jax.Array


class Moments(NamedTuple):
    """One leaf's state. Adam's first moment is kept unrotated, and its second rotated."""

    first: jax.Array
    second: jax.Array
    sides: tuple[Side | None, ...]


class SOAPState(NamedTuple):
    """The number of steps, and the moments of each leaf in flattening order."""

    count: jax.Array  # type: ignore[assignment]
    leaves: list[Moments]


def last_axis_is_output(_: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Flax's convention. Vectors are left to Adam."""
    return (1, math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else None


def _rotate(x: jax.Array, sides: tuple[Side | None, ...], back: bool = False) -> jax.Array:
    for side in sides:
        x = x.mT if side is None else x.mT @ (side.basis.mT if back else side.basis)
    return x


def _one_by_one(fn: Callable[[jax.Array], jax.Array], stack: jax.Array) -> jax.Array:
    """On a CPU, several batched LAPACK calls at once can wait for each other's threads."""
    return fn(stack[0])[None] if len(stack) == 1 else lax.map(fn, stack)


def _average(side: Side, other: Side | None, g: jax.Array, decay: Any, kl: bool) -> Side:
    """Averages in a gradient whose rows belong to `side`."""
    if not kl:
        return side._replace(factor=decay * side.factor + (1 - decay) * g @ g.mT)
    if other is not None:
        g = g @ other.basis * lax.rsqrt(other.eigenvalues + 1e-30)[:, None]
    factor, eigenvalues = g @ g.mT / g.shape[2], jnp.mean((side.basis.mT @ g) ** 2, axis=2)
    return optax.incremental_update(
        Side(factor, side.basis, eigenvalues), side, 1 - decay
    )._replace(basis=side.basis)


def _start(moments: Moments, g: jax.Array, decay: Any) -> Moments:
    def start(side: Side | None, g: jax.Array) -> Side | None:
        if side is None:
            return None
        factor = (1 - decay) * g @ g.mT
        basis = _one_by_one(lambda x: jnp.linalg.eigh(x)[1][:, ::-1], factor)
        return Side(factor, basis, side.eigenvalues)

    return moments._replace(sides=tuple(map(start, moments.sides, (g, g.mT))))


def _iterate(moments: Moments) -> Moments:
    """One step of QR iteration, with each basis and what is kept in it sorted by eigenvalue."""
    second, sides = moments.second, []
    for side in moments.sides:
        if side is not None:
            image = side.factor @ side.basis
            order = jnp.argsort(-jnp.sum(side.basis * image, axis=1))
            image = jnp.take_along_axis(image, order[:, None], axis=2)
            second = jnp.take_along_axis(second, order[..., None], axis=1)
            basis = _one_by_one(lambda x: jnp.linalg.qr(x)[0], image)
            side = Side(side.factor, basis, jnp.take_along_axis(side.eigenvalues, order, axis=1))
        second = second.mT
        sides.append(side)
    return Moments(moments.first, second, tuple(sides))


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: Any = 0.95,
    b2: Any = 0.95,
    *,
    period: int = 10,
    weight_decay: Any = 0.0,
    eps: float = 1e-8,
    kl: bool = False,
    matrices: Matrices = last_axis_is_output,
) -> optax.GradientTransformation:
    """Returns SOAP, or KL-SOAP with ``kl``. The factors decay by ``b2``, like the second moment."""

    def init(params: optax.Params) -> SOAPState:
        def moments(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Moments:
            shape = matrices(path, leaf.shape)
            zeros = lambda *shape: jnp.zeros(shape, leaf.dtype)
            stack, *sizes = shape or (1, 1, leaf.size)
            sides = (
                Side(zeros(stack, n, n), zeros(stack, n, n), zeros(stack, n) + _FIRST_EIGENVALUE)
                if shape and n <= _WIDEST
                else None
                for n in sizes
            )
            return Moments(zeros(stack, *sizes), zeros(stack, *sizes), tuple(sides))

        leaves = [moments(*item) for item in jax.tree.leaves_with_path(params)]
        return SOAPState(jnp.zeros((), jnp.int32), leaves)

    def step(old: Moments, g: jax.Array, count: jax.Array) -> tuple[jax.Array, Moments]:
        first = b1 * old.first + (1 - b1) * g
        second = b2 * old.second + (1 - b2) * _rotate(g, old.sides) ** 2
        ratio = _rotate(first, old.sides) / (jnp.sqrt(second) + eps)
        correction = jnp.sqrt(1 - b2**count) / (1 - b1**count)
        sides = tuple(
            side and _average(side, other, rows, b2, kl)
            for side, other, rows in zip(old.sides, old.sides[::-1], (g, g.mT), strict=True)
        )
        return correction * _rotate(ratio, old.sides, back=True), Moments(first, second, sides)

    def update(updates: optax.Updates, state: SOAPState, params: Any = None) -> tuple:
        leaves, structure = jax.tree.flatten(updates)
        pairs = [(m, g.reshape(m.first.shape)) for m, g in zip(state.leaves, leaves, strict=True)]
        stepped = lax.cond(
            state.count == 0,
            lambda: [(jnp.zeros_like(g), _start(m, g, b2)) for m, g in pairs],
            lambda: [step(m, g, state.count) for m, g in pairs],
        )
        due, moments = (state.count > 0) & (state.count % period == 0), [m for _, m in stepped]
        moments = lax.cond(due, lambda: [*map(_iterate, moments)], lambda: moments)
        directions = [d.reshape(g.shape) for (d, _), g in zip(stepped, leaves, strict=True)]
        return jax.tree.unflatten(structure, directions), SOAPState(state.count + 1, moments)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
