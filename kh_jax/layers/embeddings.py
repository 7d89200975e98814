"""From token ids to a Transformer's first states."""

import jax
from flax import nnx

from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import lookup, table


class Embeddings(nnx.Module):
    """One table for the article, the keyphrase and the headline. These are `bare`: they come with neither a
    norm nor positions, which a backbone's family may add."""

    bare = True

    def __init__(self, size: int, width: int, deviation: float, execution: Execution, rngs: nnx.Rngs) -> None:
        self.execution = execution
        self.words = table(deviation * jax.random.normal(rngs.params(), (size, width)))

    def look_up(self, ids: jax.Array) -> jax.Array:
        return self.execution.with_logical_constraint(
            lookup(self.words, ids, self.execution), "batch", None, "width"
        )

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        """[batch, position, width], for ids [batch, position]."""
        return self.look_up(ids)

    def for_decoder(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self(ids, positions)
