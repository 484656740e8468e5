"""See and measure loss surfaces, and follow them more closely with RK2."""

from landscape_jax._src.alignment.align import align, align_activations
from landscape_jax._src.alignment.symmetries import permutation_spec
from landscape_jax._src.curvature.eigenpairs import top_eigenpairs
from landscape_jax._src.curvature.estimators import Estimate, estimate_diagonal, estimate_trace
from landscape_jax._src.curvature.lanczos import Ritz, estimate_density, extreme_eigenvalues
from landscape_jax._src.curvature.layers import LayerCurvature, layer_curvature
from landscape_jax._src.curvature.monitor import (
    SharpnessState,
    adam_preconditioner,
    monitor_sharpness,
    plot_sharpness,
    stability_bound,
)
from landscape_jax._src.curvature.products import (
    empirical_fisher,
    fisher,
    gauss_newton,
    hessian_product,
)
from landscape_jax._src.curvature.spectrum import (
    Density,
    Eigenpairs,
    Extremes,
    Trace,
    curvature_ratio,
    hessian_density,
    hessian_diagonal,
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
    "Estimate",
    "Extremes",
    "FunctionalDistance",
    "LayerCurvature",
    "Projection",
    "RK2State",
    "Ritz",
    "SharpnessState",
    "Surface",
    "Trace",
    "Trajectory",
    "adam_preconditioner",
    "align",
    "align_activations",
    "along",
    "barrier",
    "barycentric",
    "basin_width",
    "bezier",
    "bilinear",
    "curvature_ratio",
    "empirical_fisher",
    "estimate_density",
    "estimate_diagonal",
    "estimate_trace",
    "evaluate",
    "extreme_eigenvalues",
    "fisher",
    "functional_distance",
    "functional_profile",
    "gauss_newton",
    "hessian_density",
    "hessian_diagonal",
    "hessian_eigenvalues",
    "hessian_extremes",
    "hessian_plane",
    "hessian_product",
    "hessian_trace",
    "layer_curvature",
    "line",
    "monitor_sharpness",
    "pca_plane",
    "permutation_spec",
    "plane",
    "plot_sharpness",
    "random_direction",
    "random_plane",
    "recompute_statistics",
    "rk2",
    "rk2_value_and_grad",
    "stability_bound",
    "top_eigenpairs",
]
