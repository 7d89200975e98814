"""Builds the results and tables for a report on one run, or on several runs outside a sweep.

A result includes the keys of `EvaluationResult.details`. Of these, "scored" describes the articles that were
scored, and "compared" names the score that significance tests use by default.
"""

import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import Any

from kh_jax import storage
from kh_jax.config.bindings import to_bindings
from kh_jax.config.sweeps import baselines_of
from kh_jax.data.dataset import Split
from kh_jax.devices import process
from kh_jax.errors import UserError
from kh_jax.evaluation import training_curves
from kh_jax.evaluation.evaluator import evaluate_model
from kh_jax.evaluation.held_out import without_training_articles
from kh_jax.inference.saved_model import read_model
from kh_jax.reports.comparisons import ComparisonSpec, Result, testable_scores
from kh_jax.reports.result_tables import result_tables
from kh_jax.reports.table_formats import Table
from kh_jax.training.run_folder import Run, read_evaluations, read_run

_OUTPUTS_PER_ARTICLE = 5
_EVALUATION_LABEL = "{split} of {corpus}, step {step}, keyphrases: {keyphrases}"


class RunReport:
    """A report on the runs in `folders`, with one entry in `results` for each.

    Runs that differ only in their seed form one system, which is named after the first of them. `baseline`,
    `metric` and `by` are the flags of `kh-jax report`.
    """

    def __init__(
        self,
        folders: Sequence[Any],
        imports: Collection[str],
        baseline: str = "",
        metric: str = "",
        by: str = "",
    ) -> None:
        self._folders, self._imports = folders, imports
        runs, names = [read_run(folder, imports) for folder in folders], [folder.name for folder in folders]
        if len(set(names)) < len(names):
            names = list(map(str, folders))
        if len(set(names)) < len(names):
            raise UserError("The same run is given twice.")
        systems = _system_names(runs, names)
        self.results = [
            training_curves.training_summary(system, run.config, folder) | {"run": name}
            for system, run, folder, name in zip(systems, runs, folders, names, strict=True)
        ]
        system_of = dict(zip(map(str, folders), systems, strict=True)) | dict(
            zip(names, systems, strict=True)
        )
        rows = [{"name": system, "variant": system, "point": ""} for system in dict.fromkeys(systems)]
        baseline = (
            system_of.get(str(storage.path(baseline)), system_of.get(baseline, baseline)) if baseline else ""
        )
        self._spec = ComparisonSpec(baselines_of(rows, baseline), metric, by, of_checkpoints=True)

    def evaluate_tables(self, split: Split) -> tuple[list[Table], str]:
        """Evaluates each run on the split's articles that none of them was trained on.

        Returns the tables, and a sentence on which articles were scored. The table of a single run also shows
        the baselines that need no training.
        """
        split = without_training_articles(split, *map(str, self._folders))
        process.start()
        for result, folder in zip(self.results, self._folders, strict=True):
            saved = read_model(folder, imports=self._imports)
            evaluation = evaluate_model(
                saved, split, _OUTPUTS_PER_ARTICLE, imports=self._imports, heat_map=True
            )
            result |= {"scores": evaluation.scores, **evaluation.details}
        description = f"Scores are for {len(split.records):,} {split.name} articles of {split.data.name}."
        return result_tables(self.results, self._spec, untrained=len(self.results) == 1), description

    def _with_requested_metric(self, evaluations: list[Result]) -> list[Result]:
        """Returns the evaluations that have per-article values of the requested metric.

        If none has, it returns the last one, so that the error raised later can list the available scores.
        """
        detailed = [result for result in evaluations if "scored" in result]
        if evaluations and not detailed:
            raise UserError("The stored evaluations lack each article's scores. Run `kh-jax evaluate` again.")
        return [
            result
            for result in detailed
            if (self._spec.metric or result["compared"]) in testable_scores(result)
        ] or detailed[-1:]

    def stored_tables(self) -> tuple[list[Table], str]:
        """Returns the tables of the evaluations that `kh-jax evaluate` stored, and a sentence about them.

        Each evaluation gets its own tables, since they can differ in articles, outputs per article and length
        limit. With several runs, only evaluations that all of them have are shown.
        """
        stored = [list(map(_as_result, read_evaluations(folder))) for folder in self._folders]
        if self._spec.metric or self._spec.by:
            stored = list(map(self._with_requested_metric, stored))
        tables: list[Table] = []
        if len(stored) == 1:
            for result in stored[0]:
                self.results[0] |= {"samples": result["samples"]} if result.get("samples") else {}
                tables += result_tables([result], self._spec, untrained=True)
        else:
            by_setup = [_latest_by_setup(evaluations) for evaluations in stored]
            for setup in (setup for setup in by_setup[0] if all(setup in setups for setups in by_setup)):
                for result, run_setups in zip(self.results, by_setup, strict=True):
                    result |= {key: value for key, value in run_setups[setup].items() if key != "system"}
                scores = self.results[0]["scores"]
                note = " Scores are for {articles:,} {split} articles of {corpus}.".format(**scores)
                note += f" Steps: {', '.join(str(result['scores']['step']) for result in self.results)}."
                tables += [
                    table._replace(note=table.note + note)
                    for table in result_tables(self.results, self._spec)
                ]
        if tables:
            return tables, "Scores are those of the stored evaluations."
        description = (
            "The run has no scores yet." if len(stored) == 1 else "These runs have no evaluation in common."
        )
        return [], description


def _as_result(evaluation: dict[str, Any]) -> Result:
    scores = {name: value for name, value in evaluation.items() if name != "details"}
    system = _EVALUATION_LABEL.format(**scores) + (", averaged" if scores["averaged"] else "")
    return {"system": system, "scores": scores, **evaluation["details"]}


def _latest_by_setup(evaluations: Sequence[Result]) -> dict[tuple, Result]:
    """Keys a run's evaluations by their setup, and keeps the one of the latest step for each key.

    Evaluations with the same key can be compared. Gold keyphrases leak the answer, so their use is in the
    key. "averaged" is the number of checkpoints whose weights were averaged, or None.
    """
    return {
        (
            result["scored"]["digest"],
            result["compared"],
            result["scores"].get("rouge_variant"),
            result["scores"]["averaged"],
            result["scores"]["keyphrases"] == "gold",
        ): result
        for result in sorted(evaluations, key=lambda result: result["scores"]["step"])
        if "scored" in result
    }


def _system_names(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    """Returns each run's system: the name of the first run that has the same config and data, seed aside.

    A run that also repeats an earlier run's seed is not an independent sample, so it is a system of its own.
    """
    first_names: dict[str, str] = {}
    seen, systems = set(), []
    for run, name in zip(runs, names, strict=True):
        unseeded = dataclasses.replace(run.config, training=dataclasses.replace(run.config.training, seed=0))
        recipe = json.dumps([to_bindings(unseeded), run.data], default=repr, sort_keys=True)
        is_copy = (recipe, run.config.training.seed) in seen
        seen.add((recipe, run.config.training.seed))
        systems.append(name if is_copy else first_names.setdefault(recipe, name))
    return systems
