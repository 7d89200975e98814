"""A table as Markdown, CSV, LaTeX or plain text. In each, a user's text stays text."""

import csv
import io
import itertools
import re
from typing import NamedTuple

from kh_jax.text.escaping import for_latex, for_markdown, for_spreadsheet, for_terminal

# Text, a count, or a mean with its spread and decimal places.
Cell = str | int | tuple[float, float | None, int]


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]

    def texts(self) -> list[list[str]]:
        return [self.header, *([_text(cell) for cell in row] for row in self.rows)]

    def tiers(self) -> tuple[list[tuple[str, int]], list[str]]:
        """The header in two rows, as the papers have it: "ROUGE-1" spans its "K=1", "K=3" and "K=5". The
        upper row gives each name with its span, and is empty if no heading has a K."""
        found = [re.fullmatch(r"(.+) (K=\d+)", heading) for heading in self.header]
        above = itertools.groupby(match[1] if match else "" for match in found)
        return (
            [(name, len(list(same))) for name, same in above] if any(found) else [],
            [match[2] if match else heading for match, heading in zip(found, self.header, strict=True)],
        )


def _text(cell: Cell) -> str:
    if not isinstance(cell, tuple):
        return str(cell)
    return " ± ".join(f"{value:.{cell[2]}f}" for value in cell[:2] if value is not None)


def as_markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(for_markdown, row))} |" for row in table.texts())
    rule = "|---" + "|--:" * (len(table.header) - 1) + "|"
    return "\n".join([header, rule, *rows, "", for_markdown(table.note), ""])


def as_csv(table: Table) -> str:
    """Numbers stay numbers, so a spread gets a column of its own."""
    spread = [
        any(isinstance(c, tuple) and c[1] is not None for c in cells)
        for cells in zip(*table.rows, strict=True)
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        n for name, has in zip(table.header, spread, strict=True) for n in [name, f"{name} sd"][: 1 + has]
    )
    for row in table.rows:
        pairs = (
            [_text((x, None, cell[2])) if x is not None else "" for x in cell[:2]]
            if isinstance(cell, tuple)
            else [for_spreadsheet(str(cell)), ""]
            for cell in row
        )
        writer.writerow(value for pair, has in zip(pairs, spread, strict=True) for value in pair[: 1 + has])
    return text.getvalue()


def as_latex(table: Table) -> str:
    """It needs the package booktabs. The braces keep a bracket from being read as an option."""
    upper, lower = table.tiers()
    header, *rows = (
        " & ".join(f"{{{for_latex(cell)}}}" for cell in row) + r" \\" for row in (lower, *table.texts()[1:])
    )
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    lines = [f"% {' '.join(table.note.split())}", opening, r"\toprule"]
    if upper:
        spans = (rf"\multicolumn{{{span}}}{{c}}{{{for_latex(name)}}}" for name, span in upper)
        lines.append(" & ".join(spans) + r" \\")
    return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def as_text(table: Table) -> str:
    """For a terminal: the columns line up, and nothing is escaped."""
    rows = [list(map(for_terminal, row)) for row in table.texts()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *lines = (
        f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
        for name, *cells in rows
    )
    rule = "".join(f"|{'-' * (width + 2)}" for width in widths) + "|"
    return "\n".join([header, rule, *lines, "", for_terminal(table.note), ""])


FORMATS = {"md": as_markdown, "csv": as_csv, "tex": as_latex}
