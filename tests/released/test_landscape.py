import numpy as np
import pytest

from landscape_jax import Surface
from tests.released.problems import BITS, line_surface


def test_a_saved_surface_loads_whole(expected):
    surface = Surface.load("surface.npz")
    found = surface.values | {"axes": surface.axes, "path": surface.trajectory.coordinates}
    found["path_loss"] = surface.trajectory.values["loss"]
    assert list(found) == ["loss", "size", "axes", "path", "path_loss"]
    for name, values in found.items():
        np.testing.assert_array_equal(values, expected[f"surface/{name}"])
    assert surface.computed.all()


def test_a_half_done_surface_is_finished_and_keeps_its_points(expected):
    surface = line_surface("resume.npz")
    np.testing.assert_array_equal(surface["loss"][:6], expected["resume/loss"][:6])
    np.testing.assert_allclose(surface["loss"], expected["resume/loss"], rtol=1e-5)


def test_a_half_done_surface_is_refused_for_other_data():
    with pytest.raises(ValueError, match=r"resume\.npz"):
        line_surface("resume.npz", 1 - BITS)
