"""Per-token properties, which let beam search count words and characters inside jit."""

import re
from typing import Any, NamedTuple

import numpy as np

from kh_jax.text.languages import ENGLISH
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.words import is_stop_word

# What the text so far can end in: a space, a letter or digit, a mark that may join two parts of a word (such
# as a hyphen), or any other mark.
SPACE, WORD, JOINER, MARK = range(4)
# The table's last row is this placeholder. It stands for every id beyond the vocabulary. Such an id is an
# out-of-vocabulary word that the model copies from the article.
_EXTRA_WORD = " " + "x" * 12
# UTF-8 continuation bytes do not begin a character, so they are not counted.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class TokenTable(NamedTuple):
    """Properties of each token. Every array's last axis is [token].

    Attributes:
        banned: whether the token may never be generated.
        digits: whether it contains a digit.
        characters: an upper bound on the characters that it adds.
        ending: what the text ends in after it: `SPACE`, `WORD`, `JOINER` or `MARK`.
        max_words, min_words: [ending, token] bounds on the words that it adds after each kind of ending. They
            differ where detokenising may join tokens, as in "u . s .".
        at_word_boundary: whether it leaves the preceding word complete, and does not extend it.
        starts_word: whether it begins a new word.
        content_word: an id for the content word that it begins, ignoring case, or -1 if it begins none.
    """

    banned: Any
    digits: Any
    characters: Any
    ending: Any
    max_words: Any
    min_words: Any
    at_word_boundary: Any
    starts_word: Any
    content_word: Any


def make_table(tokenizer: Tokenizer, size: int, language: str = ENGLISH) -> TokenTable:
    """Builds the table for a model's vocabulary of `size` ids, which may exceed the tokenizer's."""
    encoded = [*map(tokenizer.piece_bytes, range(size)), _EXTRA_WORD.encode()]
    # A token that is only part of a UTF-8 character is treated as a letter, since most such characters are.
    pieces = [piece.decode(errors="replace").replace("\ufffd", "x") for piece in encoded]
    stripped = [piece.strip() for piece in pieces]
    space_precedes = np.array([piece.startswith(" ") for piece in pieces])
    has_alnum = np.array([any(map(str.isalnum, text)) for text in stripped])
    starts_alnum = np.array([text[:1].isalnum() for text in stripped])
    ends_alnum = np.array([text[-1:].isalnum() for text in stripped])
    space_follows = np.array([tokenizer.marks_word_ends and piece.endswith(" ") for piece in pieces])

    # `max_words` and `min_words` have a row for each ending, in the order SPACE, WORD, JOINER, MARK. A token
    # adds either one word or none, so the rows are built as booleans.
    if tokenizer.keeps_spaces:
        joiners = tuple("-‐‑'’.&")
        joins = np.array([text.endswith(joiners) for text in stripped]) & (has_alnum | ~space_precedes)
        ending = np.select(
            [space_follows, ends_alnum, joins, space_precedes & ~has_alnum],
            [SPACE, WORD, JOINER, SPACE],
            MARK,
        )
        # Whether the token is separate from a word that comes directly before it.
        breaks = space_precedes | ~(starts_alnum | np.array([text.startswith(joiners) for text in stripped]))
        max_words = [has_alnum, has_alnum & breaks, has_alnum & (space_precedes | ~starts_alnum), has_alnum]
        min_words = [
            has_alnum,
            has_alnum & space_precedes,
            has_alnum & space_precedes,
            has_alnum & space_precedes,
        ]
    else:
        joins = np.array([text in tuple("-‐‑'’.&,:/") for text in stripped])
        ending = np.select([has_alnum, joins], [WORD, JOINER], MARK)
        starts_word = has_alnum & space_precedes
        clitic = np.array([text.startswith("'") or text == "n't" for text in stripped])
        max_words = [has_alnum, starts_word, has_alnum, has_alnum]
        min_words = [has_alnum, starts_word & ~clitic, np.zeros_like(starts_word), starts_word]

    banned = np.array([not piece or piece.startswith((" [unused", " <extra_id")) for piece in pieces])
    banned |= [bool(_CONTROL.search(piece)) for piece in pieces]
    banned[list(tokenizer.special - {tokenizer.end})] = True
    # A piece of under four letters begins too many different words to identify one.
    is_content_word = [
        len(text) >= 4 and text.isalpha() and not is_stop_word(text, language) for text in stripped[:-1]
    ] + [False]
    # The search reads this only for the token after a required keyphrase. If the tokenizer marks the ends of
    # words, the keyphrase's last token has already completed its word, so any token may follow.
    previous_word_ended = space_precedes | tokenizer.marks_word_ends
    table = TokenTable(
        banned=banned,
        digits=np.array([any(map(str.isdigit, text)) for text in stripped]),
        characters=np.array([len(piece.translate(None, _CONTINUATION_BYTES)) for piece in encoded], np.int32),
        ending=ending.astype(np.int32),
        max_words=np.array(max_words, np.int32),
        min_words=np.array(min_words, np.int32),
        at_word_boundary=previous_word_ended | ~starts_alnum,
        starts_word=previous_word_ended & starts_alnum,
        content_word=np.where(
            (space_precedes | space_follows) & is_content_word,
            np.unique([b.lower() for b in stripped], return_inverse=True)[1],
            -1,
        ).astype(np.int32),
    )
    for counts in (table.characters, table.max_words, table.min_words):
        counts[..., tokenizer.end] = 0
    table.at_word_boundary[tokenizer.end] = table.starts_word[tokenizer.end] = True
    return table
