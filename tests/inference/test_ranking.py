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


def pool(offers, given=False, threshold=0.2, **options):
    """`offers` are each keyphrase's texts, best first by the search."""
    made = ranking.Pool(Job(" ".join(SENTENCES), None, list(offers), given), "en", threshold, **options)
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
    assert sorted(h.keyphrase for h in found) == ["Dalby", "coach", "harbour"]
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


@pytest.mark.parametrize(
    ("phrases", "first"), [(["Dalby", "Lindvik"], "Dalby"), (["cup final", "Lindvik"], "Lindvik")]
)
def test_the_first_place_favours_the_first_keyphrase_and_one_that_stands_early(phrases, first):
    made = pool(dict.fromkeys(phrases, OFFERS["cup final"]))
    assert [h.keyphrase for h in choose(made, 1).headlines] == [first]


def test_a_free_headline_competes_unless_it_must_come_first():
    offers = {None: OFFERS["coach"], "Dalby": OFFERS["Dalby"]}
    assert [h.keyphrase for h in choose(pool(offers, free_first=True), 2).headlines] == [None, "Dalby"]
    assert [h.keyphrase for h in choose(pool(offers), 2).headlines] == ["Dalby", None]


def test_a_true_headline_that_is_much_worse_than_the_first_is_left_out():
    made = pool({"cup final": OFFERS["cup final"]})
    made.add(1, [Headline("Coach of Dalby resigned", "coach", -6)])
    found, why_fewer = choose(made, 2)
    assert len(found) == 1 and "much worse" in why_fewer


def test_a_users_keyphrase_that_is_tacked_onto_another_story_is_declined():
    def fooled(pairs):
        return [0.01 if evidence in SENTENCES else 0.95 for evidence, _ in pairs]

    made = pool({"harbour square": ["Lindvik beat Dalby in cup final at harbour square"]}, given=True)
    (choice,) = ranking.in_batches([made.choose(1)], fooled)
    assert not choice.headlines and "'harbour square'" in choice.why_fewer


def test_later_candidates_fill_only_the_empty_places():
    made = pool({"coach": OFFERS["coach"]})
    choose(made, 2)
    made.add(1, [Headline("Lindvik beat Dalby in cup final", "Dalby", 0)])
    assert [h.keyphrase for h in choose(made, 2).headlines] == ["coach", "Dalby"]


@pytest.mark.parametrize("k", range(1, 8))
def test_a_shorter_list_begins_a_longer_and_other_articles_change_nothing(k):
    alone, _ = choose(pool(OFFERS, threshold=0), 9)
    pools = [pool({"coach": OFFERS["coach"]}), pool(OFFERS, threshold=0)]
    _, beside = ranking.in_batches([each.choose(k) for each in pools], Checker())
    assert len(alone) == 6 and beside.headlines == alone[:k]


def test_a_candidate_that_cannot_win_is_not_checked():
    checker = Checker()
    ranking.in_batches([pool({"cup final": [*OFFERS["cup final"], "Lindvik cup final"]}).choose(1)], checker)
    assert {text for _, text in checker.asked} == {"Lindvik beat Dalby in the cup final"}
