"""The public quantizers: each checks its options and returns a rule."""

import dataclasses
from typing import Literal, Unpack

from _lossax.checks import check_count
from lab_jax._src.quantizers import grids, rules
from lab_jax._src.quantizers.rules import Quantizer
from lab_jax._src.quantizers.sharing import Grouping, Sharing

# Beyond these, levels or codes no longer fit their types, or normal levels coincide.
_MAX_BITS = {"linear": 8, "log": 6, "normal": 5}
_BLOCK_SIZE = 32  # That of GGUF's Q4_0 and Q8_0. A 16-bit scale then costs half a bit a weight.


def binary(*, scaled: bool = True, **grouping: Unpack[Grouping]) -> Quantizer:
    """Returns the one-bit rule q = α sign(w), with α = Σ d|w| / Σ d in each group.

    This minimises Σ d (q - w)². A constant `d` gives binary weight networks (BWN).

    Args:
        scaled: False fixes α = 1, as in BinaryConnect.
        **grouping: Which weights share a scale, by default a whole layer; see `Grouping`.

    Examples:
        >>> import jax.numpy as jnp
        >>> w, d = jnp.array([0.75, -0.5, 0.25, -0.125]), jnp.array([1.0, 3.0, 2.0, 2.0])
        >>> binary()(w, d).tolist()
        [0.375, -0.375, 0.375, -0.375]

    References:
        Hou, Yao and Kwok, Loss-aware Binarization of Deep Networks, ICLR 2017.
    """
    return rules.Binary(Sharing.of(**grouping), scaled)


def ternary(
    *,
    exact: bool | None = None,
    two_scales: bool = False,
    rounds: int = 1,
    **grouping: Unpack[Grouping],
) -> Quantizer:
    """Returns the rule that minimises Σ d (q - w)² over the levels {-α, 0, +α} (LAT).

    Args:
        exact: True sorts the weights at every step and finds the global minimum, which is slow
            for large leaves. False alternates between the codes and the scale, from TWN's codes
            at first and then from the last step's scale. By default the rule is exact when called
            directly, at the start of training and for leaves of up to 4,096 weights; larger
            leaves follow that minimum by alternating.
        two_scales: Fit the negative and the positive level separately (LAT2).
        rounds: Alternations in a training step, each a pass over the weights. The authors allow
            10; one keeps up, because the weights change little in a step.
        **grouping: Which weights share a scale; see `Grouping`.

    Examples:
        >>> import jax.numpy as jnp
        >>> w, d = jnp.array([1.0, -0.5, 0.125, -0.125]), jnp.array([1.0, 3.0, 2.0, 2.0])
        >>> ternary()(w, d).tolist()
        [0.625, -0.625, 0.0, 0.0]
        >>> ternary(two_scales=True)(w, d).tolist()
        [1.0, -0.5, 0.0, 0.0]

    References:
        Hou and Kwok, Loss-aware Weight Quantization of Deep Networks, ICLR 2018.
    """
    check_count("rounds", rounds)
    return rules.Ternary(Sharing.of(**grouping), exact, two_scales, rounds)


def twn(**grouping: Unpack[Grouping]) -> Quantizer:
    """Returns the rule of ternary weight networks, a baseline that ignores the curvature.

    Magnitudes up to 0.7 mean|w| become 0, and the others their mean.

    Examples:
        >>> import jax.numpy as jnp
        >>> twn()(jnp.array([1.0, -0.5, 0.125, -0.125])).tolist()
        [0.75, -0.75, 0.0, 0.0]
    """
    return rules.Twn(Sharing.of(**grouping))


def multibit(
    bits: int,
    spacing: Literal["linear", "log", "normal"] = "linear",
    *,
    symmetric: bool | None = None,
    zero_point: bool = False,
    rounds: int = 1,
    **grouping: Unpack[Grouping],
) -> Quantizer:
    """Returns the rule that lowers Σ d (q - w)² over a grid of up to 2^bits levels (LAQ).

    It searches a range of scales, and then alternates between the nearest codes and the
    least-squares scale. The authors' code starts from max|w| and keeps the ternary formula for the
    scale, which is not the minimiser.

    With no options it has all 2^bits levels, and a 16-bit scale for each 32 inputs of each output
    unit. `block_size=None` gives the paper's rule: one scale a layer, and 2^bits - 1 levels.

    Args:
        bits: Up to 8 with linear spacing, 6 with logarithmic and 5 with normal. One bit gives
            `binary`, and two symmetric bits give `ternary`.
        spacing: With k = 2^(bits-1), `"linear"` has the codes -k, ..., k - 1 and a scale of either
            sign. `"log"` has {0, ±1, ±2, ±4, ..., ±2^(k-2)}, and by default one scale a layer.
            `"normal"` has quantiles of the normal distribution; at 4 bits that is NF4.
        symmetric: Leave out the linear code -k. By default it is left out unless scales are by
            blocks, since only a small group is lopsided enough to use it.
        zero_point: Fit an offset beside each scale: q = scale * code + offset, with the codes
            0, ..., 2^bits - 1.
        rounds: Alternations in a training step, starting from the last step's scale.
        **grouping: Which weights share a scale; see `Grouping`.

    Examples:
        >>> import jax.numpy as jnp
        >>> multibit(3)(jnp.array([1.0, -0.75, 0.25, 0.01])).tolist()
        [1.0, -0.75, 0.25, 0.0]

    References:
        Hou and Kwok, Loss-aware Weight Quantization of Deep Networks, ICLR 2018.
        Dettmers et al., QLoRA: Efficient Finetuning of Quantized LLMs, NeurIPS 2023.
    """
    check_count("bits", bits)
    check_count("rounds", rounds)
    if spacing not in _MAX_BITS:
        raise ValueError(f'`spacing` must be "linear", "log" or "normal"; got {spacing!r}.')
    if bits > _MAX_BITS[spacing]:
        raise ValueError(
            f"`bits` must be at most {_MAX_BITS[spacing]} with {spacing} spacing; got {bits}."
        )
    if (zero_point and symmetric) or (
        spacing != "linear" and (zero_point or symmetric is not None)
    ):
        raise ValueError("Pass at most one of `symmetric`, `zero_point` and a nonlinear `spacing`.")
    if bits == 1 and not zero_point:
        return binary(**grouping)
    sharing = Sharing.of(**grouping)
    if spacing != "log" and grouping.keys() <= {"axis_name", "scale_dtype"}:
        sharing = dataclasses.replace(sharing, block_size=_BLOCK_SIZE, asked=False)
    if zero_point:
        return rules.ZeroPoint(sharing, int(bits), rounds)
    if spacing == "linear":
        symmetric = sharing.block_size is None if symmetric is None else symmetric
    if bits == 2 and (symmetric or spacing == "log"):
        return rules.Ternary(sharing, None, False, rounds)
    linear = grids.LinearGrid if symmetric else grids.FullGrid
    grid = {"linear": linear, "log": grids.LogGrid, "normal": grids.NormalGrid}[spacing]
    return rules.Multibit(sharing, int(bits), grid, rounds)
