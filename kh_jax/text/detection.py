"""Detects the language of articles with CLD2, which works offline and takes microseconds.

Callers use it to choose a language, and to refuse articles that are in the wrong one. Only a confident
detection counts. Short text, mixed text and tables have no detected language, and so are never refused.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import regex

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, language_name

# A confident detection needs this many bytes of letters, and this percentage of them in one language.
_MIN_BYTES, _MIN_PERCENT = 80, 80
# If an article's opening is in the expected language, the rest is not examined.
_OPENING_CHARACTERS, _MAX_CHARACTERS = 200, 20_000
_SAMPLE_ARTICLES = 1000
# CLD2's codes where they differ from ours.
_ISO_CODES = {"bh": "hi", "iw": "he", "jw": "jv", "zh-Hant": "zh"}
# Languages that are written so similarly that CLD2 confuses them.
_SIMILAR_LANGUAGES = [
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
    """Returns the two-letter code of the text's language, or None if the detection is not confident."""
    code, is_confident = _detect(text[:_MAX_CHARACTERS])
    return code if is_confident and len(code) == 2 and code in _detectable() else None


def detect_other_language(text: str, expected: str) -> str | None:
    """Returns the text's language if it is clearly not `expected`, or else None.

    It is fast enough to call on every row.
    """
    if _is_similar(_detect(text[:_OPENING_CHARACTERS])[0], expected):
        return None
    detected = detect_language(text)
    return detected if detected and _contradicts(detected, expected) else None


def infer_language(texts: Sequence[str], given: str | None = None) -> str:
    """Returns the language to use for `texts`: `given`, or else their most common language, or else English.

    Raises:
        UserError: if over nine tenths of the texts with a detected language contradict `given`.
    """
    sample = texts[:: max(1, len(texts) // _SAMPLE_ARTICLES)]
    votes = Counter(filter(None, map(detect_language, sample)))
    if 2 * votes.total() <= len(sample):
        # Texts that are too short to detect one by one, such as headlines, are detected together.
        votes = Counter(
            filter(None, [detect_language("\n".join(text[:_OPENING_CHARACTERS] for text in sample))])
        )
    if given is None:
        return max(votes, key=votes.__getitem__, default=ENGLISH)
    contradicting = Counter({code: count for code, count in votes.items() if _contradicts(code, given)})
    if 10 * contradicting.total() > 9 * votes.total():
        detected = max(contradicting, key=contradicting.__getitem__)
        raise UserError(
            f"These articles are in {language_name(detected)}, not {language_name(given)}. "
            f"To read them as {language_name(detected)}, give --language {detected}."
        )
    return given


def language_error(article: str, model_language: str) -> str | None:
    """Returns an error message if the article is clearly not in the model's language, or else None."""
    if not (detected := detect_other_language(article, model_language)):
        return None
    name = language_name(detected)
    return (
        f"The article is in {name}, but the model's language is {language_name(model_language)}. Use a model "
        f"that was trained on {name}. If this one was, give --language {detected} "
        f'(in Python, language="{detected}").'
    )


def _detect(text: str) -> tuple[str, bool]:
    """Returns CLD2's best guess, and whether it is confident."""
    import pycld2

    try:
        is_reliable, size, guesses = pycld2.detect(text, isPlainText=True)
    except (pycld2.error, TypeError, ValueError):
        is_reliable, size, guesses = pycld2.detect(_UNREADABLE.sub(" ", text), isPlainText=True)
    _, code, percent, _ = guesses[0]
    return _ISO_CODES.get(code, code), is_reliable and size >= _MIN_BYTES and percent >= _MIN_PERCENT


def _is_similar(first: str, second: str) -> bool:
    return first == second or any(first in group and second in group for group in _SIMILAR_LANGUAGES)


def _contradicts(detected: str, expected: str) -> bool:
    """Whether detecting `detected` shows that a text is not in `expected`.

    This is false if CLD2 does not know `expected`, since CLD2 mistakes such text for a language it knows.
    """
    return expected in _detectable() and not _is_similar(detected, expected)


@functools.cache
def _detectable() -> frozenset[str]:
    import pycld2

    codes = {code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    return frozenset(_ISO_CODES.get(code, code) for code in codes) | {"nb"}
