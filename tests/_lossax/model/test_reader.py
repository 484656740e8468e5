"""Roles and axes in each framework, by names and by the loss. Nothing here is compiled."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from _lossax import model

KEY = jax.random.key(0)
TOKENS, X = np.zeros((2, 5), np.int32), np.zeros((2, 4), np.float32)


@pytest.fixture(autouse=True)
def _frameworks_broadcast():
    with jax.numpy_rank_promotion("allow"):
        yield


def shapes(sizes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}


def summary(params, value_fn=None):
    """Each leaf as `role stack:inputs>outputs`, with `|` between layouts that stay open."""
    digits = lambda axes: "".join(map(str, axes))

    def describe(leaf):
        layouts = "|".join(f"{digits(x.input_axes)}>{digits(x.output_axes)}" for x in leaf.layouts)
        stack = f"{digits(leaf.stack_axes)}:" if leaf.stack_axes else ""
        return f"{leaf.role.value} {stack}{layouts}".strip()

    return {leaf.name: describe(leaf) for leaf in model.read(params, value_fn)}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadAttention(4, qkv_features=8)(nn.LayerNorm()(x))
        return nn.Dense(4, use_bias=False)(x), None


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.BatchNorm(True)(nn.Conv(4, (3,), use_bias=False)(nn.Embed(7, 4)(tokens)))
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 4}
        return nn.scan(nn.remat(Block), **options)(name="blocks")(x, None)[0]


def linen():
    attention = "params/blocks/MultiHeadAttention_0"
    truth = {
        "params/Embed_0/embedding": "embedding 0>1",
        "params/Conv_0/kernel": "kernel 01>2",
        "params/BatchNorm_0/scale": "scale",
        "params/BatchNorm_0/bias": "bias",
        "batch_stats/BatchNorm_0/mean": "statistic",
        "batch_stats/BatchNorm_0/var": "statistic",
        "params/blocks/LayerNorm_0/scale": "scale 0:",
        "params/blocks/LayerNorm_0/bias": "bias 0:",
        "params/blocks/Dense_0/kernel": "kernel 0:1>2",
        f"{attention}/out/kernel": "kernel 0:12>3",
    }
    truth |= {f"{attention}/{x}/kernel": "kernel 0:1>23" for x in ("query", "key", "value")}
    truth |= {f"{attention}/{x}/bias": "bias 0:" for x in ("query", "key", "value", "out")}
    params = jax.eval_shape(LinenNet().init, KEY, TOKENS)
    return params, lambda p: LinenNet().apply(p, TOKENS), truth


def flax_nnx():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.table = nnx.Embed(7, 4, rngs=rngs)
            self.norm = nnx.BatchNorm(4, use_running_average=True, use_scale=False, rngs=rngs)
            self.value = nnx.Linear(4, 4, rngs=rngs)

    graph, state = nnx.split(nnx.eval_shape(lambda: Net(nnx.Rngs(0))))

    def apply(state):
        net = nnx.merge(graph, state)
        return net.table.attend(net.value(net.norm(net.table(TOKENS))))

    truth = {"table/embedding": "embedding 0>1", "value/kernel": "kernel 0>1"}
    truth |= {"value/bias": "bias", "norm/bias": "bias"}
    return state, apply, truth | {"norm/mean": "statistic", "norm/var": "statistic"}


class EquinoxNet(eqx.Module):
    table: eqx.nn.Embedding
    mix: eqx.nn.Conv1d
    norm: eqx.nn.BatchNorm
    layers: eqx.nn.Linear
    last: eqx.nn.RMSNorm

    def __init__(self):
        self.table = eqx.nn.Embedding(7, 4, key=KEY)
        self.mix = eqx.nn.Conv1d(4, 4, 3, key=KEY)
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch", inference=True)
        linear = lambda key: eqx.nn.Linear(4, 4, use_bias=False, key=key)
        self.layers = jax.vmap(linear)(jax.random.split(KEY, 4))
        self.last = eqx.nn.RMSNorm(4, use_bias=False)

    def __call__(self, tokens, state):
        x = self.norm(self.mix(jax.vmap(self.table)(tokens).T), state)[0].mean(1)
        return self.last(lax.scan(lambda x, layer: (layer(x), None), x, self.layers)[0])


def equinox():
    pair = eqx.filter_eval_shape(eqx.nn.make_with_state(EquinoxNet))
    truth = {
        "0/table/weight": "embedding 0>1",
        "0/mix/weight": "kernel 12>0",
        "0/mix/bias": "bias",
        "0/norm/weight": "scale",
        "0/norm/bias": "bias",
        "0/layers/weight": "kernel 0:2>1",
        "0/last/weight": "scale",
    }
    truth |= dict.fromkeys(["1/0", "1/1/0", "1/1/1"], "statistic")
    truth |= dict.fromkeys(["0/norm/axis_name", "0/norm/inference"], "other")
    return pair, lambda p: jax.vmap(lambda t: p[0](t, p[1]))(TOKENS), truth


def haiku():
    def forward(training):
        x = hk.Conv1D(4, 3, with_bias=False)(hk.Embed(7, 4)(TOKENS))
        return hk.Linear(4)(hk.BatchNorm(True, True, 0.9)(x, training))

    net = hk.transform_with_state(forward)
    pair = jax.eval_shape(lambda: net.init(KEY, True))
    truth = {
        "0/embed/embeddings": "embedding 0>1",
        "0/conv1_d/w": "kernel 01>2",
        "0/batch_norm/scale": "scale",
        "0/batch_norm/offset": "bias",
        "0/linear/w": "kernel 0>1",
        "0/linear/b": "bias",
    }
    for moment in ("mean", "var"):
        for name in ("average", "counter", "hidden"):
            truth[f"1/batch_norm/~/{moment}_ema/{name}"] = "statistic"
    return pair, lambda p: net.apply(*p, None, False)[0], truth


@pytest.mark.parametrize("framework", [linen, flax_nnx, equinox, haiku])
def test_names_and_the_loss_agree_with_the_framework(framework):
    params, apply, truth = framework()
    assert summary(params, apply) == truth
    assert summary(params) == truth
    ((mean, variance),) = model.statistic_pairs(params)
    names = [leaf.name for leaf in model.read(params)]
    assert "mean" in names[mean] or names[mean] == "1/1/0"
    assert "var" in names[variance] or names[variance] == "1/1/1"


CHECKPOINTS = {
    "GPT-2's biases show that its inputs come first": {
        "h.0.mlp.c_proj.weight": ((8, 4), "kernel 0>1"),
        "h.0.mlp.c_proj.bias": ((4,), "bias"),
        "h.0.attn.c_proj.weight": ((4, 4), "kernel 0>1"),
        "h.0.attn.c_proj.bias": ((4,), "bias"),
        "lm_head.weight": ((9, 4), "kernel 0>1|1>0"),
        "wte.weight": ((9, 4), "embedding 0>1"),
    },
    "stacked norms show a stack": {
        "layers.attn.wq.weight": ((3, 4, 4), "kernel 0:2>1"),
        "layers.input_layernorm.weight": ((3, 4), "scale 0:"),
        "embed_out.weight": ((9, 4), "kernel 1>0"),
    },
    "recurrent, fused and transposed layers": {
        "lstm.weight_ih_l0": ((12, 4), "kernel 1>0"),
        "lstm.bias_ih_l0": ((12,), "bias"),
        "attn.in_proj_weight": ((12, 4), "kernel 1>0"),
        "patch_embedding.weight": ((4, 3, 2, 2), "kernel 123>0"),
    },
    "a transposed convolution": {
        "up.weight": ((6, 4, 2, 2), "kernel 023>1"),
        "up.bias": ((4,), "bias"),
        "down.weight": ((6, 4, 2, 2), "kernel 123>0"),
    },
    "plain names": {
        "a": ((4, 2), "kernel 0>1"),
        "b": ((2, 4), "kernel 0>1"),
        "mean": ((4,), "other"),
        "var": ((4,), "other"),
        "cls": ((1, 1, 4), "other"),
    },
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_flat_checkpoints_by_their_names(name):
    params = shapes({leaf: shape for leaf, (shape, _) in CHECKPOINTS[name].items()})
    assert summary(params) == {leaf: truth for leaf, (_, truth) in CHECKPOINTS[name].items()}


@pytest.mark.parametrize(
    "params",
    [shapes({"weight": (4, 4)}), shapes({"kernel": (3, 4, 4)}), shapes({"mix.weight": (3, 4, 4)})],
)
def test_an_open_question_names_the_leaf_and_the_keyword(params):
    (leaf,) = model.read(params)
    with pytest.raises(ValueError, match=f"{leaf.name} .* may be .* or .*Pass `axes`"):
        leaf.settle(lambda layout: layout.input_axes, "Pass `axes`.")
    assert leaf.settle(lambda layout: layout.groups, "") == 1


def chain(kernels):
    x = X
    for kernel in kernels:
        x = jnp.tanh(x @ kernel)
    return x


# Every name misleads. Each line has the leaves with their shapes and truth, and the function.
USES = {
    "transposed": ({"kernel": ((4, 4), "kernel 1>0")}, lambda w: X @ w.T),
    "iterated": ({"scale": ((3, 4, 4), "kernel 0:1>2")}, chain),
    "unstacked": ({"bias": ((4, 3, 4), "kernel 1:0>2")}, lambda w: chain(jnp.unstack(w, axis=1))),
    "stacked": (
        {"a.weight": ((4, 4), "kernel 0>1"), "b.weight": ((4, 4), "kernel 0>1")},
        lambda a, b: lax.scan(lambda x, w: (x @ w, None), X, jnp.stack([a, b]))[0],
    ),
    "tied": ({"kernel": ((7, 4), "embedding 0>1")}, lambda w: jnp.asarray(w)[TOKENS] @ w.T),
    "weight-normalized": (
        {"bias": ((3,), "scale"), "embedding": ((3, 4), "kernel 1>0")},
        lambda g, v: X @ (g[:, None] * v / jnp.linalg.norm(v, axis=1, keepdims=True)).T,
    ),
    "masked": ({"cls": ((4, 4), "kernel 0>1")}, lambda w: X @ (w * np.tri(4, dtype="float32"))),
    "one plus a scale, and a penalty": (
        {"a": ((4, 4), "kernel 0>1"), "bias": ((4,), "scale"), "scale": ((4,), "bias")},
        lambda w, g, b: jnp.sum(jnp.tanh(X @ w) * (1 + g) + b) + jnp.sum(b * b),
    ),
    "an added table": (
        {"a": ((4, 4), "kernel 0>1"), "kernel": ((2, 4), "other")},
        lambda w, table: X @ w + table,
    ),
    "an ensemble": (
        {"a": ((3, 4, 5), "kernel 0:1>2"), "kernel": ((3, 5), "bias 0:")},
        lambda w, b: jax.vmap(lambda w, b, x: x @ w + b)(w, b, np.stack([X] * 3)),
    ),
}


@pytest.mark.parametrize("name", USES)
def test_the_loss_overrules_names(name):
    leaves, fn = USES[name]
    params = shapes({leaf: shape for leaf, (shape, _) in leaves.items()})
    found = summary(params, lambda p: fn(*p.values()))
    assert found == {leaf: truth for leaf, (_, truth) in leaves.items()}
