"""Which leaves are quantized, and by which rule."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from _lossax import model
from _lossax.trees import Mask, PyTree, is_floating, resolve_mask
from lab_jax._src.leaves import Name, by_name, label
from lab_jax._src.quantizers.rules import Quantizer

Quantizers: TypeAlias = Quantizer | PyTree | Callable[[PyTree], PyTree]


def default_mask(params: PyTree) -> PyTree:
    """Selects the real kernels: no bias, normalization scale, embedding or running statistic.

    Examples:
        >>> default_mask({"kernel": jnp.ones((2, 3)), "bias": jnp.ones((4, 3)), "b": jnp.ones(3)})
        {'b': False, 'bias': False, 'kernel': True}
    """
    leaves, structure = jax.tree.flatten(params)
    kernels = (leaf.role == model.Role.KERNEL for leaf in model.read(params))
    return jax.tree.unflatten(
        structure, [k and is_floating(x) for k, x in zip(kernels, leaves, strict=True)]
    )


def select(mask: Mask | None, params: PyTree) -> list[Name]:
    """Returns the names of the leaves to quantize."""
    leaves = by_name(params)
    for name, leaf in leaves.items():
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise TypeError(
                f"The leaf {label(name)} has dtype {jnp.result_type(leaf)} and cannot be trained. "
                "Keep it out of the parameters, or hide it with `optax.masked`."
            )
    if not leaves:
        return []
    flags = by_name(resolve_mask(default_mask if mask is None else mask, params))
    names = [name for name in leaves if flags[name]]
    if not names:
        listing = ", ".join(f"{label(name)} {jnp.shape(leaf)}" for name, leaf in leaves.items())
        raise ValueError(
            f"{'The default `mask`' if mask is None else '`mask`'} selects no leaf, so nothing "
            f"would be quantized. Pass one that is True for some of: {listing}."
        )
    for name in names:
        if not is_floating(leaves[name]) or 0 in jnp.shape(leaves[name]):
            raise ValueError(
                f"`mask` selects {label(name)}, which is empty or complex. Leave it out."
            )
    return names


def assign(quantizer: Quantizers, params: PyTree, names: Iterable[Name]) -> dict[Name, Quantizer]:
    """Returns the rule of each named leaf, from one rule, a prefix tree of rules or a function."""
    if jax.tree_util.all_leaves([quantizer]) and not isinstance(quantizer, Quantizer):
        try:
            quantizer = quantizer(params)
        except TypeError as error:
            raise TypeError(
                "`quantizer` must be a rule such as `lab_jax.ternary()` (note the call), a tree of "
                f"rules, or a function from the parameters to such a tree; got {quantizer!r}."
            ) from error
    rules = by_name(quantizer)

    def rule_for(name: Name) -> Quantizer:
        for length in range(len(name) + 1):
            if isinstance(rule := rules.get(name[:length]), Quantizer):
                return rule
        raise ValueError(
            f"`quantizer` has no rule for the leaf {label(name)}. Give it one, such as "
            "`lab_jax.binary()`, or keep it float with `mask`."
        )

    return {name: rule_for(name) for name in names}
