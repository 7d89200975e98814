import pytest

from kh_jax.extractive import shorten as module
from kh_jax.extractive.shorten import shorten
from kh_jax.text.sentences import split_sentences

LEAD = "Nobody expected rain on Tuesday."
FILLER = [
    f"Stall{n} by the harbour had fruit{n}, fish{n} and flowers{n} out for all of them." for n in range(12)
]
TOPIC = "The harbour ferry crew began a ferry strike, and the harbour strike stopped each ferry crew."
SENTENCES = [LEAD, *FILLER, TOPIC, "Harbour crew want ferry pay."]
ARTICLE = "\n\n".join(SENTENCES)


def within(words):
    return lambda text: len(text.split()) <= words


def test_an_article_that_fits_is_untouched():
    assert shorten(ARTICLE, within(1000)) == ARTICLE


def test_keeps_the_lead_and_the_topic_that_cutting_the_tail_would_lose():
    kept = split_sentences(shorten(ARTICLE, within(50)))
    assert kept[0] == LEAD
    assert TOPIC in kept


@pytest.mark.parametrize("budget", range(5, 190, 13))
def test_fills_the_budget_with_whole_sentences_in_order(budget):
    text = shorten(ARTICLE, within(budget))
    kept = split_sentences(text)
    assert kept == [sentence for sentence in SENTENCES if sentence in kept]
    assert kept[0] == LEAD
    assert budget - len(FILLER[0].split()) < len(text.split()) <= budget


def test_votes_come_first_and_a_short_sentence_fills_the_gap(monkeypatch):
    monkeypatch.setattr(module, "choose", lambda sentences, language: [[3], [2, 3]])
    article = "Zero here. One. Two is long. Three too. Four."
    assert shorten(article, within(4)) == "Zero here. Three too."
    assert shorten(article, within(5)) == "Zero here. One. Three too."
    assert shorten(article, within(7)) == "Zero here. Two is long. Three too."


def test_a_lead_that_is_too_long_is_cut():
    assert shorten(ARTICLE, within(3)) == "Nobody expected rain"
    assert shorten("雨" * 100, lambda text: len(text) <= 7) == "雨" * 7
    assert shorten(" " * 100, lambda text: len(text) <= 7) == ""
