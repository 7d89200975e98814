import json

import pytest

from kh_jax.cli.main import main


@pytest.fixture
def file(tmp_path):
    rows = [f"Dam {number % 30} bursts,The dam {number % 30} burst today.\n" for number in range(32)]
    (tmp_path / "a.csv").write_text("title,text\n" + "".join(rows))
    return str(tmp_path / "a.csv")


def test_prepare_then_show(file, tmp_path, capsys):
    out = str(tmp_path / "corpus")
    assert main(["prepare", file, "--out", out, "--test-size", "4", "--validation-size", "3"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[:3]] == [
        "32 rows read",
        "-2 dropped: duplicate (30 left)",
        f"30 kept in {out}: 23 train, 3 validation, 4 test",
    ]
    assert main(["show", out, "--split", "test"]) == 0
    test = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["keyphrases"] for row in test] == [[row["article"][4:-13]] for row in test]
    assert main(["show", out]) == 0
    everything = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert everything[26:] == [{**row, "split": "test"} for row in test]


def test_json_prints_the_manifest(file, tmp_path, capsys):
    assert main(["prepare", file, "--out", str(tmp_path / "corpus"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"] == {"train": 24, "validation": 4, "test": 2}


def test_split_by_date(kh, tmp_path):
    rows = [f"Dam bursts,The dam {day} burst today.,{day}/{13 - day}/2021\n" for day in range(1, 13)]
    (file := tmp_path / "a.csv").write_text("title,text,when\n" + "".join(rows))
    command = ("prepare", file, "--split-by", "date", "--date-column", "when", "--test-size", 1)
    assert "day and month is ambiguous" in kh(*command, "--out", tmp_path / "dmy", status=2).err
    for order, latest in (("dmy", "1/12/2021"), ("mdy", "12/1/2021")):
        kh(*command, "--out", tmp_path / order, "--date-order", order)
        assert [row["date"] for row in kh("show", tmp_path / order, "--split", "test").rows] == [latest]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--test-size", "-1"], "0 or more"),
        (["--test-size", "31"], "Cannot hold out"),
        (["--keyphrases", "clicks"], "--query-column"),
        (["--filter", "nyt"], "not 20 to 2000 words"),
        (["--max-bad-share", "10"], "from 0 to 1"),
    ],
)
def test_mistakes_exit_with_one_message(file, tmp_path, capsys, flags, message):
    assert main(["prepare", file, "--out", str(tmp_path / "corpus"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "corpus").exists()
