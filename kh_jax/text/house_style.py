"""Converts a headline to sentence case or title case. Names keep the capitals that the article gives them."""

import regex

from kh_jax.text.languages import ENGLISH
from kh_jax.text.names import PARTICLES
from kh_jax.text.words import upper, word_spans

# English words that stay in lower case in a title, unless they are its first or last word.
_MINOR_WORDS = frozenset("a an and as at but by for in nor of on or per the to via vs".split())  # noqa: SIM905
# A word is capitalised at the start, and after ":", "?", "!", a dash or an opening quotation mark.
_BEFORE_OPENING_WORD = regex.compile(r"(?:^|[:?!—]\s*|\s[-–]\s)[\"'“‘(«]?$|(?:^|\s)[\"'“‘«]$")
# The first letter of each hyphenated part that is all in lower case: "s" and "r" in "state-run".
_FIRST_LETTER = regex.compile(r"(?<=^|[-‐])\p{Ll}(?=[\p{Ll}'’]*(?:[-‐]|$))")


def convert_case(text: str, case: str, article: str, language: str = ENGLISH) -> str:
    """Returns `text` in the `case` "sentence" or "title". Any other `case` leaves it unchanged.

    A word with a capital inside it, such as "iPhone" or "NATO", never changes, unless the whole headline is
    in capitals.
    """
    if case not in ("sentence", "title"):
        return text
    spans, result = word_spans(text), text
    for start, end in reversed(spans):
        word, is_opening_word = text[start:end], bool(_BEFORE_OPENING_WORD.search(text, endpos=start))
        if text.isupper() or case == "sentence":
            word = "-".join(_mid_sentence_spelling(part, article, text.isupper()) for part in word.split("-"))
        is_minor = case == "title" and word.lower() in _MINOR_WORDS and end != spans[-1][1] and word != "A"
        if not is_opening_word and (is_minor or _is_particle(text[start:], article)):
            word = word.lower()
        elif case == "title" or (is_opening_word and word.split("-")[0].islower()):
            word = _FIRST_LETTER.sub(
                lambda letter: upper(letter[0], language), word, count=0 if case == "title" else 1
            )
        result = result[:start] + word + result[end:]
    return result


def _is_particle(rest: str, article: str) -> bool:
    """Whether `rest` starts with a name's particle that the article has in lower case, as in "van Dam"."""
    match = regex.match(r"((?:\L<particles> )+)(\w+)", rest, regex.I, particles=PARTICLES)
    return bool(match) and f" {match[1].lower()}{match[2][0].upper()}" in article  # type: ignore[index]


def _mid_sentence_spelling(word: str, article: str, is_all_capitals: bool) -> str:
    """Returns the word as the article would write it inside a sentence."""
    stem, possessive = regex.fullmatch(r"(.*?)(['’][sS])?", word).groups("")  # type: ignore[union-attr]
    if not stem or not (is_all_capitals or stem.istitle()) or stem == "I":
        return word
    matches = list(
        regex.finditer(rf"(?<![\p{{L}}\p{{N}}]){regex.escape(stem)}(?![\p{{L}}\p{{N}}])", article, regex.I)
    )
    mid_sentence = [
        match[0]
        for match in matches
        if regex.search(r"[\p{Ll},] $|-$", article[max(0, match.start() - 2) : match.start()])
    ]
    spellings = mid_sentence or [match[0] for match in matches]
    # A word that only ever opens a sentence may be a name, so it keeps its capital.
    return (max(spellings, key=spellings.count) if spellings else stem.lower()) + possessive.lower()
