"""Reads and writes a sweep's folder.

A system is one of the configurations that the sweep compares. A row is the sweep's unit of work: it trains
one run of a system, such as one seed, and scores that run on one split with one choice of decoding settings.

If a system is tuned, each choice of values for its tuned settings is a candidate. Tuning is by successive
halving: each stage trains the remaining candidates for a larger fraction of their steps, and keeps the best.
A trial is a row that scores a candidate on the validation split at the end of a stage.

`sweep.json` lists the systems and their rows, `runs/` holds the training runs, and `results/` holds a JSON
file of scores for each row.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from kh_jax import storage
from kh_jax.config.sweep_plan import Candidate, Plan, Row
from kh_jax.errors import UserError
from kh_jax.storage import migrations
from kh_jax.storage.file_names import RUN_MANIFEST
from kh_jax.sweeps.tuning import Json, Search, is_decided, search

MANIFEST = "sweep.json"
NOT_RUN = "It has not run yet."


class Contents(NamedTuple):
    """Everything that a sweep's folder records.

    A row or trial that is not finished has a result with an "error" and no "scores".

    Attributes:
        manifest: the contents of `sweep.json`.
        results: the result of each row that is reported, which excludes the trials.
        trials: the result of each tuning trial that can run now or has run.
        searches: the state of each system's hyperparameter search, by the system's name.
    """

    manifest: Json
    results: list[Json]
    trials: list[Json]
    searches: dict[str, Search]


def manifest_of(plan: Plan) -> Json:
    """Returns the part of `sweep.json` that describes the plan's systems and how they are compared.

    A row's "fraction" is the fraction of its run's steps after which it is scored. "prefers_low" says whether
    the lowest value of "metric" is best.
    """

    def entries(rows: tuple[Row, ...]) -> list[Json]:
        return [{"name": row.name, "run": row.run, "fraction": row.fraction} for row in rows]

    def candidate(choice: Candidate) -> Json:
        values = {name: repr(value) for name, value in choice.values.items()}
        return {"values": values, "trials": entries(choice.trials), "rows": entries(choice.rows)}

    names = ("title", "split", "baseline", "metric", "prefers_low")
    systems = [
        vars(system) | {"candidates": list(map(candidate, system.candidates))} for system in plan.systems
    ]
    return {name: getattr(plan.sweep, name) for name in names} | {"systems": systems}


class SweepFolder:
    def __init__(self, location: storage.PathLike) -> None:
        self.location = str(storage.path(location))

    def _path(self, *parts: str) -> Any:
        return storage.path(self.location).joinpath(*parts)

    def _manifest(self) -> dict[str, Any]:
        return migrations.read_manifest(self._path(MANIFEST), "sweep")

    def digest_names(self) -> dict[str, str]:
        """Maps each setting that was renamed after the sweep began to its old name.

        A row's name ends in a hash of its settings. Hashing the old names keeps the rows' names unchanged.
        """
        return self._manifest()["digest_names"] if MANIFEST in storage.names_in(self.location) else {}

    def is_sweep(self) -> bool:
        return self._path().is_dir() and self._path(MANIFEST).exists()

    def check_is_free(self) -> None:
        """Raises unless the folder is new, empty, or a sweep in a format that this release can write."""
        names = storage.names_in(self.location)
        if MANIFEST in names:
            self._manifest()
        elif self._path().is_file() or any(not name.startswith((".lock", f".{MANIFEST}")) for name in names):
            kind = "a run" if RUN_MANIFEST in names else "not a sweep"
            raise UserError(
                f"{self.location} already exists and is {kind}. Choose another --out, or remove it."
            )

    def started_runs(self) -> list[str]:
        return [
            run
            for run in storage.names_in(self._path("runs"))
            if RUN_MANIFEST in storage.names_in(self._path("runs", run))
        ]

    def write_manifest(self, plan: Plan, corpus: str) -> None:
        self._path().mkdir(parents=True, exist_ok=True)
        header = {"format_version": migrations.FORMAT_VERSIONS["sweep"], "corpus": corpus}
        storage.write_json(
            self._path(MANIFEST), header | {"digest_names": self.digest_names()} | manifest_of(plan)
        )
        self._path("results").mkdir(exist_ok=True)

    def run(self, row: Row) -> str:
        """Returns the location of the row's training run."""
        return str(self._path("runs", row.run))

    def heartbeat(self, name: str = "") -> Any:
        """Returns the heartbeat folder of a row that is being scored, or of one of the sweep's jobs."""
        return self._path("heartbeats", name)

    def write_result(self, row: Row, result: dict[str, Any]) -> None:
        storage.write_text(self._path("results", f"{row.name}.json"), json.dumps(result))

    def due(self, manifest: Json, result_of: Callable[[str], Json] | None = None) -> list[str]:
        """Returns the names of the rows that can run now or have run.

        These are the trials of each tuning stage that has been reached, and the rows of each winning
        candidate.
        """
        searches = [search(manifest, system, result_of or self.result) for system in manifest["systems"]]
        return list(dict.fromkeys(row["name"] for state in searches for row in (*state.trials, *state.rows)))

    def read(self) -> Contents:
        manifest, result_of = self._manifest(), functools.cache(self.result)
        if missing := {"title", "corpus", "split", "baseline", "systems"} - manifest.keys():
            raise UserError(
                f"{self._path(MANIFEST)} is damaged: it lacks {min(missing)!r}. Run the sweep again."
            )
        contents = Contents(manifest, [], [], {})
        for system in manifest["systems"]:
            contents.searches[system["name"]] = state = search(manifest, system, result_of)
            chosen = state.winner["values"] if state.winner else {}
            for rows, results in ((state.trials, contents.trials), (state.rows, contents.results)):
                for row in rows:
                    result = result_of(row["name"]) or {"error": NOT_RUN}
                    results.append(result | {"values": chosen} | row | {"system": system["name"]})
        return contents

    def failures(self) -> dict[str, str]:
        """Returns the error of each failed row or search, by name. Call it once all rows have ended.

        A trial that diverged has lost the search, and does not count as failed.
        """
        contents = self.read()
        rows = [*(trial for trial in contents.trials if not is_decided(trial)), *contents.results]
        failed = {row["name"]: row["error"] for row in rows if "scores" not in row}
        return failed | {name: state.error for name, state in contents.searches.items() if state.error}

    def result(self, name: str) -> dict[str, Any]:
        """Returns the row's stored result, or {} if its file is missing or unreadable."""
        try:
            return migrations.sweep_result(json.loads(self._path("results", f"{name}.json").read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}
