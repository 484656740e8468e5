import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import landscape_jax as lj
from landscape_jax._src.evaluation import sizing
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


def test_large_data_is_split_by_default(monkeypatch):
    line = lj.line(A, B, num=3)
    assert lj.evaluate(loss, line, DATA).settings["batch_size"] is None
    monkeypatch.setattr(sizing, "_PASS_BYTES", 1000)
    surface = lj.evaluate(loss, line, DATA)
    assert surface.settings["batch_size"] < 10
    close(surface["loss"], loop(loss, line, DATA))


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


def test_an_interrupted_run_resumes_and_a_different_one_is_refused(tmp_path):
    path, grid = tmp_path / "surface.npz", coordinates(31)
    run = lambda loader, fn=tilted, **kw: lj.evaluate(fn, grid, batches=loader, chunk_size=1, **kw)
    whole, rest = Loader(), Loader()
    with pytest.raises(KeyboardInterrupt):
        run(Loader(stop_at=6), resume=path)
    partial = lj.Surface.load(path)
    assert 0 < partial.computed.sum() < 31**2
    np.testing.assert_array_equal(np.isnan(partial["loss"]), ~partial.computed)
    np.testing.assert_array_equal(run(rest, resume=path)["loss"], run(whole)["loss"])
    assert rest.passes < whole.passes
    before = path.read_bytes()
    for changed in (Loader(count=3), tilted), (Loader(), lambda p, batch: tilted(p, batch) + 1):
        with pytest.raises(ValueError, match="another loss"):
            run(*changed, resume=path)
    assert path.read_bytes() == before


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
    ],
    ids=["smooth", "kinked"],
)
def test_an_adaptive_grid_is_accurate_with_few_points(fn, share):
    exact = lj.evaluate(fn, coordinates((51, 45)))["loss"]
    surface = lj.evaluate(fn, coordinates((51, 45)), tolerance=0.01)
    assert surface["loss"].min() >= 0
    assert surface.computed.mean() < share
    close(surface["loss"][surface.computed], exact[surface.computed])
    worst = np.abs(surface["loss"] - exact).max()
    assert 0 < surface.error["loss"] <= 0.01 * np.ptp(exact)
    assert worst < 0.03 * np.ptp(exact)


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": iter([np.ones(3)])}, "only once"),
        ({"batches": Exhaustible()}, "start afresh"),
        ({"batches": []}, "empty"),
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
