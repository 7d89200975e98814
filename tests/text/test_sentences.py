import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.text.sentences import split_sentences

# A bar marks each boundary.
CASES = [
    "The ferry sank.|Was anyone hurt?|Nobody was!|Divers arrive today",
    "Mr. Okafor met Dr. Lind and Lt. Gen. Ruiz.|They spoke for an hour.",
    "The U.S. Senate and the U.N. Security Council disagree.|Talks go on.",
    "She moved to the U.S.|Her brother stayed.",
    "It was sold to Brill Corp.|Mr. Brill declined to comment.",
    "Brill Corp. Chairman Ada Q. Brill resigned on Jan. 5 at 9 a.m. Monday.|Shares fell 3.5 pct.",
    "J. A. Moss and T.S. Vane live in St. Paul, Minn., all year.",
    "The song reached No. 1 in May.|He said no.|Nobody minded.",
    '"We will appeal," she said.|"It is not over."|The judge left.',
    '"Why now?" he asked.|“Because it is late.”|(Nobody laughed.)|Then they voted.',
    "Yahoo! said it agreed.|eBay did not.",
    "The idea was the mayor's.|Voters liked it.",
    "It was . . . Odd, he said.|Prices rose in 1986.|1987 was calm.",
    "1. Wash the beans.|2. Boil them.",
    "Read example.org today.|It costs $4.50.|That is cheap.",
    "MR. OKAFOR LEFT THE U.S. IN MAY.|HE CAME BACK IN JUNE.",
    "mr. okafor left the u.s. in may .|`` i am back . ''|he said so on friday.|nobody came",
    "Élise est partie.|Émile reste.",
]


@pytest.mark.parametrize("case", CASES)
def test_finds_the_boundaries_however_the_lines_are_wrapped(case):
    text = case.replace("|", " ")
    assert split_sentences(text) == case.split("|")
    for width in (12, 31):
        wrapped = textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
        assert split_sentences(wrapped) == case.split("|")
        assert split_sentences(textwrap.indent(wrapped, "  ").replace("\n", "\r\n")) == case.split("|")


def test_an_indent_opens_a_wire_paragraph():
    text = "Brill said it will buy\nMoss Mills Inc.\n    Terms were not\ngiven\n    Shares rose."
    assert split_sentences(text) == [
        "Brill said it will buy Moss Mills Inc.",
        "Terms were not given",
        "Shares rose.",
    ]


def test_blank_lines_and_bullets_end_a_sentence():
    assert split_sentences("Results\n \nWinners:\n* Moss\n* Vane") == [
        "Results",
        "Winners:",
        "* Moss",
        "* Vane",
    ]


def test_each_line_of_unwrapped_text_is_a_paragraph():
    long = "The council met " + "again and " * 15 + "again."
    assert split_sentences(f"{long}\nWhat comes next\nA vote is due.") == [
        long,
        "What comes next",
        "A vote is due.",
    ]


def test_full_width_stops_need_no_space():
    assert split_sentences("雨が降った。風も吹いた。") == ["雨が降った。", "風も吹いた。"]


@pytest.mark.parametrize("text", ["", " \n\t\n"])
def test_blank_text_has_no_sentences(text):
    assert split_sentences(text) == []


PIECES = ["Mr.", "U.S.", "The", "it", ".", "?", '"', "''", "。", " ", " ", "\n", "\n  ", "\u00a0", "1", "*"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join) | st.text(max_size=30))
def test_only_white_space_is_lost(text):
    sentences = split_sentences(text)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(sentence and sentence == " ".join(sentence.split()) for sentence in sentences)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It has cracks in its walls.", "The library shut in 2019.", "A year passed.", "NASA paid."],
        ["They left the U.S.", "The U.S.Senate asked Mr.Smith of St.Louis why?", "Nobody knew."],
        ['"We stay," he said.', '"It is ours."', "Crowds cheered."],
        ["See example.com, Amazon.Com, www.example.org/a.Then or jo.Smith@example.org for report.PDF now."],
        ["图书馆的墙上有裂缝。", "市政府说将在五月修好！", "居民表示欢迎。"],
    ],
)
def test_sentences_with_no_space_between_them(sentences):
    assert split_sentences("".join(sentences)) == sentences
