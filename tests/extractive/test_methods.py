import random
import subprocess
import sys

import pytest

from kh_jax.errors import UserError
from kh_jax.extractive import methods
from kh_jax.extractive.methods import BACKENDS, METHODS, extract, fill

STORY = [
    "Nobody expected rain on Tuesday.",
    "The harbour ferry stopped when the harbour ferry crew went on strike.",
    "A baker sold out of buns.",
    "The ferry crew want higher pay.",
    "Harbour officials said the strike would end soon.",
]
ARTICLE = " ".join(STORY)


def test_takes_sentences_by_rank_until_one_does_not_fit():
    assert fill([2, 0, 1, 3], [4, 5, 6, 1], words=11) == [0, 2]
    assert fill([2, 0, 1, 3], [4, 5, 6, 1], words=10) == [0, 2]
    assert fill([2, 3], [4, 5, 6, 1], words=3) == [2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_lead_takes_the_opening_and_the_others_find_the_topic(backend):
    extracts = dict(zip(METHODS, extract(ARTICLE, 12, backend), strict=True))
    assert extracts.pop("lead") == STORY[0]
    for method in ("luhn", "textrank", "sumbasic"):
        assert extracts[method] == STORY[1]


def test_a_long_first_choice_is_cut_at_words_as_written():
    assert extract("One, two, three and four. Five.", 3)[0] == "One, two, three"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("article", "expected"),
    [
        ("", ""),
        (" \n", ""),
        ("Ferry stops.", "Ferry stops."),
        ("Ferry stops. " * 40, "Ferry stops."),
        ("word " * 9, "word word word word"),
        ("It is so. And so it was. They were not.", "It is so."),
        ("12 34 56.\n\n78 90 12.", "12 34 56."),
        ("Ferry crews strike. Bakers sell buns.", "Ferry crews strike."),
    ],
)
def test_articles_with_nothing_to_rank_give_their_opening(article, expected, backend):
    assert extract(article, 4, backend) == (expected,) * 7


def test_capitals_change_nothing():
    assert extract(ARTICLE.upper(), 20) == tuple(text.upper() for text in extract(ARTICLE, 20))


def test_five_thousand_sentences():
    rng = random.Random(0)
    sentences = ["Town " + " ".join(f"w{rng.randrange(3000)}" for _ in range(11)) + "." for _ in range(5000)]
    known = set(sentences)
    for text in extract(" ".join(sentences)):
        chosen = methods.split_sentences(text)
        assert len(chosen) == 4
        assert known.issuperset(chosen)


def test_sentences_past_the_limit_are_counted(monkeypatch, caplog):
    monkeypatch.setattr(methods, "MAX_SENTENCES", 3)
    assert extract(ARTICLE, 12) == extract(" ".join(STORY[:3]), 12)
    assert "leave out the last 2" in caplog.text


def test_bad_settings_name_the_fix(monkeypatch):
    with pytest.raises(UserError, match="Did you mean 'sumy'"):
        extract("", backend="summy")
    with pytest.raises(UserError, match="1 or more"):
        extract(ARTICLE, words=0)
    monkeypatch.delitem(sys.modules, BACKENDS["sumy"], raising=False)
    monkeypatch.setitem(sys.modules, "sumy.models.dom", None)
    with pytest.raises(UserError, match="pip install sumy"):
        extract("", backend="sumy")


def test_the_native_back_end_loads_no_heavy_library():
    script = (
        "import sys, kh_jax.extractive.parallel as p, kh_jax.extractive.shorten;"
        f"list(p.extract_all([{ARTICLE!r}], 12));"
        "print(*{'jax', 'tensorflow', 'sumy', 'loky'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_chinese_is_summarised():
    sentences = [
        f"第{n}号图书馆的墙上出现了{kind}，市政府说将尽快修好。"
        for n, kind in enumerate(["裂缝", "水渍", "霉斑"] * 3)
    ]
    for language in ("en", "zh"):
        extracts = extract("".join(sentences), language=language)
        assert all(len(parts := text.split()) == 2 and set(parts) <= set(sentences) for text in extracts)
