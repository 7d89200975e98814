from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.reading.cells import as_list
from kh_jax.reading.cleaning import clean, without_headline


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("<p>One <b>two</b>.</p><p class='x'>Three<br/>four</p>", "One two.\n\nThree\nfour"),
        ("<P>One</P><P>Two<BR>three</P>", "One\n\nTwo\nthree"),
        ("A<script>if (a < b) go()</script><!-- note --> B", "A B"),
        ("Fish &amp; chips &mdash; &#8364;5 &amp;quot;hot&amp;quot;&nbsp;now", 'Fish & chips — €5 "hot" now'),
        ("Acme &lt;ACM&gt; rose", "Acme <ACM> rose"),
        ("cafe\u0301 \u200b\x1b[32mopen\x1b[0m\x00 \x93today\x94", "café open “today”"),
        (" One \t two \r\n \r\n\r\n\r\nThree ", "One two\n\nThree"),
        ("caf\udce9 \ud83d", "café \ufffd"),
    ],
    ids=range(8),
)
def test_clean(raw, expected):
    assert clean(raw, Counter()) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Oil <SRD>, Phillips <P>, Barnes <B> and <BR> rose",
        "<Time Inc> said",
        "R&D&notes; AT&T",
        "a < b > c",
        "the <unk> rose",
    ],
)
def test_what_only_looks_like_html_stays(text):
    changed = Counter()
    assert (clean(text, changed), changed) == (text, {})


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(st.characters(exclude_characters="<&")))
def test_clean_text_is_encodable_and_keeps_its_ascii_letters(text):
    cleaned = clean(text, Counter())
    assert cleaned == cleaned.strip() == cleaned.encode().decode()
    assert "\n\n\n" not in cleaned and "  " not in cleaned and "\r" not in cleaned
    if text.isascii():
        assert [c for c in cleaned if c.isalnum()] == [c for c in text if c.isalnum()]


@pytest.mark.parametrize(
    "top",
    [
        "Storm shuts coast road\n\n",
        "STORM SHUTS COAST ROAD\n",
        "Storm shuts coast road. ",
        "Storm shuts coast road - ",
        "Storm shuts coast road ",
    ],
)
def test_a_headline_at_the_top_is_removed(top):
    assert without_headline(top + "Waves rose.", "Storm shuts coast road") == "Waves rose."


@pytest.mark.parametrize(
    "article",
    [
        "Storm shuts coast road for a week.",
        "Storm shuts coast road\nfor a week.",
        "Storm shuts coast road, Police say.",
        "Storm shuts coast road Tuesday, police said.",
        "Storm shuts coast road 3 days before the race.",
        "Storm shuts coast roads.\n\nMore.",
        "Storm shuts coast road",
    ],
)
def test_a_first_sentence_that_begins_like_the_headline_stays(article):
    assert without_headline(article, "Storm shuts coast road") == article


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("a b|c", ["a b", "c"]),
        ("Paris, Texas; c", ["Paris, Texas", "c"]),
        ("1,200 jobs,plan 9,c", ["1,200 jobs", "plan 9", "c"]),
        ("R&amp;D", ["R&D"]),
        ('["a, b", 7]', ["a, b", "7"]),
    ],
)
def test_keyphrase_cells(cell, expected):
    assert [item.strip() for item in as_list(cell, delimited=True)] == expected
