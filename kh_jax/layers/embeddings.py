"""The token embeddings at the input of a Transformer."""

import jax
from flax import nnx

from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import embedding_table, lookup


class Embeddings(nnx.Module):
    """One embedding table, shared by the article, the keyphrase and the headline.

    `tokens_only` is true for embeddings that add neither positions nor a norm, as T5's. A backbone family
    that adds them subclasses this and sets it to false.
    """

    tokens_only = True

    def __init__(self, size: int, width: int, stddev: float, execution: Execution, rngs: nnx.Rngs) -> None:
        self.execution = execution
        self.words = embedding_table(stddev * jax.random.normal(rngs.params(), (size, width)))

    def lookup_tokens(self, ids: jax.Array) -> jax.Array:
        return self.execution.with_logical_constraint(
            lookup(self.words, ids, self.execution), "batch", None, "width"
        )

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        """Embeds encoder or keyphrase `ids` [batch, position] as [batch, position, width].

        Subclasses add position embeddings for `positions` [position], unless that is None.
        """
        return self.lookup_tokens(ids)

    def for_decoder(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        """Embeds the decoder's input. Some families treat it differently from the encoder's."""
        return self(ids, positions)
