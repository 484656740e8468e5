"""loss-landscapes and PyHessian on the networks of `speed/landscape.py`."""

import itertools
from typing import Any

import numpy as np

from ..harness.timing import Timing, measure


def random_plane(device: str, model: str, count: int, num: int, channels_last: bool) -> Timing:
    """A filter-normalized plane of `num` × `num` points, on `count` examples."""
    import loss_landscapes
    import torch
    from loss_landscapes.metrics import Loss

    network = {"mlp": _mlp, "cnn": _cnn, "resnet": _resnet}[model]().to(device).eval()
    inputs = torch.randn(count, *((784,) if model == "mlp" else (3, 32, 32)), device=device)
    if channels_last:
        network, inputs = (x.to(memory_format=torch.channels_last) for x in (network, inputs))
    metric = Loss(torch.nn.CrossEntropyLoss(), inputs, torch.randint(10, (count,), device=device))
    with torch.no_grad():
        # Its directions are drawn on the default device.
        torch.set_default_device(device)
        return measure(
            lambda: loss_landscapes.random_plane(network, metric, 1, num, "filter", True), 3
        )


def eigenvalues(device: str, model: str, path: str, k: int) -> tuple[Timing, list[list[float]]]:
    """PyHessian's top eigenvalues of the network in an `.npz` file, from each of its runs."""
    import torch
    from pyhessian import hessian

    network = {"mlp": _mlp, "cnn": _cnn}[model]()
    with np.load(path) as file:
        inputs, labels, *weights = (torch.from_numpy(file[name]) for name in file.files)
    for parameter, values in zip(network.parameters(), weights, strict=True):
        parameter.data = values.contiguous()
    network, data = network.to(device), (inputs.to(device), labels.long().to(device))
    if model == "cnn":
        data = data[0].contiguous(memory_format=torch.channels_last), data[1]
    torch.manual_seed(0)
    found = []

    def call() -> None:
        operator = hessian(network, torch.nn.CrossEntropyLoss(), data, cuda=device == "cuda")
        found.append(sorted(operator.eigenvalues(top_n=k)[0], reverse=True))

    return measure(call), found


def _mlp() -> Any:
    from torch import nn

    hidden = nn.Linear(784, 512), nn.ReLU(True), nn.Linear(512, 256), nn.ReLU(True)
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def _cnn() -> Any:
    from torch import nn

    layers = []
    for channels in itertools.pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(*channels, 3, stride=2, padding=1), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))


def _resnet() -> Any:
    from torch import nn

    def normalized(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> Any:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        norm = nn.BatchNorm2d(outputs)
        nn.init.constant_(norm.bias, 0.01)  # loss-landscapes divides by the norm of each bias.
        return nn.Sequential(convolution, norm)

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            first = normalized(inputs, outputs, stride=stride)
            self.body = nn.Sequential(first, nn.ReLU(True), normalized(outputs, outputs))
            self.skip = nn.Identity() if stride == 1 else normalized(inputs, outputs, 1, stride)

        def forward(self, x: Any) -> Any:
            return self.body(x).add_(self.skip(x)).relu_()

    blocks = [Block(*pair) for pair in itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(normalized(3, 16), nn.ReLU(True), *blocks, *head)
