"""However a run is spread over devices and hosts, it is the same run."""

import json

import pytest

from kh_jax.cli.main import main

pytestmark = pytest.mark.slow

STILL = "Backbone.dropout=0.0"
ON_EIGHT = {
    "data": [],
    "fsdp": ["Mesh.fsdp=8"],
    "tensor": ["Mesh.fsdp=2", "Mesh.tensor=2", "Mesh.rematerialize=True"],
    "pmap": ["Mesh.pmap=True", STILL],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, start, train):
    folder = tmp_path_factory.mktemp("layouts")
    assert main(train(folder / "one")) == main(train(folder / "still", STILL)) == 0
    on_eight = (train(folder / name, *bindings) for name, bindings in ON_EIGHT.items())
    start(*on_eight, devices=8, GUARD_THE_LOOP="1").finish()
    start(train(folder / "hosts", "Mesh.fsdp=4"), processes=2, devices=2).finish()
    return folder


@pytest.mark.parametrize("layout", [*ON_EIGHT, "hosts"])
def test_losses_agree_with_one_device(runs, logged, layout):
    one = runs / ("still" if layout == "pmap" else "one")
    assert logged(runs / layout, "step") == list(range(1, 21))
    assert logged(runs / layout, "loss") == pytest.approx(logged(one, "loss"), abs=1e-4)
    # The five validation examples are fewer than a batch, and fewer than the devices.
    validation = [logged(run, "validation_loss")[-1] for run in (runs / layout, one)]
    assert validation[0] == pytest.approx(validation[1], abs=1e-4)


def test_dropout_was_on(runs, logged):
    assert logged(runs / "one", "loss") != pytest.approx(logged(runs / "still", "loss"), abs=1e-3)


def test_a_run_moves_between_one_host_and_two(runs, start, train, logged, tmp_path):
    pause = ["--minutes", "1e-9"]
    assert main([*train(tmp_path / "up"), *pause]) == 0
    assert 0 < len(logged(tmp_path / "up", "step")) < 5
    up, down = (train(tmp_path / name, "Mesh.fsdp=4") for name in ("up", "down"))
    start(up, [*down, *pause], processes=2, devices=2).finish()
    assert 0 < len(logged(tmp_path / "down", "step")) < 5
    assert main(train(tmp_path / "down")) == 0
    for name in ("up", "down"):
        assert logged(tmp_path / name, "loss") == pytest.approx(logged(runs / "one", "loss"), abs=1e-4)


def test_two_hosts_decode_each_article_once(kh, start, trained_run, corpus):
    commands = [
        ["evaluate", trained_run, "--data", corpus, "--examples", "5", "--json"],
        ["generate", trained_run, f"{corpus}/../stories.jsonl", "--json"],
    ]
    job = start(*commands, processes=2).finish()
    scores, *rows = map(json.loads, job.text("0.out").splitlines())
    assert job.text("1.out") == ""
    assert scores == kh(*commands[0]).rows[0] and scores["articles"] == 5

    def texts(rows):
        return [(row["id"], [headline["text"] for headline in row["headlines"]]) for row in rows]

    assert texts(rows) == texts(kh(*commands[1]).rows) and len(rows) == 59
