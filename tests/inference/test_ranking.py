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
    "Lindvik beat Dalby in cup final",
    "Lindvik beat Dalby in the cup final",
    "Coach of Dalby resigned",
    "Coach of Dalby resigned after the match on Sunday as Lindvik fans filled harbour square",
    "Lindvik fans filled harbour square",
}


class Checker:
    def __init__(self):
        self.asked = []

    def __call__(self, pairs):
        self.asked += pairs
        return [0.95 if text in TRUE else 0.01 for _, text in pairs]


def pool(offers, given=False, threshold=0.2):
    """`offers` are each keyphrase's texts, best first by the search."""
    made = ranking.Pool(Job(" ".join(SENTENCES), None, list(offers), given), "en", threshold)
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


def choose(made, k):
    return ranking.in_batches([made.choose(k)], Checker())[0]


def test_only_supported_headlines_are_returned_and_none_is_a_near_copy():
    found, why_fewer = choose(pool(OFFERS), 5)
    assert [h.keyphrase for h in found] == ["Dalby", "coach", "harbour"]
    assert {(h.text in TRUE, h.support, h.evidence) for h in found} == {(True, 0.95, " ".join(SENTENCES))}
    assert "does not support" in why_fewer and choose(pool(OFFERS), 3).why_fewer is None


def test_a_users_keyphrase_with_no_true_headline_gets_that_answer():
    offers = {phrase: OFFERS[phrase] for phrase in ("coach", "Sunday", "harbour")}
    found, why_fewer = choose(pool(offers, given=True), 3)
    assert [h.keyphrase for h in found] == ["coach", "harbour"] and why_fewer.endswith("for 'Sunday'.")
    assert [h.keyphrase for h in choose(pool(offers, given=True, threshold=0), 3).headlines] == list(offers)


def test_no_headline_is_the_start_of_another():
    made = pool({"coach": OFFERS["coach"], "match": [max(TRUE, key=len)]}, threshold=0)
    assert not made.can_fill(2) and len(choose(made, 2).headlines) == 1


def test_a_keyphrase_whose_headline_is_taken_is_not_called_unsupported():
    made = pool({"cup": ["Lindvik beat Dalby in cup final"], "Dalby": OFFERS["Dalby"]}, given=True)
    assert choose(made, 2).why_fewer.startswith("The other candidates repeat these")


def test_the_first_place_favours_the_first_keyphrase():
    made = pool({"coach": OFFERS["coach"], "cup final": OFFERS["cup final"], "harbour": OFFERS["harbour"]})
    assert [h.keyphrase for h in choose(made, 1).headlines] == ["coach"]


def test_a_free_headline_comes_first():
    found, _ = choose(pool({None: OFFERS["harbour"], "Dalby": OFFERS["Dalby"]}), 2)
    assert [h.keyphrase for h in found] == [None, "Dalby"]


@pytest.mark.parametrize("k", range(1, 8))
def test_a_shorter_list_begins_a_longer_and_other_articles_change_nothing(k):
    alone, _ = choose(pool(OFFERS, threshold=0), 9)
    pools = [pool({"coach": OFFERS["coach"]}), pool(OFFERS, threshold=0)]
    _, beside = ranking.in_batches([each.choose(k) for each in pools], Checker())
    assert len(alone) == 6 and beside.headlines == alone[:k]


def test_a_candidate_that_cannot_win_is_not_checked():
    checker = Checker()
    ranking.in_batches([pool({"cup final": OFFERS["cup final"] + OFFERS["Dalby"]}).choose(1)], checker)
    assert [text for _, text in checker.asked] == OFFERS["cup final"]
