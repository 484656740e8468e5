"""The inverse Hessians, against dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from _lossax.replicas import Replicas
from kbfgs_jax._src.full_batch.inverses import _FACTOR_DAMPING, Dense, Limited


def positive_definite(random, size):
    root = random.normal(size=(size, size))
    return root @ root.T + 0.1 * np.eye(size)


@pytest.mark.parametrize("seed", range(8))
def test_dense_update_inverts_the_broyden_update_of_the_hessian(seed):
    random = np.random.default_rng(seed)
    B, s = positive_definite(random, 5) * 10.0 ** (seed % 3 - 1), random.normal(size=5)
    y, H = positive_definite(random, 5) @ s, np.linalg.inv(B)
    sy, sBs = s @ y, s @ B @ s
    b, h = sBs / sy, y @ H @ y / sy
    a = b * h - 1
    least = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((least - 1) / a, min(1 / least, (1 - b) / b))
    root = (1 + a * theta) ** (-1 / 4)
    tau = (
        min(1, 1 / b) * min(root, 1 / theta)
        if theta > 0
        else min(min(1, 1 / b) * root, 1 + a * theta)
    )
    w = y / sy - B @ s / sBs
    new = (
        tau * (B - np.outer(B @ s, B @ s) / sBs + theta * sBs * np.outer(w, w))
        + np.outer(y, y) / sy
    )

    updated = jax.jit(Dense.update)(Dense(H), s, y, sBs, False).matrix
    np.testing.assert_allclose(updated @ new, np.eye(5), atol=1e-8)
    np.testing.assert_allclose(updated @ y, s)
    assert np.linalg.eigvalsh(updated).min() > 0


def test_limited_memory_is_bfgs_from_the_kronecker_factors():
    random = np.random.default_rng(0)
    leaves = [jnp.asarray(random.normal(size=shape)) for shape in [(3, 2), (2,)]]
    x, hessian = random.normal(size=(7, 3)), positive_definite(random, 8)
    pairs = [(s, hessian @ s) for s in random.normal(size=(4, 8))]
    g = random.normal(size=8)

    @jax.jit
    def times(leaves):
        loss = lambda p: jnp.sin(x @ p[0] + p[1][None]).sum()
        inverse = Limited.empty(leaves, 3, g.dtype).refresh(loss, leaves, Replicas(()))
        for k, (s, y) in enumerate(pairs):
            inverse = inverse.update(s, y, 0.0, k == 0)
        return inverse.times(jnp.asarray(g), leaves)

    def factor(u, v):
        moment = (u.T * (v**2).sum(1)) @ u
        return np.linalg.inv(moment / np.trace(moment) + _FACTOR_DAMPING * np.eye(len(moment)))

    outputs, H = np.cos(x @ np.array(leaves[0]) + np.array(leaves[1])), np.eye(8)
    H[:6, :6] = np.kron(factor(x, outputs), factor(outputs, x))
    s, y = pairs[-1]
    H *= s @ y / (y @ H @ y)
    for s, y in pairs[1:]:
        V = np.eye(8) - np.outer(y, s) / (s @ y)
        H = V.T @ H @ V + np.outer(s, s) / (s @ y)
    np.testing.assert_allclose(times(leaves), H @ g)
