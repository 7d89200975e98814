"""The sizes that a search is compiled for. Everything else about it is an argument."""

from typing import NamedTuple

from kh_jax.decoding.beam_search import LEAST_CONSTRAINED_BEAMS
from kh_jax.decoding.settings import Decoding

# Fewer articles than this go through the model one by one, since compiling for their number would take
# longer.
FEW = 16
# The shapes for one article hold any K up to this, and this many tokens, whatever the limits.
_USUAL_K, _USUAL_TOKENS = 5, 64
_GROUPS = (3, 8)


class Shape(NamedTuple):
    """Room for so many keyphrases of an article, beams of a keyphrase, and tokens of a headline."""

    groups: int
    beams: int
    length: int


def for_many(groups: int, beams: int, decoding: Decoding) -> Shape:
    """Many articles repay a program that wastes nothing."""
    return Shape(groups, beams, decoding.max_tokens + -decoding.max_tokens % 16)


def usual(decoding: Decoding) -> list[Shape]:
    """Those for one article: a keyphrase with the beams of a last attempt, then several with the usual
    beams."""
    beams = max(decoding.beam, LEAST_CONSTRAINED_BEAMS)
    length = max(_USUAL_TOKENS, 1 << (decoding.max_tokens - 1).bit_length())
    return [Shape(1, 2 * max(beams, _USUAL_K), length), *(Shape(groups, beams, length) for groups in _GROUPS)]


def for_one(groups: int, beams: int, decoding: Decoding) -> Shape:
    """It may have fewer groups than were asked for. The article then goes through it several times."""
    wide, *narrow = usual(decoding)
    if groups > 1 and beams <= narrow[0].beams:
        return next((shape for shape in narrow if groups <= shape.groups), narrow[-1])
    return wide if beams <= wide.beams else wide._replace(beams=1 << (beams - 1).bit_length())
