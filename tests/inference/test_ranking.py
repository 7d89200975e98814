import pytest

from kh_jax import Headline
from kh_jax.inference import ranking
from kh_jax.inference.searcher import Job

SENTENCES = [
    "Lindvik beat Dalby 3-0 in the cup final on Sunday.",
    "The coach of Dalby resigned after the match.",
    "Fans of Lindvik filled the harbour square.",
]
TRUE = {
    "Lindvik beat Dalby in cup final": 0,
    "Lindvik beat Dalby in the cup final": 0,
    "Coach of Dalby resigned": 1,
    "Lindvik fans filled harbour square": 2,
}


class Checker:
    def __init__(self):
        self.asked = []

    def __call__(self, pairs):
        self.asked += pairs
        return [0.95 if SENTENCES.index(sentence) == TRUE.get(text) else 0.01 for sentence, text in pairs]


def pool(offers, given=False):
    """`offers` are each keyphrase's texts, best first by the search."""
    made = ranking.Pool(Job(" ".join(SENTENCES), None, list(offers), given), "en")
    for group, (phrase, texts) in enumerate(offers.items()):
        made.add(group, [Headline(text, phrase, -1 - 0.1 * n) for n, text in enumerate(texts)])
    return made


OFFERS = {
    "Sunday": ["Dalby won cup final on Sunday"],
    "Dalby": ["Dalby beat Lindvik in cup final", "Lindvik beat Dalby in cup final"],
    "cup final": ["Lindvik beat Dalby in the cup final"],
    "coach": ["Coach of Dalby resigned"],
    "harbour": ["Lindvik fans filled harbour square"],
}


def test_supported_headlines_come_first_each_with_its_sentence_and_none_a_near_copy():
    (found,) = ranking.best([pool(OFFERS)], Checker(), 3)
    assert [(TRUE[h.text], h.support, h.evidence) for h in found] == [
        (place, 0.95, sentence) for place, sentence in enumerate(SENTENCES)
    ]


def test_the_users_keyphrases_keep_their_order_even_with_no_support():
    offers = {phrase: OFFERS[phrase] for phrase in ("coach", "Sunday", "harbour")}
    (found,) = ranking.best([pool(offers, given=True)], Checker(), 3)
    assert [(h.keyphrase, h.support) for h in found] == [("coach", 0.95), ("Sunday", 0.01), ("harbour", 0.95)]


def test_the_first_place_favours_the_first_keyphrase():
    made = pool({"coach": OFFERS["coach"], "cup final": OFFERS["cup final"], "harbour": OFFERS["harbour"]})
    assert [h.keyphrase for h in ranking.best([made], Checker(), 1)[0]] == ["coach"]


def test_a_free_headline_comes_first():
    (found,) = ranking.best([pool({None: OFFERS["harbour"], "Dalby": OFFERS["Dalby"]})], Checker(), 2)
    assert [h.keyphrase for h in found] == [None, "Dalby"]


@pytest.mark.parametrize("k", range(1, 8))
def test_a_shorter_list_begins_a_longer_and_other_articles_change_nothing(k):
    (alone,) = ranking.best([pool(OFFERS)], Checker(), 9)
    _, beside = ranking.best([pool({"coach": OFFERS["coach"]}), pool(OFFERS)], Checker(), k)
    assert len(alone) == 6 and beside == alone[:k]


def test_a_candidate_that_cannot_win_is_not_checked():
    checker = Checker()
    ranking.best([pool({"cup final": OFFERS["cup final"] + OFFERS["Dalby"]})], checker, 1)
    assert checker.asked == [(SENTENCES[0], OFFERS["cup final"][0])]
