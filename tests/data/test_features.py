from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.sections import Features
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.data.features import pad_rows
from kh_jax.decoding.constraints import spelling_cost
from kh_jax.decoding.token_table import make_table
from kh_jax.reading.record import Record
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.word_vocabulary import build_word_tokenizer
from kh_jax.text.words import words
from tests import toy


@pytest.fixture(scope="module", params=["tiny_bert", "tiny_t5"])
def tokenizer(request):
    return read_tokenizer(request.getfixturevalue(request.param))


def test_a_users_special_token_stays_text(tokenizer):
    ids = tokenizer.encode(["Kenya [SEP] </s> <pad> [CLS] wheat"])[0]
    assert not {tokenizer.start, tokenizer.end} & set(ids)
    assert tokenizer.decode(ids).endswith("wheat")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(max_size=200), st.text(min_size=1, max_size=60))
def test_any_text_gives_closed_sequences_within_their_lengths(tokenizer, article, headline):
    featurizer = TrainingFeaturizer(Features(source_length=12, target_length=6), tokenizer)
    (example,) = toy.examples(featurizer, [Record("", article, headline)], Counter())
    for name, length in (("inputs", 12), ("targets", 6)):
        assert len(example[name]) <= length
        assert tokenizer.end not in example[name][:-1]
        assert example[name][-1] == tokenizer.end or (name, len(example[name])) == ("targets", length)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.sampled_from(["Kenya", "U.S.", "won't", "4.5%", "1,200", "-", "rail-fares", "ok,"]),
        min_size=1,
        max_size=6,
    )
)
def test_the_token_table_never_undercounts(tokenizer, parts):
    text = " ".join(parts)
    *_, most_words, characters = spelling_cost(
        tokenizer.encode([text])[0], make_table(tokenizer, tokenizer.size)
    )[0]
    assert most_words >= len(words(text)) and characters - 1 >= len(text)


def test_what_is_cut_or_unwritable_is_counted(tokenizer):
    counts = Counter()
    records = [
        Record("", "wheat " * 20, "Kenya <KEN>"),
        Record("", "wheat", "wheat " * 9),
        Record("", "wheat"),
    ]
    assert (
        len(
            toy.examples(
                TrainingFeaturizer(Features(source_length=8, target_length=9), tokenizer), records, counts
            )
        )
        == 2
    )
    assert +counts == {"rows": 3, "cut_sources": 1, "cut_targets": 1, "unwritable_targets": 1, "no_target": 1}


def test_the_papers_keyphrase_keeps_first_pieces(tiny_bert):
    tokenizer = read_tokenizer(tiny_bert)
    ids = TrainingFeaturizer(Features(first_pieces_only=True), tokenizer).keyphrases(["rail strike"])[0]
    assert tokenizer.decode(ids) == "rail s"


def test_a_bert_reads_a_keyphrase_between_its_marks_and_a_t5_bare(tiny_bert, tiny_t5):
    bert, t5 = read_tokenizer(tiny_bert), read_tokenizer(tiny_t5)
    features, phrases = Features(keyphrase_length=4), ["steel tariffs fees", ""]
    (ids,) = bert.encode(["steel tariffs"])
    assert TrainingFeaturizer(features, bert).keyphrases(phrases) == [
        [bert.start, *ids, bert.end],
        [bert.end],
    ]
    assert TrainingFeaturizer(features, t5).keyphrases(phrases) == [*t5.encode(phrases[:1]), [t5.end]]


@pytest.mark.parametrize(("language", "found"), [("fr", 1), ("en", 0)])
def test_a_span_may_hold_the_stop_words_of_its_language(tiny_bert, language, found):
    featurizer = TrainingFeaturizer(Features(target="span", language=language), read_tokenizer(tiny_bert))
    record = Record("", "La banque du Kenya", keyphrases=("banque kenya",))
    assert len(toy.examples(featurizer, [record], Counter())) == found


def test_a_span_points_at_the_keyphrase(tiny_bert):
    tokenizer, counts = read_tokenizer(tiny_bert), Counter()
    records = [
        Record("", "Peru bans zinc exports today", keyphrases=(phrase,)) for phrase in ("Zinc exports", "oil")
    ]
    (example,) = toy.examples(TrainingFeaturizer(Features(target="span"), tokenizer), records, counts)
    first, last = example["targets"]
    assert (tokenizer.decode(example["inputs"][first : last + 1]), counts["lost_spans"]) == (
        "zinc exports",
        1,
    )


def test_an_extended_vocabulary_numbers_the_articles_unknown_words():
    tokenizer = Tokenizer(build_word_tokenizer(["bans exports"], 10, False).to_str())
    featurizer = TrainingFeaturizer(Features(extended_vocabulary=True), tokenizer)
    (source,) = featurizer.sources([Record("", "Peru bans zinc Peru")])
    assert [id_ - tokenizer.size for id_ in source.ids if id_ >= tokenizer.size] == [0, 1, 0]
    assert (
        tokenizer.decode(featurizer.encode_target("Zinc exports fall", source), source.extra_words)
        == "zinc exports <unk>"
    )


def test_segments_are_padded_apart():
    assert pad_rows([[5, 2, -1, 2]], (2, 3, 2)).tolist() == [[[5, 2], [2, -1], [-1, -1]], [[-1, -1]] * 3]


def test_chosen_sentences_fit_and_keep_whole_sentences(tiny_bert):
    tokenizer = read_tokenizer(tiny_bert)
    article = (
        "Peru bans copper output. "
        + "Traders had expected the move in bank fees and rail fares. Peru said copper output starts. " * 2
    )
    (source,) = TrainingFeaturizer(Features(source="chosen_sentences", source_length=16), tokenizer).sources(
        [Record("", article)]
    )
    assert source.texts == ["Peru bans copper output. Peru said copper output starts."] and not source.cut


def test_a_headline_that_is_cut_gets_no_end_token(tiny_bert):
    tokenizer, record = read_tokenizer(tiny_bert), Record("", "Peru cuts fares.", "Peru cuts rail fares")
    ids = tokenizer.encode([record.headline])[0]
    for length, expected in ((3, ids[:3]), (4, ids), (5, [*ids, tokenizer.end])):
        (example,) = toy.examples(
            TrainingFeaturizer(Features(target_length=length), tokenizer), [record], Counter()
        )
        assert example["targets"] == expected


def test_no_keyphrase_is_drawn_from_text_that_the_model_does_not_read(tiny_bert):
    tokenizer, counts = read_tokenizer(tiny_bert), Counter()
    article = "Peru cuts rail fares. Traders had expected the move. Chile bans bank fees."
    choices = [("bank fees", "rail fares", "copper"), ("bank fees",)]
    records = [Record("", article, "Peru cuts", keyphrases=phrases) for phrases in choices]
    featurizer = TrainingFeaturizer(Features(source_length=10, found_share=0.5), tokenizer)
    some, none = (tokenizer.decode(each["keyphrases"]) for each in toy.examples(featurizer, records, counts))
    # A label that the article lacks altogether is the user's own choice.
    assert some.startswith("rail fares copper") and counts["unread_keyphrases"] == 1
    assert not {"bank", "fees", "chile"} & set(f"{some} {none}".split())
    finder = TrainingFeaturizer(Features(source_length=10, target="keyphrase"), tokenizer)
    assert toy.examples(finder, records, counts) == []
