import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.errors import UsageError
from benchmarks.harness import batches
from benchmarks.harness.training import Plan, train
from benchmarks.models import tasks
from tests.benchmarks.helpers import ONE_DEVICE, PLAN, losses, small_task


def keep_params(state):
    return state.params


def mean_task(values):
    """Fits one number to ``values`` by least squares, which NumPy can follow exactly."""
    loss = lambda w, stats, batch, key: ({"loss": jnp.mean((w - batch[0]) ** 2) / 2}, stats)
    return tasks.Task(lambda key: (jnp.zeros(()), {}), loss, {"train": (values,)})


@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 40), st.integers(1, 40))
def test_rows_are_one_stream_of_shuffled_passes(batch_size, spare, start, steps):
    count = batch_size + spare
    stream = batches.shuffled_rows(7, count, batch_size, 0, start + steps + count)
    part = batches.shuffled_rows(7, count, batch_size, start, steps)
    np.testing.assert_array_equal(part, stream[start : start + steps])
    first_pass = stream[: count // batch_size]
    assert len(np.unique(first_pass)) == first_pass.size


def test_loop_equals_numpy_and_measures_every_example():
    values = np.random.default_rng(0).normal(3, size=503).astype(np.float32)  # A prime count.
    plan = Plan(optax.sgd(0.1), epochs=2, batch_size=100, measure=("train",))
    result = train(mean_task(values), plan, keep=keep_params, devices=ONE_DEVICE)
    w = 0.0
    for rows in batches.shuffled_rows(0, 503, 100, 0, 10):
        w -= 0.1 * (w - values[rows].mean())
    assert result.kept == pytest.approx(w, rel=1e-5)
    assert result.final("train_loss") == pytest.approx(np.mean((w - values) ** 2) / 2, rel=1e-5)


def test_streaming_equals_resident_data(monkeypatch):
    resident = train(small_task(), PLAN, devices=ONE_DEVICE)
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(batches, "BLOCK_BYTES", 500)
    streamed = train(small_task(), PLAN, devices=ONE_DEVICE)
    np.testing.assert_allclose(losses(streamed), losses(resident), rtol=1e-5)


@pytest.mark.parametrize("batch_size", [16, 15])
def test_four_devices_equal_one(batch_size):
    plan = dataclasses.replace(PLAN, batch_size=batch_size)
    one, four = (
        train(small_task(), plan, keep=keep_params, devices=jax.devices("cpu")[:count])
        for count in (1, 4)
    )
    np.testing.assert_allclose(losses(four), losses(one), rtol=1e-4)
    chex.assert_trees_all_close(four.kept, one.kept, atol=1e-4)


def test_divergence_stops_the_run_and_is_reported():
    plan = Plan(optax.sgd(1e20), epochs=5, batch_size=1)
    result = train(mean_task(np.ones(4, np.float32)), plan, keep=keep_params, devices=ONE_DEVICE)
    assert result.diverged
    assert (len(result.history), result.kept) == (2, None)
    assert np.isnan(result.final("batch_loss"))


def test_the_callers_start_is_not_donated():
    start = jnp.float32(5), {}
    plan = Plan(optax.sgd(0.5), epochs=1, batch_size=4, start=start)
    result = train(mean_task(np.ones(4, np.float32)), plan, keep=keep_params, devices=ONE_DEVICE)
    assert (start[0], result.kept) == (5, 3)


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(UsageError, match="batch of 71 does not fit 70"):
        train(small_task(), dataclasses.replace(PLAN, batch_size=71, steps_per_epoch=1))


def test_crop_and_flip_gives_windows_of_the_padded_image():
    image = np.arange(1.0, 10).reshape(3, 3, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[i : i + 3, j : j + 3] for i in range(3) for j in range(3)]
    allowed = {tuple(view.ravel()) for window in windows for view in (window, window[:, ::-1])}
    crop = jax.jit(tasks.crop_and_flip, static_argnums=2)
    drawn = np.asarray(crop(jax.random.key(0), np.stack([image] * 300), 1))
    assert {tuple(view.ravel()) for view in drawn} == allowed
