"""Named arrays and a JSON header in one safetensors file, which comes back whole or is refused.

The file's metadata holds `format`, `version`, `header`, `types` and `checksum`. The last is the
SHA-256 of the other entries and of each tensor's name, dtype, shape and bytes. `types` lists what
safetensors cannot say: random keys, stored as their words, and dtypes that it lacks, stored as
uint8 with a last axis of bytes.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from _lossax.io.files import PathLike, as_path, atomic_write
from _lossax.sharding import to_numpy
from _lossax.trees import is_key

# What every release of safetensors can write.
_COMMON = {
    "BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F16": "float16", "F32": "float32", "F64": "float64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
# A version-1 file may also hold what only later releases write.
_DTYPES = _COMMON | {
    "C64": "complex64", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_METADATA = "__metadata__"

Tensors = dict[str, np.ndarray]


class Contents(NamedTuple):
    """What a file holds."""

    arrays: dict[str, Any]  # NumPy arrays, and typed random keys.
    header: Any
    version: int


def save_tensors(
    path: PathLike, arrays: Mapping[str, Any], header: Any, *, format: str, version: int
) -> None:
    """Writes arrays of any numeric dtype, and typed random keys, atomically.

    Args:
        path: A local path or a URL.
        arrays: By name. If one spans processes, all of them must call this.
        header: Data for JSON.
        format: The package that writes the file, such as "lab_jax".
        version: That of the package's header and names, from 2 on.
    """
    tensors, types = {}, {}
    for name, array in arrays.items():
        tensors[name], kind = _encode(name, array)
        if kind:
            types[name] = kind
    metadata = {"format": format, "version": str(version), "types": json.dumps(types)}
    metadata["header"] = json.dumps(header, separators=(",", ":"))
    content = safetensors.numpy.save(tensors, metadata | {"checksum": _checksum(metadata, tensors)})
    with atomic_write(path) as file:
        file.write(content)


def load_tensors(path: PathLike, *, format: str, version: int) -> Contents:
    """Reads a file of this `format`, of `version` or an earlier one. It runs no code from it.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it is truncated, damaged, of another format or of a later version.
    """
    damaged = lambda why: ValueError(f"{path} is damaged, for {why}: copy or save it again.")
    metadata, tensors = _read(path)
    if format in metadata:  # Version 1 of `rbm_jax`: one entry, and no checksum.
        try:
            return Contents(tensors, json.loads(metadata[format]), 1)
        except ValueError:
            raise damaged("its header is not JSON") from None
    if metadata.get("format") != format:
        raise ValueError(f"{path} is a safetensors file, but not one from `{format}.save`.")
    found, checksum = metadata.get("version", "?"), metadata.pop("checksum", None)
    if found not in [str(known) for known in range(1, version + 1)]:
        raise ValueError(
            f"{path} has format version {found}, and this lossax reads up to version {version}: "
            "upgrade to a newer lossax."
        )
    if checksum != (_version_1_checksum if found == "1" else _checksum)(metadata, tensors):
        raise damaged("its checksum is wrong")
    if found == "1":  # Of `lab_jax`.
        return Contents(tensors, json.loads(metadata["leaves"]), 1)
    types = json.loads(metadata["types"])
    arrays = {name: _decode(tensor, **types.get(name, {})) for name, tensor in tensors.items()}
    return Contents(arrays, json.loads(metadata["header"]), int(found))


def to_device(array: Any) -> Any:
    """Returns a JAX array, but leaves 64-bit data on the host where JAX would round it."""
    whole = is_key(array) or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if whole else array


def _encode(name: str, array: Any) -> tuple[np.ndarray, dict[str, str]]:
    """Returns the tensor to store, and what `_decode` needs besides."""
    if name == _METADATA:
        raise ValueError(f"safetensors keeps the name {name} for itself: rename that leaf.")
    host = to_numpy(array)
    if not (host.dtype == bool or jnp.issubdtype(host.dtype, jnp.number)):
        raise TypeError(
            f"The leaf {name} is a {type(array).__name__} of dtype {host.dtype}, not an array of "
            "numbers: leave it out."
        )
    # safetensors would store a transposed view in the order of its memory.
    host = np.asarray(host, jnp.dtype(host.dtype.name), order="C")
    if is_key(array):
        return host, {"key": str(jax.random.key_impl(array))}
    if host.dtype.name in _COMMON.values():
        return host, {}
    return host[..., None].view(np.uint8), {"dtype": host.dtype.name}


def _decode(tensor: np.ndarray, key: str | None = None, dtype: str | None = None) -> Any:
    if key:
        return jax.random.wrap_key_data(jnp.asarray(tensor), impl=key)
    return tensor.view(jnp.dtype(dtype))[..., 0] if dtype else tensor


def _read(path: PathLike) -> tuple[dict[str, str], Tensors]:
    file = as_path(path)
    if not file.exists() or file.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    content = file.read_bytes()
    try:
        # safetensors' own NumPy readers know no float8.
        tensors = {
            name: np.frombuffer(view["data"], _DTYPES[view["dtype"]]).reshape(view["shape"])
            for name, view in sorted(safetensors.deserialize(content))
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}): copy or save it "
            "again."
        ) from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get(_METADATA) or {}, tensors


def _checksum(metadata: dict[str, str], tensors: Tensors) -> str:
    layout = {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}
    checksum = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _version_1_checksum(metadata: dict[str, str], tensors: Tensors) -> str:
    checksum = zlib.crc32(metadata.get("leaves", "").encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return f"{checksum:08x}"
