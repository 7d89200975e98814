import json
import shutil
from pathlib import Path

import pytest

from kh_jax.errors import TransientError
from kh_jax.training.logs import read_metrics
from kh_jax.training.loop import Loop

STORED = Path(__file__).parents[1] / "formats"


def status(kh, folder):
    (found,) = kh("status", folder, "--json").rows
    assert kh("status", folder).out.startswith(found["state"])
    return found


def test_a_run_through_a_pause_a_fault_and_its_end(kh, corpus, tiny, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train = [
        "train",
        "models/base",
        *tiny,
        "--gin=Training.save_every=10",
        "--data",
        corpus,
        "--out",
        run,
        "--steps",
        20,
    ]
    kh(*train, "--minutes", "1e-9")
    paused = status(kh, run)
    assert (paused["state"], paused["steps"], paused["restarts"]) == ("stopped", 20, 0) and 0 < paused[
        "step"
    ] < 10
    assert paused["seconds_left"] == pytest.approx((20 - paused["step"]) * paused["step_seconds"])

    def fail_at_15(loop, row, samples=(), write=Loop._write):
        if row["step"] == 15:
            assert json.loads((run / "status.json").read_text())["state"] == "running"
            raise TransientError("The disk is gone.")
        write(loop, row, samples)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_write", fail_at_15)
        kh(*train, status=69)
    failed = status(kh, run)
    assert (failed["state"], failed["error"], failed["step"], failed["restarts"]) == (
        "failed",
        "The disk is gone.",
        10,
        1,
    )

    for _ in range(2):  # The second has nothing to do, and is no restart.
        kh(*train)
    done, rows = status(kh, run), list(read_metrics(run))
    assert (done["state"], done["error"], done["step"], done["restarts"]) == ("finished", None, 20, 2)
    assert done["best_score"] == rows[done["best_step"] - 1]["validation_loss"]
    assert done["loss"] == pytest.approx(sum(row["loss"] for row in rows) / 20)
    assert done["goodput"] == pytest.approx(sum(row["seconds"] for row in rows) / done["job_seconds"])
    assert done["examples_per_second"] == pytest.approx(160 / sum(row["seconds"] for row in rows))


def test_a_job_that_has_gone_silent_has_failed(kh, trained_run, tmp_path):
    file = Path(shutil.copytree(trained_run, tmp_path / "run")) / "status.json"
    written = json.loads(file.read_text()) | {"state": "running", "step": 310, "steps": 400}
    for updated, state, step in ((2**40, "running", 310), (0, "failed", 300)):
        file.write_text(json.dumps(written | {"updated": updated}))
        assert [status(kh, file.parent)[name] for name in ("state", "step")] == [state, step]


@pytest.mark.parametrize("release", ["1", "1-checksums"])
def test_what_a_release_stored_has_a_status(kh, release):
    found = status(kh, STORED / release / "run")
    assert found["steps"] == 200 and found["loss"] and found["restarts"] is found["goodput"] is None
    assert status(kh, STORED / release / "sweep")["state"] == "finished"


def test_a_sweep_has_a_line_for_each_row_and_the_time_left_in_all(kh, trained_run, tmp_path):
    rows = [{"name": name, "system": name, "run": name} for name in ("done", "going", "broken", "later")]
    about = {
        "format_version": 2,
        "title": "",
        "corpus": "c",
        "split": "test",
        "baseline": "done",
        "digest_names": {},
    }
    (tmp_path / "sweep.json").write_text(json.dumps(about | {"rows": rows}))
    (tmp_path / "results").mkdir()
    shutil.copy(next((STORED / "1-checksums/sweep/results").glob("*.json")), tmp_path / "results/done.json")
    (tmp_path / "results/broken.json").write_text('{"error": "It diverged."}')
    (going := tmp_path / "runs/going").mkdir(parents=True)
    written = json.loads(Path(trained_run, "status.json").read_text())
    now = {"state": "running", "updated": 2**40, "step": 100, "steps": 400, "step_seconds": 6}
    (going / "status.json").write_text(json.dumps(written | now))
    found = status(kh, tmp_path)
    assert [row["state"] for row in found["rows"].values()] == ["finished", "running", "failed", "waiting"]
    assert (found["state"], found["seconds_left"]) == ("running", 6 * (300 + 400 + 400))
    lines = kh("status", tmp_path).out.splitlines()
    assert "1 h 50 min" in lines[0] and "30 min" in lines[3] and lines[4].endswith("It diverged.")


def test_another_folder_is_refused(kh, corpus):
    assert "no run or sweep" in kh("status", corpus, status=2).err
