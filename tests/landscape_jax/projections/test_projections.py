import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_sample_images

import lab_jax
import landscape_jax as lj
from benchmarks.models import pretrained
from tests.landscape_jax.helpers import KEY, close, cross_entropy, examples, flat, loss, mlp, normal

A, B, C, D = (mlp(seed) for seed in range(4))
coordinate = st.floats(-1, 2)


@given(coordinate, coordinate)
def test_points_follow_the_formulas(x, y):
    a, b, c, d = map(flat, (A, B, C, D))
    close(flat(lj.line(A, B).params_at(x)), (1 - x) * a + x * b)
    twisted = (1 - y) * ((1 - x) * a + x * b) + y * ((1 - x) * c + x * d)
    close(flat(lj.bilinear(A, B, C, D).params_at(x, y)), twisted)
    triangle = (1 - x) * a + x * y * b + x * (1 - y) * c
    close(flat(lj.barycentric(A, B, C).params_at(x, y)), triangle)
    u = (b - a) / np.linalg.norm(b - a)
    v = c - a - (c - a) @ u * u
    close(flat(lj.plane(A, B, C).params_at(x, y)), a + x * u + y * v / np.linalg.norm(v))


def test_anchors_lie_at_their_coordinates():
    patches = lj.line(A, B), lj.bilinear(A, B, C, D), lj.barycentric(A, B, C), lj.plane(A, B, C)
    for projection in patches:
        for point, anchor in zip(projection.anchors, (A, B, C, D), strict=False):
            np.testing.assert_array_equal(flat(projection.params_at(*point)), flat(anchor))


def test_projecting_on_skewed_directions_solves_least_squares():
    coordinates, residual = lj.along(A, B, C).project(D)
    expected, squared, *_ = np.linalg.lstsq(np.stack([flat(B), flat(C)], 1), flat(D) - flat(A))
    close(coordinates, expected)
    close(residual, np.sqrt(squared[0]))


def test_integers_and_keys_are_carried_and_bfloat16_keeps_small_steps():
    tree = lambda w, n: {"w": jnp.full(2, w, jnp.bfloat16), "n": np.int32(n), "key": KEY}
    point = lj.line(tree(1, 2**24 + 1), tree(2, 0)).params_at(2**-12)
    assert point["w"].tolist() == [1 + 2**-12] * 2
    assert point["n"] == 2**24 + 1
    assert point["key"] is KEY


def walk(dimensions, count=20):
    steps = np.cumsum(normal(5, count, dimensions), axis=0) / 8
    directions = [mlp(10 + k) for k in range(dimensions)]
    move = lambda row: lambda start, *ds: start + np.tensordot(row, ds, 1)
    return [jax.tree.map(move(row), A, *directions) for row in steps]


def test_pca_matches_an_svd_and_reports_true_losses():
    checkpoints, data = walk(5), examples()
    rows = np.stack([flat(tree) for tree in checkpoints])
    _, singular, directions = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    expected = (rows - rows[-1]) @ directions[:2].T
    surface = lj.evaluate(loss, lj.pca_plane(checkpoints, num=3), data)
    path = surface.trajectory
    close(surface.settings["explained_variance"], singular[:2] ** 2 / (singular**2).sum())
    close(path.coordinates, expected * np.sign(expected[0]))
    close(path.residuals, np.linalg.norm(rows - rows[-1] - expected @ directions[:2], axis=1))
    close(path.values["loss"], [jax.jit(loss)(tree, data) for tree in checkpoints])
    assert path.residuals.max() > 0.5


def test_a_planar_path_lies_on_its_surface():
    projection, data = lj.pca_plane(walk(2, 6), num=3), examples()
    path = lj.evaluate(loss, projection, data).trajectory
    assert path.residuals.max() < 1e-5
    below = [jax.jit(loss)(projection.params_at(*point), data) for point in path.coordinates]
    close(path.values["loss"], below)


@pytest.mark.parametrize(
    ("name", "shape", "axes", "filter_axes"),
    [
        ("conv", (3, 3, 2, 4), (0, 1, 2), None),
        ("query", (5, 2, 3), (0,), None),
        ("out", (2, 3, 5), (0, 1), None),
        ("embed", (7, 4), (0,), None),
        ("transposed", (3, 4, 2), (0, 2), {"transposed/kernel": (0, -1)}),
        ("stacked", (3, 4, 2), (1,), {"stack*/kernel": 1}),
    ],
)
def test_filters_follow_flax_layouts(name, shape, axes, filter_axes):
    kernel = normal(0, *shape)
    params = {name: {"kernel": kernel, "bias": normal(1, *np.delete(shape, axes))}}
    direction = jax.device_get(lj.random_direction(KEY, params, filter_axes=filter_axes)[name])
    close(np.square(direction["kernel"]).sum(axes), np.square(kernel).sum(axes))
    assert not direction["bias"].any()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["weight", "c_attn.weight", "kernel"])
def test_the_loss_tells_a_kernels_axes_whatever_its_name(name, axis):
    params = {"layer": {name: (kernel := normal(0, 4, 4))}}
    value_fn = lambda p: jnp.tensordot(np.ones((2, 4), "f"), p["layer"][name], (1, axis)).sum()
    direction = lj.random_direction(KEY, params, value_fn=value_fn)["layer"][name]
    close(np.linalg.norm(direction, axis=axis), np.linalg.norm(kernel, axis=axis))


def test_complex_leaves_move_as_pairs_of_real_ones():
    trees = [{"kernel": normal(k, 3, 2) + 1j * normal(k + 9, 3, 2)} for k in range(4)]
    pairs = [{"kernel": tree["kernel"].view("f")} for tree in trees]
    loss_fn = lambda p: jnp.abs(jnp.ones(3) @ p["kernel"] - 1j).sum()
    as_pairs = lambda p: loss_fn({"kernel": p["kernel"][:, ::2] + 1j * p["kernel"][:, 1::2]})
    for build in lambda x: lj.plane(*x[:3], num=3), lambda x: lj.pca_plane(x, num=3):
        close(
            lj.evaluate(loss_fn, build(trees))["loss"], lj.evaluate(as_pairs, build(pairs))["loss"]
        )
    direction = lj.random_direction(KEY, trees[0])["kernel"]
    close(*(np.linalg.norm(x, axis=0) for x in (direction, trees[0]["kernel"])))
    assert np.imag(direction).all()


def test_packed_leaves_are_refused_unless_they_stay():
    pack = lambda tree: lab_jax.pack(*lab_jax.init(lab_jax.lab(1e-3), tree))
    a, b = ({"base": pack(tree), "kernel": normal(k, 2, 2)} for k, tree in enumerate((A, B)))
    for build in lambda: lj.line(a, b), lambda: lj.random_plane(KEY, a):
        with pytest.raises(ValueError, match=r"base/layer_0/kernel.*`lab_jax.unpack"):
            build()
    assert len(lj.random_plane(KEY, a, mask={"base": False, "kernel": True}).moving) == 1


@pytest.mark.parametrize("width", [0.3, 1e-3])
@pytest.mark.parametrize("unit", [1e-6, 5])
def test_the_span_finds_a_basin_of_any_width_and_depth(width, unit):
    kernel = normal(0, 9, 6)
    well = lambda w: unit * (1 - jnp.exp(-((w - kernel) ** 2).mean() / width**2))
    plane = lj.random_plane(KEY, kernel, value_fn=well, num=5)
    edges = lj.evaluate(well, plane)["loss"][[0, 2, 2, 4], [2, 0, 4, 2]]
    assert 0.1 * unit < edges.min() < edges.max() < 0.7 * unit
    assert lj.random_plane(KEY, kernel, value_fn=well, span=2).axes[0][-1] == 2


def test_a_span_avoids_overflow_and_stays_at_one_on_a_peak():
    span = lambda fn: lj.random_plane(KEY, np.ones(1, "f"), value_fn=fn).axes[0][-1]
    assert span(lambda w: jnp.cosh(1e3 * (w[0] - 1))) == pytest.approx(
        np.arccosh(2) / 1e3, rel=0.25
    )
    assert span(lambda w: -((w[0] - 1) ** 2)) == 1


def test_equinox_modules_keep_their_functions_and_put_outputs_first():
    model, x = eqx.nn.MLP(9, 3, 6, 1, key=KEY), examples()[0]
    direction = lj.random_direction(KEY, model)
    close(*(np.linalg.norm(tree.layers[0].weight, axis=1) for tree in (direction, model)))
    loss_fn = lambda model, x: jax.vmap(model)(x).mean()
    surface = lj.evaluate(loss_fn, lj.random_plane(KEY, model, num=3), x)
    close(surface["loss"][1, 1], eqx.filter_jit(loss_fn)(model, x))


def test_a_flat_pytorch_checkpoint_has_its_outputs_first_and_keeps_its_statistics():
    statistics = {"bn.running_mean": normal(2, 5), "bn.running_var": normal(3, 5) ** 2}
    checkpoint = {"conv.weight": normal(0, 5, 2, 3, 3), "bn.bias": normal(1, 5)} | statistics
    direction = lj.random_direction(KEY, checkpoint, mask=True)
    close(*(np.square(tree["conv.weight"]).sum((1, 2, 3)) for tree in (direction, checkpoint)))
    assert not any(direction[name].any() for name in statistics)


def test_dead_filters_and_biases():
    kernel = normal(0, 9, 6) * (np.arange(6) > 0)
    params = {"kernel": kernel.astype("f"), "bias": np.zeros(6, "f"), "scale": normal(1, 6)}
    direction = lj.random_direction(KEY, params, mask=True)
    close(np.linalg.norm(direction["kernel"], axis=0), np.linalg.norm(kernel, axis=0))
    assert not np.any(direction["bias"])
    close(np.linalg.norm(direction["scale"]), np.linalg.norm(params["scale"]))
    assert not np.allclose(np.abs(direction["scale"]), np.abs(params["scale"]))
    layer = lj.random_direction(KEY, params, normalization="layer")["kernel"]
    close(np.linalg.norm(layer), np.linalg.norm(kernel))
    assert np.asarray(layer)[:, 0].any()


def test_directions_are_centred_and_independent():
    params = {"a": np.ones((100, 100), "f"), "b": np.ones((100, 100), "f")}
    _, first, second = lj.random_plane(KEY, params).basis
    draws = np.stack([np.ravel(x) for x in (first["a"], first["b"], second["a"])])
    assert np.abs(draws.mean(axis=1)).max() < 0.04
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(3), atol=0.04)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lj.plane(A, B, mlp(2, (9, 5, 3))), "layer_0/bias is of shape"),
        (lambda: lj.plane(A, B, lj.line(A, B).params_at(0.3)), "one line"),
        (lambda: lj.plane(A, A, B), "one line"),
        (lambda: lj.pca_plane(walk(1)), "one line"),
        (lambda: lj.pca_plane([A, B]), "at least 3"),
        (lambda: lj.line({"w": np.ones(2)}, {"w": np.array([1, np.nan])}), "w of b is not finite"),
        (lambda: lj.random_plane(KEY, A, num=10**6), "limit"),
        (lambda: lj.random_plane(KEY, A, num=(3, 2.5)), "`num`"),
        (lambda: lj.line(A, B, span=(1, 0)), "`span`"),
        (lambda: lj.random_plane(KEY, np.zeros((2, 2), "f")), "flat"),
        (
            lambda: lj.random_plane(KEY, {"fc": {"weight": normal(0, 4, 4)}}),
            "fc/weight.*filter_axes",
        ),
        (lambda: lj.random_plane(KEY, {}), "nothing to move"),
        (lambda: lj.random_plane(KEY, A, filter_axes={"typo": 0}), "matches no"),
        (lambda: lj.random_plane(KEY, A, normalization="row"), "`normalization`"),
        (lambda: lj.line(A, B).params_at(0, 1), "one coordinate"),
        (lambda: lj.bilinear(A, B, C, D).project(A), "curved"),
    ],
)
def test_bad_input_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_constant_buffer_may_be_infinite():
    a, b, c = ({"w": normal(seed, 2, 2), "mask": np.array([0, -np.inf], "f")} for seed in range(3))
    loss_fn = lambda p: jax.nn.logsumexp(p["w"][0] + p["mask"])
    for projection in lj.random_plane(KEY, a, num=3), lj.pca_plane([a, b, c], num=3):
        surface = lj.evaluate(loss_fn, projection, trajectory=[b])
        assert np.isfinite([*surface["loss"].flat, *surface.trajectory.residuals]).all()


@pytest.mark.pretrained
def test_the_span_of_pretrained_resnet_18_holds_its_basin():
    params, _ = pretrained.load(pretrained.RESNET18)
    photos = np.stack(load_sample_images().images)[:, :, 106:533] / 255
    photos = (photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = jax.image.resize(photos, (2, 128, 128, 3), "bilinear")
    labels = jax.jit(pretrained.resnet)(params, x).argmax(-1)
    value_fn = lambda p: cross_entropy(pretrained.resnet(p, x), labels)
    plane = lj.random_plane(KEY, params, value_fn=value_fn, num=3)
    near, far = (
        lj.evaluate(value_fn, lj.along(*plane.basis, num=3, span=span))["loss"]
        for span in (plane.axes[0][-1], 1)
    )
    sides = [0, 1, 1, 2], [1, 0, 2, 1]
    print(f"span {plane.axes[0][-1]}: centre {near[1, 1]}, sides {near[sides]}; at 1 {far[sides]}")
    assert near[1, 1] + 0.5 < near[sides].min() < near[sides].max() < far[sides].min()
