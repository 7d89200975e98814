import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_leakage import WORDS, count_leaks

from kh_jax.corpus import staging
from kh_jax.corpus.near_duplicates import NearDuplicates
from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.splits import (
    DROPPED,
    KEY,
    MOVED,
    TEST,
    TRAIN,
    VALIDATION,
    assign_splits,
    find_articles,
    record_key,
)
from kh_jax.errors import UserError
from kh_jax.reading.record import Record
from kh_jax.reading.rows import Tally
from tests import toy

DEFAULT = {VALIDATION: None, TEST: None}


def assign(articles, origins=None, sizes=None, tally=None):
    keys = np.frombuffer(b"".join(record_key(Record("", str(article))) for article in articles), KEY)
    origins, tally = np.array(origins or [TRAIN] * len(keys), np.int8), tally or Tally()
    found = find_articles(keys, origins, tally.dropped)
    return found.row_splits(assign_splits(found, sizes or {}, tally, None, None)).tolist()


def text(seed, words=60):
    return " ".join(f"w{n}" for n in random.Random(seed).choices(range(5000), k=words))


def write(file, articles, dates=None):
    rows = [{"id": n, "article": article, "headline": f"Story {n}"} for n, article in enumerate(articles)]
    return toy.write_jsonl(file, [row | {"date": dates[n]} if dates else row for n, row in enumerate(rows)])


@pytest.fixture
def prepared(tmp_path_factory):
    def run(articles, dates=None, **options):
        folder = tmp_path_factory.mktemp("splits")
        corpus = prepare(
            write(folder / "a.jsonl", articles, dates), folder / "c", keyphrases="none", **options
        )
        return corpus, {int(r.id): split for split in corpus.splits for r in corpus.records(split)}

    return run


def leaks(corpus):
    train, test = ([record.article for record in corpus.records(split)] for split in ("train", "test"))
    return count_leaks(train, test, WORDS["letters"])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([TRAIN, VALIDATION, TEST])), min_size=1))
def test_each_article_stays_once_as_its_first_evaluation_copy(rows):
    splits = assign(*map(list, zip(*rows, strict=True)), tally=(tally := Tally()))
    best = {article: max(origin for other, origin in rows if other == article) for article, _ in rows}
    expected = {rows.index(row): row[1] for row in best.items()}
    assert {place: split for place, split in enumerate(splits) if split != DROPPED} == expected
    assert tally.dropped.total() == len(rows) - len(expected)


def test_sizes_are_exact_and_depend_on_neither_order_nor_each_other():
    splits = assign(range(100), sizes={VALIDATION: 7, TEST: 11})
    assert Counter(splits) == {TRAIN: 82, VALIDATION: 7, TEST: 11}
    assert assign(range(99, -1, -1), sizes={VALIDATION: 7, TEST: 11}) == splits[::-1]
    more_test = assign(range(100), sizes={VALIDATION: 7, TEST: 30})
    assert [split == VALIDATION for split in more_test] == [split == VALIDATION for split in splits]
    with pytest.raises(UserError, match="11 test articles of 10"):
        assign(range(10), sizes={TEST: 11})


def test_no_article_moves_when_the_corpus_grows():
    splits = assign(range(100_000), sizes=DEFAULT)
    for size in (20, 1000, 50_000):
        assert assign(range(size), sizes=DEFAULT) == splits[:size]
    assert [splits.count(split) for split in DEFAULT] == pytest.approx([5000, 5000], rel=0.05)
    assert set(assign(range(19), sizes=DEFAULT)) == {TRAIN}


def test_held_out_articles_are_stored_in_hash_order(prepared, monkeypatch):
    monkeypatch.setattr(staging, "SPOOL_ROWS", 25)
    articles = [text(n, 8) for n in range(100)]
    forward, backward = (
        [record.article for record in prepared(each, test_size=40)[0].records("test")]
        for each in (articles, articles[::-1])
    )
    assert forward == backward != sorted(forward, key=articles.index)


@pytest.mark.parametrize(
    "copy",
    [
        lambda article: f"UPDATE 2 - {article.upper()}, officials said.",
        lambda article: " ".join(article.split()[:160]) + " " + text(article, 140),
        lambda article: " ".join(article.split()[100:125]),
        lambda article: f"{text(article, 3000)} {article}",
    ],
    ids=["edited", "half rewritten", "excerpt", "in a round-up"],
)
def test_near_duplicates_stay_in_one_split(prepared, copy):
    articles = [text(n, 300) for n in range(40)]
    articles += map(copy, list(articles))
    corpus, splits = prepared(articles, validation_size=20, test_size=20)
    assert all(splits[n] == splits[n + 40] for n in range(40)) and not leaks(corpus)
    assert corpus.splits == {"train": 40, "validation": 20, "test": 20}
    allowed, apart = prepared(articles, validation_size=20, test_size=20, allow_near_duplicates=True)
    assert leaks(allowed) and MOVED not in allowed.manifest["changed"]
    assert corpus.manifest["changed"][MOVED] == sum(splits[n] != apart[n] for n in splits)


def test_near_duplicates_move_no_other_article_in_any_script(prepared):
    articles = ["".join(map(chr, random.Random(n).choices(range(0x4E00, 0x5E00), k=80))) for n in range(400)]
    _, before = prepared(articles)
    corpus, after = prepared([*articles, *(article[5:] for article in articles[:200])])
    assert all(after[n] == before[n] for n in range(200, 400))
    assert all(after[n] == after[n + 400] for n in range(200))
    assert 15 <= corpus.splits["test"] <= 45


def test_a_footer_on_every_article_joins_none(prepared):
    articles = [f"{text(n, 40)} {text('footer', 100)}" for n in range(300)]
    corpus, splits = prepared([*articles, text("footer", 100)])
    assert splits == prepared([*articles, text("footer", 100)], allow_near_duplicates=True)[1]
    assert corpus.splits["test"] > 5


def test_a_footer_that_is_also_an_article_makes_no_giant_cluster(prepared):
    articles = [text("footer", 30), *(f"{text(n, 100)} {text('footer', 30)}" for n in range(80))]
    corpus, splits = prepared(articles, validation_size=10, test_size=10)
    assert splits[0] == "train" and corpus.splits == {"train": 61, "validation": 10, "test": 10}


def test_a_much_repeated_story_trains_and_is_compared_in_linear_time(prepared, monkeypatch):
    compared, shared = [], NearDuplicates._count_shared
    monkeypatch.setattr(NearDuplicates, "_count_shared", lambda *pair: compared.append(1) or shared(*pair))
    copies = [f"Paper {n} reports: {text('wire')}" for n in range(600)]
    corpus, splits = prepared([*copies, *map(text, range(100))], test_size=20)
    assert {splits[n] for n in range(600)} == {"train"} and corpus.splits["test"] == 20
    assert len(compared) < 20 * 600
    with pytest.raises(UserError, match="--allow-near-duplicates"):
        prepared(copies[:50], test_size=5)


def test_a_size_that_clusters_cannot_fill_falls_short_and_says_so(prepared, caplog):
    corpus, _ = prepared([f"{text(n // 2)} {n}" for n in range(12)], test_size=5)
    assert corpus.splits["test"] == 4 and "has 4 articles, not 5" in caplog.text
    corpus, _ = prepared([f"{text(0)} {n}" for n in range(30)])
    assert corpus.splits == {"train": 30} and "give --test-size" in caplog.text


def test_given_splits_lose_the_training_copy_but_not_its_own_neighbours(prepared, tmp_path):
    a, b, c, d = map(text, "abcd")
    files = {
        "test": write(tmp_path / "test.jsonl", [f"{a} {b}"]),
        "validation": write(tmp_path / "validation.jsonl", [text("v"), a]),
    }
    training = [f"{b} {c}", f"{c} {d}", text("v") + " more", text("own")]
    corpus, _ = prepared(training, **files)
    assert [record.id for record in corpus.records("train")] == ["1", "3"]
    assert corpus.manifest["dropped"] == {
        "near-duplicate of a test article": 2,
        "near-duplicate of a validation article": 1,
    }
    published, _ = prepared(training, allow_near_duplicates=True, **files)
    assert published.splits == {"train": 4, "validation": 2, "test": 1}


def test_by_date_the_past_trains_and_loses_its_copies_of_the_latest(prepared):
    days = random.Random(0).sample(range(1, 29), 28)
    articles = [text(28 if day == 2 else day) + f" day {day}" for day in days]
    dates = [f"{day}/02/2021" for day in days]
    # Another headline for the first day's article does not make that article a recent one.
    corpus, splits = prepared(
        [*articles, articles[days.index(1)]],
        [*dates, "1 March 2021"],
        split_by="date",
        validation_size=2,
        test_size=3,
    )
    by_day = [splits.get(days.index(day)) for day in range(1, 29)]
    assert by_day == ["train", None, *["train"] * 21, *["validation"] * 2, *["test"] * 3]
    assert splits[28] == "train" and corpus.manifest["dropped"] == {"near-duplicate of a test article": 1}


def test_by_date_no_date_is_divided_and_an_undated_row_is_counted(prepared, caplog):
    dates = [*(f"2021-05-{1 + n // 8:02}" for n in range(40)), "soon"]
    corpus, _ = prepared(list(map(text, range(41))), dates, split_by="date")
    assert corpus.splits == {"train": 24, "validation": 8, "test": 8}
    assert corpus.manifest["dropped"] == {"no readable date": 1} and "'soon'" in caplog.text


@pytest.mark.parametrize(
    ("dates", "options", "message"),
    [
        (None, {}, "--date-column"),
        (["2021-05-03"] * 30, {}, "too few dates differ"),
        (["2021-05-03", "n/a"] * 15, {}, "15 of 30 rows have no readable date: 'n/a'"),
        (["03/04/2021", "05/04/2021"] * 15, {}, "--date-order DMY"),
        (None, {"split_by": "dates"}, "Did you mean 'date'"),
        (None, {"split_by": "hash", "date_order": "DMY"}, "only with --split-by date"),
    ],
)
def test_dates_that_cannot_split_a_corpus_are_refused(prepared, dates, options, message):
    with pytest.raises(UserError, match=message):
        prepared(list(map(text, range(30))), dates, **{"split_by": "date"} | options)
