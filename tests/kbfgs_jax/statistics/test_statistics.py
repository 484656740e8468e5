"""Each kind of layer against its explicit patch matrix, which we read off the layer's Jacobian."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from kbfgs_jax import Layout
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.slots import Slots
from tests.kbfgs_jax.helpers import normal

BATCH = 4


def convolution(shape, numbers, strides, padding, **options):
    """A convolution whose result we move to (examples, positions..., outputs)."""

    def layer(kernel):
        x = normal(*shape)
        z = lax.conv_general_dilated(
            x, kernel, strides, padding, dimension_numbers=numbers, **options
        )
        return jnp.moveaxis(z, (numbers[2].index("N"), numbers[2].index("C")), (0, -1))

    return layer


def recurrent(kernel):
    return lax.scan(lambda _, x: (None, x @ kernel), None, normal(3, BATCH, 5))[1].swapaxes(0, 1)


@jax.custom_vjp
def custom_product(x, kernel):
    return x @ kernel


custom_product.defvjp(lambda x, k: (x @ k, (x, k)), lambda r, g: (g @ r[1].T, r[0].T @ g))

X, NHWC = normal(BATCH, 5), ("NHWC", "HWIO", "NHWC")
TOKENS = np.array([[0, 2], [2, 4], [1, 2], [0, 0]])
LAST = lambda ndim: Layout(tuple(range(ndim - 1)), (ndim - 1,))
# Name: the kernel's shape, its layout, and the layer, whose result is (examples, ..., outputs).
KINDS = {
    "dense": ((5, 3), LAST(2), lambda k: X @ k),
    "leading axes": ((5, 3), LAST(2), lambda k: normal(BATCH, 2, 3, 5) @ k),
    "kernel on the left": ((3, 5), Layout((1,), (0,)), lambda k: jax.vmap(lambda x: k @ x)(X)),
    "transposed": ((3, 5), Layout((1,), (0,)), lambda k: X @ k.T),
    "heads out": (
        (5, 2, 3),
        Layout((0,), (1, 2)),
        lambda k: jnp.einsum("bi,ihd->bhd", X, k).reshape(BATCH, 6),
    ),
    "heads in": (
        (2, 3, 4),
        LAST(3),
        lambda k: jnp.einsum("btdh,hdo->bto", normal(BATCH, 2, 3, 2), k),
    ),
    "reshaped": (
        (5, 6),
        LAST(2),
        lambda k: jnp.einsum("bi,ihd->bhd", X, k.reshape(5, 2, 3)).reshape(BATCH, 6),
    ),
    "concatenated": ((5, 3), LAST(2), lambda k: (X @ jnp.concatenate([normal(5, 2), k], 1))[:, 2:]),
    "concatenated inputs": (
        (3, 2),
        LAST(2),
        lambda k: X @ jnp.concatenate([k[::-1], normal(2, 2)]),
    ),
    "split": (
        (5, 4),
        LAST(2),
        lambda k: jnp.concatenate([X @ part for part in jnp.split(k, 2, 1)], 1),
    ),
    "shifted": ((5, 3), LAST(2), lambda k: X @ (k + lax.stop_gradient(jnp.sign(k) - k))),
    "called twice": (
        (5, 3),
        LAST(2),
        lambda k: jnp.stack([X @ k, normal(BATCH, 5, seed=1) @ k], 1),
    ),
    "scan": ((5, 3), LAST(2), recurrent),
    "jit and remat": ((5, 3), LAST(2), jax.checkpoint(jax.jit(lambda k: X @ k))),
    "custom derivative": ((5, 3), LAST(2), lambda k: custom_product(X, k)),
    "embedding": ((6, 3), LAST(2), lambda k: jnp.take(k, TOKENS, axis=0)),
    "mapped embedding": ((6, 3), LAST(2), lambda k: jax.vmap(jax.vmap(lambda t: k[t]))(TOKENS)),
    "1-D causal": (
        (3, 2, 3),
        LAST(3),
        convolution((BATCH, 6, 2), ("NWC", "WIO", "NWC"), (1,), [(2, 0)]),
    ),
    "even kernel, stride": (
        (2, 4, 2, 3),
        LAST(4),
        convolution((BATCH, 5, 6, 2), NHWC, (2, 1), "SAME"),
    ),
    "dilated, cropped": (
        (2, 2, 2, 3),
        LAST(4),
        convolution((BATCH, 7, 6, 2), NHWC, (1, 2), [(-1, 1), (0, 2)], rhs_dilation=(2, 3)),
    ),
    "3-D, channels first": (
        (3, 2, 2, 1, 2),
        Layout((1, 2, 3, 4), (0,)),
        convolution((BATCH, 2, 3, 2, 3), ("NCDHW", "OIDHW", "NCDHW"), (1, 1, 1), "VALID"),
    ),
    "transposed convolution": (
        (3, 2, 3, 2),
        Layout((0, 1, 3), (2,)),
        lambda k: lax.conv_transpose(
            normal(BATCH, 2, 3, 2), k, (2, 2), "SAME", transpose_kernel=True
        ),
    ),
}


def measure(loss, params, layout):
    """Returns the statistics of the only stack, without its padding."""

    @jax.jit
    def run(params):
        network = Network(loss, params, Slots(params, layouts={"kernel": layout}))
        ((name, probe),) = network.statistics().items()
        n, k = int(probe.inputs[0, 0]), int(probe.outputs[0, 0])
        vectors = normal(len(probe.positions), network.blocks[name].inputs)
        return {
            "vectors": vectors[:, :n],
            "positions": probe.positions[:, 0],
            "mean": probe.input_mean()[:, :n],
            "action": probe.action(vectors)[:, :n],
            "row action": probe.input_rows().action(vectors)[:, :n],
            "diagonal": probe.diagonal()[:, :n],
            "gram": probe.gram()[:, :n, :n],
            "gradient": probe.output_gradient()[:, :k],
            "gradient gram": probe.output_rows().gram()[:, :k, :k],
        }

    return jax.device_get(run(params))


def check(found, member, a, g):
    """Compares with explicit rows a and g, each of shape (examples, positions, size)."""
    examples, positions, _ = a.shape
    a, g = (np.asarray(x, float).reshape(examples * positions, -1) for x in (a, g))
    gram, vector = a.T @ a / examples, found["vectors"][member]
    expected = {
        "vectors": vector,
        "positions": positions,
        "mean": a.mean(0),
        "action": gram @ vector,
        "row action": gram @ vector,
        "diagonal": np.diag(gram),
        "gram": gram,
        "gradient": g.mean(0),
        "gradient gram": g.T @ g / len(g),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(found[name][member], value, rtol=1e-4, atol=1e-4, err_msg=name)


def head(z):
    return jnp.sum(jnp.sin(z)) / BATCH


def jacobian_rows(layer, kernel, layout, member=0, output=0):
    """An output's derivative by its own column of the kernel is the patch; cos z is g."""

    @jax.jit
    def run(kernel):
        z = layer(kernel)
        jacobian = jax.jacrev(lambda k: layer(k)[..., output].ravel())(kernel)
        return jax.vmap(layout.to_matrices)(jacobian)[:, member, :, 0], jnp.cos(z)

    a, g = jax.device_get(run(kernel))
    return a.reshape(BATCH, -1, a.shape[-1]), g.reshape(BATCH, -1, g.shape[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_statistics_equal_the_patch_matrix(kind):
    shape, layout, layer = KINDS[kind]
    kernel = normal(*shape)
    found = measure(lambda p: head(layer(p["kernel"])), {"kernel": kernel}, layout)
    a, g = jacobian_rows(layer, kernel, layout)
    if kind == "split":  # The two halves are separate products, so G has no terms between them.
        found["gradient gram"] = found["gradient gram"] + (g[:, 0].T @ g[:, 0] / BATCH) * np.kron(
            1 - np.eye(2), np.ones((2, 2))
        )
    check(found, 0, a, g)


def test_a_bias_appends_a_one_and_its_gradient_is_divided_by_the_positions():
    shape, layout, layer = KINDS["even kernel, stride"]
    params = {"kernel": normal(*shape), "bias": normal(3)}
    biased = lambda kernel, bias=params["bias"]: layer(kernel) + bias.reshape(1, 1, 1, 3)
    loss = lambda p: head(biased(p["kernel"], p["bias"]))
    found = measure(loss, params, layout)
    a, g = jacobian_rows(biased, params["kernel"], layout)
    check(found, 0, np.concatenate([a, np.ones_like(a[..., :1])], -1), g)
    assert found["gram"][0, -1, -1] == pytest.approx(18)
    chex.assert_trees_all_close(
        found["gradient"][0], jax.jit(jax.grad(loss))(params)["bias"] / 18, atol=1e-6
    )


@pytest.mark.parametrize("groups", [2, 4])
def test_each_group_of_a_convolution_has_its_own_statistics(groups):
    layer = convolution((BATCH, 4, 3, 4), NHWC, (1, 1), "SAME", feature_group_count=groups)
    kernel, layout = normal(2, 2, 4 // groups, 4), Layout((0, 1, 2), (3,), groups)
    found = measure(lambda p: head(layer(p["kernel"])), {"kernel": kernel}, layout)
    width = 4 // groups
    for group in (0, groups - 1):
        a, g = jacobian_rows(layer, kernel, layout, group, group * width)
        check(found, group, a, g[..., group * width : (group + 1) * width])


STACKS = {
    "scan": lambda k, x: lax.scan(lambda _, kx: (None, kx[1] @ kx[0]), None, (k, x), reverse=True)[
        1
    ],
    "python loop": lambda k, x: jnp.stack([x[i] @ k[i] for i in range(3)]),
    "experts": lambda k, x: jnp.einsum("ebi,eio->ebo", x, k),
}


@pytest.mark.parametrize("stacked", STACKS.values(), ids=STACKS)
def test_each_stacked_layer_has_its_own_statistics(stacked):
    kernel, x = normal(3, 5, 2), normal(3, BATCH, 5)
    found = measure(lambda p: head(stacked(p["kernel"], x)), {"kernel": kernel}, Layout((1,), (2,)))
    for i in range(3):
        check(found, i, x[i][:, None], np.cos(np.asarray(x)[i] @ np.asarray(kernel)[i])[:, None])


@pytest.mark.parametrize("kind", ["dense", "scan", "even kernel, stride", "embedding"])
def test_sampled_rows_are_true_rows_with_the_right_weight(kind):
    shape, layout, layer = KINDS[kind]
    kernel = normal(*shape)
    a, g = jacobian_rows(layer, kernel, layout)
    limit = a.shape[0] * a.shape[1] // 2

    @jax.jit
    def sample(params):
        network = Network(
            lambda p: head(layer(p["kernel"])), params, Slots(params, layouts={"kernel": layout})
        )
        (probe,) = network.statistics().values()
        return probe.input_rows(limit).local[0], probe.output_rows(limit).local[0]

    stride = {"dense": 2, "scan": 2, "even kernel, stride": 5, "embedding": 3}[kind]
    chosen = np.arange(a.shape[0] * a.shape[1]).reshape(a.shape[:2]) % stride == 0
    if kind == "scan":
        chosen = np.subtract.outer(np.arange(BATCH), np.arange(3)) % stride == 0
    for rows, whole, count in zip(
        sample({"kernel": kernel}), (a, g), (BATCH, chosen.size), strict=True
    ):
        rows = np.asarray(rows)[:, : whole.shape[-1]]
        assert len(rows) <= limit
        np.testing.assert_allclose(
            rows.T @ rows, whole[chosen].T @ whole[chosen] * stride / count, atol=1e-4
        )
