"""The dense and the convolutional layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax.typing import DTypeLike

from _lossax.checks import check_count
from rbm_jax._src.model.base import Layer, Shape
from rbm_jax._src.model.convolution import Window, convolve
from rbm_jax._src.model.units import Bernoulli, Unit, check_units

_BERNOULLI = Bernoulli()
_SMALL_NORMAL = nnx.initializers.normal(0.01)


class RBM(Layer):
    """A restricted Boltzmann machine that joins every visible unit to every hidden one.

    A batch of images is flattened for it. See `Layer` for the energy and the methods.

    Args:
        n_visible: The number of inputs.
        n_hidden: The number of hidden units.
        visible: The kind of visible unit.
        hidden: The kind of hidden unit.
        dtype: The type of the products with the kernel; by default that of their operands.
            Probabilities and draws always use float32 or wider.
        param_dtype: The type of the parameters.
        kernel_init: Makes the kernel, of shape `(n_visible, n_hidden)`. It has `n` times as many
            rows for `Categorical(n)` units.
        rngs: Supplies the `params` key.

    Examples:
        >>> rbm = RBM(6, 4, rngs=nnx.Rngs(0))
        >>> rbm(jnp.ones((3, 6))).shape, rbm.free_energy(jnp.ones((3, 6))).shape
        ((3, 4), (3,))
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        visible: Unit = _BERNOULLI,
        hidden: Unit = _BERNOULLI,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _SMALL_NORMAL,
        rngs: nnx.Rngs,
    ):
        check_count("n_visible", n_visible)
        check_count("n_hidden", n_hidden)
        self.n_visible, self.n_hidden = int(n_visible), int(n_hidden)
        check_units(visible, hidden)
        kernel_shape = (self.n_visible * visible.width, self.n_hidden)
        kernel = kernel_init(rngs.params(), kernel_shape, param_dtype)
        super().__init__((self.n_visible,), (self.n_hidden,), kernel, visible, hidden, dtype)

    def _linear(self, v: jax.Array, kernel: jax.Array) -> jax.Array:
        return jnp.tensordot(v, kernel, (-1, 0))

    def _adjoint(self, h: jax.Array, kernel: jax.Array) -> jax.Array:
        return jnp.tensordot(h, kernel, (-1, 1))


class ConvRBM(Layer):
    """An RBM whose weights are a strided convolution, with one bias for each channel.

    The way down is the exact adjoint of the way up, so it restores any input size. See
    `Layer` for the energy and the methods, and `RBM` for the other arguments.

    Args:
        visible_shape: One example's shape: one to three spatial axes, then the channels.
        features: The number of hidden channels.
        kernel_size: The filter's size, for all spatial axes or for each.
        strides: The step between filter positions, likewise.
        padding: Zeros added at both ends of an axis, likewise. The default,
            `(kernel_size - 1) // 2`, lets the default filter halve the image.

    Examples:
        >>> rbm = ConvRBM((9, 12, 3), 8, rngs=nnx.Rngs(0))
        >>> rbm.hidden_shape, rbm.reconstruct(jnp.ones((2, 9, 12, 3))).shape
        ((4, 6, 8), (2, 9, 12, 3))
    """

    def __init__(
        self,
        visible_shape: Sequence[int],
        features: int,
        kernel_size: int | Sequence[int] = 4,
        strides: int | Sequence[int] = 2,
        *,
        padding: int | Sequence[int] | None = None,
        visible: Unit = _BERNOULLI,
        hidden: Unit = _BERNOULLI,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _SMALL_NORMAL,
        rngs: nnx.Rngs,
    ):
        if not isinstance(visible_shape, Sequence) or not 2 <= len(visible_shape) <= 4:
            raise ValueError(
                f"`visible_shape` must be a shape such as (28, 28, 1); got {visible_shape!r}."
            )
        check_count("features", features)
        shape = _per_axis("visible_shape", visible_shape, len(visible_shape))
        rank = len(shape) - 1
        self.features = int(features)
        self.kernel_size = _per_axis("kernel_size", kernel_size, rank)
        self.strides = _per_axis("strides", strides, rank)
        padding = [(size - 1) // 2 for size in self.kernel_size] if padding is None else padding
        self.padding = _per_axis("padding", padding, rank, minimum=0)
        axes = zip(shape[:-1], self.kernel_size, self.strides, self.padding, strict=True)
        positions = tuple((n + 2 * p - f) // s + 1 for n, f, s, p in axes)
        if min(positions) < 1:
            raise ValueError(
                f"`kernel_size` {self.kernel_size} does not fit in an input of shape {shape}. "
                "Use a smaller filter, more padding or fewer layers."
            )
        check_units(visible, hidden)
        kernel_shape = (*self.kernel_size, shape[-1] * visible.width, self.features)
        kernel = kernel_init(rngs.params(), kernel_shape, param_dtype)
        super().__init__(shape, (*positions, self.features), kernel, visible, hidden, dtype)

    def _linear(self, v: jax.Array, kernel: jax.Array) -> jax.Array:
        padding = tuple((p, p) for p in self.padding)
        return convolve(v, kernel, Window(self.strides, padding, (1,) * len(padding)))

    def _adjoint(self, h: jax.Array, kernel: jax.Array) -> jax.Array:
        axes = zip(self.visible_shape, self.kernel_size, self.strides, self.padding, strict=False)
        # The remainder restores the rows and columns that the last stride did not reach.
        padding = tuple((f - 1 - p, f - 1 - p + (n + 2 * p - f) % s) for n, f, s, p in axes)
        flipped = jnp.flip(kernel, range(kernel.ndim - 2)).swapaxes(-1, -2)
        return convolve(h, flipped, Window((1,) * len(padding), padding, self.strides))


def _per_axis(name: str, value: int | Sequence[int], rank: int, minimum: int = 1) -> Shape:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"`{name}` must be an integer or {rank} integers; got {value!r}.")
    for entry in values:
        check_count(name, entry, minimum)
    return tuple(map(int, values))
