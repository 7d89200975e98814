import dataclasses
import io
import json
import pickle
import resource
import subprocess
import sys

import pytest

from kh_jax.corpus import prepare as prepare_module
from kh_jax.corpus import staging
from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.store import Corpus
from kh_jax.errors import UserError
from kh_jax.extractive.methods import extract
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.reading.rows import ReadOptions
from kh_jax.reading.tfds import import_tfds
from kh_jax.storage.file_names import CORPUS_MANIFEST


def story(number, **more):
    article = f"The harbour board met on day {number}. It dredges pier {number}.\n\nA naïve plan {number}."
    return {"id": number, "article": article, "headline": f"Harbour board meets, {number}", **more}


@pytest.fixture
def write(tmp_path):
    def write_rows(name, rows):
        (tmp_path / name).write_text(
            "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
        )
        return str(tmp_path / name)

    return write_rows


def test_every_row_is_kept_once_or_counted(write, tmp_path, caplog):
    shouted = story(0, article=story(0)["article"].upper().replace("\n\n", " "))
    odd = [
        shouted,
        story(1, headline="Other"),
        story(20, headline=""),
        "{",
        story(21, article="Same.", headline="Same"),
    ]
    corpus = prepare(
        [write("train.jsonl", [*map(story, range(6)), *odd])],
        tmp_path / "corpus",
        validation=write("validation.jsonl", map(story, [4, 5, 6])),
        test=write("test.jsonl", map(story, [5, 7])),
    )
    ids = {split: [record.id for record in corpus.records(split)] for split in corpus.splits}
    assert ids == {"train": ["0", "1", "2", "3", "1"], "validation": ["4", "6"], "test": ["5", "7"]}
    assert corpus.manifest["rows"] == 16
    assert corpus.manifest["dropped"] == {
        "article is in the test split": 2,
        "article is in the validation split": 1,
        "article is only its headline": 1,
        "duplicate": 1,
        "no headline": 1,
        "not valid JSON": 1,
    }
    assert "train.jsonl, line 10: not valid JSON" in caplog.text
    assert corpus.idf().to_bytes() == Idf.fit(story(n)["article"] for n in (0, 1, 2, 3, 1)).to_bytes()


def test_keyphrase_sources(write, tmp_path):
    def keyphrases(name, rows, choice):
        corpus = prepare([write(f"{name}.jsonl", rows)], tmp_path / name, keyphrases=choice)
        return corpus.keyphrase_source, [record.keyphrases for record in corpus.records("train")]

    unrelated = story(2, article="Gulls nested. Gulls nested again.")
    assert keyphrases("a", [story(1), unrelated], "auto") == (
        "headline",
        [("harbour board",), ("Gulls nested",)],
    )
    own = [story(1, keyphrases=["day 1", "plan"]), unrelated]
    assert keyphrases("b", own, "auto") == ("column", [("day 1", "plan"), ("Gulls nested",)])
    assert keyphrases("c", own, "none") == ("none", [(), ()])
    with pytest.raises(UserError, match="--keyphrase-column"):
        keyphrases("d", [story(1)], "column")


def test_a_click_log_is_mined_and_filtered(write, tmp_path):
    long = story(1, article=story(1)["article"] + " More words." * 50)
    rows = [
        {**row, "query": query, "clicks": 2}
        for query in ("harbour board", "harbour board vote")
        for row in (long, story(2))
    ]
    corpus = prepare([write("log.jsonl", rows)], tmp_path / "corpus")
    (record,) = corpus.records("train")
    assert (corpus.keyphrase_source, corpus.has_queries, record.keyphrases) == (
        "clicks",
        True,
        ("harbour board",),
    )
    assert record.queries == ("harbour board", "harbour board vote")
    assert (corpus.manifest["merged"], corpus.manifest["dropped"]) == (
        2,
        {"article is not 100 to 600 words long": 1},
    )


def test_a_piped_click_log_is_not_taken_for_plain_articles(tmp_path, monkeypatch):
    row = json.dumps(story(1, query="harbour board", clicks=2))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(row.encode()))))
    with pytest.raises(UserError, match="--keyphrases clicks"):
        prepare("-", tmp_path / "corpus")


def test_filters_spare_a_given_test_file_and_extracts_are_stored(write, tmp_path):
    long = story(1, article=story(1)["article"] + " More words here." * 5)
    train, test = write("train.jsonl", [long, story(2)]), write("test.jsonl", [story(3)])
    corpus = prepare([train], tmp_path / "corpus", test=test, filter="nyt", extracts=True)
    assert corpus.splits == {"train": 1, "test": 1} and corpus.has_extracts
    assert corpus.records("train")[0].extracts == extract(long["article"])


def test_shards_read_as_one_sequence_here_and_in_tfds(write, tmp_path, monkeypatch):
    file = write("a.jsonl", map(story, range(40)))
    whole = prepare([file], tmp_path / "whole", test_size=10, validation_size=0)
    monkeypatch.setattr(staging, "SPOOL_ROWS", 15)
    corpus = prepare([file], tmp_path / "sharded", test_size=10, validation_size=0)
    assert len(corpus.manifest["shards"]["train"]) == 3
    assert (corpus.splits, corpus.fingerprint) == ({"train": 30, "test": 10}, whole.fingerprint)
    assert (
        prepare([file], tmp_path / "other", test_size=11, validation_size=0).fingerprint != whole.fingerprint
    )

    expected, records = list(whole.records("train")), corpus.records("train")
    assert [records[place] for place in range(-30, 30)] == expected * 2
    assert records[3:25:2] == expected[3:25:2]
    assert list(pickle.loads(pickle.dumps(records))) == expected
    source = import_tfds().builder_from_directory(corpus.location).as_data_source("train")
    assert [source[place]["article"].decode() for place in range(30)] == [
        record.article for record in expected
    ]
    with pytest.raises(IndexError):
        records[30]
    with pytest.raises(UserError, match="no validation split; it has train, test"):
        corpus.records("validation")


def test_failures_leave_nothing_behind(write, tmp_path, monkeypatch):
    file = write("a.jsonl", [*map(story, range(20)), *["{"] * 6])
    with pytest.raises(UserError, match=r"6 of the 26 train rows are bad.*--max-bad-share"):
        prepare([file], tmp_path / "corpus")
    with pytest.raises(UserError, match="--headline-column"):
        prepare([write("b.jsonl", [{"text": "No headline."}])], tmp_path / "corpus")
    with pytest.raises(UserError, match="already exists"):
        prepare([file], tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(prepare_module, "describe", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare([file], tmp_path / "corpus", max_bad_share=0.5)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["a.jsonl", "b.jsonl"]


def test_damaged_absent_and_newer_corpora_are_refused(write, tmp_path):
    corpus = prepare([write("a.jsonl", [story(1)])], tmp_path / "corpus")
    (shard,) = (tmp_path / "corpus").glob("*array_record*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(UserError, match="missing or damaged"):
        corpus.records("train")[0]
    with pytest.raises(UserError, match="kh-jax prepare"):
        Corpus.open(tmp_path / "a.jsonl")
    (tmp_path / "corpus" / CORPUS_MANIFEST).write_text(json.dumps({**corpus.manifest, "format_version": 9}))
    with pytest.raises(UserError, match="format version 9"):
        Corpus.open(tmp_path / "corpus")


def test_preparing_and_reading_need_neither_tensorflow_nor_the_network(write, tmp_path):
    code = """
import sys
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
from kh_jax.corpus.prepare import prepare
assert "tensorflow_datasets" not in sys.modules
print(prepare([sys.argv[1]], sys.argv[2]).records("train")[0].id, {"tensorflow", "jax"} & set(sys.modules))
"""
    command = [sys.executable, "-c", code, write("a.jsonl", [story(1)]), tmp_path / "corpus"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "1 set()\n"


def test_a_shard_that_cannot_be_written_is_reported(write, tmp_path):
    file = write("a.jsonl", [story(1)])
    import_tfds()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # A shard is padded to 64 KiB.
    try:
        with pytest.raises(OSError, match="Free some disk"):
            prepare([file], tmp_path / "corpus")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.name for entry in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize("split_by", ["hash", "date"])
def test_beam_finds_the_same_near_duplicates(write, tmp_path, split_by):
    pytest.importorskip("apache_beam")
    rows = [story(n, date=f"2021-05-{n + 1:02}") for n in range(30)]
    copies = [row | {"article": f"{row['article']} More soon.", "date": "2021-04-01"} for row in rows]
    files = [write("a.jsonl", rows), write("b.jsonl", copies)]
    plain, on_beam = (
        prepare(files, tmp_path / name, split_by=split_by, test_size=10, beam=beam)
        for name, beam in (("plain", None), ("beam", []))
    )
    assert on_beam.fingerprint == plain.fingerprint
    assert not {r.id for r in on_beam.records("train")} & {r.id for r in on_beam.records("test")}


@pytest.mark.slow
@pytest.mark.parametrize("keyphrases", ["headline", "clicks"])
def test_beam_gives_the_same_corpus(write, tmp_path, keyphrases):
    pytest.importorskip("apache_beam")
    files = [
        write(
            f"{part}.jsonl",
            ["{", *(story(n, query=f"harbour board {part}") for n in range(20 * part, 20 * part + 50))],
        )
        for part in range(3)
    ]
    settings = {"keyphrases": keyphrases, "filter": "none", "extracts": True, "test_size": 9}
    plain = prepare(files, tmp_path / "plain", **settings)
    options = ["--direct_num_workers=2"]
    on_beam = prepare(files, tmp_path / "beam", beam=options, **settings)
    assert dataclasses.replace(on_beam, location=plain.location, manifest=plain.manifest) == plain
    assert {**on_beam.manifest, "shards": None} == {**plain.manifest, "shards": None}
    assert on_beam.idf().to_bytes() == plain.idf().to_bytes()
    assert all(list(on_beam.records(split)) == list(plain.records(split)) for split in plain.splits)
    with pytest.raises(UserError, match="--article-column"):
        prepare([write("odd.jsonl", [{"story": "x"}])], tmp_path / "odd", beam=options, **settings)
    with pytest.raises(UserError, match="Mend --beam"):
        prepare(files, tmp_path / "odd", beam=["--runner=NoSuchRunner"])


def test_a_format_overrides_a_folders_filter_on_suffixes(tmp_path):
    (tmp_path / "stories").mkdir()
    (tmp_path / "stories" / "1.txt.seg").write_text("Board meets\nThe harbour board voted to dredge.")
    corpus = prepare(tmp_path / "stories", tmp_path / "corpus", options=ReadOptions("titled"))
    assert [record.headline for record in corpus.records("train")] == ["Board meets"]
