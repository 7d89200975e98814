import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.text.passages import lead_and_passage

LEAD = "Lindvik will buy two electric boats in May, the council said."
FILLER = " ".join(f"Item {number} took the members about an hour." for number in range(30))
LATE = "The school library will close in June."


def read(article, keyphrase, room=40):
    return " ".join(lead_and_passage(article, keyphrase, room, lambda text: len(text.split())).split()[:room])


def test_a_late_keyphrase_brings_its_sentence_after_the_lead():
    text = read(f"{LEAD} {FILLER} {LATE} {FILLER}", "School  Library")
    lead, passage = text.split(" ... ")
    assert (
        lead.startswith(LEAD)
        and lead.endswith(".")
        and LATE in passage
        and passage.startswith(("Item", "The"))
    )


@pytest.mark.parametrize("keyphrase", ["electric boats", "", "harbour fees", "school lib"])
def test_an_early_or_absent_keyphrase_leaves_the_article_as_it_is(keyphrase):
    article = f"{LEAD} {FILLER} {LATE}"
    assert lead_and_passage(article, keyphrase, 40, lambda text: len(text.split())) == article


def test_capitals_tell_a_name_from_a_word_and_chinese_needs_no_spaces():
    assert "The WHO agreed." in read(f"A doctor who spoke was there. {FILLER} The WHO agreed.", "WHO")
    article = "议会今天开会。" * 20 + "学校图书馆将关闭。"
    assert "图书馆" in lead_and_passage(article, "图书馆", 40, len)[:40]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=12), st.integers(0, 999), st.integers(12, 90))
def test_the_keyphrase_and_the_first_word_are_always_read(lengths, place, room):
    words = ["word." if number == length - 1 else "word" for length in lengths for number in range(length)]
    words.insert(place % len(words), "school library")
    text = read("First " + " ".join(words), "school library", room)
    assert text.startswith("First") and "school library" in text
