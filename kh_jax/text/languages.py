"""Stop words, stems and sentence ends of languages other than English, from libraries.

A language is its two-letter code. English has the project's own rules, on which the papers' figures rest.
"""

import functools
import logging
import re

from kh_jax.errors import UserError
from kh_jax.text import porter

ENGLISH = "en"
# ISO 639's code for text in several languages. It has no stop words or stems, and any row may be in it.
MULTIPLE = "mul"

log = logging.getLogger(__name__)


@functools.cache
def language_code(name: str) -> str:
    """Takes "fr", "fr-CA", "fra" or "French", in any letter case."""
    first = re.split("[-_]", name.strip().lower())[0]
    if first in (ENGLISH, "english"):
        return ENGLISH
    if first == MULTIPLE:
        return MULTIPLE
    import pycountry

    for known in pycountry.languages:
        code = getattr(known, "alpha_2", "")
        if code and first in (
            code,
            known.alpha_3,
            getattr(known, "bibliographic", code),
            _plain_name(known.name),
        ):
            return code
    raise UserError(f"There is no language {name!r}. Give its two-letter code, such as fr or de.")


def language_name(language: str) -> str:
    """The English name of a language code."""
    import pycountry

    known = pycountry.languages.get(alpha_2=language)
    return known.name.removeprefix("Modern ").partition(" (")[0] if known else language


def _plain_name(name: str) -> str:
    return name.lower().removeprefix("modern ").partition(" (")[0]


@functools.cache
def listed_stop_words(language: str) -> frozenset[str]:
    import stopwordsiso

    if not (found := stopwordsiso.stopwords({"nb": "no", "nn": "no"}.get(language, language))):
        log.warning(
            "There is no list of stop words for the language %r, so any word may end a keyphrase.", language
        )
    return frozenset(found)


@functools.lru_cache(1 << 16)
def stem(word: str, language: str = ENGLISH) -> str:
    """Of a word in lower case. It stays whole in a language that Snowball lacks."""
    if language == ENGLISH:
        return porter.stem(word)
    import snowballstemmer

    # A stemmer holds state, so each call makes its own.
    return snowballstemmer.stemmer(name).stemWord(word) if (name := stemmer_name(language)) else word


@functools.cache
def stemmer_name(language: str) -> str | None:
    import snowballstemmer

    name = language_name(language).lower().partition(" ")[0]
    return name if name in snowballstemmer.algorithms() else None


def segment(paragraph: str, language: str) -> list[str]:
    """Each piece keeps the space after it."""
    import sentencex

    return sentencex.segment(language, paragraph)
