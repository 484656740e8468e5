import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import landscape_jax as lj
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
    x = jnp.concatenate([conv(x)[..., :3], jnp.roll(conv(x), 1, -1), conv(x)[..., ::-1]], -1)
    x = nn.avg_pool(conv(x)[..., None], (1, 1, 2), padding="SAME")[..., 0]
    return nn.tanh(conv(conv(x, feature_group_count=2))).mean((1, 2))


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
    ],
    ids=["flatten", "residual", "transformer", "ordered", "group norm", "depthwise", "square"],
)
def test_aligning_keeps_the_function_and_brings_the_weights_closer(body, groups):
    model, x = Network(body), normal(0, 2, 4, 4, 2)
    a, b = (linen_variables(model, x, seed) for seed in (0, 1))
    spec = lj.permutation_spec(model.apply, a, x)
    assert len({name for name in jax.tree.leaves(spec) if isinstance(name, str)}) == groups
    aligned, apply = jax.device_get(lj.align(a, b, spec)), jax.jit(model.apply)
    close(apply(aligned, x), apply(b, x), 1e-4)
    assert flat(a["params"]) @ flat(aligned["params"]) > flat(a["params"]) @ flat(b["params"])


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
