"""Batched beam search and nucleus sampling, as one jitted loop.

Arrays are [batch, group, beam, ...]: an article has one group of beams for each of its keyphrases. At each
step a beam proposes its likeliest tokens, the end token, and those that would take its keyphrase further.
The rules are checked on those few, never on the whole vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.decoding import constraints
from kh_jax.decoding.constraints import Phrases, Rules, Tally
from kh_jax.decoding.token_table import TokenTable
from kh_jax.models.interface import PAD, Shared, Step, Tree, Vocabulary

DEAD = -1e8
# One beam each for the best that has its keyphrase, the one furthest into it, and the best of all.
LEAST_CONSTRAINED_BEAMS = 3
_LEAST_CANDIDATES = 16
_BLOCK = 64

StepFunction = Callable[[Tree, jax.Array, jax.Array], Step]


class Request(NamedTuple):
    """`active` and `seeds` are [batch, group]. `banned` and `repeatable` are [batch, token], laid out like
    the token table. No rule against repeats applies to a repeatable token."""

    phrases: Phrases
    active: Any
    banned: Any
    seeds: Any
    repeatable: Any


class Found(NamedTuple):
    """Best first. `tokens` [batch, group, beam, length] are padded after the end token. `scores` are log
    probabilities over the length penalty, and `DEAD` or less where there is no headline."""

    tokens: jax.Array
    scores: jax.Array


class _State(NamedTuple):
    position: Any
    tokens: jax.Array
    last: jax.Array
    log_probs: jax.Array
    tally: Tally
    cache: Tree
    found: Found


def length_penalty(length: Any, exponent: Any) -> Any:
    """Wu et al. (2016). The length counts the end token."""
    return ((5 + length) / 6) ** exponent


def search(
    step: StepFunction,
    cache: Tree,
    request: Request,
    table: TokenTable,
    rules: Rules,
    vocabulary: Vocabulary,
    beams: int,
    length: int,
    take_rows: Callable[[Tree, jax.Array], tuple[StepFunction, Tree]] | None = None,
) -> Found:
    """`step(cache, tokens, position)` runs the model. `beams` and `length` are the room that the arrays have.
    A group's result depends neither on that nor on the rest of the batch.

    `take_rows(cache, rows)` gives the step and the cache for only those rows of the batch. With it, the
    search goes on at half the size once half of the rows have finished. That compiles a second loop."""
    shape, in_use = (*request.active.shape, beams), jnp.arange(beams) < rules.width
    alive = request.active[..., None] & in_use & (_follows_one_token(rules) | (jnp.arange(beams) == 0))
    nothing = jnp.full((*shape, length), PAD)

    first = _State(
        position=jnp.int32(0),
        tokens=nothing,
        last=jnp.full(shape, vocabulary.start, jnp.int32),
        log_probs=jnp.where(alive, jnp.zeros(shape), 2 * DEAD),
        tally=constraints.first_tally(request.phrases, beams),
        cache=cache,
        found=Found(nothing, jnp.full(shape, 2 * DEAD, jnp.float32)),
    )

    def run(step: StepFunction, request: Request, state: _State, rows_left: int) -> _State:
        return jax.lax.while_loop(
            lambda state: (state.position < rules.max_tokens) & (_unfinished(state).sum() > rows_left),
            functools.partial(_advance, step, request, table, rules, vocabulary.end),
            state,
        )

    if take_rows is None:
        return run(step, request, first, 0).found
    half = shape[0] // 2
    state = run(step, request, first, half)
    rows = jnp.argsort(~_unfinished(state))[:half]
    step, cache = take_rows(state.cache, rows)
    request, rest = jax.tree.map(lambda x: x[rows], (request, state._replace(position=None, cache=None)))
    found = run(step, request, rest._replace(position=state.position, cache=cache), 0).found
    return jax.tree.map(lambda whole, part: whole.at[rows].set(part), state.found, found)


def _unfinished(state: _State) -> jax.Array:
    """[batch]: whether a row has a live beam."""
    return (state.log_probs > DEAD).any((1, 2))


def _follows_one_token(rules: Rules) -> Any:
    """Sampling and greedy decoding follow one token from each beam, and then the beams need not differ."""
    return (rules.top_p is not None) | (rules.width == 1)


def _advance(
    step: StepFunction, request: Request, table: TokenTable, rules: Rules, end: int, state: _State
) -> _State:
    """One step of every beam."""
    position, shape = state.position, state.last.shape
    beams, in_use = shape[2], jnp.arange(shape[2]) < rules.width
    log_probs, _, cache = step(state.cache, state.last, position)
    tokens, own, ranks = _propose(log_probs, state, request, end, rules)
    tally, allowed = constraints.advance(
        state.tally,
        state.tokens,
        tokens,
        position,
        request.phrases,
        request.repeatable,
        table,
        rules,
        end,
    )
    allowed &= (state.log_probs[..., None] > DEAD) & (own > DEAD)
    wanted = constraints.wanted_tokens(state.tally, request.phrases)
    allowed &= (
        ~_follows_one_token(rules)
        | (jnp.cumsum(allowed, -1) == 1)
        | (tokens[..., None] == wanted[..., None, :]).any(-1)
    )
    totals = state.log_probs[..., None] + own
    penalty = length_penalty(position + 1, rules.length_penalty)
    # Li et al. (2016): each sibling pays for its rank, on the scale of the normalised score.
    ranked = totals - rules.diversity * ranks * penalty
    totals = jnp.where(rules.carry_diversity, ranked, totals)
    ends = tokens == end

    ended = jnp.where(allowed & ends, totals / penalty, 2 * DEAD).max(-1)
    scores, best = jax.lax.top_k(jnp.concatenate([state.found.scores, ended], -1), beams)
    closed = state.tokens.at[..., position].set(end)
    found = Found(
        _pick(jnp.concatenate([state.found.tokens, closed], 2), best), jnp.where(in_use, scores, 2 * DEAD)
    )

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(*shape[:2], -1, *x.shape[4:])

    live, tally = flat(allowed & ~ends), jax.tree.map(flat, tally)
    chosen = _choose(flat(ranked), live, tally, beams)
    parents, last = chosen // tokens.shape[-1], _pick(flat(tokens), chosen)
    totals = jnp.where(in_use & _pick(live, chosen), _pick(flat(totals), chosen), 2 * DEAD)
    at_best = totals.max(-1) / length_penalty(
        jnp.where(rules.stop_early, position + 1, rules.max_tokens), rules.length_penalty
    )
    to_beat = scores[..., rules.needed - 1]
    settled = (to_beat > DEAD) & (at_best <= to_beat)
    return _State(
        position + 1,
        _pick(state.tokens, parents).at[..., position].set(last),
        last,
        jnp.where(settled[..., None], 2 * DEAD, totals),
        jax.tree.map(lambda x: _pick(x, chosen), tally),
        reordered(cache, parents) if beams > 1 else cache,
        found,
    )


def reordered(cache: Tree, parents: jax.Array) -> Tree:
    def is_shared(part: Tree) -> bool:
        return isinstance(part, Shared)

    return jax.tree.map(lambda x: x if is_shared(x) else _pick(x, parents), cache, is_leaf=is_shared)


def top_k(keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` of [row, n]. The highest keys lie in the blocks with the highest maxima, so only those few
    blocks are ranked."""
    rows, size = keys.shape
    if size < 2 * count * _BLOCK:
        return jax.lax.top_k(keys, count)
    blocks = jnp.pad(keys, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, _BLOCK)
    best = jnp.sort(jax.lax.top_k(blocks.max(-1), count)[1])
    values, places = jax.lax.top_k(
        jax.vmap(lambda own, which: own[which])(blocks, best).reshape(rows, -1), count
    )
    return values, _BLOCK * jnp.take_along_axis(best, places // _BLOCK, 1) + places % _BLOCK


def _pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """x [batch, group, n, ...] at index [batch, group, beam]."""
    return jax.vmap(jax.vmap(lambda rows, which: rows.at[which].get(mode="promise_in_bounds")))(x, index)


def _propose(
    log_probs: jax.Array, state: _State, request: Request, end: int, rules: Rules
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each beam's candidates [..., candidate], their log probabilities, and their ranks among siblings.

    They stand in order of preference. A token's second appearance is -1.
    """
    size, beams = log_probs.shape[-1], log_probs.shape[2]
    banned = jnp.pad(request.banned, ((0, 0), (0, max(0, size - request.banned.shape[1]))), mode="edge")
    keys = jnp.where(banned[:, None, None, :size], 2 * DEAD, log_probs)
    if rules.top_p is not None:
        keys = _sampling_keys(keys, request.seeds, state.position, rules.top_p)
    count = min(size, max(_LEAST_CANDIDATES, 2 * beams))
    values, top = top_k(keys.reshape(-1, size), count)
    in_use = jnp.minimum(size, jnp.maximum(_LEAST_CANDIDATES, 2 * rules.width))
    top = jnp.where((values > DEAD) & (jnp.arange(count) < in_use), top, -1).reshape(*keys.shape[:-1], count)

    wanted = constraints.wanted_tokens(state.tally, request.phrases)
    tokens = jnp.concatenate([top, wanted, jnp.full_like(top[..., :1], end)], -1)
    tokens = jnp.where(jnp.tril(tokens[..., :, None] == tokens[..., None, :], -1).any(-1), -1, tokens)
    own = jnp.take_along_axis(log_probs, jnp.maximum(tokens, 0), -1)
    return tokens, own, jnp.minimum(jnp.arange(tokens.shape[-1]), in_use)


def _sampling_keys(log_probs: jax.Array, seeds: jax.Array, position: jax.Array, top_p: Any) -> jax.Array:
    """Keys whose highest allowed one is a sample from the nucleus (Holtzman et al., 2020).

    Tokens outside it rank below all within, for when the rules leave none of those. The nucleus's edge is
    found by bisection, which is far cheaper than sorting the vocabulary.
    """
    probabilities = jax.nn.softmax(log_probs)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.where(log_probs >= middle, probabilities, 0).sum(-1, keepdims=True) >= top_p
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    best = log_probs.max(-1, keepdims=True)
    edge, _ = jax.lax.fori_loop(0, 20, halve, (best - 30, best))

    def noise(seed: jax.Array) -> jax.Array:
        return jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), position), log_probs.shape[2:])

    return log_probs + jnp.where(log_probs >= edge, jax.vmap(jax.vmap(noise))(seeds), -1e3)


def _choose(scores: jax.Array, live: jax.Array, tally: Tally, beams: int) -> jax.Array:
    """The next beams, from candidates [batch, group, n].

    By score alone, beams would put the keyphrase off until the limits forced it onto the end. So two places
    are kept: for the best candidate that has the keyphrase, and for the best of those furthest into it. The
    keyphrase is thus tried all along the headline, and stays where the model likes the whole best.
    """
    scores = jnp.where(live, scores, 2 * DEAD)
    depth = jnp.where(live & ~tally.done, tally.matched.max(-1), 0)
    kept = jnp.zeros_like(live)
    for among in (live & tally.done, (depth > 0) & (depth == depth.max(-1, keepdims=True))):
        best = jnp.where(among, scores, 2 * DEAD).argmax(-1, keepdims=True)
        kept |= among & (jnp.arange(scores.shape[-1]) == best)
    return jax.lax.top_k(jnp.where(kept, 1.0, scores), beams)[1]
