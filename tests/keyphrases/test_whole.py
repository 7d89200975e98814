import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.keyphrases.whole import whole_phrases

ARTICLE = """Plans for a new stadium in New South Wales were approved on Monday. Labour leader Keir Starmer
said that Mr. Olsen will buy two electric boats from the Bank of Norway's yard.

Last week Australian Prime Minister Malcolm Turnbull met George W. Bush, Theresa May and Anna van der Berg."""


@pytest.mark.parametrize(
    ("piece", "whole"),
    [
        ("New South", "New South Wales"),
        ("Plans for a new", "new stadium"),
        ("Labour leader Keir", "Labour leader Keir Starmer"),
        ("buy two electric", "two electric boats"),
        ("Olsen will buy", "Olsen"),
        ("Wales were approved", "New South Wales"),
        ("week Australian Prime", "Australian Prime Minister Malcolm Turnbull"),
        ("met George", "George W. Bush"),
        ("Anna van", "Anna van der Berg"),
        ("Theresa May", "Theresa May"),
        ("harbour fees", "harbour fees"),
    ],
)
def test_a_piece_becomes_the_phrase_that_it_overlaps(piece, whole):
    assert list(whole_phrases(["approved on Monday", piece], ARTICLE)) == [whole]


@pytest.mark.parametrize(
    "name", ["Black Friday", "USA Today", "Good Friday Agreement", "Will Smith", "Marks & Spencer"]
)
def test_a_whole_name_stays_whole(name):
    assert list(whole_phrases([name], f"Shoppers spoke of {name} in the street.")) == [name]


def test_an_article_with_no_noun_keeps_its_runs():
    assert list(whole_phrases(["ran quickly"], "They ran quickly.")) == ["ran quickly"]


def test_a_name_is_completed_in_any_language():
    article = "Le maire Jean Dupont inaugure le pont."
    assert list(whole_phrases(["maire Jean"], article, "fr")) == ["maire Jean Dupont"]
    assert list(whole_phrases(["Macron"], "Hier Emmanuel Macron a parlé.", "fr")) == ["Emmanuel Macron"]
    assert list(whole_phrases(["Steuern"], "Heute zahlen Unternehmen Steuern.", "de")) == ["Steuern"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*ARTICLE.split(), "\n\n", "北京", "5%", "-"]), min_size=1, max_size=30))
def test_every_phrase_stands_in_its_article(parts):
    article = " ".join(parts)
    for phrase in whole_phrases(rank_phrases(article, Idf.empty()), article):
        assert phrase and phrase in " ".join(article.split())
