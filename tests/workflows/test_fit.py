import pathlib
import types

import jax
import pytest

from kh_jax.backbones import hub
from kh_jax.config.gin_files import load_config
from kh_jax.workflows import fit
from tests import toy


@pytest.mark.parametrize("count", [1, 3, 8, 32])
def test_an_accelerator_gets_the_large_recipe_in_microbatches_of_four_articles(count):
    devices = [types.SimpleNamespace(platform="gpu", compute_capability="7.5")] * count
    (tagger, tagger_bindings), (name, bindings) = fit.recipes(5000, devices, 10**9)
    assert load_config([tagger], tagger_bindings).training.batch_size % count == 0
    config = load_config([name], bindings)
    assert config.training.batch_size == 4 * count * config.training.microbatches >= 64
    assert (config.features.source_length, config.training.dtype) == (1024, "float32")


@pytest.mark.parametrize(("gigabytes", "size"), [(8, "small"), (16, "base")])
def test_a_cpu_gets_the_backbone_that_its_memory_holds(gigabytes, size):
    _, (name, bindings) = fit.recipes(5000, jax.devices(), gigabytes << 30)
    assert load_config([name], bindings).backbone.name == f"google/flan-t5-{size}"


def test_a_pipe_is_refused(kh, tmp_path):
    assert "Save '-' to one" in kh("fit", "-", "--out", tmp_path / "model", status=2).err


def test_a_script_that_the_backbone_lacks_is_refused_before_any_training(kh, tiny_t5, tmp_path, monkeypatch):
    find = hub.find_file
    monkeypatch.setattr(hub, "find_file", lambda _, file: find(tiny_t5, file))
    rows = [
        {"headline": f"Паром номер {n}", "article": f"Совет города купил паром номер {n}."} for n in range(3)
    ]
    error = kh(
        "fit", toy.write_jsonl(tmp_path / "news.jsonl", rows), "--out", tmp_path / "model", status=2
    ).err
    assert "cannot write most of the letters" in error and not (tmp_path / "model.training/tagger").exists()


@pytest.mark.slow
def test_fit_goes_on_after_a_stop_and_only_with_the_same_file(
    kh, tiny_bert, tiny_t5, tiny_checker, tmp_path, monkeypatch
):
    find, train = hub.find_file, fit.train

    def stand_in(name, file):
        if not pathlib.Path(name).is_dir():
            name = tiny_t5 if "t5" in name else tiny_checker if "nli" in name else tiny_bert
        return find(name, file)

    def stop_at_the_headline_model(config, out, corpus):
        return fit.StopReason.INTERRUPTED if out.name == "run" else train(config, out, corpus)

    monkeypatch.setattr(hub, "find_file", stand_in)
    monkeypatch.setattr("kh_jax.training.pretrained_weights.read_weights", lambda *_: ())
    toy.write_jsonl(tmp_path / "news.jsonl", toy.stories(120))
    command = "fit", tmp_path, "--out", tmp_path / "model", "--steps", 2
    with monkeypatch.context() as patch:
        patch.setattr(fit, "train", stop_at_the_headline_model)
        kh(*command, status=130)
    toy.write_jsonl(tmp_path / "news.jsonl", toy.stories(121))
    assert "other files or flags" in kh(*command, status=2).err
    toy.write_jsonl(tmp_path / "news.jsonl", toy.stories(120))
    before = (tmp_path / "model.training/tagger/metrics.jsonl").read_text()
    assert "kh-jax generate" in kh(*command).out
    assert (tmp_path / "model.training/tagger/metrics.jsonl").read_text() == before
    assert {"checker", "keyphrases", "export.json"} <= {file.name for file in (tmp_path / "model").iterdir()}
    assert "already exists" in kh(*command, status=2).err
