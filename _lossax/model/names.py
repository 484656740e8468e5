"""Each leaf's role, as far as the frameworks' names tell it. No other module lists such names."""

import enum
import re
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from _lossax.model.leaf import Role, Shape
from _lossax.model.state import pieces, state_indices
from _lossax.trees import Path, PyTree, is_inexact, owners, paths

_BIAS = re.compile(r"(\w+_)?bias(es)?(_\w+)?|offset")
_SHORT_BIAS = re.compile(r"b_?\d*|beta")  # These also name matrices, as in LoRA's `a @ b`.
_KERNEL = re.compile(r"(?<![a-z])(kernel|weights?|w)(?![a-z])")
_NORM = re.compile(r"(?<![a-z])((layer|rms|batch|group|instance|pre|post)?norms?|ln|bn)(?![a-z])")
_EMBEDDING = re.compile(r"(?<![a-z])(emb|wte|wpe)(?!.*(out|proj|kernel))")
_TOKEN = re.compile(r"cls|(\w+_)?tokens?")
# Modules whose name says which axes a kernel of three or more has.
TO_HEADS = re.compile(r"(query|key|value|q|k|v|qkv)(_proj)?")
FROM_HEADS = re.compile(r"out")
CONVOLUTION = re.compile(r".*conv.*")
DENSE = re.compile(r"(dense|linear|fc)_?\d*|\w+_proj|(lstm|gru)cell")

Modules: TypeAlias = dict[Path, dict[Path, Shape]]  # The weights below each node of the tree.


class Style(enum.Enum):
    """Whose convention a kernel's name follows."""

    FLAX = enum.auto()  # `kernel`: always inputs first.
    TORCH = enum.auto()  # PyTorch's and Equinox's `weight`: outputs first, except in GPT-2.
    PLAIN = enum.auto()  # Any other name: inputs first, as in `x @ w`, unless a bias denies it.
    UNKNOWN = enum.auto()  # `weight` in a nested dictionary, which may come from either.


class Named(NamedTuple):
    """What a leaf's name and its siblings say of it."""

    pieces: Path
    shape: Shape
    role: Role
    module: str  # The name or class of the layer that holds it, in lower case.
    style: Style
    bias: Path | None  # The pieces of the bias beside it.


def _is_equinox_layer(node: Any) -> bool:
    stock = type(node).__module__.startswith("equinox.nn")
    return stock and (hasattr(node, "weight") or hasattr(node, "weight_ih"))


def _sibling_bias(path: Path, shape: Shape, modules: Modules) -> Path | None:
    """Finds the bias beside a kernel: `bias` for `kernel`, `b1` for `w1`, or in a pair."""
    name, siblings = path[-1] if path else "", modules.get(path[:-1], {})
    for word in ("bias", "biases", "b"):
        for bias in (_KERNEL.sub(word, name), _KERNEL.sub(word, name.lower())):
            if bias != name and (bias,) in siblings:
                return (*path[:-1], bias)
    if name == "0" and len(siblings) == 2 and len(siblings.get(("1",), shape)) < len(shape):
        return (*path[:-1], "1")
    return None


def _role(name: str, module: str, shape: Shape, bias: Shape | None) -> Role:
    vector = sum(size > 1 for size in shape) <= 1
    if _BIAS.fullmatch(name) or (vector and _SHORT_BIAS.fullmatch(name)):
        return Role.BIAS
    if name == "scale" or (vector and name == "gamma"):
        return Role.SCALE
    if name == "weight":
        normalizes = len(shape) == 1 or _NORM.search(module) if bias is None else bias == shape
        if normalizes and not (bias is None and len(shape) > 2):
            return Role.SCALE
    if len(shape) < 2 or 0 in shape or _TOKEN.fullmatch(name):
        return Role.OTHER
    # A patch embedding is a convolution, and a projection that embeds has a bias.
    table = name == "weight" and bias is None and len(shape) == 2 and _EMBEDDING.search(module)
    return Role.EMBEDDING if table or _EMBEDDING.search(name) else Role.KERNEL


def _style(name: str, keys: jax.tree_util.KeyPath) -> Style:
    if name in ("kernel", "embedding"):
        return Style.FLAX
    last = keys[-1] if keys else None
    flat = "." in str(getattr(last, "key", ""))
    if "weight" in name.split("_"):
        return Style.TORCH if flat or isinstance(last, jax.tree_util.GetAttrKey) else Style.UNKNOWN
    return Style.PLAIN


def read_names(params: PyTree) -> tuple[list[Named], Modules]:
    """Returns what each leaf's name says, and the tree's weights by module."""
    keyed, state = jax.tree.leaves_with_path(params), state_indices(params)
    split = [pieces(path) for path in paths(params)]
    shapes = {path: np.shape(x) for path, (_, x) in zip(split, keyed, strict=True) if is_inexact(x)}
    modules: Modules = {}
    for path, shape in shapes.items():
        for depth in range(len(path)):
            modules.setdefault(path[:depth], {})[path[depth:]] = shape
    biases = {path: _sibling_bias(path, shape, modules) for path, shape in shapes.items()}
    is_bias = set(biases.values())
    named = []
    for i, owner in enumerate(owners(params, _is_equinox_layer)):
        path, (keys, leaf) = split[i], keyed[i]
        name, bias = path[-1].lower() if path else "", biases.get(path)
        module = next((piece for piece in reversed(path[:-1]) if not piece.isdigit()), "")
        module = (module if owner is None else type(owner).__name__).lower()
        if i in state or not is_inexact(leaf):
            role = Role.STATISTIC if i in state else Role.OTHER
        elif path in is_bias:
            role = Role.BIAS
        else:
            role = _role(name, module, shapes[path], shapes[bias] if bias else None)
        named.append(
            Named(path, getattr(leaf, "shape", ()), role, module, _style(name, keys), bias)
        )
    return named, modules
