"""The kinds of layer, each seen as groups of rows a that meet a kernel: z = aᵀW.

Every kind has two methods. `project(data, vectors)` returns aᵀv for each row a, of shape
(groups, rows), given one vector v for each group. That is the layer itself with a kernel of one
output, so it needs no patch matrix. `rows(data, chosen)` returns some rows themselves, of shape
(groups, chosen, inputs), or all of them if `chosen` is `None`.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

EXACT = lax.Precision.HIGHEST  # Accelerators would round to TensorFloat-32 or bfloat16.


class Dense(NamedTuple):
    """A matrix product. The fields are axes of the operand that is not the kernel."""

    group_axes: tuple[int, ...]
    row_axes: tuple[int, ...]
    input_axes: tuple[int, ...]

    def rows(self, data: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        sizes = [math.prod(data.shape[axis] for axis in axes) for axes in self]
        rows = data.transpose(self.group_axes + self.row_axes + self.input_axes).reshape(sizes)
        return rows if chosen is None else rows[:, chosen]

    def project(self, data: jax.Array, vectors: jax.Array) -> jax.Array:
        return jnp.einsum("grn,gn->gr", self.rows(data), vectors, precision=EXACT)


class Convolution(NamedTuple):
    """A convolution. A row is a patch, ordered by position and then by channel."""

    window: tuple[int, ...]
    options: dict[str, Any]  # Keyword arguments of `lax.conv_general_dilated`.

    def project(self, data: jax.Array, vectors: jax.Array) -> jax.Array:
        groups, spatial = len(vectors), range(1, 1 + len(self.window))
        numbers = lax.ConvDimensionNumbers(
            lhs_spec=self.options["dimension_numbers"].lhs_spec,
            rhs_spec=(len(spatial) + 1, len(spatial), *range(len(spatial))),
            out_spec=(0, len(spatial) + 1, *spatial),
        )
        kernel = vectors.T.reshape(*self.window, -1, groups)
        options: dict[str, Any] = self.options | {"dimension_numbers": numbers}
        result = lax.conv_general_dilated(data, kernel, **options, precision=EXACT)
        return result.reshape(-1, groups).T

    def rows(self, data: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        options = self.options
        example, channel, *spatial = options["dimension_numbers"].lhs_spec
        gaps = zip(options["padding"], options["lhs_dilation"], strict=True)
        padding = [(0, 0, 0), *((*ends, dilation - 1) for ends, dilation in gaps), (0, 0, 0)]
        data = lax.pad(data.transpose(example, *spatial, channel), data.dtype.type(0), padding)
        # A patch is one gather from the padded pixels: its corner's index plus each tap's.
        taps = np.indices(self.window).reshape(len(spatial), -1).T * [options["rhs_dilation"]]
        last = np.subtract(data.shape[1:-1], taps[-1]) - 1
        grid = len(data), *(last // options["window_strides"] + 1).tolist()
        at = jnp.unravel_index(jnp.arange(math.prod(grid)) if chosen is None else chosen, grid)
        starts = [i * stride for i, stride in zip(at, (1, *options["window_strides"]), strict=True)]
        corners = jnp.ravel_multi_index(starts, data.shape[:-1], mode="clip")
        pixels = corners[:, None] + np.ravel_multi_index(taps.T, data.shape[1:-1])[None]
        patches = data.reshape(-1, data.shape[-1]).at[pixels].get(mode="clip")
        groups = options["feature_group_count"]
        patches = patches.reshape(*pixels.shape, groups, -1).transpose(2, 0, 1, 3)
        return patches.reshape(groups, len(corners), -1)


class Lookup(NamedTuple):
    """An embedding. The data are indices, and a row is the one-hot vector of an index."""

    table_shape: tuple[int, ...]  # The kernel's shape, with ones for its output axes.
    options: dict[str, Any]  # Keyword arguments of `lax.gather`.

    def project(self, data: jax.Array, vectors: jax.Array) -> jax.Array:
        table, sizes = vectors.reshape(self.table_shape), (1,) * len(self.table_shape)
        result = lax.gather(table, data, slice_sizes=sizes, fill_value=0, **self.options)
        return result.reshape(1, -1)

    def rows(self, data: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        # Counting from one leaves a row of zeros for an index out of bounds.
        size = math.prod(self.table_shape)
        indices = self.project(data, jnp.arange(1, size + 1)) - 1
        return jax.nn.one_hot(indices if chosen is None else indices[:, chosen], size)


Product: TypeAlias = Dense | Convolution | Lookup
