"""The interpreter and the capture of activations, on every form of call that JAX emits."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from _lossax import jaxpr, model
from _lossax.jaxpr import Trait
from _lossax.jaxpr.traced import trace

TABLE = np.arange(6, dtype="float32").reshape(2, 3) / 6
W = np.eye(3, dtype="float32") / 2 + 0.1


@pytest.fixture(params=["plain", "high-level"], autouse=True)
def forms(request):
    """Runs a test again with the forms that newer releases of JAX are moving to."""
    flags = {"jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"} & jax.config.values.keys()
    before = {flag: jax.config.values[flag] for flag in flags}
    for flag in flags:
        jax.config.update(flag, request.param == "high-level")
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)


def network():
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    def fn(w):
        hidden = jax.checkpoint(lambda w: jax.nn.relu(TABLE @ w))(w)
        step = lambda carry, x: (jnp.tanh(carry @ w) + x, carry.sum())
        carry, sums = jax.lax.scan(step, reverse_gradient(hidden), jnp.ones((5, 2, 3)))
        return jax.jit(jnp.sum)(jnp.stack(jnp.unstack(carry)[::-1], 1) * TABLE.T) + sums.sum()

    return fn


def test_running_a_traced_program_keeps_the_value_and_custom_gradients():
    program, shape = jaxpr.trace(fn := network(), W)
    rerun = lambda w: jaxpr.run(program, [w])[0]
    assert shape.shape == ()
    ours, theirs = (jax.jit(jax.value_and_grad(f))(W) for f in (rerun, fn))
    chex.assert_trees_all_close(ours, theirs)


def test_inlining_leaves_only_primitives_of_the_table():
    flat, consts = trace(fn := network(), W)
    chex.assert_trees_all_close(jax.jit(flat)(consts, W), jax.jit(fn)(W))
    assert [e.primitive.name for e in flat.program.eqns if not jaxpr.has(e, ~Trait(0))] == ["scan"]
    assert flat == trace(network(), W)[0]


def test_an_analysis_gets_its_own_values_for_constants():
    program, _ = jaxpr.trace(lambda w: (TABLE @ w + 1, jnp.sin(TABLE), 2.0), W)
    depends = lambda eqn, operands: [any(operands)] * len(eqn.outvars)
    assert jaxpr.run(program, [True], depends, lambda _: False) == [True, False, False]


def test_captured_inputs_and_output_gradients_multiply_to_the_kernels_gradient():
    fn = network()
    traced = model.Trace(lambda leaves: fn(*leaves), [W])
    calls = [use.call for use in traced.uses[0]]
    assert [call.loops for call in calls] == [(), (5,)]
    _, captured, (gradient,) = jax.jit(lambda w: model.capture(traced, [w], calls, True))(W)
    products = sum(x.data.reshape(-1, 3).T @ x.gradient.reshape(-1, 3) for x in captured)
    chex.assert_trees_all_close(products, gradient, jax.jit(jax.grad(fn))(W), atol=1e-3)


def test_scan_layout():
    program, _ = jaxpr.trace(network(), W)
    (eqn,) = (eqn for eqn in program.eqns if eqn.primitive.name == "scan")
    body, constants, carries = jaxpr.scan_body(eqn)
    assert (constants, carries, len(body.invars)) == (1, 1, 3)
