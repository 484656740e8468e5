"""Stock Flax models train unchanged, with every kernel preconditioned."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kbfgs_jax
from benchmarks.models import networks
from tests.kbfgs_jax.helpers import make_step

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(16, 6, 6, 2)).astype(np.float32), RANDOM.integers(3, size=16)
TOKENS = RANDOM.integers(5, size=(16, 4))
MODELS = {
    "CNN with batch normalization": (networks.CNN((8,), 3), IMAGES),
    "ResNet": (networks.ResNet(4, 3, blocks=(1,)), IMAGES),
    "transformer": (networks.Transformer(5, 8, 1, heads=2), (TOKENS, (TOKENS + 1) % 5)),
    "LSTM": (networks.LSTM(5, 8, 8), (TOKENS, (TOKENS + 1) % 5)),
}


@pytest.mark.parametrize("name", MODELS)
def test_trains_with_its_kernels_preconditioned(name):
    model, batch = MODELS[name]
    variables = jax.jit(model.init)(jax.random.key(0), batch[0])

    def loss(params, batch):
        logits, _ = model.apply(
            variables | {"params": params}, batch[0], True, mutable=["batch_stats"]
        )
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]))

    params, tx = variables["params"], kbfgs_jax.kbfgs()
    table = kbfgs_jax.describe(lambda p: loss(p, batch), params)
    assert table.preconditioned == [leaf for leaf in table.leaves if "Norm" not in leaf]

    step, carry, losses = jax.jit(make_step(tx, loss)), (params, jax.jit(tx.init)(params)), []
    for _ in range(600):
        carry, value = step(carry, batch)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 10
    # These tasks can be fitted exactly, and steps along mere rounding must not undo that.
    assert max(losses[np.argmin(losses) :]) < losses[0] / 100
