"""`full_batch` as a user runs it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import kbfgs_jax

KINDS = {
    "gauss_newton": {"gauss_newton": True},
    "dense": {"gauss_newton": False},
    "limited": {"gauss_newton": False, "memory_size": 5},
}
kinds = pytest.mark.parametrize("kind", KINDS)


def stepper(tx, loss):
    def step(x, state, **data):
        value, grad = optax.value_and_grad_from_state(loss)(x, state=state, **data)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss, **data)
        return optax.apply_updates(x, updates), state

    return jax.jit(step, compiler_options={"xla_backend_optimization_level": 0})


def advance(step, x, state, steps, **data):
    for _ in range(steps):
        x, state = step(x, state, **data)
    return x, state


def strong(state):
    """Spares `optax.lbfgs` a second compilation."""
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), state)


def classic(name):
    random = np.random.default_rng(0)
    A, b = random.normal(size=(60, 20)) * np.logspace(0, -2, 20), random.normal(size=60)
    rosenbrock = lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    return {
        "quadratic": (lambda x: x @ (A.T @ A) @ x / 2 - b @ A @ x, np.zeros(20)),
        "least squares": (lambda x: jnp.mean((A @ x - b) ** 2), np.zeros(20)),
        "Rosenbrock": (rosenbrock, np.array([-1.2, 1.0])),
        "Rosenbrock, 20": (rosenbrock, np.zeros(20)),
        "logistic": (
            lambda x: jax.nn.softplus(np.sign(b) * (A @ x)).mean() + 1e-4 * x @ x,
            np.zeros(20),
        ),
    }[name]


@pytest.mark.parametrize(
    "name", ["quadratic", "least squares", "Rosenbrock", "Rosenbrock, 20", "logistic"]
)
def test_it_finds_scipys_minimum_in_no_more_evaluations_than_lbfgs(name):
    loss, start = classic(name)
    both = jax.jit(jax.value_and_grad(loss))
    best = scipy.optimize.minimize(both, start, jac=True, method="BFGS", options={"gtol": 1e-10})
    close = lambda x: np.linalg.norm(x - best.x) < 1e-6 * np.linalg.norm(best.x)

    def evaluations(tx, so_far):
        step, x, state, count = stepper(tx, loss), jnp.asarray(start), strong(tx.init(start)), 0
        for _ in range(2000):
            x, state = step(x, state)
            count = so_far(count, state)
            if close(x):
                return count
        pytest.fail("no convergence")

    ours = evaluations(kbfgs_jax.full_batch(), lambda _, state: int(state.evaluations))
    theirs = evaluations(
        optax.lbfgs(), lambda n, state: n + int(state[2].info.num_linesearch_steps)
    )
    assert ours <= theirs


T = np.linspace(0, 1, 12)


def decay(p, t, weight, truth):
    """Fits a √k exp(−r t); the root is NaN where a step overshoots."""
    misfit = jnp.sqrt(p["k"]) * jnp.exp(-p["rate"] * t) - truth[0] * jnp.exp(-truth[1] * t)
    return weight * jnp.mean(misfit**2)


@functools.cache
def fit(kind):
    tx = kbfgs_jax.full_batch(**KINDS[kind])
    step = stepper(tx, decay)

    def run(carry, steps, t=T, weight=1.0, truth=(0.05, 2.0)):
        data = {"t": t, "weight": np.float64(weight), "truth": np.array(truth)}
        return advance(step, *carry, steps, **data)

    start = {"k": jnp.array(0.5, float), "rate": jnp.array(0.1, float)}
    return run, (start, tx.init(start))


def assert_fits(carry, k=0.0025, rate=2.0):
    np.testing.assert_allclose([carry[0]["k"], carry[0]["rate"]], [k, rate], rtol=1e-9)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(carry))


@kinds
@pytest.mark.parametrize("weight", [1e-20, 1.0, 1e20])
def test_it_steps_back_from_nan_at_any_scale_and_stays_at_the_minimum(kind, weight):
    run, carry = fit(kind)
    carry = run(carry, 100, weight=weight)
    assert_fits(carry)
    carry = run(carry, 500, weight=weight)
    assert_fits(carry)
    assert carry[1].failures > 0


@kinds
@pytest.mark.parametrize("steps", [4, 300], ids=["early", "converged"])
@pytest.mark.parametrize("weight", [1e-6, 1e6])
def test_it_follows_a_loss_that_changes_behind_the_cached_value(kind, steps, weight):
    run, carry = fit(kind)
    changed = {"t": T**2, "weight": weight, "truth": (2.0, 0.5)}
    assert_fits(run(run(carry, steps), 100, **changed), k=4.0, rate=0.5)


@kinds
def test_a_nan_loss_moves_nothing_and_is_forgotten(kind):
    run, carry = fit(kind)
    before = run(carry, 3)
    after = run(before, 40, t=T * np.nan)
    assert after[0] == before[0]
    assert after[1].failures == 40
    assert np.isnan(after[1].value)
    assert_fits(run(after, 100))


@kinds
def test_the_state_holds_the_loss_and_gradient_at_the_new_parameters(kind):
    run, carry = fit(kind)
    p, state = run(carry, 3)
    value, grad = jax.value_and_grad(decay)(p, T, 1.0, (0.05, 2.0))
    np.testing.assert_allclose(jax.tree.leaves((state.value, state.grad)), [value, *grad.values()])


def test_evaluations_are_those_that_the_loss_sees():
    calls, (loss, x) = [], classic("logistic")

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return loss(x)

    tx = kbfgs_jax.full_batch()
    _, state = advance(stepper(tx, counted), jnp.asarray(x), tx.init(x), 10)
    jax.effects_barrier()
    assert len(calls) == state.evaluations + 1  # The caller makes the first.


def test_negative_weights_lead_to_the_true_minimum():
    loss = lambda x: jnp.sum((x - 1) ** 2) - 0.5 * jnp.sum(jnp.sin(x) ** 2)
    tx, x = kbfgs_jax.full_batch(gauss_newton=True), jnp.zeros(2)
    x, _ = advance(stepper(tx, loss), x, tx.init(x), 50)
    assert np.abs(jax.grad(loss)(x)).max() < 1e-7


@pytest.mark.parametrize(
    ("dtype", "points", "tolerance"), [(np.float64, 40, 1e-7), (np.float32, 20, 1e-3)]
)
def test_it_recovers_a_solution_and_an_unknown_coefficient(dtype, points, tolerance):
    """u' = −c u from three values of u. There are 31 parameters, so both Gram matrices occur."""
    random = np.random.default_rng(0)
    p = {name: jnp.asarray(random.normal(size=10), dtype) for name in "wbv"} | {"c": dtype(0.2)}
    t, seen = np.linspace(0, 1, points, dtype=dtype), np.array([0, 0.5, 1], dtype)
    u = lambda p, t: jnp.tanh(p["w"] * t + p["b"]) @ p["v"]

    def loss(p):
        equation = jax.vmap(lambda t: jax.grad(u, 1)(p, t) + p["c"] * u(p, t))(t)
        data = jax.vmap(u, (None, 0))(p, seen) - np.exp(-2 * seen)
        return jnp.mean(equation**2) + jnp.mean(data**2)

    tx = kbfgs_jax.full_batch(gauss_newton=True)
    p, state = advance(stepper(tx, loss), p, tx.init(p), 60)
    assert state.value.dtype == dtype
    assert abs(p["c"] - 2) < tolerance


def test_kronecker_factors_undo_badly_scaled_inputs():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 30)) * np.logspace(0, -2, 30)
    labels = np.argmax(x @ (random.normal(size=(30, 4)) / x.std(0)[:, None]), axis=1)
    loss = lambda w: optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()
    w, values = jnp.zeros((30, 4)), []
    for tx in kbfgs_jax.full_batch(memory_size=10), optax.lbfgs():
        values.append(
            optax.tree.get(advance(stepper(tx, loss), w, strong(tx.init(w)), 25)[1], "value")
        )
    assert values[0] < values[1] / 10


@pytest.mark.parametrize(("size", "stored"), [(4096, 4096**2), (200_000, 2 * 50 * 200_000)])
def test_the_inverse_is_dense_only_while_that_is_small(size, stored):
    state = jax.eval_shape(kbfgs_jax.full_batch().init, jax.ShapeDtypeStruct((size,), float))
    assert sum(leaf.size for leaf in jax.tree.leaves(state.inverse) if leaf.ndim) == stored


def test_bad_input_is_named():
    tx, x = kbfgs_jax.full_batch(), jnp.ones(2)
    with pytest.raises(TypeError, match="leaf z is complex"):
        tx.init({"z": x * 1j})
    with pytest.raises(TypeError, match="floating scalar"):
        tx.update(x, tx.init(x), x, value_fn=lambda x: (x.sum(), x))
    with pytest.raises(ValueError, match="memory_size"):
        kbfgs_jax.full_batch(memory_size=0)
    with pytest.raises(ValueError, match="gauss_newton"):
        kbfgs_jax.full_batch(gauss_newton="auto")
