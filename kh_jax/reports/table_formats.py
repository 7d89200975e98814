"""Formats a table as Markdown, CSV, LaTeX or plain text, and escapes users' text as each format needs."""

import csv
import io
import itertools
import re
from typing import NamedTuple

from kh_jax.text.escaping import for_latex, for_markdown, for_spreadsheet, for_terminal

# Text, a count, or (mean, standard deviation or None, decimal places).
Cell = str | int | tuple[float, float | None, int]


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]

    def texts(self) -> list[list[str]]:
        """Returns the header and the rows, with every cell as a string."""
        return [self.header, *([_text(cell) for cell in row] for row in self.rows)]

    def tiers(self) -> tuple[list[tuple[str, int]], list[str]]:
        """Splits the header into two rows, so that "ROUGE-1" spans "K=1", "K=3" and "K=5".

        Returns the upper row as (name, column span) pairs, and the lower row. The upper row is empty if no
        heading has a K.
        """
        matches = [re.fullmatch(r"(.+) (K=\d+)", heading) for heading in self.header]
        above = itertools.groupby(match[1] if match else "" for match in matches)
        return (
            [(name, len(list(span))) for name, span in above] if any(matches) else [],
            [match[2] if match else heading for match, heading in zip(matches, self.header, strict=True)],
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
    """Writes means and standard deviations in separate columns, so that a spreadsheet sees numbers."""
    has_spread = [
        any(isinstance(cell, tuple) and cell[1] is not None for cell in column)
        for column in zip(table.header, *table.rows, strict=True)
    ]
    header = [[name, f"{name} sd"] for name in map(for_spreadsheet, table.header)]
    text = io.StringIO()
    for pairs in (header, *(list(map(_value_and_spread, row)) for row in table.rows)):
        kept = (pair if keep_both else pair[:1] for pair, keep_both in zip(pairs, has_spread, strict=True))
        csv.writer(text, lineterminator="\n").writerow(itertools.chain.from_iterable(kept))
    return text.getvalue()


def _value_and_spread(cell: Cell) -> list[str]:
    if isinstance(cell, tuple):
        return ["" if value is None else f"{value:.{cell[2]}f}" for value in cell[:2]]
    return [for_spreadsheet(str(cell)), ""]


def as_latex(table: Table) -> str:
    """Returns a tabular that needs booktabs. Each cell is in braces, so that "[" never opens an option."""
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
    """Aligns the columns for a terminal. Control characters are removed, and nothing else is escaped."""
    rows = [list(map(for_terminal, row)) for row in table.texts()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *lines = (
        f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
        for name, *cells in rows
    )
    rule = "".join(f"|{'-' * (width + 2)}" for width in widths) + "|"
    return "\n".join([header, rule, *lines, "", for_terminal(table.note), ""])


FORMATS = {"md": as_markdown, "csv": as_csv, "tex": as_latex}
