import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy.spatial.distance import cdist

from rbm_jax import diversity, filters, frechet_distance, sheet
from rbm_jax._src.evaluation import quality
from tests.rbm_jax.helpers import conv, dense


def normal(count, width, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, width)) @ rng.normal(size=(width, width))


def test_frechet_distance_matches_the_matrix_square_root(monkeypatch):
    monkeypatch.setattr(quality, "_CHUNK_VALUES", 100)
    a, b = normal(200, 6), normal(150, 6, 1) + 1
    sa, sb = np.cov(a.T), np.cov(b.T)
    trace = np.trace(sa + sb - 2 * scipy.linalg.sqrtm(sa @ sb).real)
    assert frechet_distance(a, b) == pytest.approx(np.sum((a.mean(0) - b.mean(0)) ** 2) + trace)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-9)


def test_frechet_distance_with_few_or_collapsed_samples():
    few, collapsed = normal(5, 30), np.ones((100, 30))
    with pytest.warns(UserWarning, match="5 examples"):
        same, apart = frechet_distance(few, few), frechet_distance(few, collapsed)
    assert 0 <= same < 1e-9
    assert apart == pytest.approx(np.sum((few.mean(0) - 1) ** 2) + np.trace(np.cov(few.T)))
    with pytest.raises(ValueError, match="`b` must hold at least 2"):
        frechet_distance(few, few[:1])
    with pytest.raises(ValueError, match="same number of features"):
        frechet_distance(few, few[:, :3])


def test_8_bit_pictures_score_as_their_floats():
    a, b = np.random.default_rng(0).integers(0, 256, (2, 50, 3, 3), np.uint8)
    assert frechet_distance(a, b / 255) == pytest.approx(frechet_distance(a / 255, b), 1e-5)
    assert diversity(a, b / 255) == diversity(a / 255, b)


def test_diversity_matches_brute_force_far_from_the_origin(monkeypatch):
    monkeypatch.setattr(quality, "_CHUNK_VALUES", 1000)
    real, fake = normal(120, 3) + 1e5, normal(90, 3, 1) + 1e5
    radius = lambda x: np.sort(cdist(x, x), 1)[:, 5]
    between = cdist(real, fake)
    in_real, in_fake = between < radius(real)[:, None], between < radius(fake)[None]
    expected = in_real.any(0).mean(), in_fake.any(1).mean(), in_real.any(1).mean()
    assert diversity(real, fake) == pytest.approx(expected)


def test_a_collapsed_model_is_precise_but_not_diverse():
    real = normal(200, 3)
    found = diversity(real, np.tile(real[:1], (200, 1)))
    assert found.precision == 1
    assert found.recall == pytest.approx(1 / 200)  # The one point that it repeats.
    assert found.coverage < 0.1
    assert diversity(real, real) == (1, 1, 1)


@pytest.mark.parametrize(("repeats", "unit"), [(8, 1), (3, 1), (1, 1e-25), (1, 1e25)])
def test_a_set_covers_itself_whatever_its_repeats_and_units(repeats, unit):
    points = unit * np.repeat(normal(48 // repeats, 4), repeats, 0)
    assert diversity(points, points) == (1, 1, 1)
    assert diversity(points, points + 100 * unit) == (0, 0, 0)


@pytest.mark.parametrize("form", [np.uint8, np.bool_, np.int64, scipy.sparse.csr_array])
def test_binary_examples_score_and_draw_as_their_floats(form):
    a, b = np.float32(np.random.default_rng(0).random((2, 48, 4)) < 0.4)
    assert frechet_distance(form(a), b) == pytest.approx(frechet_distance(a, b))
    assert diversity(form(a), b) == diversity(a, b)
    if form is not scipy.sparse.csr_array:
        np.testing.assert_array_equal(sheet(form(a.reshape(-1, 2, 2))), sheet(a.reshape(-1, 2, 2)))


def test_sets_on_two_scales_and_complex_ones_are_refused():
    pixels = np.random.default_rng(0).integers(0, 256, (50, 4), np.uint8)
    with pytest.raises(ValueError, match="same type"):
        frechet_distance(pixels, np.float32(pixels))
    with pytest.raises(TypeError, match="complex"):
        diversity(pixels * 1j, pixels)


def test_a_sheet_puts_each_picture_in_its_cell():
    images = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), np.uint8)
    tiled = sheet(images, columns=3)
    assert tiled.shape == (11, 22, 3)
    np.testing.assert_array_equal(tiled[6:10, 8:14], images[4])
    np.testing.assert_array_equal(sheet(images / 255, columns=3), tiled)
    with pytest.raises(ValueError, match="Reshape"):
        sheet(np.zeros((5, 784)))


def test_filters_are_the_weights_around_mid_grey():
    rbm = dense(6, 3)
    weights = np.asarray(rbm.kernel[...])[:, 1].reshape(2, 3)
    np.testing.assert_allclose(
        filters(rbm, (2, 3))[1], 0.5 + weights / abs(weights).max() / 2, atol=1e-6
    )
    np.testing.assert_array_equal(filters(conv((8, 8, 3), 5, scale=0)), np.full((5, 4, 4, 3), 0.5))
