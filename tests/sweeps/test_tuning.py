"""`Sweep.tune`. Most tests put a formula in the place of training and scoring."""

import concurrent.futures
import csv
import json
import math
import shutil
import threading
from collections import Counter

import pytest

from kh_jax.config.search_space import candidates_of, read_space, stage_fractions
from kh_jax.config.sweep_plan import load_sweep
from kh_jax.data.dataset import Dataset
from kh_jax.errors import Diverged, UserError
from kh_jax.reports.status import sweep_status
from kh_jax.sweeps import scheduler
from kh_jax.sweeps.folder import SweepFolder
from tests.sweeps.test_sweep import write_sweep

RANGE = "Sweep.tune = {'Schedule.learning_rate': {'low': 1e-5, 'high': 1e-1, 'log': True}}"
BEST = {"A": 1e-3, "B": 1e-4}
# Threads stand in for jobs here. gin calls `ast.parse`, which is not thread-safe in Python 3.11.
PARSING = threading.Lock()


@pytest.fixture
def job(tmp_path, monkeypatch):
    """`job(*bindings)` runs one job of a sweep. A score falls with the rate's distance from its variant's
    best, and rates above 0.02 diverge. `job.scored` lists the rows, and `job.trouble` may raise for one."""

    def score(plan, row, data, folder):
        job.trouble(row)
        job.scored.append(row)
        if (rate := row.config.schedule.learning_rate) > 0.02:
            raise Diverged("The loss is not finite.")
        value = 30 * row.fraction - abs(math.log10(rate / BEST[row.variant]))
        scores = {"rouge1@1": value, "unsupported": rate}
        folder.write_result(row, {"scores": scores, "compared": "rouge1@1"})

    def job(*bindings, launch="first"):
        with PARSING:
            plan = load_sweep(str(tmp_path / "scheduler.gin"), bindings)
        return scheduler.Scheduler(plan, Dataset("corpus"), job.folder, share=launch).run(lambda: None)

    (tmp_path / "scheduler.gin").write_text(
        "Sweep.variants = {'A': ['models/base'], 'B': ['models/key']}\nSweep.seeds = [0, 1, 2]\nSweep.split "
        "= 'test'"
    )
    job.folder, job.scored, job.trouble = SweepFolder(tmp_path / "out"), [], lambda row: None
    patches = {"train_and_score": score, "check": lambda *_: None, "POLL_SECONDS": 0.01}
    for name, value in (patches | {"call_here": lambda _, work, *arguments: work(*arguments)}).items():
        monkeypatch.setattr(scheduler, name, value)
    return job


def on_test(job):
    return Counter(
        (row.variant, row.config.schedule.learning_rate) for row in job.scored if row.split == "test"
    )


def test_each_variant_gets_its_own_best_and_only_that_sees_the_test_split(job):
    assert not job("Sweep.tune = {'Schedule.learning_rate': [1e-4, 1e-3, 1.0]}").failed
    assert on_test(job) == {("A", 1e-3): 3, ("B", 1e-4): 3}
    assert {row.config.training.seed for row in job.scored if row.split == "validation"} == {1000}
    runs = {split: {row.run for row in job.scored if row.split == split} for split in ("validation", "test")}
    assert len(runs["validation"]) == len(runs["test"]) == 6 and runs["test"].isdisjoint(runs["validation"])
    assert sweep_status(job.folder).state == "finished"


def test_jobs_share_a_range_stop_poor_trials_early_and_outlive_a_death(job):
    deaths = [MemoryError()]

    def die_once(row):
        if row.fraction == 1 and deaths:
            raise deaths.pop()

    job.trouble = die_once
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(job, RANGE) for _ in range(3)]
    assert sum(each.exception() is not None for each in jobs) == 1
    assert not job(RANGE).failed
    assert len({row.name for row in job.scored}) == len(job.scored)
    trials = Counter(
        round(row.fraction, 2) for row in job.scored if (row.variant, row.split) == ("A", "validation")
    )
    assert trials == {0.33: 9, 1: 3} and on_test(job) == {("A", 1e-3): 3, ("B", 1e-4): 3}
    job.scored.clear()
    assert not job(RANGE, launch="second").failed and not job.scored


def test_a_failed_trial_holds_up_the_choice_until_it_is_run_again(job):
    def fail(row):
        if (row.variant, row.config.schedule.learning_rate) == ("A", 1e-3):
            raise UserError("The disk is full.")

    job.trouble, tune = fail, "Sweep.tune = {'Schedule.learning_rate': [1e-4, 1e-3]}"
    assert list(job(tune).failed.values()) == ["The disk is full."] and on_test(job) == {("B", 1e-4): 3}
    assert sweep_status(job.folder).state == "failed"
    job.trouble = lambda row: None
    assert not job(tune, launch="second").failed and on_test(job)["A", 1e-3] == 3


def test_a_variant_may_have_its_own_values_and_all_may_diverge(job):
    failed = job("Sweep.tune_of = {'A': {'Schedule.learning_rate': [1.0, 2.0]}}").failed
    assert list(failed) == ["A"] and "Every trial diverged" in failed["A"]
    assert [variant for variant, _ in on_test(job)] == ["B"]


def test_a_metric_that_is_better_when_lower_chooses_the_lowest(job):
    job("Sweep.tune = {'Schedule.learning_rate': [1e-3, 1e-5]}", "Sweep.metric = 'unsupported'")
    assert {rate for _, rate in on_test(job)} == {1e-5}


def test_a_score_that_no_trial_has_is_named(job):
    failed = job("Sweep.tune = {'Schedule.learning_rate': [1e-3, 1e-5]}", "Sweep.metric = 'supported'").failed
    assert "No trial has the score 'supported'" in failed["A"] and not on_test(job)


def test_trials_cover_the_space_and_a_larger_budget_keeps_them():
    space = read_space(
        {"a": {"low": 1e-4, "high": 1, "log": True}, "b": {"low": 1, "high": 9}, "c": ["x", "y"]}
    )
    found = candidates_of(space, 15)
    assert found[0] == {"a": 0.01, "b": 5, "c": "y"} and found[:9] == candidates_of(space, 9)
    assert {math.floor(math.log10(each["a"])) for each in found} == {-4, -3, -2, -1}
    assert all(type(each["b"]) is int for each in found) and {each["c"] for each in found} == {"x", "y"}
    assert len(candidates_of(read_space({"beta": {"low": 0.998, "high": 0.999}}), 9)) == 9
    assert [len(stage_fractions(trials)) for trials in (3, 4, 9, 10, 500)] == [1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["Sweep.tune = {'Schedule.learning_rate': 0.1}"], "needs a list of values"),
        (["Sweep.tune = {'Schedule.learning_rate': {'low': 0, 'high': 1, 'log': True}}"], "above 0"),
        (["Sweep.tune = {'Schedule.learning_rate': {'low': 2, 'high': 1}}"], 'with "low" below "high"'),
        (["Sweep.tune = {'Schedule.lerning_rate': [1, 2]}"], "Did you mean"),
        (["Sweep.tune = {'Training.seed': [1, 2]}"], "List the seeds"),
        (["Sweep.trials = 4"], "is for a range"),
        ([RANGE, "Sweep.trials = 100000000"], "over 1000 runs"),
        ([RANGE, "Sweep.grid = {'Schedule.learning_rate': [1]}"], "also tuned"),
        ([RANGE, "Sweep.metric = 'rouge1@2'"], "there is no score 'rouge1@2'"),
    ],
)
def test_mistakes_are_found_before_any_run(kh, tmp_path, tiny, corpus, lines, message):
    file = write_sweep(tmp_path, tiny, {"a": ["models/base"]}, *lines)
    assert (
        message in kh("sweep", file, "--data", corpus, "--out", tmp_path / "out", "--dry-run", status=2).err
    )


@pytest.mark.slow
def test_a_planted_bad_rate_loses_and_never_reads_the_test_split(kh, tmp_path, tiny, corpus, monkeypatch):
    lines = [
        "Sweep.tune = {'Schedule.learning_rate': [1e-9, 1e-2, 1e30]}",
        "Sweep.seeds_of = {'a': [0, 1]}",
    ]
    file = write_sweep(tmp_path, tiny, {"a": ["models/base"], "b": ["models/key"]}, *lines)
    reads, split, call = [], Dataset.split, scheduler.call_here

    def call_here(label, *arguments):
        monkeypatch.setattr(Dataset, "split", lambda *given: reads.append((label, given[1])) or split(*given))
        call(label, *arguments)

    monkeypatch.setattr(scheduler, "call_here", call_here)
    out, more = tmp_path / "out", ["--gin", "Training.steps=60", "--gin", "Training.max_bad_steps=2"]
    kh("sweep", file, "--data", corpus, "--out", out, "--share", "one", *more)
    readers = [label for label, wanted in reads if wanted == ["test"] and label != "check"]
    assert len(readers) == 3 and all("rate-0.01-" in label for label in readers)
    text = kh("report", out, "--tables", "csv", "--metric", "rouge2@1", "--by", "length").out
    a, b = csv.DictReader(text.split("\n\n")[0].splitlines())
    assert a["Chosen"] == b["Chosen"] == "Schedule.learning_rate=0.01" and (a["Seeds"], b["Seeds"]) == (
        "2",
        "1",
    )
    assert float(b["Difference"]) == pytest.approx(float(b["rouge2@1"]) - float(a["rouge2@1"]), abs=0.02)
    assert text.count("diverged") == 2 and "System,Words,Articles" in text


@pytest.mark.slow
def test_a_trial_that_paused_ends_with_the_losses_of_an_unbroken_run(kh, tmp_path, tiny, corpus):
    tune = "Sweep.tune = {'Schedule.learning_rate': {'low': 1e-3, 'high': 1e-2}}"
    file = write_sweep(tmp_path, tiny, {"a": ["models/base"]}, tune, "Sweep.trials = 4")
    kh("sweep", file, "--data", corpus, "--out", tmp_path / "out", "--share", "one")
    contents = SweepFolder(tmp_path / "out").read()
    assert [trial["scores"]["step"] for trial in contents.trials] == [7] * 4 + [20] * 2
    run = tmp_path / "out/runs" / contents.trials[-1]["run"]
    kh("train", run / "config.gin", "--data", corpus, "--out", tmp_path / "whole")

    def losses(folder):
        return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]

    assert losses(run) == losses(tmp_path / "whole")
    shutil.rmtree(tmp_path / "out/results")
    again = kh("sweep", file, "--data", corpus, "--out", tmp_path / "out", "--share", "two", status=2)
    assert "2 of 4 rows failed" in again.err and "has trained past step 7" in again.err
