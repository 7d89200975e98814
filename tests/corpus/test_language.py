import pytest

from kh_jax.corpus import store
from kh_jax.corpus.prepare import prepare
from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError
from tests import toy

GERMAN = [
    {
        "headline": f"Bürgermeister eröffnet Brücke {n}",
        "article": f"Der Bürgermeister hat am Montag die Brücke {n} eröffnet. Sie verbindet die "
        "Altstadt mit dem Hafen und soll den Verkehr in der Innenstadt deutlich verringern.",
    }
    for n in range(10)
]


def prepared(folder, rows, name="corpus", **options):
    return prepare(toy.write_jsonl(folder / "a.jsonl", rows), folder / name, **options)


def test_the_language_is_detected_and_a_wrong_one_refused(tmp_path):
    assert prepared(tmp_path, GERMAN).language == "de"
    with pytest.raises(UserError, match="in German, not English"):
        prepared(tmp_path, GERMAN, "wrong", language="en")


def test_a_few_rows_in_another_language_are_counted_and_many_are_refused(tmp_path):
    corpus = prepared(tmp_path, [*toy.stories(110), *GERMAN[:2]])
    assert corpus.language == "en" and corpus.manifest["dropped"] == {"article is written in German": 2}
    mixed = [*toy.stories(110), *GERMAN, *GERMAN]
    with pytest.raises(UserError, match="20 of the 130 train rows are not in English"):
        prepared(tmp_path, mixed, "mixed")
    assert sum(prepared(tmp_path, mixed, "mixed", language="mul").splits.values()) == 120


def test_training_refuses_a_language_other_than_its_own(kh, tiny, tmp_path):
    train = ["train", "models/base", *tiny, "--data", prepared(tmp_path, GERMAN).location]
    said = kh(*train, "--gin", "Features.language='fr'", "--out", tmp_path / "run", status=2).err
    assert "Bind Features.language = 'de'" in said


def test_only_a_split_that_grows_with_the_corpus_is_sampled_for_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "DEFAULT_EVALUATION_LIMIT", 3)
    corpus = prepared(tmp_path, toy.stories(192), test_size=8)
    data = Dataset(corpus.location)
    assert corpus.splits["validation"] > 4
    assert [len(data.split(*x).records) for x in ((["validation"],), (["validation"], 4), (["test"],))] == [
        3,
        4,
        8,
    ]
