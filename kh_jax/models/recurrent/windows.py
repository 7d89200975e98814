"""Sliding windows over a sequence, for the encoders of ABS and RAS-Elman."""

import jax
import jax.numpy as jnp


def shifted_copies(x: jax.Array, mask: jax.Array, window: int) -> list[jax.Array]:
    """Returns `window` shifted copies of x [batch, source, width].

    Together they hold the window that is centred on each position, with zeros outside the text.
    """
    padded = jnp.pad(jnp.where(mask[..., None], x, 0), ((0, 0), ((window - 1) // 2, window // 2), (0, 0)))
    return [padded[:, shift : shift + x.shape[1]] for shift in range(window)]
