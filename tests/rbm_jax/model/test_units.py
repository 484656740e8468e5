import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from rbm_jax import Bernoulli, Gaussian, Multinary
from rbm_jax._src.sampling import binomial, bits
from tests.rbm_jax.helpers import KEY, chi_square

DRAWS = 200_000


@pytest.mark.parametrize("n", [1, 2, 7, 255, 600])
def test_draws_are_binomial_in_the_bulk_and_the_tails(n):
    p = np.array([1e-5, 1e-3, 0.0039, 0.0117, 0.1, 0.37, 0.4999, 0.5, 0.8, 0.999])
    x = np.repeat(scipy.special.logit(p)[:, None], DRAWS, 1).astype(np.float32)
    draws = np.asarray(Multinary(n).sample(KEY, x), float) * n
    np.testing.assert_allclose(draws, draws.round(), atol=1e-4)
    for row, chance in zip(draws.round().astype(int), p, strict=True):
        truth = scipy.stats.binom(n, chance)
        assert chi_square(np.bincount(row, minlength=n + 1), truth.pmf(np.arange(n + 1))) > 1e-4
        for tail, mass in (
            (row < truth.ppf(1e-3), truth.cdf(truth.ppf(1e-3) - 1)),
            (row > truth.isf(1e-3), truth.sf(truth.isf(1e-3))),
        ):
            assert scipy.stats.binomtest(tail.sum(), DRAWS, mass).pvalue > 1e-4


@pytest.mark.parametrize("n", [3, 255])
def test_the_alias_table_holds_the_binomial_probabilities(n):
    table = binomial._alias_table(n).reshape(-1, 256).astype(np.int64)
    for row, entries in enumerate(table):
        mass = entries // 256 + np.bincount(entries % 256, 2**24 - entries // 256, 256)
        truth = scipy.stats.binom.pmf(np.arange(256), n, row / (2 * len(table) - 2))
        np.testing.assert_allclose(mass / 2**32, truth, rtol=1e-7, atol=2.0**-32)


def test_the_second_count_is_right_far_beyond_what_sampling_can_see():
    k = np.arange(10)
    survival = scipy.stats.binom.sf(k, 255, 0.0039)  # Down to 1e-7.
    u = np.float32([survival * 0.999, survival * 1.001])
    invert = jax.jit(lambda u: binomial._invert(u, 255.0, jnp.full(u.shape, 0.0039), 12))
    np.testing.assert_array_equal(invert(u), [k + 1, k])


@pytest.mark.parametrize("n", [0, 5, 16, 40])
def test_a_traced_number_of_trials_is_binomial_too(n):
    draws = jax.jit(binomial.binomial)(KEY, np.float32(n), np.full(20_000, 0.4, np.float32))
    truth = scipy.stats.binom.pmf(np.arange(n + 1), n, scipy.special.expit(0.4))
    assert chi_square(np.bincount(np.int32(draws), minlength=n + 1), truth) > 1e-3


def test_the_cipher_is_threefry():
    secret, counters = np.uint32([7, 2**32 - 5]), np.arange(8, dtype=np.uint32) * 500_000_000
    ours = np.concatenate(jax.jit(bits.threefry)(secret, counters[:4], counters[4:]))
    np.testing.assert_array_equal(ours, jax.extend.random.threefry_2x32(secret, counters))


@pytest.mark.parametrize("n", [1, 41, 255])
def test_certain_outcomes_are_exact(n):
    x = np.float32([[-np.inf, -200, 200, np.inf]] * 1000)
    np.testing.assert_array_equal(Multinary(n).sample(KEY, x), x > 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_units_swap_in_a_compiled_loop_on_16_bit_inputs(dtype):
    x = jnp.full(DRAWS, -6.90625, dtype)  # A probability of 0.001.
    draw = jax.jit(lambda i: jax.lax.switch(i, [Bernoulli().sample, Multinary().sample], KEY, x))
    p = scipy.special.expit(-6.90625)
    for index, n in enumerate([1, 255]):
        draws = np.asarray(draw(index))
        assert draws.dtype == np.float32
        assert abs(draws.mean() - p) < 4 * np.sqrt(p / n / DRAWS)
        assert draws.var() == pytest.approx(p * (1 - p) / n, rel=0.3)


def test_gaussian_draws_have_the_variance():
    draws = np.asarray(Gaussian(0.3).sample(KEY, np.full(DRAWS, 2.0, np.float32)))
    assert (draws.mean(), draws.std()) == pytest.approx((2, 0.3), rel=0.01)


@pytest.mark.parametrize("n", [2, 255, 65535])
def test_the_base_measure_is_the_log_binomial_coefficient(n):
    k, log_factorial = np.linspace(0, n, 41), lambda k: scipy.special.gammaln(k + 1)
    truth = log_factorial(n) - log_factorial(k) - log_factorial(n - k)
    measure = jax.jit(Multinary(n).log_base_measure)
    np.testing.assert_allclose(measure(np.float32(k / n)), truth, atol=4e-7 * (n + 30))
    with jax.enable_x64(True):
        np.testing.assert_allclose(measure(k / n), truth, atol=1e-12 * n)


def test_a_small_change_in_the_log_normalizer_keeps_its_digits():
    x, step = np.float32([30, -3, 200, -200]), np.float32([1e-6, -1e-5, -300, 250])
    truth = np.logaddexp(0, np.float64(x) + step) - np.logaddexp(0, np.float64(x))
    np.testing.assert_allclose(jax.jit(Bernoulli().log_normalizer_change)(x, step), truth, 1e-5)


@pytest.mark.parametrize(
    "build",
    [lambda: Multinary(0), lambda: Multinary(2.5), lambda: Gaussian(0), lambda: Gaussian("1")],
)
def test_bad_units_are_refused(build):
    with pytest.raises(ValueError, match=r"`n`|`scale`"):
        build()
