import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab_jax
from _lossax.io.tensors import load_tensors
from tests.released import problems, states


def test_a_packed_model_loads_whole(expected):
    loaded = lab_jax.unpack(lab_jax.load("lab.safetensors"))
    assert loaded.pop("key") == jax.random.key(5)
    dtypes = {name: leaf.dtype for name, leaf in loaded.items()}
    assert dtypes == {"binary": jnp.float32, "ternary": jnp.float32, "log": jnp.bfloat16}
    for name, leaf in loaded.items():
        np.testing.assert_array_equal(np.float32(leaf), expected[f"packed/{name}"])


def test_leaves_that_the_release_wrote_but_could_not_read_come_back():
    loaded = load_tensors("lab_dtypes.safetensors", format="lab_jax", version=1).arrays
    assert loaded["float8"].dtype == jnp.float8_e4m3fn
    values = [loaded[name].tolist() for name in ("float8", "float64", "complex", "count")]
    assert values == [[0.5, -2], [1 / 3], [1j], 7]


@pytest.mark.parametrize("name", ["lab", "lab_in_chain", "loss_aware"])
def test_training_goes_on_from_a_checkpoint_as_the_release_did(name, expected):
    tx, params, state = states.restore(lab_jax, name)
    for path, leaf in jax.tree.leaves_with_path(lab_jax.latent_params(params, state)):
        np.testing.assert_array_equal(leaf, expected[f"{name}/latent{jax.tree_util.keystr(path)}"])
    _, losses = problems.trainer(tx)(params, state)
    np.testing.assert_allclose(losses, expected[f"{name}/losses"], rtol=1e-3)
