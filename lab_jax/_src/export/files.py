"""Packed models as safetensors files, through `_lossax.io.tensors`.

The header is a list with each leaf's `path`. A plain leaf is one tensor, named by its path. A
packed leaf also lists its `shape`, `dtype`, `alphabet`, `block` and `axes`, and has the tensors
`NAME:scale`, perhaps `NAME:negative_scale` or `NAME:offset`, and `NAME:bits`. That is uint8 with a
row for each bit of a code's position in the alphabet, holding the weights in row-major order, eight
to a byte, lowest bit first.

Version 1 had no `block` or `axes`, and left a last field called `value` out of a leaf's path.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _lossax import model
from _lossax.io.files import PathLike
from _lossax.io.tensors import load_tensors, save_tensors, to_device
from _lossax.trees import Path, PyTree, check_alike, leaf_name, paths
from lab_jax._src.export.packed import (
    from_positions,
    is_packed,
    packing_axes,
    positions_of,
)
from lab_jax._src.leaves import by_name, replace
from lab_jax._src.quantizers.grids import Scales
from lab_jax._src.quantizers.groups import Groups
from lab_jax._src.quantizers.sharing import Axes

FORMAT = "lab_jax"
VERSION = 2


def _to_tensors(leaf: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a leaf's entry in the header, and its arrays by the suffix of their names."""
    if not is_packed(leaf):
        return {}, {"": leaf}
    positions = np.asarray(positions_of(leaf)).ravel()
    planes = [np.packbits(positions & (1 << bit), bitorder="little") for bit in range(leaf.bits)]
    scales = {f":{key}": x for key, x in leaf.group_scales()._asdict().items() if x is not None}
    entry = {"shape": leaf.shape, "dtype": leaf.dtype.name, "alphabet": leaf.alphabet}
    entry |= {"block": leaf.groups.block, "axes": leaf.axes}
    return entry, {":bits": np.stack(planes)} | scales


def _from_tensors(entry: dict[str, Any], tensors: dict[str, Any]) -> Any:
    name = leaf_name(entry["path"])
    if "key" in entry:  # Version 1.
        return jax.random.wrap_key_data(jnp.asarray(tensors.pop(name)), impl=entry["key"])
    if "alphabet" not in entry:
        return to_device(tensors.pop(name))
    shape, dtype = tuple(entry["shape"]), jnp.dtype(entry["dtype"])
    extras = (tensors.pop(f"{name}:{key}", None) for key in Scales._fields[1:])
    scales = Scales(tensors.pop(f"{name}:scale"), *extras)
    planes = np.unpackbits(tensors.pop(f"{name}:bits"), 1, math.prod(shape), "little")
    positions = planes[0]
    for bit in range(1, len(planes)):
        positions |= planes[bit] << bit
    if "block" in entry:
        groups, axes = Groups(shape, tuple(entry["block"])), Axes(*map(tuple, entry["axes"]))
    else:
        groups = Groups.equal(shape, scales.scale.shape)
        (leaf,) = model.read({".".join(entry["path"]): jax.ShapeDtypeStruct(shape, dtype)})
        axes = packing_axes(leaf, groups)
    alphabet = tuple(entry["alphabet"])
    return from_positions(positions.reshape(shape), scales, alphabet, groups, axes, dtype)


def save(path: PathLike, packed: PyTree) -> None:
    """Writes the result of `pack` or `quantize` as a safetensors file, all of it or nothing.

    A quantized leaf takes exactly its rule's bits for each weight, rounded up to whole bytes, plus
    its scales. Other leaves are stored as they are.
    """
    leaves = jax.tree.leaves(packed, is_packed)
    if not any(map(is_packed, leaves)):
        raise ValueError("`packed` has no packed leaf: pass `lab_jax.pack(params, state)`.")
    entries: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for leaf_path, leaf in zip(paths(packed, is_packed), leaves, strict=True):
        name, (entry, arrays) = leaf_name(leaf_path), _to_tensors(leaf)
        named = {name + suffix: array for suffix, array in arrays.items()}
        if name in entries or named.keys() & tensors.keys():
            raise ValueError(f"Two leaves are both named {name}: rename one.")
        entries[name] = {"path": leaf_path} | entry
        tensors |= named
    save_tensors(path, tensors, list(entries.values()), format=FORMAT, version=VERSION)


def _restore_value_fields(leaves: dict[Path, Any], wanted: dict[Path, Any]) -> dict[Path, Any]:
    """Gives back the name `value` to a version-1 leaf that is also a parent, here or in `like`."""
    parents = {name[:depth] for name in leaves for depth in range(len(name))}
    dropped = lambda name: name in parents or (*name, "value") in wanted
    return {(*name, "value") if dropped(name) else name: leaf for name, leaf in leaves.items()}


def _nest(leaves: dict[Path, Any]) -> PyTree:
    if () in leaves:
        return leaves[()]
    tree: dict[str, Any] = {}
    for (*parents, last), leaf in leaves.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return tree


def load(path: PathLike, like: PyTree | None = None) -> PyTree:
    """Reads a file from `save`, with its quantized leaves still packed.

    Args:
        path: The file. Reading it runs no code from it.
        like: A tree whose structure the result takes: the parameters, or their
            `jax.eval_shape`. Without it the result is nested dicts with string keys.

    Raises:
        ValueError: If the file is truncated, damaged, foreign or from a newer version, or if its
            leaves and those of `like` differ in name or shape.
    """
    tensors, entries, version = load_tensors(path, format=FORMAT, version=VERSION)
    try:
        leaves = {tuple(entry["path"]): _from_tensors(entry, tensors) for entry in entries}
        misnamed = list(tensors)
    except KeyError as error:  # Version 1's checksum does not cover the tensors' names.
        misnamed = [error.args[0]]
    if misnamed:
        raise ValueError(f"{path} is damaged at the tensor {misnamed[0]}: copy or save it again.")
    wanted = by_name(like, is_packed)
    if version == 1:
        leaves = _restore_value_fields(leaves, wanted)
    if like is None:
        return _nest(leaves)
    shapes = lambda named: {
        leaf_name(name): jax.ShapeDtypeStruct(np.shape(x), "f4") for name, x in named.items()
    }
    check_alike(shapes(leaves), shapes(wanted), str(path), "`like`")
    return replace(like, leaves, is_packed)
