"""`lab_jax`: training steps beside Brevitas, PARQ and float Adam; packed products; the rest."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lab_jax

from ..harness.timing import Timing
from ..models import networks, tasks
from . import Bench

_RULES = {
    "binary": lab_jax.binary(),
    "ternary": lab_jax.ternary(),
    "3-bit": lab_jax.multibit(3, block_size=None),
}


def _random(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def _time_training(
    bench: Bench, model: Any, tx: optax.GradientTransformation, images: jax.Array
) -> Timing:
    labels = jnp.arange(len(images)) % 10

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: Any, images: jax.Array, labels: jax.Array) -> Any:
        params, stats, state = carry

        def loss(params: Any) -> tuple[jax.Array, Any]:
            logits, changed = model.apply(
                stats | {"params": params}, images, True, mutable=[*stats]
            )
            return tasks.squared_hinge(logits, labels), changed

        grads, stats = jax.grad(loss, has_aux=True)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), stats, state

    stats = jax.jit(model.init)(jax.random.key(0), images)
    params = stats.pop("params")
    return bench.time_steps(step, (params, stats, tx.init(params)), images, labels)


def _dense_steps(bench: Bench, rules: dict[str, int], dtype: Any = None) -> None:
    """Times the paper's MNIST network with each rule, given with its number of levels."""
    hidden, images = bench.pick((8,), (2048,) * 3, (7000,) * 3), _random(100, 784)
    model = networks.MLP(hidden, 10, normalize_output=True, dtype=dtype)
    adam = _time_training(bench, model, optax.adam(1e-3), images)
    size: dict[str, Any] = {
        "widths": [784, *hidden, 10],
        "batch_size": len(images),
        "autocast": dtype is not None,
    }
    for name, levels in list(rules.items())[: bench.pick(1, None, None)]:
        ours = _time_training(bench, model, lab_jax.lab(1e-3, quantizer=_RULES[name]), images)
        peers = {
            library: bench.peer("torch", "lab.time_step", library=library, levels=levels, **size)
            for library in ("Brevitas", "PARQ")
        }
        work = f"{name} step of {'-'.join(map(str, size['widths']))}, batch 100"
        bench.row(
            work + (", bfloat16 products" if dtype else ""), ours, peers | {"float Adam": adam}
        )


def convolution_step(bench: Bench) -> None:
    """Many small kernels with a scale for each channel, where the update should hardly show."""
    width = bench.pick(1, 32, 100)
    model = networks.VGG(
        width, 10, blocks=bench.pick(0, 3, 3), hidden=bench.pick((), (256,), (800,))
    )
    images = _random(32, 32, 32, 3)
    tx = lab_jax.lab(1e-3, quantizer=lab_jax.binary(per_channel=True), clip=1.0)
    ours, adam = (_time_training(bench, model, each, images) for each in (tx, optax.adam(1e-3)))
    bench.row(f"binary step of VGG, width {width}, batch 32", ours, {"float Adam": adam})


def matmul(bench: Bench) -> None:
    width = bench.pick(32, 4096, 13_000)
    kernel, state = lab_jax.init(lab_jax.lab(1e-3), _random(width, width))
    packed = lab_jax.pack(kernel, state)
    del state
    for batch in bench.pick((1,), (1, 4, 16, 64, 512), (1, 64)):
        x = _random(batch, width)
        dense = bench.time(jax.jit(jnp.matmul), x, kernel, seconds=0.3)
        for inputs in ("float", "binary"):
            product = functools.partial(lab_jax.matmul, binary_inputs=inputs == "binary")
            ours = bench.time(product, x, packed, seconds=0.3)
            work = f"binary {width}×{width} kernel, {inputs} inputs, batch {batch}"
            bench.row(work, ours, {"float32 product": dense})


def packed_model(bench: Bench) -> None:
    """An unchanged stack of dense layers under `with_packed`; at the usual size, 113M weights."""
    layers, width = bench.pick((2, 32), (48, 1536), (120, 3072))
    kernel = _random(width, width) / width**0.5

    def model(kernels: list[Any], x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), kernels, x)

    copies = lambda tree: [jax.tree.map(jnp.copy, tree) for _ in range(layers)]
    rules = {"4-bit": lab_jax.multibit(4), "2-bit": lab_jax.multibit(2)}
    rules["ternary"] = lab_jax.ternary(block_size=32)
    floats = copies(kernel)
    packed = {name: copies(lab_jax.quantize(kernel, rule)) for name, rule in rules.items()}
    for batch in bench.pick((1,), (1, 8, 16, 256), (1, 256)):
        x = _random(batch, width)
        dense = bench.time(jax.jit(model), floats, x, seconds=0.3)
        for name in list(rules)[: bench.pick(1, None, None)]:
            ours = bench.time(jax.jit(lab_jax.with_packed(model)), packed[name], x, seconds=0.3)
            bench.row(f"{layers} {name} layers of {width}, batch {batch}", ours, {"float32": dense})


def functions(bench: Bench) -> None:
    """Every other public function, called eagerly.

    At the large size a leaf no longer fits the cache, and each new array costs page faults. The
    last two rows show what that does to the simplest operation, and to Adam.
    """
    rows, columns = bench.pick((8, 8), (1000, 1100), (3100, 3500))
    w, x, key = _random(rows, columns), _random(64, rows), jax.random.key(0)
    tx = lab_jax.lab(1e-3)
    params, state = lab_jax.init(tx, {"kernel": w, "bias": w[0]})
    _, later = tx.update(params, state, params)
    packed = lab_jax.pack(params, state)
    loss = lambda params: jnp.mean(jnp.tanh(x @ params["kernel"]) ** 2)
    probing = lab_jax.loss_aware(optax.sgd(0.1), curvature=lab_jax.hutchinson(key))
    probing_update = jax.jit(functools.partial(probing.update, value_fn=loss))
    check = functools.partial(lab_jax.check_convergence, loss, learning_rate=1e-3, key=key)
    data: dict[str, Any] = {"loss_fn": lambda params, _: loss(params), "batches": [x]}
    others = {
        "bwn": lab_jax.bwn(1e-3),
        "binary_connect": lab_jax.binary_connect(1e-3),
        "loss_aware, constant": lab_jax.loss_aware(optax.sgd(0.1), curvature=lab_jax.constant()),
        "loss_aware, second_moment": lab_jax.loss_aware(
            optax.sgd(0.1), curvature=lab_jax.second_moment()
        ),
    }
    update = lambda tx: (tx.update, params, tx.init(params), params)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.safetensors")
        calls = {
            "init": (lab_jax.init, tx, params),
            "update": (tx.update, params, state, params),
            "pack": (lab_jax.pack, params, state),
            "save": (lab_jax.save, path, packed),
            "load": (lab_jax.load, path),
            "unpack": (lab_jax.unpack, packed),
            "summary": (lab_jax.summary, params, state),
            "latent_params": (lab_jax.latent_params, params, state),
            "quantized_params": (lab_jax.quantized_params, params, state),
            "flip_rate": (lab_jax.flip_rate, state, later),
            "quantization_error": (lab_jax.quantization_error, params, state),
            "check_convergence": (check, params, later),
            "jitted update with hutchinson": (probing_update, params, probing.init(params), params),
            "default_mask": (lab_jax.default_mask, params),
            "sign": (lab_jax.sign, w),
            "quantize, nearest": (lab_jax.quantize, {"kernel": w}, lab_jax.multibit(4)),
            "quantize, with data": (
                functools.partial(lab_jax.quantize, **data, progress=False),
                {"kernel": w},
                lab_jax.multibit(4),
            ),
            "allocate_bits": (
                functools.partial(lab_jax.allocate_bits, **data),
                {"kernel": w},
                list(_RULES.values()),
                2.5,
            ),
            "int8": (lab_jax.int8, w),
            "upgrade_state": (lab_jax.upgrade_state, later, state),
            "with_packed": (jax.jit(lab_jax.with_packed(loss)), packed),
            "4-bit rule, in blocks": (lab_jax.multibit(4), w),
            "twn rule": (lab_jax.twn(), w),
        } | {f"{name} rule": (rule, w) for name, rule in _RULES.items()}
        calls |= {f"update of {name}": update(each) for name, each in others.items()}
        calls |= {"control: w + w": (jnp.add, w, w), "control: Adam": update(optax.adam(1e-3))}
        for name, call in list(calls.items())[: bench.pick(8, None, None)]:
            bench.row(f"{name}, {rows}×{columns}", bench.time(*call, seconds=0.1))


CASES = {
    "step": lambda bench: _dense_steps(bench, {"binary": 2}),
    "low-bit-step": lambda bench: _dense_steps(bench, {"ternary": 3, "3-bit": 7}),
    "bfloat16-step": lambda bench: _dense_steps(bench, {"binary": 2}, jnp.bfloat16),
    "convolution-step": convolution_step,
    "matmul": matmul,
    "packed-model": packed_model,
    "functions": functions,
}
