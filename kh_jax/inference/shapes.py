"""Chooses the static shapes that beam search is compiled for.

All other settings are traced arguments. A large batch gets a shape that fits it closely. A small batch uses
one of three oversized standard shapes, so that a server seldom recompiles when a request changes the number
of headlines (K) or their length limits. A group is the set of beams that share one keyphrase.
"""

from typing import NamedTuple

from kh_jax.decoding.beam_search import MIN_CONSTRAINED_BEAMS
from kh_jax.decoding.settings import Decoding

# Fewer articles than this are decoded one per device, which is faster than compiling for their batch size.
MIN_BATCHED_ARTICLES = 16
# The standard shapes have room for at least this many headlines, of at least this many tokens.
_STANDARD_K, _STANDARD_LENGTH = 5, 64
_STANDARD_GROUPS = (3, 8)


class Shape(NamedTuple):
    """The array sizes of a search: keyphrases per article, beams per keyphrase, and tokens per headline."""

    groups: int
    beams: int
    length: int


def for_batch(groups: int, beams: int, decoding: Decoding) -> Shape:
    """Returns a shape that fits closely, with the length rounded up to a multiple of 16."""
    return Shape(groups, beams, decoding.max_tokens + -decoding.max_tokens % 16)


def standard_shapes(decoding: Decoding) -> list[Shape]:
    """Returns the shapes for a single article.

    The first has one group with a wider beam, as used by the last retry of a search that found too few
    headlines. The others have several groups of the normal beam width.
    """
    beams = max(decoding.beam, MIN_CONSTRAINED_BEAMS)
    length = max(_STANDARD_LENGTH, 1 << (decoding.max_tokens - 1).bit_length())
    return [
        Shape(1, 2 * max(beams, _STANDARD_K), length),
        *(Shape(groups, beams, length) for groups in _STANDARD_GROUPS),
    ]


def for_one_article(groups: int, beams: int, decoding: Decoding) -> Shape:
    """Returns a standard shape, widened if `beams` requires it.

    It may have fewer than `groups` groups. The article then takes several rows of the batch.
    """
    wide, *narrow = standard_shapes(decoding)
    if groups > 1 and beams <= narrow[0].beams:
        return next((shape for shape in narrow if groups <= shape.groups), narrow[-1])
    return wide if beams <= wide.beams else wide._replace(beams=1 << (beams - 1).bit_length())
