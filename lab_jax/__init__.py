"""Loss-aware binarization and quantization as an optax transformation."""

from lab_jax._activations import sign
from lab_jax._curvature import Curvature, constant, hutchinson, second_moment
from lab_jax._quantizers import Grouping, Quantizer, binary, multibit, ternary, twn
from lab_jax._selection import default_mask
from lab_jax._state import LossAwareState, init, latent_params, quantized_params
from lab_jax._transform import binary_connect, bwn, lab, loss_aware

__all__ = [
    "Curvature",
    "Grouping",
    "LossAwareState",
    "Quantizer",
    "binary",
    "binary_connect",
    "bwn",
    "constant",
    "default_mask",
    "hutchinson",
    "init",
    "lab",
    "latent_params",
    "loss_aware",
    "multibit",
    "quantized_params",
    "second_moment",
    "sign",
    "ternary",
    "twn",
]
