import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import normal


def test_summary_counts_bits_scales_and_bytes():
    params = {"a": normal(3, 5), "b": normal(16, 4), "bias": normal(4, dtype=jnp.bfloat16)}
    rules = {
        "a": lab_jax.multibit(3, block_size=None),
        "b": lab_jax.ternary(two_scales=True, per_channel=True),
    }
    summary = lab_jax.summary(*helpers.start(lab_jax.lab(0.1, quantizer=rules), params))
    assert summary.rows == (
        ("a", (3, 5), True, 3, 1, 60, 3 * 2 + 4),
        ("b", (16, 4), True, 2, 8, 256, 2 * 8 + 32),
        ("bias", (4,), False, 16, 0, 8, 8),
    )
    assert (summary.unpacked_bytes, summary.packed_bytes) == (324, 66)


def test_flip_rate_counts_changed_codes_and_ignores_the_scale():
    tx = optax.chain(optax.clip(9.0), lab_jax.loss_aware(optax.sgd(1.0)))
    params, before = lab_jax.init(tx, {"kernel": np.float32([[1, 2, 3, -4]])})
    _, after = tx.update({"kernel": np.float32([[1.5, 1.5, 1.5, 1.5]])}, before, params)
    assert jax.jit(lab_jax.flip_rate)(before, after) == {"kernel": 0.25}


def test_quantization_error_of_gaussian_weights_has_its_closed_form():
    params = {"gaussian": normal(300, 300), "zeros": np.zeros((2, 2), np.float32)}
    errors = jax.jit(lab_jax.quantization_error)(*helpers.start(lab_jax.lab(0.1), params))
    assert errors == pytest.approx({"gaussian": 1 - 2 / np.pi, "zeros": 0}, abs=0.005)


def test_check_convergence_on_a_quadratic():
    tx, eigenvalues = lab_jax.lab(0.1), np.float32([[1, -25, 3, 2]])
    params, state = lab_jax.init(tx, {"kernel": normal(1, 4), "bias": normal(1)})
    grads = {"kernel": np.float32([[1, -2, 3, -4]]), "bias": normal(1)}
    _, state = tx.update(grads, state, params)  # After one step, d = |g|.
    loss = lambda p: jnp.sum(eigenvalues * p["kernel"] ** 2) / 2 + 99 * jnp.sum(p["bias"] ** 2)
    check = lab_jax.check_convergence(loss, params, state, 0.1, key=jax.random.key(0))
    assert check == pytest.approx((25, 10, 0.5), rel=1e-4)


@pytest.mark.parametrize("curvature", [lab_jax.constant(), lab_jax.hutchinson(jax.random.key(0))])
@pytest.mark.parametrize("inner", [optax.sgd(0.1), optax.adam(0.1)])
def test_check_convergence_refuses_to_read_another_plug_ins_state(inner, curvature):
    params, state = lab_jax.init(lab_jax.loss_aware(inner, curvature=curvature), normal(2, 2))
    with pytest.raises(ValueError, match="`curvature`"):
        lab_jax.check_convergence(jnp.sum, params, state, 0.1, key=jax.random.key(0))
