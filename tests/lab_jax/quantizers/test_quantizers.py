import functools
import itertools

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import arrays

import lab_jax
from tests.lab_jax.helpers import RULES, error, normal, start

W, D = np.float32([0.9, -0.5, 0.1, -0.1]), np.float32([1, 3, 2, 2])
ROUNDING = 2.0**-15  # Scales keep 16 significant bits.

weights = arrays(np.float32, 6, elements=st.integers(-1000, 1000).map(lambda n: n / 256))
curvatures = arrays(np.float32, 6, elements=st.integers(-6, 6).map(lambda n: 2.0**n))


def best_error(w, d, alphabet, two_scales=False):
    """Tries every assignment of codes, each with its least-squares scales."""
    w, d = np.float64(w), np.float64(d)
    codes = np.array(list(itertools.product(alphabet, repeat=len(w))), float)
    q = np.zeros_like(codes)
    for side in (np.maximum(codes, 0), np.minimum(codes, 0)) if two_scales else (codes,):
        scale = (side @ (d * w)) / np.maximum(side**2 @ d, 1e-300)
        q += np.maximum(scale, 0)[:, None] * side
    return ((q - w) ** 2 @ d).min()


@pytest.mark.parametrize(
    ("rule", "d", "expected"),
    [
        ("binary", D, [0.35, -0.35, 0.35, -0.35]),
        ("binary", 1.0, [0.4, -0.4, 0.4, -0.4]),
        ("unscaled", D, [1, -1, 1, -1]),
        ("twn", D, [0.7, -0.7, 0, 0]),
        ("ternary", D, [0.6, -0.6, 0, 0]),
        ("approximate", D, [0.6, -0.6, 0, 0]),
        ("two_scales", D, [0.9, -0.5, 0, 0]),
    ],
)
def test_worked_example(rule, d, expected):
    np.testing.assert_allclose(RULES[rule]()(W, d), expected, rtol=ROUNDING)


@pytest.mark.parametrize(
    ("rule", "alphabet"), [("binary", (-1, 1)), ("ternary", (-1, 0, 1)), ("two_scales", (-1, 0, 1))]
)
@hypothesis.settings(max_examples=100)
@hypothesis.given(w=weights, d=curvatures)
def test_matches_brute_force(rule, alphabet, w, d):
    best = best_error(w, d, alphabet, two_scales=rule == "two_scales")
    assert error(RULES[rule]()(w, d), w, d) == pytest.approx(best, abs=1e-6 * error(0, w, d))


def test_exact_ternary_escapes_the_local_minimum_that_traps_the_approximate_rule():
    w = np.float32([4, 1.2, -1.2, 1.2, 0, 0])
    assert lab_jax.ternary(exact=False)(w).tolist() == pytest.approx(
        [1.9, 1.9, -1.9, 1.9, 0, 0], 1e-4
    )
    assert lab_jax.ternary()(w).tolist() == [4, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("bits", "spacing", "magnitudes"),
    [(3, "linear", [1, 2, 3]), (4, "linear", range(1, 8)), (4, "log", 2 ** np.arange(7))],
)
def test_multibit_has_nearest_codes_and_nearly_the_best_scale(bits, spacing, magnitudes):
    w, d = normal(4000), np.exp(normal(4000, seed=1))
    grid = np.array(sorted([0, *magnitudes, *(-m for m in magnitudes)])) / max(magnitudes)
    nearest = lambda top: top * grid[np.abs(w[:, None] - top * grid).argmin(1)]
    q = np.asarray(lab_jax.multibit(bits, spacing, block_size=None)(w, d))
    # Boundaries at geometric means would fail this; the ternary formula for the scale, the next.
    np.testing.assert_allclose(q, nearest(np.float64(q.max())), rtol=1e-6)
    assert error(q, w, d) < 1.02 * min(error(nearest(top), w, d) for top in np.arange(1, 5, 0.02))


def test_one_and_two_bits_are_the_binary_and_ternary_rules():
    assert lab_jax.multibit(1, per_channel=True) == lab_jax.binary(per_channel=True)
    assert lab_jax.multibit(2, "log") == lab_jax.ternary()


def test_zeros_have_the_sign_plus_one():
    x = np.float32([0.0, -0.0, 0.3, -0.3])
    assert lab_jax.sign(x).tolist() == [1, 1, 1, -1]
    assert np.sign(lab_jax.binary()(x)).tolist() == [1, 1, 1, -1]


class TestSign(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_gradient_passes_up_to_one_inclusive(self):
        gradient = self.variant(jax.grad(lambda x: lab_jax.sign(x).sum()))
        assert gradient(jnp.arange(-2.0, 3.0)).tolist() == [0, 1, 1, 1, 0]

    def test_huge_inputs_and_nan(self):
        x = jnp.array([3e7, -jnp.inf, jnp.nan], jnp.bfloat16)
        assert lab_jax.sign(x).dtype == jnp.bfloat16
        np.testing.assert_array_equal(np.float32(lab_jax.sign(x)), [1, -1, np.nan])


@pytest.mark.parametrize("rule", RULES)
def test_a_nan_weight_shows(rule):
    assert np.isnan(RULES[rule]()(np.float32([0.9, np.nan, 0.1, -0.1]), D)[1])


@pytest.mark.parametrize("rule", [name for name in RULES if name != "unscaled"])
def test_tiny_weights_and_curvatures_keep_their_codes(rule):
    tiny = np.float32(2.0**-90)
    np.testing.assert_array_equal(RULES[rule]()(W * tiny, D * tiny) / tiny, RULES[rule]()(W, D))
    np.testing.assert_array_equal(RULES[rule]()(0 * W, D), 0)
    np.testing.assert_array_equal(RULES[rule]()(W, 0 * D), RULES[rule]()(W, 0 * D + 1))


def test_a_side_without_weights_has_no_effect():
    np.testing.assert_array_equal(RULES["two_scales"]()(abs(W), D), RULES["ternary"]()(abs(W), D))


@pytest.mark.parametrize("rule", ["binary", "twn", "ternary", "linear"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 3, 4, 8), None), ((3, 3, 8, 4), 2)])
def test_each_channel_is_quantized_as_if_alone(rule, shape, axis):
    w, d = normal(*shape), np.exp(normal(*shape, seed=1))
    stated = {} if axis is None else {"channel_axis": axis}
    q = RULES[rule](per_channel=True, **stated)(w, d)
    for q1, w1, d1 in zip(*(np.moveaxis(x, axis or -1, 0) for x in (q, w, d)), strict=True):
        np.testing.assert_allclose(q1, RULES[rule]()(w1, d1), rtol=4 * ROUNDING)
    assert len(np.unique(np.abs(np.moveaxis(q, axis or -1, 0)).max((1, 2, 3)))) == 8


@pytest.mark.parametrize("rule", ["binary", "approximate", "ternary"])
@pytest.mark.parametrize("rows", [3, 130, 131])  # Large leaves are summed another way.
def test_stacked_layers_with_fused_gates(rule, rows):
    w = normal(2, rows, 64) * np.float32(np.repeat([1, 2, 4, 8], 16))
    q = RULES[rule](channel_axis=0, groups={-1: 4})(w)
    for layer, gate in itertools.product(range(2), range(4)):
        block = np.s_[layer, :, 16 * gate : 16 * (gate + 1)]
        alone = RULES[rule]()(w[block])
        assert error(q[block], w[block], 1) == pytest.approx(error(alone, w[block], 1), rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab_jax.multibit(0), "`bits` must be an integer of at least 1"),
        (lambda: lab_jax.multibit(9), "at most 8"),
        (lambda: lab_jax.multibit(7, "log"), "at most 6"),
        (lambda: lab_jax.multibit(3, "cubic"), "`spacing`"),
        (lambda: lab_jax.ternary(rounds=0), "`rounds`"),
        (lambda: lab_jax.binary(groups=4), "`groups` must map axes"),
        (lambda: lab_jax.binary(per_chanel=True), "per_chanel"),
        (lambda: lab_jax.binary(groups={0: 3})(W), "cannot cut axis 0"),
        (lambda: lab_jax.binary(channel_axis=1)(W), "distinct axes"),
        (lambda: lab_jax.binary()(np.arange(3)), "floating"),
        (lambda: lab_jax.binary()(W, D[:3]), "`d` must broadcast"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "rule",
    [
        lab_jax.binary,
        lab_jax.twn,
        lab_jax.ternary,
        functools.partial(lab_jax.multibit, 3),
        functools.partial(lab_jax.multibit, 3, zero_point=True),
    ],
)
def test_each_block_is_quantized_as_if_alone_and_the_last_may_be_short(rule):
    w, d = normal(48, 3) * np.float32([1] * 32 + [100] * 16)[:, None], np.exp(normal(48, 3, seed=1))
    q = rule(block_size=32)(w, d)
    for rows in (np.s_[:32], np.s_[32:]):
        alone = rule(block_size=32)(w[rows], d[rows])
        expected = error(alone, w[rows], d[rows])
        assert error(q[rows], w[rows], d[rows]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("bits", [2, 4])
def test_all_levels_come_near_the_best_scale_of_either_sign(bits):
    w, half = normal(32, 200), 2 ** (bits - 1)
    rounded = lambda scale: np.clip(np.round(w / scale), -half, half - 1) * scale
    scales = np.outer(np.linspace(-1.5, 1.5, 600), np.abs(w).max(0) / half)
    best = np.min([((rounded(scale) - w) ** 2).sum(0) for scale in scales], 0).sum()
    q = lab_jax.multibit(bits)(w)
    assert max(len(np.unique(column)) for column in q.T) == 2**bits
    assert best <= error(q, w, 1) < 1.07 * best


def test_a_zero_point_finds_a_grid_that_lies_to_one_side():
    w = 5 + np.float32(np.arange(64).reshape(32, 2) // 2 % 8) / 4
    np.testing.assert_array_equal(lab_jax.multibit(3, zero_point=True)(w), w)


def test_normal_spacing_has_the_levels_of_nf4():
    nf4 = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
    nf4 += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1]
    packed = lab_jax.pack(
        *start(lab_jax.lab(0.1, quantizer=lab_jax.multibit(4, "normal")), W[None])
    )
    np.testing.assert_allclose(np.divide(packed.alphabet, 256), nf4, atol=0.002)
