"""Plots. Labels may hold users' text, so none is read as a formula."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from kh_jax import storage
from kh_jax.errors import UserError

_FORMATS = (".png", ".svg", ".pdf")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^D"
_SIZE = (7.5, 4.0)
# A legend of up to so many names, of up to so many characters, fits beside a plot. Any other goes below.
_BESIDE_NAMES, _BESIDE_CHARACTERS = 16, 30
_LINE_CHARACTERS, _LINE_INCHES = 100, 0.18

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]


class Picture(NamedTuple):
    """`draw` fills a matplotlib Axes. The size is in inches."""

    draw: Callable[[Any], None]
    size: tuple[float, float] = _SIZE


def check_path(flag: str, path: str) -> None:
    if PurePath(path).suffix.lower() not in _FORMATS:
        raise UserError(f"{flag} {path}: the name must end in one of {', '.join(_FORMATS)}.")
    storage.check_file(flag, path)


def render(picture: Picture, kind: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        # Characters that the font lacks are drawn as boxes. A report's tables have the text.
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing|Matplotlib currently does not support")
        figure, data = Figure(picture.size, layout="constrained"), io.BytesIO()
        picture.draw(figure.subplots())
        figure.savefig(data, format=kind, dpi=130)
    return data.getvalue()


def save(picture: Picture, path: str) -> None:
    storage.write_output(path, render(picture, PurePath(path).suffix.lower()[1:]))


def plot(series: Series, x_label: str, y_label: str, *, points: bool = False) -> Picture:
    """A line for each name's (x, y), or with `points` its marks alone."""
    longest = max((len(line) for name in series for line in name.split("\n")), default=0)
    beside = len(series) <= _BESIDE_NAMES and longest <= _BESIDE_CHARACTERS
    names = list(series) if beside else [textwrap.fill(name, _LINE_CHARACTERS) for name in series]
    columns = max(1, _LINE_CHARACTERS // (longest + 8))
    lines = 0 if beside else -(-sum(name.count("\n") + 1 for name in names) // columns)

    def draw(axes: Any) -> None:
        drawn = []
        for number, (x, y) in enumerate(series.values()):
            turn = number // 10 % len(_DASHES)  # There are ten colours.
            marker = _MARKERS[turn] if points or len(x) < 20 else ""
            drawn += axes.plot(x, y, linestyle="" if points else _DASHES[turn], marker=marker, markersize=5)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if beside:
            axes.legend(drawn, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
        else:
            axes.figure.legend(
                drawn, names, loc="outside lower left", ncols=columns, frameon=False, fontsize=8
            )

    return Picture(draw, (_SIZE[0], _SIZE[1] + _LINE_INCHES * lines))


def heat_map(title: str, rows: Sequence[str], columns: Sequence[str], weights: Any) -> Picture:
    def draw(axes: Any) -> None:
        image = axes.imshow(np.asarray(weights), cmap="Blues", vmin=0, aspect="auto")
        axes.figure.colorbar(image, label="attention")
        axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right")
        axes.set_yticks(range(len(rows)), rows, fontsize=8)
        axes.figure.suptitle(title)

    return Picture(draw, (5 + 0.45 * len(columns), 2 + (0.5 if "\n" in rows[0] else 0.2) * len(rows)))
