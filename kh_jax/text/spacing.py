"""Splits text at every punctuation mark, as BERT does, and rejoins it by the spacing rules of English."""

from dataclasses import dataclass

import regex

from kh_jax.text.words import fold

# A word (group 1), or any other single character. Each Chinese character is a word, and so is a run of `#`,
# which is a masked number.
_TOKEN = regex.compile(r"(\p{Han}|[[\p{L}\p{N}\p{M}\u200c\u200d]--\p{Han}]+|#+)|\S", regex.V1)
_COMBINING_MARK = regex.compile(r"[\p{Mn}\u200c\u200d]")
# Chinese and Japanese characters and punctuation, which take no spaces.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff01-\uff1f]")
_CURRENCY = regex.compile(r"\p{Sc}")
# What follows the apostrophe in "it's", "don't", "we'll" and so on.
CLITICS = frozenset({"s", "t", "d", "m", "re", "ve", "ll", "l"})
_PRONOUNS = frozenset({"we", "you", "they", "who", "what"})
# A headline often ends with its source after a dash, as in "Talks fail - report". That dash keeps its spaces.
_ATTRIBUTIONS = frozenset({"report", "reports", "source", "sources", "official", "officials", "police"})
_DOMAINS = frozenset({"com", "org", "gov"})


@dataclass
class Token:
    text: str
    key: str  # The text as an uncased tokenizer sees it: in lower case and without accents.
    is_word: bool
    gap: str  # The white space before it.


def tokenize(text: str) -> list[Token]:
    tokens, previous_end = [], 0
    for match in _TOKEN.finditer(text):
        key = match[0].lower() if match[0].isascii() else _COMBINING_MARK.sub("", fold(match[0]))
        tokens.append(Token(match[0], key, bool(match[1]), text[previous_end : match.start()]))
        previous_end = match.end()
    return tokens


def remove_spaces(tokens: list[Token], *, compounds: bool) -> None:
    """Clears, in place, the gaps where English has no space. It never adds a space.

    With `compounds`, a hyphen, slash or ampersand between words is joined to them, as in "state-run". That is
    optional because people also write these marks with spaces.
    """
    keys = [token.key for token in tokens]
    open_quotes: set[str] = set()
    for index, token in enumerate(tokens):
        if token.is_word:
            left = index > 0 and bool(_UNSPACED.match(token.text) and _UNSPACED.match(tokens[index - 1].text))
            left, right = (
                left or (keys[index : index + 3] == ["n", "'", "t"] and not tokens[index + 1].gap),
                False,
            )
        elif token.key in ("'", '"'):
            left, right = _quote_joins(tokens, index, open_quotes)
        else:
            left, right = _mark_joins(keys, index, compounds)
        if left:
            token.gap = ""
        if right and index + 1 < len(tokens):
            tokens[index + 1].gap = ""


def _mark_joins(keys: list[str], index: int, compounds: bool) -> tuple[bool, bool]:
    """Whether a mark joins the token on its left, and the one on its right."""
    two_before, before, mark, after, two_after = (
        keys[i] if 0 <= i < len(keys) else "" for i in range(index - 2, index + 3)
    )
    between_digits = _is_digit(before[-1:]) and _is_digit(after[:1])
    if mark == ".":
        # In "u . s . a deal", the "a" is a word and not a third initial.
        is_initials = (
            _is_letter(before)
            and _is_letter(after)
            and two_before != "'"
            and (two_after == "." or two_before != ".")
        )
        # Angle brackets mark a stock ticker, such as "<ibm.n>".
        return True, between_digits or is_initials or after in _DOMAINS or (two_before, two_after) == (
            "<",
            ">",
        )
    if mark == ",":
        return True, between_digits and len(before) <= 3 and len(after) == 3 and _is_digit(after)
    if mark == ":":
        return True, between_digits and len(before) <= 2 and _is_digit(after[:2]) and not _is_digit(
            after[2:3]
        )
    if mark == "-" and "-" in (before, after):
        return before == "-", after == "-"
    if mark == "-" and after in _ATTRIBUTIONS and not two_after:
        return False, False
    if mark in ("-", "/"):
        is_compound = compounds and (before[-1:].isalnum() or before[-1:] in (".", "%", "#"))
        joins = is_compound and (after[:1].isalnum() or after[:1] == "#")
        return joins, joins
    if mark == "&":
        joins = compounds and len(before) <= 2 and before.isalpha() and _is_letter(after)  # As in "AT&T".
        return joins, joins
    if _UNSPACED.match(mark):
        return True, True
    if _CURRENCY.match(mark):
        return before in ("us", "hk", "nz") and _is_digit(after[:1]), _is_digit(after[:1])
    return mark in (";", "!", "?", "%", ")", "]", "}", ">", "..."), mark in ("(", "[", "{", "<", "¿", "¡")


def _quote_joins(tokens: list[Token], index: int, open_quotes: set[str]) -> tuple[bool, bool]:
    """Whether a quotation mark or apostrophe joins the token on its left, and the one on its right.

    `open_quotes` has the kinds of quotation that are open at this point, and is updated.
    """
    mark = tokens[index]
    before = tokens[index - 1].key if index else ""
    after = tokens[index + 1].key if index + 1 < len(tokens) else ""
    if mark.key == "'" and mark.text != "‘" and before:
        clitic = after in CLITICS and (after not in ("t", "re") or before[-1] == "n" or before in _PRONOUNS)
        if clitic or (before in ("o", "d", "l") and after.isalpha()):
            return True, True
        later_marks = sum(
            token.key == "'" and (following is None or following.key not in CLITICS)
            for token, following in zip(tokens[index + 1 :], [*tokens[index + 2 :], None], strict=False)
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
