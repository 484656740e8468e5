"""Does untuned K-BFGS fine-tune a pretrained model safely, and as well as tuned AdamW?

`kbfgs()` runs with no schedule. AdamW has a warm-up, a cosine decay and several rates. Every run
sees the same batches, with a plain `value_fn`, and is judged by its loss on held-out examples.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kbfgs_jax
from _lossax.checks import import_extra

from ...errors import UsageError
from ...harness.run import Run
from ...models import pretrained
from ...models.tasks import Batch, PyTree, cross_entropy
from ._shared.optimizers import schedule

_CHECKS = 4  # Measurements of the held-out loss during a run.
_RANK = 8
_IMAGENET = np.array([[[[0.485, 0.456, 0.406]]], [[[0.229, 0.224, 0.225]]]], "f")  # Mean, spread.


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: tuple[str, ...] = ("smollm2", "smollm2-lora", "resnet18")
    steps: int = 400
    batch_size: int = 16  # Windows of text; a batch of images is eight times as large.
    length: int = 256  # Tokens in a window.
    side: int = 224  # Of an image, after resizing.
    held_out: int = 32  # In batches.
    adamw_rates: tuple[float, ...] = (0.1, 0.3, 1, 3, 10)  # Times the task's usual rate.


SCALES = {
    "smoke": Settings(("tiny",), 4, 1, 4, held_out=1, adamw_rates=(1,)),
    "small": Settings(
        steps=20, batch_size=2, length=48, side=64, held_out=6, adamw_rates=(0.3, 1, 3)
    ),
    "paper": Settings(),
}


class FineTuning(NamedTuple):
    """A model whose ``params`` are trained and whose ``fixed`` arrays are not."""

    loss: Callable[[PyTree, PyTree, Batch], jax.Array]
    params: PyTree
    fixed: PyTree
    train: Batch
    held_out: Batch
    batch_size: int
    usual_rate: float  # AdamW's.


def _next_token(logits_fn: Callable) -> Callable:
    return lambda p, fixed, x: cross_entropy(logits_fn(p, fixed, x[0][:, :-1]), x[0][:, 1:])


def _windows(tokens: Any, length: int) -> Batch:
    return (np.int32(tokens[: len(tokens) // (length + 1) * (length + 1)]).reshape(-1, length + 1),)


def _tiny(run: Run, settings: Settings) -> FineTuning:
    """A tied table with no download, to show that the experiment runs."""
    text = run.text("python_docs")
    table = np.random.default_rng(0).normal(size=(len(text.vocabulary), 4)).astype(np.float32)
    loss = _next_token(lambda p, _, tokens: p["embedding"][tokens] @ p["embedding"].T)
    train, valid = (_windows(tokens, settings.length) for tokens in (text.train, text.valid))
    return FineTuning(loss, {"embedding": table}, {}, train, valid, settings.batch_size, 1e-2)


def _smollm2(run: Run, settings: Settings, lora: bool = False) -> FineTuning:
    """War and Peace; with ``lora``, adapters of the four attention kernels, merged as W + B A."""
    path = pretrained.folder(pretrained.SMOLLM2) / "tokenizer.json"
    tokenizer = import_extra("tokenizers", "hub").Tokenizer.from_file(str(path)).compile()
    text = run.text("war_and_peace")
    strings = ("".join(text.vocabulary[i] for i in x[:400_000]) for x in (text.train, text.valid))
    train, valid = (_windows(tokenizer.encode(x).ids, settings.length) for x in strings)
    params, config = pretrained.load(pretrained.SMOLLM2)
    params = jax.device_get(pretrained.stack(params, "model.layers"))
    if not lora:
        loss = _next_token(lambda p, _, tokens: pretrained.llama(p, tokens, config))
        return FineTuning(loss, params, {}, train, valid, settings.batch_size, 3e-4)

    def adapter(layers: int, outputs: int, inputs: int) -> dict[str, Any]:
        a = np.random.default_rng(outputs).normal(size=(layers, _RANK, inputs)) / inputs**0.5
        b = np.zeros((layers, outputs, _RANK))
        return {"lora_A.weight": np.float32(a), "lora_B.weight": np.float32(b)}

    def logits(adapters: PyTree, base: PyTree, tokens: jax.Array) -> jax.Array:
        merged = {k: base[k] + x["lora_B.weight"] @ x["lora_A.weight"] for k, x in adapters.items()}
        return pretrained.llama(base | merged, tokens, config)

    adapters = {name: adapter(*x.shape) for name, x in params.items() if "self_attn" in name}
    return FineTuning(
        _next_token(logits), adapters, params, train, valid, settings.batch_size, 3e-3
    )


def _resnet18(run: Run, settings: Settings) -> FineTuning:
    """CIFAR-10, with a new output layer of zeros and fixed running statistics."""
    images, (checkpoint, _) = run.images("cifar10"), pretrained.load(pretrained.RESNET18)
    fixed = {k: x for k, x in checkpoint.items() if not k.endswith(("weight", "bias"))}
    params = {k: x for k, x in checkpoint.items() if k not in fixed}
    params |= {"fc.weight": jnp.zeros((10, 512)), "fc.bias": jnp.zeros(10)}

    def loss(params: PyTree, fixed: PyTree, batch: Batch) -> jax.Array:
        shape = len(batch[0]), settings.side, settings.side, 3
        x = (jax.image.resize(batch[0] / 255, shape, "linear") - _IMAGENET[:1]) / _IMAGENET[1:]
        return cross_entropy(pretrained.resnet(params | fixed, x), batch[1])

    splits = (images.train_images, images.train_labels), (images.test_images, images.test_labels)
    return FineTuning(loss, jax.device_get(params), fixed, *splits, 8 * settings.batch_size, 3e-4)


_TASKS: dict[str, Callable[[Run, Settings], FineTuning]] = {
    "smollm2": _smollm2,
    "smollm2-lora": functools.partial(_smollm2, lora=True),
    "resnet18": _resnet18,
    "tiny": _tiny,
}


def _trainer(task: FineTuning, build: Callable, settings: Settings, seed: int) -> Callable:
    """Returns the function from a rate to the held-out losses and the bytes that a step needs."""

    def step(carry: tuple, fixed: PyTree, batch: Batch, rate: float) -> tuple:
        (params, state), value_fn = carry, lambda p: task.loss(p, fixed, batch)
        tx = optax.with_extra_args_support(build(rate))
        updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    jitted, loss = jax.jit(step, donate_argnums=0), jax.jit(task.loss)

    def train(rate: float, _: Any) -> dict[str, Any]:
        random, fixed = np.random.default_rng(seed), jax.device_put(task.fixed)

        def draw(split: Batch) -> Batch:
            rows = random.integers(len(split[0]), size=task.batch_size)
            return tuple(x[rows] for x in split)

        held_out = [draw(task.held_out) for _ in range(settings.held_out)]
        measure = lambda params: float(np.mean([loss(params, fixed, x) for x in held_out]))
        params = jax.tree.map(jnp.array, task.params)
        carry = params, jax.jit(build(rate).init)(params)
        compiled = jitted.lower(carry, fixed, held_out[0], rate).compile()
        losses = [measure(params)]
        for count in range(1, settings.steps + 1):
            carry = compiled(carry, fixed, draw(task.train), rate)
            if count * _CHECKS % settings.steps < _CHECKS:
                losses.append(measure(carry[0]))
        size = lambda tree: sum(x.nbytes for x in jax.tree.leaves(tree))
        memory: Any = compiled.memory_analysis()
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        return {"losses": losses, "state": size(carry[1]) / size(carry[0]), "peak": peak}

    return train


def _check(settings: Settings) -> None:
    if unknown := set(settings.tasks) - set(_TASKS):
        raise UsageError(f"Unknown task {min(unknown)!r}: choose from {', '.join(_TASKS)}.")


def main(run: Run, settings: Settings) -> None:
    _check(settings)
    for name in settings.tasks:
        task, rows = _TASKS[name](run, settings), []
        ours = _trainer(task, lambda _: kbfgs_jax.kbfgs(), settings, run.seed)
        adamw = lambda rate: optax.adamw(schedule(rate, settings.steps), weight_decay=0.01)
        theirs = _trainer(task, adamw, settings, run.seed)
        rates = (times * task.usual_rate for times in settings.adamw_rates)
        arms = {"kbfgs()": (ours, 0.0)} | {f"AdamW, {x:.2g}": (theirs, x) for x in rates}
        for label, (train, rate) in arms.items():
            found = run.arm(f"{name}, {label}", functools.partial(train, rate))
            first, *later = map(float, found["losses"])
            row = {"optimizer": label, "first": first, "highest later": max(later)}
            row |= {"last": later[-1], "state / parameters": found["state"]}
            rows.append(row | {"compiled step, GB": found["peak"] / 1e9})
        run.report.table(f"{name}: held-out loss over {settings.steps} steps", rows)


def trace(run: Run, settings: Settings) -> None:
    """The real models need a download, so this traces the step of the tiny one."""
    _check(settings)
    task, tx = _tiny(run, settings), kbfgs_jax.kbfgs()
    value_fn = lambda p: task.loss(p, task.fixed, (task.train[0][: task.batch_size],))
    jax.eval_shape(lambda p: tx.update(p, tx.init(p), p, value_fn=value_fn), task.params)
