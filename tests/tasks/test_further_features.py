"""A Task's features besides the article and the headline reach the batch, or are named."""

import sys

import numpy as np
import pytest

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.gin_files import load_config
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.batches import Batches
from kh_jax.data.cache_request import CacheRequest
from kh_jax.data.token_cache import open_cache
from kh_jax.errors import UserError

TASK = """
import seqio, tensorflow as tf

rows = {
    "inputs": ["Peru cuts rail fares", "Chile bans bank fees", "Kenya backs fuel prices"],
    "targets": ["Peru", "Chile", "Kenya"],
    "rejected": ["Spain", "Japan said", "Ghana"],
    "weight": [0.5, 2.0, 0.0],
    "year": [1999, 2021, 7],
    "url": ["a", "b", "c"],
}
dataset = tf.data.Dataset.from_tensor_slices
seqio.TaskRegistry.remove("mine")
seqio.TaskRegistry.add(
    "mine",
    seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: dataset(rows), ["train"]),
    dict.fromkeys(["inputs", "targets", "rejected"], seqio.Feature(seqio.ByteVocabulary())),
    [seqio.preprocessors.tokenize],
)
"""


@pytest.fixture
def read(tiny_bert, tmp_path):
    (tmp_path / "mine.py").write_text(TASK)
    config, tokenizer = load_config(["models/base"], ["Training.batch_size=3"]), read_tokenizer(tiny_bert)

    def read(**extra):
        request = CacheRequest(
            config.features, tokenizer, None, "mine", str(tmp_path / "mine.py"), ExtraFeatures(**extra)
        )
        tasks = open_cache(request)["train"]
        return tasks[0], Batches(tasks, config).batch(0), tokenizer

    return read


def test_text_and_numbers_reach_the_batch_and_a_weight_always_does(read):
    task, batch, tokenizer = read(tokens=("rejected",), floats=("year",))
    rows = zip(
        *(map(tokenizer.decode, batch[x]) for x in ("targets", "rejected")),
        batch["year"],
        batch["weight"],
        strict=True,
    )
    assert set(rows) == {("peru", "spain", 1999, 0.5), ("chile", "japan said", 2021, 2), ("", "", 0, 0)}
    assert batch["year"].dtype == np.float32 and batch["rejected"].shape == batch["targets"].shape
    assert task.unread == ["url"] and task.counts["zero_weight"] == 1


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "declares the feature 'rejected', and nothing reads it"),
        ({"tokens": ("rejected",), "floats": ("yeer",)}, "does not give. Did you mean 'year'"),
        (
            {"tokens": ("rejected",), "floats": ("url",)},
            "mine:1 cannot be used: the url is not a finite number",
        ),
    ],
)
def test_a_feature_that_is_unread_missing_or_no_number_is_an_error(read, extra, message):
    with pytest.raises(UserError, match=message):
        read(**extra)


def test_a_change_behind_a_function_or_in_an_imported_module_is_noticed(kh, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    module = TASK.replace('"rejected"], seqio', "], seqio").replace(
        "dataset = ",
        f"import helper_of_mine\nrows['weight'][0] = float(open('{tmp_path}/w').read())\ndataset = ",
    )
    (tmp_path / "mine.py").write_text(module)
    (tmp_path / "helper_of_mine.py").write_text("")

    def train(out, weight):
        (tmp_path / "w").write_text(weight)
        task = ["--task", "mine", "--task-module", tmp_path / "mine.py"]
        return kh("train", "models/base", *tiny, *task, "--out", tmp_path / out, "--steps", 0).err

    assert "from 0.5 to 2" in train("first", "0.5") and "Tokenising" not in train("second", "0.5")
    assert "from 1 to 2" in train("changed", "1")
    assert "from 0.5 to 2" in train("first", "1")  # A run that resumes keeps its data.
    (tmp_path / "helper_of_mine.py").write_text("# Edited.")
    assert "Tokenising" in train("edited", "0.5")
    del sys.modules["helper_of_mine"]
