"""The sizes that the accelerator's figures are for, written out so that they need no download and no gin."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from kh_jax.config.bindings import from_bindings
from kh_jax.config.sections import Config
from kh_jax.text.tokenizer import Tokenizer

HEADLINES, BEAM, TOKENS = 5, 4, 16


def _section(name: str, **settings: Any) -> dict[str, Any]:
    return {f"{name}.{setting}": value for setting, value in settings.items()}


_BASE = {
    "Config.model": "Transformer",
    **_section("Backbone", pretrained=False, width=768, heads=12, head_width=64),
    **_section("Backbone", encoder_layers=12, decoder_layers=12, dropout=0.1, attention_dropout=0.1),
    **_section("Features", target_length=24, keyphrase_length=12),
}
_SIZES: dict[str, dict[str, Any]] = {
    "bert_base": {
        **_BASE,
        **_section("Backbone", family="bert", vocabulary_size=30522, mlp_width=3072, activation="gelu"),
        **_section("Backbone", norm_epsilon=1e-12, positions=512, token_types=2, tied_output=True),
        "Fusion.stages": [["keyphrase"], ["sum"]],
        "Features.source_length": 512,
        "Training.batch_size": 64,
    },
    "flan_t5_base": {
        **_BASE,
        **_section(
            "Backbone", family="t5", vocabulary_size=32128, mlp_width=2048, activation="gated-gelu_new"
        ),
        **_section(
            "Backbone", norm_epsilon=1e-6, relative_buckets=32, relative_distance=128, tied_output=False
        ),
        "Transformer.prompt": True,
        "Features.source_length": 480,
        "Training.batch_size": 32,
    },
    "summ_hieratt": {
        "Config.model": "CoarseToFine",
        **_section("Features", source="extracts", source_length=80, target_length=24),
        **_section("Training", batch_size=64, label_smoothing=0.0),
    },
}


def sized(name: str, changes: Mapping[str, Any] | None = None) -> Config:
    return from_bindings({**_SIZES[name], **(changes or {})})


def invented_tokenizer(config: Config) -> Tokenizer:
    """A whole-word tokenizer of the model's size. Its words are "wa", "wb" and so on."""
    size = config.words.size if config.words else config.backbone.vocabulary_size  # type: ignore[union-attr]
    letters = str.maketrans("0123456789", "abcdefghij")
    words = ["<unk>", "<s>", "</s>", *(f"w{number}".translate(letters) for number in range(size - 3))]
    model = tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token="<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(tokenizer.to_str())
