import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.errors import UserError
from kh_jax.keyphrases import tfidf
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.text.words import phrase_positions, word_spans


def weight(idf, phrase):
    hashes, first, last, _ = tfidf._candidates(phrase, "en")
    return idf.weights(hashes[last - first == len(word_spans(phrase)) - 1]).item()


def test_phrases_keep_clear_of_stop_words_and_punctuation():
    assert rank_phrases("The Bank of Norland, and ferry\nfares.\n\nRain", Idf.empty()) == [
        *["Bank of Norland", "ferry fares"],
        *["Bank", "Norland", "ferry", "fares", "Rain"],
    ]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from(["tram ", "May ", "may ", "of ", "U.S. ", ", ", "\n", "café "])).map("".join))
def test_candidates_are_the_phrases_that_a_headline_could_share(text):
    _, first, last, _ = tfidf._candidates(text, "en")
    assert sorted(zip(first, last, strict=True)) == sorted(phrase_positions(text, word_spans(text)))


def test_no_phrase_is_longer_than_four_words():
    ranked = rank_phrases("red green blue pink grey", Idf.empty())
    assert ranked[:4] == ["red green", "red green blue", "red green blue pink", "green blue"]
    assert len(ranked) == 4 + 3 + 2 + 5


def test_idf_counts_articles_and_not_occurrences():
    idf = Idf.fit(["town hall, town hall", "Town Hall", "town hall", "ferry fares", "hall town"])
    assert weight(idf, "town hall") == pytest.approx(math.log(6 / 4) + 1)
    assert weight(idf, "ferry fares") == weight(idf, "never seen") == pytest.approx(math.log(6 / 2) + 1)


def test_rare_and_repeated_phrases_win():
    idf = Idf.fit(["town hall"] * 3 + ["rain"])
    assert rank_phrases("Town hall, Ferry fares", idf)[:2] == ["Ferry fares", "Town hall"]
    # 2 x (log(5 / 4) + 1) = 2.45 beats log(5 / 2) + 1 = 1.92.
    assert rank_phrases("Ferry fares, Town hall, town hall", idf)[:2] == ["Town hall", "Ferry fares"]


def test_lead_bias_favours_early_phrases():
    article = "Ferry fares. " + "And so on. " * 10 + "Town hall, town hall."
    assert rank_phrases(article, Idf.empty())[0] == "Town hall"
    assert rank_phrases(article, Idf.empty(), lead_bias=1)[0] == "Ferry fares"


def test_only_an_article_without_words_has_no_phrase():
    assert rank_phrases("Rain.", Idf.empty()) == ["Rain"]
    assert rank_phrases("It is.", Idf.empty()) == ["It", "is"]
    assert rank_phrases(" ... ", Idf.fit(["", "?"])) == []


def test_counts_do_not_depend_on_chunks_and_common_phrases_survive_the_cap(monkeypatch):
    articles = [f"town hall, ward{n // 2} vote{n}" for n in range(60)]
    whole = Idf.fit(articles)
    monkeypatch.setattr(tfidf, "_ARTICLES_PER_MERGE", 7)
    assert Idf.fit(iter(articles)).to_bytes() == whole.to_bytes()
    capped = Idf.fit(articles, max_phrases=10)
    assert len(capped.hashes) <= 10 < len(whole.hashes)
    assert weight(capped, "town hall") == weight(whole, "town hall") == 1


@pytest.mark.parametrize("articles", [[], ["town hall"] * 2 + ["rain"]])
def test_stored_form_round_trips(articles):
    idf = Idf.fit(articles)
    loaded = Idf.from_bytes(idf.to_bytes())
    assert loaded.articles == len(articles)
    np.testing.assert_array_equal(loaded.hashes, idf.hashes)
    np.testing.assert_array_equal(loaded.counts, idf.counts)
    with pytest.raises(UserError, match="damaged"):
        Idf.from_bytes(idf.to_bytes()[:-9])
