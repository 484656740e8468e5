import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import noise_like, normal

W = normal(4, 3)
DIAGONAL = np.exp(normal(4, 3, seed=1))


def run(tx, value_fn, steps):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, helpers.start(tx, W), length=steps)[0]


@pytest.mark.parametrize(
    ("inner", "copies"),
    [
        (optax.sgd(0.1, momentum=0.9), 1),
        (optax.contrib.muon(0.1, weight_decay=0.1), 1),
        (optax.adamax(0.1), 1),
        (optax.chain(optax.clip(99.0), optax.inject_hyperparams(optax.adamaxw)(0.1)), 1),
        (optax.chain(optax.clip(99.0), optax.inject_hyperparams(optax.adam)(0.1)), 0),
        (optax.adamw(0.1, weight_decay=0.1), 0),
        (optax.chain(optax.zero_nans(), optax.rmsprop(0.1, decay=0.999)), 0),
    ],
    ids=["sgd", "muon", "adamax", "wrapped adamax", "wrapped adam", "adamw", "rmsprop"],
)
def test_any_optimizer_steps_the_latent_weights_and_lends_its_moment(inner, copies):
    params, state = helpers.train(lab_jax.loss_aware(inner, clip=np.inf), W, 3)
    w, inner_state, v, step = W, inner.init(W), 0, helpers.stepper(inner)
    for index in range(3):
        w, inner_state = step(w, inner_state, noise_like(W, index))
        v = 0.999 * v + noise_like(W, index) ** 2
    np.testing.assert_allclose(state.latent, w, atol=1e-5)
    np.testing.assert_allclose(params, np.sign(w) * np.average(abs(w), weights=v**0.5), rtol=1e-4)
    assert len(jax.tree.leaves(state.curvature)) == copies


@pytest.mark.parametrize("every", [1, 3])
def test_hutchinson_is_exact_for_a_diagonal_hessian(every):
    curvature = lab_jax.hutchinson(jax.random.key(0), b2=0.5, every=every)
    tx = lab_jax.loss_aware(optax.sgd(1e-12), curvature=curvature)
    params, state = run(tx, lambda w: jnp.sum(DIAGONAL * w**2) / 2, steps=4)
    d = curvature.estimate(state.curvature, state.latent, state.inner_state, state.count)
    np.testing.assert_allclose(d, DIAGONAL, rtol=1e-5)
    np.testing.assert_allclose(abs(params), np.average(abs(W), weights=DIAGONAL), rtol=1e-4)


def test_hutchinson_averages_to_the_diagonal_of_a_dense_hessian():
    root = normal(12, 12, seed=2)
    curvature = lab_jax.hutchinson(jax.random.key(0), b2=0.9999)
    tx = lab_jax.loss_aware(optax.sgd(1e-12), curvature=curvature)
    _, state = run(tx, lambda w: jnp.sum((root @ w.ravel()) ** 2) / 2, steps=4000)
    d = curvature.estimate(state.curvature, state.latent, state.inner_state, state.count)
    np.testing.assert_allclose(d.ravel(), np.diag(root.T @ root), rtol=0.08)
    with pytest.raises(ValueError, match="`hutchinson` curvature needs `value_fn`"):
        tx.update(W, state, W)


def test_a_curvature_of_the_users_own():
    fixed = lab_jax.constant()._replace(estimate=lambda *_: DIAGONAL)
    params, _ = helpers.train(lab_jax.loss_aware(optax.sgd(1e-12), curvature=fixed), W, 1)
    np.testing.assert_allclose(abs(params), np.average(abs(W), weights=DIAGONAL), rtol=1e-4)


def test_the_inner_optimizer_gets_extra_arguments_and_a_loss_that_agrees_with_its_gradient():
    seen = {}

    def update(grads, state, params, *, value_fn, note):
        seen.update(params=params, grads=grads, note=note, again=jax.grad(value_fn)(params))
        return grads, state

    tx = lab_jax.loss_aware(optax.GradientTransformationExtraArgs(lambda _: (), update))
    params, state = lab_jax.init(tx, W)
    loss = lambda w: jnp.sum(w**3)
    tx.update(jax.grad(loss)(params), state, params, value_fn=loss, note="hello")
    assert seen["note"] == "hello"
    np.testing.assert_array_equal(seen["params"], W)
    np.testing.assert_allclose(seen["again"], 3 * params**2, rtol=1e-5)
