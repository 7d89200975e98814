from kh_jax.evaluation.article_scores import describe_articles
from kh_jax.reading.record import Record


def test_a_column_named_length_does_not_replace_the_word_count():
    record = Record("1", "The ferry is back.", columns={"length": "brief"})
    assert describe_articles([record])["labels"] == {"length": [4], "length_column": ["brief"]}
