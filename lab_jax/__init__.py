"""Loss-aware binarization and quantization as an optax transformation."""

from lab_jax._src.activations import int8, sign
from lab_jax._src.alias import binary_connect, bwn, lab
from lab_jax._src.calibration.budget import allocate_bits
from lab_jax._src.calibration.quantize import quantize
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
from lab_jax._src.export.packed import PackedArray, pack, unpack
from lab_jax._src.export.products import matmul
from lab_jax._src.export.running import with_packed
from lab_jax._src.quantizers.alias import binary, multibit, ternary, twn
from lab_jax._src.quantizers.rules import Quantizer
from lab_jax._src.quantizers.sharing import Grouping
from lab_jax._src.selection import default_mask
from lab_jax._src.start import init, upgrade_state
from lab_jax._src.state import LossAwareState, latent_params, quantized_params
from lab_jax._src.transform import loss_aware

__all__ = [
    "ConvergenceCheck",
    "Curvature",
    "Grouping",
    "LossAwareState",
    "PackedArray",
    "Quantizer",
    "Summary",
    "allocate_bits",
    "binary",
    "binary_connect",
    "bwn",
    "check_convergence",
    "constant",
    "default_mask",
    "flip_rate",
    "hutchinson",
    "init",
    "int8",
    "lab",
    "latent_params",
    "load",
    "loss_aware",
    "matmul",
    "multibit",
    "pack",
    "quantization_error",
    "quantize",
    "quantized_params",
    "save",
    "second_moment",
    "sign",
    "summary",
    "ternary",
    "twn",
    "unpack",
    "upgrade_state",
    "with_packed",
]
