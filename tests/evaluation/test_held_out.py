"""No score comes from an article that a model was trained on."""

import pytest

from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.store import Corpus
from kh_jax.data.trained_articles import article_hashes, is_trained, read_training_hashes
from tests import toy


@pytest.fixture(scope="module")
def overlapping(corpus, tmp_path_factory):
    """Each held-out split has two of the training articles of `corpus`, spelled a little differently, and
    three articles that are new."""
    folder, old = tmp_path_factory.mktemp("overlapping"), Corpus.open(corpus).records("train")
    seen = [
        {"article": old[n].article.upper().replace(".", " ."), "headline": old[n].headline} for n in range(4)
    ]
    new = toy.stories(80)[59:]
    files = {"validation": [*seen[:2], *new[:3]], "test": [*new[3:6], *seen[2:]]}
    files = {split: toy.write_jsonl(folder / f"{split}.jsonl", rows) for split, rows in files.items()}
    train = [{"article": f"Traders expected the change {n}.", "headline": "The change"} for n in range(8)]
    return prepare(toy.write_jsonl(folder / "train.jsonl", train), folder / "corpus", **files).location


def test_evaluate_leaves_out_what_a_run_or_its_export_trained_on(
    kh, trained_run, overlapping, corpus, tmp_path
):
    kh("export", trained_run, "--out", tmp_path / "export")
    done = kh("evaluate", tmp_path / "export", "--data", overlapping, "-k", 1, "--json")
    assert (done.rows[0]["articles"], done.rows[0]["trained_on"]) == (
        3,
        2,
    ) and "Left out 2 of the 5" in done.err
    first = ["--split", "validation", "--data", overlapping, "--examples", 5]
    assert "2 more are left out" in kh("evaluate", trained_run, "-k", 1, *first).out


@pytest.mark.parametrize("flag", ["--init-from", pytest.param("--teacher", marks=pytest.mark.slow)])
def test_the_digest_is_inherited(kh, trained_run, overlapping, corpus, tiny, tmp_path, flag):
    configs = ["models/key", "objectives/distillation"] if flag == "--teacher" else ["models/key"]
    places = ["--data", overlapping, "--out", tmp_path / "run", "--steps", 1]
    assert "Validation leaves out 2 examples" in kh("train", *configs, *tiny, flag, trained_run, *places).err
    digest = read_training_hashes(tmp_path / "run")
    for location, split, expected in ((corpus, "train", 48), (overlapping, "train", 8), (corpus, "test", 0)):
        articles = (record.article for record in Corpus.open(location).records(split))
        assert is_trained(article_hashes(articles), digest).sum() == expected
    assert len(digest) == 56
