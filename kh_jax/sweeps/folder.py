"""A sweep's folder: `sweep.json` lists the rows, `runs/` holds their training and `results/` their scores."""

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
    """`results` are those of the table's rows, and `trials` those of the trials that are due or done. One
    that is not finished has an "error" and no "scores". `searches` are by system."""

    manifest: Json
    results: list[Json]
    trials: list[Json]
    searches: dict[str, Search]


def manifest_of(plan: Plan) -> Json:
    def entries(rows: tuple[Row, ...]) -> list[Json]:
        return [{"name": row.name, "run": row.run, "fraction": row.fraction} for row in rows]

    def candidate(each: Candidate) -> Json:
        values = {name: repr(value) for name, value in each.values.items()}
        return {"values": values, "trials": entries(each.trials), "rows": entries(each.rows)}

    names = ("title", "split", "baseline", "metric", "prefers_low")
    systems = [vars(each) | {"candidates": list(map(candidate, each.candidates))} for each in plan.systems]
    return {name: getattr(plan.sweep, name) for name in names} | {"systems": systems}


class SweepFolder:
    def __init__(self, location: storage.PathLike) -> None:
        self.location = str(storage.path(location))

    def _at(self, *parts: str) -> Any:
        return storage.path(self.location).joinpath(*parts)

    def _manifest(self) -> dict[str, Any]:
        return migrations.read_manifest(self._at(MANIFEST), "sweep")

    def digest_names(self) -> dict[str, str]:
        """The names under which some settings enter the digests that name this folder's rows."""
        return self._manifest()["digest_names"] if MANIFEST in storage.names_in(self.location) else {}

    def is_sweep(self) -> bool:
        return self._at().is_dir() and self._at(MANIFEST).exists()

    def check_is_free(self) -> None:
        """The folder is new, empty, or a sweep in a format that this release may write to."""
        names = storage.names_in(self.location)
        if MANIFEST in names:
            self._manifest()
        elif self._at().is_file() or any(not name.startswith((".lock", f".{MANIFEST}")) for name in names):
            kind = "a run" if RUN_MANIFEST in names else "not a sweep"
            raise UserError(
                f"{self.location} already exists and is {kind}. Choose another --out, or remove it."
            )

    def begun(self) -> list[str]:
        return [
            run
            for run in storage.names_in(self._at("runs"))
            if RUN_MANIFEST in storage.names_in(self._at("runs", run))
        ]

    def write_manifest(self, plan: Plan, corpus: str) -> None:
        self._at().mkdir(parents=True, exist_ok=True)
        about = {"format_version": migrations.FORMAT_VERSIONS["sweep"], "corpus": corpus}
        storage.write_json(
            self._at(MANIFEST), about | {"digest_names": self.digest_names()} | manifest_of(plan)
        )
        self._at("results").mkdir(exist_ok=True)

    def run(self, row: Row) -> str:
        return str(self._at("runs", row.run))

    def heartbeat(self, name: str = "") -> Any:
        """The folder in which a row that is being scored, or a job of the sweep, shows that it is alive."""
        return self._at("heartbeats", name)

    def write_result(self, row: Row, result: dict[str, Any]) -> None:
        storage.write_text(self._at("results", f"{row.name}.json"), json.dumps(result))

    def due(self, manifest: Json, result_of: Callable[[str], Json] | None = None) -> list[str]:
        """The names of the rows that can run now or have run: trials, and the rows of the winners."""
        searches = [search(manifest, system, result_of or self.result) for system in manifest["systems"]]
        return list(dict.fromkeys(row["name"] for each in searches for row in (*each.trials, *each.rows)))

    def read(self) -> Contents:
        manifest, result_of = self._manifest(), functools.cache(self.result)
        if missing := {"title", "corpus", "split", "baseline", "systems"} - manifest.keys():
            raise UserError(
                f"{self._at(MANIFEST)} is damaged: it lacks {min(missing)!r}. Run the sweep again."
            )
        contents = Contents(manifest, [], [], {})
        for system in manifest["systems"]:
            contents.searches[system["name"]] = found = search(manifest, system, result_of)
            chosen = found.winner["values"] if found.winner else {}
            for rows, results in ((found.trials, contents.trials), (found.rows, contents.results)):
                for row in rows:
                    result = result_of(row["name"]) or {"error": NOT_RUN}
                    results.append(result | {"values": chosen} | row | {"system": system["name"]})
        return contents

    def failures(self) -> dict[str, str]:
        """Why each row has no scores, once all have ended. A trial that diverged has not failed."""
        contents = self.read()
        rows = [*(trial for trial in contents.trials if not is_decided(trial)), *contents.results]
        failed = {row["name"]: row["error"] for row in rows if "scores" not in row}
        return failed | {name: each.error for name, each in contents.searches.items() if each.error}

    def result(self, name: str) -> dict[str, Any]:
        try:
            return migrations.sweep_result(json.loads(self._at("results", f"{name}.json").read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}
