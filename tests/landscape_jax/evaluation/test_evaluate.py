import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import landscape_jax as lj
from _lossax.io.files import lock
from landscape_jax._src.evaluation import sweep
from tests.landscape_jax.helpers import (
    KEY,
    close,
    compilations,
    examples,
    flat,
    logits,
    loop,
    loss,
    mlp,
)

A, B, C, D = (mlp(seed) for seed in range(4))
DATA = examples()


def coordinates(num, span=1.0):
    """A plane on which the parameters are the coordinates."""
    return lj.along(np.zeros(2, "f"), *np.eye(2, dtype="f"), num=num, span=span)


@pytest.mark.parametrize(
    "build",
    [
        lambda: lj.line(A, B, num=5, span=(-0.5, 1.5)),
        lambda: lj.bilinear(A, B, C, D, num=(3, 4)),
        lambda: lj.barycentric(A, B, C, num=(4, 3)),
        lambda: lj.plane(A, B, C, num=(3, 5)),
        lambda: lj.random_plane(KEY, A, num=(5, 3)),
    ],
)
def test_every_projection_equals_a_plain_loop(build):
    close(lj.evaluate(loss, build(), DATA)["loss"], loop(loss, build(), DATA))


def test_values_are_indexed_like_the_axes():
    surface = lj.evaluate(lambda p: p[0] - 10 * p[1], coordinates((3, 5)))
    close(surface["loss"], surface.axes[0][:, None] - 10 * surface.axes[1][None])
    assert surface.computed.all()  # Although some values are -1.


def test_chunks_and_devices_change_nothing():
    params = mlp(0)
    run = lambda **kw: lj.evaluate(loss, lj.random_plane(KEY, params, num=17), DATA, **kw)["loss"]
    values = run(chunk_size=1, devices=jax.devices()[:1])
    close(run(chunk_size=3), values)
    close(values[8, 8], jax.jit(loss)(params, DATA))
    np.testing.assert_array_equal(flat(params), flat(A))


def test_several_metrics_weigh_a_short_last_batch_by_its_size():
    accuracy = lambda p, batch: (logits(p, batch[0]).argmax(-1) == batch[1]).mean()
    metrics = lambda p, batch: {"accuracy": accuracy(p, batch), "loss": loss(p, batch)}
    line, batches = lj.line(A, B, num=4), [tuple(x[i : i + 4] for x in DATA) for i in (0, 4, 8)]
    on_device = jax.device_put(DATA)
    for options in {"data": on_device, "batch_size": 4}, {"batches": batches}:
        surface = lj.evaluate(metrics, line, **options)
        assert list(surface.values) == ["loss", "accuracy"]
        close(surface["loss"], loop(loss, line, DATA))
        close(surface["accuracy"], loop(accuracy, line, DATA))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_metrics_keep_their_order_and_the_first_is_the_default(wrap):
    metrics = wrap(lambda w: {"nll": (w**2 - 1) ** 2, "accuracy": -(w**2), "kl": 4 * (w - 1) ** 2})
    assert list(lj.evaluate(metrics, lj.line(0.0, 1.0)).values) == ["nll", "accuracy", "kl"]
    close(lj.barrier(metrics, -1.0, 1.0).height, 1)
    close(lj.basin_width(metrics, 1.0, 1.0, epsilon=9 / 16).backward, 0.5)
    close(lj.basin_width(metrics, 1.0, 1.0, epsilon=1, metric="kl").width, 1)


TABLE = np.float32([[1, 0.5], [0, 2], [1, 3]])


@pytest.mark.parametrize(
    "form", [TABLE.tolist(), TABLE.astype(object), pd.DataFrame(TABLE).astype({0: bool})]
)
def test_containers_give_the_result_of_an_array(form):
    run = lambda **data: lj.evaluate(lambda w, x: (w * x).mean(), lj.line(0.0, 1.0, num=2), **data)
    for data in {"data": form}, {"batches": [form]}:
        close(run(**data)["loss"], [0, TABLE.mean()])


@pytest.mark.parametrize(
    ("options", "expected"), [({}, "HIGHEST"), ({"precision": "default"}, "DEFAULT")]
)
def test_products_ask_for_the_highest_precision_unless_told_otherwise(
    options, expected, monkeypatch
):
    programs, hoist = [], sweep.hoist
    monkeypatch.setattr(sweep, "hoist", lambda p, *rest: programs.append(p) or hoist(p, *rest))
    with jax.default_matmul_precision("bfloat16"):
        lj.evaluate(jax.jit(loss), lj.line(A, B, num=2), DATA, **options)
    asked = {str(e.params["precision"]) for e in programs[0].eqns if "precision" in e.params}
    assert set(re.findall("HIGHEST|DEFAULT|None", str(asked))) == {expected}


def test_anchors_that_differ_in_an_integer_that_the_loss_reads_are_refused():
    line = lj.line(
        *({"w": w, "codes": np.array([1, n]), "step": n} for w, n in [(0.0, 2), (1.0, 3)])
    )
    close(lj.evaluate(lambda p: p["w"], line)["loss"], line.axes[0])
    with pytest.raises(ValueError, match="differ in codes"):
        lj.evaluate(lambda p: p["w"] * p["codes"].sum(), line)


def test_a_new_lambda_key_grid_or_closure_compiles_nothing():
    def run(seed, num):
        data, key = examples(seed=seed), jax.random.key(seed)
        projection = lj.random_plane(key, mlp(seed), num=num)
        return lj.evaluate(lambda p: loss(p, data), projection), projection, data

    with compilations() as first:
        run(0, 3)
    with compilations() as second:
        surface, projection, data = run(1, (4, 5))
    assert first
    assert not second
    close(surface["loss"], loop(loss, projection, data))


@pytest.mark.parametrize("wrap", ["plain", "jit", "scan", "cond", "callback"])
@pytest.mark.parametrize("kind", [float, lambda x: np.full(2, x / 2, "f")], ids=["number", "array"])
def test_a_changed_closure_is_never_stale(wrap, kind):
    box = {}

    def loss_fn(p):
        scale = box["scale"]
        inner = lambda x: (x * scale).sum()
        if wrap == "scan":
            return jax.lax.map(jax.jit(inner), p[None])[0]
        if wrap == "cond":
            return jax.lax.cond(p > -1, inner, jnp.zeros_like, p)
        if wrap == "callback":
            on_host = lambda x: np.float32((np.asarray(x) * scale).sum())
            return jax.pure_callback(on_host, p, p, vmap_method="sequential")
        return jax.jit(inner)(p) if wrap == "jit" else inner(p)

    for scale in (2, 3):
        box["scale"] = kind(scale)
        close(lj.evaluate(loss_fn, lj.line(0.0, 1.0, num=2), chunk_size=1)["loss"], [0, scale])


def test_data_changed_in_place_is_never_stale():
    x, line = np.ones(4, "f"), lj.line(0.0, 1.0, num=2)
    loss_fn = lambda p, batch: p * (batch * x).mean()
    for expected in (1, 4):
        close(lj.evaluate(loss_fn, line, x)["loss"], [0, expected])
        x *= 2


class Loader:
    """Reads batches afresh on each pass, like a data loader, and may be interrupted."""

    def __init__(self, count=2, stop_at=None):
        self.count, self.stop_at, self.passes = count, stop_at, 0
        self.issued, self.most_alive = [], 0

    def __iter__(self):
        self.passes += 1
        if self.passes == self.stop_at:
            raise KeyboardInterrupt
        for i in range(self.count):
            batch = np.full(3, i, "f")
            self.issued.append(weakref.ref(batch))
            self.most_alive = max(self.most_alive, sum(ref() is not None for ref in self.issued))
            yield batch


def tilted(p, batch):
    return p[0] * batch.mean() + p[1] ** 2


def test_batches_are_not_kept():
    loader = Loader(count=40)
    lj.evaluate(tilted, coordinates(3), batches=loader, chunk_size=1)
    assert loader.most_alive < 10


def test_an_interrupted_run_resumes(tmp_path):
    path, grid = tmp_path / "surface.npz", coordinates(31)
    run = lambda loader, **kw: lj.evaluate(tilted, grid, batches=loader, chunk_size=1, **kw)
    whole, rest = Loader(), Loader()
    with pytest.raises(KeyboardInterrupt):
        run(Loader(stop_at=6), resume=path)
    partial = lj.Surface.load(path)
    assert 0 < partial.computed.sum() < 31**2
    np.testing.assert_array_equal(np.isnan(partial["loss"]), ~partial.computed)
    np.testing.assert_array_equal(
        run(rest, resume=path)["loss"], run(whole, resume=tmp_path / "whole.npz")["loss"]
    )
    assert rest.passes < whole.passes


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"batches": Loader(count=3)}, "data"),
        ({"batches": [np.full(3, i, "f") for i in (0, 2)]}, "data"),
        ({"loss_fn": lambda p, batch: tilted(p, batch) + 1}, "loss"),
        ({"projection": coordinates(3, span=2.0)}, "grid"),
        ({"projection": lj.along(np.ones(2, "f"), *np.eye(2, dtype="f"), num=3)}, "model"),
    ],
)
def test_another_run_is_refused_by_name_and_leaves_the_file_alone(change, name, tmp_path):
    call = {"loss_fn": tilted, "projection": coordinates(3), "batches": Loader(), "chunk_size": 1}
    lj.evaluate(**call, resume=(path := tmp_path / "surface.npz"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"whose {name} differs"):
        lj.evaluate(**call | change, resume=path)
    assert path.read_bytes() == before


def test_a_resumed_file_is_locked_and_local(tmp_path):
    run = lambda path: lj.evaluate(tilted, coordinates(3), np.ones(3, "f"), resume=path)
    with lock(tmp_path / "a.npz", "", folder=False), pytest.raises(ValueError, match="in use"):
        run(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="`resume` must be on a file system"):
        run("gs://bucket/a.npz")


def test_a_short_run_on_a_shuffling_loader_loses_a_tenth_at_most(tmp_path):
    class Shuffling(Loader):
        def __iter__(self):
            rows = np.concatenate(list(super().__iter__()))
            return iter(np.split(np.random.default_rng(self.passes).permutation(rows), 2))

    options = {"resume": tmp_path / "a.npz", "chunk_size": 1, "devices": jax.devices()[:1]}
    run = lambda loader: lj.evaluate(tilted, coordinates(5), batches=loader, **options)
    with pytest.raises(KeyboardInterrupt):
        run(Shuffling(stop_at=11))  # Two passes count and hash the data, and nine hold the points.
    assert lj.Surface.load(options["resume"]).computed.sum() == 24
    surface = run(Shuffling())
    close(surface["loss"], surface.axes[0][:, None] / 2 + surface.axes[1][None] ** 2)


def test_progress_is_reported(capsys):
    lj.evaluate(loss, lj.line(A, B, num=5), DATA, progress=True)
    assert "5/5 points" in capsys.readouterr().err


def test_an_overflow_stays_at_its_own_point():
    surface = lj.evaluate(lambda p: jnp.exp(100 * p), lj.line(0.0, 1.0, num=3))
    assert np.isfinite(surface["loss"]).tolist() == [True, True, False]
    assert surface.computed.all()


def test_float64_is_kept():
    with jax.enable_x64(True):
        surface = lj.evaluate(lambda p: p - 1, lj.line(np.float64(1), np.float64(1 + 2e-12), num=3))
    np.testing.assert_allclose(surface["loss"], [0, 1e-12, 2e-12], rtol=1e-3)


@pytest.mark.parametrize(
    ("fn", "share"),
    [
        (lambda p: jnp.log1p(4 * p[0] ** 2 + (p[1] - p[0]) ** 2), 0.08),
        (lambda p: jnp.abs(p[0] - 0.3) + jnp.exp(-40 * ((p - 0.4) ** 2).sum()), 0.3),
        (lambda p: jnp.hypot(p[0] - 0.17, p[1] + 0.33), 0.08),
        (lambda p: 1 - jnp.exp(-50 * (p**2).sum()), 0.2),
    ],
    ids=["smooth", "kinked", "cone", "well"],
)
def test_an_adaptive_grid_errs_less_than_it_says_with_few_points(fn, share):
    run = lambda **options: lj.evaluate(fn, coordinates((51, 45)), **options)
    exact, surface = run()["loss"], run(tolerance=0.01)
    assert surface["loss"].min() >= 0
    assert surface.computed.mean() < share
    close(surface["loss"][surface.computed], exact[surface.computed])
    assert np.abs(surface["loss"] - exact).max() <= surface.error["loss"] < 0.0101 * np.ptp(exact)


def test_an_adaptive_grid_sees_a_wave_that_is_in_step_with_its_first_points():
    surface = lj.evaluate(jnp.cos, lj.line(0.0, 8 * np.pi, num=101), tolerance=0.01)
    close(surface["loss"], np.cos(np.linspace(0, 8 * np.pi, 101)), 0.02)


def test_an_adaptive_grid_hides_no_overflow():
    fn = lambda p: jnp.sqrt(0.5 - p[0]) + p[1]
    exact, adaptive = (lj.evaluate(fn, coordinates(21), tolerance=t)["loss"] for t in (None, 0.01))
    np.testing.assert_array_equal(np.isnan(adaptive), np.isnan(exact))


@pytest.mark.parametrize("num", [2, 3, 40])
def test_an_adaptive_line(num):
    surface = lj.evaluate(jnp.sin, lj.line(0.0, 3.0, num=num), tolerance=0.001)
    close(surface["loss"], np.sin(np.linspace(0, 3, num)), 2e-3)


class Exhaustible:
    def __init__(self):
        self.source = iter(np.ones((3, 3), "f"))

    def __iter__(self):
        yield from self.source


class Augmenting(Loader):
    def __iter__(self):
        return (batch + self.passes for batch in super().__iter__())


class Flipping(Loader):
    def __iter__(self):
        return (np.float32([[1, 2]])[:, :: (-1) ** self.passes] for _ in super().__iter__())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": iter([np.ones(3)])}, "only once"),
        ({"batches": Exhaustible()}, "start afresh"),
        ({"batches": []}, "empty"),
        ({"batches": Flipping()}, "other examples"),
        ({"batches": Augmenting()}, "other examples"),
        ({"data": np.ones(3), "batches": [np.ones(3)]}, "not both"),
        ({"data": (np.ones(3), np.ones(4))}, "leading axis"),
        ({"data": np.ones(0)}, "at least one"),
        ({"data": np.ones(3), "batch_size": 0}, "`batch_size`"),
        ({"data": np.ones(3), "chunk_size": 0}, "`chunk_size`"),
        ({"data": np.ones(3), "tolerance": 0}, "`tolerance`"),
        ({"data": np.ones(3), "batch_norm": "frozen"}, "`batch_norm`"),
        ({"data": np.ones(3), "batch_norm": "recompute"}, "no batch-norm statistics"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lj.evaluate(tilted, coordinates(3), **options)


@pytest.mark.parametrize("fn", [lambda p: p, lambda p: (p[0], {}), lambda p: {}])
def test_a_loss_must_give_scalars(fn):
    with pytest.raises(ValueError, match="scalar mean"):
        lj.evaluate(fn, coordinates(3))
