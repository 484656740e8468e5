"""The one table of JAX's primitives. A pass must assume the worst of any that is not listed."""

import enum

from jax.extend.core import JaxprEqn


class Trait(enum.Flag):
    """What a pass may assume of a primitive."""

    ELEMENTWISE = enum.auto()  # Each entry of the result depends on that entry of each operand.
    COPY = enum.auto()  # The result is the operand, perhaps in another dtype or on other devices.
    RESHAPE = enum.auto()  # It adds, drops or regroups axes, and keeps the entries in order.
    REARRANGE = enum.auto()  # It selects, reorders or joins entries at places known in advance.
    REDUCTION = enum.auto()  # It removes the axes `params["axes"]`, whatever their order.
    POOL = enum.auto()  # It reduces over a sliding window.
    PRODUCT = enum.auto()  # A contraction, linear in each of its two operands.
    LINEAR = enum.auto()  # Linear in all its operands together.
    OPAQUE = enum.auto()  # It has no reverse-mode derivative of its own.
    TRANSPOSE_ONLY = enum.auto()  # A `custom_vjp` in forward mode, which cannot be evaluated.


_GROUPS = {
    Trait.ELEMENTWISE | Trait.COPY | Trait.LINEAR: (
        "copy device_put name pvary reshard sharding_constraint"
    ),
    Trait.ELEMENTWISE | Trait.COPY: "convert_element_type stop_gradient",
    Trait.ELEMENTWISE | Trait.LINEAR: "add add_any neg sub",
    Trait.ELEMENTWISE: (
        "abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp cos "
        "cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le "
        "lgamma log log1p logistic lt max min mul ne not one_minus_square or pow rem round rsqrt "
        "select_n sign sin sinh sqrt square tan tanh xor"
    ),
    Trait.RESHAPE | Trait.LINEAR: "broadcast_in_dim reshape squeeze",
    Trait.REARRANGE | Trait.LINEAR: "concatenate rev slice split transpose",
    Trait.REDUCTION | Trait.LINEAR: "reduce_sum",
    Trait.REDUCTION: "reduce_and reduce_max reduce_min reduce_or reduce_prod",
    Trait.POOL: "reduce_window_max reduce_window_min reduce_window_sum",
    Trait.PRODUCT: "conv_general_dilated dot_general",
    Trait.OPAQUE: "ffi_call pallas_call pure_callback while",
    Trait.TRANSPOSE_ONLY: "call_hi_primitive_linearized custom_lin",
}
_TRAITS = {name: traits for traits, names in _GROUPS.items() for name in names.split()}


def has(eqn: JaxprEqn, traits: Trait) -> bool:
    """Whether an equation's primitive has any of the traits."""
    return bool(_TRAITS.get(eqn.primitive.name, Trait(0)) & traits)
