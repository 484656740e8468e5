"""Small models with strong weights, and their distributions by brute force in NumPy."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats
from flax import nnx

import rbm_jax
from rbm_jax import Bernoulli, Categorical, Gaussian

KEY = jax.random.key(0)
BINARY = Bernoulli()


def randomize(layer, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    for _, variable in nnx.to_flat_state(nnx.state(layer)):
        values = scale * rng.normal(size=variable.shape)
        variable.set_value(jax.device_put(values.astype(variable.dtype)))
    return layer


def dense(n_visible=4, n_hidden=3, visible=BINARY, hidden=BINARY, seed=0, scale=1.0, **options):
    layer = rbm_jax.RBM(n_visible, n_hidden, visible=visible, hidden=hidden, **blank(), **options)
    return randomize(layer, seed, scale)


def conv(*sizes, seed=0, scale=1.0, **options):
    return randomize(rbm_jax.ConvRBM(*sizes, **blank(), **options), seed, scale)


def blank():
    """Constructor arguments that compile nothing."""
    return {
        "kernel_init": lambda _, shape, dtype: jnp.asarray(np.zeros(shape, dtype)),
        "rngs": nnx.Rngs(0),
    }


def params(model):
    return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model)))


def binary_data(count=40, width=4, seed=0):
    return (np.random.default_rng(seed).random((count, width)) < 0.3).astype(np.float32)


def trained(data=None, model=None, **options):
    model = model or dense(scale=0.1)
    history = rbm_jax.fit(
        model,
        binary_data() if data is None else data,
        **{"key": KEY, "epochs": 2, "batch_size": 10} | options,
    )
    return params(model), history


def states(unit, count):
    """Every state with its log base measure. A fine grid integrates a Gaussian exactly."""
    if isinstance(unit, Categorical):
        symbols = np.array(list(itertools.product(range(unit.n), repeat=count)))
        return np.eye(unit.n)[symbols].reshape(len(symbols), -1), np.zeros(len(symbols))
    if isinstance(unit, Gaussian):
        values = np.arange(-14, 14, 0.25)
        weights = scipy.stats.norm.logpdf(values, scale=unit.scale) + math.log(0.25)
    else:
        values = np.arange(unit.n + 1) / unit.n
        weights = np.log([float(math.comb(unit.n, k)) for k in range(unit.n + 1)])
    index = np.array(list(itertools.product(range(len(values)), repeat=count)))
    return values[index], weights[index].sum(1)


class Enumeration:
    """The joint distribution of a dense layer, straight from its energy."""

    def __init__(self, rbm):
        p = jax.tree.map(np.float64, params(rbm))
        gain = lambda unit: unit.scale**-2 if isinstance(unit, Gaussian) else unit.n / unit.width
        self.gv, self.gh = gain(rbm.visible), gain(rbm.hidden)
        self.v, cv = states(rbm.visible, rbm.n_visible)
        self.h, ch = states(rbm.hidden, rbm.n_hidden)
        log_joint = (
            (self.gv * self.v @ p["visible_bias"] + cv)[:, None]
            + (self.gh * self.h @ p["hidden_bias"] + ch)[None]
            + math.sqrt(self.gv * self.gh) * self.v @ p["kernel"] @ self.h.T
        )
        self.log_z = scipy.special.logsumexp(log_joint)
        self.joint = np.exp(log_joint - self.log_z)
        self.p, self.examples = self.joint.sum(1), self.v
        if isinstance(rbm.visible, Categorical):
            self.examples = self.v.reshape(len(self.v), -1, rbm.visible.n).argmax(-1)
        cell = rbm.n_visible * math.log(0.25) if isinstance(rbm.visible, Gaussian) else 0
        self.free_energy = cell - scipy.special.logsumexp(log_joint, 1)
        self.hidden_means = scipy.special.softmax(log_joint, 1) @ self.h
        self.visible_means = scipy.special.softmax(log_joint, 0).T @ self.v

    def draw(self, count, seed=0):
        return self.examples[np.random.default_rng(seed).choice(len(self.v), count, p=self.p)]

    def p_value(self, samples):
        index = np.abs(np.asarray(samples)[:, None] - self.examples[None]).sum(-1).argmin(1)
        return chi_square(np.bincount(index, minlength=len(self.v)), self.p)


def chi_square(counts, probabilities):
    """The p-value, with the cells that expect under 5 pooled."""
    expected = probabilities * counts.sum()
    rare = expected < 5
    statistic = ((counts - expected)[~rare] ** 2 / expected[~rare]).sum()
    statistic += (counts[rare].sum() - expected[rare].sum()) ** 2 / max(expected[rare].sum(), 1)
    return scipy.stats.chi2.sf(statistic, max(np.sum(~rare) - 1 + rare.any(), 1))
