"""A channels-last convolution whose kernel gradient stays fast inside a compiled loop."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Window(NamedTuple):
    """How a filter moves over the input; each field has an entry for each spatial axis."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]  # Of the input.
    precision: str | None = None  # A derivative may be traced after the caller's setting has ended.


def convolve(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Convolves examples that have any batch axes."""
    batch = x.shape[: 1 - kernel.ndim]
    window = window._replace(precision=jax.config.values["jax_default_matmul_precision"])
    y = _convolve(x.reshape(-1, *x.shape[len(batch) :]), kernel, window)
    return y.reshape(*batch, *y.shape[1:])


def _direct(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    spatial = "XYZ"[: kernel.ndim - 2]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return jax.lax.conv_general_dilated(
        x, kernel, *window[:3], dimension_numbers=layout, precision=window.precision
    )


def _by_patches(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    edges = [(*ends, gap - 1) for ends, gap in zip(window.padding, window.dilation, strict=True)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    reach = np.subtract(x.shape[1:-1], kernel.shape[:-2]) + 1
    shifted = [
        jax.lax.slice(x, (0, *at, 0), (len(x), *(reach + at), x.shape[-1]), (1, *window.strides, 1))
        for at in np.ndindex(kernel.shape[:-2])
    ]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return jnp.tensordot(jnp.concatenate(shifted, -1), matrix, 1, precision=window.precision)


_convolve = jax.custom_jvp(_direct, nondiff_argnums=(2,))


@_convolve.defjvp
def _convolve_jvp(
    window: Window, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_dot, kernel_dot) = primals, tangents
    patches, direct = (functools.partial(form, window=window) for form in (_by_patches, _direct))
    if any(jax.typeof(x).sharding.spec):
        # JAX cannot take a convolution's kernel gradient over a batch on an explicit mesh axis.
        through_kernel = patches(x, kernel_dot)
    else:
        # Inside a loop, XLA's CPU backend is slow at that gradient: as a matrix product, an epoch
        # of a colour stack takes under half the time.
        through_kernel = jax.lax.platform_dependent(x, kernel_dot, cpu=patches, default=direct)
    return _convolve(x, kernel, window), _direct(x_dot, kernel, window) + through_kernel
