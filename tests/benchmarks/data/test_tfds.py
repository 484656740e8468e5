"""The real tensorflow-datasets path, offline, on stand-ins that the tests prepare."""

import socket
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
import scipy.io

from benchmarks.data import datasets, tfds
from benchmarks.errors import UsageError


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def library(tmp_path, monkeypatch):
    library = pytest.importorskip("tensorflow_datasets")
    # TFDS_DATA_DIR is read only on import, and stand-ins must stay out of the real folder.
    monkeypatch.setattr(library.core.constants, "DATA_DIR", str(tmp_path / "prepared"))
    # Its own switch keeps it from its bucket. TensorFlow's C++ would not pass the guard below.
    assert library.core.utils.gcs_utils._is_gcs_disabled
    for target, function in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(target, function, lambda *_, **__: pytest.fail("used the network"))
    return library


def prepare(library, name, features, examples, file_format="array_record"):
    source = tfds.CATALOG[name]
    builder, _, config = source.builder.partition("/")
    library.dataset_builders.store_as_tfds_dataset(
        builder,
        source.version,
        library.features.FeaturesDict(features),
        {split: list(enumerate(examples)) for split in ("train", source.test_split)},
        config=config or None,
        file_format=file_format,
        download_config=library.download.DownloadConfig(try_download_gcs=False, num_shards=3),
        disable_shuffling=True,
    )


@pytest.mark.parametrize(
    ("name", "file_format"),
    [
        ("mnist", "array_record"),
        ("fashion_mnist", "tfrecord"),
        ("cifar10", "array_record"),
        ("imagenet32", "tfrecord"),
    ],
)
def test_a_prepared_set_is_decoded_once(library, name, file_format, monkeypatch):
    shape = tfds.CATALOG[name].shape
    images = np.random.default_rng(0).integers(256, size=(10, *shape), dtype=np.uint8)
    features = {
        "image": library.features.Image(shape=shape),
        "label": library.features.ClassLabel(num_classes=10),
    }
    examples = [{"image": x, "label": i} for i, x in enumerate(images)]
    prepare(library, name, features, examples, file_format)
    for _ in range(2):
        loaded = datasets.load_images(name)
        np.testing.assert_array_equal(loaded.train_images, images)
        assert loaded.test_labels.tolist() == list(range(10))
        monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert isinstance(loaded.train_images, np.memmap)


def test_faces_are_cropped_and_labelled_by_eyeglasses(library):
    face = np.zeros((218, 178, 3), np.uint8)
    face[10:-10] = 200
    features = {"image": library.features.Image(), "attributes": {"Eyeglasses": np.bool_}}
    examples = [{"image": face, "attributes": {"Eyeglasses": i < 3}} for i in range(10)]
    prepare(library, "celeb_a", features, examples)
    faces = datasets.load_images("celeb_a")
    np.testing.assert_array_equal(faces.train_images, np.full((10, 64, 64, 3), 200))
    assert faces.train_labels.tolist() == [1] * 3 + [0] * 7


def test_download_runs_the_real_builder(library, tmp_path, monkeypatch):
    files = {}
    for split, digit in {"train": 10, "extra": 1, "test": 2}.items():
        files[split] = tmp_path / f"{split}.mat"
        content = {"X": np.full((32, 32, 3, 5), digit, np.uint8), "y": np.full((5, 1), digit)}
        scipy.io.savemat(files[split], content)
    monkeypatch.setattr(library.download.DownloadManager, "download", lambda *_: files)
    monkeypatch.setattr(tfds, "_require_network", lambda *_: None)
    tfds.download("svhn")
    svhn = datasets.load_images("svhn")
    assert svhn.train_labels.tolist() == [1] * 5 + [0] * 5
    assert svhn.train_images[:, 0, 0, 0].tolist() == [1] * 5 + [10] * 5


@pytest.mark.parametrize("name", tfds.CATALOG)
def test_without_a_network_download_says_what_to_do(library, name, monkeypatch):
    def unreachable(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(urllib.request, "urlopen", unreachable)
    monkeypatch.setattr(library.core.DatasetBuilder, "download_and_prepare", pytest.fail)
    with pytest.raises(UsageError, match=r"Cannot reach.*connected machine"):
        tfds.download(name)


def test_an_unprepared_set_is_not_downloaded(library, tmp_path):
    with pytest.raises(UsageError, match=r"holds no mnist\.npz.*lossax download mnist"):
        datasets.load_images("mnist", tmp_path)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UsageError, match="`tfds` extra"):
        datasets.load_images("svhn")
