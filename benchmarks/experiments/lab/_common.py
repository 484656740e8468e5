"""What the quantization experiments share: the methods, the paper's networks and its recipes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import lab_jax

from ...data.datasets import Images
from ...errors import UsageError
from ...harness import plots
from ...harness.report import spread
from ...harness.run import Run
from ...harness.training import Plan, Result
from ...models import networks, tasks

Decay: TypeAlias = Literal["tenths", "halves", "slow", "cosine"]
Runs: TypeAlias = Mapping[str, Sequence[Result]]


class Method(NamedTuple):
    """How one of the papers' methods treats weights and activations."""

    rule: Callable[..., lab_jax.Quantizer] | None  # None leaves the weights float.
    loss_aware: bool = False
    binary_activations: bool = False


_UNSCALED = functools.partial(lab_jax.binary, scaled=False)
METHODS = {
    "float": Method(None),
    "BinaryConnect": Method(_UNSCALED),
    "BWN": Method(lab_jax.binary),
    "LAB": Method(lab_jax.binary, loss_aware=True),
    "BNN": Method(_UNSCALED, binary_activations=True),
    "XNOR": Method(lab_jax.binary, binary_activations=True),
    "LAB2": Method(lab_jax.binary, loss_aware=True, binary_activations=True),
    "TWN": Method(lab_jax.twn),
    "LAT": Method(lab_jax.ternary, loss_aware=True),
    "LAQ3": Method(functools.partial(lab_jax.multibit, 3, block_size=None), loss_aware=True),
    "LAQ3-log": Method(functools.partial(lab_jax.multibit, 3, "log"), loss_aware=True),
}
PAPER_METHODS = tuple(METHODS)[:7]
WEIGHT_METHODS = PAPER_METHODS[:4]


def methods(names: Iterable[str]) -> dict[str, Method]:
    """Looks up methods by the names in a setting."""
    for name in names:
        if name not in METHODS:
            raise UsageError(f"Unknown method {name!r}: choose from {', '.join(METHODS)}.")
    return {name: METHODS[name] for name in names}


def schedule(decay: Decay, rate: Any, epochs: int, steps_per_epoch: int) -> optax.Schedule:
    """The paper's schedules, stretched to any length, or a cosine for short runs."""
    steps = max(epochs, 1) * steps_per_epoch
    if decay == "tenths":  # At epochs 15 and 25 of 50.
        return optax.piecewise_constant_schedule(rate, {steps * 3 // 10: 0.1, steps // 2: 0.1})
    if decay == "halves":  # Every 15 epochs of 200.
        return lambda step: rate * 0.5 ** (step // max(steps * 15 // 200, 1))
    if decay == "slow":  # By 2% an epoch after the tenth.
        return lambda step: rate * 0.98 ** jnp.maximum(step // steps_per_epoch - 10, 0)
    return lambda step: rate * optax.cosine_decay_schedule(1.0, steps)(step)


def plan(
    method: Method,
    task: tasks.Task,
    epochs: int,
    batch_size: int,
    rate: float,
    decay: Decay,
    *,
    mask: Any = None,
    groups: Mapping[int, int] | None = None,
    gradient_bound: float | None = None,
    **options: Any,
) -> Plan:
    """Adam with the papers' clipping of latent weights; `options` go to `Plan`."""
    steps_per_epoch = options.get("steps_per_epoch") or task.steps_per_epoch(batch_size)

    def optimizer(learning_rate: Any) -> optax.GradientTransformation:
        rates = schedule(decay, learning_rate, epochs, steps_per_epoch)
        if method.rule is None:
            tx = optax.adam(rates)
        else:
            train = lab_jax.lab if method.loss_aware else lab_jax.bwn
            rule = method.rule(groups=groups)
            tx = train(rates, quantizer=rule, mask=mask, clip=1.0)
        return tx if gradient_bound is None else optax.chain(optax.clip(gradient_bound), tx)

    initialize = None if method.rule is None else lab_jax.init
    hyper = {"learning_rate": rate}
    return Plan(optimizer, epochs, batch_size, hyper, initialize=initialize, **options)


def network_options(method: Method) -> dict[str, Any]:
    """The paper's image networks normalize every layer, and start at half of Glorot's range."""
    return {
        "normalize_output": True,
        "norm_epsilon": 1e-4,
        "activation": lab_jax.sign if method.binary_activations else nn.relu,
        "kernel_init": nn.initializers.variance_scaling(0.25, "fan_avg", "uniform"),
    }


def mlp_task(method: Method, images: Images, hidden: tuple[int, ...], valid: int) -> tasks.Task:
    """The paper's dense network with the squared hinge loss."""
    model = networks.MLP(hidden, images.classes, **network_options(method))
    return tasks.classification(model, images, valid=valid, loss=tasks.squared_hinge)


def whitening(images: Images) -> Callable[[jax.Array], jax.Array]:
    """Returns global contrast normalization and then ZCA, fitted on 10,000 training images."""

    def contrast(batch: Any) -> Any:
        flat = batch.reshape(len(batch), -1).astype(np.float32)
        flat = flat - flat.mean(1, keepdims=True)
        return flat / ((flat**2).mean(1, keepdims=True) + 10) ** 0.5

    sample = contrast(np.asarray(images.train_images[:10_000]))
    mean = sample.mean(0, keepdims=True)
    variances, axes = np.linalg.eigh((sample - mean).T @ (sample - mean) / len(sample))
    matrix = (axes / np.sqrt(variances + 0.1)) @ axes.T
    return lambda batch: ((contrast(batch) - mean) @ matrix).reshape(batch.shape)


class LSTM(nn.Module):
    """The paper's character model: one LSTM layer, its four gates fused."""

    vocabulary: int
    cells: int
    binary_activations: bool = False
    embedding: int = 0  # The width of a float embedding; 0 gives the paper's one-hot inputs.

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        uniform = functools.partial(jax.random.uniform, minval=-0.08, maxval=0.08)
        inputs = self.param("input", uniform, (self.embedding or self.vocabulary, 4 * self.cells))
        if self.embedding:
            table = self.param("embedding", jax.random.normal, (self.vocabulary, self.embedding))
            inputs = table @ inputs
        recurrent = self.param("recurrent", uniform, (self.cells, 4 * self.cells))
        bias = self.param("bias", nn.initializers.zeros, (1, 4 * self.cells))
        squash = lab_jax.sign if self.binary_activations else jnp.tanh

        def step(carry: tuple[jax.Array, jax.Array], drive: jax.Array) -> tuple[Any, jax.Array]:
            cell, hidden = carry
            write, keep, new, read = jnp.split(drive + hidden @ recurrent, 4, -1)
            cell = nn.sigmoid(keep) * cell + nn.sigmoid(write) * jnp.tanh(new)
            hidden = nn.sigmoid(read) * squash(cell)
            return (cell, hidden), hidden

        drives = nn.one_hot(tokens.T, self.vocabulary) @ (inputs + bias)
        zeros = jnp.zeros((len(tokens), self.cells))
        _, hiddens = jax.lax.scan(step, (zeros, zeros), drives)
        return nn.Dense(self.vocabulary, kernel_init=uniform, name="output")(hiddens).swapaxes(0, 1)


def lstm_plan(method: Method, task: tasks.Task, *recipe: Any, **options: Any) -> Plan:
    """Gives each of the eight gate matrices its own scale, and leaves the output layer float."""
    mask = lambda params: {name: name in ("input", "recurrent") for name in params}
    monitor = lambda grads, before, after: {"log_gradient_norm": _log_norm(grads)}
    options |= {"mask": mask, "groups": {-1: 4}, "gradient_bound": 5.0, "monitor": monitor}
    return plan(method, task, *recipe, **options)


def _log_norm(tree: Any) -> jax.Array:
    """Returns log10 of the norm, whose square overflows once gradients explode."""
    peak = optax.tree.norm(tree, "inf")
    return jnp.log10(peak) + jnp.log10(optax.tree.norm(optax.tree.scale(1 / peak, tree)))


def tuned_repeats(
    run: Run, name: str, task: tasks.Task, start: Plan, rates: Sequence[float], seeds: int
) -> tuple[float, list[Result]]:
    """Returns the rate with the lowest validation loss on the first seed, and each seed's run."""
    if not rates:
        raise UsageError("No learning rate is given: set at least one.")
    grid = [{"learning_rate": rate} for rate in rates]
    best, first = run.tune(name, task, start, grid, by="valid_loss")
    others = [dataclasses.replace(best, seed=seed) for seed in run.seeds(seeds)[1:]]
    rest = [run.train(f"{name}, seed {other.seed}", task, other) for other in others]
    return best.hyper["learning_rate"], [first, *rest]


def test_errors(results: Iterable[Result]) -> list[float]:
    """Each run's test error in percent, at its best validation epoch."""
    return [100 * result.at_best("test_error", by="valid_error") for result in results]


def test_losses(results: Iterable[Result]) -> list[float]:
    """Each run's test loss at its best validation epoch."""
    return [result.at_best("test_loss", by="valid_loss") for result in results]


def report_images(run: Run, dataset: str, runs: Runs, published: Sequence[float]) -> None:
    """Adds the table and the curves of an image experiment."""
    paper = dict(zip(PAPER_METHODS, published, strict=False))
    rows = [
        {"method": name, "test error, %": spread(test_errors(results)), "paper": paper.get(name)}
        for name, results in runs.items()
    ]
    run.report.table(f"Test error on {dataset} at the best validation epoch", rows)
    caption = f"Training on {dataset}. Bands span the seeds."
    with run.report.figure(f"curves-{dataset}", caption, columns=2) as axes:
        plots.curves(axes[0], runs, "batch_loss", log=True, legend=False)
        plots.curves(
            axes[1], runs, "valid_error", ylabel="validation error", log=True, legend=False
        )
        axes[1].legend(loc="center left", bbox_to_anchor=(1, 0.5))


def report_text(
    run: Run, runs: Runs, rates: Mapping[str, float], published: Sequence[float] = ()
) -> None:
    """Adds the table and the curves of a language experiment."""
    paper = dict(zip(PAPER_METHODS, published, strict=False))
    losses = {name: spread(test_losses(results)) for name, results in runs.items()}
    rows = [
        {
            "method": name,
            "learning rate": rates[name],
            "test cross-entropy": loss,
            "ratio to float": loss.mean / losses["float"].mean if "float" in losses else None,
            "paper": paper.get(name),
        }
        for name, loss in losses.items()
    ]
    run.report.table("Nats a character at the best validation epoch", rows)
    with run.report.figure(
        "curves", "Validation loss. Bands span the seeds.", size=(6.4, 3.6)
    ) as ax:
        plots.curves(ax, runs, "valid_loss", ylabel="validation cross-entropy, nats", legend=False)
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
