"""Checking arguments and reading data, with messages that name the argument and the remedy."""

import contextlib
import importlib
import math
import numbers
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.trees import Path, PyTree, leaf_name, map_with_paths

T = TypeVar("T")
_SCALARS = (numbers.Number, np.bool_)


def require_params(params: T | None, owner: str) -> T:
    """Returns ``params``, which optax lets a caller leave out."""
    if params is None:
        raise ValueError(f"{owner} needs the parameters: call `tx.update(grads, state, params)`.")
    return params


def require_value_fn(value_fn: T | None, owner: str) -> T:
    """Returns ``value_fn``, the extra argument that carries the loss to a transformation."""
    if not callable(value_fn):
        raise ValueError(
            f"{owner} needs `value_fn`, this step's loss as a function of the parameters: call "
            "`tx.update(grads, state, params, value_fn=lambda p: loss(p, batch))`. "
            "If you did, something dropped it on the way. `optax.chain` passes no extra arguments "
            "to an `optax.MultiSteps`: chain `optax.GradientTransformationExtraArgs(ms.init, "
            "ms.update)` in its place. `nnx.Optimizer.update` forwards them; Flax's "
            "`TrainState.apply_gradients` does not."
        )
    return value_fn


@contextlib.contextmanager
def calling_value_fn(params: PyTree, if_hidden: str) -> Iterator[None]:
    """Explains the usual reasons for which a `value_fn` fails on the parameters it is given."""
    try:
        yield
    except Exception as error:
        is_hidden = lambda node: isinstance(node, optax.MaskedNode)
        if any(map(is_hidden, jax.tree.leaves(params, is_leaf=is_hidden))):
            raise ValueError(
                "`value_fn` failed on the placeholders that `optax.masked` or `optax.partition` "
                f"put in place of hidden leaves. {if_hidden}"
            ) from error
        if type(params).__module__.startswith("flax.nnx"):
            error.add_note(
                "Under `nnx.Optimizer`, `value_fn` gets an `nnx.State` and must not change the "
                "model. Before the gradient, take `graph, _, rest = nnx.split(nnx.clone(model), "
                "nnx.Param, ...)`, and pass `value_fn=lambda p: loss(nnx.merge(graph, p, rest, "
                "copy=True))`."
            )
        raise


def check_number(name: str, value: Any, holds: Callable[[float], bool], expected: str) -> None:
    """Checks a hyper-parameter if it is concrete; traced values pass."""
    if isinstance(value, jax.core.Tracer):
        return
    if callable(value):
        raise ValueError(
            f"`{name}` must be a number; got a function. To schedule an option of an optimizer, "
            "use `optax.inject_hyperparams`."
        )
    try:
        valid = holds(float(value))
    except (TypeError, ValueError):
        valid = False
    if not valid or isinstance(value, str):
        raise ValueError(f"`{name}` must be {expected}; got {value!r}.")


def check_rate(name: str, value: Any) -> None:
    """Checks a step size, which may also be a schedule."""
    if not callable(value):
        check_number(name, value, lambda rate: 0 <= rate < math.inf, "a schedule or at least 0")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Checks an integer that sets a shape or a loop length, and so cannot be traced."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        hint = (
            f" Under `optax.inject_hyperparams`, pass `static_args={name!r}`."
            if isinstance(value, jax.Array)
            else ""
        )
        raise ValueError(f"`{name}` must be an integer of at least {minimum}; got {value!r}.{hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says in one line which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: install lossax with its `{extra}` extra, "
            f'as in `pip install ".[{extra}]"`.',
            name=error.name,
        ) from None


def is_sparse(value: Any) -> bool:
    """Whether a value is a SciPy sparse matrix or array."""
    # Whoever holds one has imported the module, which is slow to import.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def as_array(value: Any, name: str, *, keep_sparse: bool = False) -> Any:
    """Returns one container of numbers as a NumPy array, or says what in it is no number.

    It takes data frames and series, nested lists, object, masked and record arrays, sparse
    matrices, and whatever else `np.asarray` reads. A JAX array stays where it is, and a NumPy
    array of numbers is not copied.

    Args:
        value: The container.
        name: What to call it in a message, such as "`data`".
        keep_sparse: Return a sparse matrix in CSR form, for a caller that converts a few rows at
            a time with `as_array(matrix[rows], name)`. Otherwise it becomes dense.
    """
    if isinstance(value, jax.Array):
        return value
    if is_sparse(value):
        return value.tocsr() if keep_sparse else value.toarray()
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill them in, or drop those examples.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(_ragged(name)) from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    if array.dtype.names:
        return _from_columns([(column, array[column]) for column in array.dtype.names], name)
    if _holds_numbers(array):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if array.ndim == 2 and hasattr(value, "columns"):
        return _from_columns(list(zip(value.columns, array.T, strict=True)), name)
    return _from_objects(array, name)


def as_arrays(tree: PyTree, name: str, *, keep_sparse: bool = False) -> PyTree:
    """Applies `as_array` to each container in a tree. A nested list of numbers is one array."""

    def convert(path: Path, leaf: Any) -> Any:
        where = f"{leaf_name(path)} of {name}" if path else name
        return as_array(leaf, where, keep_sparse=keep_sparse)

    return map_with_paths(convert, tree, is_leaf=_is_one_container)


def _holds_numbers(array: np.ndarray) -> bool:
    # The second test admits bfloat16 and its kin, whose kind is "V".
    return array.dtype.kind in "biufc" or (
        array.dtype.kind == "V" and jnp.issubdtype(array.dtype, jnp.number)
    )


def _is_one_container(node: Any) -> bool:
    first = node
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(node, Iterator) or (isinstance(node, list) and isinstance(first, _SCALARS))


def _ragged(name: str) -> str:
    return f"The rows of {name} differ in length or shape. Pad them to one shape."


def _from_columns(columns: list[tuple[Any, np.ndarray]], name: str) -> np.ndarray:
    parts = [as_array(x, f"The column {label!r} of {name}") for label, x in columns]
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"The columns of {name} differ in shape. Pass them as a dictionary.")
    return np.stack(parts, axis=-1)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Reads an array whose entries are Python numbers, or equal rows of them."""
    entries = array.ravel().tolist() if array.dtype == object else list(array.flat[:1])
    if entries and all(isinstance(entry, list | tuple) or np.ndim(entry) for entry in entries):
        rows = [as_array(entry, name) for entry in entries]
        if len({row.shape for row in rows}) > 1:
            raise ValueError(_ragged(name))
        return np.stack(rows).reshape(array.shape + rows[0].shape)
    for entry in entries:
        if not isinstance(entry, _SCALARS) or isinstance(entry, np.timedelta64):
            raise TypeError(
                f"{name} must hold numbers, but holds {str(entry)[:40]!r}, of type "
                f"{type(entry).__name__}. Encode text, dates and categories as numbers, and fill "
                "in or drop missing values."
            )
    result = np.array(entries)  # Decimals and fractions stay objects.
    return (result if _holds_numbers(result) else result.astype(float)).reshape(array.shape)
