"""A headline in sentence case or title case. Names keep the article's capitals."""

import regex

from kh_jax.text.languages import ENGLISH
from kh_jax.text.names import PARTICLES
from kh_jax.text.words import upper, word_spans

# English. They stay small in a title, unless they open or close it.
_MINOR = frozenset("a an and as at but by for in nor of on or per the to via vs".split())  # noqa: SIM905
_OPENS = regex.compile(r"(?:^|[:?!—]\s*|\s[-–]\s)[\"'“‘(«]?$|(?:^|\s)[\"'“‘«]$")
_FIRST_LETTER = regex.compile(r"(?<=^|[-‐])\p{Ll}(?=[\p{Ll}'’]*(?:[-‐]|$))")


def in_case(text: str, case: str, article: str, language: str = ENGLISH) -> str:
    """`case` is "sentence", "title", or anything else to leave the text alone. A word with a capital inside
    it, such as "iPhone" or "NATO", never changes, unless the whole headline is in capitals."""
    if case not in ("sentence", "title"):
        return text
    spans, result = word_spans(text), text
    for start, end in reversed(spans):
        word, opens = text[start:end], bool(_OPENS.search(text, endpos=start))
        if text.isupper() or case == "sentence":
            word = "-".join(_as_inside(part, article, text.isupper()) for part in word.split("-"))
        is_minor = case == "title" and word.lower() in _MINOR and end != spans[-1][1] and word != "A"
        if not opens and (is_minor or _is_particle(text[start:], article)):
            word = word.lower()
        elif case == "title" or (opens and word.split("-")[0].islower()):
            word = _FIRST_LETTER.sub(
                lambda letter: upper(letter[0], language), word, count=0 if case == "title" else 1
            )
        result = result[:start] + word + result[end:]
    return result


def _is_particle(rest: str, article: str) -> bool:
    """Whether `rest` opens with a word that the article writes small before the same part of a name."""
    found = regex.match(r"((?:\L<particles> )+)(\w+)", rest, regex.I, particles=PARTICLES)
    return bool(found) and f" {found[1].lower()}{found[2][0].upper()}" in article  # type: ignore[index]


def _as_inside(word: str, article: str, shouted: bool) -> str:
    """The word as the article would write it inside a sentence."""
    stem, possessive = regex.fullmatch(r"(.*?)(['’][sS])?", word).groups("")  # type: ignore[union-attr]
    if not stem or not (shouted or stem.istitle()) or stem == "I":
        return word
    found = list(
        regex.finditer(rf"(?<![\p{{L}}\p{{N}}]){regex.escape(stem)}(?![\p{{L}}\p{{N}}])", article, regex.I)
    )
    inside = [
        each[0]
        for each in found
        if regex.search(r"[\p{Ll},] $|-$", article[max(0, each.start() - 2) : each.start()])
    ]
    spellings = inside or [each[0] for each in found]
    # A word that only ever opens a sentence may be a name, so it keeps its capital.
    return (max(spellings, key=spellings.count) if spellings else stem.lower()) + possessive.lower()
