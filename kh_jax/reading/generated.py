"""Reads what `generate --out` wrote as training rows, one for each headline. This is how any model can be the
teacher of another (sequence-level distillation)."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kh_jax.reading.rows import Row
from kh_jax.text.escaping import from_spreadsheet

# JSON Lines hold a list of objects. A table has a numbered group of columns for each headline.
_COLUMN = re.compile(r"headlines|(headline|keyphrase|score)_\d+")


def generated_columns(header: Iterable[Any]) -> list[str]:
    return [name for name in header if isinstance(name, str) and _COLUMN.fullmatch(name)]


def is_generated(cells: Mapping[str, Any]) -> bool:
    if isinstance(listed := cells.get("headlines"), list):
        return all(isinstance(each, dict) and each.keys() >= {"text", "score"} for each in listed)
    return "headline_1" in cells and "score_1" in cells


def row_per_headline(row: Row) -> list[Row]:
    """An article that got no headline gives one row, which is dropped and does not count as a bad one."""
    cells = row.cells
    if "headline_1" in cells:
        cells = {name: from_spreadsheet(x) if isinstance(x, str) else x for name, x in cells.items()}
        numbers = itertools.takewhile(lambda n: cells.get(f"headline_{n}"), itertools.count(1))
        headlines = [(cells[f"headline_{n}"], cells.get(f"keyphrase_{n}")) for n in numbers]
    else:
        headlines = [(each["text"], each.get("keyphrase")) for each in cells["headlines"]]
    rows = [
        dataclasses.replace(
            row, cells=cells | {"id": f"{cells['id']}:{n}", "headline": text, "keyphrases": [keyphrase]}
        )
        for n, (text, keyphrase) in enumerate(headlines, 1)
    ]
    return rows or [Row(row.where, fault="the model wrote no headline", incomplete_by_design=True)]
