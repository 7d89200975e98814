"""One HTML page, with no script and no outside resource, for the results of a run or a sweep."""

import base64
import importlib.resources
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from kh_jax.reports import plots
from kh_jax.reports.comparisons import Result
from kh_jax.reports.result_tables import by_system, ks_of
from kh_jax.reports.table_formats import FORMATS, Table
from kh_jax.text.words import find_phrase

GENERATOR = '<meta name="generator" content="kh_jax">'
_INCHES = 12


def page(
    title: str,
    about: str,
    results: Sequence[Result],
    tables: Sequence[Table],
    advice: tuple[str, str] | None = None,
) -> str:
    """`advice` is the start of a sentence, and the command that ends it."""
    trained = by_system([result for result in results if "config" in result])
    # Curves, samples and heat maps are those of each system's first seed.
    firsts = {system: runs[0] for system, runs in trained.items()}
    samples = [[(system, each) for each in r["samples"]] for system, r in firsts.items() if "samples" in r]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return (
        environment.from_string(template)
        .render(
            title=title,
            about=about,
            advice=advice,
            tables={kind.title: [table for table in tables if table.title == kind.title] for kind in tables},
            formats=dict(zip(("Markdown", "CSV", "LaTeX"), FORMATS.values(), strict=True)),
            unfinished=[result for result in results if "error" in result],
            samples=list(zip(*samples, strict=True)),
            find_phrase=find_phrase,
            plots={"Quality against diversity": list(_quality(trained)), "Training": list(_curves(firsts))},
            differing=list(_settings(firsts, differing=True)),
            same=list(_settings(firsts, differing=False)),
            attention={
                system: _picture(plots.heat_map(*result["attention"]), "Attention to the source")
                for system, result in firsts.items()
                if "attention" in result
            },
        )
        .lstrip()
    )


def _picture(picture: plots.Picture, description: str) -> dict[str, str]:
    return {"description": description, "data": base64.b64encode(plots.render(picture, "png")).decode()}


def _plot(series: Any, x_label: str, y_label: str, points: bool = False) -> dict[str, str]:
    picture = plots.plot(series, x_label, y_label, points=points)
    return _picture(picture._replace(size=(_INCHES, picture.size[1] - 0.6)), f"{y_label} against {x_label}")


def _quality(systems: dict[str, list[Result]]) -> Iterator[dict[str, str]]:
    points, k = {}, 1
    for system, runs in systems.items():
        scores = [run["scores"] for run in runs if "rouge1" in run.get("scores", {})]
        if scores and (k := ks_of(scores[0])[-1]) > 1:
            points[system] = [
                [statistics.mean(each[f"{name}@{k}"] for each in scores)] for name in ("distinct2", "rouge1")
            ]
    if len(points) > 1:
        yield _plot(points, f"Distinct-2 of {k} headlines", f"best ROUGE-1 of {k}", points=True)


def _curves(systems: dict[str, Result]) -> Iterator[dict[str, str]]:
    for name in ("loss", "validation_loss", "learning_rate"):
        lines = {
            s: tuple(zip(*r["curves"][name], strict=True)) for s, r in systems.items() if r["curves"][name]
        }
        if lines:
            yield _plot(lines, "step", name.replace("_", " "))


def _settings(systems: dict[str, Result], differing: bool) -> Iterator[tuple[str, str, str]]:
    """Each setting's values, with the systems that have them. Those that lack the setting are left out."""
    values: dict[str, dict[str, list[str]]] = {}
    for system, result in systems.items():
        for name, value in result["config"].items():
            values.setdefault(name, {}).setdefault(repr(value), []).append(system)
    for name in sorted(name for name in values if (len(values[name]) > 1) == differing):
        most = max(values[name].values(), key=len)
        everyone = sum(map(len, values[name].values())) == len(systems)
        for place, (value, who) in enumerate(sorted(values[name].items(), key=lambda pair: pair[1] is most)):
            label = "the others" if who is most and everyone and len(who) > 2 else "; ".join(who)
            yield name * (place == 0), value, label * (len(who) < len(systems))
