import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.metrics.headlines import headline_metrics
from kh_jax.metrics.rouge import Variant, rouge

WORDS = st.sampled_from(["oil", "prices", "price", "U.S.", "4.5%", "rise", "Rises", "the", ",", "café"])
TEXTS = st.lists(WORDS, max_size=8).map(" ".join)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(TEXTS, TEXTS, st.booleans())
def test_rouge_is_bounded_and_swapping_sides_swaps_recall_and_precision(first, second, stem):
    there, back = (
        rouge([a], [[b]], Variant(stem=stem)).means() for a, b in ((first, second), (second, first))
    )
    for name, scores in there.items():
        assert scores["recall"] == pytest.approx(back[name]["precision"])
        low, high = sorted([scores["recall"], scores["precision"]])
        assert low - 1e-2 <= scores["f1"] <= high + 1e-2 and high <= 100
    assert there["rougeL"]["recall"] <= there["rouge1"]["recall"]


@seeded
@given(st.lists(TEXTS, max_size=4), TEXTS)
def test_best_of_k_never_falls_with_k_and_the_reference_scores_100(headlines, rest):
    reference = f"oil prices {rest}"
    scores = headline_metrics([[*headlines, reference]], [[reference]], range(1, 6))
    for name in ("rouge1", "rouge2", "rougeL"):
        by_k = [scores[f"{name}@{k}"] for k in range(1, 6)]
        assert by_k == sorted(by_k) and by_k[-1] == pytest.approx(100)
    assert 0 < scores["distinct1_once@5"] + scores["distinct1@5"] <= 2
