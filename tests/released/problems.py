"""The calls that wrote the fixtures, and that the tests repeat. They use only released names."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import kbfgs_jax
import lab_jax
import landscape_jax
import rbm_jax

STEPS = 12  # Before each checkpoint of an optimizer, and again after it.
TOKENS = np.arange(96).reshape(16, 6) ** 2 % 7
BITS = np.float32(np.arange(240).reshape(40, 6) % 7 < np.arange(6))
COMMAND = (
    "run lab-mlp --scale smoke --set dataset=digits --set methods=LAB,float --set hidden=4 "
    "--set epochs=3 --set batch_size=100 --set learning_rate=0.01 --set decay=tenths "
    "--set valid=200 --set seeds=1"
)

OPTIMIZERS = {
    "lab": lambda: lab_jax.lab(1e-2),
    "lab_in_chain": lambda: optax.chain(
        optax.clip_by_global_norm(1.0),
        lab_jax.lab(1e-2, quantizer=lab_jax.ternary(), anneal_steps=STEPS + 4),
    ),
    "loss_aware": lambda: lab_jax.loss_aware(
        optax.sgd(0.1, 0.9), quantizer=lab_jax.multibit(3, per_channel=False), clip=np.inf
    ),
    "kbfgs": lambda: kbfgs_jax.kbfgs(0.02),
    "kbfgs_in_chain": lambda: optax.chain(
        optax.clip_by_global_norm(1.0), kbfgs_jax.kbfgs(0.02, memory=2)
    ),
    "kbfgs_2020": lambda: kbfgs_jax.kbfgs_2020(0.1, 0.3),
    "kbfgs_2021": lambda: kbfgs_jax.kbfgs_2021(0.01, 0.3),
}


class Network(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.tanh(nn.Conv(3, (2,))(nn.Embed(7, 4)(tokens)))
        return nn.Dense(7)(nn.tanh(nn.Dense(5)(nn.LayerNorm()(x))))


def initial_params():
    return jax.jit(Network().init)(jax.random.key(0), TOKENS)["params"]


def loss(params):
    logits = Network().apply({"params": params}, TOKENS[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()


def trainer(tx):
    """Returns the function that takes `STEPS` steps, and also gives the loss before each."""

    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params, value_fn=loss)
        return (optax.apply_updates(params, updates), state), value

    return jax.jit(lambda params, state: jax.lax.scan(step, (params, state), length=STEPS))


def fit_rbm(folder, *, own_optimizer, epochs=4, stop_after=None):
    rbm = rbm_jax.RBM(6, 3, rngs=nnx.Rngs(0))
    history = rbm_jax.fit(
        rbm,
        BITS,
        key=jax.random.key(1),
        epochs=epochs,
        batch_size=20,
        optimizer=optax.sgd(0.1, momentum=0.9) if own_optimizer else None,
        checkpoint_dir=folder,
        callback=lambda history: len(history["step"]) == stop_after,
        progress=False,
    )
    return np.asarray(rbm.kernel[...]), history


def metrics(weights, x):
    return {"loss": jnp.mean((x @ weights - 1) ** 2), "size": jnp.mean(jnp.abs(x @ weights))}


def line_surface(resume, data=BITS):
    line = landscape_jax.line(np.zeros(6, "f4"), np.ones(6, "f4"), num=9)
    return landscape_jax.evaluate(metrics, line, data, resume=resume)
