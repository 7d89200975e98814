"""A keyphrase far down an article is found, read and written about."""

from collections import Counter

import pytest

import kh_jax
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.cli.main import main
from kh_jax.config.sections import Features
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.reading.record import Record
from tests import toy

FILLER = "Traders had expected the move. " * 12
TWO_STORIES = (
    f"Officials said Peru bans bank fees by 3 percent. {FILLER}Officials said Kenya cuts rail fares."
)


@pytest.mark.parametrize("keyphrase", ["RAIL FARES", "rail fare", "Officials' rail plan"])
def test_training_reads_the_passage_of_its_keyphrase(tiny_t5, keyphrase):
    tokenizer, counts = read_tokenizer(tiny_t5), Counter()
    featurizer = TrainingFeaturizer(Features("lead_and_passage", source_length=40), tokenizer)
    (example,) = toy.examples(
        featurizer, [Record("", TWO_STORIES, "Kenya cuts", keyphrases=(keyphrase,))], counts
    )
    read = tokenizer.decode(example["inputs"])
    assert (
        "Peru bans bank fees" in read and "Kenya cuts rail fares" in read and not counts["unread_keyphrases"]
    )


@pytest.mark.parametrize("model", ["prompt", "add_fuse_key"])
@pytest.mark.slow
def test_each_keyphrase_is_searched_with_its_own_passage(model, corpus, tiny, tmp_path):
    arguments = [f"models/{model}", *tiny, "--gin", "Features.source='lead_and_passage'", "--steps", "30"]
    assert main(["train", *arguments, "--data", corpus, "--out", str(tmp_path / "run")]) == 0
    loaded, phrases = kh_jax.load(tmp_path / "run", dtype="float32"), ["bank fees", "rail fares"]

    def scores(article):
        return [each.score for each in loaded.headlines(article, 2, phrases, require_keyphrase=True)[0]]

    (early, late), (same, other) = scores(TWO_STORIES), scores(TWO_STORIES.replace("Kenya", "Japan"))
    assert early == pytest.approx(same, abs=1e-6) and late != pytest.approx(other, abs=1e-6)
    (written,) = loaded.headlines(TWO_STORIES, 1, "rail fares", require_keyphrase=True)[0]
    assert loaded.check(TWO_STORIES, written.text, "rail fares")[0][0].score == pytest.approx(
        written.score, abs=1e-4
    )


def test_the_recipes_tagger_finds_phrases_past_its_source_length(kh, corpus, tiny, tmp_path):
    kh("train", "runs/keyphrases", *tiny, "--data", corpus, "--out", tmp_path / "tagger", "--steps", 2)
    file = toy.write_jsonl(tmp_path / "new.jsonl", [{"article": TWO_STORIES}])
    (row,) = kh("keyphrases", file, "--run", tmp_path / "tagger", "-k", 20, "--json").rows
    assert {"Peru", "Kenya"} <= {word for phrase in row["keyphrases"] for word in phrase.split()}


def test_a_late_keyphrase_has_a_passage_without_the_lead(tiny_t5):
    featurizer = TrainingFeaturizer(Features("lead_and_passage", source_length=40), read_tokenizer(tiny_t5))
    passage = featurizer.text_from_passage("So ... " + TWO_STORIES, "rail fares")
    assert TWO_STORIES.endswith(passage) and "Kenya cuts" in passage and "Peru" not in passage
    assert featurizer.text_from_passage(TWO_STORIES, "bank fees") is None
