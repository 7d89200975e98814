"""Language codes, and the stop words and stemmers of languages other than English.

A language is identified by its two-letter code. English uses this project's own stop words and stemmer,
because the scores that are compared with published ones depend on them. Other languages use libraries.
"""

import functools
import logging
import re

from kh_jax.errors import UserError
from kh_jax.text import porter

ENGLISH = "en"
# ISO 639's code for text in several languages. It has no stop words or stems. When a corpus is prepared with
# this code, no article is dropped because of its language.
MULTIPLE = "mul"

log = logging.getLogger(__name__)


@functools.cache
def language_code(name: str) -> str:
    """Returns the two-letter code for a name such as "fr", "fr-CA", "fra" or "French", in any letter case."""
    primary = re.split("[-_]", name.strip().lower())[0]
    if primary in (ENGLISH, "english"):
        return ENGLISH
    if primary == MULTIPLE:
        return MULTIPLE
    import pycountry

    for entry in pycountry.languages:
        code = getattr(entry, "alpha_2", "")
        if code and primary in (
            code,
            entry.alpha_3,
            getattr(entry, "bibliographic", code),
            _plain_name(entry.name).lower(),
        ):
            return code
    raise UserError(f"There is no language {name!r}. Give its two-letter code, such as fr or de.")


def language_name(language: str) -> str:
    """The English name of a language code."""
    import pycountry

    entry = pycountry.languages.get(alpha_2=language)
    return _plain_name(entry.name) if entry else language


def _plain_name(name: str) -> str:
    """Shortens a name such as "Modern Greek (1453-)" to "Greek"."""
    return name.removeprefix("Modern ").partition(" (")[0]


@functools.cache
def listed_stop_words(language: str) -> frozenset[str]:
    import stopwordsiso

    if not (stop_words := stopwordsiso.stopwords({"nb": "no", "nn": "no"}.get(language, language))):
        log.warning(
            "There is no list of stop words for the language %r, so any word may end a keyphrase.", language
        )
    return frozenset(stop_words)


@functools.lru_cache(1 << 16)
def stem(word: str, language: str = ENGLISH) -> str:
    """Returns the stem of a lower-case word, or the word itself if Snowball lacks the language."""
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
