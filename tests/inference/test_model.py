"""The Python interface, as a guest in another program."""

import concurrent.futures
import contextlib
import os
import pathlib
import random
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import kh_jax
from tests import toy

ARTICLES = [story["article"] for story in toy.stories(63)[-4:]]


@pytest.fixture(scope="module")
def model(trained_run):
    return kh_jax.load(trained_run, dtype="float32")


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, _, **about):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            seen.append(about)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def texts(results):
    return [[headline.text for headline in headlines] for headlines in results]


def test_after_one_call_no_limit_keyphrase_or_k_compiles_anything(trained_run, tiny_checker):
    model, numbers = kh_jax.load(trained_run), random.Random(0)
    with compilations() as first:
        model.headlines(ARTICLES[0], check=True, checker=tiny_checker)
    with compilations() as later:
        for number in range(20):
            phrases = numbers.sample(["March", "Traders", "the change in", "Officials", "move"], number % 6)
            articles = ARTICLES[: 1 + number % 4]
            found = model.headlines(
                articles,
                k=1 + number % 5,
                keyphrases=[phrases] * len(articles),
                max_characters=numbers.randint(30, 90),
                max_words=numbers.randint(5, 30),
                length_penalty=numbers.random(),
                diversity=numbers.random(),
                no_repeat_ngram=numbers.randint(0, 4),
                seed=number,
                checker=tiny_checker,
                min_support=0,
                **{name: numbers.random() < 0.5 for name in ("polish", "require_keyphrase", "check")},
            )
            assert all(found)
    assert first and not later


def test_a_model_can_be_warmed_as_it_loads(trained_run):
    model = kh_jax.load(trained_run, warm=True)
    with compilations() as seen:
        assert len(model.headlines(ARTICLES, 5)[0]) == 5
    assert not seen


def test_an_article_gets_the_same_headlines_alone_and_in_a_shuffled_batch(model):
    stories = toy.stories(40)
    articles = [story["article"] for story in stories]
    phrases = [story["headline"].split()[: number % 4] for number, story in enumerate(stories)]
    alone = [
        texts(model.headlines([article], 5, [own]))[0] for article, own in zip(articles, phrases, strict=True)
    ]
    order = random.Random(0).sample(range(40), 40)
    together = model.headlines([articles[n] for n in order], 5, [phrases[n] for n in order])
    assert texts(together) == [alone[n] for n in order]


def test_numpy_pandas_and_generators_are_taken(model):
    expected = texts(model.headlines(ARTICLES, 2, [["March"], None, "move", None], max_words=5))
    phrases = pd.Series([np.array(["March"]), np.nan, "move", pd.NA], index=[9, 3, 1, 0])
    for articles in (np.array(ARTICLES), pd.Series(ARTICLES, index=[9, 3, 1, 0]), iter(ARTICLES)):
        assert texts(model.headlines(articles, np.int64(2), phrases, max_words=np.int32(5))) == expected


@pytest.mark.parametrize(
    "articles", [{"a": "Peru bans wheat"}, pd.DataFrame({"text": ARTICLES}), 7, None, b"Peru"]
)
def test_what_is_no_list_of_texts_is_refused(model, articles):
    with pytest.raises(kh_jax.UserError, match=type(articles).__name__):
        model.headlines(articles)


def test_errors_can_be_returned_in_their_articles_places(model):
    empty, good, gap = model.headlines(["", ARTICLES[0], np.nan], errors="return")
    assert isinstance(empty, kh_jax.UserError) and "Article 0: The article has no words" in str(empty)
    assert [good] == model.headlines(ARTICLES[0]) and "Article 2" in str(gap) and "float" in str(gap)


def test_threads_get_what_one_gets(model):
    def write(number):
        return texts(model.headlines(ARTICLES[number % 4], 1 + number % 5, max_words=3 + number % 3))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write, range(18))) == list(map(write, range(18)))


def test_your_own_headline_is_scored_and_checked_as_a_written_one_is(model, tiny_checker):
    checking = {"check": True, "checker": tiny_checker, "min_support": 0}
    ((written,),) = model.headlines(ARTICLES[0], 1, "March", **checking)
    own = [written.text, "Ghana says 'all is well' after 77 hours of"]
    ((same, poor),) = model.check(ARTICLES[0], own, "March", max_words=8, banned_words=["hours"], **checking)
    assert (same.score, same.support) == pytest.approx((written.score, written.support), abs=1e-4)
    assert (same.evidence, same.faults) == (written.evidence, ())
    assert poor.score < same.score and {"77", '"all is well"'} <= set(poor.unsupported)
    assert poor.faults == ("more than 8 words", "the banned word 'hours'", "an end in mid-air")
    ((unsure,),) = model.check(ARTICLES[0], written.text, **checking | {"min_support": 1})
    assert unsure.faults == ("support below 1",)
    none, long = model.check(ARTICLES[:2], [None, "wheat " * 70], errors="return")
    assert "no words" in str(none) and "64 tokens" in str(long)


def test_a_banned_word_is_banned_in_every_form(model):
    article = next(story["article"] for story in toy.stories(59) if "tariffs" in story["headline"])
    assert "tariffs" in texts(model.headlines(article, 1, "steel"))[0][0]
    assert not any(
        "tariff" in text for text in texts(model.headlines(article, 3, "steel", banned_words=["tariff"]))[0]
    )
    with pytest.raises(kh_jax.UserError, match="holds the banned word 'tariff'"):
        model.headlines(article, 1, "steel tariffs", require_keyphrase=True, banned_words=["tariff"])


def test_the_manuals_server_answers(trained_run, monkeypatch):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    monkeypatch.setenv("MODEL", trained_run)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {"__name__": "serve"})
    client = names["app"].test_client()
    answer = client.post("/headlines", json={"article": ARTICLES[0], "k": 2, "keyphrases": ["March"]}).json
    assert [each["keyphrase"] for each in answer["headlines"]] == ["March"] * 2 and not answer["why_fewer"]
    for bad in ({}, [], {"article": ARTICLES[0], "k": "many"}, {"article": ARTICLES[0], "keyphrases": 7}):
        refused = client.post("/headlines", json=bad)
        assert refused.status_code == 400 and refused.json["error"]


GUEST = """
import collections, sys, jax, kh_jax
events, before = collections.Counter(), dict(jax.config.values)
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.rpartition("/")[2]]))
assert kh_jax.load(sys.argv[1]).headlines(sys.argv[2])[0]
ours = events.copy()
jax.jit(lambda x: x + 1)(1)
assert {name: jax.config.values[name] for name in before} == before
assert events["cache_misses"] == ours["cache_misses"]
print(ours["cache_misses"], ours["cache_hits"])
"""


@pytest.mark.slow
def test_the_hosts_settings_stay_a_second_process_starts_warm_and_no_cache_is_needed(
    kh, trained_run, tmp_path
):
    def guest(cache):
        command = [sys.executable, "-c", GUEST, tmp_path / "export", ARTICLES[0]]
        done = subprocess.run(
            command, env=os.environ | {"KH_JAX_CACHE": str(cache)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return [int(word) for word in done.stdout.split()], done.stderr

    kh("export", trained_run, "--out", tmp_path / "export")
    (compiled, _), _ = guest(tmp_path / "cache")
    assert compiled >= 3 and guest(tmp_path / "cache")[0] == [0, compiled]
    assert "cannot be written" in guest(tmp_path / "export/README.md/cache")[1]
