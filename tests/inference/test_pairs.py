import json

import pytest

from kh_jax import Headline
from kh_jax.corpus.store import Corpus
from kh_jax.inference.pairs import choose_pairs
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.ranking import run_with_checker
from kh_jax.metrics.evidence import Evidence
from tests import toy

ENTAILMENT = {
    "Dalby in cup final": 0.4,
    "Dalby beat Lindvik": 0.01,
    "Lindvik beat Dalby": 0.8,
    "Lindvik beat Dalby in the cup final": 0.99,
    "Dalby beat Lindvik in the cup final": 0.0,
}


def test_a_pair_is_the_likeliest_clear_pass_and_the_likeliest_failure():
    asked = []

    def checker(pairs):
        asked.extend(text for _, text in pairs)
        return [ENTAILMENT[text] for _, text in pairs]

    samples = [Headline(text, "Dalby", -1) for text in ENTAILMENT]
    evidence = Evidence("Lindvik beat Dalby 3-0 in the cup final on Sunday.")
    generators = [choose_pairs([group], evidence, 0.2) for group in (samples, samples[2:4])]
    both, all_true = run_with_checker(generators, checker)
    assert [each.text for each in both.headlines] == ["Lindvik beat Dalby", "Dalby beat Lindvik"]
    assert not all_true.headlines and all_true.why_fewer and list(ENTAILMENT)[-1] not in asked


@pytest.fixture
def command(trained_run, tmp_path, monkeypatch):
    """The checker passes a headline that stands in its article."""

    def checker(pairs):
        return [float(text.lower() in evidence.lower()) for evidence, text in pairs]

    monkeypatch.setattr(Pipeline, "checker", lambda *_: checker)
    monkeypatch.setattr("kh_jax.inference.pipeline._CHUNK_PER_CPU_HOST", 4)
    rows = [story | {"keyphrase": story["headline"].split(" ", 2)[2]} for story in toy.stories(12)]
    file = toy.write_jsonl(tmp_path / "news.jsonl", [*rows, {"id": "blank", "article": "..."}])
    return "pairs", trained_run, file, "--free-candidates", "--top-p", 1, "--beam", 16, "--out"


def test_pairs_go_on_after_a_stop_and_train_a_model(kh, command, trained_run, tiny, tmp_path, monkeypatch):
    assert "Article blank gives no pair" in kh(*command, tmp_path / "whole.jsonl").err
    rows = list(map(json.loads, (tmp_path / "whole.jsonl").read_text().splitlines()))
    assert rows and all(row["headline"].lower() in row["article"].lower() for row in rows)
    assert all(row["keyphrase"] for row in rows)
    assert not any(row["rejected"].lower() in row["article"].lower() for row in rows)

    stream, firsts = Pipeline.stream, []

    def stopping(self, records, *rest):
        firsts.append(records[0].id)
        if len(firsts) == 2:
            raise KeyboardInterrupt
        return stream(self, records, *rest)

    monkeypatch.setattr(Pipeline, "stream", stopping)
    kh(*command, tmp_path / "pairs.jsonl", status=130)
    kh(*command, tmp_path / "pairs.jsonl")
    assert firsts.count("s0") == 1
    assert (tmp_path / "pairs.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()

    none = "--validation-size", 0, "--test-size", 0
    kh(
        "prepare",
        tmp_path / "pairs.jsonl",
        "--out",
        tmp_path / "corpus",
        "--rejected-column",
        "rejected",
        *none,
    )
    assert {
        (r.headline, r.columns["rejected"], *r.keyphrases)
        for r in Corpus.open(tmp_path / "corpus").records("train")
    } == {(row["headline"], row["rejected"], row["keyphrase"]) for row in rows}
    more = "--init-from", trained_run, "--data", tmp_path / "corpus", "--out", tmp_path / "run", "--steps", 0
    kh("train", "models/add_fuse_key", "objectives/preference", *tiny, *more)


@pytest.mark.parametrize(
    ("flags", "message"), [(["--no-check"], "fails the check"), (["--beam", 1], "two samples")]
)
def test_settings_that_can_give_no_pair_are_refused(kh, command, tmp_path, flags, message):
    assert message in kh(*command, tmp_path / "a.csv", *flags, status=2).err
