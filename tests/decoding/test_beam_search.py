"""The search on a toy model whose next token depends on the two before it, so that the cache matters."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kh_jax.decoding.beam_search import NEG_INF, Request, length_penalty, search, top_k
from kh_jax.decoding.constraints import Rules, pack_phrases
from kh_jax.decoding.settings import Decoding
from kh_jax.decoding.token_table import WORD, TokenTable
from kh_jax.models.interface import Step, Vocabulary

END, UNKNOWN, SIZE = 0, 1, 5
VOCABULARY = Vocabulary(SIZE, start=UNKNOWN, end=END, unknown=UNKNOWN)
WORDS = (2, 3, 4)
# Token n is a word of n - 1 letters.
IS_WORD = (np.arange(SIZE + 1) > 0).astype("int32")
TABLE = TokenTable(
    banned=np.arange(SIZE + 1) == UNKNOWN,
    digits=np.zeros(SIZE + 1, bool),
    characters=np.arange(SIZE + 1, dtype="int32"),
    ending=np.full(SIZE + 1, WORD, "int32"),
    max_words=np.tile(IS_WORD, (4, 1)),
    min_words=np.tile(IS_WORD, (4, 1)),
    at_word_boundary=np.ones(SIZE + 1, bool),
    starts_word=np.ones(SIZE + 1, bool),
    content_word=np.where(np.arange(SIZE + 1) > 2, np.arange(SIZE + 1), -1),
)
MODELS = np.asarray(jax.nn.log_softmax(2 * np.random.default_rng(0).normal(size=(12, SIZE, SIZE, SIZE))))


def run(decoding, beams, needed=1, phrase=None, models=MODELS, table=TABLE, spare=0, repeatable=False):
    count, room, length = len(models), beams + spare, decoding.max_tokens + spare
    table = table if decoding.polish else table._replace(content_word=np.full(SIZE + 1, -1))

    def step(before, tokens, position):
        return Step(jnp.asarray(models)[jnp.arange(count)[:, None, None], before, tokens], None, tokens)

    phrases = pack_phrases([[[phrase]] if phrase else []] * count, (count, 1), length, table)
    request = Request(
        phrases,
        np.ones((count, 1), bool),
        np.tile(TABLE.banned, (count, 1)),
        np.arange(count, dtype="uint32")[:, None],
        np.full((count, SIZE + 1), repeatable),
    )
    searching = functools.partial(search, step, vocabulary=VOCABULARY, beams=room, length=length)
    found = jax.device_get(
        jax.jit(searching)(
            np.full((count, 1, room), UNKNOWN, "int32"), request, table, Rules.of(decoding, beams, needed)
        )
    )
    return [
        [
            (tuple(row[row > 0].tolist()), score)
            for row, score in zip(tokens[0], scores[0], strict=True)
            if score > NEG_INF
        ]
        for tokens, scores in zip(*found, strict=True)
    ]


def holds(words, phrase):
    return any(words[start : start + len(phrase)] == tuple(phrase) for start in range(len(words)))


def exhaustive(model, decoding, phrase=None):
    scored = []
    for count in range(decoding.min_words, min(decoding.max_tokens - 1, decoding.max_words or 99) + 1):
        for words in itertools.product(WORDS, repeat=count):
            grams = list(zip(*(words[start:] for start in range(decoding.no_repeat_ngram)), strict=False))
            if len(set(grams)) < len(grams) or sum(words) - 1 > (decoding.max_characters or 99):
                continue
            if phrase is None or holds(words, phrase):
                path = (UNKNOWN, UNKNOWN, *words, END)
                total = sum(model[path[n : n + 3]] for n in range(count + 1))
                scored.append((words, total / length_penalty(count + 1, decoding.length_penalty)))
    return sorted(scored, key=lambda pair: -pair[1])


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"length_penalty": 0.0, "no_repeat_ngram": 0}, None),
        ({"length_penalty": 2.0, "no_repeat_ngram": 2}, None),
        ({"min_words": 2, "max_words": 3, "max_characters": 8, "no_repeat_ngram": 0}, None),
        ({"no_repeat_ngram": 0, "max_characters": 11}, [3, 2]),
    ],
)
def test_a_wide_beam_equals_exhaustive_search(settings, phrase):
    decoding = Decoding(max_tokens=5, **settings)
    for model, found in zip(MODELS, run(decoding, beams=81, needed=3, phrase=phrase), strict=True):
        expected = exhaustive(model, decoding, phrase)[:3]
        np.testing.assert_allclose(
            [score for _, score in found[:3]], [score for _, score in expected], rtol=1e-5
        )
        assert found[0][0] == expected[0][0]


def test_one_beam_is_greedy():
    decoding = Decoding(max_tokens=7, no_repeat_ngram=0, min_words=0)
    for model, found in zip(MODELS, run(decoding, beams=1), strict=True):
        path = [UNKNOWN, UNKNOWN]
        while len(path) < 8 and path[-1] != END:
            path.append(max((END, *WORDS), key=lambda token: model[path[-2], path[-1], token]))
        assert found[0][0] == tuple(token for token in path[2:] if token != END)


def test_a_word_that_is_hard_to_count_leads_no_beam_into_a_dead_end():
    """Token 4 may or may not be a word, so only the keyphrase can afford it."""
    table = TABLE._replace(min_words=np.where(np.arange(SIZE + 1) == 4, 0, TABLE.min_words))
    decoding = Decoding(max_tokens=8, min_words=4, max_words=5, no_repeat_ngram=0)
    for found in run(decoding, beams=3, phrase=[3, 4], table=table):
        words = found[0][0]
        assert holds(words, [3, 4]) and words.count(4) == 1 and len(words) == 5


@pytest.mark.parametrize("sampling", [None, 0.9])
def test_a_narrow_beam_always_writes_the_keyphrase_within_the_limits(sampling):
    found = run(Decoding(max_tokens=9, max_characters=16, top_p=sampling), beams=3, phrase=[4, 4, 2])
    assert all(found)
    assert all(holds(words, [4, 4, 2]) and sum(words) <= 17 for each in found for words, _ in each)


def test_the_keyphrase_goes_where_it_fits_and_not_on_the_end():
    # The model wants 2 3 2 3 ..., and takes a 4 only as the second word.
    model = np.full((SIZE, SIZE, SIZE), -12.0)
    model[:, [UNKNOWN, 3], 2] = model[:, [2, 4], 3] = -0.1
    model[UNKNOWN, 2, 4], model[:, 3, END] = -6.0, -2.0
    assert run(Decoding(max_tokens=9, length_penalty=0.0), 3, phrase=[4], models=model[None])[0][0][0] == (
        2,
        4,
        3,
    )


def test_the_sibling_penalty_spreads_the_beams_over_parents():
    # Word 2 is the better start, and all words are equally good after it.
    model = np.log(np.tile([1e-3, 1e-9, 0.34, 0.33, 0.32], (SIZE, SIZE, 1)))
    model[UNKNOWN, UNKNOWN, 2:] = np.log([0.5, 0.3, 0.2])

    def first_words(diversity):
        found = run(Decoding(max_tokens=3, min_words=2, diversity=diversity), 3, 3, models=model[None])[0]
        return {words[0] for words, _ in found}

    assert (first_words(0.0), first_words(1.0)) == ({2}, {2, 3})


def test_samples_follow_the_nucleus():
    models = np.log(np.tile([1e-9, 1e-9, 0.6, 0.3, 0.1], (600, SIZE, SIZE, 1)))
    drawn = [found[0][0][0] for found in run(Decoding(max_tokens=2, top_p=0.8), beams=1, models=models)]
    assert 4 not in drawn
    assert drawn.count(2) / 600 == pytest.approx(2 / 3, abs=0.06)


def test_polish_writes_no_content_word_twice_even_around_a_keyphrase_unless_it_is_repeatable():
    def twice(polish, repeatable=False):
        decoding = Decoding(max_tokens=8, min_words=5, no_repeat_ngram=0, polish=polish)
        found = run(decoding, 4, phrase=[3, 4], repeatable=repeatable)
        assert all(found)
        return sum(words.count(3) > 1 or words.count(4) > 1 for each in found for words, _ in each)

    assert twice(True) == 0 < twice(False) == twice(True, repeatable=True)


def test_top_k_by_blocks_is_top_k_ties_and_all():
    keys = np.random.default_rng(0).normal(size=(5, 3001)).round(1).astype("float32")
    for found, wanted in zip(top_k(keys, 16), jax.lax.top_k(keys, 16), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(("settings", "beams"), [({}, 1), ({"diversity": 0.5}, 3), ({"top_p": 0.9}, 2)])
def test_spare_room_for_beams_and_tokens_changes_nothing(settings, beams):
    decoding = Decoding(max_tokens=6, min_words=2, **settings)
    tight, roomy = (run(decoding, beams, beams, spare=spare) for spare in (0, 9))
    assert tight == roomy and all(tight)


def test_stopping_early_gives_up_only_longer_headlines():
    exact, early = (
        run(Decoding(max_tokens=9, length_penalty=3.0, stop_early=stop), 3) for stop in (False, True)
    )
    pairs = [(late[0], soon[0]) for late, soon in zip(exact, early, strict=True) if late[0] != soon[0]]
    assert pairs and all(len(late[0]) > len(soon[0]) and late[1] > soon[1] for late, soon in pairs)
