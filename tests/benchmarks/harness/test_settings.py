import dataclasses

import pytest

from benchmarks.errors import UsageError
from benchmarks.harness.settings import override


@dataclasses.dataclass(frozen=True)
class Settings:
    epochs: int = 1
    rate: float = 0.1
    augment: bool = False
    limit: int | None = 5
    methods: tuple[str, ...] = ("a",)
    layers: tuple[tuple[int, ...], ...] = ((1, 2), (3,))


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("rate=1e-3", 1e-3),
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
        ("epoch=2", "one of epochs, rate"),
        ("epochs", "NAME=VALUE"),
        ("epochs=1.5", "like epochs=1"),
        ("epochs=-1", "negative"),
        ("rate=nan", "like rate=0.1"),
        ("augment=maybe", "like augment=False"),
        ("layers=a", "like layers=1,2;3"),
    ],
)
def test_bad_assignments_get_a_remedy(assignment, message):
    with pytest.raises(UsageError, match=message):
        override(Settings(), [assignment])
