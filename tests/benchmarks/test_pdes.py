"""The PDE problems' references solve the equations that their losses state."""

import jax
import numpy as np
import pytest

from benchmarks.models import pdes


def test_burgers_reference_has_the_published_slope_at_the_shock():
    # Basdevant et al. (1986): the slope at x = 0 peaks at −152.00516, when πt = 1.6037.
    u = pdes.cole_hopf(np.array([1.6037 / np.pi, 1e-7]))
    assert u / 1e-7 == pytest.approx(-152.00516, rel=1e-6)


def test_allen_cahn_reference_has_converged():
    fine = pdes.PROBLEMS["Allen-Cahn"].reference
    coarse, truth = fine(modes=4096, steps=500)[1], fine()[1]
    assert 0 < np.linalg.norm(coarse - truth) / np.linalg.norm(truth) < 1e-6


@pytest.mark.parametrize("name", ["Helmholtz", "Poisson"])
def test_closed_forms_leave_no_residual(name):
    problem = pdes.PROBLEMS[name]
    grid, truth = (array[::20, 3::20] for array in problem.reference())
    both = lambda x: (problem.boundary(x), problem.residual(problem.boundary, x))
    with jax.enable_x64(True):
        values, residuals = jax.jit(jax.vmap(jax.vmap(both)))(grid)
    np.testing.assert_allclose(values, truth, atol=1e-12)
    np.testing.assert_allclose(residuals, 0, atol=1e-11)
