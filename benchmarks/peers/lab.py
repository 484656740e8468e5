"""Quantization-aware training in PyTorch: Brevitas, and PARQ from torchao."""

import itertools
from collections.abc import Callable
from typing import Any

from ..harness.timing import Timing, measure


def _layer(library: str, levels: int, inputs: int, outputs: int) -> Any:
    import torch

    if library != "Brevitas":
        return torch.nn.Linear(inputs, outputs)
    from brevitas.nn import QuantLinear
    from brevitas.quant import Int8WeightPerTensorFloat, SignedBinaryWeightPerTensorConst

    if levels == 2:
        return QuantLinear(inputs, outputs, weight_quant=SignedBinaryWeightPerTensorConst)
    bits = levels.bit_length()  # Its narrow range has 2^bits - 1 levels, as ours does.
    return QuantLinear(
        inputs, outputs, weight_quant=Int8WeightPerTensorFloat, weight_bit_width=bits
    )


def _trainer(
    library: str, levels: int, widths: list[int], rate: float, anneal_steps: int, device: str
) -> tuple[Any, Any, Callable[[Any, Any], Any]]:
    """Returns the paper's dense network, its fused Adam, and a function that takes one step."""
    import torch

    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        linear = _layer(library, levels, inputs, outputs)
        torch.nn.init.xavier_uniform_(linear.weight, gain=0.5)
        layers += [linear, torch.nn.BatchNorm1d(outputs, eps=1e-4), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers[:-1]).to(device)
    kernels = {"params": [p for p in model.parameters() if p.dim() == 2]}
    rest = {"params": [p for p in model.parameters() if p.dim() < 2]}
    bits = {"quant_bits": {2: 1, 3: 0, 7: 3}[levels]}  # 0 is ternary; 3 has eight levels.
    optimizer = adam = torch.optim.Adam([kernels | bits, rest], rate, fused=True)
    if library == "PARQ":
        from torchao.prototype.parq import optim, quant

        prox = optim.ProxPARQ(0, anneal_steps) if anneal_steps else optim.ProxHardQuant()
        optimizer = optim.QuantOptimizer(adam, quant.LSBQuantizer(), prox)

    def step(images: Any, labels: Any) -> Any:
        targets = 2 * torch.nn.functional.one_hot(labels, widths[-1]) - 1
        loss = torch.relu(1 - targets * model(images)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, adam, step


def time_step(
    device: str, library: str, levels: int, widths: list[int], batch_size: int, autocast: bool
) -> Timing:
    """Times one training step; with `autocast`, its products are in bfloat16."""
    import torch

    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # As JAX does.
    _, _, step = _trainer(library, levels, widths, 1e-3, 0, device)
    images = torch.randn(batch_size, widths[0], device=device)
    labels = torch.arange(batch_size, device=device) % widths[-1]

    def call() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return step(images, labels).item()

    return measure(call, 1.5)


def train(
    library: str,
    levels: int,
    hidden: list[int],
    data: str,
    epochs: int,
    batch_size: int,
    rate: float,
    anneal: float,
    seed: int,
) -> dict[str, float]:
    """Trains on a cosine schedule, and returns the final error on each held-out split.

    `data` is an `.npz` file with `SPLIT_inputs` and `SPLIT_labels`. PARQ moves onto its
    grid over the share `anneal` of the steps.
    """
    import numpy as np
    import torch

    torch.manual_seed(seed)
    arrays = {name: torch.from_numpy(array) for name, array in np.load(data).items()}
    inputs, labels = arrays["train_inputs"], arrays["train_labels"].long()
    steps = len(inputs) // batch_size
    widths = [inputs.shape[1], *hidden, int(labels.max()) + 1]
    model, adam, step = _trainer(library, levels, widths, rate, int(anneal * epochs * steps), "cpu")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs * steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs))[: steps * batch_size].view(steps, -1):
            step(inputs[rows], labels[rows])
            schedule.step()
    model.eval()
    with torch.no_grad():
        wrong = {
            split: model(arrays[f"{split}_inputs"]).argmax(1) != arrays[f"{split}_labels"]
            for split in ("valid", "test")
        }
    return {f"{split}_error": mistakes.float().mean().item() for split, mistakes in wrong.items()}
