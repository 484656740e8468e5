"""Every transformation that the contract covers, and the small problem that it is run on."""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import kbfgs_jax
import lab_jax
import landscape_jax

RATE = 0.05
STEPS = 4

# Quantization levels have 16 significant bits, so rounding can move one by 3e-5.
assert_close = functools.partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-5)


@dataclasses.dataclass(frozen=True)
class Subject:
    """A transformation as a function of its rate, with its documented departures."""

    name: str
    factory: Callable  # The public function; its first argument is `rate_name`.
    options: tuple = ()
    rate_name: str = "learning_rate"
    static_args: tuple = ()  # What `optax.inject_hyperparams` must leave alone.
    needs_value_fn: bool = False
    quantizes: bool = False
    needs_whole_layers: bool = False  # It refuses leaves that are split inside `shard_map`.
    # It is another's code with other options, and so skips the tests that compile a wrapper.
    alias: bool = False
    unchained: Callable | None = None  # Our part, where `factory` chains it with one of optax's.
    on_replicas: "Subject | None" = None  # What it turns into where a mapped axis splits the batch.

    def __call__(self, rate=RATE, **options):
        return self.factory(**{self.rate_name: rate}, **dict(self.options), **options)


def _loss_aware(learning_rate, axis_name=None):
    options = {} if axis_name is None else {"axis_name": axis_name}
    inner = optax.sgd(learning_rate, momentum=0.9)
    return lab_jax.loss_aware(inner, quantizer=lab_jax.ternary(), **options)


def _scale_by_kbfgs(learning_rate, mask=None):
    preconditioner = kbfgs_jax.scale_by_kbfgs(mask=mask)
    return optax.chain(preconditioner, optax.scale_by_learning_rate(learning_rate))


def _rk2(step_size, mask=None, axis_name=None):
    probe = landscape_jax.rk2(step_size, "midpoint", mask=mask, axis_name=axis_name)
    return optax.chain(probe, optax.sgd(step_size))


def _monitor(learning_rate, mask=None, axis_name=None):
    sgd = optax.sgd(learning_rate)
    return landscape_jax.monitor_sharpness(sgd, 2, max_steps=3, mask=mask, axis_name=axis_name)


def _full_batch(learning_rate, gauss_newton=None, memory_size=None, axis_name=None):
    """It has no rate, so its steps are scaled, by one at the usual rate."""
    options = {"gauss_newton": gauss_newton, "memory_size": memory_size, "axis_name": axis_name}
    scale = optax.scale_by_learning_rate(learning_rate, flip_sign=False)
    return optax.chain(kbfgs_jax.full_batch(**options), scale, optax.scale(1 / RATE))


_kbfgs = functools.partial(Subject, needs_value_fn=True, needs_whole_layers=True)
_QUASI_NEWTON = _kbfgs(
    "full_batch_limited",
    _full_batch,
    (("gauss_newton", False), ("memory_size", 2)),
    static_args=("memory_size",),
    unchained=kbfgs_jax.full_batch,
    alias=True,
)

SUBJECTS = [
    Subject("lab", lab_jax.lab, quantizes=True),
    Subject("bwn", lab_jax.bwn, quantizes=True, alias=True),
    Subject("binary_connect", lab_jax.binary_connect, quantizes=True, alias=True),
    Subject("loss_aware", _loss_aware, quantizes=True),
    _kbfgs("kbfgs", kbfgs_jax.kbfgs),
    _kbfgs("kbfgs_limited", kbfgs_jax.kbfgs, (("memory", 2),), static_args=("memory",)),
    _kbfgs("scale_by_kbfgs", _scale_by_kbfgs, unchained=kbfgs_jax.scale_by_kbfgs, alias=True),
    _kbfgs("kbfgs_2020", kbfgs_jax.kbfgs_2020, (("damping", 0.3),)),
    _kbfgs("kbfgs_2021", kbfgs_jax.kbfgs_2021, (("damping", 1.0),)),
    _kbfgs(
        "full_batch",
        _full_batch,
        (("memory_size", 2),),
        static_args=("memory_size",),
        unchained=kbfgs_jax.full_batch,
        on_replicas=_QUASI_NEWTON,
    ),
    _QUASI_NEWTON,
    Subject(
        "rk2",
        _rk2,
        rate_name="step_size",
        needs_value_fn=True,
        unchained=lambda: landscape_jax.rk2(RATE),
    ),
    Subject(
        "monitor",
        _monitor,
        needs_value_fn=True,
        needs_whole_layers=True,
        unchained=lambda: landscape_jax.monitor_sharpness(optax.identity()),
    ),
]


def make_params(dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    draw = lambda *shape: jnp.asarray((0.3 * random.normal(size=shape)).astype(dtype))
    return {"dense": {"kernel": draw(8, 4), "bias": draw(4)}, "gain": 1 + draw()}


def make_batches(steps=STEPS):
    random = np.random.default_rng(1)
    return tuple(random.normal(size=(steps, 16, width)).astype(np.float32) for width in (8, 4))


def batch_at(step):
    return tuple(array[step] for array in make_batches())


def loss(params, batch, out_sharding=None):
    x, y = batch
    z = jnp.matmul(x, params["dense"]["kernel"], out_sharding=out_sharding)
    return jnp.mean((params["gain"] * jnp.tanh(z + params["dense"]["bias"][None]) - y) ** 2)


def update(tx, params, state, batch, loss=loss, **extra_args):
    value_fn = lambda p: loss(p, batch)
    return tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn, **extra_args)


def step(tx, params, state, batch, **options):
    updates, state = update(tx, params, state, batch, **options)
    return optax.apply_updates(params, updates), state


def scan(tx, params, batches=None, **options):
    """Returns the parameters after a scan over the batches."""
    body = lambda carry, batch: (step(tx, *carry, batch, **options), None)
    return jax.lax.scan(body, (params, tx.init(params)), batches or make_batches())[0][0]


@functools.cache
def compiled(subject):
    """The subject's jitted `init` and step, shared by the tests so that each compiles once."""
    tx = subject()
    return jax.jit(tx.init), jax.jit(functools.partial(step, tx))


def loop(subject, params, state=None, steps=range(STEPS)):
    """Returns parameters and state after a plain Python loop: what the other forms must equal."""
    init, one_step = compiled(subject)
    state = init(params) if state is None else state
    for index in steps:
        params, state = one_step(params, state, batch_at(index))
    return params, state


def plain_result(subject):
    """Returns the parameters after the plain loop."""
    return loop(subject, make_params())[0]


def run(tx, params, **options):
    return jax.jit(lambda params: scan(tx, params, **options))(params)


def types(tree):
    return jax.tree.map(jax.typeof, tree)
