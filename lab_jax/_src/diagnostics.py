"""What quantization does to a model: sizes, flips, errors, and the theorem's assumption."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from _lossax.checks import check_count, check_number
from _lossax.trees import Path, PyTree, leaf_name
from lab_jax._src.curvature import Curvature, hessian_product, random_signs, second_moment
from lab_jax._src.export.packed import is_packed
from lab_jax._src.export.words import bits_for
from lab_jax._src.leaves import by_name, unbox
from lab_jax._src.quantizers.grids import Grid, Scales, project, spread
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.state import QuantizedLeaf, find_states, locate, quantized_leaves


class LeafSummary(NamedTuple):
    """One row of a `Summary`."""

    name: str
    shape: tuple[int, ...]
    quantized: bool
    bits: int  # For each weight.
    scales: int
    unpacked_bytes: int
    packed_bytes: int  # In a file from `save`, scales included.


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The bits and bytes of each leaf. It prints as a table."""

    rows: tuple[LeafSummary, ...]

    @property
    def unpacked_bytes(self) -> int:
        """The size of the parameters as they are."""
        return sum(row.unpacked_bytes for row in self.rows)

    @property
    def packed_bytes(self) -> int:
        """The size of a file from `save`, less its header."""
        return sum(row.packed_bytes for row in self.rows)

    def __repr__(self) -> str:
        table = [["leaf", "shape", "bits", "scales", "bytes", "packed"]]
        for row in self.rows:
            scales = str(row.scales) if row.quantized else "float"
            sizes = [f"{row.unpacked_bytes:,}", f"{row.packed_bytes:,}"]
            table.append([row.name, str(row.shape), str(row.bits), scales, *sizes])
        table.append(["total", "", "", "", f"{self.unpacked_bytes:,}", f"{self.packed_bytes:,}"])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "  ".join(
            f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True)
        )
        return "\n".join(line.format(*cells) for cells in table)


def summary(params: optax.Params, state: optax.OptState | None = None) -> Summary:
    """Lists each leaf's bits and size, and which leaves stay float.

    Pass the parameters and the state of a training run, or a packed model alone.

    Examples:
        >>> import lab_jax
        >>> params = {"kernel": jnp.ones((1024, 64)), "bias": jnp.ones(64)}
        >>> summary(*lab_jax.init(lab_jax.lab(1e-3), params))
        leaf    shape       bits  scales    bytes  packed
        bias    (64,)         32   float      256     256
        kernel  (1024, 64)     1       1  262,144   8,196
        total                             262,400   8,452
    """
    trained, rows = {} if state is None else quantized_leaves(params, state), []
    for name, leaf in by_name(params, is_packed).items():
        array = leaf if is_packed(leaf) else jax.typeof(leaf)
        size, itemsize = math.prod(array.shape), array.dtype.itemsize
        bits, scales, packed = 8 * itemsize, [], size * itemsize
        if is_packed(leaf):
            bits, scales = leaf.bits, jax.tree.leaves(leaf.ordered_scales)
        elif name in trained:
            grid = trained[name].grid
            bits, scales = bits_for(grid.alphabet()), jax.tree.leaves(Scales.of(grid))
        if scales:
            packed = bits * math.ceil(size / 8) + sum(x.size * x.dtype.itemsize for x in scales)
        sizes = bits, sum(x.size for x in scales), size * itemsize, packed
        rows.append(LeafSummary(leaf_name(name), array.shape, bool(scales), *sizes))
    return Summary(tuple(rows))


def _own_leaves(state: optax.OptState) -> dict[Path, QuantizedLeaf]:
    return {
        name: leaf
        for own in find_states(state)
        for name, leaf in quantized_leaves(own.latent, own).items()
    }


# These two are compiled, so that an eager call makes no temporary copies of a leaf.
@functools.partial(jax.jit, static_argnums=0)
def _flipped(groups: Groups, *sides: tuple[Grid, jax.Array]) -> jax.Array:
    old, new = (spread(grid, groups).codes(latent) for grid, latent in sides)
    return jnp.mean(old != new)


@functools.partial(jax.jit, static_argnums=(1, 3))
def _relative_error(grid: Grid, groups: Groups, latent: jax.Array, dtype: DTypeLike) -> jax.Array:
    total = jnp.sum(latent**2)
    return jnp.sum((project(grid, groups, latent, dtype) - latent) ** 2) / jnp.where(
        total == 0, 1, total
    )


def flip_rate(before: optax.OptState, after: optax.OptState) -> dict[str, jax.Array]:
    """Returns, for each quantized leaf, the share of weights whose code differs in two states.

    A rate near 0 early in training means that the learning rate is too low to move a sign. Call it
    inside the jitted step, where the old state still exists even if it is donated.
    """
    old = _own_leaves(before)
    return {
        leaf_name(name): _flipped(
            new.groups, (old[name].grid, old[name].latent), (new.grid, new.latent)
        )
        for name, new in _own_leaves(after).items()
    }


def quantization_error(params: optax.Params, state: optax.OptState) -> dict[str, jax.Array]:
    """Returns ‖q - w‖² / ‖w‖² for each quantized leaf; binary Gaussian weights give 0.36."""
    return {
        leaf_name(name): _relative_error(leaf.grid, leaf.groups, leaf.latent, leaf.dtype)
        for name, leaf in quantized_leaves(params, state).items()
    }


class ConvergenceCheck(NamedTuple):
    """The two sides of the assumption d / learning_rate > β."""

    beta: jax.Array  # A lower bound on the Lipschitz constant of the gradient.
    smallest: jax.Array  # The smallest entry of d / learning_rate.
    share_above: jax.Array  # The share of entries above `beta`; the theorem needs all.


def check_convergence(
    value_fn: Callable[[PyTree], jax.Array],
    params: optax.Params,
    state: optax.OptState,
    learning_rate: ArrayLike,
    *,
    key: jax.Array,
    curvature: Curvature | None = None,
    iterations: int = 20,
    precision: str = "highest",
) -> ConvergenceCheck:
    """Measures the assumption of the paper's convergence theorem at the present step.

    Theorem 3.1 needs every quantized weight's step size, learning_rate / d, to lie below 1 / β,
    where β is the Lipschitz constant of the gradient. Power iteration on the Hessian bounds β from
    below, so a run can refute the assumption but never prove it.

    Args:
        value_fn: The loss on one fixed batch, without dropout, as a function of `params`.
        params: The quantized parameters.
        state: The optimizer's state, after at least one step.
        learning_rate: Its value at this step.
        key: For the start of the power iteration.
        curvature: The optimizer's plug-in; by default `second_moment` with its defaults.
        iterations: Hessian-vector products to spend.
        precision: That of the loss's products, as for `jax.default_matmul_precision`.
    """
    check_count("iterations", iterations)
    if callable(learning_rate):
        raise TypeError("`learning_rate` must be a number: call the schedule with the step count.")
    check_number("learning_rate", learning_rate, lambda number: number > 0, "positive")
    (init, _, estimate), d = curvature or second_moment(), {}
    for own in find_states(state):
        if type(jax.eval_shape(init, own.latent, own.inner_state)) is not type(own.curvature):
            raise ValueError("`curvature` did not make this state: pass the optimizer's plug-in.")
        prefix = locate(params, own)
        values = by_name(estimate(own.curvature, own.latent, own.inner_state, unbox(own.count)))
        for name, w in by_name(own.latent).items():
            d[prefix + name] = (jnp.zeros_like(w) + values[name]) / learning_rate

    def iterate(_: int, vector: dict[Path, jax.Array]) -> dict[Path, jax.Array]:
        norm = optax.tree.norm(vector)
        unit = optax.tree.scale(1 / jnp.where(norm == 0, 1, norm), vector)
        return hessian_product(value_fn, params, unit)

    with jax.default_matmul_precision(precision):
        beta = optax.tree.norm(jax.lax.fori_loop(0, iterations, iterate, random_signs(key, d)))
    above = sum(jnp.mean(x > beta) * float(x.size) for x in d.values())
    return ConvergenceCheck(
        beta=beta,
        smallest=jnp.min(jnp.stack([x.min() for x in d.values()])),
        share_above=jnp.asarray(above) / float(sum(x.size for x in d.values())),
    )
