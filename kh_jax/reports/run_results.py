"""The results of runs that were in no sweep, for a report on one or a comparison of several."""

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
from kh_jax.evaluation.held_out import unseen_by
from kh_jax.inference.saved_model import read_model
from kh_jax.reports.comparisons import Question, Result, testable
from kh_jax.reports.result_tables import result_tables
from kh_jax.reports.table_formats import Table
from kh_jax.training.run_folder import Run, read_evaluations, read_run

_K = 5
_LABEL = "{split} of {corpus}, step {step}, keyphrases: {keyphrases}"


class RunReport:
    """`results` has one for each run. Runs that differ only in their seed are one system, which is named
    after the first of them. `baseline`, `metric` and `by` are those of `kh-jax report`."""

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
        systems = _systems(runs, names)
        self.results = [
            training_curves.described(system, run.config, folder) | {"run": name}
            for system, run, folder, name in zip(systems, runs, folders, names, strict=True)
        ]
        named = dict(zip(map(str, folders), systems, strict=True)) | dict(zip(names, systems, strict=True))
        rows = [{"name": system, "variant": system, "point": ""} for system in dict.fromkeys(systems)]
        baseline = named.get(str(storage.path(baseline)), named.get(baseline, baseline)) if baseline else ""
        self._question = Question(baselines_of(rows, baseline), metric, by, of_checkpoints=True)

    def scored_on(self, split: Split) -> tuple[list[Table], str]:
        """Scores each run now, on the articles that none was trained on. Gives the tables, and what they are
        of."""
        split = unseen_by(split, *map(str, self._folders))
        process.start()
        for result, folder in zip(self.results, self._folders, strict=True):
            saved = read_model(folder, imports=self._imports)
            found = evaluate_model(saved, split, _K, imports=self._imports, heat_map=True)
            result |= {"scores": found.scores, **found.details}
        about = f"Scores are for {len(split.records):,} {split.name} articles of {split.data.name}."
        return result_tables(self.results, self._question, untrained=len(self.results) == 1), about

    def _answering(self, evaluations: list[Result]) -> list[Result]:
        """Those that have each article's value of the score that is asked for. If none has, the last one is
        kept, so that the error lists the scores that there are."""
        detailed = [each for each in evaluations if "scored" in each]
        if evaluations and not detailed:
            raise UserError("The stored evaluations lack each article's scores. Run `kh-jax evaluate` again.")
        return [
            each for each in detailed if (self._question.metric or each["compared"]) in testable(each)
        ] or detailed[-1:]

    def as_stored(self) -> tuple[list[Table], str]:
        """The same from what `evaluate` stored. Each evaluation has tables of its own, since their articles,
        Ks and limits differ. Of several runs, only evaluations that all of them have are shown."""
        stored = [list(map(_as_result, read_evaluations(folder))) for folder in self._folders]
        if self._question.metric or self._question.by:
            stored = list(map(self._answering, stored))
        tables: list[Table] = []
        if len(stored) == 1:
            for each in stored[0]:
                self.results[0] |= {"samples": each["samples"]} if each.get("samples") else {}
                tables += result_tables([each], self._question, untrained=True)
        else:
            by_kind = [_by_kind(evaluations) for evaluations in stored]
            for kind in (kind for kind in by_kind[0] if all(kind in each for each in by_kind)):
                for result, of_run in zip(self.results, by_kind, strict=True):
                    result |= {key: value for key, value in of_run[kind].items() if key != "system"}
                scores = self.results[0]["scores"]
                note = " Scores are for {articles:,} {split} articles of {corpus}.".format(**scores)
                note += f" Steps: {', '.join(str(result['scores']['step']) for result in self.results)}."
                tables += [
                    t._replace(note=t.note + note) for t in result_tables(self.results, self._question)
                ]
        if tables:
            return tables, "Scores are those of the stored evaluations."
        return [], "The run has no scores yet." if len(
            stored
        ) == 1 else "These runs have no evaluation in common."


def _as_result(evaluation: dict[str, Any]) -> Result:
    scores = {name: value for name, value in evaluation.items() if name != "details"}
    system = _LABEL.format(**scores) + (", averaged" if scores["averaged"] else "")
    return {"system": system, "scores": scores, **evaluation["details"]}


def _by_kind(evaluations: Sequence[Result]) -> dict[tuple, Result]:
    """Evaluations of one kind can be compared. Gold keyphrases leak the answer, so they are a kind apart. Of
    a run's several, that of its latest step counts."""
    return {
        (
            each["scored"]["digest"],
            each["compared"],
            scores.get("rouge_variant"),
            scores["averaged"],
            scores["keyphrases"] == "gold",
        ): each
        for each in sorted(evaluations, key=lambda each: each["scores"]["step"])
        if "scored" in each and (scores := each["scores"])
    }


def _systems(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    firsts: dict[str, str] = {}
    seen, systems = set(), []
    for run, name in zip(runs, names, strict=True):
        unseeded = dataclasses.replace(run.config, training=dataclasses.replace(run.config.training, seed=0))
        recipe = json.dumps([to_bindings(unseeded), run.data], default=repr, sort_keys=True)
        is_copy = (recipe, run.config.training.seed) in seen
        seen.add((recipe, run.config.training.seed))
        systems.append(name if is_copy else firsts.setdefault(recipe, name))
    return systems
