"""A token cache survives changes to the code, so any change of the ids must also change the cache's key."""

import hashlib
import json
from collections import Counter

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.sections import Denoising, Features
from kh_jax.data import shards
from kh_jax.data.cache_request import FEATURIZER_VERSION
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.reading.record import Record
from tests import toy

LATE = "Dr. Sørby said 4¼% of “rail fares” will go to Kenya’s bank fees in March."
RECORDS = [
    Record(
        story["id"],
        f"{story['article']}\n\n{'Traders had expected the move. ' * (n % 7)}{LATE}",
        story["headline"] + ["", " by 99 percent", " “at once”", ", Sørby says"][n % 4],
        keyphrases=[(story["headline"].split(" ", 2)[2],), ("Bank Fee", "March"), ("kenya",), (), ("-",)][
            n % 5
        ],
        columns={"weight": str(n % 9)},
    )
    for n, story in enumerate(toy.stories(40))
]
SOURCES = "article lead_and_passage chosen_sentences first_sentence sentences extracts joined_extracts"
SETTINGS = [
    *({"source": source} for source in SOURCES.split()),
    {"source": "lead_and_passage", "least_support": 0.6, "source_prefix": "say: ", "source_length": 70},
    {"least_support": 0.9, "source_length": 400, "target_length": 4},
    {"found_share": 0.3, "absent_share": 0.2, "keyphrase_template": 'use "{}":'},
    {"target": "span"},
    {"target": "keyphrase", "extended_vocabulary": True, "first_pieces_only": True},
    {"noise": "spans"},
    {"noise": "lead_sentence"},
]


def test_the_ids_change_only_with_the_featurizer_version(tiny_bert, tiny_t5):
    digest = hashlib.sha256()

    def put(data):
        return hashlib.sha256(data).hexdigest()

    for tokenizer in map(read_tokenizer, (tiny_bert, tiny_t5)):
        for settings in map(dict, SETTINGS):
            noise = Denoising(settings.pop("noise", "none"))
            featurizer = TrainingFeaturizer(
                Features(**{"source_length": 40} | settings), tokenizer, noise=noise
            )
            assert toy.examples(featurizer, RECORDS, Counter())
            digest.update(json.dumps(shards.write_shard(RECORDS, featurizer, put), sort_keys=True).encode())
    assert (FEATURIZER_VERSION, digest.hexdigest()[:16]) == (4, "f9c8fb183ea5a595"), (
        "Raise the version, and copy both."
    )
