import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import landscape_jax as lj
from tests.landscape_jax.helpers import (
    KEY,
    close,
    cross_entropy,
    examples,
    flat,
    linen_variables,
    loop,
    randomized,
)

DATA, TRAIN = examples(10, (4, 2)), examples(10, (4, 2), seed=7)


class Linen(nn.Module):
    momentum: float = 0.99

    @nn.compact
    def __call__(self, x, train=False):
        norm = lambda x: nn.BatchNorm(not train, momentum=self.momentum)(x)
        x = jnp.tanh(norm(nn.Conv(3, (2,))(x)))
        return norm(nn.Dense(3)(x.reshape(len(x), -1)))


class Nnx(nnx.Module):
    def __init__(self, momentum):
        rngs = nnx.Rngs(0)
        self.conv, self.dense = nnx.Conv(2, 3, (2,), rngs=rngs), nnx.Linear(12, 3, rngs=rngs)
        self.first = nnx.BatchNorm(3, momentum=momentum, rngs=rngs)
        self.second = nnx.BatchNorm(
            3, momentum=momentum, use_scale=False, use_bias=False, rngs=rngs
        )

    def __call__(self, x, train):
        x = jnp.tanh(self.first(self.conv(x), use_running_average=not train))
        return self.second(self.dense(x.reshape(len(x), -1)), use_running_average=not train)


def apply_linen(variables, x, train=False, momentum=0.99):
    outputs, new = Linen(momentum).apply(variables, x, train, mutable="batch_stats")
    return outputs, variables | new


def apply_nnx(state, x, train=False, momentum=0.99):
    model = nnx.merge(nnx.graphdef(nnx.eval_shape(lambda: Nnx(momentum))), state, copy=True)
    return model(x, train), nnx.state(model)


@pytest.fixture(scope="module", params=["linen", "nnx"])
def family(request):
    if request.param == "linen":
        apply, trees = apply_linen, [linen_variables(Linen(), DATA[0], seed) for seed in (0, 1)]
    else:
        shapes = nnx.state(nnx.eval_shape(lambda: Nnx(0.99)))
        apply, trees = apply_nnx, [randomized(shapes, seed) for seed in (0, 1)]
    return apply, lambda tree, batch: cross_entropy(apply(tree, batch[0])[0], batch[1]), *trees


def test_interpolated_statistics_give_each_end_its_own_loss(family):
    _, loss_fn, a, b = family
    surface = lj.evaluate(loss_fn, lj.line(a, b, num=3), DATA, batch_norm="interpolate")
    close(surface["loss"], loop(loss_fn, lj.line(a, b, num=3), DATA))
    assert surface.settings["batch_norm"] == "interpolate"


def test_statistics_are_recomputed_as_a_layer_without_momentum_would(family):
    apply, loss_fn, a, b = family
    line = lj.line(a, b, num=3)
    expected = loop(lambda p, batch: loss_fn(apply(p, TRAIN[0], True, 0.0)[1], batch), line, DATA)
    run = lambda **kw: lj.evaluate(
        loss_fn, line, DATA, batch_norm="recompute", train_data=TRAIN, **kw
    )
    close((surface := run())["loss"], expected)
    assert surface.settings["batch_norm"] == "recompute"
    update_fn = lambda p, batch: apply(p, batch[0], True)[1]
    close(run(update_fn=update_fn, batch_size=4)["loss"], expected, 1e-4)


@pytest.mark.parametrize("family", ["linen"], indirect=True)
def test_the_ends_are_the_networks_own_losses_on_any_data(family):
    apply, loss_fn, a, b = family
    own = [jax.jit(loss_fn)(tree, DATA) for tree in (a, b)]
    halves = [tuple(x[i : i + 5] for x in DATA) for i in (0, 5)]
    run = lambda **options: lj.evaluate(loss_fn, lj.line(a, b, num=3), **options)["loss"]
    close((whole := run(data=DATA))[::2], own)
    close(run(batches=halves), whole)
    close(run(data=DATA, train_data=(5 * TRAIN[0] + 3, TRAIN[1]))[::2], own, 1e-4)
    close(run(data=DATA, update_fn=lambda p, batch: apply(p, batch[0], True)[1])[::2], own, 1e-4)


@pytest.mark.parametrize("family", ["nnx"], indirect=True)
def test_repairing_is_recomputing_where_the_anchors_have_the_samples_statistics(family):
    apply, loss_fn, a, b = family
    ends = [lj.recompute_statistics(loss_fn, tree, TRAIN) for tree in (a, b)]
    close(flat(ends[0]), flat(apply(a, TRAIN[0], True, 0.0)[1]))
    line = lj.line(*ends, num=5, span=(-0.5, 1.5))
    run = lambda policy: lj.evaluate(loss_fn, line, DATA, train_data=TRAIN, batch_norm=policy)
    close(run(None)["loss"], run("recompute")["loss"], 1e-4)


def test_statistics_are_the_whole_sets_even_from_single_examples_in_order():
    tree, x = (
        linen_variables(Linen(), DATA[0], 0),
        DATA[0] + 4 * (np.arange(10) // 5)[:, None, None],
    )
    loss_fn = lambda variables, x: Linen().apply(variables, x).mean()
    found = lj.recompute_statistics(loss_fn, tree, batches=np.split(x.astype("f"), 10))
    close(flat(found), flat(apply_linen(tree, x, True, 0.0)[1]))


def test_checkpoints_on_a_pca_plane_have_their_own_statistics():
    trees = [single(w, mean, 1) | {"v": np.float32(w**2)} for w, mean in [(1, 3), (2, 0), (4, 5)]]
    surface = lj.evaluate(reveal, lj.pca_plane(trees, num=3, span=1), np.float32([-1, 3]))
    close([*surface.trajectory.values["centred"], surface["centred"][1, 1]], [-2, 2, -1, -1])


def test_statistics_that_the_loss_closes_over_are_refused_between_networks():
    a, b = (linen_variables(Linen(), DATA[0], seed) for seed in (0, 1))
    loss_fn = lambda params, x: Linen().apply(a | {"params": params}, x).mean()
    line = lj.line(a["params"], b["params"], num=2)
    for fn in loss_fn, lambda p, x: jax.lax.map(lambda x: loss_fn(p, x), x[None])[0]:
        with pytest.raises(ValueError, match="closes over batch-norm statistics"):
            lj.evaluate(fn, line, DATA[0])
    close(
        lj.evaluate(loss_fn, line, DATA[0], batch_norm="fixed")["loss"],
        loop(loss_fn, line, DATA[0]),
    )
    # Standardizing the inputs with constants is no batch normalization.
    constant = np.ones((1, 4, 2), "f")
    scaled = lambda w, x: (w * ((x - constant) / jnp.sqrt(constant))).mean()
    close(lj.evaluate(scaled, lj.line(0.0, 1.0, num=2), DATA[0])["loss"], [0, DATA[0].mean() - 1])


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_state(mode):
    def build(seed):
        linear = eqx.nn.Linear(9, 4, key=jax.random.key(seed))
        return linear, eqx.nn.BatchNorm(4, "batch", mode=mode, momentum=0.5)

    def apply(pair, x, inference=True):
        (linear, norm), state = pair
        call = lambda row: norm(linear(row), state, inference=inference)
        return jax.vmap(call, axis_name="batch", out_axes=(0, None))(x)

    x, pairs = examples()[0], [eqx.nn.make_with_state(build)(seed) for seed in (0, 1)]
    a, b = ((pair[0], eqx.filter_jit(apply)(pair, 3 * x + 1, False)[1]) for pair in pairs)
    describe = lambda z: {"loss": (z**2).mean(), "mean": z.mean()}
    moments = lambda pair, x: describe(apply(pair, x)[0])
    run = lambda **kw: lj.evaluate(moments, lj.line(a, b, num=3), batches=np.split(x, 2), **kw)
    close(list(run(batch_norm="recompute").values.values()), [[1] * 3, [0] * 3], 1e-3)
    close(run()["loss"][::2], [eqx.filter_jit(moments)(pair, x)["loss"] for pair in (a, b)])


def test_haiku_state_in_float32_under_x64():
    average = lambda x: {
        "average": np.full((1, 9), x, "f"),
        "counter": np.int32(x),
        "hidden": np.ones((1, 9), "f"),
    }
    tree = lambda x: (
        {"w": np.float32(x)},
        {"bn/~/mean_ema": average(x), "bn/~/var_ema": average(x)},
    )

    def loss_fn(pair, x):
        mean, variance = (pair[1][f"bn/~/{name}_ema"]["average"] for name in ("mean", "var"))
        return (((pair[0]["w"] * x - mean) * jax.lax.rsqrt(variance)) ** 2).mean()

    with jax.enable_x64(True):
        line = lj.line(tree(1), tree(3), num=3)
        close(lj.evaluate(loss_fn, line, examples()[0], batch_norm="recompute")["loss"], 1)


def test_each_end_of_a_functional_profile_is_at_zero_from_itself():
    a, b = (linen_variables(Linen(), DATA[0], seed) for seed in (0, 1))
    profile = lj.functional_profile(Linen().apply, a, b, DATA[0], num=2)
    close([profile["distance from a"][0], profile["distance from b"][1]], 0)
    assert profile["distance from a"][1] > 0.1


def test_the_batch_policy_is_training_mode(family):
    apply, loss_fn, a, b = family
    line = lj.line(a, b, num=3)
    training = lambda p, batch: cross_entropy(apply(p, batch[0], True)[0], batch[1])
    halves = [loop(training, line, tuple(x[i : i + 5] for x in DATA)) for i in (0, 5)]
    surface = lj.evaluate(loss_fn, line, DATA, batch_size=5, batch_norm="batch")
    close(surface["loss"], np.mean(halves, axis=0))


def test_a_random_plane_keeps_the_statistics_fixed(family):
    _, loss_fn, a, _ = family
    plane = lj.random_plane(KEY, a, num=3, mask=True)
    for path, leaf in jax.tree.leaves_with_path(plane.basis[1]):
        name = jax.tree_util.keystr(path)
        assert np.any(np.asarray(leaf)) != ("'mean'" in name or "'var'" in name)
    surface = lj.evaluate(loss_fn, plane, DATA)
    close(surface["loss"], loop(loss_fn, plane, DATA))
    assert surface.settings["batch_norm"] == "fixed"


def single(weight, mean, var):
    return {
        "w": np.full(1, weight, "f"),
        "batch_stats": {"mean": np.full(1, mean, "f"), "var": np.full(1, var, "f")},
    }


def reveal(p, x):
    centred = x * p["w"] - p["batch_stats"]["mean"]
    return {"centred": centred.mean(), "var": p["batch_stats"]["var"][0]}


def test_uneven_batches_pool_to_the_whole_sample():
    x = np.arange(10, dtype="f") ** 2 + 1000
    line = lj.line(single(1, 0, 1), single(3, 5, 2), num=3)
    surface = lj.evaluate(reveal, line, batches=np.split(x, [4, 8]), batch_norm="recompute")
    close(surface["centred"], 0, 1e-3)
    close(surface["var"], x.var() * np.array([1, 4, 9]))
    close(lj.evaluate(reveal, line, x, batch_norm="fixed")["var"], 1)


def test_repair_blends_the_anchors_normalized_means_and_log_variances():
    x, line = np.float32([-1, 3]), lj.line(single(1, 3, 4), single(3, 0, 4), num=3)
    # The anchors' normalized inputs have the means -1 and 1.5, and the variances 1 and 9.
    surface = lj.evaluate(reveal, line, x)
    close(surface["var"], [4, 16 / 3, 4])
    close(surface["centred"] / np.sqrt(surface["var"]), [-1, 0.25, 1.5])


def test_other_stored_statistics_are_another_run(tmp_path):
    run = lambda b: lj.evaluate(
        reveal, lj.line(single(1, 3, 4), b, num=3), np.float32([-1, 3]), resume=tmp_path / "a"
    )
    run(single(3, 0, 4))
    with pytest.raises(ValueError, match="model differs"):
        run(single(3, 0, 5))


def test_a_negative_interpolated_variance_is_refused():
    line = lj.line(single(1, 0, 1), single(3, 5, 9), span=(-1, 1))
    with pytest.raises(ValueError, match="batch_stats/var is negative"):
        lj.evaluate(reveal, line, np.ones(3, "f"), batch_norm="interpolate")


def test_layers_that_cannot_be_found_ask_for_an_update_function():
    line, x = lj.line(single(1, 0, 1), single(3, 5, 9)), np.ones(3, "f")
    scanned = lambda p, x: jax.lax.map(lambda row: reveal(p, row)["centred"], x[None])[0]
    with pytest.raises(ValueError, match="Pass `update_fn`"):
        lj.evaluate(scanned, line, x)
    with pytest.raises(ValueError, match="training mode"):
        lj.evaluate(scanned, line, x, update_fn=lambda p, x: p)
    with pytest.raises(ValueError, match="`train_data`"):
        lj.evaluate(scanned, line, batches=[x, x], update_fn=lambda p, x: p)


def test_trained_parameters_called_mean_and_var_are_not_statistics():
    line = lj.line({"mean": 0.0, "var": 1.0}, {"mean": 2.0, "var": 3.0}, num=2)
    surface = lj.evaluate(lambda p, x: ((x - p["mean"]) / p["var"]).mean(), line, np.ones(3, "f"))
    close(surface["loss"], [1, -1 / 3])
