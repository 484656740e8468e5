"""Small problems and NumPy references for the lab_jax tests."""

import functools

import jax
import numpy as np
import optax

import lab_jax

RULES = {
    "binary": lab_jax.binary,
    "unscaled": functools.partial(lab_jax.binary, scaled=False),
    "twn": lab_jax.twn,
    "ternary": lab_jax.ternary,
    "approximate": functools.partial(lab_jax.ternary, exact=False),
    "two_scales": functools.partial(lab_jax.ternary, two_scales=True),
    "linear": functools.partial(lab_jax.multibit, 3, block_size=None),
    "normal": functools.partial(lab_jax.multibit, 2, "normal", block_size=None),
    "log": functools.partial(lab_jax.multibit, 3, "log"),
}
LEVELS = {
    "binary": 2,
    "unscaled": 2,
    "linear": 7,
    "log": 7,
    "normal": 4,
}  # The others have three.


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def noise_like(tree, seed):
    """Gradients whose size varies widely, so that the curvature is far from constant."""

    def draw(leaf):
        sizes = np.exp(normal(*leaf.shape, seed=999))
        return (sizes * normal(*leaf.shape, seed=seed + 1)).astype(leaf.dtype)

    return jax.tree.map(draw, tree)


def stepper(tx):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def start(tx, params):
    return jax.jit(functools.partial(lab_jax.init, tx))(params)


def train(tx, params, steps):
    """Returns the parameters and the state after some steps on fixed random gradients."""
    step, (params, state) = stepper(tx), start(tx, params)
    for index in range(steps):
        params, state = step(params, state, noise_like(params, index))
    return params, state


def error(q, w, d):
    """The objective of every loss-aware rule, in float64."""
    return np.sum(np.float64(d) * (np.float64(q) - np.float64(w)) ** 2)


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes()
