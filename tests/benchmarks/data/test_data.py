import numpy as np
import pytest

from benchmarks.data import datasets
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


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a[..., 0] if a.ndim == 4 else a,
        lambda a: a[:, None] if a.ndim == 1 else a,
        lambda a: a.astype(">i8") if a.ndim == 1 else np.asfortranarray(a),
    ],
    ids=["no channel axis", "column of labels", "other layouts"],
)
def test_npz_as_people_save_it(tmp_path, change):
    np.savez_compressed(tmp_path / "set.npz", **{k: change(a) for k, a in arrays().items()})
    images = datasets.load_images("set", tmp_path)
    assert images.classes == 3
    for key, array in arrays().items():
        np.testing.assert_array_equal(getattr(images, key), array)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("test_labels", None, "has no test_labels"),
        ("train_images", lambda a: a / 255, "float64; save the pixels as uint8"),
        ("train_images", lambda a: a.reshape(12, -1), r"shape \(12, 20\)"),
        ("train_images", lambda a: a.transpose(0, 3, 1, 2), "height, width, 1 or 3"),
        ("test_images", lambda a: a[:, :3], "save both at one size"),
        ("train_labels", lambda a: a[1:], "one integer for each of the 12"),
        ("train_labels", lambda a: np.eye(3, dtype=int)[a], "one integer for each"),
        ("train_labels", lambda a: a.astype(int) - 1, "from -1 to 1"),
        ("train_labels", lambda a: a.astype(object), "cannot be read"),
    ],
)
def test_malformed_npz_is_named(tmp_path, key, change, message):
    content = arrays()
    array = content.pop(key)
    np.savez(tmp_path / "set.npz", **content, **({key: change(array)} if change else {}))
    with pytest.raises(UsageError, match=f"set.npz.*{message}"):
        datasets.load_images("set", tmp_path)


@pytest.mark.parametrize("kept", [0, 10, 500, -30])
def test_truncated_npz_is_named(tmp_path, kept):
    np.savez(path := tmp_path / "set.npz", **arrays())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"set\.npz cannot be read"):
        datasets.load_images("set", tmp_path)


def test_oversized_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_NPZ_BYTES", 100)
    monkeypatch.setattr(datasets, "MAX_TEXT_BYTES", 100)
    np.savez(tmp_path / "set.npz", **arrays())
    (tmp_path / "set.txt").write_text("a" * 101)
    for load in (datasets.load_images, datasets.load_text):
        with pytest.raises(UsageError, match="save a part"):
            load("set", tmp_path)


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
    (tmp_path / "book.txt").write_text("café\nface\n", encoding, newline=newline)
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
