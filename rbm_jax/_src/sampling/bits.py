"""Random words that XLA can fuse into the arithmetic that uses them.

On a CPU, `jax.random.bits` runs Threefry as a loop over whole arrays. The same cipher with its
rounds written out takes a fifth off an epoch of `fit`, and a quarter off a Gibbs sweep. Other
devices use `jax.random.bits`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def random_words(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Two independent arrays of uniform 32-bit words. They do not depend on any sharding."""
    rows, columns = (shape[0] if shape else 1), math.prod(shape[1:])

    def unrolled(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        counters = (jax.lax.broadcasted_iota(jnp.uint32, (rows, columns), axis) for axis in (0, 1))
        return threefry(
            jax.random.bits(key, (2,), jnp.uint32), *(c.reshape(shape) for c in counters)
        )

    def stock(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        words = jax.random.bits(key, (2, *shape), jnp.uint32)
        return words[0], words[1]

    return jax.lax.platform_dependent(key, cpu=unrolled, default=stock)


def threefry(secret: jax.Array, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), applied to the counters `(a, b)`."""
    schedule = (secret[0], secret[1], secret[0] ^ secret[1] ^ _PARITY)
    a, b = a + schedule[0], b + schedule[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = a ^ (b << distance | b >> (32 - distance))
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
    return a, b


def uniform(words: jax.Array) -> jax.Array:
    """Maps words to [0, 1), keeping all 32 bits near 0 so that rare events stay rare."""
    return jnp.minimum(words.astype(jnp.float32) * 2.0**-32, 1 - 2.0**-24)
