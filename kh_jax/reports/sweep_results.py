"""Reads a sweep's folder into the tables of its report."""

from kh_jax import storage
from kh_jax.config.sweeps import baselines_of
from kh_jax.reports.comparisons import ComparisonSpec
from kh_jax.reports.result_tables import result_tables, trial_tables
from kh_jax.reports.table_formats import Table
from kh_jax.sweeps.folder import SweepFolder
from kh_jax.sweeps.tuning import Json


def sweep_results(
    folder: SweepFolder, baseline: str = "", metric: str = "", by: str = ""
) -> tuple[str, str, list[Json], list[Table]]:
    """Returns the report's title, a sentence that says which articles were scored, the results, and the
    tables.

    There is a result for each seed of each system, which is a variant at one point of the grid. A system
    whose hyperparameter search has no winner gets one result, with an "error". `baseline` and `metric`
    override the sweep's own. `by` is "length" or a corpus column, and adds a table of scores grouped by it.
    """
    manifest, results, trials, tuning_searches = folder.read()
    count_text = next((f"{result['scores']['articles']:,} " for result in results if "scores" in result), "")
    description = f"Scores are for {count_text}{manifest['split']} articles of {manifest['corpus']}."
    baselines = baselines_of(manifest["systems"], baseline or manifest["baseline"])
    tables = result_tables(results, ComparisonSpec(baselines, metric or manifest["metric"], by))
    if trials and manifest["split"] == "validation":
        note = " The settings were tuned on these articles, so the scores are optimistic. Use the test split."
        tables = [table._replace(note=table.note + note) for table in tables]
    tables += trial_tables(trials, tuning_searches, manifest["metric"])
    undecided = [
        {"name": name, "system": name, "error": search.error or "Its trials are not all finished."}
        for name, search in tuning_searches.items()
        if not search.winner
    ]
    return manifest["title"] or storage.path(folder.location).name, description, results + undecided, tables
