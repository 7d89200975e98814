import pytest

from kh_jax.metrics.evidence import Evidence

LEAD = "The regional council met in Lindvik on Tuesday."
NAME, DEED = "Anna Berg spoke last.", "She resigned over the ferry contract."
FILLER = [
    f"Item {number} of the long agenda took the members about a quarter of an hour." for number in range(300)
]


def test_a_name_and_a_deed_far_down_are_both_read_with_the_lead():
    passage = Evidence(" ".join([LEAD, *FILLER, NAME, DEED])).passage("Berg resigns over ferry contract")
    assert passage.startswith(LEAD) and passage.endswith(f"{NAME} {DEED}") and len(passage.split()) <= 100


def test_words_that_the_article_lacks_lower_the_support():
    evidence = Evidence(f"{NAME} {DEED}")
    assert evidence.support("Berg resigns over ferry contracts", 0.8) == pytest.approx(0.8)
    assert evidence.support("Berg resigns over bribery scandal", 0.8) == pytest.approx(0.2)


def test_a_claim_at_the_end_of_text_with_no_stops_is_read():
    passage = Evidence(" ".join([*FILLER, DEED]).replace(".", "")).passage("resigns over ferry contract")
    assert "ferry contract" in passage and len(passage.split()) <= 100


def test_the_nearest_sentence_holds_the_keyphrase_and_copied_pairs_lie_in_one_sentence():
    evidence = Evidence("Lindvik will buy two boats in May. The school library will close.")
    assert evidence.nearest_sentence("Lindvik to buy library boats") == (evidence.sentences[0], 0.75)
    assert evidence.nearest_sentence("Lindvik to buy library boats", "library") == (
        evidence.sentences[1],
        0.25,
    )
    assert evidence.copied_pairs("Two boats in May the") == 0.75
