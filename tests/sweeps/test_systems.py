"""The keyphrase-aware paper's Transformer systems and keyphrase methods, from training to scores.

PT-GEN and SEASS are with the other recurrent models, in tests/models/recurrent.
"""

import pytest

from tests import toy

pytestmark = pytest.mark.slow

SYSTEMS = [
    "transformer_copy",
    "base",
    "base_diverse",
    "key",
    "filter",
    "add_fuse",
    "stack_fuse",
    "parallel_fuse",
]
SYSTEMS += ["add_fuse_key", "stack_fuse_key", "parallel_fuse_key"]
STORIES = [story | {"keyphrases": [story["headline"].split(" ", 2)[2]]} for story in toy.stories(30)]
# Filter sees little but the keyphrase, so no two stories share one.
STORIES = list({story["keyphrases"][0]: story for story in STORIES}.values())


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    from kh_jax.corpus.prepare import prepare

    folder = tmp_path_factory.mktemp("few")
    rows = [story | {"queries": [story["headline"].lower()]} for story in STORIES]
    file = toy.write_jsonl(folder / "few.jsonl", rows)
    return file, prepare([file], folder / "corpus", validation_size=0, test_size=0).location


def train(kh, model, size, corpus, run):
    # Filter's attention is nearly flat. At a high rate its gate settles on copying before it learns a word.
    rate, steps = (1e-3, 600) if model == "filter" else (1e-2, 150)
    settings = ["--gin", "Backbone.dropout=0.0", "--gin", f"Schedule.learning_rate={rate}", "--steps", steps]
    kh("train", f"models/{model}", *size, *settings, "--data", corpus, "--out", run)


@pytest.mark.parametrize(
    ("model", "family"), [*((name, "bert") for name in SYSTEMS), ("prompt", "t5"), ("stack_fuse_key", "t5")]
)
def test_a_system_memorises_a_few_stories(kh, few, tmp_path, request, model, family):
    file, corpus = few
    train(kh, model, toy.size_arguments(request.getfixturevalue(f"tiny_{family}")), corpus, tmp_path)
    rows = kh("generate", tmp_path, file, "--json").rows
    assert [row["headlines"][0]["text"] for row in rows] == [story["headline"] for story in STORIES]
    (scores,) = kh(
        "evaluate", tmp_path, "--data", corpus, "--split", "train", "--keyphrases", "gold", "--json"
    ).rows
    assert (
        scores["rouge2@3"]
        == scores["retrieval"]["k=1"]["hit@1"]
        == scores["retrieval"]["human"]["hit@1"]
        == 100
    )


@pytest.mark.parametrize(("model", "name"), [("slot", "slot"), ("keyphrase_seq2seq", "seq2seq")])
def test_a_keyphrase_model_memorises_and_serves_a_headline_model(
    kh, few, tiny, trained_run, tmp_path, model, name
):
    (file, corpus), run = few, tmp_path / "run"
    train(kh, model, tiny, corpus, run)
    (scores,) = kh("evaluate", run, "--data", corpus, "--split", "train", "--json").rows
    assert scores["em@1"] == scores["tfidf"]["em@1"] == 100
    assert [row["keyphrases"] for row in kh("keyphrases", file, "--run", run, "-k", 1, "--json").rows] == [
        s["keyphrases"] for s in STORIES
    ]
    assert "writes no headlines" in kh("generate", run, file, status=2).err

    kh("export", trained_run, "--keyphrases", run, "--out", tmp_path / "export")
    articles = toy.write_jsonl(tmp_path / "a.jsonl", [{"article": story["article"]} for story in STORIES])
    rows = kh("generate", tmp_path / "export", articles, "--json").rows
    assert [[row["headlines"][0]["keyphrase"]] for row in rows] == [story["keyphrases"] for story in STORIES]
    assert (
        kh("evaluate", trained_run, "--keyphrases", run, "--data", corpus, "--split", "train", "--json").rows[
            0
        ]["keyphrases"]
        == name
    )
