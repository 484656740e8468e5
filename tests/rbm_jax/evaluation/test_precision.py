"""Measurements ask for exact products, which accelerators would otherwise round."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rbm_jax
from rbm_jax import Multinary
from tests.rbm_jax.helpers import KEY, conv, dense

V = np.float32([[0, 1, 1, 0], [1, 1, 0, 0]])
MEASUREMENTS = {
    "free_energy": lambda m, **o: m.free_energy(V, **o),
    "log_partition": rbm_jax.log_partition,
    "its gradient": lambda m, **o: jax.grad(lambda m: rbm_jax.log_partition(m, **o))(m),
    "log_likelihood": lambda m, **o: rbm_jax.log_likelihood(m, V, **o),
    "pseudo_log_likelihood": lambda m, **o: rbm_jax.pseudo_log_likelihood(m, V, **o),
    "sample": lambda m, **o: m.sample(KEY, 2, **o),
}


def exact_products(call, *args):
    text = jax.jit(call).lower(*args).as_text()
    return {
        "HIGHEST" in line for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    }


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_products_are_exact_unless_a_keyword_lowers_them(name):
    measure, rbm = MEASUREMENTS[name], conv((2, 2, 1), 2, visible=Multinary(3))
    assert exact_products(measure, rbm) == {True}
    assert exact_products(lambda m: measure(m, precision="default"), rbm) == {False}


@pytest.mark.parametrize("estimate", [rbm_jax.ais, lambda *a, **o: rbm_jax.reverse_ais(*a, V, **o)])
def test_annealing_asks_for_exact_products(monkeypatch, estimate):
    def watched(*_):
        raise LookupError(jax.config.jax_default_matmul_precision)

    monkeypatch.setattr(rbm_jax._src.evaluation.ais, "_block", watched)
    for options, expected in (({}, "highest"), ({"precision": jax.lax.Precision.HIGH}, "high$")):
        with pytest.raises(LookupError, match=expected):
            estimate(dense(), KEY, data=V, **options)


def test_a_layer_with_16_bit_products_is_measured_in_32():
    narrow, wide = (dense(visible=Multinary(), dtype=dtype) for dtype in (jnp.bfloat16, None))
    np.testing.assert_allclose(narrow.free_energy(V), wide.free_energy(V), 1e-6)
    assert not np.allclose(narrow.free_energy(V, precision="default"), wide.free_energy(V), 1e-5)
    assert narrow.dtype == jnp.bfloat16
