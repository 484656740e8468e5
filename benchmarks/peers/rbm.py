"""RBMs in scikit-learn, learnergy and rbms."""

import time
from typing import Any

import numpy as np

from ..harness.timing import Timing, measure


def sklearn_epoch(device: str, path: str, hidden: int) -> Timing:
    """One epoch of PCD-1, in float32, on the CPU whatever the device."""
    from sklearn.neural_network import BernoulliRBM

    data = np.load(path)
    model = BernoulliRBM(hidden, learning_rate=0.1, batch_size=100, n_iter=1, random_state=0)
    return measure(lambda: model.fit(data))


def learnergy_epoch(device: str, path: str, hidden: int) -> Timing:
    """One epoch of CD-1 through `fit`."""
    import torch
    from learnergy.models.bernoulli import RBM

    data = torch.from_numpy(np.load(path)).to(device)
    dataset = torch.utils.data.TensorDataset(data, torch.zeros(len(data)))
    model = RBM(data.shape[1], hidden, learning_rate=0.1, use_gpu=device == "cuda")
    return measure(lambda: model.fit(dataset, batch_size=100, epochs=1))


def torch_binomial(device: str, count: int) -> Timing:
    """Binomial draws with 255 trials, from normal logits of deviation 2."""
    import torch

    logits = 2 * torch.randn(count, device=device)
    trials = torch.full_like(logits, 255)
    return measure(lambda: torch.binomial(trials, logits.sigmoid())[0].item())


def sklearn_method(device: str, path: str, hidden: int, method: str) -> Timing:
    """A method of a fitted `BernoulliRBM`."""
    from sklearn.neural_network import BernoulliRBM

    data = np.load(path)
    model = BernoulliRBM(hidden, n_iter=1, random_state=0).fit(data[:10])
    return measure(lambda: getattr(model, method)(data))


def rbms_potts(
    path: str,
    symbols: int,
    hidden: int,
    optimizer: str,
    rate: float,
    stops: list[int],
    seed: int,
) -> list[dict[str, Any]]:
    """Centered PCD-1 with batches of 100 and as many chains, as `rbms train` runs it, on the CPU.

    Returns the time and the parameters, in our layout, after each number of steps in `stops`.
    """
    import torch
    from rbms.dataset.dataset_class import RBMDataset
    from rbms.optim import setup_optim
    from rbms.potts_bernoulli.classes import PBRBM
    from rbms.sampler import PCD

    torch.manual_seed(seed)
    x = np.load(path)
    ones = np.ones(len(x))
    if x.max() + 1 != symbols:
        raise ValueError("rbms counts the symbols by the largest, which this alignment lacks.")
    dataset = RBMDataset(x, ones, ones, ones, "sequences", "categorical", "cpu")
    model = PBRBM.init_parameters(hidden, dataset, "cpu", torch.float32)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    options = {"optim": optimizer, "learning_rate": rate, "max_lr": 10}
    (stepper,) = setup_optim(optimizer, options | {"scale_lr": False, "mult_optim": False}, model)
    sampler, snapshots, seconds = PCD(model, model.init_chains(100), num_steps=1), [], 0.0
    for step in range(1, stops[-1] + 1):
        started, batch = time.perf_counter(), dataset.batch(100)
        stepper.zero_grad(set_to_none=False)
        data = model.init_chains(len(batch["data"]), batch["weights"], batch["data"])
        model.compute_gradient(data, sampler.get_conf_grad(batch["data"]), centered=True)
        stepper.step()
        model.post_grad_update()
        seconds += time.perf_counter() - started
        if step in stops:
            params = {
                "kernel": model.weight_matrix.reshape(-1, hidden).tolist(),
                "visible_bias": model.vbias.ravel().tolist(),
                "hidden_bias": model.hbias.tolist(),
            }
            snapshots.append({"steps": step, "seconds": seconds, "params": params})
    return snapshots
