import pytest

from kh_jax.corpus import filters
from kh_jax.corpus.statistics import describe
from kh_jax.reading.record import Record


def sized(article, headline):
    return Record("1", " ".join(["word"] * article), " ".join(["word"] * headline))


@pytest.mark.parametrize(
    ("rule", "article", "headline"),
    [(filters.keyaware, (100, 600), (3, 20)), (filters.nyt, (20, 2000), (3, 15))],
)
def test_length_bounds_are_inclusive(rule, article, headline):
    for end, step in ((0, -1), (1, 1)):
        assert rule(sized(article[end], headline[end])) is None
        assert rule(sized(article[end] + step, headline[end])).startswith("article")
        assert rule(sized(article[end], headline[end] + step)).startswith("headline")


def test_alignment_takes_whole_words():
    def reason(article, headline):
        return filters.misalignment(Record("1", article, headline, keyphrases=("oil price",)))

    assert reason("First.\n\nThe Oil price fell.", "OIL PRICE falls") is None
    assert reason("The soil price fell.", "Oil price falls") == "keyphrase is not in the article"
    assert reason("The oil price fell.", "Oil prices fall") == "keyphrase is not in the headline"


LEAD = "The harbour board voted on Monday to widen the channel for larger ships. More follows."


@pytest.mark.parametrize(
    ("identifier", "article", "headline", "reason"),
    [
        ("NYT_ENG_19990101.0001", LEAD, "Harbour board backs nearby channel", None),
        ("AFP_ENG_19981101.0001", LEAD, "Harbour board backs wider channel", None),
        ("APW_ENG_19981001.0001", LEAD, "Harbour board backs wider channel", "DUC-2004"),
        ("NYT_ENG_19981231.0001", LEAD, "Harbour board backs wider channel", "DUC-2004"),
        ("1", LEAD, "Will the harbour be widened?", "question"),
        ("1", LEAD, "Harbour plan, by Ann Reed", "byline"),
        ("1", LEAD, "UPDATE harbour board backs plan", "editorial"),
        ("1", LEAD, "Port to get the go-ahead", "shares no word"),
        ("1", LEAD, "Harbour board votes", "headline is not"),
        (
            "1",
            "The harbour board voted. " + LEAD,
            "Harbour board backs wider channel",
            "first sentence is not",
        ),
        ("1", LEAD.partition(".")[0], "Harbour board backs wider channel", "full stop"),
    ],
    ids=range(11),
)
def test_rush(identifier, article, headline, reason):
    found = filters.rush(Record(identifier, article, headline))
    assert found is None if reason is None else reason in found


def test_statistics():
    records = [
        Record("1", "The dam burst. Towns flooded.", "Dam bursts, towns flooded"),  # 1 of 4 words
        Record("2", "Prices rose again.", "Prices rose"),  # 2 of 2
    ]
    assert describe(records) == {
        "sample": 2,
        "article_words": 4,
        "headline_words": 3,
        "first_sentence_overlap": 1.5,
        "one_sentence_share": 0.5,
    }
