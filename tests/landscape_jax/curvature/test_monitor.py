"""The sharpness monitor. The contract suite checks that it works wherever optax's own do."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import landscape_jax as lj
from tests.landscape_jax.helpers import close, normal

X, START = normal(0, 20, 6), {"frozen": np.ones(6, "f"), "w": normal(1, 6) / 2}
TRAINED = {"frozen": False, "w": True}


def loss(params):
    return jnp.mean((X @ (params["w"] * params["frozen"])) ** 4)


def history(tx, value_fn, params, steps):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state), (params, state)

    return jax.device_get(
        jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=steps)[1])(params)
    )


@pytest.mark.parametrize("preconditioned", [False, True])
def test_it_follows_the_dense_top_eigenvalue_and_changes_no_update(preconditioned):
    adam = optax.chain(optax.adam(0.05), optax.freeze({"frozen": True, "w": False}))
    preconditioner = lj.adam_preconditioner() if preconditioned else None
    tx = lj.monitor_sharpness(adam, 3, preconditioner=preconditioner, mask=TRAINED)
    params, states = history(tx, loss, START, 7)
    chex.assert_trees_all_equal(params, history(adam, loss, START, 7)[0])
    for step in range(7):
        at = step - step % 3
        hessian = 12 * X.T * (X @ params["w"][at]) ** 2 @ X / len(X)
        if preconditioned:
            second = optax.tree.get(states, "nu")["w"][at] / (1 - 0.999 ** (at + 1))
            hessian = hessian / np.sqrt(second)[:, None]
        close(states.sharpness[step] / np.linalg.eigvals(hessian).real.max(), 1, 1e-3)


def test_warm_starts_add_up_and_a_bad_batch_does_not_spoil_them():
    scales = np.linspace(1, 0, 200, dtype="f") ** 20
    tx = lj.monitor_sharpness(optax.set_to_zero(), 1, max_steps=3)
    state, seen = tx.init(scales), []
    for factor in [1, 1, np.nan, 1, 1, 1, 1, 1, 1, 1]:
        value_fn = lambda p, factor=factor: jnp.sum(factor * scales * p**2) / 2
        _, state = tx.update(scales, state, scales, value_fn=value_fn)
        seen.append(float(state.sharpness))
    assert np.isnan(seen[2])
    assert 1 - seen[-1] < min(state.residual, (1 - seen[0]) / 4)


@pytest.mark.parametrize(
    ("name", "momentum", "optimizer"),
    [
        ("sgd", None, optax.sgd(0.1)),
        ("sgd", 0.5, optax.sgd(0.1, 0.5)),
        ("nesterov", None, optax.sgd(0.1, 0.9, nesterov=True)),
        # With so large an eps, P is constant, and the rate divided by it is 0.1.
        ("adam", None, optax.adam(1e14, eps=1e15)),
        ("rk2", None, optax.chain(lj.rk2(0.1), optax.sgd(0.1))),
    ],
)
def test_a_quadratic_converges_just_below_the_bound_and_diverges_just_above(
    name, momentum, optimizer
):
    curvatures = lj.stability_bound(0.1, name, momentum) * np.float32([0.99, 1.01])
    value_fn = lambda p: jnp.sum(curvatures * p**2) / 2
    sizes = abs(
        history(optax.with_extra_args_support(optimizer), value_fn, np.float32([1e-15] * 2), 200)[0]
    )
    early, late = sizes[100:110].max(0), sizes[-10:].max(0)
    assert (late > early).tolist() == [False, True]


def test_the_plot_shows_the_bound():
    curve, bound = lj.plot_sharpness([0, 5], [1, 19], lj.stability_bound(0.1)).lines
    assert (list(curve.get_ydata()), list(bound.get_ydata())) == ([1, 19], [20, 20])


def test_mistakes_are_reported():
    tx = lj.monitor_sharpness(optax.sgd(0.1), preconditioner=lj.adam_preconditioner())
    with pytest.raises(ValueError, match="one Adam"):
        tx.update(START, tx.init(START), START, value_fn=loss)
    with pytest.raises(ValueError, match="`period`"):
        lj.monitor_sharpness(optax.sgd(0.1), 2.5)
    with pytest.raises(ValueError, match="without `momentum`"):
        lj.stability_bound(0.1, "rk2", 0.9)
