import dataclasses
import json
import string
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kh_jax.errors import UserError
from kh_jax.metrics.rouge import Variant, rouge

GOLDEN = [
    json.loads(line) for line in (Path(__file__).parent / "rouge-1.5.5.jsonl").read_bytes().splitlines()
]
VARIANTS = {
    "-n 2": Variant(),
    "-n 2 -m": Variant(stem=True),
    "-n 2 -m -l 10": Variant(stem=True, limit_words=10),
    "-n 2 -m -b 75": Variant(stem=True, limit_bytes=75),
}


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["prediction"][:20])
def test_scores_equal_the_perl_scripts_when_asked_for_and_by_default_on_ascii(case):
    is_ascii = "".join([case["prediction"], *case["references"]]).isascii()
    for flags, expected in case["scores"].items():
        for unicode in {False, is_ascii}:
            variant = dataclasses.replace(VARIANTS[flags], unicode=unicode)
            means = rouge([case["prediction"]], [case["references"]], variant).means()
            for metric, measures in expected.items():
                found = {name: value / 100 for name, value in means[metric].items()}
                assert found == pytest.approx(measures, abs=1e-4)


@given(st.text(string.printable), st.sampled_from(list(VARIANTS.values())))
def test_ascii_text_has_the_perl_scripts_tokens(text, variant):
    assert variant.tokens(text) == dataclasses.replace(variant, unicode=False).tokens(text)


def test_references_are_pooled_and_articles_averaged():
    # 2 + 1 hits, of 2 + 4 reference words and 2 x 3 predicted; the empty prediction scores 0.
    scores = rouge(["a b c", ""], [["a b", "c x y z", " "], ["a"]], Variant())
    assert scores.each("rouge1", "recall").tolist() == [50, 0]
    assert scores.means()["rouge1"] == {"recall": 25, "precision": 25, "f1": 25}


@pytest.mark.parametrize(
    ("prediction", "reference", "recall"),
    [
        ("Паром снова ходит", "паром не ходит вовсе", 50),
        ("渡轮停航", "渡轮复航。", 75),
        ("नई नाव", "नई सड़क", 50),
        ("Möller ißt Brot", "Müller übt Kritik", 0),
        ("Bà bán cá ở chợ", "Bố bận cả ổ chó", 0),
        ("MÜLLER ÜBT", "Mu\u0308ller übt", 100),
        ("کشتی\u200cها", "خانه\u200cها", 0),
        ("Acme™ wins ❤\ufe0f", "Acme wins", 100),
        ("Acme’s ferry", "Acme's fer\xadry", 100),
    ],
)
def test_words_keep_their_letters(prediction, reference, recall):
    scores = rouge([prediction], [[reference]], Variant(stem=True))
    assert scores.means()["rouge1"]["recall"] == recall
    assert "Unicode" in str(scores.variant)


def test_the_perl_scripts_tokens_say_what_they_lose(caplog):
    scores = rouge(["Möller ißt Brot", "Ferry"], [["Müller übt Kritik"], ["Ferry"]], Variant(unicode=False))
    assert scores.each("rouge1", "f1")[0] == pytest.approx(44.44, abs=0.01)
    assert "Perl" in str(scores.variant) and "1 of 2" in caplog.text


@pytest.mark.parametrize(
    ("language", "prediction", "reference", "f1"),
    [
        ("tr", "İZMİR İÇİN IŞIK", "izmir için ışık", 100),
        ("tr", "KIR", "kir", 0),
        ("az", "BAKI", "Bakı", 100),
        ("el", "ΝΕΟΣ ΔΡΟΜΟΣ", "Νέος δρόμος", 100),
        ("de", "STRASSE", "Straße", 100),
        ("en", "İzmir FIRE", "Izmir fire", 100),
    ],
)
def test_case_folding_follows_the_language(language, prediction, reference, f1):
    assert rouge([prediction], [[reference]], Variant(language=language)).means()["rouge1"]["f1"] == f1


def test_a_word_limit_cuts_text_without_spaces():
    assert Variant(limit_words=2).tokens("渡轮停航") == ["渡", "轮"]


def test_a_byte_cut_may_fall_inside_a_character():
    assert Variant(limit_bytes=5).tokens("паром") == ["па"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: Variant(limit_words=10, limit_bytes=75),
        lambda: Variant(limit_words=0),
        lambda: rouge(["a"], [], Variant()),
        lambda: rouge([], [], Variant()),
        lambda: rouge(["a"], ["a"], Variant()),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(UserError):
        call()
