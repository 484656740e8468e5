"""Loss-aware binarization and quantization as an optax transformation."""

from lab_jax._activations import sign
from lab_jax._curvature import Curvature, constant, hutchinson, second_moment
from lab_jax._diagnostics import (
    ConvergenceCheck,
    Summary,
    check_convergence,
    flip_rate,
    quantization_error,
    summary,
)
from lab_jax._files import load, save
from lab_jax._matmul import matmul
from lab_jax._packed import PackedArray, pack, unpack
from lab_jax._quantizers import Grouping, Quantizer, binary, multibit, ternary, twn
from lab_jax._selection import default_mask
from lab_jax._state import LossAwareState, init, latent_params, quantized_params
from lab_jax._transform import binary_connect, bwn, lab, loss_aware

__all__ = [
    "ConvergenceCheck",
    "Curvature",
    "Grouping",
    "LossAwareState",
    "PackedArray",
    "Quantizer",
    "Summary",
    "binary",
    "binary_connect",
    "bwn",
    "check_convergence",
    "constant",
    "default_mask",
    "flip_rate",
    "hutchinson",
    "init",
    "lab",
    "latent_params",
    "load",
    "loss_aware",
    "matmul",
    "multibit",
    "pack",
    "quantization_error",
    "quantized_params",
    "save",
    "second_moment",
    "sign",
    "summary",
    "ternary",
    "twn",
    "unpack",
]
