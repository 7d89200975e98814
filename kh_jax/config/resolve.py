"""Completes a `Config` from its backbone's files, and checks that its sections agree."""

import dataclasses
import logging

from kh_jax.backbones import families
from kh_jax.config.sections import Config, Denoising, Lora
from kh_jax.decoding.settings import ENGLISH_CHECKERS
from kh_jax.errors import UserError
from kh_jax.models.interface import Vocabulary
from kh_jax.models.recurrent.coarse_to_fine import CoarseToFine
from kh_jax.models.recurrent.pt_gen import PointerGenerator
from kh_jax.models.transformer.tagger import Slot
from kh_jax.text.languages import ENGLISH
from kh_jax.text.tokenizer import SpecialTokens, Tokenizer

log = logging.getLogger(__name__)


def resolve(config: Config, resumed: Config | None = None) -> Config:
    """Returns the config with its backbone's sizes filled in, after checking that its sections agree.
    `resumed` is the stored config of the run that is being resumed, if any."""
    features = config.features
    if isinstance(config.model, Slot) != (features.target == "span"):
        raise UserError("Features.target is 'span' for the Slot model, and for no other.")
    _check_lora_and_denoising(config)
    if config.backbone is None:
        _check_recurrent(config)
        return config
    backbone = families.resolve(config.backbone, resumed.backbone if resumed else None)
    if features.hierarchical or features.extended_vocabulary:
        raise UserError(
            "A Transformer reads one sequence, in its own vocabulary. Check the Features section."
        )
    # A model with `prompt` prepends the keyphrase to the article.
    prompt_length = features.keyphrase_length if getattr(config.model, "prompt", False) else 0
    longest = max(
        features.source_length + prompt_length,
        max(features.target_length, config.decoding.max_tokens)
        + backbone.resolved_family.decoder_prefix_length,
    )
    if longest > (positions := backbone.resolved_family.max_length(backbone) or longest):
        raise UserError(
            f"{backbone.name} has {positions} positions, and this config needs {longest}. "
            "Lower Features.source_length, Features.target_length or Decoding.max_tokens."
        )
    return dataclasses.replace(config, model=dataclasses.replace(config.model, backbone=backbone))  # type: ignore[type-var]


def _check_lora_and_denoising(config: Config) -> None:
    features, denoising, lora = config.features, config.denoising, config.lora
    if lora.rank and config.backbone is None:
        raise UserError(
            f"Lora.rank adapts a Transformer's backbone, and a {type(config.model).__name__} has none."
        )
    if not lora.rank and lora != Lora():
        raise UserError("Lora's settings have no effect until Lora.rank is above 0.")
    if not denoising.enabled:
        if denoising != Denoising():
            raise UserError("Denoising's settings have no effect without objectives/denoising.")
    elif features.target != "headline":
        raise UserError("Denoising pretrains a model that writes headlines, and this one finds keyphrases.")
    elif features.needs_extracts:
        raise UserError(
            "An article's extracts repeat each other, so they would give the masked text away. Pretrain with "
            f"Features.source = {'sentences' if features.hierarchical else 'article'!r}, and go on from that "
            "run with --init-from."
        )
    elif features.source == "first_sentence" and denoising.method == "lead_sentence":
        raise UserError("This model reads one sentence. To predict it, bind Features.source = 'article'.")


def _check_recurrent(config: Config) -> None:
    model, features = config.model, config.features
    name = type(model).__name__
    hierarchical = isinstance(model, CoarseToFine) and model.attention != "flat"
    if hierarchical and not features.hierarchical:
        raise UserError(f"This {name} reads segments. Set Features.source to 'extracts' or 'sentences'.")
    if features.hierarchical and not hierarchical:
        raise UserError(f"This {name} reads one sequence. Use a Features.source such as 'article'.")
    if features.extended_vocabulary and not isinstance(model, PointerGenerator):
        raise UserError("Set Features.extended_vocabulary to False: only a PointerGenerator can use it.")


def with_language(config: Config, language: str) -> Config:
    """Returns the config with `Features.language` set. For a language other than English, it turns off the
    entailment check if the checker reads only English."""
    decoding = config.decoding
    if language != ENGLISH and decoding.check and decoding.checker in ENGLISH_CHECKERS:
        log.info(
            "Headlines are not checked: bind Decoding.checker to a model that reads the language %r.",
            language,
        )
        decoding = dataclasses.replace(decoding, check=False)
    return dataclasses.replace(
        config, features=dataclasses.replace(config.features, language=language), decoding=decoding
    )


def special_tokens(config: Config) -> SpecialTokens | None:
    return config.backbone.resolved_family.tokens if config.backbone else None


def placeholder_vocabulary(config: Config) -> Vocabulary:
    """Returns a vocabulary of the model's size with invented special ids, for work that has no tokenizer."""
    size = config.backbone.vocabulary_size if config.backbone else config.words.size  # type: ignore[union-attr]
    return Vocabulary(size, start=1, end=2, unknown=0)


def vocabulary_of(config: Config, tokenizer: Tokenizer) -> Vocabulary:
    """Returns the model's vocabulary. Its size is that of the embedding table, which in T5 has a few more
    rows than the tokenizer has tokens."""
    size = config.backbone.vocabulary_size if config.backbone else tokenizer.size
    if size < tokenizer.size:
        raise UserError(f"The tokenizer has {tokenizer.size} tokens, and the model's table only {size} rows.")
    return Vocabulary(size, tokenizer.start, tokenizer.end, tokenizer.unknown)
