"""Stray bytes, mixed encodings and line ends."""

import pytest

from kh_jax.errors import UserError
from kh_jax.reading.formats import read_text_lines
from tests.reading.test_sources import read  # noqa: F401

# ruff: noqa: F811
RUSSIAN = [f"Паром номер {n} снова ходит через залив." for n in range(300)]


def csv_of(articles, encoding="utf-8"):
    return "".join(f"{article}\n" for article in articles).encode(encoding)


@pytest.mark.parametrize("stray", [b"\xff", b"\x92", b"\xd0", "ещё".encode("cp1251")])
def test_a_stray_byte_costs_only_its_row(read, stray):
    rows = read("a.csv", b"text\n" + "Паром".encode() + stray + b" 1\n" + csv_of(RUSSIAN))
    assert [row.article for row in rows[1:]] == RUSSIAN
    assert rows[0].where.endswith("line 2") and "--encoding" in rows[0].reason


def test_marks_pasted_from_windows_are_read_and_reported(read, caplog):
    rows = read("a.csv", "text\nCafé one\n".encode() + "It’s “two”, José\n".encode("cp1252"))
    assert [row.article for row in rows] == ["Café one", "It’s “two”, José"] and "line 3" in caplog.text


def test_late_rows_in_another_encoding(read):
    start = b"text\n" + b"Plain words.\n" * 30_000
    *_, western, cyrillic, cut = read(
        "a.csv", start + b"Caf\xe9\n" + csv_of(RUSSIAN[:1], "cp1251") + b"Caf\xc3\n"
    )
    assert western.article == "Café" and "--encoding" in cyrillic.reason == cut.reason


@pytest.mark.parametrize(
    ("encoding", "old", "new"),
    [("cp1251", RUSSIAN[0], RUSSIAN[1]), ("cp1252", "Le café a rouvert à l’été.", "Il a dit “déjà”.")],
)
def test_a_row_added_in_utf8_to_an_older_file(read, encoding, old, new):
    rows = read("a.csv", b"text\n" + csv_of([old] * 200, encoding) + csv_of([new]))
    assert [row.article for row in rows] == [old] * 200 + [new]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "市议会昨天批准了有轨电车的新票价，将于五月开始实行。"),
        ("euc_kr", "시의회는 어제 새로운 전차 요금을 승인했다고 밝혔다."),
        ("euc_jp", "市議会は路面電車の新しい運賃を承認しました。"),
        ("mac_roman", "The café’s owner said “we’re open”, and Zürich came."),
        ("cp874", "สภาเมืองอนุมัติค่าโดยสารรถรางใหม่เมื่อวานนี้"),
        ("cp1251", "Він сказав, що ціни на проїзд зростуть. Ці зміни діють від травня."),
    ],
)
def test_other_encodings_are_not_taken_for_damaged_utf8(read, encoding, text):
    assert [row.article for row in read("a.csv", csv_of(["text", text, text], encoding))] == [text] * 2


def test_a_damaged_line_stops_scoring(tmp_path):
    (file := tmp_path / "a.txt").write_bytes(csv_of(RUSSIAN[:2]) + RUSSIAN[2].encode()[:5] + b"\n")
    with pytest.raises(UserError, match="line 3"):
        read_text_lines(str(file))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
def test_a_lone_carriage_return_shifts_no_line(read, tmp_path, end):
    rows = read("a.txt", f"One\rtwo\rthree\rfour{end}five{end}", format="lines")
    assert [row.article for row in rows] == ["One\ntwo\nthree\nfour", "five"]
    assert read_text_lines(str(tmp_path / "a.txt")) == ["One two three four", "five"]
    rows = read("a.csv", f'title,text{end}A,One\rtwo{end}"B",One\rtwo{end}C,"One\rtwo"{end}')
    rows += read("a.jsonl", f'{{"text": "One\rtwo"}}{end}' * 2)
    assert [row.article for row in rows] == ["One\ntwo"] * 5


def test_excel_for_mac_ends_rows_with_carriage_returns(read):
    assert [row.article for row in read("a.csv", 'id,text\r1,"One\ntwo"\r2,Three\r')] == ["One\ntwo", "Three"]


def test_invisible_characters_split_no_scored_word(tmp_path):
    (file := tmp_path / "a.txt").write_bytes("\x1b[32mTram\x1b[0m li\xadne\n".encode())
    assert read_text_lines(str(file)) == ["Tram line"]
