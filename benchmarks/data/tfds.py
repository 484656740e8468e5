"""Image sets from tensorflow-datasets, decoded once into a cache of memory-mapped arrays."""

import os
import urllib.error
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from _lossax.checks import import_extra
from _lossax.io.files import atomic_write

from ..errors import UsageError

CACHE_VERSION = 1


class Source(NamedTuple):
    """Where a set comes from, and what it looks like once decoded."""

    builder: str
    version: str
    shape: tuple[int, int, int]
    classes: int
    counts: tuple[int, int]  # Training and test images.
    train_splits: tuple[str, ...] = ("train",)
    test_split: str = "test"


CATALOG = {
    "mnist": Source("mnist", "3.0.1", (28, 28, 1), 10, (60_000, 10_000)),
    "fashion_mnist": Source("fashion_mnist", "3.0.1", (28, 28, 1), 10, (60_000, 10_000)),
    "cifar10": Source("cifar10", "3.0.2", (32, 32, 3), 10, (50_000, 10_000)),
    # `train` goes last because validation images are held out from the end, and `extra` is easier.
    "svhn": Source("svhn_cropped", "3.1.0", (32, 32, 3), 10, (604_388, 26_032), ("extra", "train")),
    "celeb_a": Source("celeb_a", "2.1.0", (64, 64, 3), 2, (162_770, 19_962)),
    "celeb_a_128": Source("celeb_a", "2.1.0", (128, 128, 3), 2, (162_770, 19_962)),
    "imagenet32": Source(
        "imagenet_resized/32x32",
        "0.1.0",
        (32, 32, 3),
        1000,
        (1_281_167, 50_000),
        test_split="validation",
    ),
}


def cache_dir() -> Path:
    """The folder of decoded sets."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "lossax" / f"v{CACHE_VERSION}"


def load(name: str, data_dir: Path | None = None) -> dict[str, np.ndarray]:
    """Returns the arrays of a set that is cached or prepared. It never downloads."""
    source, arrays = CATALOG[name], {}
    for split, parts in (("train", source.train_splits), ("test", (source.test_split,))):
        images, labels = (
            cache_dir() / f"{name}-{source.version}-{split}-{field}.npy"
            for field in ("images", "labels")
        )
        if not (images.exists() and labels.exists()):
            _decode(_prepared(name, data_dir), parts, source, images, labels)
        for field, path in (("images", images), ("labels", labels)):
            try:
                arrays[f"{split}_{field}"] = np.load(path, mmap_mode="r", allow_pickle=False)
            except (OSError, EOFError, ValueError) as error:
                raise UsageError(f"{path} is damaged ({error}): delete it.") from None
    return arrays


def download(name: str) -> None:
    """Downloads, prepares and decodes a set."""
    if name not in CATALOG:
        raise UsageError(f"Unknown data set {name!r}: choose one of {', '.join(CATALOG)}.")
    tfds, builder = import_extra("tensorflow_datasets", "tfds"), _builder(name)
    if not builder.is_prepared():
        _require_network(name, list(builder.url_infos or ()))
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    load(name)


def _require_network(name: str, urls: list[str]) -> None:
    """Fails in seconds where tensorflow-datasets would retry for minutes."""
    for url in urls[:1]:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=5).close()
        except urllib.error.HTTPError:
            pass  # The server answered, and may only dislike HEAD.
        except OSError as error:
            raise UsageError(
                f"Cannot reach {url} ({error}): run `lossax download {name}` on a connected "
                f"machine and copy its cache to {cache_dir()}."
            ) from None


def _builder(name: str) -> Any:
    tfds, source = import_extra("tensorflow_datasets", "tfds"), CATALOG[name]
    builder = tfds.builder(source.builder, version=source.version)
    if builder.is_prepared():  # Perhaps for another project, in a format of its choice.
        return builder
    # The default format, TFRecord, cannot be read back without TensorFlow.
    return tfds.builder(source.builder, version=source.version, file_format="array_record")


def _prepared(name: str, data_dir: Path | None) -> Any:
    missing = f"{data_dir} holds no {name}.npz" if data_dir else f"{name} is not on this machine"
    remedy = f"give --data-dir a folder with {name}.npz, or run `lossax download {name}`"
    try:
        builder = _builder(name)
    except ModuleNotFoundError:
        raise UsageError(f"{missing}: {remedy} with the `tfds` extra installed.") from None
    if not builder.is_prepared():
        raise UsageError(f"{missing}: {remedy}.")
    return builder


def _decode(
    builder: Any, splits: tuple[str, ...], source: Source, images_path: Path, labels_path: Path
) -> None:
    """Writes the images one by one, so that a set larger than memory can be decoded."""
    parts = (_examples(builder, split) for split in splits)
    count, labels = sum(builder.info.splits[split].num_examples for split in splits), []
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, *source.shape)}
    with atomic_write(images_path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        examples = (example for part in parts for example in part)
        for example in tqdm(examples, f"decoding {builder.name}", count, leave=False, disable=None):
            file.write(_fitted(example["image"], source.shape).tobytes())
            # CelebA has no classes; its experiment asks who wears eyeglasses.
            labels.append(
                example["label"] if "label" in example else example["attributes"]["Eyeglasses"]
            )
    with atomic_write(labels_path) as file:
        np.save(file, np.asarray(labels, np.int32))


def _examples(builder: Any, split: str) -> Iterable[dict[str, Any]]:
    """Returns a split's examples in the order of its files, which is the same in each format."""
    tfds = import_extra("tensorflow_datasets", "tfds")
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        return builder.as_data_source(split=split)
    # Or TensorFlow would take the memory of every GPU.
    import_extra("tensorflow", "tfds").config.set_visible_devices([], "GPU")
    file_by_file = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tfds.as_numpy(builder.as_dataset(split, read_config=file_by_file))


def _fitted(image: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Crops the central square and resizes it, unless the image already has this shape."""
    if image.shape == shape:
        return image
    from PIL import Image, ImageOps

    return np.asarray(ImageOps.fit(Image.fromarray(image), shape[:2], Image.Resampling.LANCZOS))
