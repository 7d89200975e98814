import csv
import io
import json
import shutil

import numpy as np
import pytest
import scipy.stats

from kh_jax.config.sweeps import baselines_of
from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError
from kh_jax.evaluation.article_scores import flat_scores, score_names
from kh_jax.evaluation.evaluator import evaluate_model
from kh_jax.inference.saved_model import read_model
from kh_jax.reports import comparisons
from kh_jax.reports.comparisons import ComparisonSpec, SystemScores
from kh_jax.reports.result_tables import result_tables
from kh_jax.reports.table_formats import as_csv
from kh_jax.storage.migrations import read_manifest

GRID = [{"name": f"{v}, {p}", "variant": v, "point": p} for v in "AB" for p in ("S.x=1", "S.x=2")]


def test_a_grids_row_is_compared_with_the_baseline_at_the_same_point():
    assert baselines_of(GRID, "") == {"B, S.x=1": "A, S.x=1", "B, S.x=2": "A, S.x=2"}
    assert baselines_of(GRID, "B") == {"A, S.x=1": "B, S.x=1", "A, S.x=2": "B, S.x=2"}
    assert baselines_of(GRID, "B, S.x=2") == {row["name"]: "B, S.x=2" for row in GRID[:3]}
    assert baselines_of(GRID[:2], "") == {"A, S.x=2": "A, S.x=1"}
    with pytest.raises(UserError, match=r"Choose from 'A', 'B', 'A, S.x=1'"):
        baselines_of(GRID, "C")


def test_a_stored_grid_is_compared_at_the_same_point_too(tmp_path):
    rows = [{"name": str(n), "system": row["name"], "run": str(n)} for n, row in enumerate(GRID)]
    (tmp_path / "sweep.json").write_text(
        json.dumps({"format_version": 1, "baseline": "A, S.x=1", "rows": rows})
    )
    manifest = read_manifest(tmp_path / "sweep.json", "sweep")
    assert baselines_of(manifest["systems"], manifest["baseline"]) == baselines_of(GRID, "")


def simulated(random, seeds, luck, gain=0.0, articles=200):
    """Scores that vary with the article, the system's way with it, the seed, and all of these together."""
    hardness = random.normal(30, 15, articles)
    return {
        str(system): SystemScores(
            hardness
            + gain * (system == 1)
            + random.normal(0, 4, articles)
            + random.normal(0, luck, (count, 1))
            + random.normal(0, 8, (count, articles)),
            tuple(f"{system} {seed}" for seed in range(count)),
        )
        for system, count in enumerate(seeds)
    }


def significant_share(tables, seeds, luck, gain=0.0):
    random, baselines = np.random.default_rng(0), {str(system): "0" for system in range(1, len(seeds))}
    found = [
        comparisons.compare_to_baselines(simulated(random, seeds, luck, gain), baselines)
        for _ in range(tables)
    ]
    assert all((c.p_value < 0.05) == (c.low > 0 or c.high < 0) for table in found for c in table.values())
    return np.mean([any(each.p_value < 0.05 for each in table.values()) for table in found])


@pytest.mark.parametrize("seeds", [(3, 3), (2, 2, 2), (3,) * 8, (3, 3, 1, 1, 1), (2, 1), (5, 2)])
@pytest.mark.parametrize("luck", [0, 1, 5])
def test_at_most_seven_in_a_hundred_tables_show_a_difference_that_is_not_there(seeds, luck):
    assert significant_share(600, seeds, luck) <= 0.07


def test_one_seed_each_gets_a_test_only_between_given_checkpoints():
    samples = simulated(np.random.default_rng(0), (1, 1), luck=5)
    (of_recipes,) = comparisons.compare_to_baselines(samples, {"1": "0"}).values()
    (of_checkpoints,) = comparisons.compare_to_baselines(samples, {"1": "0"}, of_checkpoints=True).values()
    assert comparisons.cells(of_recipes, 2) == [(pytest.approx(of_checkpoints.difference), None, 2), "", ""]
    assert of_checkpoints.p_value < 0.05


def test_a_true_difference_is_found():
    assert significant_share(100, (3, 3, 3), luck=0.5, gain=4) > 0.8


def test_with_no_noise_from_articles_it_is_welchs_test():
    first, second, hardness = np.array([1.0, 2, 4]), np.array([5.0, 5.5, 9, 7]), np.arange(5.0)
    samples = {
        name: SystemScores(means[:, None] + hardness, tuple(name * n for n in range(1, len(means) + 1)))
        for name, means in (("a", first), ("b", second))
    }
    expected = scipy.stats.ttest_ind(first, second, equal_var=False)
    found = comparisons.compare_to_baselines(samples, {"a": "b"})["a"]
    assert (found.p_value, found.low) == pytest.approx((expected.pvalue, expected.confidence_interval().low))


def test_rows_that_share_their_runs_share_their_luck():
    base = simulated(np.random.default_rng(0), [3], luck=10)["0"]
    wider = SystemScores(base.values + np.random.default_rng(1).normal(0.5, 1, base.values.shape), base.runs)
    assert comparisons.compare_to_baselines({"1": base, "4": wider}, {"4": "1"})["4"].p_value < 0.05
    apart = SystemScores(wider.values, ("x", "y", "z"))
    assert comparisons.compare_to_baselines({"1": base, "4": apart}, {"4": "1"})["4"].p_value > 0.5


def test_scores_are_split_by_length_or_by_a_column():
    labels = {"length": [10, 20, 30, 40, 50, 60, 70, 80], "desk": ["sport", "world"] * 4}

    def result(system, values):
        scores = {"rouge1": {}, "keyphrases": "none", "rouge1@1": np.mean(values)}
        details = {"compared": "rouge1@1", "per_article": {"rouge1@1": values}, "scored": {"labels": labels}}
        return {"system": system, "scores": scores, **details}

    def rows(by):
        results = [result("a", [0] * 8), result("b", [1, 2, 3, 4, 5, 6, 7, 8])]
        table = result_tables(results, ComparisonSpec({"b": "a"}, by=by))[1]
        return [row for row in csv.DictReader(io.StringIO(as_csv(table))) if row["System"] == "b"]

    assert [(row["desk"], row["Difference"]) for row in rows("desk")] == [
        ("sport", "4.00"),
        ("world", "5.00"),
    ]
    assert [(row["Words"], row["rouge1@1"]) for row in rows("length")][::3] == [
        ("10 to 20", "1.50"),
        ("70 to 80", "7.50"),
    ]
    with pytest.raises(UserError, match="Did you mean 'desk'"):
        rows("Desk")


def test_each_score_is_the_mean_of_its_articles_values(trained_run, corpus):
    found = evaluate_model(read_model(trained_run), Dataset(corpus).split(["test"]), 3)
    scores, values = flat_scores(found.scores), found.details["per_article"]
    assert (
        {"rouge2@3", "rougeL.recall", "distinct2@3", "unsupported_number"}
        <= values.keys()
        <= {*score_names(3)}
    )
    for name in (name for name in values if name.startswith(("rouge", "distinct"))):
        assert np.mean(values[name]) == pytest.approx(scores[name], abs=1e-2)


def test_runs_that_were_in_no_sweep_are_compared(kh, trained_run, corpus, tmp_path):
    def copy(name, old="", new=""):
        run = shutil.copytree(trained_run, tmp_path / name, ignore=shutil.ignore_patterns("evaluations"))
        (run / "config.gin").write_text((run / "config.gin").read_text().replace(old, new))
        return run

    runs = [copy("whole"), copy("again", "Training.seed = 0", "Training.seed = 1"), copy("short")]
    with (runs[2] / "config.gin").open("a") as config:
        config.write("Decoding.max_words = 2\nDecoding.min_words = 1\nDecoding.require_keyphrase = False\n")
    assert "no evaluation in common" in kh("report", *runs, status=2).err
    scores = [kh("evaluate", run, "--data", corpus, "-k", 1, "--json").rows[0]["rouge1@1"] for run in runs]
    whole, short = csv.DictReader(kh("report", *runs, "--tables", "csv").out.splitlines())
    assert (whole["Seeds"], short["Seeds"]) == ("2", "1") and scores[2] < scores[0]
    assert float(short["Difference"]) == pytest.approx(scores[2] - scores[0], abs=0.01)
    flags = ["--data", corpus, "--baseline", runs[2], "--metric", "mean_words", "--tables", "csv"]
    whole, short = csv.DictReader(kh("report", runs[0], runs[2], *flags).out.splitlines())
    assert float(whole["Difference"]) > 0 and not short["Difference"]
    assert "Did you mean 'rouge1@1'" in kh("report", *runs, "--metric", "ROUGE1@1", status=2).err
    kh("report", *runs)
    assert "Decoding.max_words" in (runs[0] / "report.html").read_text()
