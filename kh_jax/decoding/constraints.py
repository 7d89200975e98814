"""The constraints on a headline during beam search: a required keyphrase, length limits, and no repeats.

Each beam carries a `ConstraintState`. A token is allowed only if the keyphrase can still be written after it
within every limit, so the keyphrase never leads a beam into a dead end. An article has one group of
beams for each of its keyphrases.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.decoding.settings import Decoding
from kh_jax.decoding.token_table import SPACE, TokenTable

# A keyphrase has up to this many spellings, which differ in capitalisation.
MAX_SPELLINGS = 4
_UNLIMITED = 1 << 20


class Phrases(NamedTuple):
    """The required keyphrases of a batch. A group that has no spelling is unconstrained.

    `ids` [batch, group, spelling, token] is padded with at least one -1. `remaining_cost` [..., token, 4] is
    the cost of the spelling from each token on, in the four units that the function `limits` describes.
    """

    ids: Any
    remaining_cost: Any


class ConstraintState(NamedTuple):
    """What the constraints track for each beam. All arrays begin with [batch, group, beam].

    `max_words` and `min_words` are the most and the fewest words that the text so far may have. They differ
    where detokenising may join tokens. `ending` says what the text ends in (see `TokenTable`). `matched`
    [..., spelling] counts the tokens of each spelling that the beam currently ends in. `has_phrase` is true
    once the keyphrase has been written, and `just_completed` if the last token completed it.
    """

    max_words: jax.Array
    min_words: jax.Array
    characters: jax.Array
    ending: jax.Array
    matched: jax.Array
    has_phrase: jax.Array
    just_completed: jax.Array


class Rules(NamedTuple):
    """The settings that the search reads. They are traced arguments, so a new value compiles nothing.

    Only the first `width` beams are used. A group stops once no live beam can enter its best `needed`
    hypotheses. `limits` is the result of the function `limits`, and the other fields are those of `Decoding`.
    """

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
        return cls(
            width=np.asarray(width, np.int32),
            needed=np.asarray(needed, np.int32),
            limits=np.asarray(limits(decoding), np.int32),
            max_tokens=np.asarray(decoding.max_tokens, np.int32),
            min_words=np.asarray(decoding.min_words, np.int32),
            no_repeat_ngram=np.int32(min(decoding.no_repeat_ngram, _UNLIMITED)),
            length_penalty=np.float32(decoding.length_penalty),
            stop_early=np.bool_(decoding.stop_early),
            diversity=np.float32(decoding.diversity),
            carry_diversity=np.bool_(decoding.carry_diversity),
            top_p=None if decoding.top_p is None else np.float32(decoding.top_p),
        )


def limits(decoding: Decoding) -> np.ndarray:
    """Returns a headline's budget [4] of uncertain words, tokens, words and characters.

    An uncertain word is one that detokenising may join to its neighbour, so it counts towards the maximum
    number of words but not the minimum. The budgets allow for the end token, and for the space before the
    first word, which is not written.
    """
    words = decoding.max_words or _UNLIMITED - 1
    characters = decoding.max_characters + 1 if decoding.max_characters else _UNLIMITED - 1
    return np.array([words - decoding.min_words, decoding.max_tokens - 1, words, characters])


def spelling_cost(ids: Sequence[int], table: TokenTable) -> np.ndarray:
    """Returns the cost [token, 4] of writing `ids` from each token on, in the units of `limits`."""
    table_ids = np.minimum(ids, len(table.ending) - 1)
    previous_ending = np.concatenate([[SPACE], table.ending[table_ids[:-1]]]).astype(int)
    max_words, min_words = (
        table.max_words[previous_ending, table_ids],
        table.min_words[previous_ending, table_ids],
    )
    per_token = np.stack(
        [max_words - min_words, np.ones_like(table_ids), max_words, table.characters[table_ids]], -1
    )
    return per_token[::-1].cumsum(0)[::-1]


def pack_phrases(
    spellings: Sequence[Sequence[Sequence[Sequence[int]]]],
    shape: tuple[int, int],
    length: int,
    table: TokenTable,
) -> Phrases:
    """Pads token ids, nested by article, group and spelling, to arrays for `shape` (batch, group).

    Each spelling must be shorter than `length`, the size of the search's length axis.
    """
    ids = np.full((*shape, MAX_SPELLINGS, length), -1, np.int32)
    remaining_cost = np.full((*ids.shape, 4), _UNLIMITED, np.int32)
    for row, article in enumerate(spellings):
        for group, variants in enumerate(article):
            for spelling, tokens in enumerate(variants):
                ids[row, group, spelling, : len(tokens)] = tokens
                remaining_cost[row, group, spelling, : len(tokens)] = spelling_cost(tokens, table)
    return Phrases(ids, remaining_cost)


def initial_state(phrases: Phrases, beams: int) -> ConstraintState:
    shape = (*phrases.ids.shape[:2], beams)
    zeros = jnp.zeros(shape, jnp.int32)
    unconstrained = jnp.broadcast_to((phrases.ids[..., 0] < 0).all(-1, keepdims=True), shape)
    return ConstraintState(
        max_words=zeros,
        min_words=zeros,
        characters=zeros,
        ending=zeros + SPACE,
        matched=jnp.zeros((*shape, MAX_SPELLINGS), jnp.int32),
        has_phrase=unconstrained,
        just_completed=zeros > 0,
    )


def _at_matched(array: jax.Array, matched: jax.Array) -> jax.Array:
    """Indexes `array` [batch, group, spelling, token, ...] at `matched` [batch, group, ..., spelling]."""
    batch, group, *_, spelling = jnp.indices(matched.shape, sparse=True)
    return array[batch, group, spelling, matched]


def next_phrase_tokens(state: ConstraintState, phrases: Phrases) -> jax.Array:
    """Returns the token [batch, group, beam, spelling] that would continue each spelling, or -1."""
    return jnp.where(state.has_phrase[..., None], -1, _at_matched(phrases.ids, state.matched))


def advance(
    state: ConstraintState,
    history: jax.Array,
    tokens: jax.Array,
    position: jax.Array,
    phrases: Phrases,
    repeatable: jax.Array,
    table: TokenTable,
    rules: Rules,
    end: int,
) -> tuple[ConstraintState, jax.Array]:
    """Returns the state after each of `tokens` [batch, group, beam, candidate], and whether it is allowed.

    `history` [batch, group, beam, length] holds the tokens before `position`. `repeatable` [batch, token]
    marks the tokens that may be repeated.
    """
    old = jax.tree.map(lambda x: x[:, :, :, None], state)
    table_ids = jnp.clip(tokens, 0, len(table.ending) - 1)
    continues = tokens[..., None] == next_phrase_tokens(state, phrases)[:, :, :, None]
    restarts = tokens[..., None] == phrases.ids[:, :, None, None, :, 0]
    matched = jnp.where(old.has_phrase[..., None], 0, jnp.where(continues, old.matched + 1, restarts))
    just_completed = ((matched > 0) & (_at_matched(phrases.ids, matched) < 0)).any(-1)
    new = ConstraintState(
        max_words=old.max_words + table.max_words[old.ending, table_ids],
        min_words=old.min_words + table.min_words[old.ending, table_ids],
        characters=old.characters + table.characters[table_ids],
        ending=table.ending[table_ids],
        matched=matched,
        has_phrase=old.has_phrase | just_completed,
        just_completed=just_completed,
    )

    uncertain = new.max_words - new.min_words
    used = jnp.stack([uncertain, jnp.full_like(tokens, position + 1), new.max_words, new.characters], -1)
    remaining_cost = jnp.where(
        new.has_phrase[..., None, None], 0, _at_matched(phrases.remaining_cost, matched)
    )
    fits = (used[..., None, :] + remaining_cost <= rules.limits).all(-1).any(-1)
    can_be_long_enough = new.min_words + rules.max_tokens - 2 - position >= rules.min_words
    repeats = _repeats_ngram(history, tokens, position, rules.no_repeat_ngram) & ~continues.any(-1)
    repeats &= ~_look_up(repeatable, table_ids)
    repeats |= _repeats_content_word(
        history, table_ids, new, phrases, jnp.where(repeatable, -1, table.content_word)
    )
    may_continue = (
        fits & can_be_long_enough & ~repeats & (table.at_word_boundary[table_ids] | ~old.just_completed)
    )
    may_end = old.has_phrase & (old.min_words >= rules.min_words)
    return new, (tokens >= 0) & jnp.where(tokens == end, may_end, may_continue)


def _look_up(by_token: jax.Array, ids: jax.Array) -> jax.Array:
    """Gathers from `by_token` [batch, token] at `ids` [batch, ...]."""
    return jax.vmap(lambda row, ids: jnp.take(row, ids, mode="clip"))(by_token, ids)


def _repeats_content_word(
    history: jax.Array, table_ids: jax.Array, new: ConstraintState, phrases: Phrases, content_word: jax.Array
) -> jax.Array:
    """Returns whether each candidate repeats a content word, or would make the keyphrase repeat one.

    The latter happens if the beam uses one of the keyphrase's words on its own, before the whole keyphrase.
    `content_word` [batch, token] gives each token's content word an id, and is -1 for the other tokens.
    """

    def content(ids: jax.Array) -> jax.Array:
        return jnp.where(ids >= 0, _look_up(content_word, ids), -1)

    def is_in(ids: jax.Array, others: jax.Array) -> jax.Array:
        return (ids >= 0) & (ids[..., None] == others[..., None, :]).any(-1)

    written, candidates, phrase = content(history), content(table_ids), content(phrases.ids[:, :, :1])
    phrase_words_used = is_in(written, phrase).sum(-1, keepdims=True) + is_in(candidates, phrase)
    return is_in(candidates, written) | (~new.has_phrase & (phrase_words_used > new.matched.max(-1)))


def _repeats_ngram(history: jax.Array, tokens: jax.Array, position: jax.Array, n: jax.Array) -> jax.Array:
    """Returns whether each candidate would complete an n-gram that its beam already contains."""
    positions = np.arange(history.shape[-1])
    contexts = history[..., np.maximum(positions[:, None] - 1 - positions, 0)]
    next_context = jnp.take(history, position - 1 - positions, axis=-1, mode="clip")
    same_context = ((contexts == next_context[..., None, :]) | (positions >= n - 1)).all(-1)
    followers = jnp.where(same_context & (n > 0) & (n - 1 <= positions) & (positions < position), history, -2)
    return (tokens[..., None] == followers[..., None, :]).any(-1)
