"""Replaces characters that a tokenizer lacks with ASCII stand-ins, and restores them in the model's output.

The model reads and writes "Sorby" for "Sørby", and "4 1/4%" for "4¼%". Its output then gets the article's
spelling back.
"""

import functools
import unicodedata

import regex

from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.words import fold, is_stop_word, words

# What is replaced as a whole: a word, a number with its signs such as "≥4.5%", or any single other character.
_UNIT = regex.compile(r"[\p{L}\p{M}\p{N}\p{S}]+(?:[.,]\p{N}[\p{L}\p{N}\p{S}]*)*%?|\S")
_WORDS_BEFORE_NUMBER = {
    "<": "less than ",
    ">": "more than ",
    "≤": "at most ",
    "≥": "at least ",
    "~": "about ",
    "≈": "about ",
}
_NUMBER_START = regex.compile(r"[-−+]?\p{Sc}?\d")
_SYMBOL_STAND_INS = {"<": "(", "{": "(", "}": ")", "~": "-", "^": "*", "\\": "/", "`": "'", "°": " deg "}
_LETTER = regex.compile(r"\p{L}")
_SAMPLE_CHARACTERS = 2000


class StandIns:
    """The stand-ins for one tokenizer. A whole-word vocabulary gets none, since what it lacks is words."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_unencodable = functools.cache(self._fails_round_trip)

    def _fails_round_trip(self, character: str) -> bool:
        tokenizer = self._tokenizer
        if character.isspace() or tokenizer.kind == "WordLevel":
            return False
        text = f"{character}a{character}"
        (ids,) = tokenizer.encode([text])
        # A tokenizer that does not keep spaces may also lose case and accents, but `detokenize` restores
        # those.
        decoded = tokenizer.decode(ids)
        is_lost = decoded != text if tokenizer.keeps_spaces else fold(decoded).replace(" ", "") != fold(text)
        return is_lost or tokenizer.unknown in ids

    def unencodable_share(self, text: str) -> float:
        """Returns the share of the letters at the start of `text` that the tokenizer cannot encode."""
        if not any(map(self._is_unencodable, set(text[:_SAMPLE_CHARACTERS]))):
            return 0.0
        letters = _LETTER.findall(text[:_SAMPLE_CHARACTERS])
        return sum(map(self._is_unencodable, letters)) / max(1, len(letters))

    def substitute(self, text: str) -> str:
        """Returns `text` with a stand-in for each character that the tokenizer cannot encode."""
        text = text if text.isascii() else unicodedata.normalize("NFC", text)
        if not (unencodable := set(filter(self._is_unencodable, set(text)))):
            return text
        return _UNIT.sub(
            lambda unit: unit[0] if unencodable.isdisjoint(unit[0]) else self._stand_in(unit[0]), text
        )

    def _stand_in(self, unit: str) -> str:
        """Returns the stand-in for one `_UNIT`. If any of its letters cannot be encoded, all of them are
        transliterated, so that no word mixes two scripts."""
        from anyascii import anyascii

        transliterate = any(self._is_unencodable(each) for each in unit if each.isalpha())
        parts = []
        for index, character in enumerate(unit):
            if not self._is_unencodable(character) and not (transliterate and character.isalpha()):
                part = character
            elif character in _WORDS_BEFORE_NUMBER and _NUMBER_START.match(unit, index + 1):
                part = f" {_WORDS_BEFORE_NUMBER[character]}"
            elif unicodedata.decomposition(character).startswith("<fraction>"):
                part = f" {anyascii(character)}"
            else:
                ascii_text = _SYMBOL_STAND_INS.get(character) or anyascii(character)
                part = "".join(
                    _SYMBOL_STAND_INS.get(each, each) if self._is_unencodable(each) else each
                    for each in ascii_text
                )
                part = part.replace("'", "").replace("`", "") if character.isalpha() else part
            parts.append(character if any(map(self._is_unencodable, part)) else part)
        # A word with no transliteration becomes "x", so that it does not vanish.
        return " ".join("".join(parts).split()) or ("x" if any(map(str.isalnum, unit)) else "")

    def respell(self, text: str, article: str, keyphrase: str = "") -> str:
        """Undoes `substitute` in a model's output `text`, with the spellings of `article` and `keyphrase`."""
        spellings = self._spellings(article)
        if keyphrase and (stand_in := self.substitute(keyphrase)) != keyphrase:
            keyphrase_spellings = self._spellings(keyphrase) | {
                _key(stand_in): unicodedata.normalize("NFC", keyphrase)
            }
            spellings = spellings | keyphrase_spellings
        if not (keys := [key for key in spellings if key in _key(text)]):
            return text
        # Try the longest first. The model may have put different spaces around punctuation.
        patterns = (
            _flexible_spacing_pattern(self.substitute(spellings[key]))
            for key in sorted(keys, key=len, reverse=True)
        )

        def original_spelling(match: regex.Match[str]) -> str:
            spelling = spellings.get(_key(match[0]), match[0])
            return (
                spelling[0].upper() + spelling[1:]
                if match[0][0].isupper() and spelling.islower()
                else spelling
            )

        return regex.sub(
            rf"(?<![\p{{L}}\p{{N}}])(?:{'|'.join(patterns)})(?![\p{{L}}\p{{N}}])",
            original_spelling,
            text,
            flags=regex.I,
        )

    @functools.lru_cache(8)  # noqa: B019  All headlines of one article are respelled one after another.
    def _spellings(self, text: str) -> dict[str, str]:
        """Maps the `_key` of each stand-in to its original spelling in `text`.

        A stand-in that is a stop word, or is itself a word of `text`, is ambiguous and is left out.
        """
        if self.substitute(text) == text:
            return {}
        text = unicodedata.normalize("NFC", text)
        pairs = [
            (self.substitute(unit), unit) for unit in dict.fromkeys([*_UNIT.findall(text), *words(text)])
        ]
        unchanged = {_key(unit) for stand_in, unit in pairs if stand_in == unit}
        return {
            _key(stand_in): unit
            for stand_in, unit in reversed(pairs)
            if _key(stand_in) not in unchanged
            and any(map(str.isalnum, stand_in))
            and not is_stop_word(stand_in)
        }


def _flexible_spacing_pattern(text: str) -> str:
    """A pattern for the text with or without a space beside each punctuation mark or symbol."""
    return " ?".join(map(regex.escape, regex.findall(r"[\p{L}\p{M}\p{N}]+|\S", text)))


def _key(text: str) -> str:
    """Returns the form in which stand-ins are looked up, which ignores case and spacing."""
    return "".join(text.lower().split())


def unencodable_message(backbone: str, what: str) -> str:
    return (
        f"The tokenizer of {backbone} cannot write most of the letters in {what}. Train with a backbone that "
        "can, such as FacebookAI/xlm-roberta-base or google/mt5-small, by binding Backbone.name."
    )
