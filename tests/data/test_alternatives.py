from collections import Counter

import numpy as np
import pytest

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.gin_files import load_config
from kh_jax.config.sections import Features
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.reading.record import Record
from tests import toy
from tests.data.cached import cached_split


def test_found_and_absent_keyphrases_take_their_shares_in_training_alone(tiny_bert, tmp_path):
    config = load_config(["models/key"], ["Features.found_share=0.5", "Features.absent_share=0.2"])
    tokenizer = read_tokenizer(tiny_bert)
    records = [Record("", "Peru cuts rail fares.", "Peru cuts fares", keyphrases=("wheat",))] * 64
    tasks = [
        cached_split(
            tmp_path, toy.examples(TrainingFeaturizer(config.features, tokenizer), records, Counter())
        )
    ]

    def kinds(batches):
        texts = [tokenizer.decode(row[row >= 0][1:-1].tolist()) for b in batches for row in b["keyphrases"]]
        return Counter(
            text if text in ("", "wheat") else text in records[0].article.lower() for text in texts
        )

    seen = kinds(map(Batches(tasks, config).batch, range(50)))
    assert {kind: count / 1600 for kind, count in seen.items()} == pytest.approx(
        {"wheat": 0.3, True: 0.5, "": 0.2}, abs=0.04
    )
    assert kinds(ValidationBatches(tasks, config).batches(np.arange(32))) == {"wheat": 64}


def test_a_pair_is_left_out_unless_what_is_read_supports_it(tiny_bert):
    article = (
        "Peru cuts rail fares by 4 percent. " + "Traders had expected the move. " * 3 + "Kenya bans wheat."
    )
    headlines = ["Peru cuts fares 4 percent", "Peru cuts fares 5 percent", "Kenya bans wheat", "Peru: 'cuts'"]
    featurizer, counts = (
        TrainingFeaturizer(Features(source_length=16, least_support=0.6), read_tokenizer(tiny_bert)),
        Counter(),
    )
    kept = featurizer.records_with_examples([Record("", article, headline) for headline in headlines], counts)
    assert [record.headline for record, _ in kept] == headlines[:1] and counts["unsupported"] == 3
