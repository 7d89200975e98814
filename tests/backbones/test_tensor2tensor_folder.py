"""Against what the real Tensor2Tensor computed. tensor2tensor/record.py made the folders."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kh_jax
from kh_jax.backbones.tensor2tensor_folder import read_checkpoint
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.resolve import vocabulary_of
from kh_jax.corpus.prepare import prepare
from kh_jax.data.features import Featurizer, pad_rows
from kh_jax.decoding.settings import Decoding
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.models.interface import Execution
from kh_jax.models.parameters import AbstractModel
from kh_jax.reading.record import Record
from kh_jax.sweeps.folder import SweepFolder
from kh_jax.text.words import words
from kh_jax.training.logs import read_metrics
from kh_jax.training.warm_start import read_tensor2tensor_model
from tests import toy

FOLDERS = pathlib.Path(__file__).parent / "tensor2tensor"
BASE = FOLDERS / "transformer_base"


@pytest.fixture(scope="module", params=["transformer_base", "transformer_base_v1"])
def folder(request):
    return FOLDERS / request.param


@pytest.fixture(scope="module")
def donor(folder):
    return read_tensor2tensor_model(str(folder))


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    """A corpus whose training split is the one batch that Tensor2Tensor went on with."""
    place = tmp_path_factory.mktemp("towns")
    train = toy.write_jsonl(place / "train.jsonl", expected(BASE)["stories"])
    return prepare(train, place / "corpus", validation_size=0, test_size=0, keyphrases="headline").location


def sources(donor, folder):
    records = [Record("", story["article"]) for story in expected(folder)["stories"]]
    return records, Featurizer(donor.config.features, donor.tokenizer).sources(records)


def test_text_gets_the_same_ids():
    texts = expected(BASE)["ids"]
    assert read_tokenizer(str(BASE)).encode(list(texts)) == list(texts.values())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text() | st.text("a1 _\\u;.ø"))
def test_any_text_comes_back(text):
    tokenizer = read_tokenizer(str(BASE))
    ((ids, offsets),) = tokenizer.encode_with_offsets([text])
    assert tokenizer.decode(ids) == " ".join(text.split()) and tokenizer.special.isdisjoint(ids)
    covered = {place for start, end in offsets for place in range(start, end)}
    assert all(place in covered for place, character in enumerate(text) if character != " ")


def test_all_weights_load_and_give_the_same_logits(donor, folder):
    abstract_model = AbstractModel(
        donor.config.model, vocabulary_of(donor.config, donor.tokenizer), Execution()
    )
    assert donor.weights.keys() == abstract_model.shapes.keys()
    assert len(donor.weights) == len(read_checkpoint(str(folder)).weights)
    wanted = np.array(expected(folder)["logits"])
    headlines = donor.tokenizer.encode([story["headline"] for story in expected(folder)["stories"]])
    batch = {
        "inputs": pad_rows([source.ids for source in sources(donor, folder)[1]], (len(wanted), 64)),
        "targets": pad_rows([[*ids, 1] for ids in headlines], wanted.shape[:2]),
    }
    real = batch["targets"] >= 0
    np.testing.assert_allclose(
        toy.logits(abstract_model.bind(donor.weights), batch)[real], wanted[real], atol=1e-4, rtol=0
    )


def test_beam_search_gives_the_same_ids(donor, folder):
    searcher = Searcher(
        SavedModel(donor.config, donor.tokenizer, Idf.empty(), donor.weights, {}, None), "float32"
    )
    decoding = Decoding(length_penalty=0.6, no_repeat_ngram=0, allow_new_numbers=True, min_words=0)
    jobs = [
        Job(record.article, source, [None]) for record, source in zip(*sources(donor, folder), strict=True)
    ]
    best = [groups[0][0] for groups in searcher.run(jobs, decoding, beams=4, needed=1)]
    assert [list(each.tokens) for each in best] == [beams[0] for beams in expected(folder)["beams"]]
    scores = [each[0] for each in expected(folder)["beam_scores"]]
    np.testing.assert_allclose([each.score for each in best], scores, atol=1e-4)


def test_a_run_goes_on_with_the_same_losses(kh, folder, stories, tmp_path):
    bindings = [
        "Backbone.dropout=0.0",
        "Training.batch_tokens=None",
        "Training.batch_size=16",
        "Training.length_buckets=1",
    ]
    flags = [word for binding in bindings for word in ("--gin", binding)]
    kh(
        "train",
        folder,
        "--init-from",
        folder,
        *flags,
        "--data",
        stories,
        "--out",
        tmp_path / "run",
        "--steps",
        320,
    )
    rows = list(read_metrics(tmp_path / "run"))
    assert [row["step"] for row in rows] == list(range(301, 321))
    np.testing.assert_allclose([row["loss"] for row in rows], expected(folder)["losses"], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_trials_pause_after_a_share_of_the_steps_that_are_left(kh, corpus, tmp_path):
    tune = {"Schedule.learning_rate": {"low": 0.1, "high": 1.0}}
    settings = {"variants": {"a": [str(BASE), "Training.steps = 306"]}, "tune": tune, "trials": 4, "k": 1}
    (file := tmp_path / "sweep.gin").write_text(
        "".join(f"Sweep.{name} = {x!r}\n" for name, x in settings.items())
    )
    kh(
        "sweep",
        file,
        "--gin",
        f"Sweep.init_from='{BASE}'",
        "--data",
        corpus,
        "--out",
        tmp_path / "out",
        "--share",
        "a",
    )
    trials = SweepFolder(tmp_path / "out").read().trials
    assert [trial["scores"]["step"] for trial in trials] == [302] * 4 + [306] * 2


@pytest.mark.slow
def test_a_keyphrase_model_is_built_on_it_and_outlives_the_folder(kh, stories, tmp_path):
    copy, run = shutil.copytree(BASE, tmp_path / "t2t"), tmp_path / "run"
    train = ["train", "models/add_fuse", "--gin", f"Backbone.name='{copy}'", "--gin", "Training.batch_size=8"]
    kh(*train, "--data", stories, "--out", run, "--steps", 30)
    shutil.rmtree(copy)
    assert "Resuming after step 30" in kh(*train, "--data", stories, "--out", run, "--steps", 31).err
    kh("export", run, "--out", tmp_path / "export")
    model, article = kh_jax.load(tmp_path / "export"), "On day 3, Marlow sells a tram line."
    ((headline,),) = model.headlines(
        article, 1, ["tram line"], require_keyphrase=True, min_words=4, max_words=5
    )
    assert "tram line" in headline.text and len(words(headline.text)) in (4, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"self_attention_type": "dot_product_relative"}, "of the set transformer_base, has hyperparameters"),
        ({"pos": "emb"}, "pos='emb' (only 'timing' is)"),
        ({"layer_postprocess_sequence": "dan"}, "layer_postprocess_sequence='dan'"),
        ({"optimizer": "Adafactor"}, "optimizer='adafactor'"),
        ({"hidden_size": 32}, "has shape"),
        ("vocab.*", "needs one subword vocabulary"),
        ("*.index", "has no checkpoint"),
        ("*.data-*", "cannot be read"),
        ({}, "has done 300 steps. Raise --steps"),
    ],
)
def test_what_cannot_be_used_is_named(kh, stories, tmp_path, changes, message):
    copy = shutil.copytree(BASE, tmp_path / "t2t")
    if isinstance(changes, str):
        next(copy.glob(changes)).unlink()
    else:
        (copy / "hparams.json").write_text(
            json.dumps(json.loads((BASE / "hparams.json").read_text()) | changes)
        )
    assert (
        message
        in kh("train", copy, "--init-from", copy, "--data", stories, "--out", tmp_path / "run", status=2).err
    )
    assert not (tmp_path / "run" / "run.json").exists()
