import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import landscape_jax as lj
from landscape_jax._src.curvature import hessian, vectors
from landscape_jax._src.curvature.hessian import Hessian
from landscape_jax._src.evaluation import sizing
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


def test_a_zero_hessian():
    close(lj.hessian_eigenvalues(*diagonal(0, 0, 0), key=KEY, k=2).values, [0, 0])
    assert lj.hessian_extremes(*diagonal(0, 0, 0), key=KEY) == (0, 0, 0)


def test_the_trace_and_its_error_match_the_dense_hessian(dense):
    trace = lj.hessian_trace(loss, PARAMS, DATA, key=KEY, samples=400)
    off_diagonal = (dense**2).sum() - (dense.diagonal() ** 2).sum()
    assert trace.stderr == pytest.approx(np.sqrt(2 * off_diagonal / 400), rel=0.2)
    assert abs(trace.value - dense.trace()) < 3 * trace.stderr


def test_the_diagonal_and_the_density_match_the_dense_hessian(dense):
    estimate = lj.hessian_diagonal(loss, PARAMS, DATA, key=KEY, samples=200)
    deviations = (flat(estimate.value) - dense.diagonal()) / flat(estimate.stderr)
    assert np.std(deviations) == pytest.approx(1, abs=0.25)
    density = lj.hessian_density(loss, PARAMS, DATA, key=KEY, samples=2)
    close(density.nodes[[0, -1]], np.linalg.eigvalsh(dense)[[0, -1]], 1e-4)
    grid, smooth = density.smooth()
    close(np.trapezoid(smooth, grid), 1)
    assert density.plot().get_yscale() == "log"


def test_the_smallest_eigenvalue_is_found_beside_a_far_larger_one():
    spectrum = *np.arange(1, 81) ** -2.0, -3e-4
    close(lj.hessian_extremes(*diagonal(*spectrum), key=KEY).smallest / -3e-4, 1, 1e-2)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        lj.hessian_extremes(*diagonal(*spectrum), key=KEY, max_steps=10)


def decay(rates):
    return odeint(lambda y, _, r: -r * y, jnp.ones(3), jnp.array([0.0, 1.0]), rates, rtol=1e-6)[1]


@jax.custom_vjp
def looped_exp(x):
    return jax.lax.while_loop(
        lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] * jnp.exp(x / 4)), (0, x**0)
    )[1]


looped_exp.defvjp(lambda x: (looped_exp.fun(x),) * 2, lambda y, g: (g * y,))
RATES = np.float32([0.5, 1, 2])
NORM = {"scale": RATES, "bias": RATES, "mean": RATES, "var": RATES}
FORMS = {
    "odeint": (lambda r: decay(r).sum(), RATES, np.exp(-RATES).sum()),
    "while_loop": (lambda r: looped_exp(r).sum(), RATES, np.exp(RATES).sum()),
    "complex": (lambda p: abs(p["z"] - 1j) ** 2 + p["x"] ** 2 / 4, {"z": 1 + 0j, "x": 1.0}, 4.5),
    "bfloat16": (lambda w: (w**4).sum() / 12, RATES.astype(jnp.bfloat16), 5.25),
    "integers": (lambda p: p[0] * (p[1] ** 2).sum(), (np.int32(2), RATES), 12),
    "statistics": (lambda p: sum((x**2).sum() for x in p["norm"].values()), {"norm": NORM}, 12),
    "metrics": (lambda w: {"nll": (2 * w**2).sum(), "accuracy": (w**2).sum()}, RATES, 12),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_trace_of_a_diagonal_hessian_in_any_form(form):
    loss_fn, params, trace = FORMS[form]
    close(lj.hessian_trace(loss_fn, params, key=KEY, samples=2).value, trace, 1e-3)


HEADS = {
    "mean": (jnp.mean, True),
    "sum": (jnp.sum, False),
    "root": (lambda squares: jnp.sqrt(squares.mean()), False),
    "masked": (lambda squares: jnp.mean(squares, where=np.arange(len(squares)) < 100), False),
}


@pytest.mark.parametrize("head", HEADS)
def test_large_data_is_split_only_where_that_keeps_the_hessian(head, monkeypatch):
    monkeypatch.setattr(sizing, "_PASS_BYTES", 2048)
    monkeypatch.setattr(hessian, "_KEPT_BYTES", 0)
    (reduce, splits), x = HEADS[head], normal(0, 300, 3)
    loss_fn = lambda w, x: reduce(jnp.square(x @ w))
    product = Hessian(loss_fn, RATES, x, {})
    close(product([RATES**2])[0], jax.jit(jax.hessian(loss_fn))(RATES, x) @ RATES**2)
    assert (product.dataset.num_batches > 1) == splits


def test_a_complex_eigenvector_is_complex():
    loss_fn = lambda z: jnp.sum(jnp.real(z * (1 - 1j)) ** 2) / 2
    top = lj.hessian_eigenvalues(loss_fn, np.complex64([0]), key=KEY)
    close(top.values, [2])
    close(top.vectors[0] ** 2, [1j])


def test_all_products_ask_for_the_highest_precision_unless_told_otherwise():
    def precisions(**options):
        program = Hessian(loss, PARAMS, DATA, options)._first_trace().program
        return {str(e.params["precision"]) for e in program.eqns if "precision" in e.params}

    assert precisions() == {str((jax.lax.Precision.HIGHEST,) * 2)}
    assert precisions(precision=None) == {"None"}


def test_what_cannot_fit_is_refused_before_any_product(monkeypatch):
    monkeypatch.setattr(hessian, "_multiply", None)
    with pytest.raises(ValueError, match=r"there is room.*`mask`.*`basis_size`"):
        lj.hessian_eigenvalues(loss, PARAMS, DATA, key=KEY, basis_size=10**12)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_sharded_weights_give_the_same_and_keep_their_sharding(axis_type, monkeypatch):
    monkeypatch.setattr(vectors, "_PACKED_SIZE", 0)
    loss_fn, x = lambda w, x: jnp.mean((x @ w) ** 2), normal(0, 16, 8)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        w, data = jax.device_put((np.zeros((8, 2), "f"), x), (P(None, "model"), P("data")))
        top = lj.hessian_eigenvalues(loss_fn, w, data, key=KEY)
    close(top.values, np.linalg.eigvalsh(x.T @ x)[-1] / 16, 1e-4)
    assert top.vectors[0].sharding.is_equivalent_to(w.sharding, 2)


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
