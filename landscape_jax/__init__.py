"""See and measure loss surfaces, and follow them more closely with RK2."""

from landscape_jax._directions import random_direction
from landscape_jax._evaluate import evaluate
from landscape_jax._projection import Projection
from landscape_jax._rk2 import RK2State, rk2, rk2_value_and_grad
from landscape_jax._slices import along, barycentric, bilinear, line, pca_plane, plane, random_plane
from landscape_jax._surface import Surface, Trajectory

__all__ = [
    "Projection",
    "RK2State",
    "Surface",
    "Trajectory",
    "along",
    "barycentric",
    "bilinear",
    "evaluate",
    "line",
    "pca_plane",
    "plane",
    "random_direction",
    "random_plane",
    "rk2",
    "rk2_value_and_grad",
]
