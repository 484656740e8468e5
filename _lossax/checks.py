"""Argument checks whose messages name the argument and the remedy."""

import contextlib
import importlib
import math
import numbers
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import optax

from _lossax.trees import PyTree

T = TypeVar("T")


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
            "`nnx.Optimizer.update` forwards it; Flax's `TrainState.apply_gradients` does not."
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
