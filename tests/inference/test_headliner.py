import itertools
import types

import pytest

import kh_jax
from kh_jax.config.bindings import override
from kh_jax.config.sections import Features
from kh_jax.inference.searcher import Hypothesis, Job
from kh_jax.inference.settings import override_decoding
from kh_jax.inference.writer import write
from kh_jax.reading.record import Record
from tests import toy

STORIES = toy.stories(63)[-4:]
ARTICLES = [story["article"] for story in STORIES]


@pytest.fixture(scope="module")
def model(trained_run):
    return kh_jax.load(trained_run)


def texts(results):
    return [[headline.text for headline in headlines] for headlines in results]


def test_keyphrases_by_article(model):
    first, second, third, _ = model.headlines(
        ARTICLES, keyphrases=[STORIES[0]["headline"], None, ["March", "Traders"], None]
    )
    assert isinstance(first[0], kh_jax.Headline) and str(first[0]) == STORIES[0]["headline"]
    assert all(headline.keyphrase in ARTICLES[1] for headline in second)
    assert [headline.keyphrase for headline in third] == ["March", "Traders", "March"]


@pytest.mark.parametrize("settings", [{}, {"top_p": 1.0, "seed": 5}])
def test_an_articles_headlines_do_not_depend_on_its_neighbours(model, settings):
    assert (
        texts(model.headlines(ARTICLES, **settings))[:2]
        == texts(model.headlines(ARTICLES[1::-1], **settings))[::-1]
    )


@pytest.mark.parametrize(
    ("limits", "min_words"),
    [
        ({"max_words": 20}, 5),
        ({"max_characters": 70}, 5),
        ({"max_words": 3, "max_characters": 70}, 3),
        ({"max_words": 20, "max_characters": 30}, 2),
        ({"max_characters": 8}, 1),
        ({"max_characters": 30, "min_words": 4}, 4),
    ],
)
def test_a_limit_lowers_the_models_minimum_only_as_far_as_needed(model, limits, min_words):
    config = override(model.saved.config, {"Decoding.min_words": 5})
    assert override_decoding(config, limits).min_words == min_words


def test_the_seed_changes_samples(model):
    assert texts(model.headlines(ARTICLES, top_p=1.0, seed=5)) != texts(
        model.headlines(ARTICLES, top_p=1.0, seed=6)
    )


def test_a_long_input_is_read_a_chunk_at_a_time(model, monkeypatch):
    monkeypatch.setattr("kh_jax.inference.pipeline._CHUNK_PER_CPU_HOST", 4)
    counter = itertools.count()
    next(model.stream((Record(str(n), ARTICLES[0]) for n in counter), 3, model.settings()))
    assert next(counter) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"articles": ["Peru bans wheat", "..."]}, "Article 1: The article has no words"),
        ({"articles": ARTICLES, "keyphrases": ["one"]}, "one entry of keyphrases per article"),
        ({"articles": [None]}, "must be strings"),
        ({"articles": ARTICLES, "max_chars": 5}, "Did you mean 'max_characters'"),
    ],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(kh_jax.UserError, match=message):
        model.headlines(**arguments)


class Scripted:
    """A searcher that offers these texts, in order, for every keyphrase."""

    def __init__(self, tokenizer, offers):
        self.tokenizer, self.offers = tokenizer, offers
        self.runner = types.SimpleNamespace(features=Features())

    def run(self, jobs, *_):
        found = [Hypothesis(text, -1.0, tuple(self.tokenizer.encode([text])[0])) for text in self.offers]
        return [[found for _ in job.phrases] for job in jobs]


def write_unchecked(searcher, jobs, k, decoding):
    return [selection.headlines for selection in write(searcher, None, jobs, k, decoding)]


def test_without_a_checker_lower_beams_ban_nothing_and_no_evidence_is_read(model, monkeypatch):
    monkeypatch.delattr("kh_jax.inference.ranking.Evidence")
    searcher = Scripted(model.saved.tokenizer, ["Peru cuts fees", "Peru cuts fees 9 percent"])
    job = Job("Peru cut fees by 4 percent.", None, ["Peru"])
    assert texts(write_unchecked(searcher, [job], 1, model.settings())) == [["Peru cuts fees"]]
    assert not job.banned


def test_no_headline_comes_twice_and_new_numbers_are_kept_out_or_flagged(model):
    offers = [
        "Peru cuts fees 9 percent",
        "Peru cuts fees",
        "PERU cuts fees!",
        "Fees fall 4 percent, says Ghana",
    ]
    searcher, job = (
        Scripted(model.saved.tokenizer, offers),
        Job("Peru cut fees by 4 percent.", None, ["Peru", "fees"]),
    )
    (kept_out,) = write_unchecked(searcher, [job], 3, model.settings())
    assert [(h.text, h.unsupported) for h in kept_out] == [(offers[1], ()), (offers[3], ("Ghana",))]
    assert job.banned == set(model.saved.tokenizer.encode(["9"])[0])
    assert write_unchecked(searcher, [job], 1, model.settings(allow_new_numbers=True))[0][0].unsupported == (
        "9",
    )


def test_the_search_bans_digits_that_the_article_lacks(model):
    searcher, article = model.searcher, "Peru cut fees by 4 percent, to twelve."
    job = Job(article, searcher.runner.featurizer.sources([Record("", article)])[0], ["7 banks"])
    banned = searcher.banned_tokens(job, model.settings())
    allowed = {searcher.tokenizer.piece(id_) for id_ in (searcher.table.digits & ~banned).nonzero()[0]}
    assert allowed == {" 4", " 1", "2", " 7"}


def test_polish_passes_over_blemished_beams(model):
    offers = [
        "Peru 'cuts fees",
        "Peru cuts Peru's fees",
        "Peru cuts banks' fees",
        "Peru cuts the banks' fees",
        "Fees fall",
    ]
    searcher, job = Scripted(model.saved.tokenizer, offers), Job("Peru cut fees.", None, ["Peru", "fees"])
    assert texts(write_unchecked(searcher, [job], 2, model.settings(polish=True))) == [[offers[2], offers[4]]]
    assert texts(write_unchecked(searcher, [job], 2, model.settings())) == [offers[:2]]


def test_invented_quotations_and_banned_words_are_passed_over(model):
    offers = ["Peru: 'fees must go'", "Peru bans fees", "Peru calls fees 'too high'"]
    searcher, job = Scripted(model.saved.tokenizer, offers), Job('Peru cut "too high" fees.', None, ["Peru"])
    assert write_unchecked(searcher, [job], 1, model.settings())[0][0].unsupported == ('"fees must go"',)
    strict = model.settings(check_quotations=True, banned_words=["BANS"])
    assert texts(write_unchecked(searcher, [job], 3, strict)) == [offers[2:]]


def test_a_keyphrase_that_the_article_lacks_is_flagged(model):
    (found,) = model.headlines(ARTICLES[0], 2, ["copper wire", "expected moves"])
    assert "copper wire" in found[0].unsupported and "expected moves" not in found[1].unsupported


def test_a_name_that_the_tokenizer_lacks_can_be_required(model):
    article = ARTICLES[0] + " Sørby agreed."
    ((found,),) = model.headlines(article, 1, ["Sørby"], require_keyphrase=True, case="title")
    assert "Sørby" in found.text and found.text.istitle()


def test_a_batch_is_sized_by_the_devices_memory(model, monkeypatch):
    runner = model.searcher.runner
    sources = runner.featurizer.sources([Record("", ARTICLES[0])]) * 300

    def sizes(free, count=300):
        monkeypatch.setattr(runner, "free_bytes", lambda: free)
        return [len(inputs) for _, inputs in runner.batches(sources[:count], 1000, lambda: 100)]

    assert sizes(10**9, count=9) == [16]
    assert sizes(10**9) == [256] * 2 and sizes(15_000) == [128] * 3 and sizes(50, count=2) == [1, 1]


def test_prefetching_parts_changes_nothing(model, monkeypatch):
    whole = texts(model.headlines(ARTICLES * 2))
    monkeypatch.setattr("kh_jax.inference.pipeline._PREFETCH_SIZE", 4)
    assert texts(model.headlines(ARTICLES * 2)) == whole
