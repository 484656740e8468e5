"""Splitting the data, and running points on several threads, must change no value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import landscape_jax as lj
from _lossax.jaxpr.traced import trace
from landscape_jax._src.evaluation import sizing
from landscape_jax._src.evaluation.means import Pass, is_mean_over_examples
from tests.landscape_jax.helpers import (
    KEY,
    close,
    compilations,
    cross_entropy,
    examples,
    loop,
    normal,
)

KERNELS = [normal(0, 3, 3, 2, 2) / 3, normal(1, 3, 3, 2, 3) / 3]


def convolve(x, kernel):
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)


def network(kernels, x):
    x = nn.max_pool(jnp.tanh(convolve(x, kernels[0])), (2, 2), (2, 2))
    return convolve(x, kernels[1]).mean((1, 2))


def recurrent(z, step):
    """Three steps, with the examples on the second axis, from a state of zeros."""
    return jax.lax.scan(step, (jnp.zeros_like(z), 0.0), jnp.stack([z, 2 * z, z**2]))[0]


def attention(z, y):
    tokens = (z[:, :, None] * jnp.ones((1, 1, 4))).reshape(len(z), 3, 2, 2)
    return jax.nn.dot_product_attention(tokens, tokens, tokens, is_causal=True)[:, -1].mean()


MEANS = {
    "attention": attention,
    "embedding": lambda z, y: (z * jnp.asarray(KERNELS[1][0, :, 0])[y]).reshape(-1).mean(),
    "transposed": lambda z, y: (KERNELS[1][0, 0] @ z.T).mean(),
    "recurrent": lambda z, y: recurrent(z, lambda c, x: ((jnp.tanh(c[0] + x), 0.0), None))[
        0
    ].mean(),
    "mean of each step": lambda z, y: recurrent(z, lambda c, x: ((x, c[1] + x.mean()), None))[1],
    "sum over the count": lambda z, y: 2 * z.sum(0).sum() / len(z),
    "bfloat16": lambda z, y: z.astype(jnp.bfloat16).mean(),
    "cross-entropy": cross_entropy,
    "accuracy": lambda z, y: (z.argmax(-1) == y).mean(),
    "with a penalty": lambda z, y: 2 * (z**2).mean() + jnp.square(KERNELS[0]).sum(),
}
NOT_MEANS = {
    "sum": lambda z, y: z.sum(),
    "sum over a fixed count": lambda z, y: z.sum() / 12,
    "root": lambda z, y: jnp.sqrt((z**2).mean()),
    "maximum": lambda z, y: z.max(),
    "batch norm": lambda z, y: cross_entropy(z - z.mean(0, keepdims=True), y),
    "pairs": lambda z, y: (z @ z.T).mean(),
    "neighbours": lambda z, y: (z * jnp.roll(z, 1, axis=0)).mean(),
    "running sum": lambda z, y: jnp.cumsum(z, axis=0).mean(),
    "other rows": lambda z, y: z[y].mean(),
    "position": lambda z, y: (z[:, 0] * jnp.arange(len(z))).mean(),
    "noise": lambda z, y: (z * jax.random.normal(KEY, z.shape)).mean(),
    "penalty over the count": lambda z, y: z.mean() + 1 / len(z),
    "masked": lambda z, y: (z[:, 0] * (y > 0)).sum() / (y > 0).sum(),
    "NumPy weights": lambda z, y: (z[:, 0] * np.linspace(0, 2, len(z), dtype="f")).mean(),
    "NumPy count": lambda z, y: (z * np.full((1, 3), len(z), "f")).mean(),
    "offset sum": lambda z, y: (z.sum() + 1) / len(z),
    "two at a time": lambda z, y: z.reshape(-1, 2, 3).max(1).mean(),
    "halves": lambda z, y: (z[: len(z) // 2] * z[len(z) // 2 :]).mean(),
    "samples": lambda z, y: z.mean() + jax.random.normal(KEY, z.shape).mean(),
    "sum of each step": lambda z, y: recurrent(z, lambda c, x: ((x, c[1] + x.sum()), None))[1],
    "squared in a loop": lambda z, y: recurrent(z, lambda c, x: ((x, c[1] ** 2 + x.mean()), None))[
        1
    ],
    "loop over examples": lambda z, y: jax.lax.scan(lambda c, x: (c + x, c), z[0] * 0, z)[1].mean(),
    "product of means": lambda z, y: z.mean() * z.mean(),
}


@pytest.mark.parametrize("name", MEANS | NOT_MEANS)
def test_only_true_means_may_be_split(name):
    fn = lambda batch, kernel: (MEANS | NOT_MEANS)[name](batch[0] @ kernel, batch[1])
    traces = {n: trace(fn, examples(n), normal(0, 9, 3)) for n in (12, 4)}
    passes = (Pass(traced.program, consts, n) for n, (traced, consts) in traces.items())
    assert is_mean_over_examples(*passes, 2) == (name in MEANS)


@pytest.mark.parametrize("name", ["cross-entropy", "recurrent", "sum", "masked", "pairs"])
def test_large_data_gives_the_value_on_the_whole_of_it(name, monkeypatch):
    monkeypatch.setattr(sizing, "_PASS_BYTES", 400)
    loss_fn = lambda kernel, batch: (MEANS | NOT_MEANS)[name](batch[0] @ kernel, batch[1])
    line, data = lj.line(normal(0, 9, 3), normal(1, 9, 3), num=3), examples(24)
    surface = lj.evaluate(loss_fn, line, data, devices=jax.devices()[:1])
    assert (surface.settings["batch_size"] is not None) == (name in MEANS)
    close(surface["loss"], loop(loss_fn, line, data))


def test_a_loss_that_can_neither_be_split_nor_fit_asks_for_a_batch_size():
    pairs, line = lambda w, x: jnp.tanh(w * x @ x.T).mean(), lj.line(0.0, 1.0, num=2)
    with pytest.raises(ValueError, match=r"needs about \S+ GB.*`batch_size`"):
        lj.evaluate(pairs, line, np.ones((2_000_000, 1), "f"))


def test_sparse_data_becomes_dense_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(sizing, "_PASS_BYTES", 4000)
    sizes, toarray = [], scipy.sparse.csr_array.toarray
    spy = lambda rows: sizes.append(rows.shape[0]) or toarray(rows)
    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", spy)
    data = scipy.sparse.eye_array(100, dtype="f", format="coo")
    close(
        lj.evaluate(lambda w, x: (w * x).mean(), lj.line(0.0, 1.0, num=2), data)["loss"], [0, 0.01]
    )
    assert max(sizes) <= 10


def test_a_convolutional_surface_on_one_cpu_equals_a_plain_loop(monkeypatch):
    monkeypatch.setattr(sizing, "_PASS_BYTES", 20_000)
    loss_fn = lambda kernels, batch: cross_entropy(network(kernels, batch[0]), batch[1])
    plane, data = lj.random_plane(KEY, KERNELS, num=(13, 11)), examples(24, (8, 8, 2))
    surface = lj.evaluate(loss_fn, plane, data, devices=jax.devices("cpu")[:1])
    assert surface.settings["batch_size"] < 24
    with compilations() as seen:
        lj.evaluate(loss_fn, plane, data, devices=jax.devices("cpu")[:1])
    assert not seen
    close(surface["loss"], loop(loss_fn, plane, data))


def test_threads_keep_the_callers_precision():
    with jax.enable_x64(True):
        ends = np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 1), 1 + 3e-12)
        loss_fn = lambda kernel: convolve(jnp.ones((1, 1, 1, 1)), kernel**2).sum() - 1
        surface = lj.evaluate(loss_fn, lj.line(*ends, num=4), devices=jax.devices("cpu")[:1])
    np.testing.assert_allclose(surface["loss"], [0, 2e-12, 4e-12, 6e-12], rtol=1e-3)
