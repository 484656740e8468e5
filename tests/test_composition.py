"""The packages work together, each pairing against a reference made from one package alone."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import kbfgs_jax
import lab_jax
import landscape_jax
import rbm_jax
from tests.contract.subjects import batch_at, loss, make_params, step


@pytest.mark.parametrize("tx", [kbfgs_jax.kbfgs(), landscape_jax.rk2(0.1)], ids=["kbfgs", "rk2"])
def test_a_value_fn_written_for_an_nnx_model_is_shown_its_right_form(tx):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    loss_fn = lambda model: model(jnp.ones((3, 2))).mean()
    with pytest.raises(TypeError, match=r"nnx\.merge\(graph, p, rest, copy=True\)"):
        nnx.Optimizer(model, tx, wrt=nnx.Param).update(
            model, nnx.grad(loss_fn)(model), value_fn=loss_fn
        )


def test_rk2_before_lab_feeds_it_the_averaged_gradient():
    lab, batch = lab_jax.lab(0.05), batch_at(0)
    chained = optax.chain(landscape_jax.rk2(0.5, "heun"), lab)

    @jax.jit
    def both_ways(params, state):
        first = jax.grad(loss)(params, batch)
        second = jax.grad(loss)(optax.tree.add_scale(params, -0.5, first), batch)
        mean = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
        by_hand = optax.apply_updates(params, lab.update(mean, state[1], params)[0])
        return step(chained, params, state, batch), by_hand

    params, state = lab_jax.init(chained, make_params())
    for _ in range(3):
        (params, state), by_hand = both_ways(params, state)
        chex.assert_trees_all_close(params, by_hand, rtol=1e-4)
    assert len(np.unique(params["dense"]["kernel"])) == 2


def test_kbfgs_under_loss_aware_takes_its_own_step_on_the_latent_weights():
    kbfgs, batch = kbfgs_jax.kbfgs(), batch_at(0)
    tx = lab_jax.loss_aware(kbfgs, curvature=lab_jax.constant())
    latent = make_params()
    params, state = lab_jax.init(tx, latent)
    offset = optax.tree.sub(params, latent)
    straight_through = lambda w, batch: loss(optax.tree.add(w, offset), batch)
    alone = jax.jit(lambda w: step(kbfgs, w, kbfgs.init(w), batch, loss=straight_through)[0])

    one_step = jax.jit(lambda params, state: step(tx, params, state, batch))
    carry = one_step(params, state)
    chex.assert_trees_all_close(lab_jax.latent_params(*carry), alone(latent), atol=1e-5)
    for _ in range(30):
        carry = one_step(*carry)
    assert len(np.unique(carry[0]["dense"]["kernel"])) == 2
    assert loss(carry[0], batch) < loss(params, batch)


def test_the_monitor_around_lab_measures_at_the_quantized_weights():
    tx, batch = landscape_jax.monitor_sharpness(lab_jax.lab(0.05), tolerance=1e-3), batch_at(0)
    params, state = lab_jax.init(tx, make_params())
    assert len(np.unique(params["dense"]["kernel"])) == 2
    flat, unravel = ravel_pytree(params)
    hessian = jax.jit(jax.hessian(lambda v: loss(unravel(v), batch)))(flat)
    _, state = jax.jit(lambda *carry: step(tx, *carry, batch))(params, state)
    assert state.sharpness == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-3)


def test_kbfgs_trains_an_rbm_close_to_the_true_likelihood():
    # A mixture of three patterns, noisy enough that Gibbs chains can pass between them.
    means = 0.1 + 0.8 * np.kron(np.eye(3), np.ones(3))
    random = np.random.default_rng(0)
    data = (random.random((6000, 9)) < means[random.integers(3, size=6000)]).astype(np.float32)

    def mixture_likelihood(means):
        chances = np.where(data[:, None], means[None], 1 - means[None]).prod(-1)
        return np.log(chances.mean(-1)).mean()

    truth, independent = mixture_likelihood(means), mixture_likelihood(data.mean(0)[None])
    rbm = rbm_jax.RBM(9, 6, rngs=nnx.Rngs(0))
    optimizer = kbfgs_jax.kbfgs(optax.cosine_decay_schedule(0.1, 600))
    rbm_jax.fit(rbm, data, key=jax.random.key(0), epochs=10, optimizer=optimizer, progress=False)
    assert truth - rbm_jax.log_likelihood(rbm, data).mean() < 0.1 * (truth - independent)


def test_a_surface_through_binary_networks_binarizes_each_point():
    tx, batch = lab_jax.bwn(0.1), batch_at(0)
    ends = [lab_jax.init(tx, make_params(seed=seed)) for seed in (0, 1)]
    line = landscape_jax.line(*(lab_jax.latent_params(*end) for end in ends), num=5)

    def binarized(latent, binarize):
        dense = latent["dense"] | {"kernel": binarize(latent["dense"]["kernel"])}
        return latent | {"dense": dense}

    ours = lambda w: lab_jax.binary()(w, jnp.ones_like(w))
    surface = landscape_jax.evaluate(lambda w, batch: loss(binarized(w, ours), batch), line, batch)
    by_numpy = lambda w: np.abs(w).mean() * np.sign(w)
    expected = [loss(binarized(line.params_at(x), by_numpy), batch) for x in line.axes[0]]
    np.testing.assert_allclose(surface["loss"], expected, rtol=1e-4)
    at_ends = [loss(params, batch) for params, _ in ends]
    np.testing.assert_allclose(surface["loss"][[0, -1]], at_ends, rtol=1e-4)
