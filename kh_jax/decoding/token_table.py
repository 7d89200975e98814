"""What the search must know about each token, so that it can count words and characters inside jit."""

import re
from typing import Any, NamedTuple

import numpy as np

from kh_jax.text.languages import ENGLISH
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.words import is_stop_word

# What the text so far ends in.
SPACE, WORD, JOINER, MARK = range(4)
# Stands for every id past the table: a word that an extended vocabulary takes from the article.
_EXTRA_WORD = " " + "x" * 12
# The bytes of UTF-8 that begin no character.
_CONTINUING = bytes(range(0x80, 0xC0))
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class TokenTable(NamedTuple):
    """Each array ends in a [token] axis. `most_words` and `least_words` are [ending, token]: bounds on the
    words that a token adds after each kind of ending. They differ where detokenising may join tokens, as in
    "u . s .". `characters` is a bound from above. `closes` says that a token leaves the word before it
    whole, and `opens_word` that it begins a new one. `content` numbers the tokens that begin a content
    word, alike whatever their capitals, and is -1 for the others."""

    banned: Any
    digits: Any
    characters: Any
    ending: Any
    most_words: Any
    least_words: Any
    closes: Any
    opens_word: Any
    content: Any


def make_table(tokenizer: Tokenizer, size: int, language: str = ENGLISH) -> TokenTable:
    """`size` is the model's vocabulary, which may have more rows than the tokenizer has tokens."""
    encoded = [*map(tokenizer.piece_bytes, range(size)), _EXTRA_WORD.encode()]
    # A part of a character is taken for a letter, which most are.
    pieces = [piece.decode(errors="replace").replace("\ufffd", "x") for piece in encoded]
    bodies = [piece.strip() for piece in pieces]
    spaced = np.array([piece.startswith(" ") for piece in pieces])
    lettered = np.array([any(map(str.isalnum, body)) for body in bodies])
    starts_lettered = np.array([body[:1].isalnum() for body in bodies])
    ends_lettered = np.array([body[-1:].isalnum() for body in bodies])
    space_follows = np.array([tokenizer.marks_word_ends and piece.endswith(" ") for piece in pieces])

    if tokenizer.keeps_spaces:
        joiners = tuple("-‐‑'’.&")
        joins = np.array([body.endswith(joiners) for body in bodies]) & (lettered | ~spaced)
        ending = np.select(
            [space_follows, ends_lettered, joins, spaced & ~lettered], [SPACE, WORD, JOINER, SPACE], MARK
        )
        breaks = spaced | ~(starts_lettered | np.array([body.startswith(joiners) for body in bodies]))
        most = [lettered, lettered & breaks, lettered & (spaced | ~starts_lettered), lettered]
        least = [lettered, lettered & spaced, lettered & spaced, lettered & spaced]
    else:
        joins = np.array([body in tuple("-‐‑'’.&,:/") for body in bodies])
        ending = np.select([lettered, joins], [WORD, JOINER], MARK)
        opens = lettered & spaced
        clitic = np.array([body.startswith("'") or body == "n't" for body in bodies])
        most = [lettered, opens, lettered, lettered]
        least = [lettered, opens & ~clitic, np.zeros_like(opens), opens]

    banned = np.array([not piece or piece.startswith((" [unused", " <extra_id")) for piece in pieces])
    banned |= [bool(_CONTROL.search(piece)) for piece in pieces]
    banned[list(tokenizer.special - {tokenizer.end})] = True
    # Shorter pieces begin too many different words.
    telling = [
        len(body) >= 4 and body.isalpha() and not is_stop_word(body, language) for body in bodies[:-1]
    ] + [False]
    # Where tokens mark the ends of words, a keyphrase's last token has closed its word already.
    after_word = spaced | tokenizer.marks_word_ends
    table = TokenTable(
        banned=banned,
        digits=np.array([any(map(str.isdigit, body)) for body in bodies]),
        characters=np.array([len(piece.translate(None, _CONTINUING)) for piece in encoded], np.int32),
        ending=ending.astype(np.int32),
        most_words=np.array(most, np.int32),
        least_words=np.array(least, np.int32),
        closes=after_word | ~starts_lettered,
        opens_word=after_word & starts_lettered,
        content=np.where(
            (spaced | space_follows) & telling,
            np.unique([b.lower() for b in bodies], return_inverse=True)[1],
            -1,
        ).astype(np.int32),
    )
    for counts in (table.characters, table.most_words, table.least_words):
        counts[..., tokenizer.end] = 0
    table.closes[tokenizer.end] = table.opens_word[tokenizer.end] = True
    return table
