"""Every shipped recurrent config, through the commands."""

import json

import pytest

from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.errors import UserError
from tests import toy

FAMILY = [
    "summ_hieratt",
    "summ_flat_att",
    "lead_flat_att",
    "doc_hierenc",
    "doc_hierenc_att",
    "doc_hierenc_hieratt",
]
BASELINES = ["abs", "ras_elman", "doc_distraction", "pt_gen", "seass"]
TINY = """
CoarseToFine.embedding_width = 16
CoarseToFine.width = 24
CoarseToFine.key_width = 8
CoarseToFine.encoder_layers = 1
CoarseToFine.decoder_layers = 1
PointerGenerator.embedding_width = 16
PointerGenerator.width = 16
Seass.embedding_width = 16
Seass.width = 24
Abs.embedding_width = 16
Abs.encoder_width = 16
RasElman.width = 16
Distraction.embedding_width = 16
Distraction.width = 16
Distraction.attention_width = 8
Features.source_length = 12
Training.batch_size = 8
Training.length_buckets = 1
Decoding.max_tokens = 8
Decoding.beam = 2
"""


@pytest.fixture
def train(kh, corpus, tmp_path):
    """Trains `tmp_path / "run"` at a tiny size, and returns its logged losses."""

    def run(*configs, steps, bindings=""):
        (tmp_path / "tiny.gin").write_text(TINY + bindings)
        out = tmp_path / "run"
        kh("train", *configs, tmp_path / "tiny.gin", "--data", corpus, "--out", out, "--steps", steps)
        return [json.loads(line)["nll"] for line in (out / "metrics.jsonl").read_text().splitlines()]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILY + BASELINES)
def test_trains_generates_and_evaluates(name, train, kh, corpus, tmp_path):
    rate = "Schedule.learning_rate = 0.03"
    losses = train(f"models/{name}", "sizes/recurrent_small", steps=120, bindings=rate)
    assert losses[-1] < losses[0] / 2

    stories = toy.stories(6)
    articles = toy.write_jsonl(tmp_path / "articles.jsonl", stories)
    rows = kh("generate", tmp_path / "run", articles, "-k", 2, "--json").rows
    assert [row["id"] for row in rows] == [story["id"] for story in stories]
    for row in rows:
        assert len({headline["text"] for headline in row["headlines"]}) == 2
        assert row["headlines"][0]["text"].split()[1].lower() in toy.DEEDS

    (scores,) = kh("evaluate", tmp_path / "run", "--data", corpus, "-k", 2, "--json").rows
    assert scores["failed"] == 0 and scores["rouge1"]["recall"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "configs",
    [
        "models/summ_hieratt runs/paper_coarse_to_fine",
        "models/abs",
        "models/pt_gen",
        "models/doc_distraction",
    ],
    ids=["rmsprop", "sgd", "adagrad", "adadelta"],
)
def test_the_published_optimiser_lowers_the_loss(configs, train):
    losses = train(*configs.split(), steps=100)
    assert max(losses[-3:]) < 0.95 * losses[0]


@pytest.mark.slow
def test_pt_gen_copies_a_word_it_has_never_seen(train, kh, tmp_path):
    # So small a vocabulary leaves out the countries, and training meets them as unknown words.
    bindings = "WordVocabulary.size = 20\nSchedule.learning_rate = 0.03\nPointerGenerator.coverage = True"
    train("models/pt_gen", "sizes/recurrent_small", steps=120, bindings=bindings)
    article = "Officials said Tuvalu cuts ferry levies by 4 percent."
    file = toy.write_jsonl(tmp_path / "new.jsonl", [{"article": article}])
    (row,) = kh("generate", tmp_path / "run", file, "-k", 1, "--json").rows
    assert row["headlines"][0]["text"] == "Tuvalu cuts ferry levies"


@pytest.mark.slow
def test_glove_starts_every_word_table(train, tmp_path):
    from kh_jax.inference.saved_model import read_model

    vector = [i / 8 for i in range(16)]
    (tmp_path / "glove.txt").write_text(f"officials {' '.join(map(str, vector))}\n")
    bindings = f"WordVocabulary.glove = {str(tmp_path / 'glove.txt')!r}\nSchedule.learning_rate = 0"
    train("models/abs", steps=1, bindings=bindings)
    saved = read_model(tmp_path / "run")
    row = saved.tokenizer.ids_by_token()["officials"]
    tables = [table for name, table in saved.weights.items() if name.endswith("/embedding")]
    assert [table[row].tolist() for table in tables] == [vector] * 3


@pytest.mark.parametrize(
    ("name", "binding", "message"),
    [
        ("summ_hieratt", "Features.source = 'article'", "reads segments"),
        ("lead_flat_att", "Features.source = 'extracts'", "reads one sequence"),
        ("seass", "Features.source = 'sentences'", "reads one sequence"),
        ("seass", "Features.extended_vocabulary = True", "only a PointerGenerator"),
    ],
)
def test_features_that_the_model_cannot_read_are_refused(name, binding, message):
    with pytest.raises(UserError, match=message):
        resolve(load_config([f"models/{name}"], [binding]))
