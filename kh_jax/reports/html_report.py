"""Renders the results of runs or of a sweep as one HTML page, with no scripts or external resources.

A system is one of the configurations that are compared. It has one run for each seed.
"""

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

# `kh-jax report` overwrites an existing file only if this tag marks it as an earlier report.
GENERATOR_META_TAG = '<meta name="generator" content="kh_jax">'
_PLOT_WIDTH_INCHES = 12


def page(
    title: str,
    about: str,
    results: Sequence[Result],
    tables: Sequence[Table],
    advice: tuple[str, str] | None = None,
) -> str:
    """Returns the report's HTML.

    Args:
        about: a sentence on which articles were scored.
        advice: a suggestion to show, as the start of a sentence and the command that ends it.
    """
    trained = by_system([result for result in results if "config" in result])
    # Curves, samples and heat maps are those of each system's first seed.
    first_seeds = {system: runs[0] for system, runs in trained.items()}
    samples = [
        [(system, sample) for sample in result["samples"]]
        for system, result in first_seeds.items()
        if "samples" in result
    ]
    template = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return (
        jinja2.Template(template, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        .render(
            title=title,
            about=about,
            advice=advice,
            tables={kind.title: [table for table in tables if table.title == kind.title] for kind in tables},
            formats=dict(zip(("Markdown", "CSV", "LaTeX"), FORMATS.values(), strict=True)),
            unfinished=[result for result in results if "error" in result],
            samples=list(zip(*samples, strict=True)),
            find_phrase=find_phrase,
            plots={
                "Quality against diversity": list(_quality_plot(trained)),
                "Training": list(_training_plots(first_seeds)),
            },
            differing=list(_setting_rows(first_seeds, differing=True)),
            same=list(_setting_rows(first_seeds, differing=False)),
            attention={
                system: _embedded(plots.heat_map(*result["attention"]), "Attention to the source")
                for system, result in first_seeds.items()
                if "attention" in result
            },
        )
        .lstrip()
    )


def _embedded(picture: plots.Picture, description: str) -> dict[str, str]:
    return {"description": description, "data": base64.b64encode(plots.render(picture, "png")).decode()}


def _plot(series: Any, x_label: str, y_label: str, points: bool = False) -> dict[str, str]:
    picture = plots.plot(series, x_label, y_label, points=points)
    return _embedded(
        picture._replace(size=(_PLOT_WIDTH_INCHES, picture.size[1] - 0.6)), f"{y_label} against {x_label}"
    )


def _quality_plot(systems: dict[str, list[Result]]) -> Iterator[dict[str, str]]:
    """Yields a plot of ROUGE-1 against Distinct-2, if several systems wrote several headlines each.

    It uses the scores at the largest k, the number of headlines for each article.
    """
    points, k = {}, 1
    for system, runs in systems.items():
        scores = [run["scores"] for run in runs if "rouge1" in run.get("scores", {})]
        if scores and (k := ks_of(scores[0])[-1]) > 1:
            points[system] = [
                [statistics.mean(seed[f"{name}@{k}"] for seed in scores)] for name in ("distinct2", "rouge1")
            ]
    if len(points) > 1:
        yield _plot(points, f"Distinct-2 of {k} headlines", f"best ROUGE-1 of {k}", points=True)


def _training_plots(systems: dict[str, Result]) -> Iterator[dict[str, str]]:
    for name in ("loss", "validation_loss", "learning_rate"):
        lines = {
            system: tuple(zip(*result["curves"][name], strict=True))
            for system, result in systems.items()
            if result["curves"][name]
        }
        if lines:
            yield _plot(lines, "step", name.replace("_", " "))


def _setting_rows(systems: dict[str, Result], differing: bool) -> Iterator[tuple[str, str, str]]:
    """Yields (setting, value, systems) rows for the settings that differ between systems, or that do not.

    A setting's name is on its first row only, and its most common value comes last. A system that lacks the
    setting is not listed.
    """
    values: dict[str, dict[str, list[str]]] = {}
    for system, result in systems.items():
        for name, value in result["config"].items():
            values.setdefault(name, {}).setdefault(repr(value), []).append(system)
    for name in sorted(name for name in values if (len(values[name]) > 1) == differing):
        majority = max(values[name].values(), key=len)
        all_have_it = sum(map(len, values[name].values())) == len(systems)
        for index, (value, users) in enumerate(
            sorted(values[name].items(), key=lambda pair: pair[1] is majority)
        ):
            label = "the others" if users is majority and all_have_it and len(users) > 2 else "; ".join(users)
            yield name if index == 0 else "", value, label if len(users) < len(systems) else ""
