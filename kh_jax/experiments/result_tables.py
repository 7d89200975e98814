"""Results as the papers' tables, with the mean and spread over seeds and a test against the baseline."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kh_jax.experiments.table_formats import Cell, Table
from kh_jax.metrics.significance import compare

Result = dict[str, Any]
# Its heading, how to read it from a run's scores, and its decimal places.
Column = tuple[str, Callable[[Any], float | None], int]
_ROUGES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}


def by_system(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result["system"], []).append(result)
    return groups


def ks_of(scores: dict[str, Any]) -> list[int]:
    return sorted({int(name.split("@")[1]) for name in scores if "@" in name})


def result_tables(results: Sequence[Result], baseline: str) -> list[Table]:
    finders = [result for result in results if "tfidf" in result.get("scores", {})]
    writers = [result for result in results if "rouge1" in result.get("scores", {})]
    tables = [_keyphrases(finders, baseline)] if finders else []
    if writers:
        tables += [(_recall if writers[0]["scores"].get("limited") else _best_of_k)(writers, baseline)]
    if names := dict.fromkeys(name for result in writers for name in result["scores"].get("own", ())):
        columns = [_column(name, "own", name, digits=3) for name in names]
        tables += [
            _table(
                "Your metrics",
                "Of each article's first headline, unless they ask for all.",
                columns,
                {},
                writers,
                None,
            )
        ]
    return tables + ([_retrieval(writers)] if writers and "retrieval" in writers[0]["scores"] else [])


def _column(heading: str, *path: str, digits: int = 2) -> Column:
    def read(scores: Any) -> float | None:
        for key in path:
            scores = (scores or {}).get(key)
        return scores

    return heading, read, digits


def _keyphrases(results: list[Result], baseline: str) -> Table:
    scores = results[0]["scores"]
    names = {"em": "EM", "recall": "R"}
    columns = [_column(f"{label}@{k}", f"{name}@{k}") for name, label in names.items() for k in ks_of(scores)]
    note = f"EM counts the {scores['em_rows']} articles whose gold phrase has two to four words."
    return _table("Keyphrases", note, columns, {"TF-IDF": scores["tfidf"]}, results, baseline)


def _best_of_k(results: list[Result], baseline: str) -> Table:
    """A run alone, which has no `baseline` to be compared with, stands beside the untrained ones."""
    ks = ks_of(results[0]["scores"])
    columns = [_column(f"{label} K={k}", f"{name}@{k}") for name, label in _ROUGES.items() for k in ks]
    columns += [_column(f"Distinct-{n} K={k}", f"distinct{n}@{k}", digits=3) for n in (1, 2) for k in ks[1:]]
    sources = {result["scores"]["keyphrases"] for result in results} - {"none"}
    note = "Stemmed F1 of the best of K headlines, as picked by the reference." + _variants(results)
    note += f" Keyphrases: {', '.join(sorted(sources))}." * bool(sources)
    note += " Gold ones leak the answer." * ("gold" in sources)
    scores = results[0]["scores"]
    untrained = {
        label: {f"{name}@1": scores[kind][name]["f1"] for name in _ROUGES}
        for kind, label in (("lead", "LEAD"), ("prefix", "PREFIX"))
        if not baseline and kind in scores
    }
    note += " LEAD is an article's first ten words, and PREFIX its first sentence." * bool(untrained)
    return _table("Headlines", note, columns, untrained, results, baseline)


def _recall(results: list[Result], baseline: str) -> Table:
    scores = results[0]["scores"]
    columns = [_column(label, name, "recall") for name, label in _ROUGES.items()] + [
        _column("Words", "mean_words", digits=1)
    ]
    return _table(
        "Recall",
        _variants(results).lstrip(),
        columns,
        {"PREFIX": scores["prefix"]},
        results,
        baseline,
    )


def _variants(results: list[Result]) -> str:
    """A sentence for each ROUGE variant in the table. If there are several, it names the systems of each."""
    systems: dict[str, dict[str, None]] = {}
    for result in results:
        if variant := result["scores"].get("rouge_variant"):
            systems.setdefault(variant, {})[result["system"]] = None
    if len(systems) == 1:
        return f" {next(iter(systems))}."
    return "".join(f" {', '.join(names)}: {variant}." for variant, names in systems.items())


def _retrieval(results: list[Result]) -> Table:
    scores = results[0]["scores"]
    columns = [
        _column(f"Top {n} K={k}", "retrieval", f"k={k}", f"hit@{n}")
        for n in (1, 3, 5, 10)
        for k in ks_of(scores)
    ]
    human = {"retrieval": {"k=1": scores["retrieval"]["human"]}}
    note = "The percentage of queries whose article BM25 ranks that high, given K headlines of each."
    return _table("Retrieval", note, columns, {"HUMAN": human}, results, None)


def _table(
    title: str,
    note: str,
    columns: list[Column],
    untrained: dict[str, Any],
    results: list[Result],
    baseline: str | None,
) -> Table:
    groups = by_system(results)
    rows: list[list[Cell]] = [[name, "", *_cells(columns, [scores])] for name, scores in untrained.items()]
    rows += [
        [name, len(runs), *_cells(columns, [run["scores"] for run in runs])] for name, runs in groups.items()
    ]
    header = ["System", "Seeds", *(heading for heading, _, _ in columns)]
    if any(len(runs) > 1 for runs in groups.values()):
        note += " ± is the standard deviation over seeds."
    if baseline in groups and len(groups) > 1 and len(groups[baseline][0]["per_article"]) > 1:
        header += ["Difference", "95% interval", "p"]
        note += (
            f" The difference is from {baseline} in {results[0]['compared']}, with a paired bootstrap "
            "interval and t-test over articles, each at its mean over seeds. They do not cover the luck of "
            "a seed."
        )
        each = {name: np.mean([run["per_article"] for run in runs], 0) for name, runs in groups.items()}
        figures = [results[0].get("untrained_per_article") for _ in untrained]
        figures += [each[name] if name != baseline else None for name in groups]
        for row, own in zip(rows, figures, strict=True):
            row += _against(np.asarray(own), each[baseline]) if own is not None else ["", "", ""]
    return Table(title, note, header, rows)


def _cells(columns: list[Column], scores: list[Any]) -> list[Cell]:
    cells: list[Cell] = []
    for _, read, digits in columns:
        values = [value for value in map(read, scores) if value is not None]
        spread = statistics.stdev(values) if len(values) > 1 else None
        cells.append((statistics.mean(values), spread, digits) if values else "")
    return cells


def _against(own: np.ndarray, baseline: np.ndarray) -> list[Cell]:
    found = compare(own, baseline)
    p_value = "<0.001" if found.p_value < 0.001 else (found.p_value, None, 3)
    return [(found.difference, None, 2), f"[{found.low:.2f}, {found.high:.2f}]", p_value]
