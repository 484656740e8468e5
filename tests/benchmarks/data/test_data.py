import io
import zipfile

import numpy as np
import pytest

from benchmarks.data import datasets, npz
from benchmarks.errors import UsageError


def arrays():
    images = np.random.default_rng(0).integers(256, size=(16, 4, 5, 1), dtype=np.uint8)
    labels = np.arange(16, dtype=np.uint8) % 3
    return {
        "train_images": images[:12],
        "train_labels": labels[:12],
        "test_images": images[12:],
        "test_labels": labels[12:],
    }


def test_embedded_digits_span_the_pixel_range():
    digits = datasets.load_images("digits")
    assert (len(digits.train_images), len(digits.test_images)) == (1500, 297)
    assert (digits.shape, digits.classes, digits.train_images.max()) == ((8, 8, 1), 10, 255)


def test_real_mnist(data_dir):
    mnist = datasets.load_images("mnist", data_dir)
    assert mnist.train_images.shape == (60_000, 28, 28, 1)
    assert mnist.train_labels[:5].tolist() == [5, 0, 4, 1, 9]


def load(folder, content, file="set.npz", name="set"):
    with open(folder / file, "wb") as stream:
        np.savez_compressed(stream, **content)
    return datasets.load_images(name, folder)


def changed(field, change):
    return {key: change(a) if field in key else a for key, a in arrays().items()}


def renamed(*names):
    return dict(zip(names, arrays().values(), strict=True))


FORMS = {
    "no channel axis": changed("images", lambda a: a[..., 0]),
    "channels first": changed("images", lambda a: a.transpose(0, 3, 1, 2)),
    "Fortran order": changed("images", np.asfortranarray),
    "floats to 1": changed("images", lambda a: a / 255),
    "halves to 1": changed("images", lambda a: np.float16(a / 255)),
    "floats just over 1": changed("images", lambda a: a / 255 + 1e-7),
    "floats to 255": changed("images", np.float32),
    "int64 pixels": changed("images", np.int64),
    "column of labels": changed("labels", lambda a: a[:, None]),
    "big-endian labels": changed("labels", lambda a: a.astype(">i8")),
    "float labels": changed("labels", np.float64),
    "one-hot labels": changed("labels", lambda a: np.eye(3)[a]),
    "labels from 1": changed("labels", lambda a: a + 1),
    "labels with gaps": changed("labels", lambda a: np.int64(a) * 10**9),
    "named labels": changed("labels", lambda a: np.array(["ant", "bee", "cat"])[a]),
    "Keras": renamed("x_train", "y_train", "x_test", "y_test"),
    "scikit-learn": renamed("X_train", "y_train", "X_test", "y_test"),
    "split first": renamed("train_X", "train_Y", "test_data", "test_targets"),
    "with other arrays": arrays() | {"val_images": np.ones(2), "note": np.array({})},
}


@pytest.mark.parametrize("form", FORMS)
def test_npz_as_people_save_it(tmp_path, form):
    images = load(tmp_path, FORMS[form])
    assert (images.classes, images.train_images.dtype) == (3, np.uint8)
    for key, array in arrays().items():
        np.testing.assert_array_equal(getattr(images, key), array)


@pytest.mark.parametrize(("file", "name"), [("a.NPZ", "a"), ("a.npz", "a.npz"), ("a.NPZ", "a.NPZ")])
def test_the_suffix_may_be_in_capitals_or_in_the_name(tmp_path, file, name):
    assert load(tmp_path, arrays(), file, name).shape == (4, 5, 1)


@pytest.mark.parametrize(("dtype", "white"), [(bool, 1), ("u1", 1), ("f4", 1), ("u1", 15)])
def test_few_grey_levels_span_the_pixel_range(tmp_path, dtype, white):
    content = changed("images", lambda a: (a % (white + 1)).astype(dtype))
    expected = np.uint8(content["train_images"]) * (255 // white)
    np.testing.assert_array_equal(load(tmp_path, content).train_images, expected)


def test_flat_squares_and_signs_for_labels(tmp_path):
    x, y = np.uint8(np.arange(90).reshape(10, 9) + 160), np.tile([1, -1], 5)
    images = load(tmp_path, {"x_train": x, "y_train": y, "x_test": x, "y_test": y})
    np.testing.assert_array_equal(images.test_images, x.reshape(10, 3, 3, 1))
    assert images.test_labels.tolist() == [1, 0] * 5


@pytest.mark.parametrize(
    ("labels", "ordered"),
    [
        (np.repeat(np.arange(10), 50), True),
        (np.tile(np.repeat([2, 0, 1], 80), 2), True),
        (np.repeat(np.arange(40), 8), True),
        (np.repeat([0, 1], [450, 50]), True),
        (np.random.default_rng(0).integers(10, size=500), False),
        (np.arange(500) % 10, False),
    ],
)
def test_only_a_set_that_is_ordered_by_class_is_shuffled(tmp_path, labels, ordered):
    x = np.uint8(255 - labels).reshape(-1, 1, 1)
    images = load(tmp_path, {"x_train": x, "y_train": labels, "x_test": x, "y_test": labels})
    for x, y in (
        (images.train_images, images.train_labels),
        (images.test_images, images.test_labels),
    ):
        assert np.array_equal(y, labels) != ordered
        assert sorted(y) == sorted(labels)
        np.testing.assert_array_equal(255 - x.ravel(), y)
        assert set(y[: len(y) * 4 // 5]) == set(labels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (renamed("x_train", "y_train", "x_test", "y"), "has no test_labels, but x_train"),
        (changed("images", lambda a: a / 127.5 - 1), "run from -1 to 1"),
        (changed("images", lambda a: a / 100), "run from 0 to 2.55"),
        (changed("images", lambda a: a * np.uint16(257)), "run from 0 to 65535"),
        (changed("test_images", lambda a: a * np.nan), "run from nan"),
        (changed("images", lambda a: a * 1j), "pixels are complex"),
        (changed("train_images", lambda a: a / 255), "save both on one scale"),
        (changed("train_images", lambda a: a.reshape(12, -1)), r"shape \(12, 20\)"),
        (changed("images", lambda a: a.repeat(4, -1)), "height, width, 1 or 3"),
        (changed("test_images", lambda a: a[:, :3]), "save both at one size"),
        (changed("test", lambda a: a[:0]), "holds 0; save at least 1"),
        (changed("train_labels", lambda a: a[1:]), "one for each of the 12"),
        (changed("labels", lambda a: np.ones((len(a), 3))), "not one-hot"),
        (changed("labels", lambda a: a / 2), "not whole numbers"),
        (changed("labels", lambda a: a.astype(int) - 1), "from -1 to 1"),
        (changed("test_labels", lambda a: a.astype(str)), "save both alike"),
        (changed("labels", lambda a: a.astype(object)), "cannot be read"),
    ],
)
def test_malformed_or_ambiguous_npz_is_named(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"set.npz.*{message}"):
        load(tmp_path, content)


def test_a_header_that_claims_terabytes_is_named(tmp_path):
    claim = {"descr": "|u1", "fortran_order": False, "shape": (10**10, 28, 28)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), claim)
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        for key in arrays():
            archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(UsageError, match=r"set\.npz cannot be read"):
        datasets.load_images("set", tmp_path)


@pytest.mark.parametrize("kept", [0, 10, 500, -30])
def test_truncated_npz_is_named(tmp_path, kept):
    np.savez(path := tmp_path / "set.npz", **arrays())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"set\.npz cannot be read"):
        datasets.load_images("set", tmp_path)


def test_oversized_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "MAX_BYTES", 100)
    monkeypatch.setattr(datasets, "MAX_TEXT_BYTES", 100)
    np.savez(tmp_path / "set.npz", **arrays())
    (tmp_path / "set.txt").write_text("a" * 101)
    for read in (datasets.load_images, datasets.load_text):
        with pytest.raises(UsageError, match="save a part"):
            read("set", tmp_path)


def test_unknown_set_lists_the_choices(tmp_path):
    (tmp_path / "faces.npz").touch()
    with pytest.raises(UsageError, match=r"'face'.*faces, digits, mnist"):
        datasets.load_images("face", tmp_path)


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(UsageError, match="nowhere is not a folder"):
        datasets.load_images("digits", tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]
)
def test_text_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "book.TXT").write_text("café\nface\n", encoding, newline=newline)
    text = datasets.load_text("book", tmp_path)
    decoded = ["".join(text.vocabulary[token] for token in split) for split in text[:3]]
    assert decoded == ["café\nfac", "e", "\n"]


@pytest.mark.parametrize(
    "content", [b"", "café".encode("latin-1"), "abc".encode("utf-16"), "abc".encode("utf-16-le")]
)
def test_text_that_is_not_utf8_is_named(tmp_path, content):
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(UsageError, match=r"book\.txt.*save it as UTF-8"):
        datasets.load_text("book", tmp_path)


def test_words_from_split_files(tmp_path):
    for split, content in {"train": "b a\n", "valid": "c\n", "test": "a  a\n"}.items():
        (tmp_path / f"news.{split}.txt").write_text(content)
    text = datasets.load_text("news", tmp_path, words=True)
    assert text.vocabulary == ("<eos>", "a", "b", "c")
    assert [split.tolist() for split in text[:3]] == [[2, 1, 0], [3, 0], [1, 1, 0]]

    (tmp_path / "news.test.txt").unlink()
    with pytest.raises(UsageError, match=r"news\.test\.txt"):
        datasets.load_text("news", tmp_path)
