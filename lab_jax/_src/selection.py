"""Which leaves are quantized, and by which rule."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from _lossax.trees import Mask, PyTree, is_floating, path_parts, resolve_mask
from lab_jax._src.leaves import Name, by_name, label
from lab_jax._src.quantizers.rules import Quantizer

Quantizers: TypeAlias = Quantizer | PyTree | Callable[[PyTree], PyTree]

_STAY_FLOAT = ("bias", "scale", "embedding")


def default_mask(params: PyTree) -> PyTree:
    """Selects floating leaves of two or more axes not named `bias`, `scale` or `embedding`.

    Examples:
        >>> default_mask({"kernel": jnp.ones((2, 3)), "bias": jnp.ones((4, 3)), "b": jnp.ones(3)})
        {'b': False, 'bias': False, 'kernel': True}
    """

    def selected(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
        exempt = any(part in _STAY_FLOAT for part in path_parts(path)[-1:])
        return is_floating(leaf) and jnp.ndim(leaf) >= 2 and leaf.size > 0 and not exempt

    return jax.tree.map_with_path(selected, params)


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
