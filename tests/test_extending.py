"""The manual's page on extending, run as it stands."""

import json
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import kh_jax
from kh_jax.backbones import hub
from kh_jax.corpus.prepare import prepare
from tests import toy

PAGE = (pathlib.Path(__file__).parents[1] / "docs" / "extending.md").read_text()
FILES = dict(re.findall(r"```(?:python|gin)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
MODULES = [name.removesuffix(".py") for name in FILES if name.endswith(".py")]
ARTICLE = toy.stories(1)[0]["article"]
# Each example's configs, and a parameter of its own with two other values.
EXAMPLES = {
    "signum": (["models/base", "signum.gin"], "signum.signum.momentum", [0.5, 0.9]),
    "truncation": (["models/base", "truncation.gin"], "truncation.truncated.limit", [4.0, 9.0]),
    "gate": (["gate.gin"], "gate.KeyphraseGate.rank", [2, 4]),
    "bag": (["bag.gin"], "bag.BagOfWords.width", [8, 16]),
    "lengths": (["models/base", "lengths.gin"], "lengths.fits.limit", [1, 500]),
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    rows = [story | {"edited": n % 2} for n, story in enumerate(toy.stories(59))]
    file = toy.write_jsonl(folder / "stories.jsonl", rows)
    return prepare(file, folder / "corpus", validation_size=5, test_size=6, keep=["edited"]).location


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    for name in MODULES:
        sys.modules.pop(name, None)


def size_for(name, tiny):
    return [
        part
        for binding in tiny[1::2]
        if name != "bag" or "Backbone" not in binding
        for part in ("--gin", binding)
    ]


def losses(run):
    return [json.loads(line)["loss"] for line in pathlib.Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_resumes_and_is_opened_only_by_name(kh, corpus, tiny, name):
    configs, parameter, values = EXAMPLES[name]
    assert len(FILES[f"{name}.py"].splitlines()) <= 32
    train = ["train", *configs, *size_for(name, tiny), "--data", corpus, "--out", "run"]
    kh(*train, "--steps", 30)
    assert f"import {name}\n" in pathlib.Path("run/config.gin").read_text()
    assert f"{parameter} was" in kh(*train, "--gin", f"{parameter}={values[0]}", status=2).err
    assert "Resuming after step 30" in kh("train", "run/config.gin", *train[-4:], "--steps", 32).err
    assert losses("run")[-1] < 0.8 * losses("run")[0]

    del sys.modules[name]
    if name in ("gate", "bag"):
        assert f"--import {name}" in kh("export", "run", "--out", "export", status=2).err
        assert name not in sys.modules
        kh("export", "run", "--out", "export", "--import", f"{name}.py")
        with pytest.raises(kh_jax.UserError, match=re.escape(f"imports=['{name}']")):
            kh_jax.load("export")
        assert kh_jax.load("export", imports=[name]).headlines(ARTICLE, k=1)[0][0].text
    else:
        kh("export", "run", "--out", "export")
        kh_jax.load("export")
        assert name not in sys.modules
    if name == "truncation":
        last = json.loads(pathlib.Path("run/metrics.jsonl").read_text().splitlines()[-1])
        assert last["loss"] > 0 and 0 <= last["validation_truncated_share"] < 0.5 and last["nll"] > 0
    if name == "lengths":
        assert "--import lengths" in kh("evaluate", "run", "--data", corpus, status=2).err
        bindings = ["import lengths", "Evaluation.metrics=[@lengths.fits]", "lengths.fits.limit=1"]
        scores = kh("evaluate", "run", "--data", corpus, "-k", 1, "--json", *(f"--gin={b}" for b in bindings))
        assert scores.rows[0]["own"]["fits"] == 0 and scores.rows[0]["own"]["length_ratio"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_sweep_varies_an_examples_parameter(kh, corpus, tiny, name):
    configs, parameter, values = EXAMPLES[name]
    sweep = f"Sweep.variants = {{'Mine': {configs}}}\nSweep.grid = {{{parameter!r}: {values}}}\nSweep.k = 1"
    pathlib.Path("sweep.gin").write_text(FILES["momentum.gin"] if name == "signum" else sweep)
    size = [*size_for(name, tiny), "--gin", "Training.steps=5"]
    done = kh(
        "sweep",
        "sweep.gin" if name != "signum" else "momentum.gin",
        *size,
        "--data",
        corpus,
        "--out",
        "sweep",
    )
    table = done.out
    assert "same settings" not in done.err
    results = [json.loads(file.read_text()) for file in pathlib.Path("sweep/results").iterdir()]
    assert sorted(result["config"][parameter] for result in results) == values
    if name == "lengths":
        assert sorted(result["scores"]["own"]["fits"] for result in results) == [0, 100]
        assert re.search(r"\| +fits \|", table)
    else:
        assert len({losses(run)[-1] for run in pathlib.Path("sweep/runs").iterdir()}) == 2


def test_lion_a_schedule_and_an_activation_from_libraries(kh, corpus, tiny):
    bindings = [
        "import jax",
        "Backbone.activation=@jax.nn.mish",
        "Schedule.function=@optax.linear_schedule()",
    ]
    bindings += [
        f"optax.linear_schedule.{x}" for x in ("init_value=0.004", "end_value=0", "transition_steps=40")
    ]
    said = kh(
        "train",
        "models/base",
        "lion.gin",
        *tiny,
        *(f"--gin={b}" for b in bindings),
        "--data",
        corpus,
        "--out",
        "run",
        "--steps",
        21,
    ).err
    assert "Schedule.learning_rate: no effect with @optax.linear_schedule()" in said
    last = json.loads(pathlib.Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["learning_rate"] == pytest.approx(0.002) and last["loss"] < 0.8 * losses("run")[0]


def test_decoding_a_stage_or_a_simple_model_equals_the_full_pass():
    import dataclasses

    import jax
    import numpy as np

    from kh_jax.config.gin_files import load_config
    from kh_jax.extend import Execution
    from kh_jax.models.parameters import AbstractModel
    from tests.models.transformer import test_generator as shared

    def both(abstract_model, weights):
        model, steps = abstract_model.bind(weights), []
        memory = model.condition(model.encode(shared.INPUTS), shared.KEYPHRASES)
        cache, tokens = model.start(memory, 2, 3, 4), np.full((2, 2, 3), shared.VOCABULARY.start)
        for position in range(2):
            found, _, cache = model.step(memory, cache, tokens, np.int32(position))
            steps.append(found.reshape(12, -1))
            tokens = shared.TARGETS[..., position]
        rows = shared.one_row_per_beam()
        by_keyphrase = {name: x[::3] for name, x in rows.items()} | {
            "targets": rows["targets"].reshape(4, 3, 4)
        }
        return steps, model.log_probs(rows), model.log_probs(by_keyphrase).reshape(12, 4, -1)

    gate = dataclasses.replace(load_config(["gate.gin"]).model, backbone=shared.BACKBONES["bert"])
    for config in (gate, load_config(["bag.gin"]).model):
        abstract_model = AbstractModel(config, shared.VOCABULARY, Execution())
        steps, whole, together = jax.jit(both, static_argnums=0)(
            abstract_model, shared.random_weights(abstract_model)
        )
        np.testing.assert_allclose(np.stack(steps, 1), whole[:, :2], atol=1e-4)
        np.testing.assert_allclose(together, whole, atol=1e-4)


def test_a_cloud_launch_needs_the_module_included(kh, bucket, corpus, tiny_bert, monkeypatch):
    shutil.copytree(corpus, bucket / "b" / "c")
    find = hub.find_file
    monkeypatch.setattr(hub, "find_file", lambda _, file: find(tiny_bert, file))
    launch = [
        "launch",
        "tpu",
        "--name",
        "a",
        "--zone",
        "z",
        "--hardware",
        "v5e-8",
        "--dry-run",
        "--include",
        "gate.gin",
    ]
    job = ["--", "train", "gate.gin", "sizes/bert_tiny", "--data", "gs://b/c", "--out", "gs://b/r"]
    job += ["--gin", "Features.source_length=40"]
    assert "gate.py" in kh(*launch, *job, status=2).err
    assert "files/gate.py" in kh(*launch, "--include", "gate.py", *job).out


def test_extend_imports_no_gin():
    script = "import sys, kh_jax.extend; assert not {'gin', 'tensorflow'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
