"""Carries the characters that a tokenizer lacks through a model.

The model reads and writes "Sorby" for "Sørby", and "4 1/4%" for "4¼%". What it writes is then spelled again
as the article has it.
"""

import functools
import unicodedata

import regex

from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.words import fold, is_stop_word, words

# A word or a figure with its signs, or else any one mark.
_UNIT = regex.compile(r"[\p{L}\p{M}\p{N}\p{S}]+(?:[.,]\p{N}[\p{L}\p{N}\p{S}]*)*%?|\S")
_BEFORE_FIGURE = {
    "<": "less than ",
    ">": "more than ",
    "≤": "at most ",
    "≥": "at least ",
    "~": "about ",
    "≈": "about ",
}
_FIGURE_FOLLOWS = regex.compile(r"[-−+]?\p{Sc}?\d")
_MARKS = {"<": "(", "{": "(", "}": ")", "~": "-", "^": "*", "\\": "/", "`": "'", "°": " deg "}
_LETTER = regex.compile(r"\p{L}")
_SAMPLE = 2000


class StandIns:
    """A vocabulary of whole words gets none: what it lacks is words, and not characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_lacking = functools.cache(self._lacks)

    def _lacks(self, character: str) -> bool:
        tokenizer = self._tokenizer
        if character.isspace() or tokenizer.kind == "WordLevel":
            return False
        text = f"{character}a{character}"
        (ids,) = tokenizer.encode([text])
        # The other kinds lose case, accents and spacing, which `detokenize` takes from the article.
        written = tokenizer.decode(ids)
        lost = written != text if tokenizer.keeps_spaces else fold(written).replace(" ", "") != fold(text)
        return lost or tokenizer.unknown in ids

    def lacking_share(self, text: str) -> float:
        """Of the letters at the start of the text."""
        if not any(map(self._is_lacking, set(text[:_SAMPLE]))):
            return 0.0
        letters = _LETTER.findall(text[:_SAMPLE])
        return sum(map(self._is_lacking, letters)) / max(1, len(letters))

    def writable(self, text: str) -> str:
        text = text if text.isascii() else unicodedata.normalize("NFC", text)
        if not (lacking := set(filter(self._is_lacking, set(text)))):
            return text
        return _UNIT.sub(
            lambda unit: unit[0] if lacking.isdisjoint(unit[0]) else self._stand_in(unit[0]), text
        )

    def _stand_in(self, unit: str) -> str:
        """A word changes as a whole, so that it is never half in one script."""
        from anyascii import anyascii

        letters_change = any(self._is_lacking(each) for each in unit if each.isalpha())
        parts = []
        for place, character in enumerate(unit):
            if not self._is_lacking(character) and not (letters_change and character.isalpha()):
                part = character
            elif character in _BEFORE_FIGURE and _FIGURE_FOLLOWS.match(unit, place + 1):
                part = f" {_BEFORE_FIGURE[character]}"
            elif unicodedata.decomposition(character).startswith("<fraction>"):
                part = f" {anyascii(character)}"
            else:
                plain = _MARKS.get(character) or anyascii(character)
                part = "".join(_MARKS.get(each, each) if self._is_lacking(each) else each for each in plain)
                part = part.replace("'", "").replace("`", "") if character.isalpha() else part
            parts.append(character if any(map(self._is_lacking, part)) else part)
        return " ".join("".join(parts).split()) or "x" * any(map(str.isalnum, unit))

    def respell(self, text: str, article: str, keyphrase: str = "") -> str:
        """Undoes `writable` in what a model wrote."""
        spellings = self._spellings(article)
        if keyphrase and (written := self.writable(keyphrase)) != keyphrase:
            own = self._spellings(keyphrase) | {_key(written): unicodedata.normalize("NFC", keyphrase)}
            spellings = spellings | own
        if not (keys := [key for key in spellings if key in _key(text)]):
            return text
        # Longest first. A model may space the marks in its own way.
        patterns = (_spaced(self.writable(spellings[key])) for key in sorted(keys, key=len, reverse=True))

        def spelled(match: regex.Match[str]) -> str:
            spelling = spellings.get(_key(match[0]), match[0])
            return (
                spelling[0].upper() + spelling[1:]
                if match[0][0].isupper() and spelling.islower()
                else spelling
            )

        return regex.sub(
            rf"(?<![\p{{L}}\p{{N}}])(?:{'|'.join(patterns)})(?![\p{{L}}\p{{N}}])",
            spelled,
            text,
            flags=regex.I,
        )

    @functools.lru_cache(8)  # noqa: B019  An article's headlines come one after another.
    def _spellings(self, text: str) -> dict[str, str]:
        """By their stand-ins. One that the text also has as a word of its own is ambiguous, and stays."""
        if self.writable(text) == text:
            return {}
        text = unicodedata.normalize("NFC", text)
        pairs = [(self.writable(unit), unit) for unit in dict.fromkeys([*_UNIT.findall(text), *words(text)])]
        plain = {_key(unit) for written, unit in pairs if written == unit}
        return {
            _key(written): unit
            for written, unit in reversed(pairs)
            if _key(written) not in plain and any(map(str.isalnum, written)) and not is_stop_word(written)
        }


def _spaced(text: str) -> str:
    """A pattern for the text with or without a space beside each mark."""
    return " ?".join(map(regex.escape, regex.findall(r"[\p{L}\p{M}\p{N}]+|\S", text)))


def _key(text: str) -> str:
    return "".join(text.lower().split())


def lacking_message(backbone: str, what: str) -> str:
    return (
        f"The tokenizer of {backbone} cannot write most of the letters in {what}. Train with a backbone that "
        "can, such as FacebookAI/xlm-roberta-base or google/mt5-small, by binding Backbone.name."
    )
