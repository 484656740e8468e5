"""Loss-aware binarization and quantization as an optax transformation."""

from lab_jax._src.activations import sign
from lab_jax._src.curvature import Curvature, constant, hutchinson, second_moment
from lab_jax._src.diagnostics import (
    ConvergenceCheck,
    Summary,
    check_convergence,
    flip_rate,
    quantization_error,
    summary,
)
from lab_jax._src.export.files import load, save
from lab_jax._src.export.matmul import matmul
from lab_jax._src.export.packed import PackedArray, pack, unpack
from lab_jax._src.quantizers.rules import Grouping, Quantizer, binary, multibit, ternary, twn
from lab_jax._src.selection import default_mask
from lab_jax._src.state import LossAwareState, init, latent_params, quantized_params
from lab_jax._src.transform import binary_connect, bwn, lab, loss_aware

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
