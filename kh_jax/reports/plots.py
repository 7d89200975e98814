"""Line plots and heat maps, drawn with matplotlib. Labels may hold users' text, so mathtext is turned off."""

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
# A legend within both limits goes beside the plot. A larger one goes below it.
_MAX_SIDE_LEGEND_NAMES, _MAX_SIDE_LEGEND_CHARACTERS = 16, 30
_LEGEND_LINE_CHARACTERS, _LEGEND_LINE_INCHES = 100, 0.18

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]


class Picture(NamedTuple):
    """A figure that is not rendered yet: a function that draws on a matplotlib Axes, and a size in inches."""

    draw: Callable[[Any], None]
    size: tuple[float, float] = _SIZE


def check_path(flag: str, path: str) -> None:
    if PurePath(path).suffix.lower() not in _FORMATS:
        raise UserError(f"{flag} {path}: the name must end in one of {', '.join(_FORMATS)}.")
    storage.check_output_file(flag, path)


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
    """Plots one line for each named (x, y) series, or with `points` only its markers."""
    longest = max((len(line) for name in series for line in name.split("\n")), default=0)
    beside = len(series) <= _MAX_SIDE_LEGEND_NAMES and longest <= _MAX_SIDE_LEGEND_CHARACTERS
    names = list(series) if beside else [textwrap.fill(name, _LEGEND_LINE_CHARACTERS) for name in series]
    columns = max(1, _LEGEND_LINE_CHARACTERS // (longest + 8))
    legend_lines = 0 if beside else -(-sum(name.count("\n") + 1 for name in names) // columns)

    def draw(axes: Any) -> None:
        artists = []
        for index, (x, y) in enumerate(series.values()):
            style = index // 10 % len(_DASHES)  # Changes each time the ten colours repeat.
            marker = _MARKERS[style] if points or len(x) < 20 else ""
            artists += axes.plot(
                x, y, linestyle="" if points else _DASHES[style], marker=marker, markersize=5
            )
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if beside:
            axes.legend(artists, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
        else:
            axes.figure.legend(
                artists, names, loc="outside lower left", ncols=columns, frameon=False, fontsize=8
            )

    return Picture(draw, (_SIZE[0], _SIZE[1] + _LEGEND_LINE_INCHES * legend_lines))


def heat_map(title: str, rows: Sequence[str], columns: Sequence[str], weights: Any) -> Picture:
    def draw(axes: Any) -> None:
        image = axes.imshow(np.asarray(weights), cmap="Blues", vmin=0, aspect="auto")
        axes.figure.colorbar(image, label="attention")
        axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right")
        axes.set_yticks(range(len(rows)), rows, fontsize=8)
        axes.figure.suptitle(title)

    return Picture(draw, (5 + 0.45 * len(columns), 2 + (0.5 if "\n" in rows[0] else 0.2) * len(rows)))
