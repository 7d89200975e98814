import tempfile

import pytest

from kh_jax.corpus import clicks
from kh_jax.corpus.clicks import Mining, mine
from kh_jax.errors import UserError
from kh_jax.reading.rows import BadRow, Row, Tally

TEXT = "The red river dam burst, and the blue lake rose. Police named the 10 most wanted."


def log(queries, article=TEXT, headline=TEXT):
    cells = {"id": "1", "article": article, "headline": headline}
    return [Row("log", {**cells, "queries": query, "clicks": count}) for query, count in queries]


def best(queries, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        return [record.keyphrases[0] for record in mine(log(queries), Mining(**settings), Tally(), scratch)]


def test_score_is_length_times_clicks():
    # red river: 2 x (3 + 3 + 2) = 16. red river dam: 3 x (3 + 3) = 18. river dam: 2 x 6 = 12.
    queries = [("red river dam", 3), ("red river dam burst", 3), ("red river", 2)]
    assert best(queries) == ["red river dam"]
    # With no reward for length: 8 against 6.
    assert best(queries, length_exponent=0) == ["red river"]
    # red river: 2 x 10 = 20 against 18.
    assert best([*queries[:2], ("red river", 4)]) == ["red river"]


def test_log_clicks_favour_many_queries():
    # red river: 2 x 101 = 202, or 2 x (ln 101 + ln 2) = 10.6. blue lake: 2 x 27 = 54, or 2 x 3 ln 10 = 13.8.
    queries = [
        ("red river", 100),
        ("red river map", 1),
        ("blue lake", 9),
        ("blue lake a", 9),
        ("blue lake b", 9),
    ]
    assert best(queries) == ["red river"]
    assert best(queries, log_clicks=True) == ["blue lake"]


def test_ties_go_to_the_longer_then_the_alphabet():
    # red river dam: 3 x 2 = 6. blue lake: 2 x 3 = 6.
    assert best([("red river dam", 1), ("red river dam x", 1), ("blue lake", 2), ("blue lake x", 1)]) == [
        "red river dam"
    ]
    assert best([("red river", 1), ("red river x", 1), ("blue lake", 1), ("blue lake y", 1)]) == ["blue lake"]


def test_a_query_counts_once_and_a_phrase_needs_two_different_queries():
    assert best([("red river", 50), ("Red  River", 50)]) == []
    # red river: 2 x (4 + 1) = 10, not 18. blue lake: 2 x (2 + 3 + 1) = 12, its repeated row added up.
    queries = [
        ("red river red river", 4),
        ("red river", 1),
        ("blue lake", 2),
        ("blue lake", 3),
        ("blue lake x", 1),
    ]
    assert best(queries) == ["blue lake"]


def test_stop_words_and_symbols_leave_queries_and_may_stand_in_the_article():
    assert best([("the 10 most wanted?", 1), ("who are '10 wanted'; --", 1)]) == ["10 wanted"]


def test_funnel_accounts_for_every_row_of_a_scattered_log(monkeypatch, tmp_path):
    monkeypatch.setattr(clicks, "_MAX_REMEMBERED_ARTICLES", 2)
    monkeypatch.setattr(clicks, "_BATCH_ROWS", 3)
    shared = [("red river", "1,200"), ("Red river map", 2000.0)]
    articles = [
        log(shared),
        # The best phrase is chosen first, and the runner-up never stands in for it.
        log([*shared, ("blue lake", 1), ("blue lake x", 1)], article="A blue lake."),
        log(shared, article="A red river.", headline="Floods"),
        log([("one thing", 1), ("other matter", 1)], article="Nothing shared."),
        log([("red river", "many"), ("red river", "1.234"), ("red river", -1), ("", 1), ("red river", None)]),
        log([(["blue lake", "blue lake map"], [1, 2])], article="The blue lake rose."),
    ]
    rows = [rows[turn] for turn in range(5) for rows in articles if turn < len(rows)]
    tally = Tally()
    results = list(mine(rows, Mining(), tally, tmp_path))
    records = [result for result in results if not isinstance(result, BadRow)]
    assert [(record.keyphrases, record.queries) for record in records] == [
        (("red river",), ("red river map", "red river")),
        (("blue lake",), ("blue lake map", "blue lake")),
    ]
    assert tally.dropped == dict.fromkeys(clicks.DROP_REASONS[:3], 1)
    assert len(results) - len(records) == 5
    assert len(results) + tally.merged + tally.dropped.total() == len(rows)


def test_a_cap_too_low_to_work_is_refused():
    with pytest.raises(UserError, match="--memory-mb"):
        Mining(memory_mb=10)
