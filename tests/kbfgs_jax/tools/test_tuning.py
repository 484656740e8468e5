import math

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import kbfgs_jax
from kbfgs_jax._src.tools.tuning import _search

PARAMS = {"kernel": np.zeros((3, 3), np.float32)}
BATCHES = np.random.default_rng(0).normal(size=(5, 32, 3)).astype(np.float32)
START = {"learning_rate": 1.0, "damping": 1.0}


def far_loss(params, x):
    """Its minimum is beyond the default rate's reach in a short run."""
    return jnp.mean((x @ params["kernel"] - 20 * x) ** 2)


@pytest.mark.parametrize("strides", [(0, 0), (-3, 2), (4, -1)])
def test_the_search_finds_the_bottom_of_a_bowl_and_repeats_no_trial(strides):
    best = {"learning_rate": 2.5 ** strides[0], "damping": 4.0 ** strides[1]}
    found = _search(lambda **tried: sum(math.log(tried[k] / best[k]) ** 2 for k in best), START)
    assert found.settings == pytest.approx(best)
    assert len({(f"{t.learning_rate:g}", f"{t.damping:g}") for t in found.trials}) == len(
        found.trials
    )


def test_the_search_ends_even_if_the_loss_keeps_falling():
    assert len(_search(lambda **tried: -math.prod(tried.values()), START).trials) == 11


def test_tuning_improves_on_the_default_shows_its_trials_and_compiles_once():
    chex.clear_trace_counter()
    loss = chex.assert_max_traces(far_loss, 2)  # For the step, and for judging.
    found = kbfgs_jax.tune(loss, PARAMS, iter(BATCHES), steps=60, momentum=0.8)
    assert found.best.loss < 0.1 * found.trials[0].loss
    header, *lines = repr(found).splitlines()
    assert header.split() == ["learning_rate", "damping", "loss"]
    assert [line.endswith("best") for line in lines] == [t is found.best for t in found.trials]
    kbfgs_jax.kbfgs(**found.settings)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "`batches` is empty"),
        (BATCHES, {"steps": 0}, "`steps`"),
        (BATCHES, {"learning_rate": lambda count: 0.1}, "`learning_rate` must be a number"),
        (BATCHES, {"damping": 0}, "`damping`"),
        (np.nan * BATCHES, {"steps": 2}, "not finite"),
    ],
)
def test_bad_input_is_explained(batches, options, message):
    with pytest.raises(ValueError, match=message):
        kbfgs_jax.tune(far_loss, PARAMS, batches, **options)
