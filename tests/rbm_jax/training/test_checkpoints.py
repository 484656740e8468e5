"""A run resumes with the unbroken run's result, or is refused."""

import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest

import rbm_jax
from tests.rbm_jax.helpers import binary_data, dense, trained

SGD = optax.sgd(0.1)
DATA = binary_data()
STOP = {"callback": lambda _: True}


def test_a_run_resumes_in_a_new_process(tmp_path):
    options = {"epochs": 2, "batch_size": 8, "sampler": rbm_jax.ParallelTempering(temperatures=2)}
    unbroken, history = trained(**options)
    _, half = trained(checkpoint_dir=tmp_path, callback=lambda _: True, **options)
    assert half["step"] == [5]
    script = f"""
import jax, rbm_jax
from tests.rbm_jax.helpers import *
rbm, sampler = dense(scale=0.1), rbm_jax.ParallelTempering(temperatures=2)
rbm_jax.fit(rbm, binary_data(), key=KEY, epochs=2, batch_size=8, sampler=sampler,
            checkpoint_dir={str(tmp_path)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
    resumed, again = trained(checkpoint_dir=tmp_path, callback=pytest.fail, **options)
    chex.assert_trees_all_equal(resumed, unbroken)
    assert again | {"seconds": 0} == history | {"seconds": 0}
    assert np.shape(history["swap_rates"]) == (2, 1, 1)


class Loader:
    """Shuffles, and with `noise` augments, differently in each pass."""

    def __init__(self, data, noise=0.0):
        self.data, self.noise, self.rng = data, noise, np.random.default_rng(len(data))

    def __iter__(self):
        data = self.rng.permutation(self.data) * self.rng.uniform(1 - self.noise, 1, (40, 4))
        return iter(np.split(np.float32(data), 4))


def late_drop(step):
    return optax.sgd(optax.piecewise_constant_schedule(0.1, {step: 0.5}))


OTHER_RUNS = [
    ("`optimizer`", {}, {"epochs": 3}),
    ("`key`", {}, {"key": jax.random.key(1)}),
    ("`data`", {}, {"data": DATA[::-1]}),
    ("`data`", {"data": np.split(DATA, 4)}, {"data": np.split(DATA, 4)[::-1]}),
    ("`data`", {"data": Loader(DATA)}, {"data": Loader(DATA[:, ::-1])}),
    ("`data`", {"data": Loader(DATA, 0.1)}, {"data": Loader(np.ones_like(DATA), 0.1)}),
    ("`prepare`", {"prepare": lambda x: x}, {"prepare": lambda x: 1 - x}),
    ("`weights`", {}, {"weights": np.arange(40)}),
    ("first parameters", {}, {"model": dense(seed=1, scale=0.1)}),
    ("`optimizer`", {"optimizer": late_drop(1000)}, {"optimizer": late_drop(1001)}),
]


@pytest.mark.parametrize(("cause", "first", "second"), OTHER_RUNS)
def test_another_run_is_never_resumed(tmp_path, cause, first, second):
    trained(checkpoint_dir=tmp_path, **STOP, **first)
    with pytest.raises(ValueError, match=cause):
        trained(checkpoint_dir=tmp_path, **second)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_loader_that_shuffles_or_augments_resumes(tmp_path, noise):
    loader = Loader(DATA, noise)
    _, first = trained(loader, checkpoint_dir=tmp_path, **STOP)
    assert trained(loader, checkpoint_dir=tmp_path)[1]["seconds"][:1] == first["seconds"]


def test_an_interrupted_run_goes_on_in_the_same_model_and_may_be_extended(tmp_path):
    def interrupt(history):
        raise KeyboardInterrupt

    rbm, epochs = dense(scale=0.1), []
    options = {"model": rbm, "optimizer": SGD, "checkpoint_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        trained(callback=interrupt, **options)
    found, _ = trained(epochs=3, callback=lambda h: epochs.append(len(h["step"])), **options)
    assert epochs == [2, 3]
    chex.assert_trees_all_equal(found, trained(optimizer=SGD, epochs=3)[0])


def test_a_greedy_stack_is_not_extended_under_its_upper_layers(tmp_path):
    stack = lambda: rbm_jax.Stack(dense(scale=0.1), dense(3, 2))
    trained(model=stack(), optimizer=SGD, checkpoint_dir=tmp_path, **STOP)
    with pytest.raises(ValueError, match="`epochs` is 2, not 3"):
        trained(model=stack(), optimizer=SGD, checkpoint_dir=tmp_path, epochs=3)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(ValueError, match="in use"):
        trained(checkpoint_dir=tmp_path, callback=lambda _: trained(checkpoint_dir=tmp_path))
