from pathlib import Path

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import kbfgs_jax
from tests.released import problems, states


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kbfgs_2020", "kbfgs_2021"])
def test_training_goes_on_from_a_checkpoint_as_the_release_did(name, expected):
    tx, params, state = states.restore(kbfgs_jax, name)
    _, losses = problems.trainer(tx)(params, state)
    np.testing.assert_allclose(losses, expected[f"{name}/losses"], rtol=2e-3)


@pytest.mark.slow
def test_kbfgs_goes_on_from_a_checkpoint_at_least_as_fast_as_the_release(expected):
    """Its step size has changed since, so only the first losses can be equal."""
    tx, params, state = states.restore(kbfgs_jax, "kbfgs")
    _, losses = problems.trainer(tx)(params, state)
    np.testing.assert_allclose(losses[:2], expected["kbfgs/losses"][:2], rtol=0.01)
    assert losses[-1] < 1.02 * expected["kbfgs/losses"][-1] < losses[0]


@pytest.mark.parametrize("name", ["kbfgs", "kbfgs_in_chain"])
def test_an_upgrade_keeps_the_momentum_factors_and_counters(name, expected, tmp_path):
    tx, params, state = states.restore(kbfgs_jax, name)
    with ocp.StandardCheckpointer() as checkpointer:
        old = checkpointer.restore(Path("states", name).resolve())["state"]
        checkpointer.save(tmp_path / "new", state)
        checkpointer.wait_until_finished()
        again = kbfgs_jax.upgrade_state(checkpointer.restore(tmp_path / "new"), tx.init(params))
    chex.assert_trees_all_equal(again, state)
    old, new = (old, state[0]) if name == "kbfgs" else (old[1], state[1][0])
    chex.assert_trees_all_equal(new.momentum, old["history"]["momentum"])
    total = lambda tree: sum(np.abs(x).sum(dtype=float) for x in jax.tree.leaves(tree))
    assert total(new.curvature) == pytest.approx(total(old["curvature"]), rel=1e-9)
    assert new.count == problems.STEPS
    assert optax.tree.get(state, "capped_steps") == old["capped_steps"]


def test_another_optimizers_checkpoint_is_refused(expected):
    _, params, state = states.restore(kbfgs_jax, "kbfgs_2020")
    with pytest.raises(ValueError, match="`stored` has nothing of shape"):
        kbfgs_jax.upgrade_state(state, kbfgs_jax.kbfgs().init(params))
