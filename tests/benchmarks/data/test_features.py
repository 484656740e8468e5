import numpy as np
import pytest

from benchmarks.data import features


@pytest.mark.pretrained
def test_a_wide_picture_is_cropped_to_its_centre_and_not_squeezed():
    pytest.importorskip("timm")
    pictures = (
        np.random.default_rng(0).integers(256, size=(1, 32, 96, 1), dtype=np.uint8).repeat(3, 0)
    )
    pictures[1, :, :24] = pictures[1, :, -24:] = 0
    pictures[2, :, 40:56] = 0
    whole, without_sides, without_centre = features.image_features(pictures, features.RESNET)
    np.testing.assert_allclose(without_sides, whole, atol=1e-5)
    assert np.abs(without_centre - whole).max() > 0.1
