import jax
import jax.numpy as jnp
import pytest

from _lossax.checks import check_count, check_number, check_rate, import_extra


@pytest.mark.parametrize("value", [-1, float("nan"), "1", None, jnp.ones(2), jnp.float32(0)])
def test_bad_numbers_are_named(value):
    with pytest.raises(ValueError, match="`rate` must be positive"):
        check_number("rate", value, lambda number: number > 0, "positive")


def test_traced_numbers_are_not_read():
    seen = []
    check = lambda value: check_number("rate", value, seen.append, "anything")
    jax.eval_shape(check, 1.0)
    assert not seen


def test_only_a_rate_may_be_a_schedule():
    check_rate("rate", lambda count: 1.0)
    with pytest.raises(ValueError, match="`rate` must be a schedule or at least 0"):
        check_rate("rate", -1)
    with pytest.raises(ValueError, match=r"`damping` must be a number.*inject_hyperparams"):
        check_number("damping", lambda count: 1.0, lambda number: number > 0, "positive")


@pytest.mark.parametrize(
    ("value", "message"),
    [(0, "at least 1"), (2.0, "integer"), (True, "integer"), (jnp.int32(2), "static_args")],
)
def test_bad_counts_are_named(value, message):
    with pytest.raises(ValueError, match=f"`memory`.*{message}"):
        check_count("memory", value)


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"absent_module is not installed.*\[html\]"):
        import_extra("absent_module", "html")
