import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import landscape_jax as lj
from tests.landscape_jax.helpers import KEY, close, cross_entropy, flat

ENDS = np.float32([1, 0]), np.float32([-0.6, 0.8])


def ring(w):
    return (w @ w - 1) ** 2


@pytest.mark.parametrize(("size", "unit"), [(1, 1), (1e-3, 1e-9)])
def test_a_curve_follows_a_ring_in_any_units(size, unit):
    loss_fn, ends = lambda w: unit * ring(w / size), [size * x for x in ENDS]
    curve = lj.bezier(loss_fn, *ends, key=KEY, bends=2, steps=300)
    assert lj.barrier(loss_fn, *ends).height > 0.6 * unit
    assert lj.evaluate(loss_fn, curve).barrier().height < 0.01 * unit
    np.testing.assert_array_equal([curve.params_at(t) for t in (0, 1)], ends)


def test_points_follow_de_casteljau_and_shared_leaves_stay():
    a, b = ({"w": x, "frozen": np.float32([2]), "step": 7} for x in ENDS)
    loss_fn = lambda p: p["frozen"][0] * ring(p["w"])
    curve = lj.bezier(loss_fn, a, b, key=KEY, bends=2, steps=5, optimizer=optax.sgd(0.1))
    offsets = [0, *(tree["w"] for tree in curve.basis[2:]), 0]
    points = np.linspace(*ENDS, 4) + np.stack(np.broadcast_arrays(*offsets))
    while len(points) > 1:
        points = 0.7 * points[:-1] + 0.3 * points[1:]
    assert np.abs(offsets[1]).max() > 1e-3
    close(flat(curve.params_at(0.3)), [2, 7, *points[0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": ENDS[0]}, "same weights"),
        ({"bends": 0}, "`bends`"),
        ({"loss_fn": lambda w: jnp.sqrt(w[0])}, "diverged"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lj.bezier(**{"loss_fn": ring, "a": ENDS[0], "b": ENDS[1], "steps": 50} | options, key=KEY)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        for features in (8, 16):
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(features, (3, 3), 2)(x)))
        return nn.Dense(10)(x.reshape(len(x), -1))


@pytest.mark.slow
def test_a_curve_between_two_cnns_stays_within_a_point_of_their_test_error():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    tx = optax.adam(optax.cosine_decay_schedule(1e-2, 400))
    x, y = np.float32(x[order] / 16).reshape(-1, 8, 8, 1), y[order]
    train, test = (x[:1200], y[:1200]), (x[1200:], y[1200:])

    def metrics(variables, batch):
        z = CNN().apply(variables, batch[0])
        return {"loss": cross_entropy(z, batch[1]), "error": (z.argmax(-1) != batch[1]).mean()}

    @jax.jit
    def fit(key, x, y):
        def step(carry, rows):
            def loss_fn(params):
                z, new = CNN().apply(
                    carry[0] | {"params": params}, x[rows], True, mutable="batch_stats"
                )
                return cross_entropy(z, y[rows]), new

            grads, new = jax.grad(loss_fn, has_aux=True)(carry[0]["params"])
            updates, state = tx.update(grads, carry[1])
            return (new | {"params": optax.apply_updates(carry[0]["params"], updates)}, state), None

        start, rows = CNN().init(key, x[:1]), jax.random.randint(key, (400, 64), 0, len(y))
        return jax.lax.scan(step, (start, tx.init(start["params"])), rows)[0][0]

    a, b = (fit(jax.random.key(seed), *train) for seed in (0, 1))
    paths = lj.line(a, b), lj.bezier(metrics, a, b, train, key=KEY, batch_size=64)
    line, curve = (lj.evaluate(metrics, path, test, train_data=train)["error"] for path in paths)
    print(
        f"ends {curve[0]:.2%} and {curve[-1]:.2%}; line {line.max():.2%}; curve {curve.max():.2%}"
    )
    assert line.max() > 0.05
    assert curve.max() <= max(curve[0], curve[-1]) + 0.01
