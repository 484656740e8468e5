"""Small models, and the plain loop that every fast path must equal."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

KEY = jax.random.key(0)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def mlp(seed, widths=(9, 6, 3)):
    return {
        f"layer_{i}": {
            "kernel": normal([seed, i, 0], m, n) / np.float32(np.sqrt(m)),
            "bias": normal([seed, i, 1], n) / 4,
        }
        for i, (m, n) in enumerate(itertools.pairwise(widths))
    }


def logits(params, x):
    for i in range(len(params)):
        layer = params[f"layer_{i}"]
        x = (jnp.tanh(x) if i else x) @ layer["kernel"] + layer["bias"][None]
    return x


def cross_entropy(outputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(outputs, labels).mean()


def loss(params, batch):
    return cross_entropy(logits(params, batch[0]), batch[1])


def examples(count=10, shape=(9,), seed=99):
    return normal(seed, count, *shape), np.arange(count, dtype=np.int32) % 3


def randomized(tree, seed):
    """Fills a tree of shapes with random values, positive for variances."""
    counter = itertools.count()

    def fill(path, leaf):
        values = normal([seed, next(counter)], *leaf.shape) / 2
        return np.abs(values) + 0.5 if "'var'" in jax.tree_util.keystr(path) else values

    return jax.tree.map_with_path(fill, tree)


def linen_variables(model, x, seed):
    return randomized(jax.eval_shape(model.init, KEY, x), seed)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


def loop(loss_fn, projection, data):
    at = jax.jit(loss_fn)
    values = [at(projection.params_at(*p), data) for p in itertools.product(*projection.axes)]
    return np.reshape(values, projection.shape)


def close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that JAX lowers or compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
