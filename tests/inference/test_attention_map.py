"""Each row of an attention map is labelled with the token that got that attention."""

import numpy as np

from kh_jax.inference.attention_map import attention
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import read_model
from kh_jax.reading.record import Record


def test_a_prompts_keyphrase_comes_before_the_article(kh, corpus, tiny, tmp_path):
    kh("train", "models/prompt", *tiny, "--data", corpus, "--out", tmp_path / "run", "--steps", 1)
    pipeline = Pipeline(read_model(tmp_path / "run"), dtype="float32")
    record = Record("", "Peru bans bank fees.", keyphrases=("rail fares",))
    (outcome,) = pipeline.stream([record], 1, pipeline.settings())
    rows, _, weights = attention(pipeline, record, outcome.headlines[0])
    text = "".join(rows).replace("#", "").lower()
    assert text.index("railfares") < text.index("perubansbankfees")
    np.testing.assert_allclose(weights.sum(0), 1, atol=1e-4)
