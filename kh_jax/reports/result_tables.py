"""Builds result tables in the layouts of Liu et al. (2020) and Tan et al. (2017).

Each system gets a row with its mean and standard deviation over seeds, and a test against its baseline.

A result is a dict that describes one run. Its less obvious keys are:

- "compared": the name of the score that is tested by default.
- "values": the values of the tuned settings.
- "per_block": the custom metrics' scores on subsets of the articles, for significance tests.
- "own", within "scores": the scores of the user's custom metrics.
- "limited", within "scores": whether ROUGE was computed with a length limit, so that recall is reported.
"""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kh_jax.errors import UserError
from kh_jax.evaluation.article_scores import flat_scores
from kh_jax.metrics.retrieval import DEFAULT_NS
from kh_jax.metrics.significance import Comparison
from kh_jax.reports import comparisons
from kh_jax.reports.comparisons import ComparisonSpec, Result, SystemScores
from kh_jax.reports.table_formats import Cell, Table
from kh_jax.sweeps.tuning import Search, describe, score_of

# A column's heading, a function that reads its value from a run's scores, and its number of decimal places.
Column = tuple[str, Callable[[Any], float | None], int]
_ROUGE_LABELS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}


def by_system(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result["system"], []).append(result)
    return groups


def ks_of(scores: dict[str, Any]) -> list[int]:
    """Returns the values of K in the names of these scores, such as 3 for "rouge1@3"."""
    return sorted({int(name.split("@")[1]) for name in scores if "@" in name})


def result_tables(
    results: Sequence[Result], spec: ComparisonSpec | None = None, untrained: bool = False
) -> list[Table]:
    """Returns every table that the results have scores for.

    With `untrained`, the headline table also has the LEAD and PREFIX baselines, which copy from the article.
    """
    spec = spec or ComparisonSpec({})
    keyphrase_results = [result for result in results if "tfidf" in result.get("scores", {})]
    headline_results = [result for result in results if "rouge1" in result.get("scores", {})]
    # `spec.metric` scores either keyphrases or headlines. If there is a table of each kind, the table that it
    # does not apply to is tested on its default metric.
    is_keyphrase_metric = spec.metric.startswith(("em@", "recall@"))
    other_spec = dataclasses.replace(spec, metric="") if keyphrase_results and headline_results else spec
    keyphrase_spec, headline_spec = (spec, other_spec) if is_keyphrase_metric else (other_spec, spec)
    tables = [_keyphrase_table(keyphrase_results, keyphrase_spec)] if keyphrase_results else []
    if headline_results and headline_results[0]["scores"].get("limited"):
        tables.append(_recall_table(headline_results, headline_spec))
    elif headline_results:
        tables.append(_best_of_k_table(headline_results, headline_spec, untrained))
    if spec.by:
        tables += [
            _group_table(group, group_spec)
            for group, group_spec in ((keyphrase_results, keyphrase_spec), (headline_results, headline_spec))
            if group
        ]
    if names := dict.fromkeys(
        name for result in headline_results for name in result["scores"].get("own", ())
    ):
        columns = [_column(name, "own", name, digits=3) for name in names]
        note = "A metric scores each article's first headline, unless it takes the argument named headlines."
        tables.append(_table("Your metrics", note, columns, {}, headline_results, None))
    return tables + (
        [_retrieval_table(headline_results)]
        if headline_results and "retrieval" in headline_results[0]["scores"]
        else []
    )


def _column(heading: str, *path: str, digits: int = 2) -> Column:
    def read(scores: Any) -> float | None:
        for key in path:
            scores = (scores or {}).get(key)
        return scores

    return heading, read, digits


def _keyphrase_table(results: list[Result], spec: ComparisonSpec) -> Table:
    scores = results[0]["scores"]
    names = {"em": "EM", "recall": "R"}
    columns = [_column(f"{label}@{k}", f"{name}@{k}") for name, label in names.items() for k in ks_of(scores)]
    note = f"EM counts the {scores['em_rows']} articles whose gold phrase has two to four words."
    return _table("Keyphrases", note, columns, {"TF-IDF": scores["tfidf"]}, results, spec)


def _best_of_k_table(results: list[Result], spec: ComparisonSpec, with_untrained: bool) -> Table:
    ks = ks_of(results[0]["scores"])
    columns = [_column(f"{label} K={k}", f"{name}@{k}") for name, label in _ROUGE_LABELS.items() for k in ks]
    columns += [_column(f"Distinct-{n} K={k}", f"distinct{n}@{k}", digits=3) for n in (1, 2) for k in ks[1:]]
    sources = {result["scores"]["keyphrases"] for result in results} - {"none"}
    note = "Stemmed F1 of the best of K headlines, as picked by the reference." + _rouge_variant_note(results)
    note += f" Keyphrases: {', '.join(sorted(sources))}." if sources else ""
    note += " Gold keyphrases reveal part of the reference headline." if "gold" in sources else ""
    scores = results[0]["scores"]
    untrained = {
        label: {f"{name}@1": scores[kind][name]["f1"] for name in _ROUGE_LABELS}
        for kind, label in (("lead", "LEAD"), ("prefix", "PREFIX"))
        if with_untrained and kind in scores
    }
    note += " LEAD is an article's first ten words, and PREFIX its first sentence." if untrained else ""
    return _table("Headlines", note, columns, untrained, results, spec)


def _recall_table(results: list[Result], spec: ComparisonSpec) -> Table:
    columns = [
        *(_column(label, name, "recall") for name, label in _ROUGE_LABELS.items()),
        _column("Words", "mean_words", digits=1),
    ]
    untrained = {"PREFIX": results[0]["scores"]["prefix"]}
    return _table("Recall", _rouge_variant_note(results).lstrip(), columns, untrained, results, spec)


def _rouge_variant_note(results: list[Result]) -> str:
    """Returns a sentence for each ROUGE variant in the table. With several, each names its systems."""
    systems: dict[str, dict[str, None]] = {}
    for result in results:
        if variant := result["scores"].get("rouge_variant"):
            systems.setdefault(variant, {})[result["system"]] = None
    if len(systems) == 1:
        return f" {next(iter(systems))}."
    return "".join(f" {', '.join(names)}: {variant}." for variant, names in systems.items())


def _retrieval_table(results: list[Result]) -> Table:
    scores = results[0]["scores"]
    columns = [
        _column(f"Top {n} K={k}", "retrieval", f"k={k}", f"hit@{n}")
        for n in DEFAULT_NS
        for k in ks_of(scores)
    ]
    human = {"retrieval": {"k=1": scores["retrieval"]["human"]}}
    note = "The percentage of queries whose article is in BM25's top N, with K headlines indexed per article."
    return _table("Retrieval", note, columns, {"HUMAN": human}, results, None)


def _table(
    title: str,
    note: str,
    columns: list[Column],
    untrained: dict[str, Any],
    results: list[Result],
    spec: ComparisonSpec | None,
) -> Table:
    """Builds a table with one row for each system.

    `untrained` holds the scores of baselines that need no training, by name. With a `spec`, each row is also
    tested against its baseline. `spec.of_checkpoints` says that the test is about these particular
    checkpoints and not about how they were trained, so that one seed of each is enough.
    """
    groups = by_system(results)
    if spec and spec.metric:
        metric = spec.metric
        comparisons.system_scores(groups, metric)  # Raises if no system has this metric.
        columns = [*columns, (metric, lambda scores: flat_scores(scores).get(metric), _digits(metric))]
    rows: list[list[Cell]] = [[name, "", *_cells(columns, [scores])] for name, scores in untrained.items()]
    rows += [
        [name, len(runs), *_cells(columns, [run["scores"] for run in runs])] for name, runs in groups.items()
    ]
    header = ["System", "Seeds", *(heading for heading, _, _ in columns)]
    if any(len(runs) > 1 for runs in groups.values()):
        note += " ± is the standard deviation over seeds."
    if spec and spec.baselines:
        metric, baselines = spec.metric or results[0]["compared"], dict(spec.baselines)
        samples = comparisons.system_scores(groups, metric)
        values = results[0].get("untrained_per_article", {}).get(metric)
        # The untrained rows are tested only if all systems share one baseline.
        if values and len(set(baselines.values())) == 1:
            samples |= dict.fromkeys(untrained, SystemScores(np.array([values], float)))
            baselines |= dict.fromkeys(untrained, next(iter(baselines.values())))
        if tests := comparisons.compare_to_baselines(samples, baselines, of_checkpoints=spec.of_checkpoints):
            header += comparisons.HEADER
            note += comparisons.method_note(samples, baselines, metric, list(tests.values()))
            for row in rows:
                row += comparisons.cells(tests.get(str(row[0])), _digits(metric))
    if spec and any(result.get("values") for result in results):
        header.append("Chosen")
        for row in rows:
            row.append(describe(groups[str(row[0])][0]["values"]) if row[0] in groups else "")
    return Table(title, note, header, rows)


def _digits(metric: str) -> int:
    return 3 if metric.startswith(("distinct", "own.")) else 2


def _group_table(results: list[Result], spec: ComparisonSpec) -> Table:
    metric = spec.metric or results[0]["compared"]
    samples = comparisons.system_scores(by_system(results), metric)
    if any(metric in result.get("per_block", {}) for result in results):
        raise UserError(f"{metric} has no value for single articles, so it cannot be split by {spec.by}.")
    groups, digits = comparisons.groups_of(results, spec.by), _digits(metric)
    rows: list[list[Cell]] = []
    tests: list[Comparison] = []
    for label, articles in groups.items():
        group_samples = {name: sample.select(articles) for name, sample in samples.items()}
        group_tests = comparisons.compare_to_baselines(
            group_samples, spec.baselines, len(groups), spec.of_checkpoints
        )
        tests += group_tests.values()
        for name, sample in group_samples.items():
            means = [float(np.nanmean(seed)) for seed in sample.values if np.isfinite(seed).any()]
            test = comparisons.cells(group_tests.get(name), digits) if spec.baselines else []
            rows.append([name, label, int(articles.sum()), _mean_cell(means, digits), *test])
    heading = "Words" if spec.by == "length" else spec.by
    header = ["System", heading, "Articles", metric, *(comparisons.HEADER if spec.baselines else [])]
    note = f"The mean of {metric} over each group's articles."
    note += comparisons.method_note(samples, spec.baselines, metric, tests) if tests else ""
    return Table(f"By {spec.by}", note, header, rows)


def trial_tables(trials: Sequence[Result], searches: Mapping[str, Search], metric: str) -> list[Table]:
    """Returns a table of each tuning trial's latest validation score, or [] without tuning.

    Successive halving scores a trial several times, each after a larger fraction of the training steps.
    """
    rows: list[list[Cell]] = []
    for trial in {(result["system"], describe(result["values"])): result for result in trials}.values():
        winner = searches[trial["system"]].winner
        score: Cell = "diverged" if trial.get("diverged") else ""
        if np.isfinite(value := score_of(trial, metric)):
            score = value, None, _digits(metric)
        is_chosen = winner and winner["values"] == trial["values"]
        steps = f"{trial['fraction']:.0%}"
        rows.append([trial["system"], describe(trial["values"]), steps, score, "yes" if is_chosen else ""])
    name = metric or next((trial["compared"] for trial in trials if "scores" in trial), "Score")
    note = "Scores are on the validation split, after the share of training that Steps shows."
    return [Table("Trials", note, ["System", "Values", "Steps", name, "Chosen"], rows)] if rows else []


def _cells(columns: list[Column], scores: list[Any]) -> list[Cell]:
    return [
        _mean_cell([x for x in map(read, scores) if x is not None], digits) for _, read, digits in columns
    ]


def _mean_cell(values: list[float], digits: int) -> Cell:
    spread = statistics.stdev(values) if len(values) > 1 else None
    return (statistics.mean(values), spread, digits) if values else ""
