import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import assert_same_bits, normal


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_exported_linen_model_is_identical(dtype, tmp_path):
    norm = nn.BatchNorm(use_running_average=False, param_dtype=dtype)
    layers = [
        nn.Conv(4, (3, 3), param_dtype=dtype),
        norm,
        lab_jax.sign,
        nn.Dense(3, param_dtype=dtype),
    ]
    model, x = nn.Sequential(layers), normal(2, 4, 4, 1, dtype=dtype)
    apply = jax.jit(lambda variables: model.apply(variables, x, mutable=["batch_stats"]))
    fresh = jax.jit(model.init)(jax.random.key(0), x)
    params, state = helpers.train(lab_jax.lab(0.1), fresh["params"], 3)
    variables = {"params": params} | apply(fresh)[1]
    lab_jax.save(tmp_path / "net", lab_jax.pack(variables, state))
    loaded = lab_jax.unpack(lab_jax.load(tmp_path / "net", like=fresh))
    assert_same_bits(loaded, variables)
    assert_same_bits(apply(loaded), apply(variables))


def test_linen_partitioning_boxes_stay_on_the_latent_weights_only():
    boxed = {"kernel": nn.Partitioned(normal(4, 4), ("model", None)), "bias": normal(4)}
    params, state = helpers.train(lab_jax.lab(0.1), boxed, 2)
    assert len(np.unique(params["kernel"].value)) == 2
    assert state.latent["kernel"].names == ("model", None)
    assert not isinstance(state.grids["kernel"], nn.Partitioned)


def test_nnx_trains_with_its_own_optimizer_and_exports(tmp_path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(5, 4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    model, x = build(0), normal(8, 5)
    tx = lab_jax.loss_aware(optax.sgd(0.1), quantizer=lab_jax.multibit(3, block_size=None))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.update(model, lab_jax.quantized_params(nnx.state(model, nnx.Param), optimizer.opt_state))
    before = np.array(model.layers[0].kernel[...])

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(x) - x[:, :4]) ** 2))(model))

    for _ in range(3):
        step(model, optimizer)
    assert len(np.unique(before)) <= 7
    assert len(np.unique(model.layers[0].kernel[...])) <= 7
    assert not np.array_equal(model.layers[0].kernel[...], before)
    assert sum(row.quantized for row in lab_jax.summary(nnx.state(model), optimizer).rows) == 1

    lab_jax.save(tmp_path / "net", lab_jax.pack(nnx.state(model), optimizer.opt_state))
    other = build(1)
    nnx.update(other, lab_jax.unpack(lab_jax.load(tmp_path / "net", like=nnx.state(other))))
    assert_same_bits(other(x), model(x))


def test_equinox_kernels_have_their_channels_first(tmp_path):
    params = eqx.filter(eqx.nn.MLP(5, 2, 4, 1, key=jax.random.key(0)), eqx.is_array)
    params, state = helpers.train(
        lab_jax.lab(0.1, quantizer=lab_jax.binary(channel_axis=0)), params, 2
    )
    assert len(np.unique(abs(params.layers[0].weight))) == 4
    lab_jax.save(tmp_path / "net", lab_jax.pack(params, state))
    assert_same_bits(lab_jax.unpack(lab_jax.load(tmp_path / "net", like=params)), params)
