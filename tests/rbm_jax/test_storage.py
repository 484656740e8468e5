import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import rbm_jax
from rbm_jax import Categorical, Gaussian, Multinary, Stack
from tests.rbm_jax.helpers import conv, dense, params

UNIT = {"kind": "Bernoulli"}
LAYER = {
    "kind": "RBM",
    "n_visible": 2,
    "n_hidden": 1,
    "visible": UNIT,
    "hidden": UNIT,
    "dtype": None,
}


def write_version_1(path, **changes):
    header = {"version": 1, "layers": [LAYER], "coupling": None} | changes
    arrays = {"0/kernel": [[1], [2]], "0/visible_bias": [3, 4], "0/hidden_bias": [5]}
    arrays = {name: np.float32(values) for name, values in arrays.items()}
    safetensors.numpy.save_file(arrays, path, {"rbm_jax": json.dumps(header)})


def test_a_round_trip_keeps_architecture_types_and_bits(tmp_path):
    first = conv((5, 4, 2), 3, (3, 2), visible=Gaussian(0.5, learn_scale=True), hidden=Multinary(7))
    second = dense(18, 2, param_dtype=jnp.bfloat16, dtype=jnp.bfloat16)
    for model in (Stack(first, second, coupling=0.25), second, dense(visible=Categorical(3))):
        rbm_jax.save(tmp_path / "model", model)
        loaded = rbm_jax.load(tmp_path / "model")
        assert nnx.graphdef(loaded) == nnx.graphdef(model)
        chex.assert_trees_all_equal(params(loaded), params(model), strict=True)


def test_version_1_stays_readable(tmp_path):
    write_version_1(tmp_path / "model")
    assert rbm_jax.load(tmp_path / "model").kernel[...].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"layers": [LAYER | {"n_hidden": 10**9}]}, "do not match"),
        ({"layers": [LAYER | {"kind": "Other"}]}, "Other"),
    ],
)
def test_a_wrong_header_is_refused(tmp_path, changes, message):
    write_version_1(tmp_path / "model", **changes)
    with pytest.raises(ValueError, match=message):
        rbm_jax.load(tmp_path / "model")


def test_a_truncated_file_is_refused(tmp_path):
    write_version_1(path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="truncated"):
        rbm_jax.load(path)


def test_a_change_to_any_byte_is_refused(tmp_path):
    rbm_jax.save(path := tmp_path / "model", dense())
    content = path.read_bytes()
    for place in range(8, len(content), 7):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not one from|version"):
            rbm_jax.load(path)


def test_float64_parameters_are_kept_or_refused(tmp_path):
    with jax.enable_x64(True):
        rbm_jax.save(tmp_path / "model", rbm := dense(param_dtype=jnp.float64))
        chex.assert_trees_all_equal(params(rbm_jax.load(tmp_path / "model")), params(rbm))
    with pytest.raises(ValueError, match="enable_x64"):
        rbm_jax.load(tmp_path / "model")
