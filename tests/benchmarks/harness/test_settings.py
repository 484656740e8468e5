import dataclasses
from typing import Literal

import pytest

from benchmarks.errors import UsageError
from benchmarks.harness.settings import OrZero, override


@dataclasses.dataclass(frozen=True)
class Settings:
    epochs: int = 1
    warmup: int = 0
    extra: OrZero = 2
    shape: Literal["wide", "deep"] = "wide"
    rate: float = 0.1
    augment: bool = False
    limit: int | None = 5
    methods: tuple[str, ...] = ("a",)
    layers: tuple[tuple[int, ...], ...] = ((1, 2), (3,))


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("rate=1e-3", 1e-3),
        ("warmup=0", 0),
        ("extra=0", 0),
        ("rate=0", 0),
        ("augment=True", True),
        ("limit=none", None),
        ("limit=3", 3),
        ("methods=x, y", ("x", "y")),
        ("layers=4;5,6", ((4,), (5, 6))),
    ],
)
def test_values_are_read_by_type(assignment, value):
    assert override(Settings(), [assignment]) == Settings(**{assignment.split("=")[0]: value})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=2", "one of epochs, warmup"),
        ("epochs", "NAME=VALUE"),
        ("epochs=1.5", "like epochs=1"),
        ("epochs=0", "whole numbers from 1"),
        ("epochs=4294967296", "like epochs=1"),
        ("limit=0", "whole numbers from 1"),
        ("layers=1;0,2", "whole numbers from 1"),
        ("extra=-1", "negative"),
        ("shape=tall", "out of: wide, deep"),
        ("rate=nan", "like rate=0.1"),
        ("augment=maybe", "like augment=False"),
        ("layers=a", "like layers=1,2;3"),
    ],
)
def test_bad_assignments_get_a_remedy(assignment, message):
    with pytest.raises(UsageError, match=message):
        override(Settings(), [assignment])
