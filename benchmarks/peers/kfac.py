"""kfac-jax on the MNIST autoencoders, adapting its own rate, momentum and damping."""

import itertools
import time
from typing import Any

import numpy as np

_CHECK_PERIOD = 20  # Steps between looks at the loss, which are outside the clock.


def autoencoder(
    examples: str, encoder: list[int], batch_size: int, damping: float, goal: float, limit: float
) -> dict[str, float]:
    """Trains until the loss reaches ``goal`` or ``limit`` seconds pass, compiling aside.

    Args:
        examples: An ``.npz`` file of uint8 images, ``train`` and ``test``.
        encoder: The widths after the input.
        batch_size: Examples in a step.
        damping: The first damping.
        goal: A loss on the test images.
        limit: Seconds of training.

    Returns:
        The ``steps`` and ``seconds`` spent, and the last ``loss``.
    """
    import jax
    import jax.numpy as jnp
    import kfac_jax
    import optax

    from ..models.networks import Autoencoder

    images = np.load(examples, allow_pickle=False)
    flat = lambda x: jnp.asarray(x.reshape(len(x), -1) / np.float32(255))
    pixels, measured = flat(images["train"]), flat(images["test"])
    model, key, random = Autoencoder(tuple(encoder)), jax.random.key(0), np.random.default_rng(0)
    draw = lambda: pixels[random.choice(len(pixels), batch_size, replace=False)]

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply(params, batch)
        kfac_jax.register_sigmoid_cross_entropy_loss(logits, batch)
        return optax.sigmoid_binary_cross_entropy(logits, batch).sum(-1).mean()

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(loss),
        l2_reg=0.0,
        use_adaptive_learning_rate=True,
        use_adaptive_momentum=True,
        use_adaptive_damping=True,
        initial_damping=damping,
        num_burnin_steps=0,
    )
    measure = jax.jit(loss)

    def train(most_steps: float) -> dict[str, float]:
        params, seconds = model.init(key, pixels[:2]), 0.0
        state = optimizer.init(params, key, draw())
        for step in itertools.count(1):
            batch, step_key = jax.block_until_ready((draw(), jax.random.fold_in(key, step)))
            started = time.perf_counter()
            params, state, _ = jax.block_until_ready(
                optimizer.step(params, state, step_key, batch=batch, global_step_int=step - 1)
            )
            seconds += time.perf_counter() - started
            over = step >= most_steps or (most_steps == np.inf and seconds >= limit)
            if over or step % _CHECK_PERIOD == 0:
                value = float(measure(params, measured))
                if over or not value > goal:
                    break
        return {"steps": step, "seconds": seconds, "loss": value}

    train(most_steps=5)  # Compiles each kind of step.
    return train(most_steps=np.inf)
