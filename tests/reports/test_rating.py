import csv
import dataclasses

import pytest

from kh_jax.errors import UserError
from kh_jax.reading.record import Record
from kh_jax.reports.rating import Item, draw_items, read_systems, score_sheets, write_sheet
from tests import toy

RECORDS = [Record(str(n), f"Article {n}.", f"Real {n}") for n in range(20)]
SYSTEMS = {
    "fuse": {r.id: [f"One {r.id}", f"Two {r.id}", "Beyond k"] for r in RECORDS},
    "base": {r.id: [f"One {r.id}"] for r in RECORDS[:-1]},
}


def test_each_article_gets_every_system_its_gold_and_anothers_gold(caplog):
    items = draw_items(RECORDS, SYSTEMS, k=2)
    assert "Left out 1 articles" in caplog.text
    for record in RECORDS[:-1]:
        own = {item.systems: item.headline for item in items if item.record == record}
        assert own.pop(("random",)) in {other.headline for other in RECORDS if other != record}
        assert own == {
            ("fuse", "base"): f"One {record.id}",
            ("fuse",): f"Two {record.id}",
            ("gold",): record.headline,
        }
    assert {at % 4 for at, item in enumerate(items) if item.systems == ("gold",)} == {0, 1, 2, 3}


def test_the_seed_decides_the_draw():
    draws = [draw_items(RECORDS, SYSTEMS, articles=5, seed=seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert len({item.record for item in draws[0]}) == 5


@pytest.mark.parametrize(
    "records",
    [RECORDS[:1], RECORDS * 2, [dataclasses.replace(record, id="x" + record.id) for record in RECORDS]],
)
def test_articles_must_match_the_outputs(records):
    with pytest.raises(UserError):
        draw_items(records, SYSTEMS)


@pytest.fixture
def study(tmp_path):
    texts = {"=SUM(A1) é": ("a",), "+1 for b": ("a",), "-5 degrees": ("a", "gold"), '@home, "d"': ("random",)}
    items = [Item(Record("7", "=article\n\nends"), text, systems) for text, systems in texts.items()]
    write_sheet(items, tmp_path / "sheet.csv", tmp_path / "key.json")
    with open(tmp_path / "sheet.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))

    def fill(name, votes, encoding="utf-8", delimiter=","):
        with open(tmp_path / name, "w", encoding=encoding, newline="") as file:
            filled = [[*row[:-1], vote] for row, vote in zip(rows[1:], votes.split(","), strict=True)]
            csv.writer(file, delimiter=delimiter).writerows([rows[0], *reversed(filled)])
        return str(tmp_path / name)

    return tmp_path / "key.json", rows, fill


def test_cells_stay_text_and_name_no_system(study):
    _, rows, _ = study
    assert rows[1:] == [
        ["1", "1", "'=article\n\nends", "'=SUM(A1) é", ""],
        ["2", "1", "", "'+1 for b", ""],
        ["3", "1", "", "'-5 degrees", ""],
        ["4", "1", "", '\'@home, "d"', ""],
    ]


def test_rates_and_agreement(study):
    key, _, fill = study
    sheets = [
        fill("x", "yes,Y,1,no"),
        fill("y", "y,n,y,n", "cp1252", ";"),
        fill("z", "0,0,1,0", "utf-16", "\t"),
    ]
    result = score_sheets(key, sheets)
    # Yes votes are 2, 1, 3, 0. Pairs agree on 1/3, 1/3, 1, 1; chance is 1/2; kappa is (2/3 - 1/2) / (1/2).
    assert result["systems"]["a"] == pytest.approx(
        {"headlines": 3, "qualified": 200 / 3, "unanimous": 100 / 3, "per_vote": 600 / 9}
    )
    assert [result["systems"][name]["qualified"] for name in ("gold", "random")] == [100, 0]
    assert (result["agreement"], result["kappa"]) == pytest.approx((200 / 3, 1 / 3))
    assert score_sheets(key, sheets, min_votes=1)["systems"]["a"]["qualified"] == 100


@pytest.mark.parametrize(
    ("old", "new"),
    [("é", "e\u0301"), ("\n3,", "\n3e+00,"), ("\n3,", "\n３,"), ("\n3,", "\n```\n-,-,-,-,-\n3.0,")],
)
def test_a_sheet_that_was_saved_another_way_scores_the_same(study, tmp_path, old, new):
    key, _, fill = study
    clean = score_sheets(key, [fill("x", "y,n,y,n")])
    (tmp_path / "x").write_text((tmp_path / "x").read_text().replace(old, new))
    assert new in (tmp_path / "x").read_text() and score_sheets(key, [str(tmp_path / "x")]) == clean


def test_a_vote_for_no_item_is_refused(study, tmp_path):
    key, _, fill = study
    sheet = fill("x", "y,n,y,n")
    (tmp_path / "x").write_text((tmp_path / "x").read_text().replace("\n3,", "\n#REF!,"))
    with pytest.raises(UserError, match="the key has no item '#REF!'"):
        score_sheets(key, [sheet])


def test_blank_votes_are_counted_and_left_out(study):
    key, _, fill = study
    result = score_sheets(key, [fill("x", "y,y,y,y"), fill("y", "y,,y,y")])
    assert (result["unrated"], result["systems"]["a"]["headlines"], result["kappa"]) == (1, 2, None)


def test_mistakes_are_explained(study, tmp_path):
    key, _, fill = study
    good = fill("x", "y,y,y,y")
    (tmp_path / "notes.txt").write_text("my notes on the sheet")
    write_sheet(draw_items(RECORDS, SYSTEMS), tmp_path / "other.csv", tmp_path / "other.json")
    for arguments, message in [
        ((key, [fill("y", "y,maybe,y,y")]), "'maybe'"),
        ((key, [fill("z", ",,,")]), "No headline was rated"),
        ((key, [good, good]), "twice"),
        ((key, [good], 2), "--min-votes"),
        ((key, [str(key)]), "as CSV"),
        ((key, [str(tmp_path / "notes.txt")]), "lacks the columns"),
        ((good, [good]), "not a key"),
        ((tmp_path / "other.json", [good]), "key made with this sheet"),
    ]:
        with pytest.raises(UserError, match=message):
            score_sheets(*arguments)
    with pytest.raises(UserError, match="already exists"):
        write_sheet([], tmp_path / "new.csv", key)


def test_an_article_that_a_system_declined_stays_on_the_sheet(tmp_path):
    notes = {RECORDS[0].id: {"why_fewer": "None is supported."}, RECORDS[1].id: {"error": "No words."}}
    rows = [
        {"id": r.id, "headlines": [] if r.id in notes else [{"text": "One"}], **notes.get(r.id, {})}
        for r in RECORDS
    ]
    items = draw_items(RECORDS, read_systems([toy.write_jsonl(tmp_path / "ours.jsonl", rows)]))
    assert {item.record for item in items} == set(RECORDS) - {RECORDS[1]}
