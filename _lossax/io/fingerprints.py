"""Hashes by which a run that resumes tells its own saved work from another run's.

Each is the same in every process and on every device. That of a traced computation may change with
JAX's release, which leads to a refusal and never to a wrong result.
"""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.jaxpr.traced import Traced, trace
from _lossax.sharding import to_numpy
from _lossax.trees import PyTree, is_key

_BLOCK_BYTES = 2**24  # So that a memory map or a strided view is never copied whole.
_DIGITS = 32  # 128 bits: no collision by chance, and short enough for a message.


def fingerprint(*values: Any) -> str:
    """Returns a hash of every element, dtype, shape and name in `values`.

    They may hold arrays (JAX, NumPy, memory-mapped, sparse), random keys, numbers, strings,
    dataclasses, pytrees, `Traced` programs, and iterators, which are read one item at a time.

    Examples:
        >>> fingerprint({"x": np.arange(3)}, "a") == fingerprint({"x": np.array([0, 1, 2])}, "a")
        True
    """
    hasher = hashlib.sha256()
    for piece in _pieces(values):
        content = piece.encode() if isinstance(piece, str) else piece
        hasher.update(len(content).to_bytes(8, "little"))
        hasher.update(content)
    return hasher.hexdigest()[:_DIGITS]


def examples_fingerprint(batches: Iterable[PyTree]) -> str:
    """Returns a hash of a loader's examples, whatever their order and their split into batches.

    It is the sum of the examples' hashes. Each batch is a tree of arrays with one leading axis.
    """
    total = 0
    for batch in batches:
        arrays, structure = jax.tree.flatten(jax.tree.map(to_numpy, batch))
        layout = fingerprint(_text(structure), [(x.dtype.name, x.shape[1:]) for x in arrays])
        for example in zip(*arrays, strict=True):
            content = b"".join([layout.encode(), *(x.tobytes() for x in example)])
            total += int.from_bytes(hashlib.sha256(content).digest(), "little")
    return fingerprint(total)


def function_fingerprint(fn: Callable[..., PyTree], *args: PyTree) -> str:
    """Returns a hash of what `fn` computes on arguments of these shapes and dtypes.

    That is its traced program with every constant, so a schedule is told from one that departs from
    it only after a million steps. A function that JAX cannot trace has no program: hash its results
    instead, with `fingerprint(map(fn, blocks))`.
    """
    with jax.set_mesh(None):
        return fingerprint(trace(fn, *jax.tree.map(_shape, args)))


def optimizer_fingerprint(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    value_fn: Callable[[PyTree], jax.Array] = lambda params: optax.tree.norm(params, squared=True),
) -> str:
    """Returns a hash of an optimizer's `init` and `update`, schedules and masks included.

    Only the shapes and dtypes of `params` count. `update` gets `value`, `grad` and `value_fn`.
    """
    tx = optax.with_extra_args_support(optimizer)

    def update(grads: PyTree, state: PyTree, params: PyTree) -> PyTree:
        extras = {"value": value_fn(params), "grad": grads, "value_fn": value_fn}
        return jax.tree.leaves(tx.update(grads, state, params, **extras))

    with jax.set_mesh(None):
        state = jax.eval_shape(tx.init, jax.tree.map(_shape, params))
    return fingerprint(
        function_fingerprint(lambda params: jax.tree.leaves(tx.init(params)), params),
        function_fingerprint(update, params, state, params),
    )


def check_same_run(
    stored: Mapping[str, Any], current: Mapping[str, Any], place: object, remedy: str
) -> None:
    """Raises a ``ValueError`` that names the first setting in which two runs differ.

    Args:
        stored: The settings kept with the saved work, as read from JSON. One that it lacks, as an
            earlier format may, is not compared.
        current: This run's, by the names that the user knows: numbers, strings and fingerprints.
        place: The file or folder, for the message.
        remedy: The message's last sentence.
    """
    for name, ours in current.items():
        if fingerprint(theirs := stored.get(name, ours)) != fingerprint(ours):
            hashed = isinstance(ours, str) and re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", ours)
            difference = "differs" if hashed else f"is {theirs}, not {ours}"
            raise ValueError(f"{place} holds a run whose {name} {difference}. {remedy}")


def _pieces(value: Any) -> Iterator[str | bytes]:
    """Yields a description from which the value could be rebuilt."""
    if value is None or type(value) in (bool, int, float, complex, str):
        yield repr(value)
    elif isinstance(value, bytes):
        yield from ("bytes", value)
    elif isinstance(value, Traced):
        yield value.describe()
    elif isinstance(value, jax.Array | np.ndarray | np.generic):
        yield from _array_pieces(value)
    elif isinstance(value, list | tuple | Iterator):
        yield "["
        for item in value:
            yield from _pieces(item)
        yield "]"
    elif isinstance(value, Mapping):
        yield from _pieces(["mapping", sorted(value.items(), key=lambda item: repr(item[0]))])
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        yield from _pieces([type(value).__name__, fields])
    elif not jax.tree_util.all_leaves([value]):
        leaves, structure = jax.tree.flatten(value)
        yield from _pieces([_text(structure), leaves])
    elif hasattr(value, "tocsr"):
        rows = value.tocsr()
        yield from _pieces(["sparse", rows.shape, rows.indptr, rows.indices, rows.data])
    elif hasattr(value, "__array__"):
        yield from _array_pieces(value)
    else:
        raise TypeError(
            f"A {type(value).__name__} has no fingerprint, so a run that depends on one cannot be "
            "resumed safely. Pass arrays, numbers, strings or dataclasses of them."
        )


def _array_pieces(value: Any) -> Iterator[str | bytes]:
    array = to_numpy(value)
    yield f"{value.dtype if is_key(value) else array.dtype}{array.shape}"
    if array.dtype.hasobject:  # Its bytes are addresses.
        yield from _pieces(array.tolist())
        return
    array = np.atleast_1d(array)
    rows = max(1, _BLOCK_BYTES // max(1, array.itemsize * math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):
        yield array[start : start + rows].tobytes()


def _text(structure: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(structure))


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    """Drops the sharding, so that a run can resume on other devices."""
    return jax.ShapeDtypeStruct(
        np.shape(leaf), leaf.dtype if is_key(leaf) else jnp.result_type(leaf)
    )
