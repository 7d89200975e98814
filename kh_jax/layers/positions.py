"""T5's relative position bias, and Tensor2Tensor's sinusoids."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """[position, width]: all the sines, then all the cosines, with timescales from 1 to 10,000."""
    angles = positions[:, None] * np.geomspace(1, 1e-4, width // 2, dtype=np.float32)
    return jnp.pad(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1), ((0, 0), (0, width % 2)))


class RelativeBias(nnx.Module):
    """A learned score for each head and range of distances: exact when near, logarithmic when far."""

    def __init__(self, heads: int, buckets: int, max_distance: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.max_distance, self.causal = max_distance, causal
        self.embedding = nnx.Param(0.1 * jax.random.normal(rngs.params(), (buckets, heads)))

    def __call__(self, length: int) -> jax.Array:
        """[head, query, key]."""
        offsets = np.arange(1 - length, length)
        count = self.embedding.shape[0] // (1 if self.causal else 2)
        distance = np.maximum(-offsets, 0) if self.causal else np.abs(offsets)
        exact = count // 2
        growth = np.log(np.maximum(distance, 1) / exact) / np.log(self.max_distance / exact)
        far = np.minimum(exact + (growth * (count - exact) + 1e-6).astype(int), count - 1)
        buckets = np.where(distance < exact, distance, far) + (0 if self.causal else count * (offsets > 0))
        by_offset = self.embedding[...][buckets].T
        # Rows of 2n - 1 values, read back with a stride one shorter, shift by one each. Unlike a gather,
        # this has a gradient with no scatter in it.
        tiled = jnp.tile(jnp.pad(by_offset, ((0, 0), (0, 1))), length)[:, :-length]
        return tiled.reshape(-1, length, 2 * length - 1)[:, :, length - 1 :]
