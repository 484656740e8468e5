"""The pure solvers, on matrices whose spectra are known."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import landscape_jax as lj
from landscape_jax._src.curvature import vectors
from tests.landscape_jax.helpers import KEY, close, flat, normal

SIZE = 200
LIKE = np.zeros(SIZE, "f")
ROTATION = np.linalg.qr(normal(0, SIZE, SIZE).astype(float))[0]
RANKS = np.arange(1, SIZE + 1)
# Outliers over a bulk that hides a small negative end, as in a trained network.
TRAINED = np.append(RANKS[:-3] ** -2.0, [-1e-4, -4e-4, -1e-3])


def dense(spectrum):
    return np.float32(ROTATION * spectrum @ ROTATION.T)


def operator(spectrum):
    matrix = dense(np.asarray(spectrum))
    return lambda v: matrix @ (v if isinstance(v, jax.core.Tracer) else np.asarray(v))


@pytest.mark.parametrize(
    "top", [[9, 9, 9, 4], [9, 5, 5, 5], [7, 7, 7, 7], [9, 2.01, 2.01, 2]], ids=str
)
@pytest.mark.parametrize("bulk", [np.zeros(196), np.linspace(-12, 1.5, 196)], ids=["flat", "wide"])
def test_repeated_eigenvalues_are_all_found(top, bulk):
    found = lj.top_eigenpairs(operator([*top, *bulk]), LIKE, key=KEY, k=4, tolerance=1e-4)
    assert found.converged
    close(found.values, top, 1e-4)
    close(found.vectors @ found.vectors.T, np.eye(4))


@pytest.mark.parametrize("max_steps", [5, 20, 300])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_residuals_stay_true_through_restarts_in_any_units(max_steps, scale):
    spectrum = scale * np.linspace(1, -1, SIZE) ** 3
    top = lj.top_eigenpairs(operator(spectrum), LIKE, key=KEY, max_steps=max_steps, basis_size=2)
    vector, value = np.asarray(top.vectors[0], float), top.values[0]
    close(np.linalg.norm(dense(spectrum) @ vector - value * vector) / scale, top.residuals / scale)
    assert top.converged == (max_steps == 300) == (abs(value / scale - 1) < 1e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("max_steps", [10, 1000])
def test_the_ends_are_within_their_residuals_or_did_not_converge(seed, max_steps):
    key = jax.random.key(seed)
    ends = lj.extreme_eigenvalues(operator(TRAINED), LIKE, key=key, max_steps=max_steps)
    assert ends.converged == (max_steps == 1000)
    if ends.converged:
        assert (abs(ends.values - [-1e-3, 1]) <= ends.residuals + 1e-6).all()
        assert (ends.residuals <= [1e-5, 1e-2]).all()


@pytest.mark.parametrize("solver", [lj.top_eigenpairs, lj.extreme_eigenvalues])
def test_products_in_half_precision_widen_the_stated_error(solver):
    exact = operator(np.linspace(1, -1, SIZE) ** 9)
    rounded = lambda v: np.float32(exact(np.asarray(v).astype(jnp.bfloat16)).astype(jnp.bfloat16))
    found = solver(rounded, LIKE, key=KEY, tolerance=1e-5)
    assert not found.converged
    assert abs(found.values[-1] - 1) < found.residuals[-1] < 1e-2


def test_a_stale_start_does_not_hide_the_top():
    start = np.float32(ROTATION[:, 1])
    close(lj.top_eigenpairs(operator(TRAINED), LIKE, key=KEY, start=start).values, [1])


def test_the_density_has_the_spectrums_moments_and_mass():
    values = normal(0, SIZE)
    nodes, weights = lj.estimate_density(lambda v: values * np.asarray(v), LIKE, key=KEY, samples=2)
    for power in range(6):
        close(np.sum(weights * nodes**power), (values**power).mean(), 1e-4)
    assert weights[nodes > 1].sum() == pytest.approx((values > 1).mean(), abs=0.02)


@pytest.mark.parametrize("spectrum", [TRAINED, np.linspace(0.5, 1, SIZE)], ids=["decaying", "flat"])
@pytest.mark.parametrize(
    ("estimate", "method", "truth"),
    [(lj.estimate_trace, "xtrace", np.trace), (lj.estimate_diagonal, "xdiag", np.diag)],
    ids=["trace", "diagonal"],
)
def test_estimates_are_unbiased_and_their_errors_honest(estimate, method, truth, spectrum):
    def errors(method):
        run = lambda key: estimate(operator(spectrum), LIKE, key=key, samples=20, method=method)
        values, stderrs = np.stack([run(jax.random.key(i)) for i in range(12)], axis=1)
        error = values - truth(dense(spectrum))
        spread = np.sqrt(np.mean(error**2))
        assert np.sqrt(np.mean(error.mean(0) ** 2)) < 3 * spread / np.sqrt(12)
        assert 0.4 < spread / np.sqrt(np.mean(stderrs**2)) < 1.5
        return spread

    gain = errors("hutchinson") / errors(method)
    assert gain > (5 if spectrum is TRAINED else 0.05)


@pytest.mark.parametrize("rank", [0, 4])
def test_exchangeable_estimates_are_exact_at_low_rank(rank):
    spectrum = np.where(rank >= RANKS, RANKS - 2.5, 0)
    options = {"key": KEY, "samples": 20}
    close(
        lj.estimate_trace(operator(spectrum), LIKE, **options, method="xtrace"),
        [spectrum.sum(), 0],
        1e-4,
    )
    diagonal = lj.estimate_diagonal(operator(spectrum), LIKE, **options, method="xdiag")
    close(diagonal.value, np.diag(dense(spectrum)), 1e-4)


SOLVERS = {
    "top_eigenpairs": lambda *a, key: lj.top_eigenpairs(*a, key=key, k=2, basis_size=3).values,
    "extreme_eigenvalues": lambda *a, key: lj.extreme_eigenvalues(*a, key=key, max_steps=64).values[
        1
    ],
    "estimate_density": lambda *a, key: jnp.prod(
        jnp.stack(lj.estimate_density(*a, key=key, steps=5, samples=2)), 0
    ).sum(),
    "estimate_trace": functools.partial(lj.estimate_trace, samples=20, method="xtrace"),
    "estimate_diagonal": functools.partial(lj.estimate_diagonal, samples=20, method="xdiag"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_under_jit_a_solver_gives_the_same(name):
    solve = lambda key: SOLVERS[name](operator(TRAINED), LIKE, key=key)
    chex.assert_trees_all_close(jax.jit(solve)(KEY), solve(KEY), rtol=1e-3, atol=1e-5)


def test_a_large_tree_is_never_packed_and_memory_does_not_grow(monkeypatch):
    monkeypatch.setattr(vectors, "_PACKED_SIZE", 0)
    monkeypatch.setattr(vectors, "_STACK_BYTES", 0)
    like, exact, held = (
        {"a": np.zeros((11, 13), "f"), "b": np.zeros(57, "f")},
        operator(TRAINED + 1),
        [],
    )

    def product(vector):
        held.append(sum(x.size for x in jax.live_arrays() if x.shape[-2:] == (11, 13)) / 143)
        image = exact(np.float32(flat(vector)))
        return {"a": image[:143].reshape(11, 13), "b": image[143:]}

    top = lj.top_eigenpairs(product, like, key=KEY, tolerance=1e-5)
    close(top.values, [2])
    close(abs(flat(top.vectors) @ ROTATION[:, 0]), 1)
    assert len(held) >= 8
    assert set(held) == {3}  # The basis of two, and the vector being multiplied.


def test_mistakes_are_reported():
    with pytest.raises(TypeError, match="leaf steps is not real"):
        lj.top_eigenpairs(abs, {"steps": 1}, key=KEY)
    with pytest.raises(ValueError, match=r"`basis_size`.* at least 3"):
        lj.top_eigenpairs(abs, LIKE, key=KEY, k=2, basis_size=2)
    with pytest.raises(ValueError, match="'hutchinson' or 'xdiag'"):
        lj.estimate_diagonal(abs, LIKE, key=KEY, method="xtrace")
