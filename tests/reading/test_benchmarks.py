import gzip

import numpy as np
import pytest

from kh_jax.corpus.prepare import prepare
from kh_jax.errors import UserError
from kh_jax.reading.locations import find_sources
from kh_jax.reading.record import Record
from kh_jax.reading.rows import ReadOptions, Tally
from kh_jax.reading.sources import read_records
from kh_jax.reading.tfds import import_tfds


def read(location):
    return list(read_records(find_sources([str(location)]), ReadOptions(), Tally()))


def test_harvard_lines_stay_aligned_past_a_blank_one(tmp_path):
    (tmp_path / "train.article.txt.gz").write_bytes(
        gzip.compress(b"prices rose ## percent .\n\nthe <unk> won .\n")
    )
    (tmp_path / "train.title.txt").write_text("prices rise\nlost\nUNK wins\n")
    first, blank, last = read(tmp_path)
    assert first == Record("train.article.txt.gz:1", "prices rose ## percent .", "prices rise")
    assert (blank.reason, last.article, last.headline) == ("no article", "the <unk> won .", "<unk> wins")
    (tmp_path / "train.title.txt").write_text("prices rise\nlost\n")
    with pytest.raises(UserError, match=r"train.title.txt ends at line 2"):
        read(tmp_path / "train.article.txt.gz")


def test_of_aligned_files_the_damaged_one_is_named(tmp_path):
    (tmp_path / "a.article.txt.gz").write_bytes(gzip.compress((b"a" * 999 + b"\n") * 600)[:-20])
    (tmp_path / "a.title.txt").write_text("b\n" * 600)
    with pytest.raises(UserError, match=r"a.article.txt.gz is damaged"):
        read(tmp_path)


def test_harvard_references(tmp_path):
    (tmp_path / "input.txt").write_text("the dam burst .\n")
    for number in range(4):
        (tmp_path / f"task1_ref{number}.txt").write_text(f"Dam, take {number}\n")
    (record,) = read(tmp_path / "input.txt")
    assert (record.headline, *record.references) == tuple(f"Dam, take {number}" for number in range(4))


def test_duc(tmp_path):
    body = "OSLO, Norway (AP) _ The dam\nburst. &UR;\n  Towns flooded.\n"
    files = {
        "docs/d30001t/APW19981016.0001": f"<DOC>\n<TEXT>\n{body}</TEXT>\n</DOC>",
        "docs/d30001t/NYT19981016.0002": "<DOC>\n<TEXT>\n<P>\nOne reference only.\n</P>\n</TEXT>\n</DOC>",
        "eval/models/1/D30001.P.10.T.A.NYT19981016.0002": "Alone",
        "eval/models/2/D30001.M.100.T.A": "Another task",
        "eval/peers/1/D30001.P.10.T.9.APW19981016.0001": "A system",
        **{f"eval/models/1/D30001.P.10.T.{who}.APW19981016.0001": f"Dam {who}\n" for who in "ABCD"},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    record, bad = read(tmp_path)
    assert record == Record(
        "APW19981016.0001", "The dam burst.\n\nTowns flooded.", "Dam A", ("Dam B", "Dam C", "Dam D")
    )
    assert (bad.id, bad.reason) == ("NYT19981016.0002", "DUC document does not have four references")


@pytest.fixture
def write_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    tfds = import_tfds()

    def write(name, version, splits, file_format="array_record"):
        folder = tmp_path / "tfds" / name / version
        folder.mkdir(parents=True)
        features = {
            k: tfds.features.Text() if isinstance(v, str) else np.float32
            for k, v in splits["train"][0].items()
        }
        identity = tfds.core.DatasetIdentity(name, tfds.core.Version(version), str(folder), name)
        info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
        writer = tfds.core.SequentialWriter(info, 100, file_format=file_format)
        writer.initialize_splits(list(splits))
        writer.add_examples(splits)
        writer.close_all()

    return write


def test_tfds_gigaword_keeps_its_splits(write_dataset, tmp_path):
    splits = {
        name: [{"document": f"UNK won the {name} .", "summary": "UNK wins"}]
        for name in ("train", "validation", "test")
    }
    write_dataset("gigaword", "1.2.0", splits)
    corpus = prepare(["tfds:gigaword"], tmp_path / "corpus", keyphrases="none")
    assert list(corpus.records("test")) == [Record("1", "<unk> won the test .", "<unk> wins")]
    assert (corpus.splits, corpus.one_sentence_share) == (dict.fromkeys(splits, 1), 1)


@pytest.mark.parametrize("file_format", ["array_record", pytest.param("tfrecord", marks=pytest.mark.slow)])
def test_tfds_newsroom_headline_is_the_title(write_dataset, file_format):
    example = {"text": "The dam burst.", "summary": "A summary.", "title": "Dam bursts", "density": 1.5}
    write_dataset("newsroom", "1.0.0", {"train": [example]}, file_format)
    assert read("tfds:newsroom") == [Record("1", "The dam burst.", "Dam bursts")]
    with pytest.raises(UserError, match="tfds build gigaword"):
        read("tfds:gigaword")
