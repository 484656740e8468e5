"""`with_packed` equals the model on unpacked weights, and unpacks no more than it must."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lab_jax
from lab_jax._src.export import running
from tests.lab_jax import helpers
from tests.lab_jax.helpers import normal

X, TOKENS = normal(2, 40, seed=1), np.array([[3, -1], [0, 99]])
SHAPES = {
    "dense": {"kernel": (40, 6)},
    "fc.weight": (6, 40),
    "embedding": (9, 40),
    "layers": {"kernel": (2, 40, 40), "bias": (2, 40)},
    "query": {"kernel": (40, 2, 3), "bias": (2, 3)},
    "out": {"kernel": (2, 20, 5), "bias": (5,)},
}


@pytest.fixture(scope="module")
def packed():
    params = jax.tree.map(lambda s: normal(*s) / 6, SHAPES, is_leaf=lambda s: isinstance(s, tuple))
    mask = lab_jax.default_mask(params, embeddings=True)
    tx = lab_jax.lab(0.1, quantizer=lab_jax.binary(block_size=32), mask=mask)
    return lab_jax.pack(*helpers.start(tx, params))


def layer(x, w):
    return jnp.tanh(x @ w)


def repeated(p):
    body = lambda c: (c[0] + 1, layer(c[1], p["layers"]["kernel"][c[0]]))
    return lax.while_loop(lambda c: c[0] < 2, body, (0, X))[1]


ON_BITS = {
    "product": lambda p: X @ p["dense"]["kernel"],
    "transposed": lambda p: X @ p["fc.weight"].T,
    "kernel on the left": lambda p: p["fc.weight"] @ X.T,
    "cast": lambda p: jax.jit(jnp.dot)(X, p["dense"]["kernel"].astype(jnp.bfloat16)),
    "to heads": lambda p: jnp.einsum("bi,ihk->bkh", X, p["query"]["kernel"]),
    "from heads": lambda p: jnp.einsum("bkh,hko->bo", X.reshape(2, 20, 2), p["out"]["kernel"]),
    "tied": lambda p: p["embedding"][TOKENS] @ p["embedding"].T,
    "out of range": lambda p: nn.Embed(9, 40).apply({"params": p}, TOKENS),
    "scan": lambda p: lax.scan(
        jax.checkpoint(lambda x, w: (layer(x, w), x @ p["dense"]["kernel"])),
        X,
        p["layers"]["kernel"],
        reverse=True,
    ),
    "loop in Python": lambda p: [layer(X, w) for w in p["layers"]["kernel"]],
    "index": lambda p: layer(X, p["layers"]["kernel"][1]),
    "while": repeated,
    "cond": lambda p: lax.cond(X[0, 0] > 9, lambda: X[:, :6], lambda: X @ p["dense"]["kernel"]),
    "gradient": lambda p: jax.jvp(lambda x: layer(x, p["dense"]["kernel"]), (X,), (X,)),
}
UNPACKING = {
    "the other way": lambda p: X[:, :6] @ p["fc.weight"],
    "fused": lambda p: [X @ w for w in jnp.split(p["dense"]["kernel"], 2, 1)],
    "convolution": lambda p: nn.Conv(5, (2,)).apply({"params": p["out"]}, X.reshape(1, 4, 20)),
    "experts": lambda p: jnp.einsum("ei,eio->eo", X, p["layers"]["kernel"]),
    "columns": lambda p: p["embedding"][:, TOKENS % 9],
    "returned": lambda p: p["fc.weight"].T,
}


@pytest.mark.parametrize("name", ON_BITS | UNPACKING)
def test_a_model_runs_unchanged(name, packed, monkeypatch):
    model = (ON_BITS | UNPACKING)[name]
    expected = jax.jit(model)(lab_jax.unpack(packed))
    if name in ON_BITS:
        monkeypatch.setattr(running, "decode", None)
    result = jax.jit(lab_jax.with_packed(model))(packed)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), result, expected)


@pytest.mark.parametrize("batch", [1, 16])
def test_no_float_copy_of_the_model_is_made(batch):
    tx = lab_jax.lab(0.1, quantizer=lab_jax.ternary(exact=False, block_size=32))
    kernel = lab_jax.pack(*helpers.start(tx, normal(128, 128)))
    model = lambda kernels, x: functools.reduce(layer, kernels, x)
    compiled = jax.jit(lab_jax.with_packed(model)).lower([kernel] * 8, normal(batch, 128)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 128 * 128 * 4


def test_other_arguments_pass_as_they_are(packed):
    model = lambda x, *, p, mode: X @ p["dense"]["kernel"] * {"double": 2}[mode] * x
    result = lab_jax.with_packed(model)(0.5, p=packed, mode="double")
    np.testing.assert_allclose(result, X @ lab_jax.unpack(packed)["dense"]["kernel"], atol=1e-5)
