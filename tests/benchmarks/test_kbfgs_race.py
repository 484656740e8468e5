import math

import jax
import numpy as np
import optax
import pytest

from benchmarks.data import synthetic
from benchmarks.experiments.kbfgs._shared.optimizers import BY_NAME
from benchmarks.experiments.kbfgs._shared.steps_to_target import FinalLosses, bracket_target
from benchmarks.experiments.kbfgs._shared.sweep import sweep
from benchmarks.harness.training import Plan, train
from benchmarks.peers.soap import soap
from tests.benchmarks.helpers import small_task


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([9, 7, 3], 200), ([4, 3, 2], 25), ([9, 8, 7], math.inf), ([9, np.nan, 3], 400)],
)
def test_the_steps_to_a_target_are_interpolated_in_their_logarithm(losses, expected):
    curve = FinalLosses([25, 100, 400], np.zeros(3), np.array(losses))
    assert curve.steps_to_reach(5) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("needed", "runs"),
    [
        (60, [(100, 3), (71, 3), (50, 3)]),
        (102, [(100, 3), (141, 3)]),
        (170, [(100, 3), (283, 1), (141, 3), (200, 3)]),
        (300, [(100, 3), (283, 1)]),
    ],
    ids=["ahead", "just behind", "far behind", "out of reach"],
)
def test_the_search_finds_the_length_that_reaches_the_target(needed, runs):
    made = []

    def losses(steps, seeds):
        made.append((steps, len(seeds)))
        return np.full((len(seeds), 2), 1 + math.log(needed / steps))

    found = bracket_target(losses, 100, range(3), 1.0, longer_runs=3).steps_to_reach(1.0)
    assert found == pytest.approx(needed if needed < 283 else math.inf)
    assert made == runs


@pytest.mark.parametrize("backend", ["cpu", "gpu"], ids=["one by one", "mapped"])
def test_a_sweep_gives_the_shared_loops_losses(backend, monkeypatch):
    task, sgd = small_task(), BY_NAME["SGD with momentum"]
    runs = [({"learning_rate": 0.1, "steps": 3}, 0), ({"learning_rate": 0.03, "steps": 6}, 1)]
    plans = [Plan(sgd, hyper["steps"], 16, hyper, seed, steps_per_epoch=1) for hyper, seed in runs]
    expected = [train(task, plan).final("test_loss") for plan in plans]
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    found = sweep(task, sgd, [hyper | {"seed": seed} for hyper, seed in runs], 16)
    np.testing.assert_allclose(found["test"], expected, rtol=1e-4)


def test_a_curve_passes_through_its_three_points():
    points = np.random.default_rng(3).uniform(2, 26, (300, 3, 2)).round().astype(int)
    pictures = synthetic.curves(300, seed=3)[..., 0]
    # The nearest pixel is at most 0.71 from a point, where the brightness is still 0.6.
    assert pictures[np.arange(300)[:, None], points[..., 0], points[..., 1]].min() > 0.55 * 255
    assert pictures.mean() < 0.1 * 255


def test_faces_are_standardized_views_from_many_angles():
    ramp = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None, None], (2, 64, 64, 1))
    patches = synthetic.faces(ramp, 200)[..., 0]
    assert (patches.mean(), patches.std()) == pytest.approx((0, 1), abs=1e-4)
    down, across = (np.diff(patches, axis=axis).mean((1, 2)) for axis in (1, 2))
    angles = np.degrees(np.arctan2(across, down))
    assert -90.1 < angles.min() < -80
    assert 80 < angles.max() < 90.1


@pytest.mark.parametrize("kl", [False, True])
def test_soap_is_adam_in_the_singular_vectors_of_its_first_gradient(kl):
    gradients = np.random.default_rng(0).normal(size=(4, 3, 3)).astype(np.float32)
    left, _, right = np.linalg.svd(gradients[0])
    ours, adam, params = soap(0.1, kl=kl), optax.adam(0.1, 0.95, 0.95), np.zeros((3, 3), np.float32)
    update = jax.jit(ours.update)
    state, adam_state = update(gradients[0], ours.init(params), params)[1], adam.init(params)
    for gradient in gradients[1:]:
        found, state = update(gradient, state, params)
        rotated, adam_state = adam.update(left.T @ gradient @ right.T, adam_state)
        np.testing.assert_allclose(found, left @ rotated @ right, atol=1e-4)
