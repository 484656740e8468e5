"""curvlinops and hessian-eigenthings on the networks of `speed/curvature.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..harness.timing import measure
from .landscapes import _cnn, _mlp

ERROR = 1e-3  # The relative error that each of the top five eigenvalues must reach.
TOLERANCES = (0.3, 0.1, 0.03, 0.01, 1e-3)
PRODUCTS = 40  # For the trace and the density, where all three use the same estimators.


def loosest(solve: Callable[[Any], Any], settings: Any, exact: Any) -> Any:
    """Returns the first setting at which `solve` gives the eigenvalues to within `ERROR`."""
    reaches = lambda setting: np.abs(np.sort(solve(setting))[::-1] / exact - 1).max() <= ERROR
    return next(filter(reaches, settings), settings[-1])


def spectra(device: str, model: str, path: str, exact: list[float]) -> dict[str, dict[str, Any]]:
    """Returns, for each job and peer, a timing and the number of products."""
    import curvlinops
    import hessian_eigenthings as eigenthings
    import scipy.sparse.linalg
    import torch

    network, loss = {"mlp": _mlp, "cnn": _cnn}[model](), torch.nn.CrossEntropyLoss()
    with np.load(path) as file:
        inputs, labels, *weights = (torch.from_numpy(file[name]) for name in file.files)
    for parameter, values in zip(network.parameters(), weights, strict=True):
        parameter.data = values.contiguous()
    if model == "cnn":
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    network, data = network.to(device), [(inputs.to(device), labels.long().to(device))]
    linear = curvlinops.HessianLinearOperator(
        network, loss, list(network.parameters()), data, check_deterministic=False
    )
    operator = eigenthings.HessianOperator(network, data, eigenthings.supervised_loss(loss))
    passes: list[None] = []
    network.register_forward_hook(lambda *_: passes.append(None))  # One in each product.
    start = np.random.default_rng(0).normal(size=linear.shape[0]).astype(np.float32)

    def arpack(tolerance: float) -> Any:
        return scipy.sparse.linalg.eigsh(linear.to_scipy(), 5, which="LA", v0=start, tol=tolerance)[
            0
        ]

    def lanczos(steps: int) -> Any:
        return eigenthings.lanczos(
            operator, k=5, max_iter=steps, which="LA", seed=0
        ).eigenvalues.cpu()

    def timed(call: Callable[[], Any], counted: bool = False) -> Any:
        timing = measure(call, 0.0)
        passes.clear()
        if counted:
            call()
        return timing, len(passes) or PRODUCTS

    tolerance, steps = loosest(arpack, TOLERANCES, exact), loosest(lanczos, range(12, 61, 3), exact)
    density = lambda: eigenthings.spectral_density(operator, num_runs=1, lanczos_steps=PRODUCTS)
    return {
        "top five": {
            "curvlinops": timed(lambda: arpack(tolerance), counted=True),
            "hessian-eigenthings": timed(lambda: lanczos(steps), counted=True),
        },
        "trace": {
            "curvlinops": timed(lambda: curvlinops.hutchinson_trace(linear, PRODUCTS)),
            "hessian-eigenthings": timed(
                lambda: eigenthings.hutchinson(operator, num_samples=PRODUCTS)
            ),
        },
        "density": {"hessian-eigenthings": timed(density)},
    }
