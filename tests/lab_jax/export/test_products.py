import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import RULES, normal


@functools.cache
def kernels(rule, shape=(70, 12), dtype=np.float32):
    w, state = helpers.start(lab_jax.lab(0.1, quantizer=rule), normal(*shape, dtype=dtype))
    return np.float64(w), lab_jax.pack(w, state)


def check(x, w, packed, binary_inputs):
    expected = (np.where(x < 0, -1, 1) if binary_inputs else x) @ w
    result = lab_jax.matmul(x, packed, binary_inputs=binary_inputs)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, atol=3e-6 * len(w))


both_inputs = pytest.mark.parametrize("binary_inputs", [False, True])


@both_inputs
@pytest.mark.parametrize("batch", [(), (0,), (2,), (7,), (3, 4), (100,)])
def test_every_method_equals_the_float_product(batch, binary_inputs):
    x = normal(*batch, 70, seed=1)
    x[..., :2] = 0.0, -0.0
    check(x, *kernels(lab_jax.binary(per_channel=True)), binary_inputs)


@both_inputs
@pytest.mark.parametrize("batch", [1, 9])
def test_the_methods_for_accelerators_equal_it_too(batch, binary_inputs, monkeypatch):
    w, packed = kernels(lab_jax.binary(), (67, 12))  # A shape that no other test has compiled.
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, cpu, default: default(x))
    check(normal(batch, 67, seed=1), w, packed, binary_inputs)


@both_inputs
@pytest.mark.parametrize(
    "rule",
    [
        lab_jax.binary(groups={-1: 4}),
        lab_jax.binary(groups={0: 2}),
        lab_jax.twn(),
        RULES["two_scales"](per_channel=True),
        lab_jax.multibit(8),
        lab_jax.multibit(5, "log"),
        lab_jax.multibit(3, zero_point=True),
        lab_jax.multibit(4, "normal", block_size=16),
    ],
)
def test_every_rule_equals_the_float_product(rule, binary_inputs):
    check(normal(1, 70, seed=1), *kernels(rule), binary_inputs)


@pytest.mark.parametrize(
    ("rule", "binary_inputs"),
    [
        (lab_jax.binary(), False),
        (lab_jax.twn(), True),
        (lab_jax.binary(groups={0: 2, 1: 3}), False),
    ],
)
def test_a_large_kernel_whose_last_block_is_short(rule, binary_inputs):
    check(normal(9, 1000, seed=1), *kernels(rule, (1000, 2211)), binary_inputs)


@both_inputs
@pytest.mark.parametrize("batch", [2, 35])
def test_a_nan_input_spoils_its_own_row_only(batch, binary_inputs):
    x = normal(batch, 70)
    x[1, 5] = np.nan
    packed = kernels(lab_jax.binary(per_channel=True))[1]
    spoiled = np.isnan(lab_jax.matmul(x, packed, binary_inputs=binary_inputs))
    assert spoiled[1].all()
    assert spoiled.sum() == 12


@pytest.mark.parametrize("batch", [1, 5, 9])
def test_bfloat16_is_summed_in_float32(batch):
    w, packed = kernels(lab_jax.binary(), dtype=jnp.bfloat16)
    x = normal(batch, 70, dtype=jnp.bfloat16)
    result = lab_jax.matmul(x, packed)
    assert result.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float64(result), np.float64(x) @ w, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("batch", [1, 5, 9])
def test_gradients_reach_the_inputs(batch):
    w, packed = kernels(lab_jax.binary(per_channel=True))
    gradient = jax.jit(jax.grad(lambda x, packed: lab_jax.matmul(x, packed).sum()))
    np.testing.assert_allclose(gradient(normal(batch, 70), packed)[0], w.sum(1), atol=1e-5)


@both_inputs
@pytest.mark.parametrize("batch", [1, 35])
def test_lowers_for_accelerators(batch, binary_inputs):
    product = jax.jit(functools.partial(lab_jax.matmul, binary_inputs=binary_inputs))
    packed = kernels(lab_jax.binary(per_channel=True))[1]
    module = jax.export.export(product, platforms=["cuda", "tpu"])(normal(batch, 70), packed)
    assert "f64" not in module.mlir_module()


def test_bad_arguments_are_named():
    w, packed = kernels(lab_jax.binary(per_channel=True))
    with pytest.raises(TypeError, match="`packed_kernel` must be a quantized leaf"):
        lab_jax.matmul(normal(70), w)
    with pytest.raises(ValueError, match="last axis of 70"):
        lab_jax.matmul(normal(71), packed)
    with pytest.raises(ValueError, match="must be a matrix"):
        lab_jax.matmul(normal(2), kernels(lab_jax.binary(), (2, 2, 2, 2))[1])
