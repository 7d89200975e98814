"""Cuts text at every punctuation mark, as BERT does, and knows where English puts no space."""

from dataclasses import dataclass

import regex

from kh_jax.text.words import fold

# A run of `#` is a masked number.
_TOKEN = regex.compile(r"(\p{Han}|[[\p{L}\p{N}\p{M}\u200c\u200d]--\p{Han}]+|#+)|\S", regex.V1)
_MARK = regex.compile(r"[\p{Mn}\u200c\u200d]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff01-\uff1f]")
_CURRENCY = regex.compile(r"\p{Sc}")
CLITICS = frozenset({"s", "t", "d", "m", "re", "ve", "ll", "l"})
_PRONOUNS = frozenset({"we", "you", "they", "who", "what"})
# A headline often ends with its source, after a dash.
_ATTRIBUTIONS = frozenset({"report", "reports", "source", "sources", "official", "officials", "police"})
_DOMAINS = frozenset({"com", "org", "gov"})


@dataclass
class Token:
    text: str
    key: str  # What is left after an uncased tokenizer.
    is_word: bool
    gap: str  # The white space before it.


def tokenize(text: str) -> list[Token]:
    tokens, previous_end = [], 0
    for match in _TOKEN.finditer(text):
        key = match[0].lower() if match[0].isascii() else _MARK.sub("", fold(match[0]))
        tokens.append(Token(match[0], key, bool(match[1]), text[previous_end : match.start()]))
        previous_end = match.end()
    return tokens


def close_up(tokens: list[Token], *, compounds: bool) -> None:
    """Removes the spaces that English would not have. It never adds one. `compounds` takes a spaced hyphen,
    slash or ampersand for part of a compound, though people also write them with spaces."""
    keys = [token.key for token in tokens]
    open_quotes: set[str] = set()
    for at, token in enumerate(tokens):
        if token.is_word:
            left = at > 0 and bool(_UNSPACED.match(token.text) and _UNSPACED.match(tokens[at - 1].text))
            left, right = left or (keys[at : at + 3] == ["n", "'", "t"] and not tokens[at + 1].gap), False
        elif token.key in ("'", '"'):
            left, right = _quote_joins(tokens, at, open_quotes)
        else:
            left, right = _mark_joins(keys, at, compounds)
        if left:
            token.gap = ""
        if right and at + 1 < len(tokens):
            tokens[at + 1].gap = ""


def _mark_joins(keys: list[str], at: int, compounds: bool) -> tuple[bool, bool]:
    """Whether a mark joins the token on its left, and the one on its right."""
    earlier, before, mark, after, later = (
        keys[i] if 0 <= i < len(keys) else "" for i in range(at - 2, at + 3)
    )
    between_digits = _is_digit(before[-1:]) and _is_digit(after[:1])
    if mark == ".":
        # The "a" of "u . s . a deal" is a word.
        initials = (
            _is_letter(before) and _is_letter(after) and earlier != "'" and (later == "." or earlier != ".")
        )
        return True, between_digits or initials or after in _DOMAINS or (earlier, later) == ("<", ">")
    if mark == ",":
        return True, between_digits and len(before) <= 3 and len(after) == 3 and _is_digit(after)
    if mark == ":":
        return True, between_digits and len(before) <= 2 and _is_digit(after[:2]) and not _is_digit(
            after[2:3]
        )
    if mark == "-" and "-" in (before, after):
        return before == "-", after == "-"
    if mark == "-" and after in _ATTRIBUTIONS and not later:
        return False, False
    if mark in ("-", "/"):
        compound = compounds and (before[-1:].isalnum() or before[-1:] in (".", "%", "#"))
        return (compound and (after[:1].isalnum() or after[:1] == "#"),) * 2
    if mark == "&":
        return (compounds and len(before) <= 2 and before.isalpha() and _is_letter(after),) * 2
    if _UNSPACED.match(mark):
        return True, True
    if _CURRENCY.match(mark):
        return before in ("us", "hk", "nz") and _is_digit(after[:1]), _is_digit(after[:1])
    return mark in (";", "!", "?", "%", ")", "]", "}", ">", "..."), mark in ("(", "[", "{", "<", "¿", "¡")


def _quote_joins(tokens: list[Token], at: int, open_quotes: set[str]) -> tuple[bool, bool]:
    """Tells an apostrophe from a quotation mark, and an opening mark from a closing one."""
    mark = tokens[at]
    before = tokens[at - 1].key if at else ""
    after = tokens[at + 1].key if at + 1 < len(tokens) else ""
    if mark.key == "'" and mark.text != "‘" and before:
        clitic = after in CLITICS and (after not in ("t", "re") or before[-1] == "n" or before in _PRONOUNS)
        if clitic or (before in ("o", "d", "l") and after.isalpha()):
            return True, True
        later_marks = sum(
            token.key == "'" and (following is None or following.key not in CLITICS)
            for token, following in zip(tokens[at + 1 :], [*tokens[at + 2 :], None], strict=False)
        )
        if "'" not in open_quotes and (mark.text == "’" or (before.endswith("s") and later_marks % 2 == 0)):
            return True, False
    if mark.text in "”’" or (mark.key in open_quotes and mark.text not in "“‘") or not after:
        open_quotes.discard(mark.key)
        return True, False
    open_quotes.add(mark.key)
    return False, True


def _is_digit(text: str) -> bool:
    return text.replace("#", "0").isdigit()


def _is_letter(text: str) -> bool:
    return len(text) == 1 and text.isalpha()
