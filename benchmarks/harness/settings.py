"""Overriding an experiment's settings from the command line."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

from ..errors import UsageError

# An integer setting is a size or a count, so at least 1, unless it has this type or defaults to 0.
OrZero: TypeAlias = Annotated[int, "may be 0"]


def override(settings: Any, assignments: Iterable[str]) -> Any:
    """Applies ``name=value`` strings to a dataclass, reading each value by its field's type."""
    hints = typing.get_type_hints(type(settings), include_extras=True)
    for field in dataclasses.fields(settings):
        if hints[field.name] is int and field.default == 0:
            hints[field.name] = OrZero
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name not in hints:
            raise UsageError(
                f"Cannot set {assignment!r}: write NAME=VALUE with one of {', '.join(hints)}."
            )
        try:
            settings = dataclasses.replace(settings, **{name: _parse(text, hints[name])})
        except (ValueError, KeyError):
            raise UsageError(
                f"Cannot set {name} to {text!r}: write a value like {name}="
                f"{_spell(getattr(settings, name))}{_limits(hints[name])}."
            ) from None
    return settings


def _parse(text: str, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        optional = types.NoneType in arguments and text.lower() == "none"
        return None if optional else _parse(text, arguments[0])
    if origin is tuple:
        separator = ";" if typing.get_origin(arguments[0]) is tuple else ","
        items = [item.strip() for item in text.split(separator)] if text else []
        kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        return tuple(_parse(*pair) for pair in zip(items, kinds, strict=True))
    if origin is typing.Literal:
        return {str(choice): choice for choice in arguments}[text]
    if kind is bool:
        return {"true": True, "false": False}[text.lower()]
    if kind is str:
        return text
    number = {int: int, OrZero: int, float: float}[kind](text)
    # JAX counts in 32 bits.
    if not (1 if kind is int else 0) <= number < (math.inf if kind is float else 2**31):
        raise ValueError(text)
    return number


def _limits(kind: Any) -> str:
    """Says which values a type admits, as the end of a sentence."""
    if typing.get_origin(kind) is typing.Literal:
        return f", out of: {', '.join(map(str, typing.get_args(kind)))}"
    if kind in (OrZero, float):
        return ", with no negative number"
    if arguments := typing.get_args(kind):
        return _limits(arguments[0])
    return ", with whole numbers from 1" if kind is int else ""


def _spell(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return (";" if value and isinstance(value[0], tuple) else ",").join(map(_spell, value))
