"""A ready training loop."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tqdm import tqdm

from _lossax.checks import check_count, check_number
from _lossax.io.files import PathLike, lock
from _lossax.sharding import fetch
from rbm_jax._src.model.base import Layer, check_scale
from rbm_jax._src.model.layers import RBM
from rbm_jax._src.model.stack import Model, coupling_of, layers_of
from rbm_jax._src.sampling.enumeration import activations, state_bits
from rbm_jax._src.sampling.samplers import (
    ContrastiveDivergence,
    ExactDraws,
    PersistentChains,
    Sampler,
)
from rbm_jax._src.training import checkpoints
from rbm_jax._src.training.batches import ArrayBatches, Batches, IterableBatches, is_array
from rbm_jax._src.training.devices import data_parallel, replicate
from rbm_jax._src.training.loss import as_sparsity
from rbm_jax._src.training.stage import History, Log, Stage
from rbm_jax._src.training.step import Trainer

_MAX_EXACT_VALUES = 2**22  # States times units in a step: 12 binary hidden units on MNIST.


def fit(
    model: Model,
    data: ArrayLike | Iterable[ArrayLike],
    *,
    key: jax.Array,
    epochs: int = 10,
    batch_size: int = 100,
    prepare: Callable[[Any], ArrayLike] | None = None,
    weights: ArrayLike | None = None,
    known: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    learning_rate: float | None = None,
    sampler: Sampler | None = None,
    centering: bool = True,
    sparsity: float | None = None,
    sparsity_cost: float = 1.0,
    greedy: bool | None = None,
    mesh: Mesh | None = None,
    checkpoint_dir: PathLike | None = None,
    callback: Callable[[History], bool | None] | None = None,
    progress: bool = True,
) -> History:
    """Trains a layer or a stack in place, by minimizing `contrastive_loss`.

    A layer whose visible biases are all zero first gets `Layer.init_from_data`. The data
    stay where they are, and reach the device 16 MB at a time.

    Args:
        model: What to train. It holds the newest parameters after each epoch.
        data: An array, data frame or sparse matrix of examples, shuffled anew in each epoch; a
            short last batch is filled from the epoch's first examples. Or an iterable of batches,
            read once in each epoch, and beforehand for a new layer's biases and for checkpoints.
        key: Sets the order of the data and all draws.
        epochs: Passes over the data.
        batch_size: Examples in a step, when `data` is an array.
        prepare: Maps examples from `data`, some at a time, to the model's inputs. With
            `lambda x: x / np.float32(255)`, 8-bit images or a memory map need no float copy.
        weights: One for each example of an array. Epochs hold the examples in these proportions.
        known: Booleans that broadcast to the shape of an array. Its other entries are ignored, may
            be NaN, and are drawn afresh for each step, so that the known ones' likelihood rises.
        optimizer: Any optax transformation; its `update` is given `value`, `grad` and `value_fn`.
            What it leaves alone does not move. By default, Adam at a rate that falls to zero along
            a cosine. Each new object is compiled anew.
        learning_rate: The default optimizer's first rate. By default each layer gets
            0.14 / √(the inputs of one hidden unit), and at most 0.03.
        sampler: The source of negative samples. By default a dense layer that is alone or tops a
            stack gets `ExactDraws` if it is small and not binary. Otherwise, a dense layer that is
            binary or categorical or tops a stack gets `PersistentChains`, and any other
            `ContrastiveDivergence`.
        centering: Whether to take steps as if both sides had their means subtracted. The model
            is the same, but it trains better, and equally well on inverted images. In joint
            training, a dense upper layer's biases also follow the drifting mean of its inputs.
        sparsity: A target for each hidden unit's mean, as in `contrastive_loss`.
        sparsity_cost: The factor on its penalty.
        greedy: Whether to train a stack's layers one after another, `epochs` each, rather than
            jointly. That is the default, unless the stack has a `coupling`.
        mesh: Each batch is split over its devices. By default the mesh that the data or the
            model is on, or that of `jax.set_mesh`. Every process passes the same data.
        checkpoint_dir: A local folder for the last finished epoch, which is saved every 30 seconds
            or so, and when the run ends or is interrupted. The same call then resumes it, with
            the unbroken run's result; one with other data, first parameters or settings is
            refused. With your own `optimizer`, `epochs` may be raised for a single stage.
        callback: Gets the history after each epoch. If it returns true, the run stops.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        Lists with an entry for each epoch: `step`; `seconds` so far, compiling included; the mean
        `loss`, from a dozen examples a step; and, on one fixed batch, the mean squared
        `reconstruction_error` and each layer's `code_variance`. Parallel tempering adds each
        layer's `swap_rates`.

    Raises:
        FloatingPointError: If training diverges. The model keeps its last finite epoch.

    Examples:
        >>> import numpy as np
        >>> from rbm_jax import RBM
        >>> rbm, data = RBM(4, 3, rngs=nnx.Rngs(0)), np.eye(4)[[0, 0, 0, 1]]
        >>> history = fit(rbm, data, key=jax.random.key(0), epochs=2, progress=False)
        >>> history["step"]
        [1, 2]
    """
    layers = layers_of(model)
    check_count("epochs", epochs)
    _check_options(key, optimizer, learning_rate, sampler)
    greedy = not coupling_of(model) if greedy is None else greedy
    stages = [(i, i + 1) for i in range(len(layers))] if greedy else [(0, len(layers))]
    penalty = as_sparsity(layers, sparsity, sparsity_cost)
    hidden = None if progress and not jax.process_index() else True
    log = Log(tqdm(total=epochs * len(stages), unit="epoch", disable=hidden), callback)
    with contextlib.ExitStack() as stack:
        stack.enter_context(log.bar)
        stack.enter_context(
            data_parallel(mesh, model, data if isinstance(data, jax.Array) else None)
        )
        batches = _batches(
            layers, data, key, batch_size, epochs * len(stages), prepare, weights, known
        )
        root = None
        if checkpoint_dir is not None:
            root = stack.enter_context(lock(checkpoint_dir, "`checkpoint_dir`", folder=True))
        version, described = (
            checkpoints.first_version(root),
            checkpoints.describe_data(batches) if root else {},
        )
        sample = batches.sample()
        check_scale(layers[0], sample)
        for start, stop in stages:
            trained = layers[start:stop]
            trainer = Trainer(
                graphs=tuple(map(nnx.graphdef, trained)),
                coupling=coupling_of(model),
                samplers=tuple(
                    sampler or _default_sampler(layers, i, version) for i in range(start, stop)
                ),
                optimizer=None if optimizer is None else _with_extra_args(optimizer),
                centering=centering,
                sparsity=penalty,
                missing=known is not None,
                natural_units=version > 1,
            )
            rates = _first_rates(trained, learning_rate) if optimizer is None else None
            stage = Stage(trainer, layers[:start], trained, batches, epochs, rates, replicate(key))
            saved = None
            if root:
                folder, settings = (
                    checkpoints.stage_folder(root, start),
                    stage.settings(last=stop == len(layers)),
                )
                saved = checkpoints.Checkpoints(folder, settings, described, version)
            if not stage.train(replicate(sample), saved, log):
                break
    return log.history


def _batches(
    layers: tuple[Layer, ...],
    data: Any,
    key: jax.Array,
    batch_size: int,
    passes: int,
    prepare: Any,
    weights: Any,
    known: Any,
) -> Batches:
    if is_array(data):
        seed = fetch(jax.random.key_data(key)).tolist()
        return ArrayBatches(layers[0], data, batch_size, seed, prepare, weights, known)
    if weights is not None or known is not None:
        raise ValueError(
            "`weights` and `known` need `data` as one array, which may be a memory map."
        )
    new = not all(fetch(layer.visible_bias[...]).any() for layer in layers)
    return IterableBatches(layers[0], data, passes, prepare, survey=new)


@functools.lru_cache(maxsize=32)  # The same object again reuses its compiled loop.
def _with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, optax.MultiSteps):  # optax's own wrapper would drop the extras.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def _default_sampler(layers: tuple[Layer, ...], index: int, version: int) -> Sampler:
    # Persistent chains give better likelihoods and samples, and CD better reconstructions.
    layer, top = layers[index], index == len(layers) - 1
    if not isinstance(layer, RBM):
        return ContrastiveDivergence()
    small = state_bits(layer) <= math.log2(_MAX_EXACT_VALUES / activations(layer))
    if top and small and not layer.binary and version > 1:
        return ExactDraws()
    if not (layer.binary or layer.visible.width > 1 or (top and index > 0)):
        return ContrastiveDivergence()
    # Chains with few hidden units change modes rarely, and their sweeps are cheap. With one sweep,
    # some runs on MNIST ended 2 nats or more below the rest; with four, none of 20 did.
    return PersistentChains(sweeps=4 if layer.binary and layer.n_hidden <= 32 else 1)


def _first_rates(layers: tuple[Layer, ...], learning_rate: float | None) -> list[float]:
    # Adam moves each weight by about its rate, and a unit with more inputs has smaller weights.
    # The factor is the best measured for binary MNIST, where it gives a rate of 0.005.
    inputs = [math.prod(layer.kernel.shape[:-1]) for layer in layers]
    return [float(learning_rate or min(0.14 / math.sqrt(count), 0.03)) for count in inputs]


def _check_options(key: Any, optimizer: Any, learning_rate: Any, sampler: Any) -> None:
    if not isinstance(key, jax.Array):
        raise TypeError(f"`key` must be such as `jax.random.key(0)`; got {key!r}.")
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps | None):
        raise TypeError(f"`optimizer` must be such as `optax.sgd(0.1)`; got {optimizer!r}.")
    if sampler is not None and not isinstance(sampler, Sampler):
        raise TypeError(f"`sampler` must be such as `PersistentChains()`; got {sampler!r}.")
    if learning_rate is None:
        return
    if optimizer is not None or callable(learning_rate):
        raise ValueError(
            "`learning_rate` is a number for the default optimizer. With an optimizer or a "
            "schedule of your own, pass only `optimizer=optax.adam(rate_or_schedule)`."
        )
    check_number("learning_rate", learning_rate, lambda r: 0 < r < math.inf, "a positive number")
