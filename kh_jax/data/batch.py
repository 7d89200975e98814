"""The batch that an objective receives: named token features, float features, and their masks."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.errors import UserError
from kh_jax.reading.record import WEIGHT


class ExtraFeatures(NamedTuple):
    """The names of the corpus columns, or Task features, that an objective needs besides the usual ones.
    `tokens` are text to tokenise, and `floats` hold one number for each example."""

    tokens: tuple[str, ...] = ()
    floats: tuple[str, ...] = ()


class MissingFeature(UserError, KeyError):
    __str__ = UserError.__str__  # KeyError would put the message in quotes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch(Mapping[str, jax.Array]):
    """One microbatch, as a mapping: `batch[name]` returns a token feature or a float feature.

    A row may be all padding, so multiply each row's loss by `weights`.

    Args:
        tokens: int32 ids [batch, length], padded with -1. They are "inputs", "targets", "keyphrases" if the
            model reads them, and the text features that the objective requires, which are tokenised and
            padded like the targets. A hierarchical model's "inputs" are [batch, segment, length].
        floats: float32 [batch]. They are the float features that the objective requires, and "weight" if the
            data has example weights.
    """

    tokens: dict[str, jax.Array]
    floats: dict[str, jax.Array]

    @classmethod
    def of(cls, features: Mapping[str, Any]) -> "Batch":
        """Returns a batch of these arrays, divided into `tokens` and `floats` by their dtype."""
        floats = {name: x for name, x in features.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        return cls({name: x for name, x in features.items() if name not in floats}, floats)

    def replace(self, **features: jax.Array) -> "Batch":
        """Returns a copy with these features added. They replace any features with the same names."""
        return Batch.of({**self, **features})

    def mask(self, name: str) -> jax.Array:
        """Returns the padding mask of a token feature: a bool array of its shape, False at padding."""
        return self[name] >= 0

    @property
    def example_mask(self) -> jax.Array:
        """bool [batch]: True for real examples, and False for the rows that only pad the batch."""
        return self.mask("targets").reshape(len(self["targets"]), -1).any(-1)

    @property
    def weights(self) -> jax.Array:
        """float32 [batch]: each example's weight, which is 1 if the data has none, and 0 for padding."""
        return self.example_mask * self.floats.get(WEIGHT, jnp.float32(1))

    def __getitem__(self, name: str) -> jax.Array:
        if name in self.floats:
            return self.floats[name]
        if name not in self.tokens:
            raise MissingFeature(
                f"The batch has no feature {name!r}, only {', '.join(self)}. An objective asks for one with "
                f"@requires(floats=[{name!r}]), or with `tokens` if it is text."
            )
        return self.tokens[name]

    def __iter__(self) -> Iterator[str]:
        return iter((*self.tokens, *self.floats))

    def __len__(self) -> int:
        return len(self.tokens) + len(self.floats)
