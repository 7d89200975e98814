"""Results as the papers' tables, with the mean and spread over seeds and a test against the baseline."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kh_jax.errors import UserError
from kh_jax.evaluation.article_scores import flat_scores
from kh_jax.metrics.significance import Comparison
from kh_jax.reports import comparisons
from kh_jax.reports.comparisons import Question, Result, Sample
from kh_jax.reports.table_formats import Cell, Table
from kh_jax.sweeps.tuning import Search, describe, score_of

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


def result_tables(
    results: Sequence[Result], question: Question | None = None, untrained: bool = False
) -> list[Table]:
    """With `untrained`, the headlines' table also has the baselines that copy from the article."""
    question = question or Question({})
    finders = [result for result in results if "tfidf" in result.get("scores", {})]
    writers = [result for result in results if "rouge1" in result.get("scores", {})]
    # A metric is of keyphrases or of headlines. In a sweep that has both, the other table keeps its own.
    is_of_finders = question.metric.startswith(("em@", "recall@"))
    usual = dataclasses.replace(question, metric="") if finders and writers else question
    of_finders, of_writers = (question, usual) if is_of_finders else (usual, question)
    tables = [_keyphrases(finders, of_finders)] if finders else []
    if writers and writers[0]["scores"].get("limited"):
        tables.append(_recall(writers, of_writers))
    elif writers:
        tables.append(_best_of_k(writers, of_writers, untrained))
    if question.by:
        tables += [
            _by_group(each, asked) for each, asked in ((finders, of_finders), (writers, of_writers)) if each
        ]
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


def _keyphrases(results: list[Result], question: Question) -> Table:
    scores = results[0]["scores"]
    names = {"em": "EM", "recall": "R"}
    columns = [_column(f"{label}@{k}", f"{name}@{k}") for name, label in names.items() for k in ks_of(scores)]
    note = f"EM counts the {scores['em_rows']} articles whose gold phrase has two to four words."
    return _table("Keyphrases", note, columns, {"TF-IDF": scores["tfidf"]}, results, question)


def _best_of_k(results: list[Result], question: Question, with_untrained: bool) -> Table:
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
        if with_untrained and kind in scores
    }
    note += " LEAD is an article's first ten words, and PREFIX its first sentence." * bool(untrained)
    return _table("Headlines", note, columns, untrained, results, question)


def _recall(results: list[Result], question: Question) -> Table:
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
        question,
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
    question: Question | None,
) -> Table:
    """`untrained` holds the scores of systems that have no training. With a `question`, rows are tested."""
    groups = by_system(results)
    if question and question.metric:
        metric = question.metric
        comparisons.samples_of(groups, metric)  # It names the scores that there are.
        columns = [*columns, (metric, lambda scores: flat_scores(scores).get(metric), _digits(metric))]
    rows: list[list[Cell]] = [[name, "", *_cells(columns, [scores])] for name, scores in untrained.items()]
    rows += [
        [name, len(runs), *_cells(columns, [run["scores"] for run in runs])] for name, runs in groups.items()
    ]
    header = ["System", "Seeds", *(heading for heading, _, _ in columns)]
    if any(len(runs) > 1 for runs in groups.values()):
        note += " ± is the standard deviation over seeds."
    if question and question.baselines:
        metric, baselines = question.metric or results[0]["compared"], dict(question.baselines)
        samples = comparisons.samples_of(groups, metric)
        if values := results[0].get("untrained_per_article", {}).get(metric):
            for name in untrained if len(set(baselines.values())) == 1 else ():
                samples[name], baselines[name] = (
                    Sample(np.array([values], float)),
                    next(iter(baselines.values())),
                )
        if found := comparisons.tested(samples, baselines, of_checkpoints=question.of_checkpoints):
            header += comparisons.HEADER
            note += comparisons.method(samples, baselines, metric, list(found.values()))
            for row in rows:
                row += comparisons.cells(found.get(str(row[0])), _digits(metric))
    if question and any(result.get("values") for result in results):
        header.append("Chosen")
        for row in rows:
            row.append(describe(groups[str(row[0])][0]["values"]) if row[0] in groups else "")
    return Table(title, note, header, rows)


def _digits(metric: str) -> int:
    return 3 if metric.startswith(("distinct", "own.")) else 2


def _by_group(results: list[Result], question: Question) -> Table:
    metric = question.metric or results[0]["compared"]
    samples = comparisons.samples_of(by_system(results), metric)
    if any(metric in result.get("per_block", {}) for result in results):
        raise UserError(f"{metric} has no value for single articles, so it cannot be split by {question.by}.")
    groups, digits = comparisons.groups_of(results, question.by), _digits(metric)
    rows: list[list[Cell]] = []
    tests: list[Comparison] = []
    for label, articles in groups.items():
        of_group = {name: sample.of(articles) for name, sample in samples.items()}
        found = comparisons.tested(of_group, question.baselines, len(groups), question.of_checkpoints)
        tests += found.values()
        for name, sample in of_group.items():
            means = [float(np.nanmean(seed)) for seed in sample.values if np.isfinite(seed).any()]
            test = comparisons.cells(found.get(name), digits) if question.baselines else []
            rows.append([name, label, int(articles.sum()), _mean(means, digits), *test])
    heading = "Words" if question.by == "length" else question.by
    header = ["System", heading, "Articles", metric, *(comparisons.HEADER if question.baselines else [])]
    note = f"The mean of {metric} over each group's articles."
    note += comparisons.method(samples, question.baselines, metric, tests) if tests else ""
    return Table(f"By {question.by}", note, header, rows)


def trial_tables(trials: Sequence[Result], searches: Mapping[str, Search], metric: str) -> list[Table]:
    """Each trial's validation score at the last stage that it reached. It is empty without tuning."""
    rows: list[list[Cell]] = []
    for trial in {(each["system"], describe(each["values"])): each for each in trials}.values():
        winner = searches[trial["system"]].winner
        score: Cell = "diverged" if trial.get("diverged") else ""
        if np.isfinite(value := score_of(trial, metric)):
            score = value, None, _digits(metric)
        is_chosen = winner and winner["values"] == trial["values"]
        steps = f"{trial['fraction']:.0%}"
        rows.append([trial["system"], describe(trial["values"]), steps, score, "yes" if is_chosen else ""])
    name = metric or next((trial["compared"] for trial in trials if "scores" in trial), "Score")
    note = "Scores are on the validation split, after this share of the steps."
    return [Table("Trials", note, ["System", "Values", "Steps", name, "Chosen"], rows)] if rows else []


def _cells(columns: list[Column], scores: list[Any]) -> list[Cell]:
    return [_mean([x for x in map(read, scores) if x is not None], digits) for _, read, digits in columns]


def _mean(values: list[float], digits: int) -> Cell:
    spread = statistics.stdev(values) if len(values) > 1 else None
    return (statistics.mean(values), spread, digits) if values else ""
