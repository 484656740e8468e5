"""The bytes that one data-parallel step exchanges, counted in its compiled program."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import kbfgs_jax
import lab_jax
import landscape_jax
import rbm_jax

from ..models.networks import Autoencoder
from ._bench import Bench

_EXAMPLES_A_DEVICE = 256
_PIXELS = 784
_COLLECTIVE = re.compile(
    r" = (.+?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"[a-z](\d+)\[([\d,]*)\]")


def collectives(program: str) -> Iterator[tuple[int, bool]]:
    """Yields the bytes of each collective's result in HLO text, and whether it is in a branch."""
    for line in program.splitlines():
        if found := _COLLECTIVE.search(line):
            size = sum(
                int(bits) // 8 * math.prod(int(n) for n in shape.split(",") if n)
                for bits, shape in _ARRAY.findall(found[1])
            )
            yield size, "/cond/" in line


def _row(name: str, loss: Callable[..., jax.Array], params: Any, tx: Any) -> dict[str, Any]:
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        value_fn = lambda p: loss(p, batch)
        updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,))
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("batch",)))
    batch = jax.ShapeDtypeStruct((_EXAMPLES_A_DEVICE * mesh.size, _PIXELS), jnp.float32)
    jitted = jax.jit(step, in_shardings=(whole, whole, split), out_shardings=whole)
    program = jitted.lower(params, jax.eval_shape(tx.init, params), batch).compile().as_text()
    found = list(collectives(program or ""))
    return {
        "work": name,
        "devices": mesh.size,
        "parameters, MB": 4e-6 * sum(leaf.size for leaf in jax.tree.leaves(params)),
        "every step, MB": sum(size for size, rare in found if not rare) / 1e6,
        "on some steps, at most, MB": sum(size for size, rare in found if rare) / 1e6,
    }


def step(bench: Bench) -> None:
    """Compiles for all devices and runs nothing; `JAX_NUM_CPU_DEVICES=64` simulates 64."""
    model = Autoencoder(bench.pick((4,), (1000, 500, 250, 30), (4000, 2000, 1000, 30)))
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, _PIXELS)))

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model.apply(params, batch), batch).mean()

    optimizers = {
        "Adam": optax.adam(1e-3),
        "LAB": lab_jax.lab(1e-3),
        "RK2 + SGD": optax.chain(landscape_jax.rk2(0.1), optax.sgd(0.1)),
        "kbfgs": kbfgs_jax.kbfgs(),
        "kbfgs_2020": kbfgs_jax.kbfgs_2020(0.3, 0.3),
    }
    for name, tx in list(optimizers.items())[: bench.pick(1, None, None)]:
        bench.rows.append(_row(f"autoencoder, {name}", loss, params, tx))

    rbm = rbm_jax.RBM(_PIXELS, bench.pick(4, 500, 5000), rngs=nnx.Rngs(0))
    contrastive = functools.partial(rbm_jax.contrastive_loss, key=jax.random.key(0))
    bench.rows.append(_row("RBM, CD-1 and Adam", contrastive, rbm, optimizers["Adam"]))


CASES = {"step": step}
