"""Small batches, threads and widened convolutions on one CPU must change no value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import landscape_jax as lj
from _lossax import jaxpr
from _lossax.jaxpr.traced import trace
from landscape_jax._src.curvature.hessian import Hessian
from landscape_jax._src.evaluation import sizing
from landscape_jax._src.evaluation.convolutions import bind_for_cpu
from landscape_jax._src.evaluation.means import is_mean_over_examples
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


def convolve(x, kernel, strides=(1, 1), padding="SAME", **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=numbers, **options
    )


def network(kernels, x):
    x = nn.max_pool(jnp.tanh(convolve(x, kernels[0])), (2, 2), (2, 2))
    return convolve(x, kernels[1]).mean((1, 2))


MEANS = {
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
    "product of means": lambda z, y: z.mean() * z.mean(),
}


@pytest.mark.parametrize("name", MEANS | NOT_MEANS)
def test_only_true_means_may_be_split(name):
    head = (MEANS | NOT_MEANS)[name]
    fn = lambda kernels, batch: head(network(kernels, batch[0]), batch[1])
    whole, part = (trace(fn, KERNELS, examples(n, (8, 8, 2)))[0].program for n in (12, 4))
    assert is_mean_over_examples(whole, 12, part, 4) == (name in MEANS)


@pytest.mark.parametrize(("head", "split"), [(cross_entropy, True), (NOT_MEANS["root"], False)])
def test_a_convolutional_surface_on_one_cpu_equals_a_plain_loop(head, split, monkeypatch):
    monkeypatch.setattr(sizing, "_CACHE_BYTES", 2048)
    loss_fn = lambda kernels, batch: head(network(kernels, batch[0]), batch[1])
    plane, data = lj.random_plane(KEY, KERNELS, num=(13, 11)), examples(24, (8, 8, 2))
    surface = lj.evaluate(loss_fn, plane, data, devices=jax.devices("cpu")[:1])
    assert (surface.settings["batch_size"] is not None) == split
    with compilations() as seen:
        lj.evaluate(loss_fn, plane, data, devices=jax.devices("cpu")[:1])
    assert not seen
    close(surface["loss"], loop(loss_fn, plane, data))


@pytest.mark.parametrize(("head", "size"), [(cross_entropy, 1000), (NOT_MEANS["root"], None)])
def test_a_dense_surface_on_many_examples_equals_a_plain_loop(head, size, monkeypatch):
    monkeypatch.setattr(sizing, "_CACHE_BYTES", 2048)
    loss_fn = lambda kernel, batch: head(jnp.tanh(batch[0] @ kernel), batch[1])
    plane, data = lj.random_plane(KEY, normal(0, 9, 3), num=3), examples(3000)
    surface = lj.evaluate(loss_fn, plane, data)
    assert surface.settings["batch_size"] == size or jax.default_backend() != "cpu"
    close(surface["loss"], loop(loss_fn, plane, data))


@pytest.mark.parametrize(("head", "batches"), [(cross_entropy, 3), (NOT_MEANS["root"], 1)])
def test_a_hessian_split_for_the_cache_equals_the_dense_one(head, batches, monkeypatch):
    monkeypatch.setattr(sizing, "_CACHE_BYTES", 2048)
    loss_fn = lambda kernel, batch: head(jnp.tanh(batch[0] @ kernel), batch[1])
    kernel, data, vector = normal(0, 9, 3), examples(3000), normal(1, 27)
    hessian = Hessian(loss_fn, kernel, data, {})
    dense = jax.jit(jax.hessian(loss_fn))(kernel, data).reshape(27, 27)
    for _ in range(2):  # The second product reuses the passes.
        close(hessian(vector), dense @ vector)
    assert len(hessian._kept) == batches or jax.default_backend() != "cpu"


def test_threads_keep_the_callers_precision():
    with jax.enable_x64(True):
        ends = np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 1), 1 + 3e-12)
        loss_fn = lambda kernel: convolve(jnp.ones((1, 1, 1, 1)), kernel**2).sum() - 1
        surface = lj.evaluate(loss_fn, lj.line(*ends, num=4), devices=jax.devices("cpu")[:1])
    np.testing.assert_allclose(surface["loss"], [0, 2e-12, 4e-12, 6e-12], rtol=1e-3)


@pytest.mark.parametrize(
    ("width", "kernel", "options"),
    [
        (8, (3, 3, 2, 4), {}),
        (12, (2, 5, 2, 16), {"strides": (1, 2)}),
        (15, (3, 3, 2, 3), {"strides": (2, 3), "padding": ((0, 2), (-1, 1))}),
        (14, (1, 2, 2, 3), {"strides": (2, 3), "padding": "VALID"}),
        (8, (3, 3, 2, 4), {"rhs_dilation": (2, 2)}),
        (8, (3, 3, 1, 4), {"feature_group_count": 2}),
    ],
)
def test_a_widened_convolution_equals_the_plain_one(width, kernel, options):
    operands = normal(0, 2, 5, width, 2), normal(1, *kernel)
    program, _ = jaxpr.trace(lambda x, k: convolve(x, k, **options), *operands)
    both = jax.jit(lambda *xs: [jaxpr.run(program, xs, b)[0] for b in (bind_for_cpu, jaxpr.bind)])
    close(*both(*operands))
