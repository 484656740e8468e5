"""Damping and the three forms of factor, against worked values and dense algebra."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kbfgs_jax._src.linalg import bfgs
from kbfgs_jax._src.linalg.factors import Dense, Diagonal, Limited, precondition
from tests.kbfgs_jax import reference
from tests.kbfgs_jax.helpers import normal

SIZE, ONE = 5, np.ones((1, 1), np.float32)
FORMS = {
    "dense": lambda scale: Dense.identity(scale, SIZE),
    "limited": lambda scale: Limited.identity(scale, SIZE, 3),
}
powers = lambda low, high: st.floats(low, high).map(lambda power: np.float32(10**power))


@jax.jit
def matrix_of(factor):
    return factor.times(jnp.eye(SIZE)[None])[0]


@jax.jit
def update(factor, s, y):
    return factor.update(s, y)


@jax.jit
def damp(factor, s, y, damping, year):
    s, y = bfgs.normalize(s, y)
    s = bfgs.damp_step(s, y, factor.times)
    return s, jnp.where(year == 2020, bfgs.damp_change(s, y, damping), y + damping * s)


@pytest.mark.parametrize(
    ("year", "change", "matrix"),
    [
        (2020, [0.366667, 0.316667], [[2.586325, -0.468376], [-0.468376, 0.858120]]),
        (2021, [0.4, 0.55], [[3.104889, -0.803556], [-0.803556, 0.766222]]),
    ],
)
def test_worked_example(year, change, matrix):
    factor = Dense.identity(ONE, 2)
    s, y = damp(factor, np.array([[1.0, 0]]), np.array([[0, 0.5]]), 0.5, year)
    np.testing.assert_allclose([s[0], y[0]], [[0.8, 0.1], change], atol=1e-6)
    np.testing.assert_allclose(update(factor, s, y)[0].matrix[0], matrix, atol=2e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("year", [2020, 2021])
@hypothesis.given(
    seed=st.integers(0, 999), damping=powers(-3, 4), scale=powers(-25, 25), ratio=powers(-6, 3)
)
def test_secant_equation_and_definiteness_of_the_output_factor(
    form, year, seed, damping, scale, ratio
):
    damping = min(damping, np.float32(1)) if year == 2020 else damping
    factor = FORMS[form](ONE / damping)
    for s, y in np.random.default_rng(seed).normal(size=(5, 2, 1, SIZE)).astype(np.float32):
        s, y = map(np.asarray, damp(factor, scale * s, scale * ratio * y, damping, year))
        factor, accepted = update(factor, s, y)
        matrix = np.asarray(matrix_of(factor), float)
        assert accepted[0]
        rounding = 1e-4 * np.linalg.norm(matrix) * np.linalg.norm(y)
        assert np.linalg.norm(matrix @ y[0] - s[0]) < rounding
        assert np.linalg.eigvalsh(matrix).min() > 0
        assert form == "limited" or np.array_equal(matrix, matrix.T)


@hypothesis.given(
    seed=st.integers(0, 999), damping=powers(-8, 4), scale=powers(-8, 8), rank=st.integers(1, 9)
)
def test_secant_equation_and_definiteness_of_the_input_factor(seed, damping, scale, rank):
    """The moment may be singular, and the damping far below its rounding error."""
    random = np.random.default_rng(seed)
    rows = scale * random.normal(size=(rank, SIZE)).astype(np.float32)
    factor = jax.jit(Dense.inverse)((rows.T @ rows / rank)[None], damping * ONE)
    for _ in range(4):
        assert np.linalg.eigvalsh(np.asarray(factor.matrix[0], float)).min() > 0
        batch = rows * random.uniform(0.5, 2, (rank, 1)).astype(np.float32)
        s = np.asarray(factor.matrix[0]) @ batch.mean(0)
        y = batch.T @ (batch @ s) / rank + damping * s
        factor, accepted = update(factor, s[None], y[None])
        matrix = np.asarray(factor.matrix[0], float)
        assert accepted[0]
        assert np.linalg.norm(matrix @ y - s) < 1e-4 * np.linalg.norm(matrix) * np.linalg.norm(
            y.astype(float)
        )


def test_limited_memory_is_bfgs_on_the_latest_pairs_in_order_of_age():
    factor, pairs = FORMS["limited"](2 * ONE), []
    for s, noise in np.asarray(normal(8, 2, SIZE)):
        pairs.append((s, s + 0.3 * noise))
        factor, _ = update(factor, s[None], pairs[-1][1][None])
        np.testing.assert_allclose(
            matrix_of(factor), reference.from_pairs(2 * np.eye(SIZE), pairs[-3:]), atol=1e-5
        )


@pytest.mark.parametrize("form", FORMS)
def test_undefined_updates_are_refused_one_by_one(form):
    s = np.ones((6, SIZE), np.float32) * np.float32([[1], [0], [1], [1], [np.inf], [1]])
    y = np.ones((6, SIZE), np.float32) * np.float32([[0], [1], [-1], [np.nan], [1], [2]])
    old = FORMS[form](np.ones((6, 1), np.float32))
    new, accepted = update(old, s, y)
    assert accepted.tolist() == [False] * 5 + [True]
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a[:5], b[:5]),
        jax.device_get(new),
        jax.device_get(old),
    )


def test_preconditioning_is_the_kronecker_product():
    s, block = normal(1, SIZE), normal(1, SIZE, SIZE)
    dense, limited = (update(make(ONE), s, s + 0.3 * s**2)[0] for make in FORMS.values())
    for inputs, outputs in [(dense, limited), (limited, dense), (Diagonal(s**2), dense)]:
        expected = np.kron(matrix_of(inputs), matrix_of(outputs)) @ np.ravel(block)
        np.testing.assert_allclose(
            np.ravel(jax.jit(precondition)(inputs, block, outputs)), expected, atol=1e-5
        )


def test_factor_products_keep_full_precision_where_the_default_is_lower():
    def work(s):
        inputs = Dense.inverse(s[..., None] * s[:, None], ONE).update(s, s)[0]
        return precondition(inputs, inputs.matrix, FORMS["limited"](ONE).update(s, s)[0])

    with jax.default_matmul_precision("bfloat16"):
        lines = jax.jit(work).lower(normal(1, SIZE)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)
