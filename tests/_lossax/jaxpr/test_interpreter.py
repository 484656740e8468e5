import chex
import jax
import jax.numpy as jnp

from _lossax import jaxpr

TABLE = jnp.arange(6.0).reshape(2, 3)


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


def model(w):
    hidden = jax.checkpoint(lambda w: jax.nn.relu(TABLE @ w))(w)
    step = lambda carry, x: (jnp.tanh(carry @ w) + x, carry.sum())
    carry, sums = jax.lax.scan(step, reverse_gradient(hidden), jnp.ones((5, 2, 3)))
    return jax.jit(jnp.sum)(carry) + sums.sum()


def test_running_a_traced_program_keeps_the_value_and_custom_gradients():
    w = jnp.eye(3) / 7
    program, shape = jaxpr.trace(model, w)
    rerun = lambda w: jaxpr.run(program, [w])[0]
    assert shape.shape == ()
    ours, theirs = (jax.jit(jax.value_and_grad(fn))(w) for fn in (rerun, model))
    chex.assert_trees_all_close(ours, theirs)


def test_calls_of_every_kind_open():
    opened = set()

    def inline(eqn, operands):
        if (body := jaxpr.call_body(eqn)) is None:
            return jaxpr.bind(eqn, operands)
        opened.add(eqn.primitive.name)
        return jaxpr.run(body, operands, inline)

    w = jnp.eye(3) / 7
    program, _ = jaxpr.trace(model, w)
    value = jax.jit(lambda w: jaxpr.run(program, [w], inline)[0])(w)
    chex.assert_trees_all_close(value, jax.jit(model)(w))
    assert opened == {"jit", "remat2", "custom_jvp_call", "custom_vjp_call"}


def test_scan_layout():
    program, _ = jaxpr.trace(model, jnp.eye(3))
    (eqn,) = (eqn for eqn in program.eqns if eqn.primitive.name == "scan")
    body, constants, carries = jaxpr.scan_body(eqn)
    assert (constants, carries, len(body.invars)) == (1, 1, 3)
