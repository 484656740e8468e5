"""K-FAC for `models.Autoencoder`, as the K-BFGS paper runs it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ....models.tasks import Batch, PyTree, pixels

_DECAY = 0.9
_PERIOD = 20  # Inverses are taken on each of the first steps up to this, and then this often.


class KFACState(NamedTuple):
    """Lists have an entry for each layer, and pairs are for its inputs and its outputs."""

    count: jax.Array  # type: ignore[assignment]
    momentum: list[jax.Array]
    moments: list[tuple[jax.Array, jax.Array]]
    inverses: list[tuple[jax.Array, jax.Array]]


def _matrices(tree: PyTree) -> list[jax.Array]:
    layers = [tree[f"Dense_{depth}"] for depth in range(len(tree))]
    return [jnp.vstack([layer["kernel"], layer["bias"]]) for layer in layers]


def _fisher_moments(weights: list[jax.Array], x: jax.Array, key: jax.Array, gaussian: bool) -> list:
    """Second moments of the inputs, and of the gradients for targets drawn from the model."""

    def forward(nudges: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        hidden, inputs = x, []
        for depth, (matrix, nudge) in enumerate(zip(weights, nudges, strict=True), 1):
            inputs.append(jnp.pad(hidden, ((0, 0), (0, 1)), constant_values=1))
            hidden = inputs[-1] @ matrix + nudge
            if depth not in (len(weights) // 2, len(weights)):
                hidden = jax.nn.relu(hidden)
        return hidden, inputs

    zeros = [jnp.zeros((len(x), matrix.shape[1])) for matrix in weights]
    outputs, backward, inputs = jax.vjp(forward, zeros, has_aux=True)
    if gaussian:
        errors = jax.random.normal(key, outputs.shape)
    else:
        errors = jax.nn.sigmoid(outputs) - jax.random.bernoulli(key, jax.nn.sigmoid(outputs))
    moment = lambda rows: jnp.matmul(rows.T, rows, precision="highest") / len(rows)
    return [(moment(a), moment(g)) for a, g in zip(inputs, backward(errors)[0], strict=True)]


def kfac(
    learning_rate: optax.ScalarOrSchedule, damping: Any, *, gaussian: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Needs the loop's ``batch``. Its statistics start from the first one."""

    def invert(moment: jax.Array) -> jax.Array:
        eye = jnp.eye(len(moment))
        return jax.scipy.linalg.solve(moment + damping**0.5 * eye, eye, assume_a="pos")

    def init(params: PyTree) -> KFACState:
        momentum = optax.tree.zeros_like(_matrices(params))
        eyes = lambda: [(jnp.eye(m.shape[0]), jnp.eye(m.shape[1])) for m in momentum]
        return KFACState(jnp.zeros((), jnp.int32), momentum, eyes(), eyes())

    def update(grads: PyTree, state: KFACState, params: PyTree, *, batch: Batch, **_: Any) -> tuple:
        x, key = pixels(batch[0]).reshape(len(batch[0]), -1), jax.random.key(state.count)
        measured = _fisher_moments(_matrices(params), x, key, gaussian)
        share = jnp.where(state.count == 0, 1, 1 - _DECAY)
        moments = optax.incremental_update(measured, state.moments, share)
        due = (state.count <= _PERIOD) | (state.count % _PERIOD == 0)
        inverses = jax.lax.cond(due, lambda: jax.tree.map(invert, moments), lambda: state.inverses)
        momentum = optax.incremental_update(_matrices(grads), state.momentum, 1 - _DECAY)
        steps = [
            jnp.einsum("ij,jk,kl->il", left, matrix, right, precision="highest")
            for (left, right), matrix in zip(inverses, momentum, strict=True)
        ]
        tree = {f"Dense_{i}": {"kernel": m[:-1], "bias": m[-1]} for i, m in enumerate(steps)}
        return tree, KFACState(state.count + 1, momentum, moments, inverses)

    direction = optax.GradientTransformationExtraArgs(init, update)
    return optax.chain(direction, optax.scale_by_learning_rate(learning_rate))
