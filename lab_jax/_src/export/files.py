"""Packed models as safetensors files.

The file's metadata has `format`, `version`, a CRC-32 `checksum`, and `leaves`: a JSON list
with each leaf's `path`. A plain leaf is one tensor, named by its path. A packed leaf also lists
its `shape`, `dtype` and `alphabet`, and has the tensors `NAME:scale`, perhaps
`NAME:negative_scale`, and `NAME:bits`. That is uint8 with a row for each bit of a code's
position in the alphabet, holding the weights in row-major order, eight to a byte, lowest bit first.
"""

import json
import math
import os
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from _lossax.io.files import PathLike, atomic_write
from _lossax.trees import PyTree, check_alike, is_key, paths
from lab_jax._src.export.packed import PackedArray, from_words, is_packed, matrix_shape, to_words
from lab_jax._src.leaves import Name, by_name, label, replace

FORMAT = "lab_jax"
VERSION = 1

Tensors = dict[str, np.ndarray]


def _checksum(listing: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(listing.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return f"{checksum:08x}"


def _to_tensors(name: Name, leaf: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a leaf's entry in the listing, and its arrays by the suffix of their names."""
    if is_packed(leaf):
        bits = np.asarray(from_words(leaf.words, matrix_shape(leaf.shape)[0]))
        arrays = {
            ":bits": np.packbits(bits.reshape(leaf.bits, -1), 1, bitorder="little"),
            ":scale": leaf.scale,
        }
        if leaf.negative_scale is not None:
            arrays[":negative_scale"] = leaf.negative_scale
        return {"shape": leaf.shape, "dtype": leaf.dtype.name, "alphabet": leaf.alphabet}, arrays
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"The leaf {label(name)} is a {type(leaf).__name__}, not an array: leave it out."
        )
    if isinstance(leaf, jax.Array) and is_key(leaf):
        return {"key": str(jax.random.key_impl(leaf))}, {"": jax.random.key_data(leaf)}
    return {}, {"": leaf}


def _on_device(array: np.ndarray) -> Any:
    """Leaves 64-bit data on the host unless JAX is set to keep its precision."""
    return (
        jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    )


def _from_tensors(entry: dict[str, Any], tensors: Tensors) -> Any:
    name = label(entry["path"])
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(tensors[name]), impl=entry["key"])
    if "alphabet" not in entry:
        return _on_device(tensors[name])
    shape, negative = tuple(entry["shape"]), tensors.get(f"{name}:negative_scale")
    bits = np.unpackbits(tensors[f"{name}:bits"], 1, bitorder="little")[:, : math.prod(shape)]
    return PackedArray(
        words=to_words(bits.reshape(len(bits), *matrix_shape(shape))),
        scale=_on_device(tensors[f"{name}:scale"]),
        negative_scale=None if negative is None else _on_device(negative),
        alphabet=tuple(entry["alphabet"]),
        shape=shape,
        dtype=jnp.dtype(entry["dtype"]),
    )


def save(path: PathLike, packed: PyTree) -> None:
    """Writes the result of `pack` as a safetensors file, all of it or nothing.

    A quantized leaf takes exactly its rule's bits for each weight, rounded up to whole bytes, plus
    its scales. Other leaves are stored as they are.
    """
    if not any(map(is_packed, by_name(packed, is_packed).values())):
        raise ValueError("`packed` has no packed leaf: pass `lab_jax.pack(params, state)`.")
    entries: dict[str, Any] = {}
    tensors: Tensors = {}
    for name, leaf in zip(
        paths(packed, is_packed), jax.tree.leaves(packed, is_packed), strict=True
    ):
        entry, arrays = _to_tensors(name, leaf)
        named = {label(name) + end: np.asarray(array, order="C") for end, array in arrays.items()}
        if label(name) in entries or named.keys() & tensors.keys():
            raise ValueError(f"Two leaves are both named {label(name)}: rename one.")
        entries[label(name)] = {"path": name} | entry
        tensors |= named
    listing = json.dumps(list(entries.values()), separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "leaves": listing}
    content = safetensors.numpy.save(tensors, metadata | {"checksum": _checksum(listing, tensors)})
    with atomic_write(path) as file:
        file.write(content)


def _read(path: str) -> dict[Name, Any]:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not one from `lab_jax.save`.")
            if metadata.get("version") != str(VERSION):
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this lossax reads "
                    f"version {VERSION}: upgrade to a newer lossax."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or not a safetensors file ({error}): copy or save it again."
        ) from None
    listing = metadata.get("leaves", "")
    if metadata.get("checksum") != _checksum(listing, tensors):
        raise ValueError(f"{path} is damaged, for its checksum is wrong: copy or save it again.")
    return {tuple(entry["path"]): _from_tensors(entry, tensors) for entry in json.loads(listing)}


def _nest(leaves: dict[Name, Any]) -> PyTree:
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
    leaves = _read(os.fspath(path))
    if like is None:
        return _nest(leaves)
    shapes = lambda named: {
        label(name): jax.ShapeDtypeStruct(np.shape(x), "f4") for name, x in named.items()
    }
    check_alike(shapes(leaves), shapes(by_name(like, is_packed)), os.fspath(path), "`like`")
    return replace(like, leaves, is_packed)
