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


def test_statistics_are_recomputed_by_default_as_a_layer_without_momentum_would(family):
    apply, loss_fn, a, b = family
    line = lj.line(a, b, num=3)
    expected = loop(lambda p, batch: loss_fn(apply(p, TRAIN[0], True, 0.0)[1], batch), line, DATA)
    surface = lj.evaluate(loss_fn, line, DATA, train_data=TRAIN)
    close(surface["loss"], expected)
    assert surface.settings["batch_norm"] == "recompute"
    update_fn = lambda p, batch: apply(p, batch[0], True)[1]
    close(
        lj.evaluate(loss_fn, line, DATA, train_data=TRAIN, update_fn=update_fn)["loss"],
        expected,
        1e-4,
    )


def test_the_ends_of_a_line_are_the_networks_with_recomputed_statistics(family):
    _, loss_fn, a, b = family
    ends = [lj.recompute_statistics(loss_fn, tree, TRAIN) for tree in (a, b)]
    surface = lj.evaluate(loss_fn, lj.line(a, b, num=2), DATA, train_data=TRAIN)
    close(surface["loss"], [jax.jit(loss_fn)(tree, DATA) for tree in ends])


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
    surface = lj.evaluate(reveal, line, x, batch_size=4)
    close(surface["centred"], 0, 1e-3)
    close(surface["var"], x.var() * np.array([1, 4, 9]))
    close(lj.evaluate(reveal, line, x, batch_norm="fixed")["var"], 1)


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


def test_trained_parameters_called_mean_and_var_are_not_statistics():
    line = lj.line({"mean": 0.0, "var": 1.0}, {"mean": 2.0, "var": 3.0}, num=2)
    surface = lj.evaluate(lambda p, x: ((x - p["mean"]) / p["var"]).mean(), line, np.ones(3, "f"))
    close(surface["loss"], [1, -1 / 3])
