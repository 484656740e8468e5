"""Whether full-batch SGD, Adam and RK2 sharpen a network up to their edge of stability."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import landscape_jax

from ...harness.run import Run
from ...models.tasks import pixels


@dataclasses.dataclass(frozen=True)
class Settings:
    dataset: str = "cifar10"
    examples: int = 5000
    widths: tuple[int, ...] = (200, 200)
    steps: int = 6000
    period: int = 25
    rates: tuple[float, ...] = (0.02, 0.04)  # Of SGD and RK2.
    adam_rates: tuple[float, ...] = (1e-4, 3e-4)
    optimizers: tuple[str, ...] = ("sgd", "adam", "rk2")


SCALES = {
    "smoke": Settings("digits", 20, (4,), 4, 2, (0.1,), (1e-3,), ("adam",)),
    "small": Settings("digits", 500, (32, 32), 3000, 25, (0.2, 0.3), (3e-3, 6e-3)),
    "paper": Settings(),
}
_TITLES = {"sgd": "SGD", "adam": "Adam", "rk2": "RK2 (Heun)"}


def _optimizer(name: str, rate: Any, period: int) -> optax.GradientTransformationExtraArgs:
    # At the edge, several eigenvalues lie side by side, and Lanczos needs more steps.
    monitor = functools.partial(landscape_jax.monitor_sharpness, period=period, max_steps=30)
    if name == "adam":
        return monitor(optax.adam(rate), preconditioner=landscape_jax.adam_preconditioner())
    probe = [landscape_jax.rk2(rate)] if name == "rk2" else []
    return monitor(optax.chain(*probe, optax.sgd(rate)))


def _train(settings: Settings, name: str, rate: Any, key: jax.Array, x: Any, y: Any) -> Any:
    """Returns the loss and the sharpness of a tanh network under the squared error, by period."""
    hidden = [layer for width in settings.widths for layer in (nn.Dense(width), jnp.tanh)]
    model, tx = (
        nn.Sequential([*hidden, nn.Dense(y.shape[1])]),
        _optimizer(name, rate, settings.period),
    )
    loss = lambda params: optax.l2_loss(model.apply(params, x), y).sum(axis=1).mean()

    def step(carry: Any, _: None) -> Any:
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params, value_fn=loss, grad=grads)
        logged = {"loss": value, "sharpness": state.sharpness}
        return (optax.apply_updates(params, updates), state), logged

    params = model.init(key, x)
    _, history = jax.lax.scan(step, (params, tx.init(params)), length=settings.steps)
    return {measure: values[:: settings.period] for measure, values in history.items()}


def _data(run: Run, settings: Settings) -> tuple[jax.Array, jax.Array]:
    images = run.images(settings.dataset)
    x, y = images.train_images[: settings.examples], images.train_labels[: settings.examples]
    flat = pixels(x).reshape(len(x), -1)
    # A mean left in the inputs would put the first sharpness above the bounds.
    return flat - flat.mean(axis=0, keepdims=True), jax.nn.one_hot(y, images.classes)


def trace(run: Run, settings: Settings) -> None:
    for name in settings.optimizers:
        train = functools.partial(_train, settings, name)
        jax.eval_shape(train, 0.1, jax.random.key(0), *_data(run, settings))


def main(run: Run, settings: Settings) -> None:
    data, key, rows = _data(run, settings), jax.random.key(run.seed), []
    steps = np.arange(0, settings.steps, settings.period)
    caption = (
        "The loss and the sharpness (for Adam, preconditioned). Dashes mark each stability bound."
    )
    grid = 2, len(settings.optimizers)
    with run.report.figure(
        "sharpness", caption, *grid, size=(4, 2.7), sharex=True, squeeze=False
    ) as axes:
        for (above, below), name in zip(axes.T, settings.optimizers, strict=True):
            train = jax.jit(functools.partial(_train, settings, name))
            for rate in settings.adam_rates if name == "adam" else settings.rates:
                compute = functools.partial(lambda fn, rate, _: fn(rate, key, *data), train, rate)
                history = run.arm(f"{name}, rate {rate:g}", compute)
                losses, sharpness = history["loss"], history["sharpness"]
                bound = landscape_jax.stability_bound(rate, name)  # type: ignore[arg-type]
                above.semilogy(steps, losses, label=f"rate {rate:g}")
                landscape_jax.plot_sharpness(steps, sharpness, bound, ax=below)
                rows.append(
                    {
                        "optimizer": _TITLES[name],
                        "rate": rate,
                        "bound": bound,
                        "first sharpness": float(sharpness[0]),
                        "median of the last half": float(np.median(sharpness[len(steps) // 2 :])),
                        "final loss": float(losses[-1]),
                    }
                )
            above.set(title=_TITLES[name], ylabel="training loss")
            above.legend()
            below.set_ylim(
                0, 1.6 * max(row["bound"] for row in rows if row["optimizer"] == _TITLES[name])
            )
    run.report.table("Sharpness beside its bound", rows)
