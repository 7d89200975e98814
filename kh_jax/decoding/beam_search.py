"""Batched beam search and nucleus sampling, as one jitted loop.

Arrays are [batch, group, beam, ...]: an article has one group of beams for each of its keyphrases. At each
step, a beam's candidates are its likeliest tokens, the end token, and the tokens that would continue its
keyphrase. The constraints are checked on those few candidates, never on the whole vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.decoding import constraints
from kh_jax.decoding.constraints import ConstraintState, Phrases, Rules
from kh_jax.decoding.token_table import TokenTable
from kh_jax.models.interface import PAD, Shared, Step, Tree, Vocabulary

# A score at or below this marks a dead beam or a masked token. Masking writes twice this value.
NEG_INF = -1e8
# With a required keyphrase, one beam is for the best hypothesis that contains it, one for the hypothesis that
# has written the most of it, and one for the best overall.
MIN_CONSTRAINED_BEAMS = 3
_MIN_CANDIDATES = 16
# For `top_k`.
_BLOCK_SIZE = 64

StepFunction = Callable[[Tree, jax.Array, jax.Array], Step]


class Request(NamedTuple):
    """The inputs of a search that differ between articles.

    `active` [batch, group] is false for padding groups, and `seeds` [batch, group] is for sampling. `banned`
    and `repeatable` are masks [batch, token], indexed like the token table. A repeatable token is exempt from
    all rules against repetition.
    """

    phrases: Phrases
    active: Any
    banned: Any
    seeds: Any
    repeatable: Any


class Hypotheses(NamedTuple):
    """The finished hypotheses of each group, best first.

    `tokens` [batch, group, beam, length] is padded after the end token. `scores` [batch, group, beam] holds
    log probabilities divided by the length penalty, and `NEG_INF` or less where there is no hypothesis.
    """

    tokens: jax.Array
    scores: jax.Array


class _LoopState(NamedTuple):
    position: Any
    tokens: jax.Array
    last_tokens: jax.Array
    log_probs: jax.Array
    constraint_state: ConstraintState
    cache: Tree
    finished: Hypotheses


def length_penalty(length: Any, exponent: Any) -> Any:
    """Returns the length penalty of Wu et al. (2016). `length` includes the end token."""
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
) -> Hypotheses:
    """Runs beam search, or sampling if `rules.top_p` is set, and returns the finished hypotheses.

    Args:
        step: `step(cache, tokens, position)` runs the decoder for one position.
        cache: the initial decoding cache.
        request: each article's keyphrases, banned tokens and seeds.
        table: the properties of each token.
        rules: the decoding settings.
        vocabulary: gives the start and end tokens.
        beams: the size of the beam axis, of which `rules.width` are used.
        length: the size of the length axis, of which `rules.max_tokens` are used. A group's result depends
            neither on these two sizes nor on the rest of the batch.
        take_rows: `take_rows(cache, rows)` returns the step function and the cache for only those rows of the
            batch. If it is given, the search continues at half the batch size once half of the rows have
            finished, which compiles a second loop.
    """
    shape, in_use = (*request.active.shape, beams), jnp.arange(beams) < rules.width
    alive = request.active[..., None] & in_use & (_is_sampling_or_greedy(rules) | (jnp.arange(beams) == 0))
    padding = jnp.full((*shape, length), PAD)

    initial = _LoopState(
        position=jnp.int32(0),
        tokens=padding,
        last_tokens=jnp.full(shape, vocabulary.start, jnp.int32),
        log_probs=jnp.where(alive, jnp.zeros(shape), 2 * NEG_INF),
        constraint_state=constraints.initial_state(request.phrases, beams),
        cache=cache,
        finished=Hypotheses(padding, jnp.full(shape, 2 * NEG_INF, jnp.float32)),
    )

    def run(step: StepFunction, request: Request, state: _LoopState, stop_at_rows: int) -> _LoopState:
        return jax.lax.while_loop(
            lambda state: (state.position < rules.max_tokens) & (_unfinished(state).sum() > stop_at_rows),
            functools.partial(_search_step, step, request, table, rules, vocabulary.end),
            state,
        )

    if take_rows is None:
        return run(step, request, initial, 0).finished
    half = shape[0] // 2
    state = run(step, request, initial, half)
    rows = jnp.argsort(~_unfinished(state))[:half]
    step, cache = take_rows(state.cache, rows)
    request, rest = jax.tree.map(lambda x: x[rows], (request, state._replace(position=None, cache=None)))
    finished = run(step, request, rest._replace(position=state.position, cache=cache), 0).finished
    return jax.tree.map(lambda whole, part: whole.at[rows].set(part), state.finished, finished)


def _unfinished(state: _LoopState) -> jax.Array:
    """Returns a mask [batch] of the rows that have a live beam."""
    return (state.log_probs > NEG_INF).any((1, 2))


def _is_sampling_or_greedy(rules: Rules) -> Any:
    """Returns whether each beam continues with a single token, in which case all beams start alive."""
    return (rules.top_p is not None) | (rules.width == 1)


def _search_step(
    step: StepFunction, request: Request, table: TokenTable, rules: Rules, end: int, state: _LoopState
) -> _LoopState:
    """Extends every beam by one token."""
    position, shape = state.position, state.last_tokens.shape
    beams, in_use = shape[2], jnp.arange(shape[2]) < rules.width
    log_probs, _, cache = step(state.cache, state.last_tokens, position)
    tokens, token_log_probs, ranks = _propose_tokens(log_probs, state, request, end, rules)
    constraint_state, allowed = constraints.advance(
        state.constraint_state,
        state.tokens,
        tokens,
        position,
        request.phrases,
        request.repeatable,
        table,
        rules,
        end,
    )
    allowed &= (state.log_probs[..., None] > NEG_INF) & (token_log_probs > NEG_INF)
    phrase_tokens = constraints.next_phrase_tokens(state.constraint_state, request.phrases)
    # Sampling and greedy decoding keep only a beam's first allowed candidate, and those that continue the
    # keyphrase.
    allowed &= (
        ~_is_sampling_or_greedy(rules)
        | (jnp.cumsum(allowed, -1) == 1)
        | (tokens[..., None] == phrase_tokens[..., None, :]).any(-1)
    )
    totals = state.log_probs[..., None] + token_log_probs
    penalty = length_penalty(position + 1, rules.length_penalty)
    # The diversity penalty of Li et al. (2016) grows with a candidate's rank among its beam's candidates. It
    # is scaled by the length penalty, so that it is in the units of the normalised score. Without
    # `carry_diversity`, it affects only which beams survive this step, and not their scores.
    penalised = totals - rules.diversity * ranks * penalty
    totals = jnp.where(rules.carry_diversity, penalised, totals)
    is_end = tokens == end

    end_scores = jnp.where(allowed & is_end, totals / penalty, 2 * NEG_INF).max(-1)
    scores, best = jax.lax.top_k(jnp.concatenate([state.finished.scores, end_scores], -1), beams)
    ended_tokens = state.tokens.at[..., position].set(end)
    finished = Hypotheses(
        _gather_beams(jnp.concatenate([state.finished.tokens, ended_tokens], 2), best),
        jnp.where(in_use, scores, 2 * NEG_INF),
    )

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(*shape[:2], -1, *x.shape[4:])

    live, constraint_state = flat(allowed & ~is_end), jax.tree.map(flat, constraint_state)
    chosen = _select_beams(flat(penalised), live, constraint_state, beams)
    parents, last_tokens = chosen // tokens.shape[-1], _gather_beams(flat(tokens), chosen)
    totals = jnp.where(in_use & _gather_beams(live, chosen), _gather_beams(flat(totals), chosen), 2 * NEG_INF)
    # A group is done once no live beam can enter its best `rules.needed` hypotheses. With `stop_early`, a
    # beam is judged at its present length, and otherwise at the maximum length.
    best_possible = totals.max(-1) / length_penalty(
        jnp.where(rules.stop_early, position + 1, rules.max_tokens), rules.length_penalty
    )
    worst_needed = scores[..., rules.needed - 1]
    group_is_done = (worst_needed > NEG_INF) & (best_possible <= worst_needed)
    return _LoopState(
        position + 1,
        _gather_beams(state.tokens, parents).at[..., position].set(last_tokens),
        last_tokens,
        jnp.where(group_is_done[..., None], 2 * NEG_INF, totals),
        jax.tree.map(lambda x: _gather_beams(x, chosen), constraint_state),
        reorder_cache(cache, parents) if beams > 1 else cache,
        finished,
    )


def reorder_cache(cache: Tree, parents: jax.Array) -> Tree:
    """Gives each beam the cache of its parent in `parents` [batch, group, beam], except `Shared` parts."""

    def is_shared(part: Tree) -> bool:
        return isinstance(part, Shared)

    return jax.tree.map(lambda x: x if is_shared(x) else _gather_beams(x, parents), cache, is_leaf=is_shared)


def top_k(keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Equals `lax.top_k` on `keys` [row, n], but is faster for a large n.

    The highest keys lie in the blocks with the highest maxima, so only those few blocks are ranked.
    """
    rows, size = keys.shape
    if size < 2 * count * _BLOCK_SIZE:
        return jax.lax.top_k(keys, count)
    blocks = jnp.pad(keys, ((0, 0), (0, -size % _BLOCK_SIZE)), constant_values=-jnp.inf).reshape(
        rows, -1, _BLOCK_SIZE
    )
    best = jnp.sort(jax.lax.top_k(blocks.max(-1), count)[1])
    values, indices = jax.lax.top_k(
        jax.vmap(lambda row, block_indices: row[block_indices])(blocks, best).reshape(rows, -1), count
    )
    return values, _BLOCK_SIZE * jnp.take_along_axis(best, indices // _BLOCK_SIZE, 1) + indices % _BLOCK_SIZE


def _gather_beams(x: jax.Array, index: jax.Array) -> jax.Array:
    """Gathers from `x` [batch, group, n, ...] at `index` [batch, group, beam]."""
    return jax.vmap(jax.vmap(lambda rows, which: rows.at[which].get(mode="promise_in_bounds")))(x, index)


def _propose_tokens(
    log_probs: jax.Array, state: _LoopState, request: Request, end: int, rules: Rules
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each beam's candidate tokens [..., candidate], their log probabilities, and their ranks.

    The candidates are in order of their sort keys, which are the log probabilities, plus noise in sampling.
    The keyphrase's next tokens and the end token come last. Duplicates are replaced by -1.
    """
    vocabulary_size, beams = log_probs.shape[-1], log_probs.shape[2]
    banned = jnp.pad(
        request.banned, ((0, 0), (0, max(0, vocabulary_size - request.banned.shape[1]))), mode="edge"
    )
    keys = jnp.where(banned[:, None, None, :vocabulary_size], 2 * NEG_INF, log_probs)
    if rules.top_p is not None:
        keys = _sampling_keys(keys, request.seeds, state.position, rules.top_p)
    count = min(vocabulary_size, max(_MIN_CANDIDATES, 2 * beams))
    values, top = top_k(keys.reshape(-1, vocabulary_size), count)
    num_used = jnp.minimum(vocabulary_size, jnp.maximum(_MIN_CANDIDATES, 2 * rules.width))
    top = jnp.where((values > NEG_INF) & (jnp.arange(count) < num_used), top, -1).reshape(
        *keys.shape[:-1], count
    )

    phrase_tokens = constraints.next_phrase_tokens(state.constraint_state, request.phrases)
    tokens = jnp.concatenate([top, phrase_tokens, jnp.full_like(top[..., :1], end)], -1)
    tokens = jnp.where(jnp.tril(tokens[..., :, None] == tokens[..., None, :], -1).any(-1), -1, tokens)
    token_log_probs = jnp.take_along_axis(log_probs, jnp.maximum(tokens, 0), -1)
    return tokens, token_log_probs, jnp.minimum(jnp.arange(tokens.shape[-1]), num_used)


def _sampling_keys(log_probs: jax.Array, seeds: jax.Array, position: jax.Array, top_p: Any) -> jax.Array:
    """Adds Gumbel noise, so that the highest allowed key is a nucleus sample (Holtzman et al., 2020).

    Tokens outside the nucleus rank below all inside it, as a fallback for when the constraints allow none of
    those. The nucleus's cutoff is found by bisection, which is far cheaper than sorting the vocabulary.
    """
    probabilities = jax.nn.softmax(log_probs)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.where(log_probs >= middle, probabilities, 0).sum(-1, keepdims=True) >= top_p
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    best = log_probs.max(-1, keepdims=True)
    cutoff, _ = jax.lax.fori_loop(0, 20, halve, (best - 30, best))

    def noise(seed: jax.Array) -> jax.Array:
        return jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), position), log_probs.shape[2:])

    return log_probs + jnp.where(log_probs >= cutoff, jax.vmap(jax.vmap(noise))(seeds), -1e3)


def _select_beams(
    scores: jax.Array, live: jax.Array, constraint_state: ConstraintState, beams: int
) -> jax.Array:
    """Returns the indices [batch, group, beam] of the next beams among the candidates [batch, group, n].

    If they were chosen by score alone, beams would postpone the keyphrase until the length limits forced it,
    at the end of the headline. So two beams are reserved: one for the best candidate that contains the
    keyphrase, and one for the best of those that have written the most of its tokens. The keyphrase is thus
    tried at every position, and ends up where the whole headline scores best.
    """
    scores = jnp.where(live, scores, 2 * NEG_INF)
    progress = jnp.where(live & ~constraint_state.has_phrase, constraint_state.matched.max(-1), 0)
    reserved = jnp.zeros_like(live)
    for eligible in (
        live & constraint_state.has_phrase,
        (progress > 0) & (progress == progress.max(-1, keepdims=True)),
    ):
        best = jnp.where(eligible, scores, 2 * NEG_INF).argmax(-1, keepdims=True)
        reserved |= eligible & (jnp.arange(scores.shape[-1]) == best)
    return jax.lax.top_k(jnp.where(reserved, 1.0, scores), beams)[1]
