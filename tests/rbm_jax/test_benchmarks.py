"""The measuring tools of the RBM experiments."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from benchmarks.data import datasets, features
from benchmarks.errors import UsageError
from benchmarks.experiments.rbm import _alignment, _kernel, generate

IMAGES = np.random.default_rng(0).integers(256, size=(6, 5, 5, 3), dtype=np.uint8)


@pytest.mark.parametrize("name", [features.PIXELS, features.RESNET])
def test_features_ignore_the_number_type_and_the_batch_size(name):
    try:
        features.extractor(name)
    except (ModuleNotFoundError, UsageError) as error:
        pytest.skip(f"needs the `features` extra and the network's weights: {error}")
    expected = features.image_features(IMAGES, name, batch_size=500)
    found = features.image_features(IMAGES / np.float32(255), name, batch_size=2)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len(np.unique(expected, axis=0)) == 6


@pytest.mark.parametrize(
    "images", [1.0 * IMAGES, IMAGES / 128 - 1, IMAGES.astype(int), IMAGES * np.nan]
)
def test_other_ranges_are_refused(images):
    with pytest.raises(ValueError, match=r"uint8, or floats in \[0, 1\]"):
        features.image_features(images, features.PIXELS)


def test_the_classifier_is_kernel_ridge_regression(monkeypatch):
    monkeypatch.setattr(_kernel, "_BLOCK", 128)
    digits = datasets.load_images("digits").head(300)
    train, test = (x.reshape(len(x), -1) / 255 for x in (digits.train_images, digits.test_images))
    targets = 2 * np.eye(10)[digits.train_labels] - 1
    exact = KernelRidge(0.1, kernel="rbf", gamma=2 / (2 * train.var(0).sum()))
    expected = exact.fit(train, targets - targets.mean(0)).predict(test).argmax(1)
    found = _kernel.predict(train, digits.train_labels, test, 10, _kernel.Machine(2.0, 0.1))
    assert np.mean(found == expected) > 0.98


def test_eyeglasses_that_a_reconstruction_loses_are_counted():
    faces = np.random.default_rng(0).integers(100, size=(60, 4, 4, 1), dtype=np.uint8)
    labels = (np.arange(60) % 4 == 0).astype(np.int32)
    worn = faces.copy()
    worn[labels == 1, 1] = 255
    images = datasets.Images(worn[:40], labels[:40], worn[40:], labels[40:], 2)
    made = {"shallow": worn[40:], "deep": faces[40:], "samples": worn[40:48:2]}
    made["annealed"] = faces[:2]
    rows = generate._eyeglasses(images, made, None)
    assert [row["found in"] for row in rows] == [25, 25, 25, 0, 50, 0]
    assert [row["of faces with glasses"] for row in rows[1:4]] == [100, 100, 0]


def test_an_alignment_is_read_as_people_save_it(tmp_path):
    pytest.importorskip("Bio")
    (path := tmp_path / "family.fasta").write_bytes(b"\xef\xbb\xbf>>a\r\nAc\r\n.X\r\n\r\n>b\nY-CA")
    assert _alignment.read_fasta(path).tolist() == [[1, 2, 0, 0], [20, 0, 2, 1]]
    for text, message in ((">a\nAC\n>b\nA", "not aligned"), (">a\nA1", "no amino"), ("", "no seq")):
        path.write_text(text)
        with pytest.raises(UsageError, match=message):
            _alignment.read_fasta(path)


def test_connected_correlations_are_covariances_between_sites():
    found = _alignment.connected_correlations(np.array([[0, 1], [0, 1], [2, 3], [2, 1]]))
    expected = np.zeros((21, 21))
    expected[[0, 2], [1, 3]], expected[[0, 2], [3, 1]] = 1 / 8, -1 / 8
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-7)
