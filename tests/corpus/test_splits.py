from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.corpus.splits import DROPPED, KEY, TEST, TRAIN, VALIDATION, assign_splits, record_key
from kh_jax.errors import UserError
from kh_jax.reading.record import Record


def assign(articles, origins=None, sizes=None, dropped=None):
    keys = np.frombuffer(b"".join(record_key(Record("", str(article))) for article in articles), KEY)
    origins = np.array(origins or [TRAIN] * len(keys), np.int8)
    return assign_splits(keys, origins, sizes or {}, Counter() if dropped is None else dropped).tolist()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([TRAIN, VALIDATION, TEST])), min_size=1))
def test_each_article_stays_once_as_its_first_evaluation_copy(rows):
    dropped = Counter()
    splits = assign(*map(list, zip(*rows, strict=True)), dropped=dropped)
    best = {article: max(origin for other, origin in rows if other == article) for article, _ in rows}
    expected = {rows.index(row): row[1] for row in best.items()}
    assert {place: split for place, split in enumerate(splits) if split != DROPPED} == expected
    assert dropped.total() == len(rows) - len(expected)


def test_sizes_are_exact_and_depend_on_neither_order_nor_each_other():
    splits = assign(range(100), sizes={VALIDATION: 7, TEST: 11})
    assert Counter(splits) == {TRAIN: 82, VALIDATION: 7, TEST: 11}
    assert assign(range(99, -1, -1), sizes={VALIDATION: 7, TEST: 11}) == splits[::-1]
    more_test = assign(range(100), sizes={VALIDATION: 7, TEST: 30})
    assert [split == VALIDATION for split in more_test] == [split == VALIDATION for split in splits]


def test_default_sizes():
    assert Counter(assign(range(100), sizes={VALIDATION: None, TEST: None})) == {
        TRAIN: 90,
        VALIDATION: 5,
        TEST: 5,
    }
    assert Counter(assign(range(41_000), sizes={TEST: None}))[TEST] == 2000
    with pytest.raises(UserError, match="11 test rows of 10"):
        assign(range(10), sizes={TEST: 11})
