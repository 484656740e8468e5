"""What is read from a traced loss, against dense derivatives of hand-written residuals."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import kbfgs_jax
from _lossax import jaxpr
from kbfgs_jax._src.full_batch.gram import Jacobian
from kbfgs_jax._src.full_batch.squares import find_squares
from kbfgs_jax._src.full_batch.vectors import ravel, unravel

RANDOM = np.random.default_rng(0)
R, W = RANDOM.normal(size=6), RANDOM.random(6)

# Each is c + Σ w r² for r = sin x, with its w.
FORMS = {
    "mean": (lambda r: jnp.mean(r**2), 1 / 6),
    "square, weighted": (lambda r: 3 + jnp.sum(W * jnp.square(r)) / 2, W / 2),
    "float power": (lambda r: jnp.sum(r**2.0), 1),
    "product": (lambda r: jnp.sum(W * r * r), W),
    "dot": (lambda r: 0.5 * r @ r, 0.5),
    "weights by dot": (lambda r: jnp.dot(W, r**2), W),
    "norm": (lambda r: jnp.linalg.norm(r) ** 2, 1),
    "abs": (lambda r: jnp.sum(jnp.abs(r) ** 2), 1),
    "optax": (lambda r: optax.l2_loss(r).mean(), 1 / 12),
    "masked": (lambda r: jnp.where(W > 0.5, r**2, 0).sum(), W > 0.5),
    "twice, negative": (lambda r: jnp.sum(r**2) - jnp.sum(2 * W * r**2), 1 - 2 * W),
    "adaptive": (
        lambda r: jnp.sum(lax.stop_gradient(jnp.exp(-(r**2))) * r**2),
        np.exp(-(np.sin(R) ** 2)),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_sums_of_squares_are_recognized(form):
    total, weights = FORMS[form]

    @jax.jit
    def read(x):
        squares = find_squares(lambda xs: total(jnp.sin(xs[0])), [x])
        return jaxpr.run(squares.residuals, [x]), squares.weights([x])

    (residuals,), (found,) = read(R)
    np.testing.assert_allclose(residuals, np.sin(R))
    np.testing.assert_allclose(found, weights * np.ones(6))


def chain(x):
    return lax.scan(lambda carry, _: (jnp.sin(carry), None), x, length=3)[0]


@pytest.mark.parametrize(
    ("loss", "size", "reason"),
    [
        (lambda x: jnp.sum(x**2) + x.sum(), 6, "not a square"),
        (lambda x: jnp.sum((x**2) ** 2 - x**2), 6, "not a square"),
        (lambda x: jnp.log(jnp.sum(x**2)), 6, "`log`"),
        (lambda x: jnp.sum(x * x[::-1]), 6, "`mul`"),
        (lambda x: jnp.sum(jnp.where(x > 0, 2, 1) * x**2), 6, "`mul`"),
        (lambda x: jnp.sum(1 / x**2), 6, "`div`"),
        (lambda x: jnp.sum(jnp.abs(jnp.fft.fft(x)) ** 2), 6, "not real"),
        (lambda x: jnp.sum(chain(x) ** 2), 6, "`scan`"),
        (lambda x: jnp.sum(x**2), 9000, "9,000 residuals"),
        (lambda x: jnp.sum(jnp.cumsum(jnp.sin(x * np.arange(999))) ** 2), 1, "one point at a time"),
    ],
)
def test_other_losses_get_quasi_newton_steps_or_a_reason(loss, size, reason):
    def step(tx):
        return jax.eval_shape(
            lambda x: tx.update(x, tx.init(x), x, value_fn=loss)[0], np.ones(size)
        )

    assert step(kbfgs_jax.full_batch()).shape == (size,)
    with pytest.raises(ValueError, match=reason):
        step(kbfgs_jax.full_batch(gauss_newton=True))


def make_leaves(width):
    shapes = [(2, width), (width,), (width, width), (width,), ()]
    return [jnp.asarray(RANDOM.normal(size=shape) / 2) for shape in shapes]


def network(leaves, x, activation=jnp.tanh):
    first, bias, middle, last, _ = leaves
    return activation(activation(x @ first + bias) @ middle.T) @ last


def forward(p, x):
    e = np.array([1.0, 0.0])
    slope = lambda y: jax.jvp(lambda z: network(p, z), (y,), (e,))[1]
    return jax.vmap(lambda y: jax.jvp(slope, (y,), (e,))[1] - p[4] * network(p, y))(x)


def reverse(p, x):
    u = lambda a, b: network(p, jnp.stack([a, b]), jax.nn.softplus)
    return jax.vmap(jax.grad(jax.grad(u, 1), 1))(x[:, 0], x[:, 1])


def hessian(p, x):
    h = jax.vmap(jax.hessian(lambda y: network(p, y)))(x)
    return jnp.trace(h, axis1=1, axis2=2) + h[:, 0, 1]


def batched(p, x):
    u = lambda x: jnp.tanh(x @ p[0] + p[1][None]) @ p[3]
    return jax.grad(lambda x: u(x).sum())(x)  # Two residuals for each point.


def joined(p, x):
    u = jax.vmap(network, (None, 0))(p, x)
    head, tail = jnp.split(u, [3])
    return jnp.concatenate([head, u[1:] - u[:-1], tail * p[4], u[:1]])


def grid(p, x):
    u = lambda a, b: network(p, jnp.array([a, b]))
    return jax.vmap(jax.vmap(u, (0, None)), (None, 0))(x[:, 0], x[:2, 1])


def gathered(p, x):
    return jnp.tanh(x @ p[0])[:, np.array([2, 0])]


def coupled(p, x):
    u = jax.vmap(network, (None, 0))(p, x)
    return jnp.cumsum(u - u.mean())


def scaled(p, x):
    return forward([*p[:2], 3 * p[2], *p[3:]], x)


def assert_gram(forms, width, points, wide, factored=()):
    leaves, x = make_leaves(width), RANDOM.normal(size=(points, 2))
    residuals = lambda p: [form(p, x) for form in forms]
    count = sum(r.size for r in jax.eval_shape(residuals, leaves))
    scales, live = RANDOM.random(count), [True, False, True, True, True]

    @jax.jit
    def both(leaves):
        jacobian = Jacobian(jaxpr.trace(residuals, leaves)[0], leaves)
        assert (jacobian.wide, jacobian._factored) == (wide, list(factored))
        flat = lambda v: ravel(residuals(unravel(v, leaves)), v.dtype)
        return jacobian.gram(scales, live), jax.jacfwd(flat)(ravel(leaves, x.dtype))

    gram, dense = both.lower(leaves).compile({"xla_backend_optimization_level": 0})(leaves)
    dense = scales[:, None] * np.array(dense) * np.repeat(live, [a.size for a in leaves])
    expected = dense @ dense.T if wide else dense.T @ dense
    np.testing.assert_allclose(np.tril(gram), np.tril(expected), atol=1e-11 * expected.max())


@pytest.mark.parametrize("form", [forward, reverse, hessian, batched, joined, grid, gathered])
def test_each_point_is_cut_out_of_the_usual_forms(form):
    # With this many points, a form that was not cut would be refused.
    assert_gram([form], width=3, points=1025, wide=False)


def test_coupled_residuals_are_exact_too():
    assert_gram([coupled], width=3, points=5, wide=True)


def test_strips_make_up_the_gram_matrix():
    assert_gram([gathered, grid], width=16, points=90, wide=False)


def test_wide_kernels_are_factored_in_either_direction():
    slopes = lambda p, x: jax.vmap(jax.grad(network, 1), (None, 0))(p, x)
    assert_gram([slopes, grid, gathered], width=12, points=3, wide=True, factored=[2])


def test_a_kernel_that_is_scaled_first_is_not_factored():
    assert_gram([scaled], width=40, points=3, wide=True)


def linen_model(x):
    layers = nn.Dense(64), nn.LayerNorm(), nn.gelu, nn.Dense(64), nn.silu, nn.Dense(2)
    model = nn.Sequential(layers)
    return jax.eval_shape(model.init, jax.random.key(0), x), model.apply


def equinox_model(_):
    model = eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 64, 2, jnp.sin, key=jax.random.key(0))
    params, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return params, lambda p, x: eqx.combine(p, rest)(x)


@pytest.mark.parametrize("make", [linen_model, equinox_model])
def test_library_models_get_gauss_newton_steps(make):
    points = RANDOM.normal(size=(2000, 2))
    params, apply = make(points[0])

    def loss(p):
        divergence = lambda x: jnp.trace(jax.jacfwd(apply, 1)(p, x))
        values = jax.vmap(apply, (None, 0))(p, points[:100])
        return jnp.mean(jax.vmap(divergence)(points) ** 2) + jnp.mean(values**2)

    tx = kbfgs_jax.full_batch(gauss_newton=True)
    updates = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p, value_fn=loss)[0], params)
    assert jax.tree.structure(updates) == jax.tree.structure(params)
