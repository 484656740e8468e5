import numpy as np
import pytest

import kbfgs_jax
from tests.released import problems, states


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kbfgs", "kbfgs_in_chain", "kbfgs_2020", "kbfgs_2021"])
def test_training_goes_on_from_a_checkpoint_as_the_release_did(name, expected):
    tx, params, state = states.restore(kbfgs_jax, name)
    _, losses = problems.trainer(tx)(params, state)
    np.testing.assert_allclose(losses, expected[f"{name}/losses"], rtol=2e-3)
