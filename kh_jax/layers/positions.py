"""T5's relative position bias, and Tensor2Tensor's sinusoids."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """Returns [position, width]: all the sines, then all the cosines, with timescales from 1 to 10,000."""
    angles = positions[:, None] * np.geomspace(1, 1e-4, width // 2, dtype=np.float32)
    return jnp.pad(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1), ((0, 0), (0, width % 2)))


class RelativeBias(nnx.Module):
    """T5's learned attention bias for each head and bucket of relative distances.

    Each short distance has its own bucket, and the buckets for long distances grow logarithmically.
    """

    def __init__(self, heads: int, buckets: int, max_distance: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.max_distance, self.causal = max_distance, causal
        self.embedding = nnx.Param(0.1 * jax.random.normal(rngs.params(), (buckets, heads)))

    def __call__(self, length: int) -> jax.Array:
        """Returns the bias [head, query, key] for self-attention over `length` positions."""
        offsets = np.arange(1 - length, length)
        num_buckets = self.embedding.shape[0] // (1 if self.causal else 2)
        distance = np.maximum(-offsets, 0) if self.causal else np.abs(offsets)
        max_exact = num_buckets // 2
        log_ratio = np.log(np.maximum(distance, 1) / max_exact) / np.log(self.max_distance / max_exact)
        log_buckets = np.minimum(
            max_exact + (log_ratio * (num_buckets - max_exact) + 1e-6).astype(int), num_buckets - 1
        )
        buckets = np.where(distance < max_exact, distance, log_buckets) + (
            0 if self.causal else num_buckets * (offsets > 0)
        )
        by_offset = self.embedding[...][buckets].T
        # Builds the Toeplitz matrix by tiling. When copies of 2 * length values are reshaped into rows that
        # are one value shorter, each row is shifted by one position from the last. Unlike a gather, this
        # needs no scatter in its gradient.
        tiled = jnp.tile(jnp.pad(by_offset, ((0, 0), (0, 1))), length)[:, :-length]
        return tiled.reshape(-1, length, 2 * length - 1)[:, :, length - 1 :]
