import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import kh_jax
from kh_jax.decoding.settings import ENGLISH_CHECKERS
from kh_jax.export.native import write_export
from kh_jax.inference.checker import Checker
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import read_model
from kh_jax.reading.record import Record
from tests import toy

STORY = toy.stories(63)[-1]


def test_the_checker_travels_in_an_export_and_can_be_turned_off(kh, trained_run, tiny_checker, tmp_path):
    saved, own = read_model(trained_run), shutil.copytree(tiny_checker, tmp_path / "nli")
    decoding = dataclasses.replace(saved.config.decoding, check=True, checker=str(own))
    config = dataclasses.replace(saved.config, decoding=decoding)
    write_export(dataclasses.replace(saved, config=config), tmp_path / "model")
    shutil.rmtree(own)
    arguments = "generate", tmp_path / "model", toy.write_jsonl(tmp_path / "new.jsonl", [STORY]), "--json"

    (row,) = kh(*arguments, "--min-support", 1).rows
    assert row == {
        "id": STORY["id"],
        "headlines": [],
        "why_fewer": "The article supports none of the candidates.",
    }
    (row,) = kh(*arguments, "--min-support", 0).rows
    assert len(row["headlines"]) == 3 and "why_fewer" not in row
    for headline in row["headlines"]:
        assert headline["evidence"] == STORY["article"] and 0 <= headline["support"] < 1
    (row,) = kh(*arguments, "--no-check").rows
    assert [set(each) for each in row["headlines"]] == [{"text", "keyphrase", "score", "unsupported"}] * 3


@pytest.mark.parametrize(("entailment", "searched"), [(1.0, [3]), (0.0, [3, 3])])
def test_spare_keyphrases_are_searched_only_for_an_article_that_is_short(
    trained_run, monkeypatch, entailment, searched
):
    model, counts = Pipeline(read_model(trained_run)), []
    run = model.searcher.run

    def counting(jobs, *rest):
        counts.append(len(jobs[0].phrases))
        return run(jobs, *rest)

    monkeypatch.setattr(model.searcher, "run", counting)
    monkeypatch.setattr(model, "checker", lambda _: lambda pairs: [entailment] * len(pairs))
    (outcome,) = model.stream([Record("", STORY["article"])], 1, model.settings(check=True))
    assert counts == searched and len(outcome.headlines) == entailment


@pytest.mark.slow
def test_four_devices_check_as_one_does(tiny_checker):
    pairs = [(story["article"], story["headline"]) for story in toy.stories(7)]
    code = (
        f"from kh_jax.inference.checker import Checker; print(*Checker({tiny_checker!r}, 'float32')({pairs}))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    )
    np.testing.assert_allclose(
        np.array(printed.split(), float), Checker(tiny_checker, "float32")(pairs), rtol=1e-4
    )


def test_a_model_that_is_no_checker_is_refused(tiny_bert):
    with pytest.raises(kh_jax.UserError, match="with the label 'entailment'"):
        Checker(tiny_bert)


@pytest.mark.slow
@pytest.mark.parametrize("name", ENGLISH_CHECKERS)
def test_the_real_checkers_give_transformers_probabilities(name):
    import torch
    import transformers

    sentence = "Lindvik beat Dalby 3-0 in the cup final on Sunday."
    pairs = [
        (sentence, "Lindvik wins cup final"),
        (sentence, "Dalby wins cup final"),
        (sentence * 14, "Dalby lost at home"),
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        logits = model(**tokenizer(pairs, padding=True, return_tensors="pt")).logits
    found = Checker(name, "float32")(pairs)
    np.testing.assert_allclose(found, logits.softmax(-1)[:, model.config.label2id["entailment"]], rtol=0.01)
    assert found[0] > found[1]
