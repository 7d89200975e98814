"""A run finishes normally even if Weights & Biases fails or hangs."""

import pytest

from kh_jax.cli.main import main
from kh_jax.training import wandb_log
from kh_jax.training.logs import read_metrics

CLIENT = """
import time, types
class CommError(Exception): pass
errors = types.SimpleNamespace(CommError=CommError, AuthenticationError=KeyError)
Settings, Run = dict, types.SimpleNamespace
def fail(error):
    raise error
def init(**_):
    return %s
"""


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ("fail(ValueError('No API key.'))", "goes on without it. No API key."),
        ("fail(CommError('An outage.'))", "tried again in a minute. An outage."),
        ("time.sleep(600)", "may lack this run's last rows"),
        (
            "Run(define_metric=lambda *_, **__: 0, log=lambda _: fail(ConnectionResetError()))",
            "goes on",
        ),
    ],
)
def test_the_run_finishes_whatever_the_tracker_does(
    corpus, tiny, tmp_path, monkeypatch, capfd, init, message
):
    (tmp_path / "wandb.py").write_text(CLIENT % init)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(wandb_log, "SECONDS_TO_FINISH", 2)
    train = ["train", "models/base", *tiny, "--data", corpus, "--out", str(tmp_path / "run"), "--steps", "3"]
    assert main([*train, "--wandb", "headlines"]) == 0
    assert len(list(read_metrics(tmp_path / "run"))) == 3 and message in capfd.readouterr().err
