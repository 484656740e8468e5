"""Reading an `.npz` file of labelled images, in the forms in which people save one."""

import math
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

from ..errors import UsageError

MAX_BYTES = 16 * 2**30

_SPLITS = ("train", "test")
# An array's name is a split and one of these words, in either order and any case: `X_train`.
_WORDS = {"images": ("images", "x", "data"), "labels": ("labels", "y", "targets")}
_BLOCK = 2**22  # Pixels converted at once, so that no second float copy of the set is made.
_ROUNDING = 1e-3  # How far arithmetic in float16 can leave a pixel outside [0, 1].
_BY_CHANCE = 1e-6  # The share of shuffled sets that are taken for ordered ones.


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns each split's uint8 images, channels last, and its classes, numbered from 0."""
    arrays = _arrays(path)
    try:
        images = _eight_bit([_channels_last(arrays[f"{split}_images"]) for split in _SPLITS], path)
        labels = _numbered([arrays[f"{split}_labels"] for split in _SPLITS])
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None
    for split, x, y in zip(_SPLITS, images, labels, strict=True):
        # Experiments hold out a split's last images, or use only its first.
        if x.shape[:1] == y.shape and _ordered_by_class(y):
            order = np.random.default_rng(0).permutation(len(y))
            x, y = x[order], y[order]
        arrays |= {f"{split}_images": x, f"{split}_labels": y}
    return arrays


def _arrays(path: Path) -> dict[str, np.ndarray]:
    remedy = "save it with numpy.savez, as train_images, train_labels, test_images, test_labels."
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            names = _match(file.files)
            if missing := [key for key, name in names.items() if not name]:
                held = ", ".join(file.files[:8]) or "nothing"
                raise UsageError(f"{path} has no {', '.join(missing)}, but {held}: {remedy}")
            archive: Any = file.zip
            members = [m for m in archive.infolist() if Path(m.filename).stem in names.values()]
            if sum(member.file_size for member in members) > MAX_BYTES:
                raise UsageError(
                    f"{path} unpacks to over {MAX_BYTES >> 30} GiB: save a part of it."
                )
            return {key: np.atleast_1d(file[name]) for key, name in names.items()}
    except (
        *(OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error),
        MemoryError,  # A header may claim any size.
        RuntimeError,  # The archive is encrypted, or compressed in an unknown way.
    ) as error:
        raise UsageError(f"{path} cannot be read ({error}): {remedy}") from None


def _match(names: list[str]) -> dict[str, str]:
    """Returns the file's name for each array, or an empty one."""
    by_words = {frozenset(name.lower().split("_")): name for name in names}
    return {
        f"{split}_{field}": next(
            filter(None, (by_words.get(frozenset((split, word))) for word in words)), ""
        )
        for split in _SPLITS
        for field, words in _WORDS.items()
    }


def _channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        return images.reshape(len(images), side, side)
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        return images.transpose(0, 2, 3, 1)
    return images


def _eight_bit(splits: list[np.ndarray], path: Path) -> list[np.ndarray]:
    """Brings both splits to 0..255 by one factor."""
    if other := [images.dtype for images in splits if images.dtype.kind not in "buif"]:
        raise ValueError(f"its pixels are {other[0]}; save them as uint8, from 0 to 255")
    low = np.min([float(images.min(initial=0)) for images in splits])
    tops = [float(images.max(initial=0)) for images in splits]
    high = np.max(tops)
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        white = 1.0
    elif 0 < min(tops) <= 1 + _ROUNDING < high:
        raise ValueError(
            f"its training pixels reach {tops[0]:g}, but its test pixels {tops[1]:g}; save both "
            "on one scale"
        )
    elif low >= 0 and 127 < high <= 255:
        white = 255.0
    elif low >= 0 and high <= 127 and not any(np.any(images % 1) for images in splits):
        # No 8-bit set is dark in every pixel. This one has fewer levels, as the 17 of `digits`.
        white = high
        print(f"{path}: taking its brightest pixel, {high:g}, for white.", file=sys.stderr)
    else:
        raise ValueError(
            f"its pixels run from {low:g} to {high:g}; save them from 0 to 255, or from 0 to 1, "
            "and not standardized"
        )
    return [_scaled(images, 255 / white) for images in splits]


def _scaled(images: np.ndarray, factor: float) -> np.ndarray:
    if images.dtype == np.uint8 and factor == 1:
        return np.ascontiguousarray(images)
    result = np.empty(images.shape, np.uint8)
    rows = max(1, _BLOCK // max(1, math.prod(images.shape[1:])))
    for start in range(0, len(images), rows):
        result[start : start + rows] = np.rint(np.float64(images[start : start + rows]) * factor)
    return result


def _numbered(splits: list[np.ndarray]) -> list[np.ndarray]:
    """Numbers the distinct labels of both splits from 0, in sorted order."""
    train, test = map(_one_each, splits)
    if (train.dtype.kind in "US") != (test.dtype.kind in "US"):
        raise ValueError("one split's labels are names and the other's numbers; save both alike")
    classes, numbers = np.unique(np.concatenate([train, test]), return_inverse=True)
    if classes.dtype.kind not in "USb":
        if classes.dtype.kind not in "uif" or not np.isfinite(classes).all() or (classes % 1).any():
            raise ValueError("its labels are not whole numbers; save one integer for each image")
        # Beside other classes, -1 often marks an image that has no label.
        if classes.min(initial=0) < 0 and classes.tolist() != [-1, 1]:
            raise ValueError(
                f"its labels run from {classes[0]} to {classes[-1]}; number the classes from 0, "
                "and leave out images that have none"
            )
    return np.split(numbers, [len(train)])


def _one_each(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.ravel()
    table = labels.ndim == 2 and labels.dtype.kind in "buif"
    if table and (np.count_nonzero(labels, axis=1) == 1).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    raise ValueError(
        f"its labels, of shape {labels.shape}, are not one-hot; save one for each image"
    )


def _ordered_by_class(labels: np.ndarray) -> bool:
    """Whether a χ² test finds that the class depends on the tenth of the split that it is in."""
    tenth = 10 * np.arange(len(labels)) // max(len(labels), 1)
    counts = scipy.stats.contingency.crosstab(tenth, labels).count
    return bool(counts.size and scipy.stats.chi2_contingency(counts).pvalue < _BY_CHANCE)
