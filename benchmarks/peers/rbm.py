"""Binary RBMs in scikit-learn and learnergy, on the data that `speed/rbm.py` saves."""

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
