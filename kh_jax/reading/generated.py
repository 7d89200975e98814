"""Reads the output of `generate --out` as training rows, one for each generated headline.

This lets any model be the teacher of another (sequence-level distillation).
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kh_jax.reading.rows import Row
from kh_jax.text.escaping import from_spreadsheet

# In JSON Lines, "headlines" is a list of objects. A table has "headline_1", "keyphrase_1", "score_1", ...
_COLUMN = re.compile(r"headlines|(headline|keyphrase|score)_\d+")


def generated_columns(header: Iterable[Any]) -> list[str]:
    return [name for name in header if isinstance(name, str) and _COLUMN.fullmatch(name)]


def is_generate_output(cells: Mapping[str, Any]) -> bool:
    if isinstance(headlines := cells.get("headlines"), list):
        return all(
            isinstance(headline, dict) and headline.keys() >= {"text", "score"} for headline in headlines
        )
    return "headline_1" in cells and "score_1" in cells


def row_per_headline(row: Row) -> list[Row]:
    """Returns a training row for each generated headline.

    An article without any gives one row with a `fault`. It is dropped without counting towards
    `MAX_BAD_SHARE`, the share of unusable rows that `kh-jax prepare` tolerates.
    """
    cells = row.cells
    if "headline_1" in cells:
        cells = {
            name: from_spreadsheet(cell) if isinstance(cell, str) else cell for name, cell in cells.items()
        }
        numbers = itertools.takewhile(lambda n: cells.get(f"headline_{n}"), itertools.count(1))
        headlines = [(cells[f"headline_{n}"], cells.get(f"keyphrase_{n}")) for n in numbers]
    else:
        headlines = [(headline["text"], headline.get("keyphrase")) for headline in cells["headlines"]]
    rows = [
        dataclasses.replace(
            row, cells=cells | {"id": f"{cells['id']}:{n}", "headline": text, "keyphrases": [keyphrase]}
        )
        for n, (text, keyphrase) in enumerate(headlines, 1)
    ]
    return rows or [Row(row.where, fault="the model wrote no headline", incomplete_by_design=True)]
