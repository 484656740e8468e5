"""Look-alikes of the CURVES and FACES sets of Hinton and Salakhutdinov (2006).

The originals are not distributed with any loader, so these follow their descriptions. Losses on
them cannot be compared with published ones.
"""

import numpy as np
import scipy.ndimage

CURVE_SIZE = 28
FACE_SIZE = 25
_CHUNK = 250  # Pictures made at once, which bounds the memory in use.


def curves(count: int, seed: int = 0) -> np.ndarray:
    """Draws uint8 pictures of a parabolic arc through three random points: six free numbers."""
    points = np.random.default_rng(seed).uniform(2, CURVE_SIZE - 2, (count, 3, 2))
    t = np.linspace(0, 1, 96)
    # The Lagrange basis for t = 0, 1/2 and 1.
    basis = np.stack([(2 * t - 1) * (t - 1), 4 * t * (1 - t), t * (2 * t - 1)], 1)
    pictures = np.empty((count, CURVE_SIZE, CURVE_SIZE, 1), np.uint8)
    for start in range(0, count, _CHUNK):
        arcs = basis @ points[start : start + _CHUNK]
        squares = (arcs[..., None] - np.arange(CURVE_SIZE)).astype(np.float32) ** 2
        nearest = np.full((len(arcs), CURVE_SIZE, CURVE_SIZE), np.inf, np.float32)
        for down, across in squares.transpose(1, 2, 0, 3):
            np.minimum(nearest, down[:, :, None] + across[:, None], out=nearest)
        pictures[start : start + _CHUNK, ..., 0] = np.round(255 * np.exp(-nearest / (2 * 0.7**2)))
    return pictures


def faces(photographs: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Cuts float32 patches of random angle and scale from the middles of square photographs.

    Angles span ±90°, and a patch pixel spans 1.4 to 1.8 pixels of a 64×64 photograph. The result
    has mean 0 and variance 1.
    """
    rng = np.random.default_rng(seed)
    grey = photographs.mean(-1, dtype=np.float32)
    size = grey.shape[1]
    source = rng.integers(len(grey), size=count)
    # A complex factor turns and stretches the grid at once.
    warp = rng.uniform(1.4, 1.8, count) * size / 64 * np.exp(1j * np.pi * (rng.random(count) - 0.5))
    axis = np.arange(FACE_SIZE) - (FACE_SIZE - 1) / 2
    grid = axis[:, None] + 1j * axis
    patches = np.empty((count, FACE_SIZE, FACE_SIZE, 1), np.float32)
    for index, photograph in enumerate(grey):
        places = warp[source == index, None, None] * grid + (size - 1) / 2 * (1 + 1j)
        patches[source == index, ..., 0] = scipy.ndimage.map_coordinates(
            photograph, [places.real, places.imag], order=1, mode="nearest"
        )
    return (patches - patches.mean()) / max(patches.std(), 1e-6)
