"""A sweep's folder: `sweep.json` lists the rows, `runs/` holds their training and `results/` their scores."""

import json
from typing import Any

from kh_jax import migrations, storage
from kh_jax.config.sweeps import Plan, Row
from kh_jax.errors import UserError
from kh_jax.experiments.result_tables import result_tables
from kh_jax.experiments.table_formats import Table
from kh_jax.stored import RUN_MANIFEST

MANIFEST = "sweep.json"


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
        sweep = plan.sweep
        baseline = next(row.system for row in plan.rows if sweep.baseline in ("", row.variant))
        rows = [{"name": row.name, "system": row.system, "run": row.run} for row in plan.rows]
        about: dict[str, Any] = {
            "title": sweep.title,
            "corpus": corpus,
            "split": sweep.split,
            "baseline": baseline,
        }
        self._at().mkdir(parents=True, exist_ok=True)
        about |= {"digest_names": self.digest_names(), "rows": rows}
        storage.write_json(
            self._at(MANIFEST), {"format_version": migrations.FORMAT_VERSIONS["sweep"], **about}
        )
        self._at("results").mkdir(exist_ok=True)

    def run(self, row: Row) -> str:
        return str(self._at("runs", row.run))

    def heartbeat(self, name: str = "") -> Any:
        """The folder in which a row that is being scored, or a job of the sweep, shows that it is alive."""
        return self._at("heartbeats", name)

    def is_finished(self, row: Row) -> bool:
        return "scores" in self.result(row.name)

    def write_result(self, row: Row, result: dict[str, Any]) -> None:
        storage.write_text(self._at("results", f"{row.name}.json"), json.dumps(result))

    def read(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The manifest, and each row's result. One that is not finished has an `error` and no `scores`."""
        manifest = self._manifest()
        if missing := {"title", "corpus", "split", "baseline", "rows"} - manifest.keys():
            raise UserError(
                f"{self._at(MANIFEST)} is damaged: it lacks {min(missing)!r}. Run the sweep again."
            )
        return manifest, [
            row | (self.result(row["name"]) or {"error": "It has not run yet."}) for row in manifest["rows"]
        ]

    def for_report(self) -> tuple[str, str, list[dict[str, Any]], list[Table]]:
        """Its title, what its scores are of, its results and its tables."""
        manifest, results = self.read()
        count = next((f"{result['scores']['articles']:,} " for result in results if "scores" in result), "")
        about = f"Scores are for {count}{manifest['split']} articles of {manifest['corpus']}."
        return (
            manifest["title"] or self._at().name,
            about,
            results,
            result_tables(results, manifest["baseline"]),
        )

    def result(self, name: str) -> dict[str, Any]:
        try:
            return migrations.sweep_result(json.loads(self._at("results", f"{name}.json").read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}
