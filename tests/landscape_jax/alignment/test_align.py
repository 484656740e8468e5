import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import landscape_jax as lj
from benchmarks.models import pretrained
from tests.landscape_jax.helpers import (
    close,
    cross_entropy,
    examples,
    flat,
    linen_variables,
    logits,
    mlp,
    normal,
    randomized,
)

SPEC = {
    "layer_0/kernel": (None, "hidden"),
    "layer_0/bias": ("hidden",),
    "layer_1/kernel": ("hidden", None),
    "layer_1/bias": (None,),
}


def shuffled(params, order):
    first, second = params.values()
    return {
        "layer_0": {name: leaf[..., order] for name, leaf in first.items()},
        "layer_1": second | {"kernel": second["kernel"][order, :]},
    }


def test_a_shuffled_copy_is_restored_exactly():
    a, x = mlp(0), examples()[0]
    data = x, jax.jit(logits)(a, x)
    loss = lambda params, batch: ((logits(params, batch[0]) - batch[1]) ** 2).mean()
    b = shuffled(a, [3, 0, 5, 1, 2, 4])
    assert lj.barrier(loss, a, b, data).height > 0.01
    close(lj.functional_distance(logits, a, b, x), [0, 0])
    for spec in SPEC, lj.permutation_spec(logits, a, x):
        aligned = lj.align(a, b, spec)
        np.testing.assert_array_equal(flat(aligned), flat(a))
    close(lj.barrier(loss, a, aligned, data).height, 0)


def test_one_layer_reaches_the_brute_force_optimum():
    a, b = mlp(0), mlp(1)
    best = max(flat(a) @ flat(shuffled(b, list(p))) for p in itertools.permutations(range(6)))
    close(flat(a) @ flat(lj.align(a, b, SPEC)), best)


def conv(x, features=6, **options):
    return nn.Conv(features, (3, 3), **options)(x)


def flattening(x):
    x = nn.max_pool(nn.relu(conv(x)), (2, 2), (2, 2))
    return nn.relu(nn.Dense(7)(x.reshape(len(x), -1)))


def residual(x):
    norm = lambda x: nn.BatchNorm(use_running_average=True)(x)
    x = nn.relu(norm(conv(x)))
    x = x + norm(conv(nn.relu(norm(conv(x)))))
    return (conv(x, 5, strides=2) + conv(nn.gelu(conv(x, strides=2)), 5)).mean((1, 2))


def transformer(x):
    x = nn.Embed(2, 8)((x > 0).astype(int).reshape(len(x), -1)[:, :5])
    x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
    return (x + nn.Dense(8)(nn.silu(nn.Dense(7)(nn.RMSNorm()(x)))))[:, 0]


def order_matters(x):
    x = jnp.cumsum(conv(x), axis=-1)
    x = conv(x) * np.arange(6, dtype="f")[None, None, None]
    x = jnp.concatenate([conv(x)[..., ::2], conv(x)[..., ::-1], jnp.sort(conv(x))], -1)
    x = nn.avg_pool(conv(x)[..., None], (1, 1, 2), padding="SAME")[..., 0]
    return nn.tanh(conv(x)).mean((1, 2))


def grouped(x):
    x = nn.relu(conv(nn.relu(conv(x)), 9, feature_group_count=3))
    return nn.relu(conv(x)).mean((1, 2))


def concatenated(x):
    for features in (3, 4):
        x = jnp.concatenate([x, nn.relu(conv(x, features))], axis=-1)
    return x.reshape(len(x), -1)


def heads_that_meet(x):
    """Features may not be permuted head by head if heads are added up or multiplied in pairs."""
    first, second = (nn.DenseGeneral((3, 4))(x[:, 0, 0]) for _ in range(2))
    pairs = jnp.tanh(jnp.einsum("bhd,bgd->bhg", first, first)).sum((1, 2))
    return jnp.stack([pairs, jnp.tanh(second + jnp.cumsum(second, axis=1)).sum((1, 2))], axis=1)


class Network(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(self.body(x))


@pytest.mark.parametrize(
    ("body", "groups"),
    [
        (flattening, 2),
        (residual, 4),
        (transformer, 5),
        (order_matters, 1),
        (lambda x: nn.relu(nn.GroupNorm(3)(conv(x))).mean((1, 2)), 2),
        (lambda x: conv(nn.relu(conv(x)), feature_group_count=6).max((1, 2)), 1),
        (lambda x: (lambda y: y + nn.tanh(conv(y)))(conv(x)).mean((1, 2)), 1),
        (grouped, 4),
        (concatenated, 2),
        (lambda x: (lambda y: y * jnp.roll(y, 2, -1))(conv(x)).mean((1, 2)), 1),
        (lambda x: nn.glu(conv(x)).mean((1, 2)), 1),
        (heads_that_meet, 3),
        (lambda x: nn.RNN(nn.LSTMCell(5))(x[:, 0])[:, -1], 1),
    ],
    ids=[
        "flatten", "residual", "transformer", "ordered", "group norm", "depthwise", "square",
        "grouped", "concatenated", "rolled", "gated", "heads that meet", "lstm",
    ],
)  # fmt: skip
def test_aligning_keeps_the_function_and_brings_the_weights_closer(body, groups):
    model, x = Network(body), normal(0, 2, 4, 4, 2)
    a, b = (linen_variables(model, x, seed) for seed in (0, 1))
    spec = lj.permutation_spec(model.apply, a, x)
    assert len({name for name in jax.tree.leaves(spec) if "group" in str(name)}) == groups
    aligned, apply = jax.device_get(lj.align(a, b, spec)), jax.jit(model.apply)
    close(apply(aligned, x), apply(b, x), 1e-4)
    assert flat(a["params"]) @ flat(aligned["params"]) > flat(a["params"]) @ flat(b["params"])


def planted_gpt2():
    """Two blocks of three heads, and a copy with every head, feature and unit shuffled by hand."""
    width, hidden, rng = 12, 10, np.random.default_rng(0)
    shapes = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    shapes |= {"mlp.c_fc": (width, hidden), "mlp.c_proj": (hidden, width)}
    shapes |= {"ln_1": (width,), "ln_2": (width,)}
    stream, orders = rng.permutation(width), {}
    for i in range(2):
        heads, units = rng.permutation(3), rng.permutation(hidden)
        keys, values = (np.concatenate([4 * h + rng.permutation(4) for h in heads]) for _ in "kv")
        fused = np.concatenate([keys, width + keys, 2 * width + values])
        axes = [
            (stream, fused),
            (values, stream),
            (stream, units),
            (units, stream),
            *[[stream]] * 2,
        ]
        for name, order in zip(shapes, axes, strict=True):
            orders |= {f"h.{i}.{name}.weight": order, f"h.{i}.{name}.bias": order[-1:]}
    orders |= {f"{name}.weight": (np.arange(5), stream) for name in ("wte", "wpe")}
    orders |= {"ln_f.weight": [stream]}
    a = {name: np.float32(rng.normal(size=list(map(len, x))) / 2) for name, x in orders.items()}
    return a, {name: a[name][np.ix_(*order)] for name, order in orders.items()}


@pytest.mark.parametrize("by", ["weights", "noisy weights", "activations"])
@pytest.mark.parametrize("stacked", [False, True], ids=["flat", "scan"])
def test_a_planted_permutation_of_a_transformer_is_undone_exactly(stacked, by):
    a, b = (pretrained.stack(x, "h") if stacked else x for x in planted_gpt2())
    apply = lambda p, x: pretrained.gpt2(p, x, {"n_head": 3, "layer_norm_epsilon": 1e-5})
    x = np.random.default_rng(1).integers(0, 5, (16, 5))
    close(*(jax.jit(apply)(tree, x) for tree in (a, b)), 1e-4)
    if by == "activations":
        aligned = lj.align_activations(apply, a, b, x)
    else:
        noisy = lambda w: w + (by != "weights") * 0.2 * normal(w.size, *w.shape)
        aligned = lj.align(jax.tree.map(noisy, a), b, lj.permutation_spec(apply, a, x))
    np.testing.assert_array_equal(flat(aligned), flat(a))


def test_channels_are_shuffled_back_within_each_group_of_a_convolution():
    model, x, rng = Network(grouped), normal(0, 2, 4, 4, 2), np.random.default_rng(0)
    a, b = (linen_variables(model, x, 0) for _ in "ab")
    first, second, third = (b["params"][f"Conv_{i}"] for i in range(3))
    groups = np.array([2, 0, 1])
    inner = np.array([[1, 0], [0, 1], [1, 0]])
    outputs = np.concatenate([3 * g + rng.permutation(3) for g in groups])
    for layer, order in (first, (2 * groups[:, None] + inner).ravel()), (second, outputs):
        layer.update({name: leaf[..., order] for name, leaf in layer.items()})
    second["kernel"] = np.take_along_axis(second["kernel"], inner.repeat(3, 0).T[None, None], 2)
    third["kernel"] = third["kernel"][:, :, outputs]
    close(*(jax.jit(model.apply)(tree, x) for tree in (a, b)), 1e-4)
    aligned = lj.align(a, b, lj.permutation_spec(model.apply, a, x))
    np.testing.assert_array_equal(flat(aligned), flat(a))


def test_matching_activations_is_blind_to_the_scale_of_each_unit():
    a, x = mlp(0), examples(50)[0]
    scales = np.float32([100, 0.01, 1, 10, 0.1, 3])
    scaled = a | {"layer_0": {name: leaf * scales for name, leaf in a["layer_0"].items()}}
    aligned = lj.align_activations(logits, a, shuffled(scaled, [3, 0, 5, 1, 2, 4]), x)
    np.testing.assert_array_equal(flat(aligned), flat(scaled))


def test_nnx_statistics_move_with_their_units_but_do_not_choose_them():
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(9, 6, rngs=rngs), nnx.BatchNorm(6, use_running_average=True, rngs=rngs)
        return nnx.Sequential(*layers, nnx.relu, nnx.Linear(6, 3, rngs=rngs))

    graph, shapes = nnx.split(nnx.eval_shape(build))
    a, b, x = randomized(shapes, 0), randomized(shapes, 1), examples()[0]
    apply = jax.jit(lambda state, x: nnx.merge(graph, state)(x))
    spec = lj.permutation_spec(apply, a, x)
    aligned = lj.align(a, b, spec)
    close(apply(aligned, x), apply(b, x))
    inflate = lambda path, leaf: 1e4 * leaf if "'mean'" in jax.tree_util.keystr(path) else leaf
    close(flat(lj.align(jax.tree.map_with_path(inflate, a), b, spec)), flat(aligned))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({k: v for k, v in SPEC.items() if k != "layer_0/bias"}, "axes of layer_0/bias"),
        (SPEC | {"layer_1/bias": ("hidden",)}, "6 in layer_0/bias with one of 3 in layer_1/bias"),
        (SPEC | {"layer_2/bias": (None,)}, "layer_2/bias, which is not a leaf"),
        (SPEC | {"layer_0/bias": (((None, 2), ("hidden", 2)),)}, "axis of 6 in layer_0/bias"),
        (
            SPEC | {"layer_0/bias": ({"group": "hidden", "within": ["head"]},)},
            "not in layer_0/bias",
        ),
    ],
)
def test_a_faulty_spec_is_refused_by_name(spec, message):
    with pytest.raises(ValueError, match=message):
        lj.align(mlp(0), mlp(1), spec)


def test_no_spec_is_guessed_for_unused_leaves_or_fixed_units():
    x = examples()[0]
    with pytest.raises(ValueError, match="does not use head"):
        lj.permutation_spec(lambda p: logits(p["body"], x), {"body": mlp(0), "head": normal(0, 6)})
    with pytest.raises(ValueError, match="No unit"):
        lj.permutation_spec(logits, mlp(0, (9, 3)), x)


def test_alignment_removes_most_of_the_barrier_between_wide_mnist_networks(data_dir):
    with np.load(data_dir / "mnist.npz") as file:
        images, labels = file["train_images"].reshape(-1, 784), file["train_labels"].astype("i")
        test = file["test_images"].reshape(-1, 784), file["test_labels"].astype("i")
    model = nn.Sequential([nn.Dense(512), nn.relu, nn.Dense(512), nn.relu, nn.Dense(10)])
    loss_fn = lambda p, batch: cross_entropy(model.apply(p, batch[0] / 255), batch[1])
    tx = optax.adam(1e-3)

    @jax.jit
    def train(key, images, labels):
        def step(carry, rows):
            params, state = carry
            updates, state = tx.update(
                jax.grad(loss_fn)(params, (images[rows], labels[rows])), state
            )
            return (optax.apply_updates(params, updates), state), None

        params = model.init(key, images[:1])
        rows = jax.random.permutation(key, len(images)).reshape(-1, 100)
        return jax.lax.scan(step, (params, tx.init(params)), rows)[0][0]

    a, b = (train(jax.random.key(seed), images, labels) for seed in (0, 1))
    aligned = lj.align(a, b, lj.permutation_spec(model.apply, a, images[:1]))
    before, after = (lj.barrier(loss_fn, a, end, test, num=9).height for end in (b, aligned))
    print(f"barrier {before:.4f} before and {after:.4f} after")
    assert after < 0.2 * before
