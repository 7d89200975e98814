"""The rules that a headline must keep: its keyphrase, its length, and no repeats.

Each beam carries a `Tally`. A token is allowed only if the keyphrase can still be written after it within
every limit, so no beam is led into a dead end by the keyphrase.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.decoding.settings import Decoding
from kh_jax.decoding.token_table import SPACE, TokenTable

# A keyphrase may be written in this many ways, which differ in their capitals.
SPELLINGS = 4
_NEVER = 1 << 20


class Phrases(NamedTuple):
    """`ids` [batch, group, spelling, token] end in at least one -1. `rest` [..., token, 4] holds what
    remains from each token on, in the units of `limits`. A group with no spelling is free."""

    ids: Any
    rest: Any


class Tally(NamedTuple):
    """[batch, group, beam, ...]. `matched` is [..., spelling]: tokens of each spelling just written. `fresh`
    marks a beam whose last token completed the keyphrase."""

    most_words: jax.Array
    least_words: jax.Array
    characters: jax.Array
    ending: jax.Array
    matched: jax.Array
    done: jax.Array
    fresh: jax.Array


class Rules(NamedTuple):
    """The settings that a search reads. They are its arguments, so a change compiles nothing. Only the first
    `width` beams are used, and a group stops once no live beam can enter its best `needed`."""

    width: Any
    needed: Any
    limits: Any
    max_tokens: Any
    min_words: Any
    no_repeat_ngram: Any
    length_penalty: Any
    stop_early: Any
    diversity: Any
    carry_diversity: Any
    top_p: Any

    @classmethod
    def of(cls, decoding: Decoding, width: int, needed: int) -> "Rules":
        counts = (width, needed, limits(decoding), decoding.max_tokens, decoding.min_words)
        values: tuple[Any, ...] = (
            *(np.asarray(count, np.int32) for count in counts),
            np.int32(min(decoding.no_repeat_ngram, _NEVER)),
            np.float32(decoding.length_penalty),
            np.bool_(decoding.stop_early),
            np.float32(decoding.diversity),
            np.bool_(decoding.carry_diversity),
            None if decoding.top_p is None else np.float32(decoding.top_p),
        )
        return cls(*values)


def limits(decoding: Decoding) -> np.ndarray:
    """Doubtful words, tokens, words and characters. A doubtful word counts towards the maximum and not the
    minimum. The end token takes one token; the first word's space is not written."""
    words = decoding.max_words or _NEVER - 1
    characters = decoding.max_characters + 1 if decoding.max_characters else _NEVER - 1
    return np.array([words - decoding.min_words, decoding.max_tokens - 1, words, characters])


def spelling_cost(ids: Sequence[int], table: TokenTable) -> np.ndarray:
    """[token, 4]: what remains to be written from each token on, in the units of `limits`."""
    rows = np.minimum(ids, len(table.ending) - 1)
    before = np.concatenate([[SPACE], table.ending[rows[:-1]]]).astype(int)
    most, least = table.most_words[before, rows], table.least_words[before, rows]
    each = np.stack([most - least, np.ones_like(rows), most, table.characters[rows]], -1)
    return each[::-1].cumsum(0)[::-1]


def pack_phrases(
    spellings: Sequence[Sequence[Sequence[Sequence[int]]]],
    shape: tuple[int, int],
    length: int,
    table: TokenTable,
) -> Phrases:
    """From ids by article, group and spelling, to arrays for `shape` (batch, group). Each is shorter than
    `length`, the room for a headline."""
    ids = np.full((*shape, SPELLINGS, length), -1, np.int32)
    rest = np.full((*ids.shape, 4), _NEVER, np.int32)
    for row, article in enumerate(spellings):
        for group, ways in enumerate(article):
            for way, tokens in enumerate(ways):
                ids[row, group, way, : len(tokens)] = tokens
                rest[row, group, way, : len(tokens)] = spelling_cost(tokens, table)
    return Phrases(ids, rest)


def first_tally(phrases: Phrases, beams: int) -> Tally:
    shape = (*phrases.ids.shape[:2], beams)
    zeros = jnp.zeros(shape, jnp.int32)
    free = jnp.broadcast_to((phrases.ids[..., 0] < 0).all(-1, keepdims=True), shape)
    return Tally(
        zeros, zeros, zeros, zeros + SPACE, jnp.zeros((*shape, SPELLINGS), jnp.int32), free, zeros > 0
    )


def _at(array: jax.Array, matched: jax.Array) -> jax.Array:
    """array [batch, group, spelling, token, ...] read at matched [batch, group, ..., spelling]."""
    batch, group, *_, spelling = jnp.indices(matched.shape, sparse=True)
    return array[batch, group, spelling, matched]


def wanted_tokens(tally: Tally, phrases: Phrases) -> jax.Array:
    """[batch, group, beam, spelling]: the token that would take each spelling further, or -1."""
    return jnp.where(tally.done[..., None], -1, _at(phrases.ids, tally.matched))


def advance(
    tally: Tally,
    history: jax.Array,
    tokens: jax.Array,
    position: jax.Array,
    phrases: Phrases,
    repeatable: jax.Array,
    table: TokenTable,
    rules: Rules,
    end: int,
) -> tuple[Tally, jax.Array]:
    """The tally after each candidate in tokens [batch, group, beam, candidate], and whether it is allowed.

    `history` [batch, group, beam, length] holds the tokens before `position`. `repeatable` [batch, token]
    marks the tokens that may come again.
    """
    old = jax.tree.map(lambda x: x[:, :, :, None], tally)
    rows = jnp.clip(tokens, 0, len(table.ending) - 1)
    continues = tokens[..., None] == wanted_tokens(tally, phrases)[:, :, :, None]
    restarts = tokens[..., None] == phrases.ids[:, :, None, None, :, 0]
    matched = jnp.where(old.done[..., None], 0, jnp.where(continues, old.matched + 1, restarts))
    fresh = ((matched > 0) & (_at(phrases.ids, matched) < 0)).any(-1)
    new = Tally(
        most_words=old.most_words + table.most_words[old.ending, rows],
        least_words=old.least_words + table.least_words[old.ending, rows],
        characters=old.characters + table.characters[rows],
        ending=table.ending[rows],
        matched=matched,
        done=old.done | fresh,
        fresh=fresh,
    )

    doubtful = new.most_words - new.least_words
    used = jnp.stack([doubtful, jnp.full_like(tokens, position + 1), new.most_words, new.characters], -1)
    rest = jnp.where(new.done[..., None, None], 0, _at(phrases.rest, matched))
    fits = (used[..., None, :] + rest <= rules.limits).all(-1).any(-1)
    can_be_long_enough = new.least_words + rules.max_tokens - 2 - position >= rules.min_words
    repeats = _repeats(history, tokens, position, rules.no_repeat_ngram) & ~continues.any(-1)
    repeats &= ~_of_each(repeatable, rows)
    repeats |= _says_twice(history, rows, new, phrases, jnp.where(repeatable, -1, table.content))
    goes_on = fits & can_be_long_enough & ~repeats & (table.closes[rows] | ~old.fresh)
    may_end = old.done & (old.least_words >= rules.min_words)
    return new, (tokens >= 0) & jnp.where(tokens == end, may_end, goes_on)


def _of_each(by_token: jax.Array, ids: jax.Array) -> jax.Array:
    """by_token [batch, token] read at ids [batch, ...]."""
    return jax.vmap(lambda own, ids: jnp.take(own, ids, mode="clip"))(by_token, ids)


def _says_twice(
    history: jax.Array, rows: jax.Array, new: Tally, phrases: Phrases, words: jax.Array
) -> jax.Array:
    """Whether each candidate repeats a content word, or leaves one of the keyphrase's standing outside it, so
    that the keyphrase would repeat it later. `words` [batch, token] numbers the content words, and is -1 for
    the other tokens."""

    def content(ids: jax.Array) -> jax.Array:
        return jnp.where(ids >= 0, _of_each(words, ids), -1)

    def among(some: jax.Array, others: jax.Array) -> jax.Array:
        return (some >= 0) & (some[..., None] == others[..., None, :]).any(-1)

    said, next_, phrase = content(history), content(rows), content(phrases.ids[:, :, :1])
    spent = among(said, phrase).sum(-1, keepdims=True) + among(next_, phrase)
    return among(next_, said) | (~new.done & (spent > new.matched.max(-1)))


def _repeats(history: jax.Array, tokens: jax.Array, position: jax.Array, n: jax.Array) -> jax.Array:
    """Whether each candidate would complete an n-gram that its beam already holds."""
    places = np.arange(history.shape[-1])
    before_each = history[..., np.maximum(places[:, None] - 1 - places, 0)]
    before_next = jnp.take(history, position - 1 - places, axis=-1, mode="clip")
    same_start = ((before_each == before_next[..., None, :]) | (places >= n - 1)).all(-1)
    followers = jnp.where(same_start & (n > 0) & (n - 1 <= places) & (places < position), history, -2)
    return (tokens[..., None] == followers[..., None, :]).any(-1)
