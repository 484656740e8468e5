import html
import json
import os
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import landscape_jax as lj
from tests.landscape_jax.helpers import KEY, close, normal

A, B, C = normal(0, 3, 4)
HOSTILE = '</script><img src=x onerror=alert(1)><b>bold</b> &amp; $x^$ {y} "é"'


def metrics(p):
    return {"loss": (p**2).sum(), HOSTILE: p[0]}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def surface():
    plane = lj.random_plane(KEY, A, num=(15, 13))
    return lj.evaluate(metrics, plane, trajectory=[B, C, A], tolerance=0.01)


def test_saving_keeps_everything(surface, tmp_path):
    surface.save(tmp_path / "surface")
    loaded = lj.Surface.load(tmp_path / "surface")
    np.testing.assert_equal(vars(loaded), vars(surface))
    key = jax.random.wrap_key_data(
        np.uint32(loaded.settings["key"]), impl=loaded.settings["key_impl"]
    )
    assert key == KEY


def test_the_first_format_stays_readable_and_later_ones_are_refused(tmp_path):
    header = {"format": "landscape_jax.Surface", "version": 1, "metrics": ["loss"], "kind": "line"}
    header |= {"labels": ["α"], "settings": {}, "error": None}
    arrays = {"axis_0": [0, 1], "values": [[3, 4]], "computed": [True] * 2, "anchors": [[0], [1]]}
    np.savez(path := tmp_path / "surface.npz", header=json.dumps(header), **arrays)
    assert lj.Surface.load(path)["loss"].tolist() == [3, 4]
    np.savez(path, header=json.dumps(header | {"version": 2}), **arrays)
    with pytest.raises(ValueError, match="Upgrade"):
        lj.Surface.load(path)


def test_other_files_are_refused_and_never_unpickled(surface, tmp_path):
    surface.save(path := tmp_path / "surface.npz")
    path.write_bytes(path.read_bytes()[:-100])
    np.savez(pickled := tmp_path / "pickled.npz", header=np.array({}, object))
    for file in path, pickled:
        with pytest.raises(ValueError, match="damaged"):
            lj.Surface.load(file)


def test_contours_put_each_value_at_its_coordinates_and_leave_overflows_out():
    plane = lj.along(np.zeros(2, "f"), *np.eye(2, dtype="f"), num=(5, 9), span=[(0, 1), (0, 8)])
    _, given = plt.subplots()
    ax = lj.evaluate(lambda p: jnp.where(p[1] > 6.5, jnp.inf, p[0]), plane).plot(ax=given)
    filled = ax.collections[0]
    highest = filled.get_paths()[-1].vertices
    assert ax is given
    close([*highest.min(0), *highest.max(0)], [0.95, 0, 1, 6])
    assert (ax.get_xlabel(), ax.get_ylabel()) == plane.labels
    assert min(ax.xaxis.label.get_size(), ax.get_xticklabels()[0].get_size()) >= 11


def test_a_triangle_has_its_anchors_at_equal_distances():
    ax = lj.evaluate(metrics, lj.barycentric(A, B, C, num=5)).plot(names=["SGD", "Adam", "RMS"])
    corners = np.array([text.xy for text in ax.texts])
    close(np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1), 1)
    assert [text.get_text() for text in ax.texts] == ["SGD", "Adam", "RMS"]


def test_curves_and_spectra_show_their_values():
    line = lj.evaluate(jnp.exp, lj.line(0.0, 9.0, num=4))
    ax = line.plot(label="mine")
    close(ax.lines[0].get_ydata(), line["loss"])
    assert (ax.get_yscale(), ax.lines[0].get_label()) == ("log", "mine")
    grid, density = (
        lj.Density(np.array([0.0, 2.0]), np.array([0.1, 0.9])).plot().lines[0].get_data()
    )
    close(grid[density.argmax()], 2, 0.01)


def test_a_trajectory_floats_at_its_true_height(surface):
    ax = surface.plot3d(log=False)
    close(ax.lines[0].get_data_3d()[2], [(p**2).sum() for p in (B, C, A)])
    ax.figure.canvas.draw()


def test_flat_and_hopeless_surfaces():
    plane = lj.plane(A, B, C, num=3)
    assert lj.evaluate(lambda p: 0 * p[0], plane).plot().collections[0].levels[0] == 0
    with pytest.raises(ValueError, match="no finite value"):
        lj.evaluate(lambda p: p[0] * jnp.nan, plane).plot()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_draws_offline_and_keeps_text_as_text(surface, tmp_path):
    pytest.importorskip("plotly")
    surface.to_html(path := tmp_path / "page.html", HOSTILE, title=HOSTILE)
    assert not re.search(r"<(script|link)[^>]* (src|href)=", path.read_text("utf-8")[:5000])
    flags = [
        "--headless", "--no-first-run", "--disable-background-networking", "--disable-quic",
        "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND",
        "--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--virtual-time-budget=3000",
        f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom",
    ]  # fmt: skip
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    browser = subprocess.run(["chromium", *flags, path.as_uri()], capture_output=True, check=True)
    dom = re.sub(r"<script.*?</script>", "", browser.stdout.decode(), flags=re.DOTALL)
    text = html.escape(HOSTILE, quote=False)
    assert f"<h1>{text}</h1>" in dom
    assert f">{text}</text>" in dom
    assert "<canvas" in dom
    assert 'class="no-webgl"' not in dom


def test_importing_loads_no_plotting_or_model_library():
    code = "import sys, landscape_jax; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    heavy = {b"matplotlib", b"plotly", b"flax", b"sklearn", b"scipy.optimize", b"scipy.interpolate"}
    assert heavy.isdisjoint(loaded.stdout.split())
