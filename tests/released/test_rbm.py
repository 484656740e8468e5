import json

import numpy as np
import pytest

import rbm_jax
from tests.released.problems import BITS, fit_rbm


@pytest.mark.parametrize("name", ["gaussian", "stack"])
def test_a_saved_model_computes_what_it_did(name, expected):
    model = rbm_jax.load(f"rbm_{name}.safetensors")
    found = {"codes": model(BITS), "rebuilt": model.reconstruct(BITS)}
    if name == "gaussian":
        found["log_likelihood"] = rbm_jax.log_likelihood(model, BITS)
    for what, values in found.items():
        np.testing.assert_allclose(values, expected[f"{name}/{what}"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["default", "own"])
def test_fit_goes_on_from_its_checkpoint(name, expected):
    stored = expected[f"fit_{name}/kernel"]
    if name == "own":  # Its `epochs` are free, so the stored model itself can be asked for.
        np.testing.assert_array_equal(fit_rbm("fit_own", own_optimizer=True, epochs=2)[0], stored)
    kernel, history = fit_rbm(f"fit_{name}", own_optimizer=name == "own")
    assert history["step"] == [2, 4, 6, 8]
    assert not np.array_equal(kernel, stored)
    # The seconds could not be had by training again.
    for column, values in json.loads(expected[f"fit_{name}/history"].item()).items():
        assert history[column][:2] == values
