"""Permuting one network's units to match another's, by their weights or by their activations."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from _lossax import jaxpr
from _lossax.jaxpr import Equation, Program, Trait
from _lossax.jaxpr.traced import Traced
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, named_leaves, wide_dtype
from landscape_jax._src.alignment.matching import Block, blocks, match
from landscape_jax._src.alignment.symmetries import AxisSpec, find_symmetries, trace_network
from landscape_jax._src.leaves import placed_like, put, take, weight_indices
from landscape_jax._src.projections.projection import check_trees


def align(
    a: PyTree, b: PyTree, spec: Mapping[str, Sequence[AxisSpec]], *, key: jax.Array | None = None
) -> PyTree:
    """Returns `b` with its units permuted to lie close to `a`; its function is unchanged.

    Weight matching solves a linear assignment for each group of axes in turn, until a sweep over
    the groups gains nothing. That gives a local maximum of ⟨a, b⟩. Running statistics are permuted
    along, but not matched. It runs on the host, in time cubic in the widest layer.

    Args:
        a: The network to match.
        b: The network to permute.
        spec: Which axes move together, from `permutation_spec` or in its format.
        key: Sets the order in which the groups are visited; by default a fixed one.

    Examples:
        >>> a = {"first": np.array([[1.0, 2.0]]), "second": np.array([[3.0], [4.0]])}
        >>> b = {"first": np.array([[2.0, 1.0]]), "second": np.array([[4.0], [3.0]])}
        >>> align(a, b, {"first": (None, "hidden"), "second": ("hidden", None)})["first"].tolist()
        [[1.0, 2.0]]

    References:
        Ainsworth, Hayase and Srinivasa, *Git Re-Basin*, arXiv:2209.04836.
    """
    check_trees({"a": a, "b": b})
    (_, target), (copies, moved) = _leaf_blocks(a, spec), _leaf_blocks(b, spec)
    weights = set(weight_indices(b))
    pairs = [pair for i in moved if i in weights for pair in zip(target[i], moved[i], strict=True)]
    match(pairs, [block for i in moved if i not in weights for block in moved[i]], _rng(key))
    return _with_copies(b, copies)


def align_activations(
    apply_fn: Callable[..., PyTree],
    a: PyTree,
    b: PyTree,
    *inputs: Any,
    key: jax.Array | None = None,
) -> PyTree:
    """Returns `b` with its units permuted to behave like `a`'s; its function is unchanged.

    It maximizes the sum of the correlations between matched units, over the result of every dense
    product and convolution. Unlike `align`, it is blind to the scale of each unit's weights. Both
    networks' activations are kept on the host.

    Args:
        apply_fn: `apply_fn(params, *inputs)` runs the network in inference mode.
        a: The network to match.
        b: The network to permute.
        *inputs: A batch of real inputs, such as a few hundred training examples.
        key: As in `align`.

    References:
        Li et al., *Convergent Learning*, arXiv:1511.07543.
    """
    check_trees({"a": a, "b": b})
    traces = [trace_network(apply_fn, params, inputs) for params in (a, b)]
    symmetries = find_symmetries(traces[1][0], b)

    def activations(name: str, traced: Traced, operands: list[Any]) -> list[Block]:
        arrays = map(to_numpy, _activations(traced, operands))
        return [
            _standardized(block)
            for x, entries in zip(arrays, symmetries.activations, strict=True)
            for block in blocks(name, x.astype(wide_dtype(x)), entries)
        ]

    pairs = list(zip(activations("a", *traces[0]), activations("b", *traces[1]), strict=True))
    copies, moved = _leaf_blocks(b, symmetries.leaves)
    match(pairs, [block for leaf in moved.values() for block in leaf], _rng(key))
    return _with_copies(b, copies)


def _leaf_blocks(
    params: PyTree, spec: Mapping[str, Sequence[AxisSpec]]
) -> tuple[dict[int, np.ndarray], dict[int, list[Block]]]:
    """Returns, by index, a host copy of each leaf that can be permuted, and the blocks in it."""
    if not isinstance(spec, Mapping):
        raise TypeError("`spec` must be a dict, as from `permutation_spec(apply_fn, params, x)`.")
    leaves = named_leaves(params)
    if unknown := sorted(spec.keys() - dict(leaves).keys()):
        raise ValueError(f"`spec` names {unknown[0]}, which is not a leaf of the networks.")
    copies, views = {}, {}
    for i, (name, leaf) in enumerate(leaves):
        if len(entries := spec.get(name, ())) != np.ndim(leaf) or isinstance(entries, str):
            raise ValueError(
                f"`spec` needs a tuple with a group or None for each of the {np.ndim(leaf)} axes "
                f"of {name}; got {spec.get(name)!r}."
            )
        if any(entries):
            copies[i] = np.array(to_numpy(leaf))
            views[i] = list(blocks(name, copies[i], entries))
    return copies, views


def _with_copies(params: PyTree, copies: dict[int, np.ndarray]) -> PyTree:
    indices = list(copies)
    return put(params, indices, list(map(placed_like, copies.values(), take(params, indices))))


def _rng(key: jax.Array | None) -> np.random.Generator:
    return np.random.default_rng(0 if key is None else np.asarray(jax.random.key_data(key)))


def _standardized(block: Block) -> Block:
    """Gives each unit a mean of 0 and a norm of 1 over the examples and positions."""
    samples = tuple(axis for axis, name in enumerate(block.names) if name is None)
    if not np.isfinite(block.values).all():
        raise ValueError(f"The activations of {block.source} are not finite. Check the inputs.")
    centred = block.values - block.values.mean(samples, keepdims=True)
    norms = np.sqrt(np.sum(np.abs(centred) ** 2, samples, keepdims=True))
    return block._replace(values=centred / np.where(norms > 0, norms, 1))


@functools.partial(jax.jit, static_argnums=0)
def _activations(traced: Traced, operands: list[Any]) -> list[jax.Array]:
    return _run_and_keep_products(traced.program, operands)[1]


def _run_and_keep_products(program: Program, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns a program's results, and those of its products, stacked where a `scan` runs them."""
    products: list[Any] = []

    def rule(eqn: Equation, operands: list[Any]) -> list[Any]:
        if (body := jaxpr.call_body(eqn)) is not None:
            return jaxpr.run(body, operands, rule)
        if eqn.primitive.name != "scan":
            results = jaxpr.bind(eqn, operands)
            products.extend(results if jaxpr.has(eqn, Trait.PRODUCT) else [])
            return results
        loop, num_consts, num_carry = jaxpr.scan_body(eqn)
        consts, rest = operands[:num_consts], operands[num_consts:]

        def step(carry: list[Any], slices: list[Any]) -> Any:
            results, inner = _run_and_keep_products(loop, [*consts, *carry, *slices])
            return results[:num_carry], (results[num_carry:], inner)

        options = {name: eqn.params[name] for name in ("length", "reverse")}
        carry, (stacked, inner) = jax.lax.scan(step, rest[:num_carry], rest[num_carry:], **options)
        products.extend(inner)
        return [*carry, *stacked]

    return jaxpr.run(program, inputs, rule), products
