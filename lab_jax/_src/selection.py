"""Which leaves are quantized, by which rule, and in which groups."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from _lossax import model
from _lossax.trees import Mask, Path, PyTree, is_floating, leaf_name, resolve_mask
from lab_jax._src.export.packed import is_packed
from lab_jax._src.leaves import by_name
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.rules import Quantizer

Quantizers: TypeAlias = Quantizer | PyTree | Callable[[PyTree], PyTree]
ValueFn: TypeAlias = Callable[[PyTree], Any]


class Choice(NamedTuple):
    """How one leaf is quantized."""

    rule: Quantizer
    groups: Groups
    leaf: model.Leaf


def _with_roles(params: PyTree, read: list[model.Leaf], *roles: model.Role) -> PyTree:
    arrays, structure = jax.tree.flatten(params)
    pairs = zip(read, arrays, strict=True)
    return jax.tree.unflatten(
        structure, [leaf.role in roles and is_floating(x) for leaf, x in pairs]
    )


def default_mask(
    params: PyTree, value_fn: ValueFn | None = None, *, embeddings: bool = False
) -> PyTree:
    """Selects the kernels: no bias, normalization scale or running statistic.

    Args:
        params: Any tree of arrays.
        value_fn: The loss, or any function of `params` that runs the model. It is traced to tell
            each leaf's role; without it, names and shapes do.
        embeddings: Select embedding tables too, among them one that is tied to the output layer.

    Examples:
        >>> default_mask({"kernel": jnp.ones((2, 3)), "bias": jnp.ones((4, 3)), "b": jnp.ones(3)})
        {'b': False, 'bias': False, 'kernel': True}
    """
    _refuse_packed(params)
    roles = [model.Role.KERNEL, *[model.Role.EMBEDDING] * embeddings]
    return _with_roles(params, model.read(params, value_fn), *roles)


def _refuse_packed(params: PyTree) -> None:
    for name, leaf in by_name(params, is_packed).items():
        if is_packed(leaf):
            raise TypeError(
                f"The leaf {leaf_name(name)} is packed. Pass `lab_jax.unpack(params)`, or start "
                "training with `lab_jax.init(tx, params)`."
            )


def check_trainable(params: PyTree) -> None:
    """Refuses leaves that have no gradient."""
    _refuse_packed(params)
    for name, leaf in by_name(params).items():
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise TypeError(
                f"The leaf {leaf_name(name)} has dtype {jnp.result_type(leaf)} and cannot be "
                "trained. Keep it out of the parameters, or hide it with `optax.masked`."
            )


def plan(
    params: PyTree, quantizer: Quantizers, mask: Mask | None, value_fn: ValueFn | None
) -> dict[Path, Choice]:
    """Returns the rule and the groups of each leaf to quantize."""
    _refuse_packed(params)
    if not (arrays := by_name(params)):
        return {}
    read = model.read(params, value_fn)
    kernels = _with_roles(params, read, model.Role.KERNEL)
    flags = by_name(kernels if mask is None else resolve_mask(mask, params))
    if not (selected := {leaf.path: leaf for leaf in read if flags[leaf.path]}):
        listing = ", ".join(f"{leaf.name} {leaf.shape}" for leaf in read)
        raise ValueError(
            f"{'The default `mask`' if mask is None else '`mask`'} selects no leaf, so nothing "
            f"would be quantized. Pass one that is True for some of: {listing}."
        )
    choices = {}
    for name, rule in assign(quantizer, params, selected).items():
        leaf = selected[name]
        if not is_floating(arrays[name]) or 0 in leaf.shape:
            raise ValueError(
                f"`mask` selects {leaf.name}, which is empty or not of real floats. Leave it out."
            )
        try:
            choices[name] = Choice(rule, rule.sharing.read(leaf), leaf)
        except ValueError as error:
            raise ValueError(f"Cannot quantize the leaf {leaf.name}: {error}") from error
    return choices


def assign(quantizer: Quantizers, params: PyTree, names: Iterable[Path]) -> dict[Path, Quantizer]:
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

    def rule_for(name: Path) -> Quantizer:
        for length in range(len(name) + 1):
            if isinstance(rule := rules.get(name[:length]), Quantizer):
                return rule
        raise ValueError(
            f"`quantizer` has no rule for the leaf {leaf_name(name)}. Give it one, such as "
            "`lab_jax.binary()`, or keep it float with `mask`."
        )

    return {name: rule_for(name) for name in names}
