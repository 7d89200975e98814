"""Dropout whose mask is a hash of each element's index.

A hash fuses into its neighbours and costs a fraction of threefry. It depends on the global index alone, so
the mask is the same however an array is sharded.
"""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from kh_jax.devices.precision import to_float32


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@struct.dataclass
class Dropout:
    """A source of dropout masks. `Dropout()` drops nothing. Give each use its own `fold`."""

    seed: jax.Array | None = None

    @classmethod
    def from_key(cls, key: jax.Array) -> "Dropout":
        return cls(jax.random.bits(key, dtype=jnp.uint32))

    def fold(self, label: str | int | jax.Array) -> "Dropout":
        if self.seed is None:
            return self
        number = np.uint32(zlib.crc32(label.encode())) if isinstance(label, str) else label
        return Dropout(_scramble(self.seed + np.uint32(0x9E3779B9) * (jnp.uint32(number) + 1)))

    def __call__(self, x: jax.Array, rate: float, whole_rows: bool = False) -> jax.Array:
        """With `whole_rows`, the elements along the last axis share their fate."""
        if self.seed is None or rate == 0:
            return x
        return _dropped(x, self.seed, rate, whole_rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _dropped(x: jax.Array, seed: jax.Array, rate: float, whole_rows: bool) -> jax.Array:
    shape = (*x.shape[:-1], 1) if whole_rows else x.shape
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    keep = _scramble(index * np.uint32(0x9E3779B9) + seed) >= np.uint32(rate * 2**32)
    return jnp.where(keep, to_float32(x) * (1 / (1 - rate)), 0).astype(x.dtype)


# The backward pass hashes again. Without the barrier, the compiler would keep the forward pass's mask for it.
_dropped.defvjp(
    lambda x, seed, *how: (_dropped(x, seed, *how), seed),
    lambda rate, rows, seed, grad: (_dropped(grad, jax.lax.optimization_barrier(seed), rate, rows), None),
)
