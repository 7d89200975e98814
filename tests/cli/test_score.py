import json

import pytest

from kh_jax.cli.main import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours").write_bytes("\ufeffFerries stop today\r\nStorm\u2028warning\r\n".encode())
    (tmp_path / "gold").write_text("Ferry stops\nStorm warning")
    (tmp_path / "gaps").write_text("Ferry stops\n\n")
    (tmp_path / "short").write_text("Ferry stops\n")
    (tmp_path / "binary").write_bytes(b"\x1f\x8b\n\n")
    (tmp_path / "empty").touch()


def score(capsys, *arguments):
    assert main(["score", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_flags_choose_the_variant(capsys):
    assert score(capsys, "ours", "gold")["rouge1"] == {"recall": 50, "precision": 50, "f1": 50}
    assert score(capsys, "ours", "gold", "--stem")["rougeL"]["f1"] == pytest.approx(90)
    cut = score(capsys, "ours", "gold", "gaps", "--stem", "--limit-words", "2")
    assert cut["rouge2"] == {"recall": 100, "precision": 100, "f1": 100}
    assert "Porter" in cut["variant"] and "2 words" in cut["variant"]


def test_two_systems_are_compared(capsys):
    # Differences of -100 and 0 give t = -1, and with one degree of freedom p = 1/2.
    assert score(capsys, "ours", "gold", "--against", "gold")["against"]["rouge1"]["f1"] == pytest.approx(
        {"difference": -50, "low": -100, "high": 0, "p_value": 0.5}
    )
    assert main(["score", "ours", "gold", "--against", "gold"]) == 0
    table = capsys.readouterr().out
    assert "50.00" in table and "ROUGE 1.5.5" in table and "p = 0.5" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ours short", "short has 1 lines"),
        ("ours gaps", "Line 2 has no reference"),
        ("ours binary", "damaged or cut short"),
        ("ours absent", "absent"),
        ("empty empty", "nothing to score"),
        ("ours gold --limit-bytes 0", "at least 1"),
    ],
)
def test_mistakes_are_explained(capsys, arguments, message):
    assert main(["score", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
