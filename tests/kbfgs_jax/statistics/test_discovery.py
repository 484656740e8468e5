"""Which leaves become layers, in the forms that people write. Nothing here is compiled."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental.ode import odeint

import kbfgs_jax
from kbfgs_jax import Layout, describe, find_layouts

KEY = jax.random.key(0)
IMAGES, SEQUENCES = np.zeros((2, 6, 6, 4), np.float32), np.zeros((2, 5, 6), np.float32)
TOKENS, X = np.zeros((2, 5), np.int32), np.zeros((2, 4), np.float32)


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}


def linen(model, x):
    params = jax.eval_shape(model.init, KEY, x)["params"]
    return lambda p: model.apply({"params": p}, x).astype(jnp.float32).sum(), params


def fallbacks(table):
    """The leaves whose statistics are not captured."""
    missed = lambda leaf: leaf.method == "fallback" or "from its gradient" in leaf.detail
    return {name: leaf.detail for name, leaf in table.leaves.items() if missed(leaf)}


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadAttention(2, use_bias=self.use_bias)(nn.RMSNorm()(x))
        return x + nn.Dense(6, use_bias=self.use_bias)(nn.Dense(9, use_bias=self.use_bias)(x)), None


class Scanned(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return nn.scan(Block, **options)(self.use_bias)(x, None)[0]


ENSEMBLE = nn.vmap(nn.Dense, {"params": 0}, {"params": True}, in_axes=1)
# Name: the model, its input, and what the line of its last kernel says.
LINEN = {
    "bfloat16": (nn.Dense(3, dtype=jnp.bfloat16), X, "dense, 4 → 3"),
    "general": (nn.DenseGeneral((2, 3), axis=(-2, -1)), SEQUENCES, "dense, 30 → 6"),
    "einsum": (nn.Einsum((6, 2, 3), "btd,dhk->bthk"), SEQUENCES, "dense, 6 → 6"),
    "1-D": (nn.Conv(4, (3,), padding="CIRCULAR", use_bias=False), SEQUENCES, "convolution, 18 → 4"),
    "3-D": (nn.Conv(2, (2, 2, 2)), IMAGES[..., None], "convolution, 8 → 2"),
    "transposed": (
        nn.ConvTranspose(3, (2, 2), transpose_kernel=True),
        IMAGES,
        "convolution, 16 → 3",
    ),
    "depthwise": (nn.Conv(4, (3, 3), feature_group_count=4), IMAGES, "convolution, 4 of 9 → 1"),
    "attention": (nn.MultiHeadAttention(2, use_bias=False), SEQUENCES, "dense, 6 → 6"),
    "embedding": (nn.Embed(7, 3), TOKENS, "embedding, 7 → 3"),
    "LSTM": (nn.RNN(nn.LSTMCell(3)), SEQUENCES, "dense, 6 → 3, in a scan"),
    "GRU, both ways": (
        nn.Bidirectional(nn.RNN(nn.GRUCell(3)), nn.RNN(nn.GRUCell(3))),
        SEQUENCES,
        "dense, 6 → 3, in a scan",
    ),
    "scanned": (Scanned(True), SEQUENCES, "dense, 3 of 6 → 6, in a scan"),
    "scanned, no bias": (Scanned(False), SEQUENCES, "dense, 3 of 6 → 6, in a scan"),
    "ensemble": (ENSEMBLE(3), SEQUENCES, "dense, 5 of 6 → 3"),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen_layers(name):
    model, x, detail = LINEN[name]
    table = describe(*linen(model, x))
    assert all(leaf.endswith("scale") for leaf in fallbacks(table)), table
    assert [leaf.detail for leaf in table.leaves.values() if leaf.factors][-1] == detail


def test_nnx_layers():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(7, 6, rngs=rngs)
            self.mix = nnx.Conv(6, 6, (3,), use_bias=False, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
            self.stack = nnx.vmap(lambda key: nnx.Linear(6, 6, use_bias=False, rngs=nnx.Rngs(key)))(
                jax.random.split(KEY, 3)
            )
            self.cell = nnx.OptimizedLSTMCell(6, 4, rngs=rngs)

        def __call__(self, tokens):
            x = self.attend(self.mix(self.embed(tokens)))
            x = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, self.stack
            )
            return lax.scan(self.cell, (jnp.zeros((2, 4)),) * 2, x.swapaxes(0, 1))[1]

    graph, params = nnx.split(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
    table = describe(lambda p: nnx.merge(graph, p)(TOKENS).sum(), params)
    assert not fallbacks(table), table
    assert table.leaves["stack/kernel"].detail == "dense, 3 of 6 → 6, in a scan"


def test_equinox_layers():
    def build():
        return {
            "token_embedder": eqx.nn.Embedding(7, 6, key=KEY),
            "mix": eqx.nn.Conv1d(5, 4, 3, padding=1, key=KEY),
            "attend": eqx.nn.MultiheadAttention(2, 6, key=KEY),
            "cell": eqx.nn.LSTMCell(6, 3, key=KEY),
            "head": eqx.nn.Linear(3, 2, use_bias=False, key=KEY),
        }

    params, rest = eqx.partition(
        eqx.filter_eval_shape(build), lambda x: isinstance(x, jax.ShapeDtypeStruct)
    )

    def example(model, tokens):
        x = model["mix"](jax.vmap(model["token_embedder"])(tokens))
        step = lambda carry, x: (model["cell"](x, carry), None)
        return model["head"](lax.scan(step, (jnp.zeros(3),) * 2, model["attend"](x, x, x))[0][0])

    with jax.numpy_rank_promotion("allow"):
        table = describe(
            lambda p: jax.vmap(lambda t: example(eqx.combine(p, rest), t))(TOKENS).sum(), params
        )
    assert not fallbacks(table), table
    details = [table.leaves[f"{name}/weight"].detail for name in ("token_embedder", "mix", "head")]
    assert details == ["embedding, 7 → 6", "convolution, 15 → 4", "dense, 3 → 2"]
    assert table.leaves["token_embedder/weight"].factors == "diagonal × dense"


def test_plain_trees_in_either_orientation():
    w1, b1, w2, b2 = shapes(w1=(4, 3), b1=(3,), w2=(5, 3), b2=(5,)).values()
    model = lambda w1, b1, w2, b2: jax.vmap(lambda x: w2 @ jnp.tanh(x @ w1 + b1) + b2)(X).sum()
    named = describe(lambda p: model(**p), {"w1": w1, "b1": b1, "w2": w2, "b2": b2})
    paired = describe(lambda p: model(*p[0], *p[1]), [(w1, b1), (w2, b2)])
    apart = describe(
        lambda p: model(p["a"][0], p["b"][0], p["a"][1], p["b"][1]), {"a": [w1, w2], "b": [b1, b2]}
    )
    assert len(named.preconditioned) == len(paired.preconditioned) == len(apart.preconditioned) == 4
    assert apart.leaves["b/1"].detail == "bias of a/1"
    assert named.state_bytes == paired.state_bytes < apart.state_bytes


def test_a_bias_joins_only_the_kernel_that_it_is_added_to():
    def loss(p):
        hidden = jnp.tanh(X @ p["kernel"]) + p["bias"][None]
        return (hidden @ p["w"] + p["b"][:, None]).sum()  # One entry an example, not an output.

    table = describe(loss, shapes(kernel=(4, 2), bias=(2,), w=(2, 2), b=(2,)))
    assert table.preconditioned == ["kernel", "w"]


@jax.custom_vjp
def fixed_point(kernel):
    return lax.while_loop(lambda x: x.sum() < 1, lambda x: x + 1, X @ kernel)


fixed_point.defvjp(lambda kernel: (fixed_point(kernel), None), lambda _, g: (X.T @ g,))

UNSUPPORTED = {
    "read by tanh": lambda k: X @ jnp.tanh(k),
    "`cond`": lambda k: lax.cond(k[0, 0] > 0, lambda: X @ k, lambda: X) @ k,
    "a custom derivative": fixed_point,
    "a scan's carry": lambda k: lax.scan(lambda k, x: (k / 2, x @ k), k, X)[1],
    "tied weights": lambda k: k[TOKENS] @ k.T,
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_forms_that_cannot_be_captured_learn_from_the_gradient_or_fall_back_visibly(reason):
    loss, params = lambda p: UNSUPPORTED[reason](p["kernel"]).sum(), shapes(kernel=(4, 4))
    ours = describe(loss, params).leaves["kernel"]
    assert ours.factors == "dense × dense"
    assert "from its gradient" in ours.detail
    assert reason in ours.detail
    step = lambda tx: jax.eval_shape(lambda p: tx.update(p, tx.init(p), p, value_fn=loss), params)
    with pytest.warns(UserWarning, match=f"kernel: .*{reason}"):
        step(kbfgs_jax.kbfgs_2021(0.1, 1.0))
    masked = kbfgs_jax.kbfgs_2021(0.1, 1.0, mask=False)
    assert fallbacks(describe(loss, params, masked)) == {"kernel": "left out by `mask`"}


def test_a_misleading_name_is_not_captured_until_its_layout_is_given():
    loss, params = lambda p: (X @ p["kernel"].T).sum(), shapes(kernel=(3, 4))
    assert "find_layouts" in describe(loss, params).leaves["kernel"].detail
    layouts = find_layouts(loss, params)
    assert layouts == {"kernel": Layout((1,), (0,))}
    exact = describe(loss, params, kbfgs_jax.kbfgs(layouts=layouts))
    assert exact.leaves["kernel"].detail == "dense, 4 → 3"


def test_scenario_7_groups_get_their_own_factors_or_a_reported_fallback():
    loss, params = linen(nn.Conv(6, (3, 3), feature_group_count=2), IMAGES)
    assert "2 groups share their factors" in describe(loss, params).leaves["kernel"].detail
    exact = describe(loss, params, kbfgs_jax.kbfgs(layouts=find_layouts(loss, params)))
    assert exact.leaves["kernel"].detail == "convolution, 2 of 18 → 3"


@pytest.mark.parametrize("tx", [kbfgs_jax.kbfgs(), kbfgs_jax.kbfgs_2020(0.3, 0.3)])
def test_a_vocabulary_gets_a_small_factor(tx):
    loss, params = linen(nn.Sequential([nn.Embed(200_000, 512), nn.Dense(200_000)]), TOKENS)
    table = describe(loss, params, optax.chain(optax.clip(1.0), tx))
    assert table.leaves["layers_0/embedding"].factors.startswith("diagonal")
    assert not table.leaves["layers_1/kernel"].factors.endswith("dense")
    assert table.param_bytes == 4 * (2 * 512 + 1) * 200_000
    assert table.param_bytes < table.state_bytes < 4 * table.param_bytes
    assert f"{table.state_bytes:,} bytes" in str(table)


@pytest.mark.parametrize(
    "layouts",
    [
        {"kernel": Layout((0,), (0,))},
        {"kernel": Layout((0,), (2,))},
        {"kernel": Layout((0,), (1,), 2)},
        {"kernel": 1},
        {"kernels": Layout((0,), (1,))},
    ],
)
def test_a_bad_layout_names_its_leaf(layouts):
    with pytest.raises(ValueError, match=r"`layouts` .* kernel"):
        kbfgs_jax.kbfgs(layouts=layouts).init(shapes(kernel=(4, 3)))


def test_a_loss_that_is_no_scalar_is_refused():
    with pytest.raises(TypeError, match="floating scalar"):
        describe(lambda p: (p["w"].sum(), 0), shapes(w=(2, 2)))


def test_a_loss_that_needs_hidden_leaves_gets_the_remedy():
    tx = optax.masked(kbfgs_jax.kbfgs(), {"w": True, "b": False}, mask_compatible_extra_args=False)
    with pytest.raises(ValueError, match="own `mask` argument"):
        describe(lambda p: (X @ p["w"] + p["b"]).sum(), shapes(w=(4, 2), b=(1, 2)), tx)


def test_a_learned_token_in_the_data_is_not_taken_for_the_kernel():
    example = lambda p, x: p["weight"] @ jnp.concatenate([p["token"], x[:, None]], axis=1)
    loss = lambda p: jax.vmap(lambda x: example(p, x))(X).sum()
    table = describe(loss, shapes(weight=(3, 4), token=(4, 2)))
    assert table.leaves["weight"].detail == "dense, 4 → 3"
    assert "read by dot_general" in table.leaves["token"].detail


def test_a_complex_leaf_is_refused_by_name():
    with pytest.raises(TypeError, match="store phase as two real leaves"):
        kbfgs_jax.kbfgs().init({"phase": np.ones(2, np.complex64)})


def two_layers(p, x):
    return (jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"]).sum()


def solve_ode(p):
    velocity = lambda x, _, p: jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"]
    return odeint(velocity, X[0], jnp.arange(2.0), p).sum()


INDIRECT = {
    "nested grad": lambda p, x: jax.grad(lambda x: jax.grad(two_layers, 1)(p, x).sum())(x).sum(),
    "forward mode": lambda p, x: jax.jvp(lambda x: two_layers(p, x), (x,), (x,))[1],
    "hessian": lambda p, x: jax.hessian(two_layers, 1)(p, x).sum(),
    "merged LoRA": lambda p, x: (x @ (np.eye(4, dtype="f") + p["w1"] @ p["w2"])).sum(),
    "weight norm": lambda p, x: two_layers(p | {"w1": p["w1"] / jnp.linalg.norm(p["w1"])}, x),
    "ODE solver": lambda p, _: solve_ode(p),
    "remat": jax.checkpoint(two_layers),
}


@pytest.mark.parametrize("form", INDIRECT)
def test_every_kernel_has_factors_however_it_is_used(form):
    loss = lambda p: jax.vmap(INDIRECT[form], (None, 0))(p, X).sum()
    table = describe(loss, shapes(w1=(4, 3), b1=(3,), w2=(3, 4)))
    assert table.leaves["w1"].factors == table.leaves["w2"].factors == "dense × dense"
    if form not in ("merged LoRA", "ODE solver"):
        assert table.leaves["b1"].detail == "bias of w1"


def test_each_part_of_a_partition_is_described():
    params, labels = shapes(w1=(4, 4), w2=(4, 4)), {"w1": "a", "w2": "b"}
    tx = optax.partition({"b": kbfgs_jax.kbfgs(memory=2), "a": kbfgs_jax.kbfgs()}, labels)
    table = describe(lambda p: sum((X @ w).sum() for w in jax.tree.leaves(p)), params, tx)
    assert [x.factors for x in table.leaves.values()] == ["dense × dense", "dense × limited"]
