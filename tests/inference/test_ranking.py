import pytest

from kh_jax import Headline
from kh_jax.decoding.settings import Decoding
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


def selector_for(offers, k, from_user=False, threshold=0.2, has_checker=True, **settings):
    """`offers` maps each keyphrase to its candidates' texts, in beam order."""
    job = Job(" ".join(SENTENCES), None, list(offers), from_user)
    decoding = Decoding(min_support=threshold, **settings)
    selector = ranking.Selector(job, k, decoding, "en", lambda _: True, has_checker)
    for group, (phrase, texts) in enumerate(offers.items()):
        selector.add(group, [Headline(text, phrase, -1 - 0.1 * n) for n, text in enumerate(texts)])
    return selector


OFFERS = {
    "Sunday": ["Dalby won cup final on Sunday"],
    "Dalby": ["Dalby beat Lindvik in cup final", "Lindvik beat Dalby in cup final"],
    "cup final": ["Lindvik beat Dalby in the cup final"],
    "coach": ["Coach of Dalby resigned"],
    "harbour": ["Lindvik fans filled harbour square"],
}


def select(selector, checker=None):
    return ranking.run_with_checker([selector.select()], checker or Checker())[0]


def keyphrases(selector):
    return [headline.keyphrase for headline in select(selector).headlines]


def test_an_empty_headline_is_never_returned():
    for has_checker in (True, False):
        selector = selector_for({"coach": ["", "Coach of Dalby resigned"]}, 2, False, 0.0, has_checker)
        assert [headline.text for headline in select(selector).headlines] == ["Coach of Dalby resigned"]


def test_only_supported_headlines_are_returned_and_none_is_a_near_copy():
    headlines, why_fewer = select(selector_for(OFFERS, 5))
    assert sorted(h.keyphrase for h in headlines) == ["Dalby", "coach", "harbour"]
    assert {(h.text in TRUE, h.support, h.evidence) for h in headlines} == {(True, 0.95, " ".join(SENTENCES))}
    assert "does not support" in why_fewer and select(selector_for(OFFERS, 3)).why_fewer is None


def test_a_users_keyphrase_with_no_true_headline_gets_that_answer():
    offers = {phrase: OFFERS[phrase] for phrase in ("coach", "Sunday", "harbour")}
    headlines, why_fewer = select(selector_for(offers, 3, from_user=True))
    assert [h.keyphrase for h in headlines] == ["coach", "harbour"] and why_fewer.endswith("for 'Sunday'.")
    assert keyphrases(selector_for(offers, 3, from_user=True, threshold=0)) == list(offers)


def test_no_headline_is_the_start_of_another():
    selector = selector_for({"coach": OFFERS["coach"], "match": [max(TRUE, key=len)]}, 2, threshold=0)
    assert not selector.has_enough() and len(select(selector).headlines) == 1


def test_a_keyphrase_whose_headline_is_taken_is_not_called_unsupported():
    offers = {"cup": ["Lindvik beat Dalby in cup final"], "Dalby": OFFERS["Dalby"]}
    why_fewer = select(selector_for(offers, 2, from_user=True)).why_fewer
    assert why_fewer.startswith("The other candidates repeat these")


@pytest.mark.parametrize(
    ("phrases", "first"), [(["Dalby", "Lindvik"], "Dalby"), (["cup final", "Lindvik"], "Lindvik")]
)
def test_the_first_slot_favours_the_first_keyphrase_and_one_that_stands_early(phrases, first):
    assert keyphrases(selector_for(dict.fromkeys(phrases, OFFERS["cup final"]), 1)) == [first]


def test_a_free_headline_competes_unless_it_must_come_first():
    offers = {None: OFFERS["coach"], "Dalby": OFFERS["Dalby"]}
    assert keyphrases(selector_for(offers, 2, free_first=True)) == [None, "Dalby"]
    assert keyphrases(selector_for(offers, 2)) == ["Dalby", None]


def test_a_true_headline_that_is_much_worse_than_the_first_is_left_out():
    selector = selector_for({"cup final": OFFERS["cup final"]}, 2)
    selector.add(1, [Headline("Coach of Dalby resigned", "coach", -6)])
    headlines, why_fewer = select(selector)
    assert len(headlines) == 1 and "much worse" in why_fewer


def test_a_users_keyphrase_that_is_tacked_onto_another_story_is_declined():
    def fooled(pairs):
        return [0.01 if evidence in SENTENCES else 0.95 for evidence, _ in pairs]

    offers = {"harbour square": ["Lindvik beat Dalby in cup final at harbour square"]}
    headlines, why_fewer = select(selector_for(offers, 1, from_user=True), fooled)
    assert not headlines and "'harbour square'" in why_fewer


def test_later_candidates_fill_only_the_empty_slots():
    selector = selector_for({"coach": OFFERS["coach"]}, 2)
    select(selector)
    selector.add(1, [Headline("Lindvik beat Dalby in cup final", "Dalby", 0)])
    assert keyphrases(selector) == ["coach", "Dalby"]


def test_without_a_checker_keyphrases_take_turns_and_keep_their_slots():
    selector = selector_for({"Dalby": OFFERS["Dalby"], "coach": []}, 3, has_checker=False)
    assert not selector.has_enough()
    selector.add(1, [Headline("Coach of Dalby resigned", "coach", -6)])
    assert selector.has_enough()
    first, second = OFFERS["Dalby"]
    assert [h.text for h in selector.selection().headlines] == [first, "Coach of Dalby resigned", second]


@pytest.mark.parametrize("k", range(1, 8))
def test_a_shorter_list_begins_a_longer_and_other_articles_change_nothing(k):
    alone, _ = select(selector_for(OFFERS, 9, threshold=0))
    selectors = [selector_for({"coach": OFFERS["coach"]}, k), selector_for(OFFERS, k, threshold=0)]
    _, beside = ranking.run_with_checker([each.select() for each in selectors], Checker())
    assert len(alone) == 6 and beside.headlines == alone[:k]


def test_a_candidate_that_cannot_win_is_not_checked():
    checker = Checker()
    select(selector_for({"cup final": [*OFFERS["cup final"], "Lindvik cup final"]}, 1), checker)
    assert {text for _, text in checker.asked} == {"Lindvik beat Dalby in the cup final"}
