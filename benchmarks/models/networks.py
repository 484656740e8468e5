"""The networks that experiments share, in stock Flax Linen. Each is called as ``(x, train)``."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Activation = Callable[[jax.Array], jax.Array]


class _Classifier(nn.Module, kw_only=True):
    """The options common to the image classifiers."""

    batch_norm: bool = True
    normalize_output: bool = False  # The binarization paper normalizes its logits too.
    norm_epsilon: float = 1e-5
    activation: Activation = nn.relu
    dropout: float = 0.0
    kernel_init: nn.initializers.Initializer = nn.initializers.he_normal()
    dtype: Any = None  # Of the products; the parameters stay float32.

    @nn.nowrap
    def dense(self, x: jax.Array, features: int) -> jax.Array:
        return nn.Dense(features, kernel_init=self.kernel_init, dtype=self.dtype)(x)

    @nn.nowrap
    def conv(self, x: jax.Array, features: int, size: int = 3, stride: int = 1) -> jax.Array:
        options = {"kernel_init": self.kernel_init, "dtype": self.dtype}
        return nn.Conv(features, (size, size), stride, use_bias=not self.batch_norm, **options)(x)

    @nn.nowrap
    def norm(self, x: jax.Array, train: bool) -> jax.Array:
        if not self.batch_norm:
            return x
        return nn.BatchNorm(not train, momentum=0.9, epsilon=self.norm_epsilon)(x)

    @nn.nowrap
    def head(self, x: jax.Array, hidden: tuple[int, ...], classes: int, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for features in hidden:
            x = self.activation(self.norm(self.dense(x, features), train))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        x = self.dense(x, classes)
        return self.norm(x, train) if self.normalize_output else x


class MLP(_Classifier):
    """Dense layers of the widths in ``hidden``, then the logits."""

    hidden: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self.head(x, self.hidden, self.classes, train)


class CNN(_Classifier):
    """3×3 convolutions of stride 2, then the logits."""

    channels: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for features in self.channels:
            x = self.activation(self.norm(self.conv(x, features, stride=2), train))
        return self.head(x, (), self.classes, train)


class VGG(_Classifier):
    """Blocks of two 3×3 convolutions and a max-pool, doubling in width, then dense layers."""

    width: int
    classes: int
    blocks: int = 3
    hidden: tuple[int, ...] = (1024, 1024)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for block in range(self.blocks):
            x = self.activation(self.norm(self.conv(x, self.width << block), train))
            # Pooling before the activation matters once activations are binary.
            x = nn.max_pool(self.conv(x, self.width << block), (2, 2), (2, 2))
            x = self.activation(self.norm(x, train))
        return self.head(x, self.hidden, self.classes, train)


class NIN(_Classifier):
    """Network in Network: blocks of one wide and two 1×1 convolutions, then an average."""

    width: int
    classes: int
    sizes: tuple[int, ...] = (5, 5, 3)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for block, first in enumerate(self.sizes):
            if block:
                x = nn.max_pool(x, (2, 2), (2, 2))
                x = nn.Dropout(self.dropout, deterministic=not train)(x)
            for size in (first, 1, 1):
                x = self.activation(self.norm(self.conv(x, self.width, size), train))
        return self.head(x.mean((1, 2)), (), self.classes, train)


class ResNet(_Classifier):
    """The CIFAR residual network; three stages of five blocks make ResNet-32."""

    width: int
    classes: int
    blocks: tuple[int, ...] = (5, 5, 5)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = self.activation(self.norm(self.conv(x, self.width), train))
        for stage, blocks in enumerate(self.blocks):
            for block in range(blocks):
                width, stride = self.width << stage, 2 if stage and not block else 1
                y = self.activation(self.norm(self.conv(x, width, stride=stride), train))
                y = self.norm(self.conv(y, width), train)
                if stride > 1:
                    x = self.norm(self.conv(x, width, 1, stride), train)
                x = self.activation(x + y)
        return self.head(x.mean((1, 2)), (), self.classes, train)


class Autoencoder(nn.Module):
    """The K-BFGS paper's autoencoder: ReLU layers, with a linear code and a linear output."""

    encoder: tuple[int, ...]  # Widths after the input; the decoder mirrors them.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        widths = (*self.encoder, *self.encoder[-2::-1], x.shape[-1])
        for depth, width in enumerate(widths, 1):
            uniform = _symmetric_uniform(x.shape[-1] ** -0.5)
            x = nn.Dense(width, kernel_init=uniform, bias_init=uniform)(x)
            if depth not in (len(self.encoder), len(widths)):
                x = nn.relu(x)
        return x


class LSTM(nn.Module):
    """A language model: an embedding, one LSTM layer, and the logits of the next token."""

    vocabulary: int
    cells: int
    embedding: int = 64

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.embedding)(tokens)
        return nn.Dense(self.vocabulary)(nn.RNN(nn.OptimizedLSTMCell(self.cells))(x))


class Transformer(nn.Module):
    """A causal pre-norm transformer with learned positions."""

    vocabulary: int
    width: int
    layers: int
    heads: int = 4
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        length, mask = tokens.shape[-1], nn.make_causal_mask(tokens)
        drop = nn.Dropout(self.dropout, deterministic=not train)
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x = x + nn.Embed(length, self.width)(jnp.arange(length)[None])
        for _ in range(self.layers):
            x = x + drop(nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask))
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x = x + drop(nn.Dense(self.width)(hidden))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def _symmetric_uniform(bound: float) -> Callable[..., jax.Array]:
    def initialize(key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return initialize
