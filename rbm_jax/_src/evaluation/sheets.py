"""Many small pictures as one."""

import math

import numpy as np
from jax.typing import ArrayLike

from _lossax.checks import check_count
from rbm_jax._src.evaluation.likelihood import check_layer
from rbm_jax._src.evaluation.quality import holds_pixels
from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.layers import ConvRBM


def sheet(images: ArrayLike, *, columns: int | None = None) -> np.ndarray:
    """Tiles pictures into one 8-bit RGB array, for `plt.imshow` or `plt.imsave`.

    Args:
        images: Shape `(count, height, width)`, or with 1 or 3 channels last. Either 8-bit,
            binary, or floats, which are clipped to [0, 1].
        columns: Pictures in a row; by default the sheet is about square.

    Examples:
        >>> sheet(np.zeros((6, 8, 8)), columns=3).shape
        (19, 28, 3)
    """
    given = np.asarray(images)
    x = given[..., None] if given.ndim == 3 else given
    if x.ndim != 4 or x.shape[-1] not in (1, 3) or not x.size:
        raise ValueError(
            "`images` must have shape (count, height, width), or 1 or 3 channels after that; got "
            f"{given.shape}. Reshape flat examples first."
        )
    if x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255:
        x = x.astype(np.uint8)
    if not np.isfinite(x).all():
        raise ValueError("`images` holds NaN or infinity. Fill those pixels first.")
    x = x if holds_pixels(x) else np.rint(255 * x.astype(float).clip(0, 1)).astype(np.uint8)
    columns = math.ceil(math.sqrt(len(x))) if columns is None else columns
    check_count("columns", columns)
    rows, (count, height, width, _) = math.ceil(len(x) / columns), x.shape
    cells = np.full((rows * columns, height + 1, width + 1, 3), 255, np.uint8)
    cells[:count, 1:, 1:] = x
    grid = cells.reshape(rows, columns, height + 1, width + 1, 3).swapaxes(1, 2)
    grid = grid.reshape(rows * (height + 1), columns * (width + 1), 3)
    return np.pad(grid, ((0, 1), (0, 1), (0, 0)), constant_values=255)


def filters(rbm: Layer, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Each hidden unit's or channel's weights as a picture for `sheet`.

    Zero is mid-grey, and each filter's largest weight is black or white.

    Args:
        rbm: One layer.
        shape: The shape of a picture, such as `(28, 28)`. A convolution knows its own.
    """
    check_layer(rbm)
    weights = np.moveaxis(np.asarray(rbm.kernel[...], np.float32), -1, 0)
    if shape is None and isinstance(rbm, ConvRBM):
        shape = weights.shape[1:]
    if shape is None or math.prod(shape) != weights[0].size:
        raise ValueError(
            f"`shape` must be that of a picture with {weights[0].size} values; got {shape}."
        )
    flat = weights.reshape(len(weights), -1)
    peak = np.abs(flat).max(1, keepdims=True)
    return (0.5 + 0.5 * flat / np.where(peak > 0, peak, 1)).reshape(-1, *shape)
