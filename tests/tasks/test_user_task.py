"""A user's own seqio Tasks, through the commands."""

import json
import subprocess
import sys

import pytest

from tests import toy

TASKS = """
import itertools, seqio, tensorflow as tf

def split(line):
    parts = tf.strings.split(line, "\\t")
    return {"inputs": parts[0], "targets": parts[1]}

def first_word(text, example=None, is_target=False):
    assert example["inputs_pretokenized"].startswith(b"Officials")
    return text.split()[0].upper()

def same_actor(targets, predictions):
    assert all(word.isupper() for word in targets)
    same = sum(map(str.__eq__, targets, predictions))
    return {"same_actor": seqio.metrics.Scalar(100 * same / len(targets))}

def likelihood(targets, scores):
    return {"likelihood": scores.mean(), "picture": seqio.metrics.Text("not a number")}

def add(name, source, *steps, **more):
    seqio.TaskRegistry.remove(name)
    features = dict.fromkeys(["inputs", "targets"], seqio.Feature(seqio.ByteVocabulary()))
    steps = [seqio.map_over_dataset(split), seqio.preprocessors.tokenize, *steps]
    seqio.TaskRegistry.add(name, source, features, steps, **more)

def of(dataset):
    return seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: dataset(), ["train"])

lines = seqio.TextLineDataSource({"train": HERE + "/a.tsv", "validation": HERE + "/b.tsv"})
add("mine", lines, postprocess_fn=first_word, metric_fns=[same_actor, likelihood])
add("cached", lines, seqio.CacheDatasetPlaceholder(required=True))
add("repeats", of(lambda: tf.data.Dataset.from_tensors("a\\tb").repeat()))
add("filtered", of(lambda: tf.data.Dataset.from_tensors("a\\tb").repeat().filter(lambda x: True)))
add("cycles", of(lambda: tf.data.Dataset.from_generator(lambda: itertools.cycle(["a\\tb"]), tf.string, ())))
seqio.set_global_cache_dirs([HERE + "/seqio"])
for name, rate in {"both": 2, "lopsided": 1e9}.items():
    seqio.MixtureRegistry.remove(name)
    if "kh_jax_corpus" in seqio.TaskRegistry.names():
        seqio.MixtureRegistry.add(name, [("mine", 1), ("kh_jax_corpus", rate)])
"""


def write_lines(file, stories):
    file.write_text("".join(f"{story['article']}\t{story['headline']}\n" for story in stories))


@pytest.fixture
def task(tmp_path):
    (tmp_path / "my_tasks.py").write_text(f"HERE = {str(tmp_path)!r}\n{TASKS}")
    write_lines(tmp_path / "a.tsv", toy.stories(10, 1))
    # `trained_run` has seen the first of these.
    write_lines(tmp_path / "b.tsv", [*toy.stories(1), *toy.stories(62)[59:]])
    return lambda name: ["--task", name, "--task-module", tmp_path / "my_tasks.py"]


@pytest.fixture
def train(kh, tiny, task, tmp_path):
    def run(name, *more, status=0):
        return kh(
            "train",
            "models/add_fuse_key",
            *tiny,
            *task(name),
            "--out",
            tmp_path / name,
            "--steps",
            2,
            *more,
            status=status,
        ).err

    return run


def test_a_mixture_trains_and_does_not_resume_on_other_data(train, corpus, tmp_path):
    stderr = train("both", "--data", corpus)
    assert "on 58 examples" in stderr and "kh_jax_corpus 0.667, mine 0.333" in stderr
    write_lines(tmp_path / "a.tsv", toy.stories(10, 1))
    assert "Resuming" in train("both", "--data", corpus)
    write_lines(tmp_path / "a.tsv", toy.stories(10, 2))
    assert "has other examples or rates" in train("both", "--data", corpus, status=2)


def test_mistakes_are_named(train, corpus, monkeypatch):
    monkeypatch.setattr("kh_jax.tasks.user_task._MIN_ENDLESS_EXAMPLES", 1000)
    assert "Did you mean 'mine'" in train("mien", status=2)
    assert "'mine' 1.0e-09 of the steps" in train("lopsided", "--data", corpus, status=2)
    assert "add_global_cache_dirs" in train("cached", status=2)
    for name in ("repeats", "filtered", "cycles"):
        assert ".take(N)" in train(name, status=2)


def test_evaluate_calls_the_tasks_own_functions(kh, task, trained_run, corpus):
    evaluate = ["evaluate", trained_run, "-k", 1, "--keyphrases", "gold", "--examples", 3, "--json"]
    scores = kh(*evaluate, *task("mine")).rows[0]
    assert (scores["corpus"], scores["split"], scores["articles"]) == ("mine", "validation", 2)
    assert scores["own"] == {"same_actor": 100, "likelihood": pytest.approx(-1, abs=1)}
    mixed = kh(*evaluate, *task("both"), "--data", corpus, "--split", "validation").rows[0]
    assert mixed["articles"] == 5 and mixed["own"]["mine/same_actor"] == 100


@pytest.mark.slow
def test_a_sweep_runs_on_a_task_and_starts_from_a_run(kh, task, tiny, trained_run, tmp_path):
    (tmp_path / "sweep.gin").write_text(
        f"Sweep.variants = {{'a': ['models/add_fuse_key']}}\nSweep.k = 1\nSweep.keyphrases = 'gold'\n"
        f"Sweep.init_from = {trained_run!r}"
    )
    sweep = [
        "sweep",
        tmp_path / "sweep.gin",
        *task("mine"),
        *tiny,
        "--gin",
        "Training.steps=0",
        "--out",
        tmp_path / "out",
    ]
    assert "same" in kh(*sweep).out
    (result,) = (tmp_path / "out" / "results").iterdir()
    assert json.loads(result.read_text())["scores"]["own"]["same_actor"] == 100
    assert "finished" in kh(*sweep, "--dry-run").out
    write_lines(tmp_path / "a.tsv", toy.stories(10, 2))
    assert "to do" in kh(*sweep, "--dry-run").out


@pytest.mark.slow
def test_a_task_that_seqio_has_cached_is_read_from_there(train, tmp_path):
    pytest.importorskip("apache_beam")
    flags = ["--tasks=cached", "--module_import=my_tasks", f"--output_cache_dir={tmp_path / 'seqio'}"]
    result = subprocess.run(
        [sys.executable, "-m", "seqio.scripts.cache_tasks_main", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    (tmp_path / "a.tsv").unlink()
    assert "on 10 examples" in train("cached")
