import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import landscape_jax as lj
from tests.landscape_jax.helpers import KEY, close, compilations, examples, flat, loss, mlp, normal

PARAMS, DATA = mlp(0), examples()


@jax.jit
def dense_hessian(params):
    vector, unravel = ravel_pytree(params)
    return jax.hessian(lambda v: loss(unravel(v), DATA))(vector)


@pytest.fixture(scope="module")
def dense():
    return np.asarray(dense_hessian(PARAMS), float)


def quadratic(params, diagonal):
    return (diagonal[0] * params**2).sum() / 2


def diagonal(*values):
    return quadratic, np.zeros(len(values), "f"), np.array([values], "f")


@pytest.mark.parametrize("batch_size", [None, 4])
def test_top_eigenpairs_equal_the_dense_hessians(dense, batch_size):
    top = lj.hessian_eigenvalues(loss, PARAMS, DATA, key=KEY, k=4, batch_size=batch_size)
    close(top.values, np.linalg.eigvalsh(dense)[:-5:-1], 1e-4)
    vectors = np.stack([flat(vector) for vector in top.vectors])
    close(vectors @ vectors.T, np.eye(4))
    close(np.linalg.norm(vectors @ dense - top.values[:, None] * vectors, axis=1), top.residuals)
    assert top.residuals.max() <= 1e-3 * top.values[0]


def test_a_second_model_compiles_nothing_and_is_not_stale():
    lj.hessian_eigenvalues(loss, PARAMS, DATA, key=KEY)
    with compilations() as seen:
        top = lj.hessian_eigenvalues(lambda p, b: loss(p, b), mlp(1), DATA, key=KEY)
    assert not seen
    close(top.values, np.linalg.eigvalsh(dense_hessian(mlp(1)))[-1], 1e-4)


def test_a_mask_picks_a_block(dense):
    mask = {"layer_0": False, "layer_1": True}
    top = lj.hessian_eigenvalues(loss, PARAMS, DATA, key=KEY, mask=mask)
    close(top.values, np.linalg.eigvalsh(dense[60:, 60:])[-1], 1e-4)
    assert not flat(top.vectors[0])[:60].any()


def test_a_spectrum_with_a_dominant_negative_value():
    problem = diagonal(-5, 1, 3)
    close(lj.hessian_eigenvalues(*problem, key=KEY).values, [3])
    close(lj.hessian_eigenvalues(*problem, key=KEY, k=3).values, [3, 1, -5])
    close(lj.hessian_extremes(*problem, key=KEY), [-5, 3, 5 / 3])
    close(lj.hessian_trace(*problem, key=KEY, samples=3), [-1, 0])
    close(lj.hessian_density(*problem, key=KEY, samples=1), [[-5, 1, 3], [1 / 3] * 3])


@pytest.mark.parametrize(
    "top",
    [[9, 9, 9, 4], [9, 5, 5, 5], [7, 7, 7, 7], [9, 2.01, 2.01, 2]],
    ids=str,
)
@pytest.mark.parametrize("bulk", [np.zeros(196), np.linspace(-1, 1.5, 196)], ids=["flat", "wide"])
def test_repeated_eigenvalues_are_all_found(top, bulk):
    found = lj.hessian_eigenvalues(*diagonal(*top, *bulk), key=KEY, k=4, tolerance=1e-4)
    close(found.values, top, 1e-4)
    vectors = np.stack(found.vectors)
    close(vectors @ vectors.T, np.eye(4))


def test_a_zero_hessian():
    close(lj.hessian_eigenvalues(*diagonal(0, 0, 0), key=KEY, k=2).values, [0, 0])
    assert lj.hessian_extremes(*diagonal(0, 0, 0), key=KEY) == (0, 0, 0)


def test_the_trace_and_its_error_match_the_dense_hessian(dense):
    trace = lj.hessian_trace(loss, PARAMS, DATA, key=KEY, samples=400)
    off_diagonal = (dense**2).sum() - (dense.diagonal() ** 2).sum()
    assert trace.stderr == pytest.approx(np.sqrt(2 * off_diagonal / 400), rel=0.2)
    assert abs(trace.value - dense.trace()) < 3 * trace.stderr


def test_the_density_has_the_spectrums_moments():
    values = normal(0, 200)
    density = lj.hessian_density(*diagonal(*values), key=KEY, steps=10, samples=2)
    for power in range(6):
        close(density.weights @ density.nodes**power, (values**power).mean(), 1e-4)
    grid, smooth = density.smooth()
    close(np.trapezoid(smooth, grid), 1)


def test_the_hessian_plane_curves_by_its_eigenvalues(dense):
    plane = lj.hessian_plane(loss, PARAMS, DATA, key=KEY, num=3, span=0.03)
    values = lj.evaluate(loss, plane, DATA)["loss"]
    curvatures = [np.diff(line, 2).item() / 0.03**2 for line in (values[:, 1], values[1])]
    close(curvatures, np.linalg.eigvalsh(dense)[:-3:-1], 5e-3)


def test_the_ratio_over_a_grid_equals_dense_hessians():
    plane = lj.random_plane(KEY, PARAMS, num=(2, 3))
    surface = lj.curvature_ratio(loss, plane, DATA, key=KEY, tolerance=1e-3)
    for i, j in np.ndindex(2, 3):
        values = np.linalg.eigvalsh(
            dense_hessian(plane.params_at(plane.axes[0][i], plane.axes[1][j]))
        )
        expected = [abs(values[0] / values[-1]), values[0], values[-1]]
        close([metric[i, j] for metric in surface.values.values()], expected, 1e-3)


def test_an_overflow_is_marked_on_a_grid_and_refused_at_a_point():
    loss_fn = lambda w: jnp.exp(100 * w)
    surface = lj.curvature_ratio(loss_fn, lj.line(0.0, 1.0, num=2), key=KEY)
    close(surface["largest"], [1e4, np.nan])
    with pytest.raises(ValueError, match="not finite"):
        lj.hessian_trace(loss_fn, 1.0, key=KEY)


def test_mistakes_are_reported():
    with pytest.raises(ValueError, match="only once"):
        lj.hessian_eigenvalues(loss, PARAMS, batches=iter([DATA]), key=KEY)
    with pytest.raises(ValueError, match="only 3 weights"):
        lj.hessian_eigenvalues(*diagonal(1, 2, 3), key=KEY, k=4)
    with pytest.warns(RuntimeWarning, match="max_steps"):
        lj.hessian_eigenvalues(loss, PARAMS, DATA, key=KEY, max_steps=2)
