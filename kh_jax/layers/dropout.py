"""Dropout whose mask is a hash of each element's index.

The hash is much cheaper than threefry, and XLA fuses it into the neighbouring operations. The mask depends
only on the seed and the global index, so it is the same however an array is sharded.
"""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from kh_jax.devices.precision import to_float32


def _hash(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@struct.dataclass
class Dropout:
    """A source of dropout masks, used like a PRNG key. Call `fold` to derive a separate one for each use.

    Args:
        seed: A uint32 scalar. With None, as in `Dropout()`, nothing is dropped.
    """

    seed: jax.Array | None = None

    def fold(self, label: str | int | jax.Array) -> "Dropout":
        """Returns an independent `Dropout` for one use, as `jax.random.fold_in` does for a key.

        Args:
            label: A name or an integer scalar that identifies the use, such as "attention" or a layer's
                index.
        """
        if self.seed is None:
            return self
        number = np.uint32(zlib.crc32(label.encode())) if isinstance(label, str) else label
        return Dropout(_hash(self.seed + np.uint32(0x9E3779B9) * (jnp.uint32(number) + 1)))

    def __call__(self, x: jax.Array, rate: float, whole_rows: bool = False) -> jax.Array:
        """Returns x with random elements set to zero, and the others scaled by 1 / (1 - rate).

        Args:
            x: An array of any shape.
            rate: The probability of dropping an element.
            whole_rows: Whether the elements along the last axis are all kept or all dropped together.
        """
        if self.seed is None or rate == 0:
            return x
        return _apply_dropout(x, self.seed, rate, whole_rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _apply_dropout(x: jax.Array, seed: jax.Array, rate: float, whole_rows: bool) -> jax.Array:
    shape = (*x.shape[:-1], 1) if whole_rows else x.shape
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    keep = _hash(index * np.uint32(0x9E3779B9) + seed) >= np.uint32(rate * 2**32)
    return jnp.where(keep, to_float32(x) * (1 / (1 - rate)), 0).astype(x.dtype)


# The backward pass recomputes the mask. Without the barrier, XLA would store the forward pass's mask instead.
_apply_dropout.defvjp(
    lambda x, seed, *options: (_apply_dropout(x, seed, *options), seed),
    lambda rate, whole_rows, seed, grad: (
        _apply_dropout(grad, jax.lax.optimization_barrier(seed), rate, whole_rows),
        None,
    ),
)
