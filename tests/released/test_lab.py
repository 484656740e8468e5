from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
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


def test_a_checkpoint_moves_onto_the_blocks_that_multibit_now_has(expected):
    tx = lab_jax.loss_aware(optax.sgd(0.1, 0.9), quantizer=lab_jax.multibit(3), clip=np.inf)
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.restore(Path("states", "loss_aware").resolve())
    params, like = stored["params"], jax.jit(tx.init)(problems.initial_params())
    state = lab_jax.upgrade_state(stored["state"], like)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, like)
    assert state.count == problems.STEPS
    assert max(lab_jax.quantization_error(params, state).values()) < 0.03
    _, losses = problems.trainer(tx)(params, state)
    assert losses[-1] < 1.1 * expected["loss_aware/losses"][-1]
    with pytest.raises(ValueError, match="same model and optimizer"):
        lab_jax.upgrade_state(stored["state"], lab_jax.lab(0.1).init(params))
