"""Image and text sets: embedded, from a folder of files, or from tensorflow-datasets."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from . import npz, tfds

MAX_TEXT_BYTES = 2**30
MAX_CLASSES = 100_000
MIN_TRAIN_IMAGES = 10

_KEYS = ("train_images", "train_labels", "test_images", "test_labels")
_TEXT_SPLITS = ("train", "valid", "test")


@dataclasses.dataclass(frozen=True)
class Images:
    """Labelled pictures: uint8 NHWC images, possibly memory-mapped, and int32 labels."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray
    classes: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Height, width and channels."""
        return self.train_images.shape[1:]

    def head(self, train: int | None, test: int | None = None) -> "Images":
        """Keeps the first examples of each split; ``None`` keeps them all."""
        return Images(
            self.train_images[:train],
            self.train_labels[:train],
            self.test_images[:test],
            self.test_labels[:test],
            self.classes,
        )


class Text(NamedTuple):
    """Three int32 token sequences, and the symbol that each token stands for."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    vocabulary: tuple[str, ...]


def load_images(name: str, data_dir: Path | None = None) -> Images:
    """Reads ``NAME.npz`` from ``data_dir``, else the embedded or tensorflow-datasets set."""
    if (path := _find(name, ".npz", data_dir)) is not None:
        return _checked_images(npz.read(path), str(path))
    if name == "digits":
        return _checked_images(_digits(), name)
    if name in tfds.CATALOG:
        return _checked_images(tfds.load(name, data_dir), name)
    raise _not_found("image", name, ".npz", ["digits", *tfds.CATALOG], data_dir)


def load_text(name: str, data_dir: Path | None = None, *, words: bool = False) -> Text:
    """Reads ``NAME.txt``, split 80/10/10, or ``NAME.{train,valid,test}.txt``.

    The tokens are characters, or with ``words`` the words and line ends. ``python_docs``, the
    language reference that comes with Python, needs no file.
    """
    if (path := _find(name, ".txt", data_dir)) is not None:
        parts = [_read_text(path)]
    elif (path := _find(name, ".train.txt", data_dir)) is not None:
        suffixes = (f".{split}.txt" for split in _TEXT_SPLITS)
        paths = (_find(name, s, data_dir) or path.with_name(Path(name).name + s) for s in suffixes)
        parts = list(map(_read_text, paths))
    elif name == "python_docs":
        from pydoc_data.topics import topics

        parts = ["\n".join(topics.values())]
    else:
        raise _not_found("text", name, ".txt", ["python_docs"], data_dir)

    symbols = [part.replace("\n", " <eos> ").split() if words else part for part in parts]
    vocabulary = tuple(sorted(set().union(*symbols)))
    number = {symbol: index for index, symbol in enumerate(vocabulary)}
    tokens = [np.fromiter(map(number.__getitem__, part), np.int32, len(part)) for part in symbols]
    if len(tokens) == 1:
        tokens = np.split(tokens[0], [len(tokens[0]) * 8 // 10, len(tokens[0]) * 9 // 10])
    train, valid, test = tokens
    return Text(train, valid, test, vocabulary)


def find_file(name: str, suffix: str, data_dir: Path | None) -> Path:
    """Returns the file ``NAME`` + ``suffix`` in ``data_dir``, for data of any other kind."""
    if (path := _find(name, suffix, data_dir)) is None:
        raise _not_found(suffix, name, suffix, [], data_dir)
    return path


def blank_images(name: str) -> Images:
    """Zeros with a published set's sizes, which take no memory; for tracing without data."""
    # The sizes of a set that comes only as a file are unknown, so grey portraits stand in.
    source = tfds.CATALOG.get(name, tfds.Source(name, "", (64, 64, 1), 40, (2000, 500)))
    train, test = (np.broadcast_to(np.uint8(0), (n, *source.shape)) for n in source.counts)
    labels = [np.broadcast_to(np.int32(0), n) for n in source.counts]
    return Images(train, labels[0], test, labels[1], source.classes)


def blank_text(*, words: bool = False) -> Text:
    """Zeros sized like War and Peace, or with ``words`` like Penn Treebank; for tracing."""
    length, symbols = (1_000_000, 10_000) if words else (3_200_000, 87)
    train, valid, test = (np.broadcast_to(np.int32(0), length * n // 10) for n in (8, 1, 1))
    return Text(train, valid, test, tuple(map(str, range(symbols))))


def _find(name: str, suffix: str, data_dir: Path | None) -> Path | None:
    """Returns the file, whose suffix may be in capitals and may be part of ``name``."""
    if data_dir is None:
        return None
    if not data_dir.is_dir():
        raise UsageError(f"{data_dir} is not a folder: give --data-dir the folder with the data.")
    stem = name[: -len(suffix)] if name.lower().endswith(suffix) else name
    last = Path(suffix).suffix or suffix
    spellings = (suffix, suffix.removesuffix(last) + last.upper(), suffix.upper())
    return next(filter(Path.exists, (data_dir / (stem + end) for end in spellings)), None)


def _not_found(
    kind: str, name: str, suffix: str, known: list[str], data_dir: Path | None
) -> UsageError:
    paths = data_dir.iterdir() if data_dir else ()
    files = sorted(path.stem for path in paths if path.suffix.lower() == suffix)
    choices = ", ".join(dict.fromkeys(files + known))
    return UsageError(
        f"Unknown {kind} data set {name!r}: {choices and f'choose one of {choices}, or '}give "
        f"--data-dir a folder that holds {name.removesuffix(suffix)}{suffix}."
    )


def _digits() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    # The file is ordered by writer; a fixed shuffle puts every hand in both splits.
    order = np.random.RandomState(0).permutation(len(digits.target))
    images, labels = np.round(digits.images * 255 / 16).astype(np.uint8), digits.target
    train, test = order[:1500], order[1500:]
    arrays = (images[train], labels[train], images[test], labels[test])
    return dict(zip(_KEYS, arrays, strict=True))


def _checked_images(arrays: dict[str, np.ndarray], source: str) -> Images:
    """Brings arrays to the form of `Images`, or says what is wrong with them."""

    def require(condition: bool | np.bool_, problem: str) -> None:
        if not condition:
            raise UsageError(f"{source}: {problem}.")

    def split(name: str, minimum: int) -> tuple[np.ndarray, np.ndarray]:
        images, labels = arrays[f"{name}_images"], arrays[f"{name}_labels"]
        images = images[..., None] if images.ndim == 3 else images
        require(
            images.ndim == 4 and images.shape[-1] in (1, 3) and 0 not in images.shape[1:],
            f"{name}_images has shape {arrays[f'{name}_images'].shape}; save it as "
            "(count, height, width, 1 or 3)",
        )
        require(
            len(labels) == len(images),
            f"{name}_labels holds {len(labels)}; save one for each of the {len(images)} images",
        )
        require(
            len(images) >= minimum, f"{name}_images holds {len(images)}; save at least {minimum}"
        )
        require(
            labels.max() < MAX_CLASSES,
            f"it has over {MAX_CLASSES:,} different labels; save each image's class",
        )
        return images, labels.astype(np.int32)

    train, test = split("train", MIN_TRAIN_IMAGES), split("test", 1)
    require(
        train[0].shape[1:] == test[0].shape[1:],
        f"training images are {train[0].shape[1:]} but test images {test[0].shape[1:]}; "
        "save both at one size",
    )
    return Images(*train, *test, classes=int(max(train[1].max(), test[1].max())) + 1)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path} is over {MAX_TEXT_BYTES >> 30} GiB: save a part of it.")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read ({error}): save it as UTF-8 text.") from None
    if not text or "\0" in text:
        raise UsageError(f"{path} is empty or holds null characters: save it as UTF-8 text.")
    return text
