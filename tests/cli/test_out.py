"""`generate --out` and `check`."""

import csv
import datetime
import json
import subprocess
import sys
import time

import pyarrow
import pyarrow.parquet
import pytest

from kh_jax import storage
from kh_jax.inference.pipeline import Pipeline
from tests import toy

DAY = datetime.date(2024, 2, 1)
ROWS = [
    {"id": story["id"], "Text": "" if n == 1 else story["article"], "error": "=1+1", "change": -n, "day": DAY}
    for n, story in enumerate(toy.stories(5))
]


@pytest.fixture
def articles(tmp_path, monkeypatch):
    monkeypatch.setattr("kh_jax.inference.pipeline._CHUNK_PER_CPU_HOST", 2)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


def test_each_format_holds_what_is_printed_and_carries_the_other_columns(kh, trained_run, articles, tmp_path):
    printed = kh("generate", trained_run, articles, "-k", 2, "--json").rows
    for name in ("a.jsonl", "a.csv", "a.parquet"):
        assert not kh("generate", trained_run, articles, "-k", 2, "--out", tmp_path / name, "--keep-all").out
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.csv", "a.jsonl", "a.parquet", "in.parquet"]
    lines = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert lines == [
        row | {"input_error": "=1+1", "change": -n, "day": "2024-02-01"} for n, row in enumerate(printed)
    ]
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    cells = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert list(table[0]) == list(cells[0]) and list(table[0])[3:7] == [
        "day",
        "headline_1",
        "keyphrase_1",
        "score_1",
    ]
    assert table[2]["headline_2"] == cells[2]["headline_2"] == printed[2]["headlines"][1]["text"]
    assert (table[1]["day"], table[1]["headline_1"], table[1]["error"]) == (DAY, None, printed[1]["error"])
    assert (cells[2]["input_error"], cells[2]["change"]) == ("'=1+1", "-2")
    assert float(cells[2]["score_1"]) == printed[2]["headlines"][0]["score"]


def test_a_column_whose_rows_disagree_becomes_text(kh, trained_run, tmp_path):
    rows = [{"text": ROWS[0]["Text"], "tag": tag} for tag in (1, "a", ["b"])]
    kh(
        "generate",
        trained_run,
        toy.write_jsonl(tmp_path / "a.jsonl", rows),
        "--out",
        tmp_path / "a.parquet",
        "--keep",
        "Tag",
    )
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet")["tag"].to_pylist() == ["1", "a", '["b"]']


def test_the_same_command_does_only_the_parts_that_are_missing_or_damaged(
    kh, trained_run, articles, tmp_path, monkeypatch
):
    kh("generate", trained_run, articles, "--out", tmp_path / "whole.csv")
    started_chunks, stream = [], Pipeline.stream

    def stopping(self, records, *rest):
        records = list(records)
        started_chunks.append(records[0].id)
        if len(started_chunks) == 3:
            raise KeyboardInterrupt
        return stream(self, records, *rest)

    monkeypatch.setattr(Pipeline, "stream", stopping)
    command = ("generate", trained_run, articles, "--out", tmp_path / "a.csv")
    kh(*command, status=130)
    assert not (tmp_path / "a.csv").exists()
    assert "another number of headlines and decoding" in kh(*command, "-k", 1, "--beam", 2, status=2).err
    assert "another subcommand" in kh("check", *command[1:], status=2).err
    part = tmp_path / "a.csv.unfinished/000001"
    part.write_bytes(part.read_bytes().replace(b"score", b"scorn"))
    kh(*command)
    assert started_chunks == ["s0", "s2", "s4", "s2", "s4"]
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert "already exists" in kh(*command, status=2).err


@pytest.mark.parametrize("command", ["generate", "check"])
def test_a_file_that_another_job_is_writing_is_refused(kh, trained_run, articles, tmp_path, command):
    with storage.lock_output(out := tmp_path / "a.csv"):
        assert "Another job is writing" in kh(command, trained_run, articles, "--out", out, status=2).err
    assert [file.name for file in tmp_path.iterdir()] == ["in.parquet"]


def test_unfinished_work_does_not_let_another_file_be_overwritten(kh, articles, tmp_path):
    (tmp_path / "a.csv.unfinished").mkdir()
    (tmp_path / "a.csv").write_text("mine")
    assert "already exists" in kh("generate", "no-model", articles, "--out", tmp_path / "a.csv", status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "a.xlsx"], "must end in one of .jsonl, .csv, .parquet"),
        (["--out", "no/such/a.csv"], "folder does not exist"),
        (["--keep", "day"], "--out"),
        (["--out", "a.csv", "--keep", "days"], "'change', 'day'. Did you mean 'day'"),
    ],
)
def test_mistakes_are_named_before_the_model_is_read(kh, articles, flags, message):
    assert message in kh("generate", "no-model", articles, *flags, status=2).err


@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_ends_as_an_unbroken_one(kh, trained_run, tmp_path):
    kh("export", trained_run, "--out", tmp_path / "model")
    rows = [{"id": n, "text": story["article"]} for n, story in enumerate(toy.stories(192) * 5)]
    command = [
        sys.executable,
        "-m",
        "kh_jax",
        "generate",
        tmp_path / "model",
        toy.write_jsonl(tmp_path / "in.jsonl", rows),
        "--out",
    ]
    subprocess.run([*command, tmp_path / "whole.jsonl"], check=True)
    for part in ("000000", "000003"):
        with subprocess.Popen([*command, tmp_path / "a.jsonl"]) as job:
            while job.poll() is None and not (tmp_path / "a.jsonl.unfinished" / part).exists():
                time.sleep(0.01)
            job.kill()
        assert job.returncode == -9
    subprocess.run([*command, tmp_path / "a.jsonl"], check=True)
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_check_scores_each_rows_headline_or_those_given(kh, trained_run, tmp_path):
    first, second = toy.stories(2)
    file = toy.write_jsonl(tmp_path / "a.jsonl", [first, second | {"headline": ""}])
    scored, lacking = kh("check", trained_run, file, "--json").rows
    assert scored["headlines"][0]["text"] == first["headline"] and "--headline" in lacking["error"]
    given = ["--headline", first["headline"], "--headline", "Fees rise 99 percent", "--max-characters", 19]
    true, false = kh("check", trained_run, file, *given, "--json").rows[0]["headlines"]
    assert true["score"] > false["score"] and false["unsupported"] == ["99"]
    assert (
        f"score {false['score']:.2f}  (more than 19 characters)" in kh("check", trained_run, file, *given).out
    )
