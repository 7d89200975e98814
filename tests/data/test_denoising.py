import json
from collections import Counter

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.gin_files import load_config
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.data.collate import target_length
from kh_jax.data.denoising import Masker, sentinels
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.reading.record import Record
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.word_vocabulary import build_word_tokenizer
from tests import toy
from tests.data.cached import cached_split

SENTENCES = [
    "Officials said Peru cuts rail fares.",
    "Traders had expected the move.",
    "The change starts in March.",
]
ARTICLES = [story["article"] for story in toy.stories(6)]


@pytest.fixture(scope="module")
def t5(tiny_t5):
    """With T5's numbered sentinels."""
    tokenizer = tokenizers.Tokenizer.from_str(read_tokenizer(tiny_t5).definition)
    tokenizer.add_special_tokens([f"<extra_id_{n}>" for n in reversed(range(100))])
    return Tokenizer(tokenizer.to_str())


def cached(folder, tokenizer, articles, *bindings, model="models/key"):
    config = load_config([model, "objectives/denoising"], [f"Training.batch_size={len(articles)}", *bindings])
    records = [Record(str(n), text, keyphrases=("rail fares",)) for n, text in enumerate(articles)]
    featurizer = TrainingFeaturizer(config.features, tokenizer, noise=config.denoising)
    split = cached_split(folder, toy.examples(featurizer, records, counts := Counter()))
    split.counts = dict(+counts)
    return [split], config


def restored(inputs, targets, marks):
    pieces = np.split(targets[:-1], np.flatnonzero(np.isin(targets[:-1], marks)))[1:]
    spans = {piece[0]: piece[1:] for piece in pieces}
    return [id_ for each in inputs for id_ in spans.get(each, [each])]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(2, 200), st.floats(0.01, 0.5), st.floats(1, 8), st.integers(0, 99))
def test_the_targets_fill_the_gaps_exactly(t5, count, density, span, seed):
    bindings = [f"Denoising.noise_density={density}", f"Denoising.mean_span_length={span}"]
    config = load_config(
        ["models/base", "objectives/denoising"], [*bindings, f"Features.source_length={count + 2}"]
    )
    ids = np.array([*np.random.default_rng(seed).integers(3, 90, count + 1), t5.end])
    inputs, targets = Masker(config, t5)(ids, np.array([1, count + 1]), seed)
    marks = inputs[np.isin(inputs, sentinels(t5))].tolist()
    assert marks == sentinels(t5)[: len(marks)] and restored(inputs, targets, marks) == ids.tolist()
    assert (inputs[0], inputs[-1], targets[-1]) == (ids[0], t5.end, t5.end) and len(targets) <= target_length(
        config
    )
    assert len(targets) - len(marks) - 1 == pytest.approx(density * count, abs=1)


def test_masks_follow_the_seed_and_the_step_and_spare_the_prefix(tmp_path, t5):
    tasks, config = cached(tmp_path, t5, ARTICLES, "Features.source_prefix='Officials said: '")
    first, second = (Batches(tasks, config, t5).batch(step) for step in (0, 1))
    np.testing.assert_equal(Batches(tasks, config, t5).batch(1), second)
    halves = [Batches(tasks, config, t5).batch(1, lambda _, x=x: np.arange(x, x + 3)) for x in (0, 3)]
    np.testing.assert_equal(np.concatenate([half["targets"] for half in halves]), second["targets"])
    assert not set(map(bytes, first["inputs"])) & set(map(bytes, second["inputs"]))  # Each is a whole epoch.
    assert all(t5.decode(row).startswith("Officials said:") for row in second["inputs"])
    assert (second["keyphrases"][:, 0] == t5.end).all()  # The empty one.
    validation = ValidationBatches(tasks, config, t5)
    np.testing.assert_equal(*(list(validation.batches(np.arange(6))) for _ in range(2)))


@pytest.mark.parametrize("model", ["models/base", "models/doc_hierenc"])
def test_a_lead_sentence_is_masked_and_some_text_remains(tmp_path, tiny_bert, model):
    bert, articles = read_tokenizer(tiny_bert), [" ".join(SENTENCES), SENTENCES[0]]
    tasks, config = cached(tmp_path, bert, articles, "Denoising.method='lead_sentence'", model=model)
    assert tasks[0].counts["nothing_to_mask"] == 1
    batches, plain = Batches(tasks, config, bert), [bert.decode(ids) for ids in bert.encode(SENTENCES)]
    seen = set()
    for batch in map(batches.batch, range(20)):
        target = bert.decode(batch["targets"][0])
        assert bert.decode(batch["inputs"][0].ravel()) == " ".join(text for text in plain if text != target)
        assert (batch["inputs"] == bert.ids_by_token()["[MASK]"]).sum() == 1
        seen.add(target)
    assert seen == set(plain[:2])


def test_a_masked_word_outside_the_vocabulary_is_never_a_target_that_cannot_be_copied(tmp_path):
    words = Tokenizer(build_word_tokenizer(ARTICLES, 8, False).to_str())
    tasks, config = cached(tmp_path, words, ARTICLES, model="models/pt_gen")
    for batch in map(Batches(tasks, config, words).batch, range(10)):
        for inputs, targets in zip(batch["inputs"], batch["targets"], strict=True):
            assert set(targets[targets >= words.size]) <= set(inputs) and inputs.max() < words.size + len(
                inputs
            )


def test_articles_alone_are_enough_to_pretrain(kh, tiny, tmp_path):
    file = toy.write_jsonl(tmp_path / "a.jsonl", [{"text": story["article"]} for story in toy.stories(40)])
    kh("prepare", file, "--out", tmp_path / "corpus", "--unlabelled")
    rest = [*tiny, "--data", tmp_path / "corpus", "--out", tmp_path / "run", "--steps", 30]
    assert "objectives/denoising" in kh("train", "models/base", *rest, status=2).err
    kh("train", "models/base", "objectives/denoising", *rest)
    first, *_, last = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < 0.8 * first["loss"]
