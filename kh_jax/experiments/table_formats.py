"""A table as Markdown, CSV, LaTeX or HTML. In each, a user's text stays text."""

import csv
import html
import io
from typing import NamedTuple

from kh_jax.escaping import for_latex, for_markdown, for_spreadsheet

# Text, a count, or a mean with its spread and decimal places.
Cell = str | int | tuple[float, float | None, int]


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]

    def texts(self) -> list[list[str]]:
        return [self.header, *([_text(cell) for cell in row] for row in self.rows)]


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
    header, *rows = (" & ".join(f"{{{for_latex(cell)}}}" for cell in row) + r" \\" for row in table.texts())
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    lines = [f"% {' '.join(table.note.split())}", opening, r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def as_html(table: Table) -> str:
    header, *rows = ([html.escape(cell) for cell in row] for row in table.texts())
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(
        f"<tr><th>{row[0]}</th>{''.join(f'<td>{cell}</td>' for cell in row[1:])}</tr>" for row in rows
    )
    note = f'<p class="note">{html.escape(table.note)}</p>'
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>{note}'


FORMATS = {"md": as_markdown, "csv": as_csv, "tex": as_latex}
