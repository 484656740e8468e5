"""See and measure loss surfaces, and follow them more closely with RK2."""

from landscape_jax._align import align
from landscape_jax._curvature import (
    Density,
    Eigenpairs,
    Extremes,
    Trace,
    curvature_ratio,
    hessian_density,
    hessian_eigenvalues,
    hessian_extremes,
    hessian_plane,
    hessian_trace,
)
from landscape_jax._directions import random_direction
from landscape_jax._evaluate import evaluate
from landscape_jax._measures import (
    Basin,
    FunctionalDistance,
    barrier,
    basin_width,
    functional_distance,
    functional_profile,
    recompute_statistics,
)
from landscape_jax._projection import Projection
from landscape_jax._rk2 import RK2State, rk2, rk2_value_and_grad
from landscape_jax._slices import along, barycentric, bilinear, line, pca_plane, plane, random_plane
from landscape_jax._surface import Barrier, Surface, Trajectory
from landscape_jax._symmetries import permutation_spec

__all__ = [
    "Barrier",
    "Basin",
    "Density",
    "Eigenpairs",
    "Extremes",
    "FunctionalDistance",
    "Projection",
    "RK2State",
    "Surface",
    "Trace",
    "Trajectory",
    "align",
    "along",
    "barrier",
    "barycentric",
    "basin_width",
    "bilinear",
    "curvature_ratio",
    "evaluate",
    "functional_distance",
    "functional_profile",
    "hessian_density",
    "hessian_eigenvalues",
    "hessian_extremes",
    "hessian_plane",
    "hessian_trace",
    "line",
    "pca_plane",
    "permutation_spec",
    "plane",
    "random_direction",
    "random_plane",
    "recompute_statistics",
    "rk2",
    "rk2_value_and_grad",
]
