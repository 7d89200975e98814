"""The batch that an objective gets: named token features, float features, and their masks."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.errors import UserError
from kh_jax.reading.record import WEIGHT


class ExtraFeatures(NamedTuple):
    """The columns of a corpus, or the features of a Task, that an objective asks for."""

    tokens: tuple[str, ...] = ()
    floats: tuple[str, ...] = ()


class MissingFeature(UserError, KeyError):
    __str__ = UserError.__str__  # KeyError would put the message in quotes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch(Mapping[str, jax.Array]):
    """One microbatch. `batch[name]` gives a feature of either kind.

    `tokens` are int32 ids [row, length], padded with -1: "inputs", "targets", "keyphrases" if the model reads
    them, and the text features that the objective requires, which are tokenised and padded like the targets.
    `floats` are float32 [row]. A row may be all padding, so multiply each row's loss by `weights`."""

    tokens: dict[str, jax.Array]
    floats: dict[str, jax.Array]

    @classmethod
    def of(cls, features: Mapping[str, Any]) -> "Batch":
        """Sorts arrays into the two kinds by their dtype."""
        floats = {name: x for name, x in features.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        return cls({name: x for name, x in features.items() if name not in floats}, floats)

    def replace(self, **features: jax.Array) -> "Batch":
        """A batch with these features added, or put in place of those with the same names."""
        return Batch.of({**self, **features})

    def mask(self, name: str) -> jax.Array:
        """True where a token feature is not padding."""
        return self[name] >= 0

    @property
    def example_mask(self) -> jax.Array:
        """[row], False for the rows that only fill the batch."""
        return self.mask("targets").reshape(len(self["targets"]), -1).any(-1)

    @property
    def weights(self) -> jax.Array:
        """float32 [row]: the examples' weights, or 1 where the data has none, and 0 for a row of padding."""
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
