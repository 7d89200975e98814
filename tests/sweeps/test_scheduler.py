"""How jobs share a sweep, with the training and scoring left out."""

import concurrent.futures
import threading
import time

import pytest

from kh_jax.config.sweep_plan import load_sweep
from kh_jax.data.dataset import Dataset
from kh_jax.errors import TransientError, UserError
from kh_jax.sweeps import scheduler
from kh_jax.sweeps.folder import SweepFolder

SWEEP = """
Sweep.variants = {"A": ["models/base"], "B": ["models/key"]}
Sweep.seeds = [0, 1, 2]
Sweep.keyphrases = "model"
Sweep.keyphrase_model = ["models/slot"]
"""


@pytest.fixture
def share(tmp_path, monkeypatch):
    """`share(launch)` is one job. `share.log` says what was done, and `share.trouble` may raise for a row."""

    def train(plan, row, data, folder):
        time.sleep(0.05)
        share.log.append(("trained", row.system))

    def score(plan, row, data, folder):
        share.trouble(row)
        share.log.append(("scored", row.name))
        folder.write_result(row, {"scores": {}})

    def share(launch="first"):
        job = scheduler.Scheduler(share.plan, Dataset("corpus"), SweepFolder(tmp_path / "out"), share=launch)
        return job.run(lambda: share.log.append(("reported", launch)))

    (tmp_path / "scheduler.gin").write_text(SWEEP)
    share.plan, share.log, share.trouble = load_sweep(str(tmp_path / "scheduler.gin")), [], lambda row: None
    patches = {"train_row": train, "train_and_score": score, "check": lambda *_: None, "POLL_SECONDS": 0.01}
    for name, value in (patches | {"call_here": lambda _, work, *arguments: work(*arguments)}).items():
        monkeypatch.setattr(scheduler, name, value)
    return share


def test_each_row_is_scored_once_after_the_tagger_and_one_job_reports_at_the_end(share):
    died = threading.Semaphore(1)

    def die_once(row):
        if died.acquire(blocking=False):
            raise MemoryError

    share.trouble = die_once
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(share) for _ in range(4)]
    assert sorted(type(job.exception()).__name__ for job in jobs) == ["MemoryError", *["NoneType"] * 3]
    share()  # One that the queue held back.
    events = [event for event in share.log if event[0] != "trained" or event[1] == "keyphrase model"]
    assert events[0] == ("trained", "keyphrase model") and events[-1] == ("reported", "first")
    assert sorted(name for _, name in events[1:-1]) == sorted(row.name for row in share.plan.rows)


def test_a_row_that_fails_or_kills_its_jobs_is_given_up_until_the_next_launch(share):
    deadly, wrong, unlucky = share.plan.rows[:3]
    faults = [TransientError()] * 4

    def trouble(row):
        if row == unlucky and faults:
            raise faults.pop()
        if row in (deadly, wrong):
            raise MemoryError if row == deadly else UserError("It is wrong.")

    share.trouble = trouble
    for kind in [MemoryError] * 3 + [TransientError] * 4:
        with pytest.raises(kind):
            share()
    failed = share().failed
    assert list(failed) == [deadly.name, wrong.name] and "3 jobs died" in failed[deadly.name]
    share.trouble = lambda row: None
    assert not share("second").failed and share.log[-1] == ("reported", "second")
