"""Tells the language of articles with CLD2, which is offline and takes microseconds.

Only a clear verdict counts. Short text, mixed text and tables get none, and so are never refused.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import regex

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, language_name

# A verdict needs this many bytes of letters, and this percentage of them in one language.
_LEAST_BYTES, _LEAST_PERCENT = 80, 80
# In characters. An article that opens in the expected language is read no further.
_OPENING, _LONGEST = 200, 20_000
_SAMPLE_ARTICLES = 1000
_ISO_CODES = {"bh": "hi", "iw": "he", "jw": "jv", "zh-Hant": "zh"}
# Languages that share so much of their writing that CLD2 takes one for another.
_CLOSE = [
    {"bs", "hr", "sr", "sh"},
    {"da", "nb", "nn", "no"},
    {"id", "ms"},
    {"cs", "sk"},
    {"bo", "dz"},
    {"rn", "rw"},
    {"nd", "nr", "ss", "xh", "zu"},
    {"ak", "tw"},
]
# CLD2 refuses text with control characters or unassigned code points.
_UNREADABLE = regex.compile(r"\p{C}")


def detect_language(text: str) -> str | None:
    """The two-letter code of the language that the text is plainly in, or None."""
    code, is_clear = _detect(text[:_LONGEST])
    return code if is_clear and len(code) == 2 and code in _detectable() else None


def other_language(text: str, expected: str) -> str | None:
    """The language of the text, if that is plainly not the `expected` one. Cheap enough for each row."""
    if _is_close(_detect(text[:_OPENING])[0], expected):
        return None
    found = detect_language(text)
    return found if found and _contradicts(found, expected) else None


def sample_language(texts: Sequence[str], given: str | None = None) -> str:
    """The language in which to treat a collection: the `given` one, else the commonest, else English.

    Raises:
        UserError: if the texts are plainly in another language than the `given` one, and under a tenth of
            them are in that.
    """
    sample = texts[:: max(1, len(texts) // _SAMPLE_ARTICLES)]
    votes = Counter(filter(None, map(detect_language, sample)))
    if 2 * votes.total() <= len(sample):
        # Texts that are too short to tell one by one, such as headlines, are read together.
        votes = Counter(filter(None, [detect_language("\n".join(text[:_OPENING] for text in sample))]))
    if given is None:
        return max(votes, key=votes.__getitem__, default=ENGLISH)
    against = Counter({code: count for code, count in votes.items() if _contradicts(code, given)})
    if 10 * against.total() > 9 * votes.total():
        found = max(against, key=against.__getitem__)
        raise UserError(
            f"These articles are in {language_name(found)}, not {language_name(given)}. "
            f"To read them as {language_name(found)}, give --language {found}."
        )
    return given


def language_error(article: str, model_language: str) -> str | None:
    """Why a model of that language must not answer the article, if it must not."""
    if not (found := other_language(article, model_language)):
        return None
    name = language_name(found)
    return (
        f"The article is in {name}, but the model's language is {language_name(model_language)}. Use a model "
        f"that was trained on {name}. If this one was, give --language {found} "
        f'(in Python, language="{found}").'
    )


def _detect(text: str) -> tuple[str, bool]:
    """CLD2's best guess, and whether it is clear."""
    import pycld2

    try:
        is_reliable, size, guesses = pycld2.detect(text, isPlainText=True)
    except (pycld2.error, TypeError, ValueError):
        is_reliable, size, guesses = pycld2.detect(_UNREADABLE.sub(" ", text), isPlainText=True)
    _, code, percent, _ = guesses[0]
    return _ISO_CODES.get(code, code), is_reliable and size >= _LEAST_BYTES and percent >= _LEAST_PERCENT


def _is_close(first: str, second: str) -> bool:
    return first == second or any(first in group and second in group for group in _CLOSE)


def _contradicts(found: str, expected: str) -> bool:
    """CLD2 takes a language that it does not know for one that it does, so its verdict then says nothing."""
    return expected in _detectable() and not _is_close(found, expected)


@functools.cache
def _detectable() -> frozenset[str]:
    import pycld2

    codes = {code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    return frozenset(_ISO_CODES.get(code, code) for code in codes) | {"nb"}
