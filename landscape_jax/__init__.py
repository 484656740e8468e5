"""See and measure loss surfaces, and follow them more closely with RK2."""

from landscape_jax._src.alignment.align import align, align_activations
from landscape_jax._src.alignment.symmetries import permutation_spec
from landscape_jax._src.curvature.spectrum import (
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
from landscape_jax._src.evaluation.evaluate import evaluate
from landscape_jax._src.measures import (
    Basin,
    FunctionalDistance,
    barrier,
    basin_width,
    functional_distance,
    functional_profile,
    recompute_statistics,
)
from landscape_jax._src.projections.curves import bezier
from landscape_jax._src.projections.directions import random_direction
from landscape_jax._src.projections.projection import Projection
from landscape_jax._src.projections.slices import (
    along,
    barycentric,
    bilinear,
    line,
    pca_plane,
    plane,
    random_plane,
)
from landscape_jax._src.rk2 import RK2State, rk2, rk2_value_and_grad
from landscape_jax._src.surface import Barrier, Surface, Trajectory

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
    "align_activations",
    "along",
    "barrier",
    "barycentric",
    "basin_width",
    "bezier",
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
